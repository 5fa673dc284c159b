//! The launcher of an elastic job, as one of its workers sees it.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use halay_bootstrap::{Agent, ForkGuard};
use halay_core::launcher_connection::{
    FailureKind, FailureReport, Notice, Place, RankMessage, abridged,
};
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Result};
use halay_engine::Heartbeats;
use parking_lot::{Condvar, Mutex};

use crate::{Builder, Rendezvous, World};
use halay_runtime::launcher_connection::LauncherConnection;

/// Silence is counted in these, so that a job which is suspended as a whole gives nothing up.
const TICK: Duration = Duration::from_secs(1);

pub struct Launcher {
    agent: Agent,
    line: Arc<Line>,
    listener: Option<JoinHandle<()>>,
    fork_guard: ForkGuard,
}

struct Line {
    launcher_connection: LauncherConnection,
    /// Its word may come through ssh.
    patience: Duration,
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

#[derive(Default)]
struct Inbox {
    group: Group,
    /// Why there will be no further group.
    ended: Option<String>,
    notices: u64,
}

/// What is known of the latest group.
#[derive(Default)]
struct Group {
    place: Option<Place>,
    ticket: Option<String>,
    must_regroup: bool,
    abandoned: Option<String>,
    is_finished: bool,
    cancel_start: Option<Box<dyn Fn() + Send>>,
}

impl Launcher {
    pub fn call(agent: &Agent, settings: &Settings) -> Result<Self> {
        let unreached = |cause: io::Error| {
            Error::new(ErrorKind::Start, format!("this worker cannot reach `halay run`: {cause}"))
        };
        let line = Arc::new(Line {
            launcher_connection: LauncherConnection::open(agent, settings.start_timeout)
                .map_err(unreached)?,
            patience: Heartbeats::new(settings.peer_timeout).without_healing().limit(),
            inbox: Mutex::default(),
            changed: Condvar::new(),
        });
        let (listening, thread) =
            (line.clone(), thread::Builder::new().name("halay-member".into()));
        let listener = thread.spawn(move || listening.listen()).map_err(unreached)?;
        Ok(Launcher {
            agent: agent.clone(),
            line,
            listener: Some(listener),
            fork_guard: ForkGuard::here(),
        })
    }

    pub fn send(&self, rank_message: &RankMessage) {
        self.line.launcher_connection.send(rank_message);
    }

    /// Asks for a place in the next group. `cause` ended the last, unless new hosts did.
    pub fn apply(&self, cause: Option<&Error>) {
        let was_abandoned = std::mem::take(&mut self.line.inbox.lock().group).abandoned.is_some();
        self.line.changed.notify_all();
        let complaint = cause.map(FailureReport::from).map(|said| match said.blamed[..] {
            // It only repeats what the launcher said.
            [] if was_abandoned => FailureReport { kind: FailureKind::Other, ..said },
            _ => said,
        });
        self.send(&RankMessage::Ready(complaint));
    }

    /// Waits for the place that was applied for, and meets that group, or a later one if it fails.
    /// A worker that `has_state` outlasts even a newcomer's bad settings.
    pub fn enter(&self, builder: &Builder, has_state: bool) -> Result<World> {
        loop {
            let place = self.line.wait(|group| group.place)?;
            let meeting = Meeting { line: self.line.clone(), place };
            let mut builder = builder.clone().rendezvous(meeting);
            builder.worker_agent = Some(self.agent.clone());
            // The trace of the group that failed is the one that a user will want.
            if let Some(path) = builder.read_settings()?.0.timeline.filter(|_| place.group > 1) {
                builder =
                    builder.set("HALAY_TIMELINE", format!("{}.{}", path.display(), place.group));
            }
            let met = builder.init_watched(|identity| {
                let mut inbox = self.line.inbox.lock();
                inbox.group.cancel_start = identity.canceller();
                inbox.cancel_hopeless_start();
            });
            match met {
                Err(error) if error.kind() == ErrorKind::Start || has_state => {
                    self.apply(Some(&error))
                }
                met => return met,
            }
        }
    }

