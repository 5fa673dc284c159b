//! A stand-in for `libcuda.so.1` and `libnccl.so.2`, in one library.
//!
//! Streams are threads that run their work late, by random delays. Each piece of work carries a
//! vector clock, so two that touch the same bytes with nothing to order them are caught whichever
//! runs first. A broken rule of CUDA's or NCCL's aborts the process with `violation: …`.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `DOUBLE_GPUS` | how many GPUs there are: 4 |
//! | `DOUBLE_PARTITIONS` | how many of those are partitions of one card: 1 |
//! | `DOUBLE_MEMORY` | the bytes of each: 1 GiB |
//! | `DOUBLE_DRIVER`, `DOUBLE_NCCL` | the version codes: 12040 and 22703 |
//! | `DOUBLE_FAULT` | what goes wrong in NCCL: `start`, `silence`, `sum`, `network`, `slow` to enqueue, or an `abort` that hangs; or `wedge`, in which a query waits for NCCL's kernels |
//! | `DOUBLE_KERNEL` | the packing kernel's source, built for the host, to run in place of a model |
//! | `DOUBLE_HOST`, `DOUBLE_SOCKETS` | for several hosts: this one's number, and a directory that they share |
//! | `DOUBLE_PEER` | 1 allows what PyTorch's own back end does: blocking communicators, calls outside a group, averages, and kernels in no order |
//! | `DOUBLE_TRACE` | 1 prints each context, kernel and call of NCCL's |
#![allow(unsafe_code, non_snake_case, clippy::undocumented_unsafe_blocks)]

mod driver;
mod nccl;
mod probes;

use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::LazyLock;
use std::{env, process};

/// Puts the driver into `directory`, for `LD_LIBRARY_PATH`, and NCCL too if `with_nccl`. The
/// caller must be a test that cargo has built.
pub fn install(directory: &Path, with_nccl: bool) {
    let library = env::current_exe().unwrap().with_file_name("libcuda_double.so");
    assert!(library.exists(), "{} was not built", library.display());
    for name in
        ["libcuda.so", "libcuda.so.1"].into_iter().chain(with_nccl.then_some("libnccl.so.2"))
    {
        symlink(&library, directory.join(name)).unwrap();
    }
    if !with_nccl {
        hide(directory, "libnccl.so.2");
    }
}

/// Makes the loader fail on `name`, even on a machine that has the real one.
pub fn hide(directory: &Path, name: &str) {
    std::fs::write(directory.join(name), "").unwrap();
}

fn setting(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn is_fault(name: &str) -> bool {
    static FAULT: LazyLock<String> = LazyLock::new(|| env::var("DOUBLE_FAULT").unwrap_or_default());
    *FAULT == name
}

fn trace(what: impl Display) {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| setting("DOUBLE_TRACE", 0) == 1);
    if *IS_ON {
        println!("trace: {what}");
    }
}

fn violation(rule: impl Display) -> ! {
    eprintln!("violation: {rule}");
    process::abort()
}
