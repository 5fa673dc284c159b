//! Messages with a tag, which return at once.

use std::ffi::c_void;

use halay::DType;
use halay_runtime::call::Kind;
use halay_runtime::{Envelope, Matching};

use crate::call::Arguments;
use crate::caller::{Caller, index};
use crate::options::{halay_options, halay_type};
use crate::pending::halay_pending;
use crate::span::Buffers;
use crate::status::halay_status;
use crate::world::halay_set;

/// Begins to send `input` to rank `to`. It may not be done until that rank has posted a receive
/// with this `tag`, on a GPU if `input` is. It is never matched with `halay_receive`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_send(
    set: halay_set,
    tag: u64,
    input: *const c_void,
    count: u64,
    r#type: halay_type,
    to: i32,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_send") }.run(|caller| {
        let envelope = Envelope { tag, peer: Some(index("to", to)?) };
        let call = Arguments::new(caller, Kind::Send, set, r#type, options)?;
        call.submit(Matching::Envelope(envelope), pending, |call| {
            Ok(vec![Buffers::Read(call.tensor("input", input, count, 0)?)])
        })
    })
}

/// Begins to fill `output` with the oldest message from rank `from` that has this `tag`. That must
/// have as many elements of the same type. Its stall timeout counts from `halay_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_receive(
    set: halay_set,
    tag: u64,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    from: i32,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_receive") }.run(|caller| {
        let envelope = Envelope { tag, peer: Some(index("from", from)?) };
        let call = Arguments::new(caller, Kind::Receive, set, r#type, options)?;
        call.submit(Matching::Envelope(envelope), pending, |call| {
            Ok(vec![Buffers::InPlace(call.tensor("output", output, count, 0)?)])
        })
    })
}

/// The same from any rank, which it puts in `from`. The call holds that as it does `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_submit_receive_any(
    set: halay_set,
    tag: u64,
    output: *mut c_void,
    count: u64,
    r#type: halay_type,
    from: *mut i32,
    options: *const halay_options,
    pending: *mut halay_pending,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_submit_receive_any") }.run(|caller| {
        let call = Arguments::new(caller, Kind::Receive, set, r#type, options)?;
        call.submit(Matching::Envelope(Envelope { tag, peer: None }), pending, |call| {
            let output = call.tensor("output", output, count, 0)?;
            call.dtype = DType::I32;
            Ok(vec![Buffers::FromAny(output, call.span("from", from.cast(), 1)?)])
        })
    })
}
