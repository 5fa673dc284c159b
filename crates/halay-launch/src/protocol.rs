//! What the launcher and an agent say to each other.
//!
//! An agent takes no decisions and knows no other host. It can be given one assignment after
//! another, so the launcher alone says who is in a job.
//!
//! Output and input are acknowledged, and only a little of each may be in flight. Neither end ever
//! stops reading, then, and a slow reader of the job's output cannot hold up news of a failure.

use std::ffi::OsString;
use std::ops::Range;

use halay_core::launcher_connection::{Notice, RankMessage};
use serde::{Deserialize, Serialize};

use crate::remote::StopRequest;

/// Raise it with any change to this file, or to the frames that carry its messages.
pub const VERSION: u32 = 4;
/// An agent's first line is this and its version. Frames follow.
pub const GREETING: &str = "halay-agent speaks ";
/// The most that one message carries of a stream.
pub const CHUNK_BYTES: usize = 8 << 10;

/// Changes to an environment, in order. `None` unsets.
pub type Changes = Vec<(OsString, Option<OsString>)>;

/// From the launcher to an agent.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Start(Box<Assignment>),
    /// Send SIGTERM to every process of every rank.
    Terminate,
    Kill,
    /// Kill this rank alone.
    Expel(usize),
    /// Send what is left in the ranks' pipes, and then [`Report::Drained`].
    Drain,
    /// Answers one [`Report::Output`], and says whether that stream still has a reader.
    Written {
        stream: Stream,
        reader_gone: bool,
    },
    /// For rank 0's stdin. No bytes means its end.
    Input(Vec<u8>),
    Post(Note),
    /// This rank has ended, so no more notes will come from it.
    Silence(usize),
    /// For each launcher connection that this rank has open.
    Tell(usize, Notice),
    /// Reserve `MASTER_PORT`, or the user's `port`, for ranks that will have these `variables`. If
    /// it `is_probed`, answer other agents there until [`Order::Start`].
    ReserveMaster {
        variables: Changes,
        port: Option<u16>,
        is_probed: bool,
    },
    /// Find out which of these addresses can be dialled.
    ProbeMaster(MasterOffer),
    /// Stop every process of every rank, and expect no word until [`Order::Resume`].
    Suspend,
    Resume,
}

/// From an agent to the launcher.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// No bytes means the end of the stream.
    Output {
        rank: usize,
        stream: Stream,
        bytes: Vec<u8>,
    },
    /// Asks for one [`Order::Input`].
    InputWanted,
    Post(Note),
    RankMessage(usize, RankMessage),
    /// The rank's own process ended with this wait status, at this reading of its host's clock.
    Ended {
        rank: usize,
        status: i32,
        at_ns: i64,
    },
    /// Nothing of the rank is left, or it will never start. Every assigned rank gets one.
    Gone(usize),
    Unstarted {
        rank: usize,
        errno: i32,
    },
    /// The assignment's directory cannot be entered, so the ranks start in the agent's own.
    NoDirectory(String),
    /// No rank of the assignment can start.
    Refused {
        what: String,
        fix: String,
    },
    Drained,
    /// Answers [`Order::ReserveMaster`].
    Master(MasterOffer),
    /// Answers [`Order::ProbeMaster`], with places in its list.
    Reached(Vec<usize>),
    /// Answers [`Order::Suspend`].
    Suspended,
    /// A signal has stopped the rank's own process, or continued it.
    Stopped(usize, bool),
    /// Slurm has asked the agent to stop, by this signal.
    StopRequested(StopRequest),
}

/// Where the first host may be dialled.
#[derive(Clone, Serialize, Deserialize)]
pub struct MasterOffer {
    /// Best first.
    pub addresses: Vec<String>,
    pub port: u16,
    /// What its agent says to a caller.
    pub token: String,
}

/// The ranks that one host is to run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    /// In an elastic job, these are the numbers of workers.
    pub ranks: Range<usize>,
    /// `None` in an elastic job.
    pub size: Option<usize>,
    /// The local rank of each of `ranks`.
    pub slots: Vec<usize>,
    pub local_size: usize,
    /// `None` is the agent's own executable.
    pub program: Option<OsString>,
    pub arguments: Vec<OsString>,
    pub directory: Option<OsString>,
    /// Changes to the agent's own environment.
    pub variables: Changes,
    /// Whether to send the ranks' output, or else let them write to the agent's own streams.
    pub sends_output: bool,
    /// Whether rank 0 reads [`Order::Input`], or else the agent's own stdin.
    pub takes_input: bool,
    /// Whether ranks are still started after one has failed.
    pub outlives_losses: bool,
}

/// A text that one rank leaves for the others. It replaces that rank's last on the topic.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub author: usize,
    pub topic: String,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}
