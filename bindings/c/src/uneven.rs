//! The ordered collectives that find their output's size, and allocate it.

use std::ffi::c_void;

use halay_runtime::call::Kind;

use crate::buffer::halay_buffer;
use crate::caller::Caller;
use crate::options::{halay_options, halay_type};
use crate::status::halay_status;
use crate::world::halay_set;

/// Gives every rank the rows of all, however many each has, as a `result` to free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_allgatherv(
    set: halay_set,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    options: *const halay_options,
    result: *mut halay_buffer,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_allgatherv") }.ordered(
        Kind::Allgather,
        set,
        r#type,
        options,
        |call| call.collect(input, count, None, result),
    )
}

/// As `halay_allgatherv`, but only rank `root` gets the rows. The others get an empty `result`,
/// which they free too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_gatherv(
    set: halay_set,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    root: i32,
    options: *const halay_options,
    result: *mut halay_buffer,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_gatherv") }.ordered(Kind::Gather, set, r#type, options, |call| {
        call.root_at(root)?;
        call.collect(input, count, None, result)
    })
}

/// Deals out the rows of `input` in order, `splits[j]` of them to rank j, or as many to each if
/// `splits` is null. The `result` has those that each rank dealt to this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_alltoallv(
    set: halay_set,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    splits: *const u64,
    options: *const halay_options,
    result: *mut halay_buffer,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_alltoallv") }.ordered(Kind::Alltoall, set, r#type, options, |call| {
        call.collect(input, count, call.splits(splits)?, result)
    })
}

/// As `halay_alltoallv`, but only rank `root` deals. The others may give a `count` of 0, and their
/// `splits` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_scatterv(
    set: halay_set,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    splits: *const u64,
    root: i32,
    options: *const halay_options,
    result: *mut halay_buffer,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_scatterv") }.ordered(Kind::Scatter, set, r#type, options, |call| {
        let splits = if call.root_at(root)? { call.splits(splits)? } else { None };
        call.collect(input, count, splits, result)
    })
}
