//! The calls of MPI that the `mpi` crate ties to a scope, here with requests that own their buffers.
//!
//! None of this may be used, or dropped unfinished, once MPI is finalised. The hub sees to that.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::{io, ptr};

use mpi::ffi::{self, MPI_Comm, MPI_Request};
use mpi::traits::{AsRaw, Communicator};

type Hook = Box<dyn FnOnce() + Send>;

/// A communicator of Halay's own, whose calls return their errors. It lasts as long as MPI does.
#[derive(Clone, Copy)]
pub struct Private(MPI_Comm);

/// A rank of a communicator, and a tag.
#[derive(Clone, Copy)]
pub struct Address {
    pub rank: c_int,
    pub tag: c_int,
}

pub struct Request {
    raw: MPI_Request,
    /// A send's bytes are its length, and a receive's room is its capacity.
    buffer: Vec<u8>,
    is_receive: bool,
    is_done: bool,
}

// SAFETY: these exist only where MPI allows calls from any thread at any time.
unsafe impl Send for Private {}
// SAFETY: as above.
unsafe impl Sync for Private {}
// SAFETY: as above.
unsafe impl Send for Request {}

impl Private {
    /// All ranks of `communicator` call it, under `MPI_THREAD_MULTIPLE`.
    pub fn duplicate(communicator: &impl Communicator) -> io::Result<Self> {
        let duplicate = communicator.duplicate();
        let raw = duplicate.as_raw();
        // Freeing it is a collective call, for which ranks have no common moment.
        mem::forget(duplicate);
        // SAFETY: both handles are valid.
        check(unsafe { ffi::MPI_Comm_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN) })?;
        Ok(Private(raw))
    }

    /// A `synchronous` send is done only once the receiver has matched it.
    pub fn send(self, buffer: Vec<u8>, to: Address, synchronous: bool) -> io::Result<Request> {
        let (call, count) =
            (if synchronous { ffi::MPI_Issend } else { ffi::MPI_Isend }, buffer.len() as c_int);
        // SAFETY: the request keeps the buffer, unchanged, until MPI is done with it.
        let start = |raw| unsafe {
            call(buffer.as_ptr().cast(), count, ffi::RSMPI_UINT8_T, to.rank, to.tag, self.0, raw)
        };
        Ok(Request { raw: started(start)?, buffer, is_receive: false, is_done: false })
    }

    pub fn receive(self, mut buffer: Vec<u8>, from: Address) -> io::Result<Request> {
        buffer.clear();
        let (room, count) = (buffer.as_mut_ptr().cast(), buffer.capacity() as c_int);
        // SAFETY: the request keeps the buffer, untouched, until MPI is done with it.
        let start = |raw| unsafe {
            ffi::MPI_Irecv(room, count, ffi::RSMPI_UINT8_T, from.rank, from.tag, self.0, raw)
        };
        Ok(Request { raw: started(start)?, buffer, is_receive: true, is_done: false })
    }
}

impl Request {
    /// Whether it is done. This is also what lets MPI make progress.
    pub fn test(&mut self) -> io::Result<bool> {
        if self.is_done {
            return Ok(true);
        }
        let (mut flag, mut count, mut status) = (0, 0, MaybeUninit::zeroed());
        // SAFETY: the request is active. A finished receive has filled `count` bytes of the capacity.
        unsafe {
            check(ffi::MPI_Test(&mut self.raw, &mut flag, status.as_mut_ptr()))?;
            self.is_done = flag != 0;
            if self.is_done && self.is_receive {
                check(ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut count))?;
                self.buffer
                    .set_len(usize::try_from(count).unwrap_or(0).min(self.buffer.capacity()));
            }
        }
        Ok(self.is_done)
    }

    /// The buffer of a request that is done.
    pub fn into_buffer(mut self) -> Vec<u8> {
        if self.is_done { mem::take(&mut self.buffer) } else { Vec::new() }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: the request is active, or null after an error. Waiting could hang if a message is
        // half way here, so an unfinished one is freed, and its buffer left to MPI for good.
        unsafe {
            if self.is_done || self.raw == ffi::RSMPI_REQUEST_NULL {
                return;
            }
            if self.is_receive {
                ffi::MPI_Cancel(&mut self.raw);
            }
            if !self.test().unwrap_or(false) {
                if self.raw != ffi::RSMPI_REQUEST_NULL {
                    ffi::MPI_Request_free(&mut self.raw);
                }
                mem::forget(mem::take(&mut self.buffer));
            }
        }
    }
}

/// Runs `hook` at the start of `MPI_Finalize`, while calls still work, as the standard provides for
/// the attributes of `MPI_COMM_SELF`.
pub fn before_finalizing(hook: impl FnOnce() + Send + 'static) -> io::Result<()> {
    unsafe extern "C" fn run(_: MPI_Comm, _: c_int, hook: *mut c_void, _: *mut c_void) -> c_int {
        // SAFETY: MPI hands back the box below, once.
        (unsafe { Box::from_raw(hook.cast::<Hook>()) })();
        0
    }
    unsafe extern "C" fn copy_nothing(
        _: MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copies: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI gives a place for the answer.
        unsafe { *copies = 0 };
        0
    }
    let (mut key, hook) = (0, Box::into_raw(Box::<Hook>::new(Box::new(hook))));
    // SAFETY: the callbacks have MPI's signatures, and the attribute owns the box.
    unsafe {
        check(ffi::MPI_Comm_create_keyval(
            Some(copy_nothing),
            Some(run),
            &mut key,
            ptr::null_mut(),
        ))?;
        check(ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, hook.cast()))
    }
}

fn started(start: impl FnOnce(*mut MPI_Request) -> c_int) -> io::Result<MPI_Request> {
    // SAFETY: a constant of the library.
    let mut raw = unsafe { ffi::RSMPI_REQUEST_NULL };
    check(start(&mut raw)).map(|()| raw)
}

fn check(code: c_int) -> io::Result<()> {
    if code == 0 {
        return Ok(());
    }
    let (mut text, mut length) = (vec![0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the size that the standard asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast::<c_char>(), &mut length) };
    text.truncate(usize::try_from(length).unwrap_or(0));
    Err(io::Error::other(format!("MPI failed: {}", String::from_utf8_lossy(&text))))
}
