//! The named collectives.

use std::ffi::{c_char, c_void};

use halay_runtime::call::Kind;

use crate::caller::Caller;
use crate::options::{HALAY_U8, halay_op, halay_options, halay_type};
use crate::pending::halay_pending;
use crate::span::Buffers;
use crate::status::halay_status;
use crate::world::halay_set;

/// Begins a named allreduce. `input` and `output` may be the same pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_allreduce(
    set: halay_set,
    name: *const c_char,
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    op: halay_op,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_allreduce") }.named(
        (Kind::Allreduce, name),
        set,
        r#type,
        options,
        pending,
        |call| {
            call.reduce_by(op)?;
            Ok(vec![call.in_place_or_apart(input, output, count)?])
        },
    )
}

/// Begins a named broadcast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_broadcast(
    set: halay_set,
    name: *const c_char,
    buffer: *mut c_void,
    count: u64,
    r#type: halay_type,
    root: i32,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_broadcast") }.named(
        (Kind::Broadcast, name),
        set,
        r#type,
        options,
        pending,
        |call| {
            call.root_at(root)?;
            Ok(vec![Buffers::InPlace(call.tensor("buffer", buffer, count, 0)?)])
        },
    )
}

/// Begins a named `halay_allgatherv`. `halay_wait` gives its one result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_allgatherv(
    set: halay_set,
    name: *const c_char,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_allgatherv") }.named(
        (Kind::Allgather, name),
        set,
        r#type,
        options,
        pending,
        |call| Ok(vec![Buffers::allocating(call.tensor("input", input, count, 0)?, None)]),
    )
}

/// Begins a named `halay_alltoallv`. `halay_wait` gives its one result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_alltoallv(
    set: halay_set,
    name: *const c_char,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    splits: *const u64,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_alltoallv") }.named(
        (Kind::Alltoall, name),
        set,
        r#type,
        options,
        pending,
        |call| {
            Ok(vec![Buffers::allocating(
                call.tensor("input", input, count, 0)?,
                call.splits(splits)?,
            )])
        },
    )
}

/// Begins a named reduce-scatter. `halay_wait` gives this rank's share as its one result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_reduce_scatter(
    set: halay_set,
    name: *const c_char,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    op: halay_op,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_reduce_scatter") }.named(
        (Kind::ReduceScatter, name),
        set,
        r#type,
        options,
        pending,
        |call| {
            call.reduce_by(op)?;
            Ok(vec![Buffers::allocating(call.tensor("input", input, count, 0)?, None)])
        },
    )
}

/// Begins a call that is done once every rank has submitted it. It does not wait for other calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_barrier(
    set: halay_set,
    name: *const c_char,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_barrier") }.named(
        (Kind::Barrier, name),
        set,
        HALAY_U8,
        options,
        pending,
        |_| Ok(Vec::new()),
    )
}

/// Begins an allreduce, in place, of each of up to 16,384 `buffers`, which has `counts[i]` elements.
/// They are negotiated, travel and complete as one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_grouped_allreduce(
    set: halay_set,
    name: *const c_char,
    buffers: *const *mut c_void,
    counts: *const u64,
    group_size: u64,
    r#type: halay_type,
    op: halay_op,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_grouped_allreduce") }.named(
        (Kind::Allreduce, name),
        set,
        r#type,
        options,
        pending,
        |call| {
            call.reduce_by(op)?;
            call.group("buffers", buffers.cast(), counts, group_size, Buffers::InPlace)
        },
    )
}

/// Begins a `halay_allgatherv` of each input, as one call. `halay_wait` gives a result for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_grouped_allgatherv(
    set: halay_set,
    name: *const c_char,
    inputs: *const *const c_void,
    counts: *const u64,
    group_size: u64,
    r#type: halay_type,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_grouped_allgatherv") }.named(
        (Kind::Allgather, name),
        set,
        r#type,
        options,
        pending,
        |call| {
            call.group("inputs", inputs, counts, group_size, |input| {
                Buffers::allocating(input, None)
            })
        },
    )
}

/// Begins a reduce-scatter of each input, as one call. `halay_wait` gives a result for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_grouped_reduce_scatter(
    set: halay_set,
    name: *const c_char,
    inputs: *const *const c_void,
    counts: *const u64,
    group_size: u64,
    r#type: halay_type,
    op: halay_op,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_grouped_reduce_scatter") }.named(
        (Kind::ReduceScatter, name),
        set,
        r#type,
        options,
        pending,
        |call| {
            call.reduce_by(op)?;
            call.group("inputs", inputs, counts, group_size, |input| {
                Buffers::allocating(input, None)
            })
        },
    )
}
