//! The ordered collectives that move equal pieces, into the program's own memory.

use std::ffi::c_void;

use halay_core::with_element;
use halay_engine::Kind;

use crate::call::Call;
use crate::caller::{Caller, index};
use crate::options::{halay_options, halay_type};
use crate::span::Output;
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
    unsafe { Caller::of("halay_broadcast") }.run_ordered(set, Kind::Broadcast, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let root = index("root", root)?;
        let buffer: Output = call.tensor("buffer", buffer, count, 0)?;
        Ok(with_element!(call.dtype, T => call.set.broadcast(&mut buffer.of::<T>(), root))?)
    })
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
    unsafe { Caller::of("halay_allgather") }.run_ordered(set, Kind::Allgather, |caller| {
let mut call = Call::new(caller, set, r#type, options)?;
let total = call.for_each_rank(count)?;
let offset = (count as usize).wrapping_mul(call.set.rank() * call.dtype.size());
if input == output.wrapping_byte_add(offset) {
let buffer: Output = call.span("output", output, total)?;
return Ok(with_element!(call.dtype, T => call.set.allgather_in_place(&mut buffer.of::<T>()))?);
}
let (input, output) = call.apart((input, count), (output, total))?;
Ok(with_element!(call.dtype, T => call.set.allgather_into(&input.of::<T>(), &mut output.of()))?)
})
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
    unsafe { Caller::of("halay_gather") }.run_ordered(set, Kind::Gather, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let root = index("root", root)?;
        let total = if call.set.rank() == root { call.for_each_rank(count)? } else { 0 };
        let (input, output) = call.apart((input, count), (output, total))?;
        Ok(with_element!(call.dtype, T => {
            call.set.gather_into(&input.of::<T>(), &mut output.of(), root)
        })?)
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
    unsafe { Caller::of("halay_scatter") }.run_ordered(set, Kind::Scatter, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let root = index("root", root)?;
        let total = if call.set.rank() == root { call.for_each_rank(count)? } else { 0 };
        let (input, output) = call.apart((input, total), (output, count))?;
        Ok(with_element!(call.dtype, T => {
            call.set.scatter_into(&input.of::<T>(), &mut output.of(), root)
        })?)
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
    unsafe { Caller::of("halay_alltoall") }.run_ordered(set, Kind::Alltoall, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let total = call.for_each_rank(count)?;
        let (input, output) = call.apart((input, total), (output, total))?;
        Ok(with_element!(call.dtype, T => call.set.alltoall_into(&input.of::<T>(), &mut output.of()))?)
    })
}
