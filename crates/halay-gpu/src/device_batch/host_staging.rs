//! The path through pinned host memory and Halay's own transports.
//!
//! While one window travels, the next is copied from the GPU and the last is copied back. The
//! `unsafe` here rests on the batch's `Enqueued`, which keeps the buffers and the windows until
//! the copies are done, and on the host's touching a window only between its `loaded` and its
//! store.
//!
//! Each window of 2 MiB is an ordinary call on the CPU, and so gives the same bits as one.
#![allow(unsafe_code)]

use std::sync::Arc;

use halay_core::Result;
use halay_cuda::{Event, Pinned};
use halay_engine::Operation;
use halay_transport::{Fault, Progress};

use super::batch_buffers::{BatchBuffers, Load};
use super::windows::{HostWindow, Work};
use crate::device_queue::{DeviceQueue, Origin};
use crate::handover::StreamHandover;
use halay_runtime::backend::{Backend, Style};
use halay_runtime::context::Context;
use halay_runtime::host::HostBackend;

const SLOTS: usize = 3;

pub struct HostStaging {
    operation: Operation,
    style: Style,
    windows: Vec<HostWindow>,
    /// How many have travelled, and whether the next is on its way.
    travelled: usize,
    is_travelling: bool,
    /// Absent on a rank that has joined and has none of the tensors.
    copier: Option<Copier>,
}

/// Window `w` uses slot `w % SLOTS`.
struct Copier {
    device_queue: Arc<DeviceQueue>,
    origin: Origin,
    /// Empty once the device queue has them.
    handovers: Vec<Arc<StreamHandover>>,
    slots: Vec<Pinned>,
    loaded: [Option<Arc<Event>>; SLOTS],
    has_alarm: bool,
}

impl HostStaging {
    pub fn start(
        device_queue: Option<Arc<DeviceQueue>>,
        origin: Origin,
        handovers: Vec<Arc<StreamHandover>>,
        batch_buffers: &BatchBuffers,
        longest: usize,
    ) -> Result<HostStaging> {
        let windows = batch_buffers.windows(longest);
        let mut copier = device_queue.filter(|_| !handovers.is_empty()).map(|device_queue| {
            let (slots, loaded) = Default::default();
            Copier { device_queue, origin, handovers, slots, loaded, has_alarm: false }
        });
        copier.as_mut().map_or(Ok(()), |copier| copier.start(batch_buffers, &windows))?;
        let style = Style::Batch { has_absentees: batch_buffers.has_absentees, needs_stamp: false };
        let operation = batch_buffers.operation;
        Ok(HostStaging { operation, style, windows, travelled: 0, is_travelling: false, copier })
    }

    pub fn advance(
        &mut self,
        context: &Context,
        host: &mut HostBackend,
    ) -> Result<Progress, Fault> {
        let (number, copier) = (self.travelled, &mut self.copier);
        let Some(window) = self.windows.get(number) else {
            return copier
                .as_mut()
                .map_or(Ok(()), Copier::finish)
                .map(|()| Progress::Done)
                .map_err(Fault::Own);
        };
        let memory = match copier {
            None => &mut [][..],
            Some(copier) => match copier.window(number).map_err(Fault::Own)? {
                Some(memory) => memory,
                None => return Ok(Progress::Blocked),
            },
        };
        if let (Work::Slices { gaps, .. }, false) = (&window.work, self.is_travelling) {
            gaps.iter().for_each(|gap| memory[gap.clone()].fill(0));
        }
        let mut tensors = window.tensors(memory);
        if !std::mem::replace(&mut self.is_travelling, true) {
            match &window.work {
                Work::Exchange { sent, received, .. } => {
                    host.start_exchange(context, sent, received)
                }
                Work::Slices { .. } => {
                    host.start_part(context, &self.operation, self.style, &tensors)?
                }
            }
        }
        let progress = host.advance(context, &mut tensors)?;
        if progress != Progress::Done {
            return Ok(progress);
        }
        drop(tensors);
        (self.travelled, self.is_travelling) = (number + 1, false);
        let turned = copier.as_mut().map_or(Ok(()), |copier| copier.turn(&self.windows, number));
        turned.map(|()| Progress::Moved).map_err(Fault::Own)
    }
}

