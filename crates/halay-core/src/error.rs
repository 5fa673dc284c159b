//! The one error type.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

/// The result of a call into Halay.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text says what happened, on which rank, and what to do.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    rank: Option<u32>,
    loss: Option<Loss>,
    ends: Option<[u16; 2]>,
    message: Box<str>,
}

/// The classes of [`Error`] that a program can act on.
// The order numbers the kinds on the wire: add new ones last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting has a bad value, is missing, or differs between ranks that must agree on it.
    Setting,
    /// The ranks could not find, authenticate or reach each other.
    Start,
    /// This rank's arguments were refused. Nothing was sent, and the world still works.
    InvalidCall,
    /// Ranks made different calls. A named call fails alone; an ordered one fails the world.
    Mismatch,
    /// A rank died, froze or became unreachable, or a path between two stopped working.
    /// [`Error::loss`] says which. The world has failed.
    PeerLost,
    /// A rank shut down before making this call, which therefore can never finish.
    PeerLeft,
    /// Ranks are alive but did not make the call within `HALAY_STALL_TIMEOUT`.
    Timeout,
    /// This rank's world was shut down.
    ShutDown,
    /// The operating system refused a resource, such as memory, a descriptor or a thread.
    System,
    /// With `HALAY_CHECK_FINITE=1`, a rank contributed NaN or infinity. A named call fails alone;
    /// an ordered one fails the world.
    NotFinite,
    /// A value could not be serialised, or arrived as another type. The world still works.
    Value,
    /// A GPU, its driver or NCCL is missing, or refused a call.
    Device,
    /// A checkpoint could not be written, or is damaged.
    Checkpoint,
    /// Hosts have come to an elastic job or left it, so its group must re-form. Nothing is lost.
    HostsUpdated,
    /// The program's own, from [`Error::other`].
    Other,
}

/// How a rank or a path was lost, mostly in an error of kind [`PeerLost`](ErrorKind::PeerLost).
// The order numbers them on the wire: add new ones last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Loss {
    /// The process of [`Error::rank`] was killed, crashed or called `exit`.
    Died,
    /// Its host answers, but its process does not run.
    Frozen,
    /// Its host is cut off from the others. Ranks on that host get this too, and blame one of
    /// their own.
    Unreachable,
    /// The two [`Error::ends`] cannot reach each other, and neither is known to be at fault.
    BrokenPath,
    /// Both [`Error::ends`] were in a transfer, and no byte went from the first to the second.
    NoProgress,
}

impl Error {
    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank at fault, where there is a single one.
    pub fn rank(&self) -> Option<usize> {
        self.rank.map(|rank| rank as usize)
    }

    /// How a rank or a path was lost, where that is known.
    pub fn loss(&self) -> Option<Loss> {
        self.loss
    }

    /// The two ranks whose path is at fault, where no single [`rank`](Self::rank) is.
    pub fn ends(&self) -> Option<[usize; 2]> {
        self.ends.map(|ends| ends.map(usize::from))
    }

    /// An error of the program's own, for code that must return Halay's, such as a `State`. `?`
    /// makes one of an [`io::Error`].
    pub fn other(message: impl Display) -> Self {
        Error::new(ErrorKind::Other, message)
    }

    // These constructors serve Halay's other crates, and are no part of the public interface.

    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Error { kind, rank: None, loss: None, ends: None, message: message.to_string().into() }
    }

    #[doc(hidden)]
    pub fn blaming(self, rank: usize) -> Self {
        Error { rank: u32::try_from(rank).ok(), ..self }
    }

    #[doc(hidden)]
    pub fn losing(self, rank: usize, loss: Loss) -> Self {
        Error { loss: Some(loss), ..self.blaming(rank) }
    }

    #[doc(hidden)]
    pub fn between(self, ends: [usize; 2], loss: Loss) -> Self {
        Error { rank: None, loss: Some(loss), ends: Some(ends.map(|end| end as u16)), ..self }
    }

    /// For a call that had begun to write its output.
    #[doc(hidden)]
    pub fn spoiling(self) -> Self {
        Error {
            message: format!("{}; this call's buffer is now undefined", self.message).into(),
            ..self
        }
    }

    #[doc(hidden)]
    pub fn during(self, what: impl Display) -> Self {
        Error { message: format!("{what}: {}", self.message).into(), ..self }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Error::other(error)
    }
}

/// Prints the message as it is, since `main` and `unwrap` show errors through `Debug`.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}
