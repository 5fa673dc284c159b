//! A handle on a process set, through which every interface makes its calls.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Result};
use halay_engine::Kind;

use crate::call::{Call, Collective, Operand, attribute, invalid};
use crate::context::{Context, Job};
use crate::counters::Counters;
use crate::device::{Device, SharedDevice};
use crate::engine::AfterSubmit;
use crate::membership::{Membership, removed};
use crate::named;
use crate::ordered::{Ordered, Started};
use crate::signature::WORLD;
use crate::status::Label;
use crate::streams::Streams;
use crate::ticket::Ticket;

/// Clones are cheap, and keep the rank in its job.
#[derive(Clone)]
pub struct Set(Arc<(Arc<Streams>, Arc<Membership>)>);

/// A message with no tag, and its peer.
type Message<'a> = (Result<Operand<'a>>, usize);

impl Set {
    /// That of all ranks of a new `job`.
    pub fn world(job: Job, device: SharedDevice) -> Result<Self> {
        if let Some(path) = &job.settings.timeline {
            job.start_timeline(path).inspect_err(|error| job.session.fail(error.clone()))?;
        }
        job.session.set_handler(job.diagnostics.clone());
        Membership::new(job, device).map(|parts| Set(Arc::new(parts)))
    }

    #[inline]
    pub fn context(&self) -> &Context {
        self.streams().context()
    }

    #[inline]
    pub fn job(&self) -> &Job {
        &self.context().job
    }

    pub fn device(&self) -> Option<&dyn Device> {
        self.streams().device.as_deref()
    }

    /// Makes an ordered call, and returns when it is done. An error in place of the `operand` is a
    /// refusal like any other.
    #[inline(always)]
    pub fn run(&self, collective: Collective, operand: Result<Operand>) -> Result<()> {
        let (streams, mut call) = (self.streams(), Call::empty(collective.kind));
        let device = || streams.device_buffers();
        // The closure of `and_then` would not be inlined.
        let filled = match operand {
            Ok(operand) => call.fill(streams.context(), device, collective, operand),
            Err(error) => Err(error),
        };
        match filled {
            Ok(()) => streams.run(&mut call),
            Err(error) => {
                self.note_refusal(collective.kind);
                Err(attribute(self.context(), error).during(collective.kind))
            }
        }
    }

    /// Until the result is dropped, ordered calls show as Halay's own, made within `caller`.
    pub fn label_calls(&self, caller: &'static str) -> Option<Label<'_>> {
        self.job().check_process().ok().map(|()| self.streams().ordered.label_calls(caller))
    }

    /// Makes an ordered call that has no operand.
    pub fn meet(&self, kind: Kind) -> Result<()> {
        self.streams().run(&mut Call::empty(kind))
    }

    /// Sends a message with no tag, receives one, or does both at once.
    ///
    /// Each direction of each pair is a stream of its own: a set of two, in which the sender is the
    /// root. So threads can send and receive at once, and collectives are never in the way.
    pub fn run_messages<'a>(
        &self,
        outgoing: Option<Message<'a>>,
        incoming: Option<Message<'a>>,
    ) -> Result<()> {
        let rank = self.context().rank;
        let sending = outgoing.map(|(operand, to)| self.message(rank, to, operand)).transpose()?;
        let receiving = incoming.map(|(operand, from)| self.message(from, rank, operand));
        match (sending, receiving.transpose()?) {
            (Some(mut first), Some(mut second)) => {
                Ordered::run_both([(&first.0, &mut first.1), (&second.0, &mut second.1)])
            }
            (Some((stream, mut call)), None) | (None, Some((stream, mut call))) => {
                stream.run(&mut call, || ())
            }
            (None, None) => Ok(()),
        }
    }

    /// For an ordered call that an interface refuses itself. The next must not pass for that one.
    pub fn note_refusal(&self, kind: Kind) {
        self.streams().ordered.note_refusal(kind);
    }

    /// Waits at most `timeout` for the started calls, and returns whether they have ended.
    pub fn wait_for_started(&self, timeout: Duration) -> bool {
        if self.job().check_process().is_err() {
            return true;
        }
        self.streams().wait_for_started(Instant::now().checked_add(timeout));
        !self.streams().ordered.has_started()
    }

    /// Says that this rank has run out of data, and returns the last member to do so.
    pub fn join(&self) -> Result<usize> {
        let all = self.membership().named_queues();
        all.and_then(|all| named::join(&self.streams().named, &all))
            .map_err(|error| error.during("join"))
    }

