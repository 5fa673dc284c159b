//! The ordered collectives that move equal pieces, into the program's own memory.

use std::ffi::c_void;

use halay_runtime::call::Kind;

use crate::caller::Caller;
use crate::options::{halay_options, halay_type};
use crate::span::Buffers;
use crate::status::{guard, halay_status};
use crate::world::{Set, halay_set};

/// Returns once every member has called it. It does not wait for named calls.
#[unsafe(no_mangle)]
pub extern "C" fn halay_barrier(set: halay_set) -> halay_status {
    guard("halay_barrier", || Ok(Set::find(set)?.barrier()?))
}

/// Copies the `buffer` of rank `root` over every other rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_broadcast(
    set: halay_set,
    buffer: *mut c_void,
    count: u64,
    r#type: halay_type,
    root: i32,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_broadcast") }.ordered(
        Kind::Broadcast,
        set,
        r#type,
        options,
        |call| {
            call.root_at(root)?;
            let buffer = call.tensor("buffer", buffer, count, 0)?;
            call.run(Buffers::InPlace(buffer))
        },
    )
}

/// Fills `output` with an equal piece of `count` elements from each rank, in rank order. `input` may
/// be this rank's piece of `output`, which saves a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_allgather(
    set: halay_set,
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_allgather") }.ordered(
        Kind::Allgather,
        set,
        r#type,
        options,
        |call| {
            let total = call.for_each_rank(count)?;
            let offset = (count as usize).wrapping_mul(call.set.rank() * call.dtype.size());
            if input == output.wrapping_byte_add(offset) {
                let buffer = call.span("output", output, total)?;
                return call.run(Buffers::InPlace(buffer));
            }
            let (input, output) = call.apart((input, count), (output, total))?;
            call.run(Buffers::Apart(input, output))
        },
    )
}

/// Fills the `output` of rank `root` with an equal piece of `count` elements from each rank. The
/// others' `output` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_gather(
    set: halay_set,
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    root: i32,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_gather") }.ordered(Kind::Gather, set, r#type, options, |call| {
        let is_root = call.root_at(root)?;
        let total = if is_root { call.for_each_rank(count)? } else { 0 };
        let (input, output) = call.apart((input, count), (output, total))?;
        call.run(Buffers::Apart(input, output))
    })
}

/// Gives each rank an equal piece of `count` elements from the `input` of rank `root`, in rank
/// order. The others' `input` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_scatter(
    set: halay_set,
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    root: i32,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_scatter") }.ordered(Kind::Scatter, set, r#type, options, |call| {
        let is_root = call.root_at(root)?;
        let total = if is_root { call.for_each_rank(count)? } else { 0 };
        let (input, output) = call.apart((input, total), (output, count))?;
        call.run(Buffers::Apart(input, output))
    })
}

/// `input` and `output` have an equal piece of `count` elements for each rank. Piece j of `input`
/// goes to rank j, and piece j of `output` comes from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_alltoall(
    set: halay_set,
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_alltoall") }.ordered(Kind::Alltoall, set, r#type, options, |call| {
        let total = call.for_each_rank(count)?;
        let (input, output) = call.apart((input, total), (output, total))?;
        call.run(Buffers::Apart(input, output))
    })
}
