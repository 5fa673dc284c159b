//! The ordered collectives that find their output's size, and allocate it.

use std::ffi::c_void;

use halay_core::with_element;
use halay_engine::Kind;

use crate::buffer::{Block, halay_buffer};
use crate::call::Call;
use crate::caller::{Caller, index};
use crate::options::{halay_options, halay_type};
use crate::span::Input;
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
    unsafe { Caller::of("halay_allgatherv") }.run_ordered(set, Kind::Allgather, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let out = caller.out("result", result)?;
        let input: Input = call.tensor("input", input, count, 0)?;
        let block = with_element!(call.dtype, T => {
            Block::gathered(call.set.allgather(&input.of::<T>())?)
        });
        out.put(block.hand_over());
        Ok(())
    })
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
    unsafe { Caller::of("halay_gatherv") }.run_ordered(set, Kind::Gather, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let root = index("root", root)?;
        let out = caller.out("result", result)?;
        let input: Input = call.tensor("input", input, count, 0)?;
        let block = with_element!(call.dtype, T => {
            call.set.gather(&input.of::<T>(), root)?.map_or_else(Block::empty, Block::gathered)
        });
        out.put(block.hand_over());
        Ok(())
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
    unsafe { Caller::of("halay_alltoallv") }.run_ordered(set, Kind::Alltoall, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let splits = call.splits(splits)?;
        let out = caller.out("result", result)?;
        let input: Input = call.tensor("input", input, count, 0)?;
        let block = with_element!(call.dtype, T => {
            Block::gathered(call.set.alltoall(&input.of::<T>(), splits.as_deref())?)
        });
        out.put(block.hand_over());
        Ok(())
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
    unsafe { Caller::of("halay_scatterv") }.run_ordered(set, Kind::Scatter, |caller| {
        let mut call = Call::new(caller, set, r#type, options)?;
        let root = index("root", root)?;
        let splits = if call.set.rank() == root { call.splits(splits)? } else { None };
        let out = caller.out("result", result)?;
        let input: Input = call.tensor("input", input, count, 0)?;
        let block = with_element!(call.dtype, T => {
            Block::of(call.set.scatter(&input.of::<T>(), splits.as_deref(), root)?)
        });
        out.put(block.hand_over());
        Ok(())
    })
}