    /// Makes a set whose members are these ranks of the world, in this order, and returns once all
    /// of them have. Another rank gets `None` at once.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Set>> {
        let topology = self.job().session.topology();
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        let twice = sorted.windows(2).find(|pair| pair[0] == pair[1]);
        let objection = match (sorted.last(), twice) {
            (None, _) => Some("it needs at least one rank".into()),
            (Some(&last), _) if last >= topology.size() => {
                Some(format!("there is no rank {last}; the last is {}", topology.size() - 1))
            }
            (_, twice) => twice.map(|pair| format!("rank {} is listed twice", pair[0])),
        };
        if let Some(objection) = objection {
            return Err(invalid(objection).during(Kind::Form));
        }
        if !ranks.contains(&topology.rank()) {
            return Ok(None);
        }
        let streams = self.membership().add(ranks.into()).map_err(|why| why.during(Kind::Form))?;
        let set = Set(Arc::new((streams, self.membership().clone())));
        set.meet(Kind::Form).inspect_err(|_| set.membership().remove(set.streams()))?;
        Ok(Some(set))
    }

    /// Ends the set, as an ordered call of all members.
    pub fn remove(&self) -> Result<()> {
        self.check_removable()?;
        let outcome = self.meet(Kind::Remove);
        self.membership().remove(self.streams());
        outcome
    }

    /// As [`remove`](Self::remove), but it waits for no other member, and they may take any time.
    /// What the set holds is freed once they have all come.
    pub fn release(&self) -> Result<()> {
        self.check_removable()?;
        let (streams, ticket) = (self.streams(), Arc::new(Ticket::default()));
        streams.context().set_stall_timeout(None);
        let (mut call, then) = (Call::empty(Kind::Remove), AfterSubmit::Drive(1));
        let start = |to: &Arc<Started>| to.start(&streams.ordered, &mut call, &ticket, then);
        if streams.started().and_then(start).is_err() {
            self.membership().remove(streams);
            return Ok(());
        }
        streams.context().refuse_calls(&removed());
        let (streams, membership) = (streams.clone(), Arc::downgrade(self.membership()));
        ticket.call_when_done(Box::new(move || {
            streams.begin_closing(&removed());
            // Removing waits for the engine that runs this. With no thread, shutting down does it.
            let remove = move || membership.upgrade().map(|membership| membership.remove(&streams));
            let _ = thread::Builder::new().name("halay-release".into()).spawn(remove);
        }));
        Ok(())
    }

    /// Leaves the job, for all sets.
    pub fn shut_down(&self) {
        self.membership().shut_down();
    }

    /// Fails the job on every rank, with this one to blame. `what` follows its name.
    pub fn fail_job(&self, what: &str) -> Error {
        let context = self.context();
        let error = Error::new(ErrorKind::PeerLost, format!("{} {what}", context.own_label()));
        context.spread(error.blaming(context.global(context.rank)))
    }

    pub fn counters(&self) -> Counters {
        self.streams().counters()
    }

    /// Waits for this set's work on the rank's device, and reports any failure of that.
    pub fn synchronize_device(&self) -> Result<()> {
        self.device().map_or(Ok(()), |device| device.synchronize(&self.streams().identifiers()))
    }

    #[inline]
    pub(crate) fn streams(&self) -> &Arc<Streams> {
        &self.0.0
    }

    fn membership(&self) -> &Arc<Membership> {
        &self.0.1
    }

    fn check_removable(&self) -> Result<()> {
        match self.context().id {
            WORLD => Err(invalid("the set of all ranks cannot be removed; call shutdown")),
            _ => Ok(()),
        }
    }

    /// The stream from one member to another, and a call on it.
    fn message<'a>(
        &self,
        from: usize,
        to: usize,
        operand: Result<Operand<'a>>,
    ) -> Result<(Arc<Ordered>, Call<'a>)> {
        let check = || {
            let (streams, context) = (self.streams(), self.context());
            context.check_peer(if from == context.rank { to } else { from })?;
            let (stream, mut call) = (streams.pair(from, to)?, Call::empty(Kind::Send));
            let (collective, device) =
                (Collective::new(Kind::Send).at((from > to).into()), || streams.device_buffers());
            (operand.and_then(|operand| call.fill(&stream.context, device, collective, operand)))
                .map_err(|error| attribute(&stream.context, error))?;
            Ok((stream, call))
        };
        check().map_err(|error: Error| {
            error.during(format_args!("message from rank {from} to rank {to}"))
        })
    }
}
