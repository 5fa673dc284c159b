//! The ordered collectives that combine elements.

use std::ffi::c_void;

use halay_core::with_element;
use halay_engine::Kind;

use crate::call::Call;
use crate::caller::{Caller, index};
use crate::options::{halay_op, halay_options, halay_type};
use crate::span::Output;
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
    unsafe { Caller::of("halay_allreduce") }.run_ordered(set, Kind::Allreduce, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let how = call.options.reduction(op)?;
        if input == output {
            let buffer: Output = call.tensor("output", output, count, 0)?;
            return Ok(
                with_element!(call.dtype, T => call.set.allreduce(&mut buffer.of::<T>(), how))?,
            );
        }
        let (input, output) = call.apart((input, count), (output, count))?;
        let input = input.shaped(call.shape(0)?);
        Ok(with_element!(call.dtype, T => {
            call.set.allreduce_into(&input.of::<T>(), &mut output.of(), how)
        })?)
    })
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
    unsafe { Caller::of("halay_reduce") }.run_ordered(set, Kind::Reduce, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let how = call.options.reduction(op)?;
        let root = index("root", root)?;
        let buffer: Output = call.tensor("buffer", buffer, count, 0)?;
        Ok(with_element!(call.dtype, T => call.set.reduce(&mut buffer.of::<T>(), how, root))?)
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
    unsafe { Caller::of("halay_reduce_scatter") }.run_ordered(set, Kind::ReduceScatter, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let how = call.options.reduction(op)?;
        let (input, output) = call.apart((input, count), (output, output_count))?;
        let input = input.shaped(call.shape(0)?);
        Ok(with_element!(call.dtype, T => {
            call.set.reduce_scatter_into(&input.of::<T>(), &mut output.of(), how)
        })?)
    })
}