impl Copier {
    fn start(&mut self, batch_buffers: &BatchBuffers, windows: &[HostWindow]) -> Result<()> {
        let device_queue = self.device_queue.clone();
        let bytes = windows.iter().map(|window| window.bytes).max().unwrap_or(0);
        self.slots = windows
            .iter()
            .take(SLOTS)
            .map(|_| device_queue.pinned(bytes))
            .collect::<Result<_>>()?;
        for handover in &self.handovers {
            handover.precede(&device_queue.to_host)?;
            handover.precede(&device_queue.to_gpu)?;
        }
        if let Load::Exchanged { sent, received } = &batch_buffers.load {
            for (own, back) in sent[batch_buffers.rank].iter().zip(&received[batch_buffers.rank]) {
                // SAFETY: see the module.
                unsafe { device_queue.to_gpu.copy(back.address, own.address, own.bytes) }?;
            }
        }
        windows
            .iter()
            .take(SLOTS)
            .enumerate()
            .try_for_each(|(slot, window)| self.load(window, slot))
    }

    /// The memory of window `number`, once it has come from the GPU.
    fn window(&mut self, number: usize) -> Result<Option<&mut [u8]>> {
        let slot = number % SLOTS;
        if let Some(loaded) = &self.loaded[slot] {
            if !loaded.has_passed()? {
                if !std::mem::replace(&mut self.has_alarm, true) {
                    self.device_queue.set_alarm(loaded, &self.origin);
                }
                return Ok(None);
            }
            // An input that an aborted kernel has left undefined must not reach other ranks.
            self.device_queue.check_health()?;
            (self.loaded[slot], self.has_alarm) = (None, false);
        }
        Ok(Some(self.slots[slot].contents()))
    }

    /// Stores window `number`, and then loads the next that uses its slot.
    fn turn(&mut self, windows: &[HostWindow], number: usize) -> Result<()> {
        let (DeviceQueue { to_gpu, to_host, .. }, slot) = (&*self.device_queue, number % SLOTS);
        for &(span, offset) in &windows[number].stores {
            // SAFETY: see the module.
            unsafe { to_gpu.to_gpu(span.address, &self.slots[slot], offset, span.bytes) }?;
        }
        let Some(next) = windows.get(number + SLOTS) else { return Ok(()) };
        to_host.follow(&to_gpu.mark()?)?;
        self.load(next, slot)
    }

    fn load(&mut self, window: &HostWindow, slot: usize) -> Result<()> {
        let stream = &self.device_queue.to_host;
        for &(span, offset) in &window.loads {
            // SAFETY: see the module.
            unsafe { stream.to_host(&self.slots[slot], offset, span.address, span.bytes) }?;
        }
        self.loaded[slot] = Some(Arc::new(stream.mark()?));
        Ok(())
    }

    /// The last copies back are not waited for.
    fn finish(&mut self) -> Result<()> {
        let done = Arc::new(self.device_queue.to_gpu.mark()?);
        let (handovers, slots) =
            (std::mem::take(&mut self.handovers), std::mem::take(&mut self.slots));
        self.device_queue.keep_until(done, self.origin.clone(), false, handovers, slots);
        Ok(())
    }
}

/// A batch that fails half-way may have copies under way in both directions.
impl Drop for Copier {
    fn drop(&mut self) {
        if !self.handovers.is_empty() {
            let DeviceQueue { to_gpu, to_host, .. } = &*self.device_queue;
            let _ = to_host.mark().and_then(|loaded| to_gpu.follow(&loaded));
            let _ = self.finish();
        }
    }
}
