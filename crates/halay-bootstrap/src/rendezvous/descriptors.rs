//! Room for rank 0 to hold a connection from every rank, which it does until the job has formed.

use std::fs;

use halay_core::{Error, ErrorKind, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The control tree's edges, and ranks that probe this host.
const SPARE: u64 = 64;

/// Raises the soft limit if it must. Launchers other than Halay's often leave that at 1,024.
pub fn reserve(size: usize) -> Result<()> {
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let needed = (open + size) as u64;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let limit = maximum.unwrap_or(u64::MAX);
    if needed > limit {
        let message = format!(
            "rank 0 needs at least {needed} file descriptors to start {size} ranks, and the hard \
             limit is {limit}; raise `ulimit -Hn` on its host"
        );
        return Err(Error::new(ErrorKind::System, message).blaming(0));
    }
    // A rank may dial several of rank 0's addresses at once.
    let wanted = limit.min(needed + size as u64 + SPARE);
    if current.is_some_and(|current| current < wanted) {
        // If this fails, the listener says so when it runs out.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
    Ok(())
}
