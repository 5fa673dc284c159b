//! Start-up and the control plane: how ranks find and prove each other, open links, and learn that
//! one of them is gone.
//!
//! It all runs on one thread of its own, so none of it depends on what the program is doing.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.

mod acceptor;
pub mod checkup;
mod connections;
mod control;
mod cores;
mod dialler;
mod edges;
mod environment;
mod exit;
mod fork;
#[doc(hidden)]
pub mod fuzzing;
mod handler;
mod handshake;
mod healing;
mod identity;
mod incidents;
mod inquiry;
mod insisting;
mod inventory;
mod lanes;
mod launchers;
mod link_broker;
mod link_load;
mod linker;
mod listen;
mod meters;
mod network;
mod peer_user;
mod rank_info;
mod reachability;
mod rendezvous;
mod secret;
mod session;
mod shared_memory;
mod shared_state;
mod socket;
mod startup;
pub mod status;
mod stream;
mod topology;
pub mod verbs;

pub use environment::Environment;
pub use fork::ForkGuard;
pub use handler::{ControlHandler, ControlSender, Delivery};
pub use identity::Identity;
pub use inventory::{Choice, Inventory};
pub use launchers::{Agent, Share};
pub use link_load::LinkLoad;
pub use meters::{Meters, RECENT};
pub use session::{ENCRYPTED, Session};
pub use shared_state::Upgrade;
pub use topology::{Paths, Topology};
