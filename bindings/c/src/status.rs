//! Error codes, and the text that goes with each thread's last.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use halay::{Error, ErrorKind};
use halay_core::loans::Holder;

/// `HALAY_OK`, or a `HALAY_ERROR_` code. Later versions may add codes.
pub type halay_status = i32;

/// The call succeeded.
pub const HALAY_OK: halay_status = 0;
/// A setting is bad, missing, or differs between ranks.
pub const HALAY_ERROR_SETTING: halay_status = 1;
/// The ranks could not find, authenticate or reach each other.
pub const HALAY_ERROR_START: halay_status = 2;
/// An argument was refused. Nothing was sent, and the world still works.
pub const HALAY_ERROR_INVALID_CALL: halay_status = 3;
/// Ranks made different calls. A named call fails alone; an ordered one fails the world.
pub const HALAY_ERROR_MISMATCH: halay_status = 4;
/// A rank died, froze or became unreachable. The world has failed.
pub const HALAY_ERROR_PEER_LOST: halay_status = 5;
/// A rank shut down before making this call.
pub const HALAY_ERROR_PEER_LEFT: halay_status = 6;
/// A live rank did not make the call within `HALAY_STALL_TIMEOUT`. The world has failed.
pub const HALAY_ERROR_TIMEOUT: halay_status = 7;
/// This rank shut the world down, or removed the set, during the call.
pub const HALAY_ERROR_SHUT_DOWN: halay_status = 8;
/// The operating system refused memory, a descriptor or a thread.
pub const HALAY_ERROR_SYSTEM: halay_status = 9;
/// With `HALAY_CHECK_FINITE=1`, an input held NaN or infinity.
pub const HALAY_ERROR_NOT_FINITE: halay_status = 10;
/// A value could not be serialised, or arrived as another type.
pub const HALAY_ERROR_VALUE: halay_status = 11;
/// A GPU, its driver or NCCL is missing, or refused a call.
pub const HALAY_ERROR_DEVICE: halay_status = 12;
/// A checkpoint could not be written, or is damaged.
pub const HALAY_ERROR_CHECKPOINT: halay_status = 13;
/// A handle is spent, of another kind, or never was one. Nothing was done.
pub const HALAY_ERROR_HANDLE: halay_status = 14;
/// A bug in Halay. Shut the world down before using the call's buffers again.
pub const HALAY_ERROR_INTERNAL: halay_status = 15;
/// A failure that has no code of its own. Its message says what it is.
pub const HALAY_ERROR_OTHER: halay_status = 16;

/// What happened, where, and what to do, for the last call that failed on this thread. It is UTF-8,
/// never null, and lasts until this thread's next failure or its end.
#[unsafe(no_mangle)]
pub extern "C" fn halay_error_message() -> *const c_char {
    LAST.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The rank of the world that this thread's last failure blames, or -1 if there is no single one.
#[unsafe(no_mangle)]
pub extern "C" fn halay_error_rank() -> i32 {
    LAST.try_with(|last| last.borrow().1).ok().flatten().map_or(-1, |rank| rank as i32)
}

/// The name of a code, such as "HALAY_ERROR_MISMATCH", or else "unknown". It lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn halay_status_name(status: halay_status) -> *const c_char {
    let name: &CStr = match status {
        HALAY_OK => c"HALAY_OK",
        HALAY_ERROR_SETTING => c"HALAY_ERROR_SETTING",
        HALAY_ERROR_START => c"HALAY_ERROR_START",
        HALAY_ERROR_INVALID_CALL => c"HALAY_ERROR_INVALID_CALL",
        HALAY_ERROR_MISMATCH => c"HALAY_ERROR_MISMATCH",
        HALAY_ERROR_PEER_LOST => c"HALAY_ERROR_PEER_LOST",
        HALAY_ERROR_PEER_LEFT => c"HALAY_ERROR_PEER_LEFT",
        HALAY_ERROR_TIMEOUT => c"HALAY_ERROR_TIMEOUT",
        HALAY_ERROR_SHUT_DOWN => c"HALAY_ERROR_SHUT_DOWN",
        HALAY_ERROR_SYSTEM => c"HALAY_ERROR_SYSTEM",
        HALAY_ERROR_NOT_FINITE => c"HALAY_ERROR_NOT_FINITE",
        HALAY_ERROR_VALUE => c"HALAY_ERROR_VALUE",
        HALAY_ERROR_DEVICE => c"HALAY_ERROR_DEVICE",
        HALAY_ERROR_CHECKPOINT => c"HALAY_ERROR_CHECKPOINT",
        HALAY_ERROR_HANDLE => c"HALAY_ERROR_HANDLE",
        HALAY_ERROR_INTERNAL => c"HALAY_ERROR_INTERNAL",
        HALAY_ERROR_OTHER => c"HALAY_ERROR_OTHER",
        _ => c"unknown",
    };
    name.as_ptr()
}

