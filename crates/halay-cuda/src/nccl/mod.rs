//! NCCL, through a table of its functions.

mod communicator;
pub mod interface;
mod search;

use std::path::{Path, PathBuf};
use std::{env, fmt};

pub use communicator::{Communicator, Transfer, UniqueId};
use halay_core::{Result, parameter_files};

/// Before it, a thread that goes from one non-blocking communicator to another crashes, and an
/// abort can hang.
pub const OLDEST: Version = Version(22_602);

/// The library. It stays loaded, since its threads can outlive any communicator.
#[derive(Clone)]
pub struct Nccl {
    /// Its release.
    pub version: Version,
    /// Its file.
    pub path: PathBuf,
    functions: interface::Functions,
}

/// A release of NCCL, in its own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32);

impl Nccl {
    /// Loads the library or directory `chosen`, or else searches. The error says where it looked.
    pub fn load(chosen: Option<&Path>) -> Result<Nccl> {
        search::find(chosen)
    }

    /// Whether the user has let ranks of one communicator share a GPU.
    pub fn allows_sharing(&self) -> bool {
        self.version >= Version(23_000) && is_on("NCCL_MULTI_RANK_GPU_ENABLE")
    }

    /// The name that the user has given this host. To NCCL, ranks with two names share no GPU.
    pub fn host_name(&self) -> Option<String> {
        setting("NCCL_HOSTID")
    }

    /// Whether it starts the kernels of all communicators in the order of their calls, so that those
    /// on different streams cannot deadlock.
    pub fn orders_launches(&self) -> bool {
        is_on("NCCL_LAUNCH_ORDER_IMPLICIT")
    }

    /// Whether transfers in progress live in the thread that began them. It must then outlast them,
    /// and make no other call of NCCL's meanwhile.
    pub fn binds_calls_to_threads(&self) -> bool {
        self.version < Version(22_700)
    }
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|text| text == "1")
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().or_else(|| {
        let files = parameter_files::of_nccl(|name| env::var_os(name).filter(|it| !it.is_empty()));
        files.iter().find_map(|file| file.get(name).map(str::to_owned))
    })
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Up to 2.8, the minor number had one digit.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}
