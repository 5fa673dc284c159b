//! One rank's messages with tags, from posting to completion.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use halay_core::{Error, ErrorKind, Result};
use halay_engine::Kind;
use halay_transport::{Channel, Doorbell, Fault, Interest, Metered, sleep};

use super::incoming::{Arrival, Incoming};
use super::outgoing::Outgoing;
use super::{Description, DeviceMessages, Outcomes, Posted};
use crate::context::{Context, Traffic};
use crate::engine::Driver;
use crate::ticket::{Interested, Ticket};
use crate::waiter::{Awaited, GRACE, Waiter};

pub struct MessageDriver {
    context: Arc<Context>,
    frames: FrameLinks,
    replies: Channel,
    on_device: Arc<DeviceMessages>,
    /// Those that any call has concerned.
    peers: BTreeMap<usize, Peer>,
    /// By tag and oldest first: the receives that have met no message, and the reverse.
    receives: HashMap<u64, VecDeque<Posted>>,
    arrivals: HashMap<u64, VecDeque<(usize, Arrival)>>,
    /// How many of those receives are from any rank.
    open_receives: usize,
    /// The calls that have not been published.
    pending: usize,
    waits: Vec<Wait>,
    outcomes: Outcomes,
}

/// Payloads of bytes may have [links of their own](Context::channel_for_bytes).
struct FrameLinks {
    usual: Channel,
    bytes: Option<Channel>,
}

#[derive(Default)]
struct Peer {
    outgoing: Outgoing,
    incoming: Incoming,
    /// How many receives name it, and have met no message.
    receives: usize,
    /// Why nothing more can be sent to it, and why nothing more will come.
    cannot_send: Option<Error>,
    cannot_receive: Option<Error>,
    /// When a call first found it to have left.
    left_since: Option<Instant>,
}

/// A call that a thread has waited for, and since when.
type Wait = (u64, Description, Arc<Ticket>);

#[derive(Default)]
pub struct Shared {
    pub inbox: Vec<Posted>,
    waits: Vec<Wait>,
    pub completed: (u64, u64),
}

impl Shared {
    pub fn note_wait(&mut self, now_ns: u64, description: Description, ticket: &Arc<Ticket>) {
        self.waits.retain(|(.., known)| !known.is_done());
        if !self.waits.iter().any(|(.., known)| Arc::ptr_eq(known, ticket)) {
            self.waits.push((now_ns, description, ticket.clone()));
        }
    }

    pub fn waits(&self) -> impl Iterator<Item = (u64, Description)> {
        unfinished(&self.waits)
    }
}

impl Driver for MessageDriver {
    type Shared = Shared;

    const MAY_STAY_OPEN: bool = true;

    fn take_calls(&mut self, _: &Context, shared: &mut Shared) {
        self.waits.clone_from(&shared.waits);
        self.pending += shared.inbox.len();
        shared.inbox.drain(..).for_each(|call| self.post(call));
    }

    fn is_idle(&self) -> bool {
        self.pending == 0
    }

    fn advance(&mut self, _: &Context, waiter: &mut Waiter, bell: &Doorbell) -> Result<bool> {
        let (mut moved, mut next) = (self.has_outcomes(), 0);
        while let Some((&rank, _)) = self.peers.range(next..).next() {
            for is_sending in [true, false] {
                let outcome = if is_sending { self.send(rank) } else { self.receive(rank) };
                moved |= outcome.or_else(|fault| {
                    let error = waiter.explain(fault, Awaited::Rank(rank), bell);
                    self.lose(rank, is_sending, error).map(|()| true)
                })?;
            }
            self.forward(rank);
            next = rank + 1;
        }
        Ok(moved)
    }

