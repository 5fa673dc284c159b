//! The double's own entry points, which `tests/gpu/double/src/probes.rs` describes.

use libloading::Library;

pub const ALLOCATIONS: usize = 0;
pub const HOST_WAITS: usize = 1;
pub const HOST_COPIES: usize = 5;

pub fn count(which: usize) -> u64 {
    find::<extern "C" fn(usize) -> u64>("double_count")(which)
}

pub fn set(switch: &str, is_on: bool) {
    find::<extern "C" fn(bool)>(switch)(is_on)
}

/// Halay has loaded the driver, and never unloads it.
fn find<F: Copy>(name: &str) -> F {
    unsafe { *Library::new("libcuda.so.1").unwrap().get(name).expect("this needs the double") }
}
