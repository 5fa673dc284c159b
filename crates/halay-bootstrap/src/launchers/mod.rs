//! The channels by which launchers let rank 0 tell the rest where it is.

mod agent;
mod detect;
pub mod key_file;
mod mpi;
pub mod pmi;
mod pmix;
mod slurm;
pub mod tf_config;
pub mod torch_store;

use std::io;
use std::sync::Arc;

pub use agent::Agent;
pub use detect::{BY_HAND, Launch, Means, detect, has_inner_launcher};
use halay_core::settings::Address;

/// Ranks share one text under this key.
const KEY: &str = "halay-ticket";

/// A program's own way to give every rank the text that rank 0 has, as often as it likes.
pub type Share = Arc<dyn Fn(Option<&str>) -> io::Result<String> + Send + Sync>;

/// A launcher's own way from rank 0 to the other ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Courier {
    /// That of `halay run`.
    Agent(Agent),
    /// PMI-1, on an inherited socket.
    Pmi {
        descriptor: i32,
    },
    Pmix,
    /// The store of torchrun's agent, which outlives each `attempt` at the job.
    TorchStore {
        address: Address,
        attempt: String,
    },
}

impl Courier {
    /// Whether a process can [`share`](Self::share) only once. It takes leave of PMI and PMIx at
    /// once, so that exiting needs no hook.
    pub fn serves_once(&self) -> bool {
        !matches!(self, Courier::Agent(_))
    }

    /// Blocks until every rank has the text that rank 0 gave. It is made of letters and digits.
    pub fn share(&self, text: Option<&str>) -> io::Result<String> {
        match self {
            Courier::Agent(agent) => agent.share(KEY, text),
            Courier::TorchStore { address, attempt } => torch_store::share(address, attempt, text),
            // The program's own MPI holds the launcher's channel already.
            _ if mpi::is_running() => mpi::share(text),
            Courier::Pmi { descriptor } => pmi::share(*descriptor, text),
            Courier::Pmix => pmix::share(text).unwrap_or_else(|| mpi::share(text)),
        }
    }
}
