//! The driver's entry points for GPUs and contexts.

mod copies;
mod kernel;
pub mod memory;
pub mod streams;

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::atomic::Ordering::SeqCst;

use crate::probes::Count;
use crate::{setting, trace, violation};

pub type Status = u32;
const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const NOT_READY: Status = 600;
const PCI_BUS: u32 = 33;
const PCI_DEVICE: u32 = 34;
const PCI_DOMAIN: u32 = 50;
const MEMORY_POOLS_SUPPORTED: u32 = 115;

thread_local! {
    /// A context is its GPU's number plus one.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

/// The GPU of the thread's context.
pub fn current() -> usize {
    CONTEXT.get().checked_sub(1).unwrap_or_else(|| violation("the thread has no current context"))
}

pub fn card_of(gpu: usize) -> usize {
    gpu / setting("DOUBLE_PARTITIONS", 1)
}

fn gpus() -> usize {
    setting("DOUBLE_GPUS", 4)
}

/// Writes a result where the caller asked for it.
fn give<T>(to: *mut T, value: T) -> Status {
    unsafe { to.write(value) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    if gpus() == 0 { NO_DEVICE } else { SUCCESS }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: *mut i32) -> Status {
    give(version, setting("DOUBLE_DRIVER", 12_040) as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_status: Status, text: *mut *const c_char) -> Status {
    give(text, c"an error of the double's".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: *mut i32) -> Status {
    give(count, gpus() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: *mut i32, number: i32) -> Status {
    if (number as usize) < gpus() { give(device, number) } else { INVALID_DEVICE }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: *mut [u8; 12], _length: i32, _device: i32) -> Status {
    give(name, *b"Test double\0")
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32) -> Status {
    match attribute {
        MEMORY_POOLS_SUPPORTED => give(value, 1),
        PCI_BUS => give(value, card_of(device as usize) as i32),
        PCI_DEVICE | PCI_DOMAIN => give(value, 0),
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) -> Status {
    trace(format_args!("context on GPU {device}"));
    Count::OpenedGpus.cell().fetch_or(1 << device, SeqCst);
    give(context, device as usize + 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, active: *mut i32) -> Status {
    give(flags, 0) | give(active, (Count::OpenedGpus.cell().load(SeqCst) >> device & 1) as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(_device: i32) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: *mut usize) -> Status {
    give(context, CONTEXT.get())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    CONTEXT.set(context);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) -> Status {
    current();
    give(least, 0) | give(greatest, -5)
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) -> Status {
    give(mode, 0)
}
