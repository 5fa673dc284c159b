//! A non-blocking communicator: no call waits for a peer, so another thread can always abort it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use halay_core::{DType, Op, Result};
use parking_lot::Mutex;

use super::interface::{
    Comm, Config, IN_PROGRESS, Id, MAGIC, SUCCESS, UNDEFINED, data_type, reduction,
};
use super::{Nccl, OLDEST};
use crate::driver::failure;
use crate::{Device, Stream};

/// What the ranks of a new communicator meet by.
pub type UniqueId = [u8; 128];

/// One rank's end of a communicator. Dropping it aborts it.
pub struct Communicator {
    nccl: Nccl,
    device: Option<Arc<Device>>,
    /// Absent once it has ended. The lock keeps NCCL's rule of one thread at a time.
    handle: Mutex<Option<usize>>,
    aborting: Mutex<()>,
}

/// One call of NCCL. A `count` is of elements, and is that of one rank's piece where there are
/// pieces.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Transfer {
    Allreduce { from: u64, to: u64, count: usize, dtype: DType, op: Op },
    Reduce { from: u64, to: u64, count: usize, dtype: DType, op: Op, root: usize },
    ReduceScatter { from: u64, to: u64, count: usize, dtype: DType, op: Op },
    Broadcast { from: u64, to: u64, bytes: usize, root: usize },
    Allgather { from: u64, to: u64, bytes: usize },
    Send { from: u64, bytes: usize, peer: usize },
    Receive { to: u64, bytes: usize, peer: usize },
}

impl Nccl {
    /// Opens a listener in this process, which lasts until one communicator has used it.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = Id([0; 128]);
        // SAFETY: the pointer is to a local.
        self.check("ncclGetUniqueId", unsafe { (self.functions.ncclGetUniqueId)(&mut id) })?;
        Ok(id.0)
    }

    /// Work that is in progress is no failure.
    fn check(&self, call: &str, result: c_int) -> Result<()> {
        if matches!(result, SUCCESS | IN_PROGRESS) {
            return Ok(());
        }
        let text = |text: *const c_char| match text.is_null() {
            true => String::new(),
            // SAFETY: NCCL's texts are static, and end with a NUL.
            false => unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().into(),
        };
        // SAFETY: the first takes any number, and the second a null communicator.
        let (meaning, detail) = unsafe {
            let last = (self.functions.ncclGetLastError)(ptr::null_mut());
            (text((self.functions.ncclGetErrorString)(result)), text(last))
        };
        let detail = if detail.is_empty() { detail } else { format!(": {detail}") };
        Err(failure(format_args!(
            "{call} failed in NCCL {} ({}) with {meaning}{detail}; set NCCL_DEBUG=INFO to see why, \
             or HALAY_GPU=host to do without NCCL",
            self.version,
            self.path.display(),
        )))
    }
}

impl Communicator {
    /// Begins to join the other ranks; [`is_idle`](Self::is_idle) says when it has. With no
    /// `device`, NCCL takes the thread's own.
    pub fn start(
        nccl: &Nccl,
        device: Option<&Arc<Device>>,
        id: UniqueId,
        (rank, size): (usize, usize),
    ) -> Result<Communicator> {
        let _entered = device.map(|device| device.enter()).transpose()?;
        let mut config = Config {
            size: size_of::<Config>(),
            magic: MAGIC,
            version: OLDEST.0 as u32,
            blocking: 0,
            cgaClusterSize: UNDEFINED,
        };
        let (init, mut handle) = (nccl.functions.ncclCommInitRankConfig, ptr::null_mut());
        // SAFETY: the pointers are to locals, which NCCL is done with when it returns.
        let result =
            unsafe { init(&mut handle, size as c_int, Id(id), rank as c_int, &mut config) };
        // Even a failed start can leave a communicator, which must then be aborted.
        let handle = Mutex::new((!handle.is_null()).then_some(handle as usize));
        let communicator = Communicator {
            nccl: nccl.clone(),
            device: device.cloned(),
            handle,
            aborting: Mutex::default(),
        };
        nccl.check("ncclCommInitRankConfig", result).map(|()| communicator)
    }

