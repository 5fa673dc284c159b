//! Whole jobs in one thread, on virtual time, over a described cluster.
//!
//! Every rank has the production schedule, which the production cost model chose and the production
//! layout cut, and in a step it has a production coordinator. What is modelled is what lies below
//! them: the order in which the executor lets transfers go, and the time that a message takes.
//!
//! The model leaves out slow ranks and jitter, lost packets, congestion control, a core too slow
//! for its card, the memory bandwidth that a host's ranks share, several cards, and NCCL. It counts
//! no time for negotiating, cutting tensors, signatures or compression. Like a job, it chooses
//! algorithms from the built-in constants or the tuning file, and not from the described cluster.
//!
//! It refuses more than 2^24 ranks times tensors, 2^23 steps in all ranks' schedules, or 2^27 steps
//! in one call. That rules out `ring` beyond 2,048 ranks, and `two-level` on 8 ranks a host from
//! some 700 hosts if their number is prime. It runs on one core.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.
#![forbid(unsafe_code)]

mod cluster;
mod event_queue;
mod network;
mod planner;
mod runner;
mod simulator;
mod step;
mod traffic;

pub use cluster::Cluster;
use halay_core::settings::MAX_RANKS;
pub use simulator::{Prediction, Simulator};
pub use step::StepPrediction;

/// Why there is no prediction.
#[derive(Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "{0} ranks are over a job's limit of {MAX_RANKS}; describe fewer hosts, or fewer ranks on each"
    )]
    Ranks(usize),
    #[error(
        "`{algorithm}` on {ranks} ranks has too many steps to simulate; choose another algorithm, \
         or fewer ranks"
    )]
    Steps { algorithm: &'static str, ranks: usize },
    #[error(
        "{bytes} bytes on {ranks} ranks are too many transfers to simulate; take less of either"
    )]
    Transfers { bytes: u64, ranks: usize },
    #[error("{tensors} tensors on {ranks} ranks are too many to simulate; take fewer of either")]
    Tensors { tensors: usize, ranks: usize },
    #[error("the simulated ranks did not all finish, which is a fault in Halay; please report it")]
    Unfinished,
}
