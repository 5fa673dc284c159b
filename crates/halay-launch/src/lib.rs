//! Starts the ranks of a Halay job, on this host or on many, and supervises them to the end.
//!
//! ```no_run
//! let outcome = halay_launch::Job::new("python").args(["train.py"]).ranks(4).run()?;
//! if outcome.exit_code() != 0 {
//!     eprintln!("{outcome}");
//! }
//! # Ok::<(), halay_launch::Error>(())
//! ```
//!
//! The *launcher* decides everything, and each host's ranks are children of one *agent* that obeys
//! it. On the launcher's own host the agent is a task. Elsewhere it is `halay agent` at the far end
//! of ssh or srun, which is all that passes between hosts until the ranks dial each other.
//!
//! [`Host::parse_list`] has the rules for hostfiles, [`RemoteShell`] those for logins, [`Job`] those
//! for variables, and [`Job::run`] those for signals.

mod agent;
mod agent_group;
mod attempts;
mod blame;
mod clock;
mod elastic;
mod environment;
mod error;
mod fixed;
#[doc(hidden)]
pub mod fuzzing;
mod hosts;
mod input;
mod job;
mod lines;
mod outcome;
mod output;
mod plan;
mod protocol;
mod remote;
mod signals;
mod supervisor;
mod system;
mod torchrun;

pub use elastic::Elastic;
pub use error::{Error, HostFault};
pub use hosts::Host;
pub use job::{Job, Output};
pub use outcome::Outcome;
pub use remote::RemoteShell;
// For the `halay` command alone.
#[doc(hidden)]
pub use {agent::serve_as_agent, hosts::Allocation, remote::Delivery};
