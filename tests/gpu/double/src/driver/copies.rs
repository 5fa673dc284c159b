//! Copies. One with pageable memory is done with that when it returns, as the driver's is.

use std::slice;

use super::memory::{access, is_pinned};
use super::streams::{enqueue, resolve};
use super::{SUCCESS, Status};
use crate::probes::Count;

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) -> Status {
    enqueue(resolve(stream), move |moment| {
        access(moment, to, bytes, true).copy_from_slice(access(moment, from, bytes, false));
    });
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) -> Status {
    Count::HostCopies.add();
    if is_pinned(from) {
        return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
    }
    let staged = unsafe { slice::from_raw_parts(from as *const u8, bytes) }.to_vec();
    enqueue(resolve(stream), move |moment| {
        access(moment, to, bytes, true).copy_from_slice(&staged)
    });
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) -> Status {
    Count::HostCopies.add();
    if is_pinned(to) {
        return cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
    }
    let copy = move |moment: &_| {
        let to = unsafe { slice::from_raw_parts_mut(to as *mut u8, bytes) };
        to.copy_from_slice(access(moment, from, bytes, false));
    };
    enqueue(resolve(stream), copy).wait();
    SUCCESS
}
