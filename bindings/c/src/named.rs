//! The named collectives.

use std::ffi::{c_char, c_void};

use crate::caller::{Caller, index};
use crate::options::{HALAY_U8, halay_op, halay_options, halay_type};
use crate::pending::halay_pending;
use crate::span::{Input, Output};
use crate::status::halay_status;
use crate::submission::Named;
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
    unsafe { Caller::of("halay_submit_allreduce") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        if input == output {
            let buffer: Output = named.call.tensor("output", output, count, 0)?;
            return named.allreduce(vec![buffer], op);
        }
        let (input, output) = named.call.apart((input, count), (output, count))?;
        let input = input.shaped(named.call.shape(0)?);
        named.allreduce_into(input, output, op)
    })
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
    unsafe { Caller::of("halay_submit_broadcast") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        let buffer: Output = named.call.tensor("buffer", buffer, count, 0)?;
        named.broadcast(buffer, index("root", root)?)
    })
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
    unsafe { Caller::of("halay_submit_allgatherv") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        let input: Input = named.call.tensor("input", input, count, 0)?;
        named.allgather(vec![input])
    })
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
    unsafe { Caller::of("halay_submit_alltoallv") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        let input: Input = named.call.tensor("input", input, count, 0)?;
        let splits = named.call.splits(splits)?;
        named.alltoall(input, splits.as_deref())
    })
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
    unsafe { Caller::of("halay_submit_reduce_scatter") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        let input: Input = named.call.tensor("input", input, count, 0)?;
        named.reduce_scatter(vec![input], op)
    })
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
    unsafe { Caller::of("halay_submit_barrier") }
        .run(|caller| Named::new(caller, set, name, HALAY_U8, options, pending)?.barrier())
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
    unsafe { Caller::of("halay_submit_grouped_allreduce") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        let buffers = named.group("buffers", buffers.cast(), counts, group_size)?;
        named.allreduce(buffers, op)
    })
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
    unsafe { Caller::of("halay_submit_grouped_allgatherv") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        let inputs = named.group("inputs", inputs, counts, group_size)?;
        named.allgather(inputs)
    })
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
    unsafe { Caller::of("halay_submit_grouped_reduce_scatter") }.run(|caller| {
        let mut named = Named::new(caller, set, name, r#type, options, pending)?;
        let inputs = named.group("inputs", inputs, counts, group_size)?;
        named.reduce_scatter(inputs, op)
    })
}
