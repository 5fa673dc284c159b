//! The progress clock: finding a link that has stopped between two living ranks.
//!
//! A rank that waits for bytes cannot tell a dead link from a busy peer. So now and then it asks
//! the peer, by the control tree, how its end of the link stands. The peer *owes* bytes if it has
//! sent more than have arrived, or is itself waiting for room to send. A busy one owes none. The
//! link has stopped once bytes have been owed for longer than an outage may last, and none has come.

use std::collections::{HashMap, VecDeque};

use halay_core::{Error, ErrorKind, Loss, RankSet};
use serde::{Deserialize, Serialize};

use crate::Heartbeats;
use crate::blame::Labels;

/// A link, by its channel and its peer.
pub type LinkKey = (u64, usize);

/// How one end of a link stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Reading {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub awaits_bytes: bool,
    pub awaits_room: bool,
}

/// What the clock wants done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// Ask the peer for its reading.
    Ask(LinkKey),
    /// The link from this peer has stopped.
    Stopped(usize),
    /// This peer has not answered for a whole timeout, and yet nobody has reported it lost.
    Unheard(usize),
}

/// One rank's watch over its links.
pub struct ProgressClock {
    heartbeats: Heartbeats,
    waits: HashMap<LinkKey, Wait>,
    alarms: VecDeque<Alarm>,
}

/// A wait for the bytes after `received_bytes`.
#[derive(Default)]
struct Wait {
    received_bytes: u64,
    ticks: u32,
    /// The value of `ticks` at the first answer that owed bytes.
    owed_at: Option<u32>,
    /// And at the oldest question that has had no answer.
    asked_at: Option<u32>,
}

impl ProgressClock {
    /// A clock that watches nothing yet.
    pub fn new(heartbeats: Heartbeats) -> Self {
        ProgressClock { heartbeats, waits: HashMap::new(), alarms: VecDeque::new() }
    }

    /// Notes how all `links` stand. The ranks that have `left` will send nothing more.
    pub fn handle_tick(&mut self, links: &[(LinkKey, Reading)], left: &RankSet) {
        let mut earlier = std::mem::take(&mut self.waits);
        for &(key, Reading { received_bytes, awaits_bytes, .. }) in links {
            let known = earlier.remove(&key).filter(|wait| wait.received_bytes == received_bytes);
            let mut wait = known.unwrap_or(Wait { received_bytes, ..Wait::default() });
            if awaits_bytes {
                self.alarms.extend(wait.look(key, left.contains(key.1), self.heartbeats));
                wait.ticks = wait.ticks.saturating_add(1);
            }
            if wait.ticks > 0 {
                self.waits.insert(key, wait);
            }
        }
    }

    /// Notes the peer's answer, and how this end stands now.
    pub fn handle_answer(&mut self, key: LinkKey, own: Reading, theirs: Reading) {
        let is_current = |wait: &&mut Wait| wait.received_bytes == own.received_bytes;
        let Some(wait) = self.waits.get_mut(&key).filter(is_current) else { return };
        wait.asked_at = None;
        if theirs.sent_bytes <= own.received_bytes && !theirs.awaits_room {
            wait.owed_at = None;
            return;
        }
        let owed_for = wait.ticks - *wait.owed_at.get_or_insert(wait.ticks);
        if owed_for >= self.heartbeats.outage_ticks() {
            self.alarms.push_back(Alarm::Stopped(key.1));
        }
    }

    /// The next thing to do.
    pub fn poll_alarm(&mut self) -> Option<Alarm> {
        self.alarms.pop_front()
    }
}

