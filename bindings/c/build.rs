//! Gives the shared library its name at run time.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libhalay.so.1");
    // `dlclose` must not unmap the code of running threads.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
