//! The ordered collectives that combine elements.

use std::ffi::c_void;

use halay_runtime::call::Kind;

use crate::caller::Caller;
use crate::options::{halay_op, halay_options, halay_type};
use crate::span::Buffers;
use crate::status::halay_status;
use crate::world::halay_set;

/// Combines all ranks' `input` element by element, into each one's `output`. The two may be the
/// same pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_allreduce(
    set: halay_set,
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    op: halay_op,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_allreduce") }.ordered(
        Kind::Allreduce,
        set,
        r#type,
        options,
        |call| {
            call.reduce_by(op)?;
            let buffers = call.in_place_or_apart(input, output, count)?;
            call.run(buffers)
        },
    )
}

/// As an allreduce in place, but only rank `root` gets the result. The others' buffers stay as they
/// are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_reduce(
    set: halay_set,
    buffer: *mut c_void,
    count: u64,
    r#type: halay_type,
    op: halay_op,
    root: i32,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_reduce") }.ordered(Kind::Reduce, set, r#type, options, |call| {
        call.reduce_by(op)?;
        call.root_at(root)?;
        let buffer = call.tensor("buffer", buffer, count, 0)?;
        call.run(Buffers::InPlace(buffer))
    })
}

/// Combines all ranks' `input`, and gives each its share of the rows. If they do not divide evenly,
/// the first ranks get one more. `output_count` must be the elements in this rank's share.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_reduce_scatter(
    set: halay_set,
    input: *const c_void,
    count: u64,
    output: *mut c_void,
    output_count: u64,
    r#type: halay_type,
    op: halay_op,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_reduce_scatter") }.ordered(
        Kind::ReduceScatter,
        set,
        r#type,
        options,
        |call| {
            call.reduce_by(op)?;
            let (input, output) = call.apart((input, count), (output, output_count))?;
            call.run(Buffers::Apart(input.shaped(call.shape(0)?)?, output))
        },
    )
}
