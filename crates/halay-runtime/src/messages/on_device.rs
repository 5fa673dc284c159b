//! Messages between buffers on devices.
//!
//! Such a message is always offered. Both ends learn of acceptances in one order, and in that order
//! each starts an ordered call, on a stream that the two have for this direction.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use halay_core::Result;
use halay_engine::{Kind, Operation};
use parking_lot::Mutex;

use super::Posted;
use crate::call::Call;
use crate::context::Context;
use crate::device::SharedDevice;
use crate::ordered::{Ordered, Started};
use crate::ticket::Ticket;

/// Keeps the identifier of such a stream apart from that of any other.
const SALT: u64 = u64::MAX - 1;

pub struct DeviceMessages {
    device: SharedDevice,
    /// By sender and receiver.
    pairs: Mutex<HashMap<(usize, usize), Pair>>,
}

type Pair = (Arc<Ordered>, Arc<Started>);

impl DeviceMessages {
    pub fn new(device: &SharedDevice) -> Self {
        DeviceMessages { device: device.clone(), pairs: Mutex::default() }
    }

    pub fn pairs(&self) -> Vec<Pair> {
        self.pairs.lock().values().cloned().collect()
    }

    /// The queue that a message has gone on to, if it has.
    pub fn queue_of(&self, ticket: &Ticket) -> Option<Arc<Started>> {
        let ends = ticket.forwarded.get()?;
        self.pairs.lock().get(ends).map(|(_, started)| started.clone())
    }

    /// Starts this rank's end of a message that was accepted.
    pub(super) fn start(&self, context: &Context, peer: usize, posted: Posted) -> Result<()> {
        let Posted { description, dtype, tensor, ticket } = posted;
        let is_sending = description.kind == Kind::Send;
        let (from, to) = if is_sending { (context.rank, peer) } else { (peer, context.rank) };
        let (stream, started) = self.pair(context, from, to)?;
        let mut call = Call::empty(Kind::Send);
        call.operation = Operation {
            root: (from > to).into(),
            on_gpu: true,
            ..Operation::new(Kind::Send, dtype)
        };
        call.shapes.push_flat(tensor.bytes() / dtype.size());
        call.tensors.push(tensor);
        started.adopt(&stream, call, &ticket)?;
        let _ = ticket.forwarded.set((from, to));
        Ok(())
    }

    fn pair(&self, context: &Context, from: usize, to: usize) -> Result<Pair> {
        let mut pairs = self.pairs.lock();
        // Under the lock, so that closing misses none.
        context.check_open()?;
        Ok(match pairs.entry((from, to)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => {
                let stream = Arc::new(Ordered::new(context.pair(SALT, from, to), &self.device)?);
                let started = Started::open(&stream)?;
                slot.insert((stream, started)).clone()
            }
        })
    }
}
