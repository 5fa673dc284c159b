//! Messages from one rank to another.

use std::ffi::c_void;

use halay_runtime::call::Kind;

use crate::call::Arguments;
use crate::caller::{Caller, index};
use crate::options::{halay_options, halay_type};
use crate::span::Buffers;
use crate::status::halay_status;
use crate::world::halay_set;

/// Sends `input` to rank `to`, which must receive as many elements of the same type. Messages from
/// one rank to another arrive in order. It may wait for the receiver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_send(
    set: halay_set,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    to: i32,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_send") }.run(|caller| {
        let mut call = Arguments::new(caller, Kind::Send, set, r#type, options)?;
        let to = index("to", to)?;
        let mut input = Buffers::Read(call.tensor("input", input, count, 0)?);
        Ok(call.set.untyped().run_messages(Some((input.operand(), to)), None)?)
    })
}

/// Fills `output` with the next message from rank `from`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_receive(
    set: halay_set,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    from: i32,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_receive") }.run(|caller| {
        let mut call = Arguments::new(caller, Kind::Send, set, r#type, options)?;
        let from = index("from", from)?;
        let mut output = Buffers::InPlace(call.tensor("output", output, count, 0)?);
        Ok(call.set.untyped().run_messages(None, Some((output.operand(), from)))?)
    })
}

/// Sends and receives at the same time, as ranks that send to each other must.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_send_receive(
    set: halay_set,
    input: *const c_void,
    count: u64,
    to: i32,
    output: *mut c_void,
    output_count: u64,
    from: i32,
    r#type: halay_type,
    options: *const halay_options,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_send_receive") }.run(|caller| {
        let mut call = Arguments::new(caller, Kind::Send, set, r#type, options)?;
        let to = index("to", to)?;
        let from = index("from", from)?;
        let (input, output) = call.apart((input, count), (output, output_count))?;
        let (mut input, mut output) = (Buffers::Read(input), Buffers::InPlace(output));
        Ok(call
            .set
            .untyped()
            .run_messages(Some((input.operand(), to)), Some((output.operand(), from)))?)
    })
}
