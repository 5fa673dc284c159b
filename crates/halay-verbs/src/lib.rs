//! Links over InfiniBand and RoCE, through a libibverbs that is loaded at run time.
//!
//! - `choice` decides, with no I/O but reading sysfs, which ports and addresses to try.
//! - `ibv` is the library behind safe types.
//! - `link` is the stream of bytes: RDMA writes, on one *rail* for each pair of ports.
//! - `memory` is what of the program's own the devices may read and write.
//! - `meeting` is how two ranks prove their pairs of ports and open a link.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.

mod choice;
pub mod fuzzing;
mod ibv;
mod link;
mod locked;
mod meeting;
mod memory;
mod rdma;
mod traffic;

pub use choice::{Gid, Layer, Options, Port, Verdict, choose};
pub use link::VerbsLink;
pub use meeting::{Role, SideChannel, Speed, Trial};
pub use memory::Memory;
pub use rdma::{Absence, RankPlace, Rdma};
pub use traffic::ByteCounts;
