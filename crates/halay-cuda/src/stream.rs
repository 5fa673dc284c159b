//! Queues of work on a GPU, and the events that order one after another.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};
use halay_core::Result;

use crate::{Device, Pinned, interface};

/// A queue of work. No method waits for the GPU.
pub struct Stream {
    device: Arc<Device>,
    handle: usize,
    is_owned: bool,
}

/// A point in a stream.
pub struct Event {
    device: Arc<Device>,
    handle: usize,
}

impl Stream {
    /// One that does not wait for the default stream, and goes before the program's own work.
    pub fn new(device: &Arc<Device>) -> Result<Stream> {
        let (mut least, mut greatest, mut handle) = (0, 0, ptr::null_mut());
        // SAFETY: the pointers are to locals.
        device.call("cuCtxGetStreamPriorityRange", || unsafe {
            interface::cuCtxGetStreamPriorityRange(&mut least, &mut greatest)
        })?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: as above.
        device.call("cuStreamCreate", || unsafe {
            interface::cuStreamCreateWithPriority(&mut handle, flags, greatest)
        })?;
        Ok(Stream { device: device.clone(), handle: handle as usize, is_owned: true })
    }

    /// Somebody else's stream. 0 and 1 are the legacy default stream, and 2 is the default stream
    /// of whichever thread uses it.
    ///
    /// # Safety
    /// Any other `handle` must be a stream of `device` whenever a method is called.
    pub unsafe fn borrow(device: &Arc<Device>, handle: usize) -> Stream {
        Stream { device: device.clone(), handle, is_owned: false }
    }

    /// Its GPU.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The driver's handle.
    pub fn handle(&self) -> CUstream {
        self.handle as CUstream
    }

    /// Whether its work goes into a CUDA graph, and does not run.
    pub fn is_capturing(&self) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive, and the pointer is to a local.
        self.device.call("cuStreamIsCapturing", || unsafe {
            interface::cuStreamIsCapturing(self.handle(), &mut status)
        })?;
        Ok(status != none)
    }

    /// The point after all that has been enqueued.
    pub fn mark(&self) -> Result<Event> {
        let spare = self.device.spare_events.lock().pop();
        let handle = spare.map_or_else(|| self.create_event(), Ok)?;
        let event = Event { device: self.device.clone(), handle };
        // SAFETY: the event is of this stream's context.
        unsafe { self.record(event.handle) }.map(|()| event)
    }

    fn create_event(&self) -> Result<usize> {
        let (flags, mut handle) =
            (sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        let create = || unsafe { interface::cuEventCreate(&mut handle, flags) };
        self.device.call("cuEventCreate", create).map(|()| handle as usize)
    }

    /// Moves somebody else's event to the point after all that has been enqueued.
    ///
    /// # Safety
    /// `event` must be an event of this stream's GPU.
    pub unsafe fn record(&self, event: usize) -> Result<()> {
        // SAFETY: both are alive.
        let record = || unsafe { interface::cuEventRecord(event as CUevent, self.handle()) };
        self.device.call("cuEventRecord", record)
    }

    /// Holds later work until `event`, which may be dropped at once.
    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        let wait =
            || unsafe { interface::cuStreamWaitEvent(self.handle(), event.handle as CUevent, 0) };
        self.device.call("cuStreamWaitEvent", wait)
    }

    /// Enqueues a copy within the GPU.
    ///
    /// # Safety
    /// Both ranges must stay allocated, and free of other writers, until it is done.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        if to == from || bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the memory.
        let copy = || unsafe { interface::cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle()) };
        self.device.call("cuMemcpyDtoDAsync", copy)
    }

    /// Enqueues a copy to `offset` in `to`.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), and the host must keep away from those bytes meanwhile.
    pub unsafe fn to_host(
        &self,
        to: &Pinned,
        offset: usize,
        from: u64,
        bytes: usize,
    ) -> Result<()> {
        let to = to.at(offset, bytes).cast();
        // SAFETY: the caller vouches for the memory.
        let copy = || unsafe { interface::cuMemcpyDtoHAsync_v2(to, from, bytes, self.handle()) };
        self.device.call("cuMemcpyDtoHAsync", copy)
    }

    /// Enqueues a copy from `offset` in `from`.
    ///
    /// # Safety
    /// As for [`to_host`](Self::to_host).
    pub unsafe fn to_gpu(&self, to: u64, from: &Pinned, offset: usize, bytes: usize) -> Result<()> {
        let from = from.at(offset, bytes).cast();
        // SAFETY: the caller vouches for the memory.
        let copy = || unsafe { interface::cuMemcpyHtoDAsync_v2(to, from, bytes, self.handle()) };
        self.device.call("cuMemcpyHtoDAsync", copy)
    }
}

impl Event {
    /// Whether its stream has got that far.
    pub fn has_passed(&self) -> Result<bool> {
        let mut has_passed = true;
        // SAFETY: the event is alive.
        let query = || match unsafe { interface::cuEventQuery(self.handle as CUevent) } {
            CUresult::CUDA_ERROR_NOT_READY => {
                has_passed = false;
                CUresult::CUDA_SUCCESS
            }
            result => result,
        };
        self.device.call("cuEventQuery", query).map(|()| has_passed)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: it is ours. The driver lets its work finish.
            let destroy = || unsafe { interface::cuStreamDestroy_v2(self.handle()) };
            let _ = self.device.call("cuStreamDestroy", destroy);
        }
    }
}

/// Recording it again changes nothing for the streams that follow it already.
impl Drop for Event {
    fn drop(&mut self) {
        self.device.spare_events.lock().push(self.handle);
    }
}
