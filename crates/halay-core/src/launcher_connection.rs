//! What a rank and `halay run` say to each other: one line of JSON for each message.

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Loss, RankSet};

/// Room for a ticket with every address of a large host.
pub const MAX_LINE_BYTES: u64 = 256 << 10;

/// From a rank to the launcher.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RankMessage {
    /// It wants [`Notice::Stop`] in place of a signal.
    CatchesStops,
    /// It has been asked to stop.
    Stopping,
    /// Its world has failed. An elastic job waits for [`RankMessage::Ready`] instead.
    Failed(FailureReport),
    /// It is in no group, and waits for a place. The complaint says why its last group failed.
    Ready(Option<FailureReport>),
    /// Rank 0 of this group says where it listens.
    Ticket(u64, String),
    /// It holds the job's state.
    Synced,
    /// Its work is complete, and it waits for the others'.
    Done,
    /// It has met an error that a new group would meet again.
    GivesUp(String),
    /// Answers [`Notice::Tick`].
    Alive,
    /// It was in a call among these ranks when one passed `HALAY_STALL_TIMEOUT`, as the text says.
    Stalled(RankSet, String),
    /// A call has failed because the blamed rank had shut down. Other sets may go on.
    PeerLeft(FailureReport),
    /// It is saving a checkpoint, until [`RankMessage::Saved`].
    Saving,
    /// The agent says this for a rank when the connection that said [`RankMessage::Saving`] ends.
    Saved,
}

/// From the launcher to a rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The job is to stop.
    Stop,
    /// The launcher is alive, and asks whether the rank is.
    Tick,
    /// Answers [`RankMessage::Ready`].
    Place(Place),
    /// Where rank 0 of the rank's group listens.
    Ticket(String),
    /// The group is to end at its next commit, since hosts have come or gone.
    Regroup,
    /// The group has failed, for this reason.
    Abandon(String),
    /// Answers [`RankMessage::Done`]: the whole group is.
    Finished,
    /// There will be no further group, for this reason.
    Ended(String),
}

/// A process's place in one group of an elastic job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Place {
    /// Counts from 1.
    pub group: u64,
    pub rank: usize,
    pub size: usize,
    pub on_one_host: bool,
}

/// A rank's account of a failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct FailureReport {
    pub kind: FailureKind,
    /// The rank at fault, or the two ends of a path, or none.
    pub blamed: Vec<usize>,
    pub text: String,
}

/// The kinds of failure that the launcher tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// A process has died or frozen.
    Lost,
    /// A host, or the path to it, does not answer.
    Unreached,
    /// Ranks made different calls.
    Mismatch,
    /// A call has passed `HALAY_STALL_TIMEOUT`.
    Stall,
    /// Anything else.
    Other,
}

impl FailureReport {
    /// Whether the failure was the loss of a peer, by whatever cause.
    pub fn is_of_loss(&self) -> bool {
        matches!(self.kind, FailureKind::Lost | FailureKind::Unreached)
    }
}

impl From<&Error> for FailureReport {
    fn from(error: &Error) -> Self {
        let kind = match error.kind() {
            _ if matches!(error.loss(), Some(Loss::Died | Loss::Frozen)) => FailureKind::Lost,
            ErrorKind::PeerLost | ErrorKind::Start => FailureKind::Unreached,
            ErrorKind::Mismatch => FailureKind::Mismatch,
            ErrorKind::Timeout => FailureKind::Stall,
            _ => FailureKind::Other,
        };
        let blamed = error.rank().into_iter().chain(error.ends().into_iter().flatten()).collect();
        FailureReport { kind, blamed, text: abridged(error) }
    }
}

/// The text of `error`, cut to fit a line however it is escaped.
pub fn abridged(error: &Error) -> String {
    error.to_string().chars().take(MAX_LINE_BYTES as usize / 16).collect()
}
