//! The server's side.

mod service;
mod shard;
mod store;

use std::fmt;

use halay::Result;
pub use service::Service;
pub use shard::Shard;

use crate::node::Handle;

/// A server that runs on a thread of its own. Dropping it before the workers are done fails them.
#[must_use]
pub struct Server(Handle);

/// How training went, as one server saw it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The updates that it applied in full.
    pub updates: u64,
    /// The ranks of the workers that training went on without. Each also had a warning.
    pub lost: Vec<usize>,
}

impl Server {
    /// Returns once every worker has finished or is lost. It fails if all are lost, or if one is in
    /// [`Mode::Synchronous`](crate::Mode::Synchronous).
    pub fn wait(mut self) -> Result<Report> {
        self.0.check_process()?;
        self.0.join()
    }

    pub(crate) fn new(node: Handle) -> Self {
        Server(node)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("rank", &self.0.world.rank()).finish()
    }
}
