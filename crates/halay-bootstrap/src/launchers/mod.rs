//! The channels by which launchers let rank 0 tell the rest where it is.

mod agent;
mod channel;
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
pub use channel::{Kind, Share, TicketChannel};
pub use detect::{BY_HAND, Launch, Means, detect, has_inner_launcher};
use halay_core::settings::Address;

/// Ranks share one text under this key.
const KEY: &str = "halay-ticket";

/// A launcher's own way from rank 0 to the other ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LauncherChannel {
    /// That of `halay run`.
    Agent(Agent),
    /// PMI-1, on an inherited socket.
    Pmi {
        descriptor: i32,
    },
    Pmix,
    /// The store of torchrun's agent, which outlives each attempt at the job.
    TorchStore {
        address: Address,
        run: String,
    },
}

impl LauncherChannel {
    pub fn into_channel(self, launcher: &'static str) -> TicketChannel {
        let kind = match self {
            LauncherChannel::Agent(_) => Kind::Agent,
            LauncherChannel::Pmi { .. } | LauncherChannel::Pmix => Kind::Mpi,
            LauncherChannel::TorchStore { .. } => Kind::Store,
        };
        TicketChannel { owner: launcher, kind, share: Arc::new(move |text| self.share(text)) }
    }

    /// Blocks until every rank has the text that rank 0 gave. It is made of letters and digits.
    fn share(&self, text: Option<&str>) -> io::Result<String> {
        match self {
            LauncherChannel::Agent(agent) => agent.share(KEY, text),
            LauncherChannel::TorchStore { address, run } => torch_store::share(address, run, text),
            // The program's own MPI holds the launcher's channel already.
            _ if mpi::is_running() => mpi::share(text),
            LauncherChannel::Pmi { descriptor } => pmi::share(*descriptor, text),
            LauncherChannel::Pmix => pmix::share(text).unwrap_or_else(|| mpi::share(text)),
        }
    }
}
