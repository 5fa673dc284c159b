//! Entry points that no real library has, by which a test looks into the double and steers it.

use std::slice;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::driver::memory::access;
use crate::driver::streams::{enqueue, resolve};
use crate::violation;

/// A test that holds NCCL for this long is waiting for a stream which waits for NCCL.
const LONGEST_HOLD: Duration = Duration::from_secs(60);

/// What `double_count` counts, by number.
#[derive(Clone, Copy)]
pub enum Count {
    /// Frees too, on a GPU or pinned.
    Allocations,
    HostWaits,
    /// Kernels of NCCL's that have begun, and those that have not ended.
    NcclKernels,
    RunningNcclKernels,
    /// A bit for each GPU whose context was opened.
    OpenedGpus,
    /// Copies between the host and a GPU.
    HostCopies,
}

static COUNTS: [AtomicU64; 6] = [const { AtomicU64::new(0) }; 6];
static IS_IDLE: AtomicBool = AtomicBool::new(false);
static IS_HELD: Mutex<bool> = Mutex::new(false);
static CHANGED: Condvar = Condvar::new();

#[repr(C)]
#[derive(Clone, Copy)]
struct Use {
    address: u64,
    bytes: u64,
    writes: u64,
}

impl Count {
    pub fn cell(self) -> &'static AtomicU64 {
        &COUNTS[self as usize]
    }

    pub fn add(self) {
        self.cell().fetch_add(1, SeqCst);
    }
}

pub fn is_idle() -> bool {
    IS_IDLE.load(SeqCst)
}

pub fn await_release() {
    let mut is_held = IS_HELD.lock();
    CHANGED.notify_all();
    if CHANGED.wait_while_for(&mut is_held, |is_held| *is_held, LONGEST_HOLD).timed_out() {
        violation("the program waits for a kernel of NCCL's that it holds");
    }
}

#[unsafe(no_mangle)]
extern "C" fn double_count(count: usize) -> u64 {
    COUNTS[count].load(SeqCst)
}

/// While it is set, streams, events and NCCL do nothing, so a call's time is Halay's own.
#[unsafe(no_mangle)]
extern "C" fn double_idle(is_idle: bool) {
    IS_IDLE.store(is_idle, SeqCst);
}

/// While it is set, NCCL's kernels begin and do not end, as with a slow peer.
#[unsafe(no_mangle)]
extern "C" fn double_hold_nccl(is_held: bool) {
    *IS_HELD.lock() = is_held;
    CHANGED.notify_all();
}

/// Waits until a kernel of NCCL's is being held.
#[unsafe(no_mangle)]
extern "C" fn double_await_nccl() {
    let is_early = |_: &mut bool| Count::RunningNcclKernels.cell().load(SeqCst) == 0;
    if CHANGED.wait_while_for(&mut IS_HELD.lock(), is_early, LONGEST_HOLD).timed_out() {
        violation("no kernel of NCCL's has begun");
    }
}

/// Stands for a kernel that the caller runs itself, once this has returned. That the host has
/// waited orders nothing.
#[unsafe(no_mangle)]
extern "C" fn double_kernel(stream: usize, uses: *const Use, count: usize) {
    let uses = unsafe { slice::from_raw_parts(uses, count) }.to_vec();
    let check = move |moment: &_| {
        for Use { address, bytes, writes } in uses {
            access(moment, address, bytes as usize, writes != 0);
        }
    };
    drop(enqueue(resolve(stream), check).reached());
}
