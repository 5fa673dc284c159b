//! Starts the ranks of a Halay job on this host, and supervises them to the end.
//!
//! ```no_run
//! let outcome = halay_launch::Job::new("python").args(["train.py"]).ranks(4).run()?;
//! if outcome.exit_code() != 0 {
//!     eprintln!("{outcome}");
//! }
//! # Ok::<(), halay_launch::Error>(())
//! ```

mod descendants;
mod error;
mod job;
mod keeper;
mod lines;
mod outcome;
mod output;
mod rank;
mod signals;
mod supervisor;

pub use error::Error;
pub use job::{Job, Output};
pub use outcome::Outcome;
