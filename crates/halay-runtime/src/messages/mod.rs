//! Messages with tags, received in any order and from any rank.
//!
//! A small message travels at once, and the receiver keeps it until it is asked for. The sender has
//! *credit* for only so many bytes of those. Any other is first *offered*, and travels straight into
//! its buffer once the receiver has accepted it.
//!
//! A small message has up to 64 KiB. An offered one travels in parts of 1 MiB, between which other
//! messages can pass.

mod driver;
mod frame;
mod incoming;
mod on_device;
mod outgoing;

use std::fmt;
use std::sync::Arc;

use halay_core::{DType, Error, ErrorKind, Result};
use halay_engine::Kind;

use self::driver::{MessageDriver, Shared};
use self::frame::Summary;
pub use self::on_device::DeviceMessages;
use crate::call::{Call, Tensor, invalid};
use crate::context::{Context, Traffic};
use crate::engine::{AfterSubmit, Engine};
use crate::signature::fingerprint;
use crate::status::{CallQueue, Operation, Record, seconds};
use crate::ticket::Ticket;

pub type Messages = Engine<MessageDriver>;

/// What a send or a receive is matched by. An allocator of a receive is told the sender as its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub tag: u64,
    /// Only a receive may leave it open.
    pub peer: Option<usize>,
}

/// A send or a receive that has not ended.
pub struct Posted {
    description: Description,
    dtype: DType,
    tensor: Tensor<'static>,
    ticket: Arc<Ticket>,
}

/// How errors and records name one.
#[derive(Clone, Copy)]
pub struct Description {
    kind: Kind,
    envelope: Envelope,
    /// As the world counts it.
    global_peer: Option<usize>,
}

/// The calls that have ended since they were last published, and the bytes of those that succeeded.
#[derive(Default)]
struct Outcomes {
    calls: Vec<(Arc<Ticket>, Description, Option<Error>)>,
    bytes: u64,
    /// Those that have gone on to a device's queue.
    forwarded: usize,
}

impl Messages {
    pub fn open(context: &Arc<Context>, on_device: &Arc<DeviceMessages>) -> Result<Arc<Self>> {
        let driver = MessageDriver::new(context, on_device.clone());
        let messages = Engine::new(context.clone(), driver, Shared::default())?;
        context.job.diagnostics.registry.add_queue(messages.clone());
        Ok(messages)
    }

    pub fn post(
        self: &Arc<Self>,
        envelope: Envelope,
        Call { operation, mut tensors, .. }: Call<'static>,
        ticket: Arc<Ticket>,
        then: AfterSubmit,
    ) -> Result<()> {
        let (context, description) =
            (&self.context, envelope.describe(&self.context, operation.kind));
        match (operation.kind, envelope.peer) {
            (Kind::Send | Kind::Receive, Some(peer)) => context.check_peer(peer)?,
            (Kind::Receive, None) if context.size() > 1 => {}
            _ => return Err(invalid("there is no other rank")),
        }
        let Some(tensor) = tensors.pop().filter(|_| tensors.is_empty()) else {
            return Err(invalid("a message with a tag is one buffer"));
        };
        self.admit(|shared| {
            shared.inbox.push(Posted { description, dtype: operation.dtype, tensor, ticket });
            Ok(then)
        })
    }

    /// Starts a call's stall clock. A receive may rightly stay open while nobody waits for it.
    pub fn note_wait(&self, description: Description, ticket: &Arc<Ticket>) {
        if !self.context.may_wait_for_ever() {
            let now_ns = self.context.job.diagnostics.now_ns();
            self.with_shared(|shared| shared.note_wait(now_ns, description, ticket));
        }
    }

    /// The messages sent and received, and their bytes.
    pub fn completed(&self) -> (u64, u64) {
        self.with_shared(|shared| shared.completed)
    }

    /// Lets pending calls finish or fail. Returns a channel's number that no other rank has, for
    /// which this one's departure is passed on at once.
    pub fn settle(&self) -> (u64, u64) {
        self.stop_background();
        let own = [self.context.channel_number(Traffic::Messages), self.context.rank as u64];
        (fingerprint(own), 0)
    }
}

impl CallQueue for Messages {
    fn add_to(&self, record: &mut Record, now_ns: u64) {
        for (since_ns, description) in self.with_shared(|shared| Vec::from_iter(shared.waits())) {
            let (call, age_s) = (description.to_string(), seconds(now_ns.saturating_sub(since_ns)));
            let set = format!("{:x} messages", self.context.id);
            record.pending.push(Operation { call, set, sequence: None, age_s: Some(age_s) });
            record.pending_count += 1;
        }
    }
}

impl Envelope {
    pub(crate) fn describe(self, context: &Context, kind: Kind) -> Description {
        Description {
            kind,
            envelope: self,
            global_peer: self.peer.map(|peer| context.global(peer)),
        }
    }
}

impl Posted {
    fn count(&self) -> usize {
        self.tensor.bytes() / self.dtype.size()
    }

    fn is_on_device(&self) -> bool {
        self.tensor.device.is_some()
    }

    /// Readies a receive's buffer for what the member `from`, which is rank `global`, has `sent`.
    fn make_room(&mut self, sent: Summary, from: usize, global: usize) -> Result<()> {
        let mismatch = |what: &dyn fmt::Display| {
            let message = format!("rank {global} sent {} {}, and {what}", sent.count, sent.dtype);
            Error::new(ErrorKind::Mismatch, message)
        };
        if sent.is_on_device != self.is_on_device() {
            let [there, here] = [sent.is_on_device, self.is_on_device()]
                .map(|is_on_device| if is_on_device { "a GPU" } else { "the CPU" });
            let what = format!("it is on {there}, but the buffer is on {here}; move one of them");
            return Err(mismatch(&what));
        }
        let is_open = self.tensor.uneven.is_some();
        if sent.dtype != self.dtype || !is_open && sent.count != self.count() {
            let count = if is_open { "is of".into() } else { format!("has {}", self.count()) };
            return Err(mismatch(&format_args!("the buffer {count} {}", self.dtype)));
        }
        let allocated = self.tensor.allocate(sent.count, vec![from]).map_err(|why| mismatch(&why));
        if sent.is_on_device {
            (self.tensor.rows, self.tensor.row_bytes) = (sent.count, sent.dtype.size());
            return allocated;
        }
        allocated.and_then(|()| match self.tensor.region.output_bytes() == sent.bytes() {
            true => Ok(()),
            false => {
                Err(invalid("a receive needs a buffer to write, with no shape if it is allocated"))
            }
        })
    }
}

impl Outcomes {
    fn succeed(&mut self, call: Posted) {
        let region = &call.tensor.region;
        self.bytes += region.input_bytes().max(region.output_bytes()) as u64;
        self.calls.push((call.ticket, call.description, None));
    }

    fn fail(&mut self, call: Posted, error: Error) {
        self.calls.push((call.ticket, call.description, Some(error)));
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, self.global_peer) {
            (Kind::Receive, Some(peer)) => write!(f, "message from rank {peer}")?,
            (_, Some(peer)) => write!(f, "message to rank {peer}")?,
            (_, None) => f.write_str("message from any rank")?,
        }
        write!(f, " with tag {}", self.envelope.tag)
    }
}
