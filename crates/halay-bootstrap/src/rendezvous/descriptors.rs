//! Room for the descriptors of a job. Launchers other than Halay's often leave the soft limit at 1,024.

use std::fs;

use halay_core::{Error, ErrorKind, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The control tree's edges, and ranks that probe this host.
const SPARE: u64 = 64;
/// An RDMA link takes 3 to 6, and an alltoall has a link to every rank.
const FOR_A_PEER: u64 = 8;

/// Raises the soft limit if the links of one of `size` ranks could pass it. That also covers rank 0,
/// which a rank may dial at several addresses at once.
pub fn reserve(size: usize) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = (in_use() + FOR_A_PEER * size as u64 + SPARE).min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        // If this fails, whatever runs out says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// Rank 0 holds a connection from every rank until the job has formed.
pub fn check_rank_0(size: usize) -> Result<()> {
    let needed = in_use() + size as u64;
    let Some(limit) = getrlimit(Resource::Nofile).maximum.filter(|&limit| limit < needed) else {
        return Ok(());
    };
    let message = format!(
        "rank 0 needs at least {needed} file descriptors to start {size} ranks, and the hard \
         limit is {limit}; raise `ulimit -Hn` on its host"
    );
    Err(Error::new(ErrorKind::System, message).blaming(0))
}

fn in_use() -> u64 {
    fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64
}
