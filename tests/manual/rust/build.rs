//! Copies this suite's programs out of the manual.

fn main() -> std::io::Result<()> {
    manual::write_rust_programs("rust")
}
