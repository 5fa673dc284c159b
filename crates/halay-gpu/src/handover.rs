//! Passing a call's buffers from the program's streams to Halay's, and back.
//!
//! The way back is taken only when the program asks for the result. Any sooner, and the rest of its
//! backward pass would queue behind the collective.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use halay_core::Result;
use halay_cuda::{Device, Event, Stream};
use parking_lot::Mutex;

use crate::Raw;
use halay_runtime::call::{DeviceMemory, Handover, Tensor, invalid};

/// One for each call. Whoever enqueues work on its buffers keeps it until that is done.
pub struct StreamHandover {
    device: Arc<Device>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Where the program's streams were when they lent the buffers.
    ready: Vec<Arc<Event>>,
    /// Those streams and cudarc's events, until they have the buffers back.
    streams: Vec<Stream>,
    trackers: Vec<(Stream, usize)>,
    is_left_to_caller: bool,
    owners: Vec<Arc<dyn Send + Sync>>,
    /// Absent if no work was enqueued.
    done: Option<Arc<Event>>,
}

impl StreamHandover {
    pub fn new(device: &Arc<Device>) -> Arc<Self> {
        Arc::new(StreamHandover { device: device.clone(), state: Mutex::default() })
    }

    /// Those of a batch's calls.
    pub fn of(tensors: &[Tensor]) -> Vec<Arc<Self>> {
        let all = tensors.iter().filter_map(|tensor| tensor.device.as_ref());
        let all = all.map(|memory| memory.handover.clone() as Arc<dyn Any + Send + Sync>);
        let mut handovers = Vec::from_iter(all.filter_map(|handover| handover.downcast().ok()));
        handovers.dedup_by(|a, b| Arc::ptr_eq(a, b));
        handovers
    }

    /// Holds the later work of `stream` until the buffers are ready.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        self.state.lock().ready.iter().try_for_each(|ready| stream.follow(ready))
    }

    /// Has the buffers be ready no sooner than `event`.
    pub fn start_after(&self, event: &Arc<Event>) {
        self.state.lock().ready.push(event.clone());
    }

    /// The point after all work on the buffers, once there is any.
    pub fn done(&self) -> Option<Arc<Event>> {
        self.state.lock().done.clone()
    }

    /// Notes the point after all work on the buffers.
    pub fn end_at(&self, done: &Arc<Event>) {
        self.state.lock().done = Some(done.clone());
    }

    fn check(&self, raw: &Raw) -> Result<()> {
        let (Raw { address, dtype, device: claimed, .. }, device) = (raw, &self.device);
        if *claimed != device.number() {
            return Err(invalid(format!(
                "a buffer is on GPU {claimed}, but this rank uses {device}; start a rank for each GPU"
            )));
        }
        if raw.count()? == 0 {
            return Ok(());
        }
        Err(invalid(match device.home_of(*address)? {
            None => format!("{address:#x} is not GPU memory; give CPU buffers to the CPU's calls"),
            Some(home) if home != *claimed => {
                format!("{address:#x} is on GPU {home}, not on {device}; give its own number")
            }
            Some(_) if address % dtype.size() as u64 != 0 => {
                format!("{address:#x} is not aligned for {dtype}; copy the buffer")
            }
            Some(_) => return Ok(()),
        }))
    }
}

impl Handover for StreamHandover {
    fn add(&self, buffers: &[&DeviceMemory]) -> Result<()> {
        let (mut state, mut seen) = (self.state.lock(), Vec::new());
        for raw in raws(buffers) {
            self.check(raw)?;
            // SAFETY: a buffer's stream lives as long as the buffer does.
            let stream = || unsafe { Stream::borrow(&self.device, raw.stream) };
            if !seen.contains(&raw.stream) {
                if stream().is_capturing()? {
                    return Err(invalid(
                        "the buffer's stream is capturing a CUDA graph; make this call outside it",
                    ));
                }
                seen.push(raw.stream);
                state.ready.push(Arc::new(stream().mark()?));
                state.streams.push(stream());
            }
            state.trackers.extend(raw.tracker.map(|tracker| (stream(), tracker)));
            state.owners.extend(raw.owner.clone());
        }
        Ok(())
    }

    fn complete(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        let (streams, trackers) =
            (std::mem::take(&mut state.streams), std::mem::take(&mut state.trackers));
        let Some(done) = state.done.as_ref().filter(|_| !state.is_left_to_caller) else {
            return Ok(());
        };
        streams.iter().try_for_each(|stream| stream.follow(done))?;
        // SAFETY: a slice's event lives as long as the slice does.
        trackers.iter().try_for_each(|(stream, tracker)| unsafe { stream.record(*tracker) })
    }

    fn leave_to_caller(&self) {
        self.state.lock().is_left_to_caller = true;
    }

    unsafe fn complete_on(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for it.
        let stream = unsafe { Stream::borrow(&self.device, stream) };
        self.done().map_or(Ok(()), |done| stream.follow(&done))?;
        let owners = std::mem::take(&mut self.state.lock().owners);
        drop(owners);
        Ok(())
    }

    fn has_finished(&self) -> Result<bool> {
        self.done().map_or(Ok(true), |done| done.has_passed())
    }
}

pub fn raws<'a>(buffers: &[&'a DeviceMemory]) -> impl Iterator<Item = &'a Raw> {
    buffers.iter().filter_map(|buffer| buffer.details.downcast_ref())
}
