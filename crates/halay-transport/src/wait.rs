//! Waiting: spin briefly, then sleep on every link at once.
//!
//! A wait stays awake for up to 2 ms. Meanwhile it spins if the ranks on this kernel have a core
//! each, and yields if they do not. It sleeps at once if the ranks of its control group exceed that
//! group's CPU quota.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{hint, io};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::Channel;
use crate::sharing::try_yield;

/// Idle passes before a spinning thread starts to offer its core, in case the scheduler has put
/// the peer on the same one.
const TIGHT_PASSES: u32 = 256;
/// Waking from a sleep takes some 50 µs, which is a few percent of a wait this long.
const AWAKE: Duration = Duration::from_millis(2);
/// Long enough for a peer to wake, so that two ranks do not keep putting each other to sleep.
const AWAKE_UNYIELDING: Duration = Duration::from_micros(100);
/// Beside a wait this long, timing the rest of the call costs next to nothing.
const LONG_WAIT: Duration = Duration::from_micros(20);

/// What a thread may do with its core while it waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitMode {
    /// The core is this rank's own: spin.
    Spin,
    /// Ranks share cores: pass this one on, but stay runnable for a while.
    Yield,
    /// Any time on the core is taken from real work: sleep at once.
    Sleep,
}

/// Paces one wait.
#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    patience: WaitMode,
    home: Option<usize>,
    idle_passes: u32,
    idle_since: Option<Instant>,
    is_long: bool,
}

/// Lets any thread end another's [`sleep`]. A ring before the sleep counts too.
#[derive(Debug)]
pub struct Doorbell {
    event: OwnedFd,
    rung: AtomicBool,
}

impl Pacer {
    /// The start of a wait. A thread that finds its core shared moves to the core `home`.
    #[inline]
    pub fn new(patience: WaitMode, home: Option<usize>) -> Self {
        Pacer { patience, home, idle_passes: 0, idle_since: None, is_long: false }
    }

    /// Notes that something moved.
    #[inline]
    pub fn reset(&mut self) {
        *self = Pacer::new(self.patience, self.home);
    }

    /// Pauses after a pass in which nothing moved. Once it is time to sleep, it returns how long
    /// nothing has.
    #[inline]
    pub fn pause(&mut self) -> Option<Duration> {
        if self.patience == WaitMode::Spin && self.idle_passes < TIGHT_PASSES {
            self.idle_passes += 1;
            hint::spin_loop();
            return None;
        }
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        let stays_awake = match self.patience {
            WaitMode::Spin => {
                idle < AWAKE && (try_yield(now, self.home) || idle < AWAKE_UNYIELDING)
            }
            WaitMode::Yield => idle < AWAKE && try_yield(now, self.home),
            WaitMode::Sleep => false,
        };
        self.is_long = idle >= LONG_WAIT || !stays_awake;
        (!stays_awake).then_some(idle)
    }

    /// Whether the wait has lasted some microseconds, or is about to.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.is_long
    }
}

impl Doorbell {
    /// A doorbell that has not rung.
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Doorbell { event, rung: AtomicBool::new(false) })
    }

    /// Ends the current or next sleep. Rings in a row cost one system call in all.
    pub fn ring(&self) {
        if !self.rung.swap(true, Ordering::SeqCst) {
            // This fails only if the count is at its limit, which wakes the sleeper as well.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }

    /// The sleeper looks for work after this, so a ring that finds the flag still set is not lost.
    fn answer(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.rung.swap(false, Ordering::SeqCst);
    }
}

/// Sleeps until a watched link of `channels` is ready, `doorbell` rings, or `limit` passes. It may
/// end early. The watches are forgotten.
pub fn sleep(channels: &mut [&mut Channel], doorbell: &Doorbell, limit: Duration) {
    channels.iter_mut().for_each(|channel| channel.show_watches());
    let links = channels.iter_mut().flat_map(|channel| channel.watched_links());
    let armed: Option<Vec<_>> = links.map(|(link, interest)| link.arm(interest)).collect();
    let mut signalled = Vec::new();
    if let Some(mut descriptors) = armed {
        descriptors.push(PollFd::new(&doorbell.event, PollFlags::IN));
        // A failed poll, such as one that a signal interrupts, is only an early end.
        let _ = poll(&mut descriptors, Timespec::try_from(limit).ok().as_ref());
        signalled.extend(descriptors.iter().map(|descriptor| !descriptor.revents().is_empty()));
        if signalled.pop() == Some(true) {
            doorbell.answer();
        }
    }
    let mut signalled = signalled.into_iter();
    for channel in channels {
        channel.watched_links().for_each(|(link, _)| link.disarm(signalled.next() == Some(true)));
        channel.forget_watches();
    }
}