    pub fn must_regroup(&self) -> bool {
        let group = &self.line.inbox.lock().group;
        group.must_regroup || group.abandoned.is_some()
    }

    /// Returns once the whole group is done, or has failed.
    pub fn finish(&self) -> Result<()> {
        self.send(&RankMessage::Done);
        self.line.wait(|group| match &group.abandoned {
            Some(why) => Some(Err(Error::new(ErrorKind::PeerLost, why))),
            None => group.is_finished.then_some(Ok(())),
        })?
    }

    /// Returns once the launcher has heard, so that this worker's end is not taken for a loss.
    pub fn give_up(&self, cause: &Error) {
        self.send(&RankMessage::GivesUp(abridged(cause)));
        let _ = self.line.wait(|group| group.is_finished.then_some(()));
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let listener = self.listener.take();
        // A forked child shares the socket, and has no such thread.
        if !self.fork_guard.is_here() {
            return std::mem::forget(listener);
        }
        self.line.launcher_connection.hang_up();
        let _ = listener.map(JoinHandle::join);
    }
}

impl Line {
    fn listen(&self) {
        for notice in self.launcher_connection.notices() {
            if notice == Notice::Tick {
                self.launcher_connection.send(&RankMessage::Alive);
            }
            self.take(notice);
        }
        self.take(Notice::Ended("`halay run` has hung up".into()));
    }

    fn take(&self, notice: Notice) {
        let inbox = &mut *self.inbox.lock();
        inbox.notices += 1;
        match notice {
            Notice::Place(place) => inbox.group = Group { place: Some(place), ..Group::default() },
            Notice::Ticket(ticket) => inbox.group.ticket = Some(ticket),
            Notice::Regroup => inbox.group.must_regroup = true,
            Notice::Abandon(why) => inbox.group.abandoned = Some(why),
            Notice::Finished => inbox.group.is_finished = true,
            Notice::Ended(why) => _ = inbox.ended.get_or_insert(why),
            Notice::Tick | Notice::Stop => {}
        }
        inbox.cancel_hopeless_start();
        self.changed.notify_all();
    }

    /// Waits until there is an `answer`, for as long as the launcher lives and the job does.
    fn wait<T>(&self, answer: impl Fn(&Group) -> Option<T>) -> Result<T> {
        let mut inbox = self.inbox.lock();
        let (mut silence, mut heard) = (Duration::ZERO, inbox.notices);
        let why = loop {
            if let Some(answer) = answer(&inbox.group) {
                return Ok(answer);
            }
            if let Some(why) = &inbox.ended {
                break why.clone();
            }
            if silence > self.patience {
                inbox.ended = Some("`halay run` was silent for twice HALAY_PEER_TIMEOUT".into());
            } else if self.changed.wait_for(&mut inbox, TICK).timed_out() {
                silence += TICK;
            }
            if std::mem::replace(&mut heard, inbox.notices) != inbox.notices {
                silence = Duration::ZERO;
            }
        };
        Err(Error::new(ErrorKind::Start, format!("no new group can form: {why}")))
    }
}

impl Inbox {
    fn cancel_hopeless_start(&self) {
        if self.group.abandoned.is_some() || self.ended.is_some() {
            self.group.cancel_start.iter().for_each(|cancel| cancel());
        }
    }
}

/// Each group meets under a ticket and a secret of its own, so nothing of an old one gets in.
struct Meeting {
    line: Arc<Line>,
    place: Place,
}

impl Rendezvous for Meeting {
    fn place(&self) -> (usize, usize) {
        (self.place.rank, self.place.size)
    }

    fn share(&self, ticket: Option<&str>) -> io::Result<String> {
        if let Some(ticket) = ticket {
            self.line
                .launcher_connection
                .send(&RankMessage::Ticket(self.place.group, ticket.into()));
            return Ok(ticket.into());
        }
        let ticket = self.line.wait(|group| match group.place == Some(self.place) {
            true => group.ticket.clone().map(Ok),
            false => Some(Err(io::Error::other("its group is over"))),
        });
        ticket.map_err(io::Error::other)?
    }

    fn is_on_one_host(&self) -> bool {
        self.place.on_one_host
    }
}
