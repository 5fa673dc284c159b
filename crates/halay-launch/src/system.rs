//! What a job needs from the system.

use std::num::NonZero;
use std::{io, panic, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Error;

/// The descriptors that an agent always holds for a rank: its keeper, and two pipes.
pub const LEAST_DESCRIPTORS_A_RANK: u64 = 3;
/// Those, and a call to the agent socket.
pub const DESCRIPTORS_A_RANK: u64 = LEAST_DESCRIPTORS_A_RANK + 1;

/// Makes room for `held` descriptors of our own in a job of `ranks`. Returns how many more fit.
pub fn reserve_descriptors(held: u64, ranks: usize) -> Result<u64, Error> {
    let needed = 32 + held;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let limit = maximum.unwrap_or(u64::MAX);
    if needed > limit {
        return Err(Error::Descriptors { ranks, needed, limit });
    }
    // The ranks inherit the limit, and need room for links to each other.
    let wanted = limit.min(needed.max(256 + 8 * ranks as u64));
    if current.is_some_and(|current| current < wanted) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
            .map_err(|cause| Error::system("raise its limit on open files")(cause.into()))?;
    }
    Ok(current.unwrap_or(u64::MAX).max(wanted) - needed)
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

pub fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(hex::encode(bytes))
}

/// Runs `work` on a thread of its own, since the caller's may be inside another runtime.
pub fn block_on<T: Send>(work: impl AsyncFnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    crate::signals::keep_exit_statuses();
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(Error::system("start its event loop"))?;
        let result = runtime.block_on(work());
        // A read of stdin cannot be interrupted.
        runtime.shutdown_background();
        result
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, run);
        let thread = thread.map_err(Error::system("start a thread"))?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}