    /// Whether NCCL has finished starting, or putting the last transfers on their stream. The
    /// error is any that it has met since, such as a broken connection.
    pub fn is_idle(&self) -> Result<bool> {
        self.with_handle(|handle| {
            let mut state = SUCCESS;
            // SAFETY: the communicator is alive, and the pointer is to a local.
            let asked = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(handle, &mut state) };
            self.nccl.check("ncclCommGetAsyncError", asked)?;
            self.nccl.check("a communicator", state).map(|()| state == SUCCESS)
        })
    }

    /// Hands NCCL `transfers` that proceed together. It must be idle, and they are on `stream`
    /// only once it is idle again: nothing else may be put there meanwhile.
    ///
    /// # Safety
    /// Their memory must stay allocated, and free of other writers, until they are done.
    pub unsafe fn enqueue(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let (nccl, functions) = (&self.nccl, &self.nccl.functions);
        self.with_handle(|handle| {
            // SAFETY: the communicator is alive, and the caller vouches for the memory. A group is
            // ended even if a call in it fails.
            unsafe {
                nccl.check("ncclGroupStart", (functions.ncclGroupStart)())?;
                let added = transfers.iter().try_for_each(|&one| self.add(handle, stream, one));
                added.and(nccl.check("ncclGroupEnd", (functions.ncclGroupEnd)()))
            }
        })
    }

    /// Ends its kernels, finished or not. It may wait for the GPU's other work. A second caller
    /// also returns only once NCCL will put nothing more on a stream.
    pub fn abort(&self) {
        let _turn = self.aborting.lock();
        self.end(self.nccl.functions.ncclCommAbort);
    }

    /// Lets what it has sent arrive, and ends it. Its kernels must be done. This may wait for the
    /// other ranks on the host to do the same.
    pub fn close(&self, patience: Duration) {
        let (start, finalize) = (Instant::now(), self.nccl.functions.ncclCommFinalize);
        // SAFETY: the communicator is alive.
        let finalize = |handle| self.nccl.check("ncclCommFinalize", unsafe { finalize(handle) });
        let mut state = self.with_handle(finalize).map(|()| false);
        while state == Ok(false) && start.elapsed() < patience {
            thread::sleep(Duration::from_millis(1));
            state = self.is_idle();
        }
        if state == Ok(true) { self.end(self.nccl.functions.ncclCommDestroy) } else { self.abort() }
    }

    fn end(&self, end: unsafe extern "C" fn(Comm) -> c_int) {
        let Some(handle) = self.handle.lock().take() else { return };
        // A fault on the GPU can keep the context from being entered, and NCCL must still be told.
        let _entered = self.device.as_ref().map(|device| device.enter());
        // SAFETY: the communicator is alive, and nobody can use it any more.
        unsafe { end(handle as Comm) };
    }

    fn with_handle<T>(&self, act: impl FnOnce(Comm) -> Result<T>) -> Result<T> {
        let _entered = self.device.as_ref().map(|device| device.enter()).transpose()?;
        let handle = self.handle.lock();
        act(handle.ok_or_else(|| failure("the NCCL communicator was aborted"))? as Comm)
    }

    unsafe fn add(&self, comm: Comm, stream: &Stream, transfer: Transfer) -> Result<()> {
        let (f, on) = (&self.nccl.functions, stream.handle().cast());
        let lacks = || failure(format_args!("NCCL cannot do {transfer:?}"));
        let (ty, by) = (|ty| data_type(ty).ok_or_else(lacks), |op| reduction(op).ok_or_else(lacks));
        let byte = ty(DType::U8)?;
        // SAFETY: the caller vouches for the communicator and the memory.
        let (name, result) = unsafe {
            match transfer {
                Transfer::Allreduce { from, to, count, dtype, op } => (
                    "ncclAllReduce",
                    (f.ncclAllReduce)(from, to, count, ty(dtype)?, by(op)?, comm, on),
                ),
                Transfer::Reduce { from, to, count, dtype, op, root } => {
                    let (dtype, op) = (ty(dtype)?, by(op)?);
                    ("ncclReduce", (f.ncclReduce)(from, to, count, dtype, op, root as _, comm, on))
                }
                Transfer::ReduceScatter { from, to, count, dtype, op } => {
                    let (dtype, op) = (ty(dtype)?, by(op)?);
                    (
                        "ncclReduceScatter",
                        (f.ncclReduceScatter)(from, to, count, dtype, op, comm, on),
                    )
                }
                Transfer::Broadcast { from, to, bytes, root } => {
                    ("ncclBroadcast", (f.ncclBroadcast)(from, to, bytes, byte, root as _, comm, on))
                }
                Transfer::Allgather { from, to, bytes } => {
                    ("ncclAllGather", (f.ncclAllGather)(from, to, bytes, byte, comm, on))
                }
                Transfer::Send { from, bytes, peer } => {
                    ("ncclSend", (f.ncclSend)(from, bytes, byte, peer as _, comm, on))
                }
                Transfer::Receive { to, bytes, peer } => {
                    ("ncclRecv", (f.ncclRecv)(to, bytes, byte, peer as _, comm, on))
                }
            }
        };
        self.nccl.check(name, result)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
