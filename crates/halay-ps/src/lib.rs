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
