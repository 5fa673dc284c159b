//! Prints the rate at which one core encrypts full records, from its cache and from main memory.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use halay_connection::noise::{self, Opening};

const RECORD_BYTES: usize = 32 << 10;
const TOTAL_BYTES: usize = 1 << 30;

fn main() -> io::Result<()> {
    let (_, first) = Opening::new(b"sesame", b"")?;
    let (_, mut keys) = noise::answer(b"sesame", b"", &first, b"")?;
    for (source, bytes) in [("cache", RECORD_BYTES), ("main memory", TOTAL_BYTES)] {
        let (tensor, start) = (vec![1; bytes], Instant::now());
        for payload in tensor.chunks(RECORD_BYTES).cycle().take(TOTAL_BYTES / RECORD_BYTES) {
            black_box(keys.seal(payload));
        }
        let rate = TOTAL_BYTES as f64 / start.elapsed().as_secs_f64() / 1e9;
        println!("from {source}: {rate:.1} GB/s");
    }
    Ok(())
}
