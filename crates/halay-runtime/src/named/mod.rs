//! Named calls: negotiated over the tree, fused into batches, and run on a channel of their own.

mod batch;
mod driver;
mod join;
mod names;
mod report;
mod stall;
mod tree_links;

use std::sync::Arc;

use halay_core::Result;
use halay_engine::{Position, Request};
use halay_kernels::prefetch;

pub use self::batch::about;
use self::batch::{Outcome, Submitted};
use self::driver::{NamedDriver, Shared};
pub use self::join::join;
use crate::call::{Call, recall_residuals};
use crate::context::{Context, Traffic};
use crate::counters::Counters;
use crate::device::SharedDevice;
use crate::engine::{AfterSubmit, Engine};
use crate::ticket::Ticket;

/// At so many calls that the driver has not seen, their submitter drives for a few passes. A burst
/// then goes out while its records are still in cache, and does not pile up for one pass.
const BURST_CALLS: usize = 128;
const BURST_PASSES: usize = 16;

pub type Named = Engine<NamedDriver>;

/// How ranks match a named call, and how urgent it is.
pub struct Naming {
    pub name: String,
    pub priority: i32,
    /// How many calls a binding has made of one.
    pub parts: u8,
    /// If the name is only a number.
    pub position: Option<Position>,
}

impl Naming {
    #[inline]
    pub fn new(name: String) -> Self {
        Naming { name, priority: 0, parts: 1, position: None }
    }
}

impl Named {
    pub fn open(context: &Arc<Context>, device: &SharedDevice) -> Result<Arc<Self>> {
        let named = Engine::new(context.clone(), NamedDriver::new(context, device), Shared::new())?;
        context.job.diagnostics.registry.add_queue(named.clone());
        Ok(named)
    }

    pub fn submit(
        self: &Arc<Self>,
        naming: &Naming,
        device: &SharedDevice,
        call: Call<'static>,
        ticket: Arc<Ticket>,
        is_awaited: bool,
    ) -> Result<()> {
        let (job, &Naming { ref name, priority, parts, position }) = (&self.context.job, naming);
        let not_finite =
            job.settings.check_finite.then(|| call.find_not_finite(&job.kernels)).flatten();
        let (Call { operation, shapes, mut tensors }, time_ns) = (call, job.diagnostics.now_ns());
        // A name that is only a number never comes again.
        if operation.reduction.quantises() && position.is_none() {
            recall_residuals(&self.context, name, operation.dtype, &mut tensors);
        }
        let exemption = device.as_ref().filter(|_| operation.on_gpu).and_then(|device| {
            device.exempt(&self.context, self.context.channel_number(Traffic::Batches))
        });
        self.admit(|shared| {
            // Small tensors lie scattered, and negotiating them takes as long as fetching them does.
            tensors
                .first()
                .inspect(|tensor| prefetch(tensor.region.input(0..tensor.region.input_bytes())));
            shared.check_not_joined()?;
            let request =
                Request { operation, shapes, not_finite, parts, position: position.map(Box::new) };
            let entry = shared.names.claim(name, request, time_ns)?;
            let outcome = Outcome { entry, ticket, error: None };
            shared.inbox.push(Submitted { outcome, tensors, priority, time_ns, exemption });
            Ok(match shared.inbox.len() {
                _ if is_awaited => AfterSubmit::Wait,
                ..BURST_CALLS => AfterSubmit::Leave,
                _ => AfterSubmit::Drive(BURST_PASSES),
            })
        })
    }

    pub fn counters(&self) -> Counters {
        self.with_shared(|shared| shared.counters.clone())
    }

    /// Lets pending calls finish or fail, and returns each channel's number and the decisions
    /// carried out on it. The context must be closing.
    pub fn settle(&self) -> [(u64, u64); 2] {
        self.stop_background();
        let [batches, urgent] = self.with_shared(|shared| shared.decisions);
        let number = |traffic| self.context.channel_number(traffic);
        [(number(Traffic::Batches), batches), (number(Traffic::Urgent), urgent)]
    }
}