thread_local! {
    /// A message and the blamed rank. It is gone by the time that `atexit` handlers run.
    static LAST: RefCell<(CString, Option<usize>)> = RefCell::default();
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) enum Failure {
    /// Its text already names the call.
    Library(Error),
    Interface(halay_status, String),
}

impl Failure {
    /// Says which member of a group was refused.
    pub fn about(self, member: impl Display) -> Self {
        match self {
            Failure::Interface(code, text) => Failure::Interface(code, format!("{member}: {text}")),
            library => library,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Library(error)
    }
}

impl<B> From<halay::Failed<B>> for Failure {
    fn from(failed: halay::Failed<B>) -> Self {
        Failure::Library(failed.into())
    }
}

#[cold]
pub(crate) fn invalid(message: impl Display) -> Failure {
    Failure::Interface(HALAY_ERROR_INVALID_CALL, message.to_string())
}

#[cold]
pub(crate) fn overlaps(buffer: &str, holder: Holder) -> Failure {
    invalid(format_args!("{buffer} overlaps {holder}"))
}

/// Runs the body of an exported `function`, and turns its failure or panic into a code.
#[inline]
pub(crate) fn guard(function: &str, body: impl FnOnce() -> Result) -> halay_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => HALAY_OK,
        Ok(Err(failure)) => record(function, failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            let message = format!("a bug in Halay, which deserves a report: {text}");
            record(function, Failure::Interface(HALAY_ERROR_INTERNAL, message))
        }
    }
}

#[cold]
fn record(function: &str, failure: Failure) -> halay_status {
    let (status, message, rank) = match failure {
        Failure::Library(error) => (code_of(error.kind()), error.to_string(), error.rank()),
        Failure::Interface(status, message) => (status, format!("{function}: {message}"), None),
    };
    // A rank written in another language can put a zero byte in a name.
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    _ = LAST.try_with(|last| last.replace((message, rank)));
    status
}

fn code_of(kind: ErrorKind) -> halay_status {
    match kind {
        ErrorKind::Setting => HALAY_ERROR_SETTING,
        ErrorKind::Start => HALAY_ERROR_START,
        ErrorKind::InvalidCall => HALAY_ERROR_INVALID_CALL,
        ErrorKind::Mismatch => HALAY_ERROR_MISMATCH,
        ErrorKind::PeerLost => HALAY_ERROR_PEER_LOST,
        ErrorKind::PeerLeft => HALAY_ERROR_PEER_LEFT,
        ErrorKind::Timeout => HALAY_ERROR_TIMEOUT,
        ErrorKind::ShutDown => HALAY_ERROR_SHUT_DOWN,
        ErrorKind::System => HALAY_ERROR_SYSTEM,
        ErrorKind::NotFinite => HALAY_ERROR_NOT_FINITE,
        ErrorKind::Value => HALAY_ERROR_VALUE,
        ErrorKind::Device => HALAY_ERROR_DEVICE,
        ErrorKind::Checkpoint => HALAY_ERROR_CHECKPOINT,
        _ => HALAY_ERROR_OTHER,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code_with_its_whole_text() {
        let index = std::hint::black_box(7);
        assert_eq!(guard("halay_wait", || panic!("slot\0{index}")), HALAY_ERROR_INTERNAL);
        let expected = c"halay_wait: a bug in Halay, which deserves a report: slot\\07";
        LAST.with_borrow(|last| assert_eq!(*last, (expected.into(), None)));
    }
}