    #[cold]
    fn sleep(
        &mut self,
        context: &Context,
        waiter: &mut Waiter,
        bell: &Doorbell,
        idle: Duration,
        limit: Duration,
    ) -> Result<()> {
        if context.is_closing() && !self.receives.is_empty() {
            self.fail_receives(|_| true, &context.check_open().expect_err("the set is closing"));
            return Ok(());
        }
        let (left, mut limit) = (context.job.session.news().left, limit);
        for (&rank, peer) in &mut self.peers {
            // An open link shows its own end. Another may yet turn out to have been opened.
            let is_in_vain = !self.frames.channels().all(|channel| channel.is_open(rank))
                && (peer.is_sending() || peer.is_receiving(self.open_receives))
                || !self.replies.is_open(rank) && peer.outgoing.has_offers();
            if is_in_vain && left.contains(context.global(rank)) {
                let waited = peer.left_since.get_or_insert_with(Instant::now).elapsed();
                if let Some(error) = waiter.doom(Awaited::Rank(rank)).filter(|_| waited >= GRACE) {
                    let is_sending = peer.is_sending();
                    return self.lose(rank, is_sending, error);
                }
                limit = limit.min(GRACE.saturating_sub(waited));
            }
        }
        // This rank never leaves, so only a failure or the set's end counts.
        let awaited = Awaited::Rank(context.rank);
        let allowed = match unfinished(&self.waits).next() {
            Some((since_ns, description)) => {
                let waited_ns = context.job.diagnostics.now_ns().saturating_sub(since_ns);
                waiter.allow_sleep(idle.min(Duration::from_nanos(waited_ns)), awaited, || {
                    let place = context.place();
                    format!("for a {description}{place}; check that the other rank makes its call")
                })
            }
            None => waiter.grace(awaited).unwrap_or(Ok(Duration::MAX)),
        }?;
        for (&rank, peer) in &self.peers {
            let (bytes, room) = (peer.is_receiving(self.open_receives), peer.outgoing.has_frames());
            watch(
                self.frames.pick(peer.incoming.is_at_bytes()),
                rank,
                Interest { bytes, room: false },
            );
            watch(
                self.frames.pick(peer.outgoing.is_at_bytes()),
                rank,
                Interest { bytes: false, room },
            );
            let (bytes, room) = (peer.outgoing.has_offers(), peer.incoming.has_replies());
            watch(&mut self.replies, rank, Interest { bytes, room });
        }
        sleep(
            &mut Vec::from_iter(self.frames.channels().chain([&mut self.replies])),
            bell,
            allowed.min(limit),
        );
        Ok(())
    }

    fn fail(&mut self, error: &Error) {
        self.close();
        self.fail_receives(|_| true, error);
        for peer in self.peers.values_mut() {
            peer.outgoing.drain().for_each(|call| self.outcomes.fail(call, error.clone()));
            let begun = peer.incoming.drain();
            begun.for_each(|call| self.outcomes.fail(call, error.clone().spoiling()));
        }
    }

    fn has_outcomes(&self) -> bool {
        !self.outcomes.calls.is_empty() || self.outcomes.forwarded > 0
    }

    fn publish(&mut self, shared: &mut Shared, interested: &mut Vec<Interested>) {
        self.pending -= self.outcomes.calls.len() + std::mem::take(&mut self.outcomes.forwarded);
        shared.completed.1 = self.outcomes.bytes;
        for (ticket, description, error) in self.outcomes.calls.drain(..) {
            shared.completed.0 += u64::from(error.is_none());
            self.context.job.diagnostics.registry.count_calls(error.is_none().into());
            let error = error.map(|error| self.context.about(description, error));
            interested.extend(ticket.finish(error));
        }
    }

    fn close(&mut self) {
        self.frames.channels().for_each(Channel::close);
        self.replies.close();
    }
}

impl MessageDriver {
    pub fn new(context: &Arc<Context>, on_device: Arc<DeviceMessages>) -> Self {
        MessageDriver {
            context: context.clone(),
            frames: FrameLinks {
                usual: context.channel(Traffic::Messages),
                bytes: context.channel_for_bytes(Traffic::Messages),
            },
            replies: context.channel(Traffic::Replies),
            on_device,
            peers: BTreeMap::new(),
            receives: HashMap::new(),
            arrivals: HashMap::new(),
            open_receives: 0,
            pending: 0,
            waits: Vec::new(),
            outcomes: Outcomes::default(),
        }
    }

