//! Allocations, and the check of every access to them.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;

use super::streams::{Moment, enqueue, resolve, seen_by_host};
use super::{INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, Status, current, give};
use crate::probes::Count;
use crate::{setting, violation};

/// A GPU's address is the host's with this bit set, so that the host faults on it.
const ON_GPU: u64 = 1 << 62;
const DEVICE_ORDINAL: u32 = 9;

struct Allocation {
    /// None for pinned memory.
    gpu: Option<usize>,
    bytes: usize,
    accesses: Vec<Access>,
}

struct Access {
    range: Range<u64>,
    writes: bool,
    stream: usize,
    tick: u64,
}

static ALLOCATIONS: Mutex<BTreeMap<u64, Allocation>> = Mutex::new(BTreeMap::new());

/// Lends `bytes` at `address` to the work at `moment`.
pub fn access<'a>(moment: &Moment, address: u64, bytes: usize, writes: bool) -> &'a mut [u8] {
    if bytes == 0 {
        return &mut [];
    }
    let (mut all, range) = (ALLOCATIONS.lock(), address..address + bytes as u64);
    let holds =
        |(start, found): &(&u64, &mut Allocation)| range.end <= **start + found.bytes as u64;
    let Some((_, found)) = all.range_mut(..=address).next_back().filter(holds) else {
        violation(format_args!("{bytes} bytes at {address:#x} are freed, or out of bounds"))
    };
    if found.gpu.is_some_and(|gpu| gpu != moment.gpu) {
        violation("work touches another GPU's memory");
    }
    found.accesses.retain(|earlier| {
        let overlaps = earlier.range.start < range.end && range.start < earlier.range.end;
        let is_ordered = moment.follows(earlier.stream, earlier.tick);
        if overlaps && (writes || earlier.writes) && !is_ordered {
            violation(format_args!("two streams race for the {bytes} bytes at {address:#x}"));
        }
        let is_covered = range.start <= earlier.range.start && earlier.range.end <= range.end;
        !(is_covered && is_ordered && (writes || !earlier.writes))
    });
    found.accesses.push(Access { range, writes, stream: moment.stream, tick: moment.tick() });
    unsafe { std::slice::from_raw_parts_mut((address & !ON_GPU) as *mut u8, bytes) }
}

pub fn is_pinned(address: u64) -> bool {
    home(address) == Some(None)
}

fn home(address: u64) -> Option<Option<usize>> {
    let all = ALLOCATIONS.lock();
    let (start, found) = all.range(..=address).next_back()?;
    (address < start + found.bytes as u64).then_some(found.gpu)
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, 256).unwrap()
}

fn room(gpu: usize) -> (usize, usize) {
    let (all, total) = (ALLOCATIONS.lock(), setting("DOUBLE_MEMORY", 1 << 30));
    let own = all.values().filter(|one| one.gpu == Some(gpu));
    (total - own.map(|one| one.bytes).sum::<usize>(), total)
}

fn allocate(to: *mut u64, bytes: usize, gpu: Option<usize>) -> Status {
    if bytes == 0 {
        return INVALID_VALUE;
    }
    Count::Allocations.add();
    if gpu.is_some_and(|gpu| bytes > room(gpu).0) {
        return OUT_OF_MEMORY;
    }
    let start = unsafe { alloc(layout(bytes)) };
    // New memory holds anything. The start of it is enough to show a read of that.
    unsafe { start.write_bytes(0xa5, bytes.min(1 << 20)) };
    let address = start as u64 | if gpu.is_some() { ON_GPU } else { 0 };
    ALLOCATIONS.lock().insert(address, Allocation { gpu, bytes, accesses: Vec::new() });
    give(to, address)
}

/// The real `cuMemFree` waits for the GPU, but a framework's allocator does not, so nor does this.
fn free(moment: &Moment, address: u64) -> Status {
    Count::Allocations.add();
    let Some(found) = ALLOCATIONS.lock().remove(&address) else { violation("a double free") };
    if !found.accesses.iter().all(|access| moment.follows(access.stream, access.tick)) {
        violation(format_args!("{} bytes are freed while work may be using them", found.bytes));
    }
    unsafe { dealloc((address & !ON_GPU) as *mut u8, layout(found.bytes)) };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Status {
    let room = room(current());
    give(free, room.0) | give(total, room.1)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> Status {
    allocate(address, bytes, Some(current()))
}

/// The memory is its stream's first, so another must wait for that one.
#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: usize) -> Status {
    let status = cuMemAlloc_v2(address, bytes);
    if status == SUCCESS {
        let address = unsafe { *address };
        enqueue(resolve(stream), move |moment| _ = access(moment, address, bytes, true));
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: *mut u64, bytes: usize, _flags: u32) -> Status {
    current();
    allocate(address, bytes, None)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    current();
    free(&seen_by_host(), address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    cuMemFree_v2(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: usize) -> Status {
    enqueue(resolve(stream), move |moment| _ = free(moment, address));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(value: *mut i32, attribute: u32, address: u64) -> Status {
    match home(address).filter(|_| attribute == DEVICE_ORDINAL) {
        Some(gpu) => give(value, gpu.unwrap_or_else(current) as i32),
        None => INVALID_VALUE,
    }
}
