//! A parameter server on Halay's links, which ends when training does.
//!
//! *Servers* hold a model's variables, in equal shards. *Workers* push gradients and pull values.
//! Every rank of a [`World`](halay::World) calls [`Plan::start`], which gives it its [`Role`].
//!
//! ```
//! use halay_ps::{Mode, Plan, Role, Servers};
//!
//! let plan = Plan::new(0.1).mode(Mode::Asynchronous).servers(Servers::Dedicated(1));
//! halay::testing::run(3, |world| {
//!     let mut weights = [vec![0.0f32; 4]];
//!     match plan.start(world, &mut weights).unwrap() {
//!         Role::Server(server) => assert_eq!(server.wait().unwrap().updates, 200),
//!         Role::Worker(mut worker) => {
//!             for _ in 0..100 {
//!                 let gradient = Vec::from_iter(weights[0].iter().map(|weight| weight - 3.0));
//!                 worker.step(&[gradient], &mut weights).unwrap();
//!             }
//!             worker.finish_and_pull(&mut weights).unwrap();
//!             assert!((weights[0][0] - 3.0).abs() < 1e-3);
//!         }
//!     }
//! });
//! ```
//!
//! A world fails as a whole when it loses a rank. So only start-up uses its calls. After that each
//! worker and server have links and heartbeats of their own, and a loss reaches no further than the
//! [`Mode`] says.
//!
//! The world's collectives, which include the servers, keep working beside it until a rank is lost.
//!
//! # Updates
//!
//! A synchronous run gives the same bits whatever the servers and transports. In the other modes,
//! an update is applied a piece at a time as it arrives. A pull may then hold part of another
//! worker's push, though never part of a number.
//!
//! # Failures
//!
//! A worker or server is lost when its process ends, when it is silent for `HALAY_PEER_TIMEOUT`, or
//! when data that it sent does not come for as long. A live worker that keeps a server waiting
//! causes a warning every `HALAY_STALL_WARN`, and is lost at `HALAY_STALL_TIMEOUT`.
//!
//! Losing a server, or a worker that also serves, fails every rank. When training goes on without a
//! worker, part of its last push may have been applied. If that worker comes back, its next call
//! fails.
//!
//! # Resources
//!
//! The variables are laid end to end and dealt to the servers in blocks of up to 256 KiB, so shards
//! are equal however large one variable is. A server needs memory for its shard, twice that with
//! momentum, and under 1 MiB more besides its links. Velocities cannot be read, so a job that
//! resumes from saved values starts them at zero.
//!
//! A worker has two links to each server. Each link holds a descriptor, or several if it is striped
//! over network cards.
//!
//! A rank has one thread for all of this, `halay-ps`. It spins only while the rank's own worker is
//! waiting for it, and never in a job that uses TCP. So a rank that only serves can share a core
//! with a worker.

mod connection;
mod node;
mod plan;
mod request;
mod server;
mod shards;
mod start;
mod wire;
mod worker;

pub use plan::{Mode, Plan, Servers};
pub use server::{Report, Server};
pub use start::Role;
pub use worker::{Step, Worker};