    fn post(&mut self, call: Posted) {
        let Description { kind, envelope, .. } = call.description;
        let fits = |&(from, _): &(usize, Arrival)| envelope.peer.is_none_or(|peer| peer == from);
        if kind == Kind::Receive
            && let Some((from, arrival)) = take_first(&mut self.arrivals, envelope.tag, fits)
        {
            return self.deliver(from, arrival, call);
        }
        match envelope.peer.map(|rank| self.peers.entry(rank).or_default()) {
            Some(peer) => match (kind, &peer.cannot_send, &peer.cannot_receive) {
                (Kind::Send, Some(error), _) | (Kind::Receive, _, Some(error)) => {
                    return self.outcomes.fail(call, error.clone());
                }
                (Kind::Send, ..) => return peer.outgoing.push(call),
                _ => peer.receives += 1,
            },
            None => {
                let Context { rank: own, members, .. } = &*self.context;
                if self.peers.len() + 1 < members.len() {
                    let others = (0..members.len()).filter(|rank| rank != own);
                    others.for_each(|rank| _ = self.peers.entry(rank).or_default());
                }
                if let Some(error) = self.lack_of_senders() {
                    return self.outcomes.fail(call, error);
                }
                self.open_receives += 1;
            }
        }
        self.receives.entry(envelope.tag).or_default().push_back(call);
    }

    /// Returns whether anything moved.
    fn send(&mut self, rank: usize) -> Result<bool, Fault> {
        let Some(Peer { outgoing, .. }) =
            self.peers.get_mut(&rank).filter(|peer| peer.is_sending())
        else {
            return Ok(false);
        };
        // Asking for the link opens it, well before any credit is due.
        let mut moved = match self.replies.link(rank)?.filter(|_| outgoing.needs_replies()) {
            Some(link) => outgoing.read_replies(link, &mut self.outcomes).map_err(broken(rank))?,
            None => false,
        };
        let go_apart = self.frames.bytes.is_some();
        if let Some(link) = self.frames.link(rank, outgoing.is_at_bytes())? {
            moved |= outgoing.write(link, go_apart, &mut self.outcomes).map_err(broken(rank))?;
        }
        Ok(moved)
    }

    /// Returns whether anything moved.
    fn receive(&mut self, rank: usize) -> Result<bool, Fault> {
        let (mut moved, open_receives) = (false, self.open_receives);
        if let Some(peer) =
            self.peers.get_mut(&rank).filter(|peer| peer.is_receiving(open_receives))
        {
            // A link that cannot open has the error of the frames' too.
            let _ = self.replies.link(rank);
            let go_apart = self.frames.bytes.is_some();
            if let Some(link) = self.frames.link(rank, peer.incoming.is_at_bytes())? {
                let arrival = peer.incoming.read(link, go_apart, &mut self.outcomes, &mut moved);
                if let Some(arrival) = arrival.map_err(broken(rank))? {
                    self.arrive(rank, arrival);
                }
            }
        }
        if let Some(peer) = self.peers.get_mut(&rank).filter(|peer| peer.incoming.has_replies()) {
            let written = self.replies.link(rank).and_then(|link| {
                link.map_or(Ok(false), |link| {
                    peer.incoming.write_replies(link).map_err(broken(rank))
                })
            });
            match written {
                // The sender may have left, and what it sent before can still be read.
                Err(_) if !peer.incoming.has_accepted() => peer.incoming.discard_replies(),
                written => moved |= written?,
            }
        }
        Ok(moved)
    }

    /// Passes on the messages on a device that either end has accepted.
    fn forward(&mut self, rank: usize) {
        let Some(Peer { outgoing, incoming, .. }) = self.peers.get_mut(&rank) else { return };
        for call in outgoing.for_device.drain(..).chain(incoming.take_for_device()) {
            let (ticket, description) = (call.ticket.clone(), call.description);
            match self.on_device.start(&self.context, rank, call) {
                Ok(()) => self.outcomes.forwarded += 1,
                Err(error) => self.outcomes.calls.push((ticket, description, Some(error))),
            }
        }
    }

    fn arrive(&mut self, from: usize, arrival: Arrival) {
        let fits = |call: &Posted| call.description.envelope.peer.is_none_or(|peer| peer == from);
        match take_first(&mut self.receives, arrival.summary.tag, fits) {
            Some(call) => {
                self.forget_receive(&call);
                self.deliver(from, arrival, call);
            }
            None => {
                self.arrivals.entry(arrival.summary.tag).or_default().push_back((from, arrival))
            }
        }
    }

