//! A way from rank 0 to the other ranks that exists before they have met.

use std::io;
use std::sync::Arc;

/// Gives every rank the text that rank 0 has.
pub type Share = Arc<dyn Fn(Option<&str>) -> io::Result<String> + Send + Sync>;

/// Carries rank 0's ticket.
#[derive(Clone)]
pub struct TicketChannel {
    /// For messages.
    pub owner: &'static str,
    pub kind: Kind,
    pub share: Share,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// That of `halay run`, in which a rank waits for rank 0 alone.
    Agent,
    /// PMI or PMIx. It waits for all ranks, and serves a process once: Halay takes leave of the
    /// launcher at once, so that exiting needs no hook.
    Mpi,
    /// A key-value store. Strangers may read it, and it may hold an earlier attempt's ticket.
    Store,
    /// The program's own, which only its ranks can read.
    Private,
}
