//! Delivering a rank's last bytes when its program calls `exit` without shutting down.
//!
//! The kernel would do that for a bare socket. It discards them once an acknowledgement comes for a
//! process that is gone.
//!
//! The state here is process-wide, as an exit is.
#![allow(unsafe_code)]

use std::sync::{Arc, Once, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::ForkGuard;
use crate::connections::Connections;

const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// A peer in good health sends two heartbeats a second.
const SILENCE: Duration = Duration::from_secs(2);
pub const SETTLE_POLL: Duration = Duration::from_millis(1);

static RANKS: Mutex<Vec<(ForkGuard, Weak<Connections>)>> = Mutex::new(Vec::new());

pub fn settle_at_exit(connections: &Arc<Connections>) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler is a plain function, and other threads still run while it does.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(settle) });
    let mut ranks = RANKS.lock();
    ranks.retain(|(_, connections)| connections.strong_count() > 0);
    ranks.push((ForkGuard::here(), Arc::downgrade(connections)));
}

extern "C" fn settle() {
    // In a forked child, a thread that is not there may hold the lock.
    let Some(ranks) = RANKS.try_lock() else { return };
    let own = ranks.iter().filter(|(process, _)| process.is_here());
    let start = Instant::now();
    for connections in own.filter_map(|(_, connections)| connections.upgrade()) {
        while !connections.settle(SILENCE) && start.elapsed() < EXIT_TIMEOUT {
            thread::sleep(SETTLE_POLL);
        }
    }
}