impl Wait {
    fn look(&mut self, key: LinkKey, has_left: bool, heartbeats: Heartbeats) -> Option<Alarm> {
        let (allowed, outage) = (heartbeats.ticks_allowed, heartbeats.outage_ticks());
        if has_left {
            return (self.ticks >= allowed).then_some(Alarm::Stopped(key.1));
        }
        if self.asked_at.take_if(|asked_at| self.ticks - *asked_at > outage).is_some() {
            return Some(Alarm::Unheard(key.1));
        }
        let is_overdue = self.owed_at.is_some_and(|owed_at| self.ticks - owed_at >= outage);
        (is_overdue || self.ticks % (allowed / 2) == allowed / 8).then(|| {
            self.asked_at.get_or_insert(self.ticks);
            Alarm::Ask(key)
        })
    }
}

/// The error for a link from `sender` to `receiver` that has [stopped](Alarm::Stopped).
pub fn stopped(sender: usize, receiver: usize, label: &Labels) -> Error {
    let message = format!(
        "the transfer from {} to {} moved no byte within HALAY_PEER_TIMEOUT, though both had entered \
         it; check the network between them, its firewalls and its MTU",
        label(sender),
        label(receiver),
    );
    Error::new(ErrorKind::PeerLost, message).between([sender, receiver], Loss::NoProgress)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const KEY: LinkKey = (4, 1);
    const IDLE: Reading =
        Reading { sent_bytes: 0, received_bytes: 0, awaits_bytes: false, awaits_room: false };

    /// Waits for 100 ticks with a timeout of 8. Returns the first alarm that is no question.
    fn first_alarm(
        left: &[usize],
        received_bytes: impl Fn(u32) -> u64,
        theirs: impl Fn(u32) -> Option<Reading>,
    ) -> Option<(u32, Alarm)> {
        let mut clock = ProgressClock::new(Heartbeats::new(Some(Duration::from_secs(8))));
        for tick in 0..100 {
            let own = Reading { received_bytes: received_bytes(tick), awaits_bytes: true, ..IDLE };
            clock.handle_tick(&[(KEY, own)], &left.iter().copied().collect());
            while let Some(alarm) = clock.poll_alarm() {
                let Alarm::Ask(key) = alarm else { return Some((tick, alarm)) };
                theirs(tick).inspect(|&theirs| clock.handle_answer(key, own, theirs));
            }
        }
        None
    }

    fn sent(sent_bytes: u64) -> Option<Reading> {
        Some(Reading { sent_bytes, ..IDLE })
    }

    #[test]
    fn bytes_that_are_owed_for_the_timeout_stop_the_link() {
        // The first question is at tick 1, and an outage may silence a link for 10.
        let stopped = Some((12, Alarm::Stopped(1)));
        assert_eq!(first_alarm(&[], |_| 5, |_| sent(6)), stopped);
        assert_eq!(
            first_alarm(&[], |_| 0, |_| Some(Reading { awaits_room: true, ..IDLE })),
            stopped
        );
        assert_eq!(first_alarm(&[1], |_| 5, |_| None), Some((8, Alarm::Stopped(1))));
    }

    #[test]
    fn a_busy_peer_or_a_slow_link_never_does() {
        assert_eq!(first_alarm(&[], |_| 5, |_| sent(5)), None);
        assert_eq!(first_alarm(&[], |tick| u64::from(tick / 8), |_| sent(1000)), None);
        // It sends just as it is asked, after a long absence.
        let (arrived, late) = (|tick| u64::from(tick > 40), |tick| sent(u64::from(tick >= 40)));
        assert_eq!(first_alarm(&[], arrived, late), None);
    }

    #[test]
    fn nor_does_an_outage_that_begins_at_any_time_in_a_wait() {
        for start in 0..20 {
            let (arrived, owed) =
                (|tick| u64::from(tick >= start + 10), |tick| sent(u64::from(tick >= start)));
            assert_eq!(first_alarm(&[], arrived, owed), None);
        }
    }

    #[test]
    fn a_peer_that_never_answers_is_looked_into() {
        assert_eq!(first_alarm(&[], |_| 5, |_| None), Some((12, Alarm::Unheard(1))));
    }
}