    fn deliver(&mut self, from: usize, arrival: Arrival, mut call: Posted) {
        let (sent, peer) = (arrival.summary, self.peers.entry(from).or_default());
        let fitted = match &peer.cannot_receive {
            Some(error) if !arrival.is_whole() => Err(error.clone()),
            _ => call.make_room(sent, from, self.context.global(from)),
        };
        match fitted {
            Ok(()) => peer.incoming.deliver(arrival, Some(call), &mut self.outcomes),
            Err(error) => {
                peer.incoming.deliver(arrival, None, &mut self.outcomes);
                self.outcomes.fail(call, error);
            }
        }
    }

    /// Ends one direction to a rank that has left. Any other `error` ends all.
    fn lose(&mut self, rank: usize, is_sending: bool, error: Error) -> Result<()> {
        let (ErrorKind::PeerLeft, Some(peer)) = (error.kind(), self.peers.get_mut(&rank)) else {
            return Err(error);
        };
        if is_sending {
            peer.outgoing.drain().for_each(|call| self.outcomes.fail(call, error.clone()));
            peer.cannot_send = Some(error);
            return Ok(());
        }
        peer.incoming.drain().for_each(|call| self.outcomes.fail(call, error.clone().spoiling()));
        peer.cannot_receive = Some(error.clone());
        self.fail_receives(|peer| peer == Some(rank), &error);
        if let Some(error) = self.lack_of_senders() {
            self.fail_receives(|peer| peer.is_none(), &error);
        }
        Ok(())
    }

    /// Once every other rank has left, the error of one.
    fn lack_of_senders(&self) -> Option<Error> {
        let errors = self.peers.values().map_while(|peer| peer.cannot_receive.as_ref());
        errors.into_iter().nth(self.context.size().saturating_sub(2)).cloned()
    }

    /// Fails the receives that have met no message, if `is_doomed` by their peer.
    fn fail_receives(&mut self, is_doomed: impl Fn(Option<usize>) -> bool, error: &Error) {
        for call in std::mem::take(&mut self.receives).into_values().flatten() {
            let envelope = call.description.envelope;
            if is_doomed(envelope.peer) {
                self.forget_receive(&call);
                self.outcomes.fail(call, error.clone());
            } else {
                self.receives.entry(envelope.tag).or_default().push_back(call);
            }
        }
    }

    fn forget_receive(&mut self, call: &Posted) {
        match call.description.envelope.peer {
            Some(rank) => self.peers.entry(rank).or_default().receives -= 1,
            None => self.open_receives -= 1,
        }
    }
}

impl FrameLinks {
    fn channels(&mut self) -> impl Iterator<Item = &mut Channel> {
        [&mut self.usual].into_iter().chain(&mut self.bytes)
    }

    fn pick(&mut self, is_at_bytes: bool) -> &mut Channel {
        self.bytes.as_mut().filter(|_| is_at_bytes).unwrap_or(&mut self.usual)
    }

    /// Both links open together, so that a later send of bytes does not wait for its receive.
    fn link(&mut self, rank: usize, is_at_bytes: bool) -> Result<Option<&mut Metered>, Fault> {
        self.bytes.iter_mut().try_for_each(|bytes| bytes.link(rank).map(drop))?;
        self.pick(is_at_bytes).link(rank)
    }
}

impl Peer {
    fn is_sending(&self) -> bool {
        self.outgoing.has_frames() || self.outgoing.has_offers()
    }

    fn is_receiving(&self, open_receives: usize) -> bool {
        let is_asked = self.receives + open_receives > 0 || self.incoming.has_accepted();
        is_asked && self.cannot_receive.is_none()
    }
}

fn take_first<T>(
    by_tag: &mut HashMap<u64, VecDeque<T>>,
    tag: u64,
    fits: impl Fn(&T) -> bool,
) -> Option<T> {
    let queue = by_tag.get_mut(&tag)?;
    let found = queue.remove(queue.iter().position(fits)?);
    if queue.is_empty() {
        by_tag.remove(&tag);
    }
    found
}

fn unfinished(waits: &[Wait]) -> impl Iterator<Item = (u64, Description)> {
    let waits = waits.iter().filter(|(.., ticket)| !ticket.is_done());
    waits.map(|&(since_ns, description, _)| (since_ns, description))
}

fn watch(channel: &mut Channel, peer: usize, interest: Interest) {
    if interest != Interest::default() {
        channel.watch(peer, interest);
    }
}

fn broken(peer: usize) -> impl Fn(io::Error) -> Fault {
    move |cause| Fault::Broken { peer, cause }
}
