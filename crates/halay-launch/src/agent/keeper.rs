//! The keeper: a small process between the agent and each rank, which nothing the rank starts
//! can outlive.
//!
//! A process can leave its group and its session, but not its ancestry. The keeper is a subreaper,
//! so the rank's orphans become its children, and it exits when it has none left. It shares a
//! socket with the agent, the *lifeline*:
//!
//! - the keeper writes the rank's wait status, as four bytes, when it stops, continues or ends;
//! - end of stream at the agent means that the rank and all its descendants are gone;
//! - end of stream at the keeper, whether the agent meant it or died, makes it kill them all.
//!
//! The rank stays in the agent's process group, so a terminal treats it as part of the command.
//!
//! The keeper is forked from a process with threads and never calls exec. It may therefore only
//! make system calls: no allocation, no locks, no panics.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

/// Starts `command` under a keeper, which is the child returned.
pub fn spawn(mut command: Command, lifeline: OwnedFd) -> io::Result<Child> {
    // SAFETY: `split` makes only system calls.
    unsafe { command.pre_exec(move || split(&lifeline)) };
    command.spawn()
}

/// Forks once more. Returns in the rank, which goes on to exec, and never in the keeper.
fn split(lifeline: &OwnedFd) -> io::Result<()> {
    let keeper = process::getpid();
    process::set_child_subreaper(Some(keeper))?;
    // SAFETY: this process has one thread, and both copies go on making only system calls.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    if let Some(rank) = Pid::from_raw(forked) {
        keep(rank, lifeline);
    }
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    match process::getppid() {
        Some(parent) if parent == keeper => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::ESRCH)),
    }
}

fn keep(rank: Pid, lifeline: &OwnedFd) -> ! {
    // Stand apart from what is aimed at the job: its group, and the name "halay". A group in the
    // same session would not do: the last rank's end would then orphan the launcher's group, and
    // the kernel would hang up on all of that if it held a stopped process.
    let _ = process::setsid();
    let _ = rustix::thread::set_name(c"rank-keeper");
    let lifeline = close_all_but(lifeline);
    if let Some(exits) = block_signals() {
        let mut rank = Some(rank);
        let mut killing = false;
        while reap(&mut rank, lifeline) {
            if killing {
                kill_children(rank);
            }
            killing |= wait_for_event(exits, (!killing).then_some(lifeline));
        }
    }
    // SAFETY: `_exit` runs none of the agent's destructors or exit handlers.
    unsafe { libc::_exit(1) }
}

/// Collects the children that have ended, and reports on the rank. Tells whether any remain.
fn reap(rank: &mut Option<Pid>, lifeline: BorrowedFd) -> bool {
    loop {
        match process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED) {
            Ok(Some((child, status))) if Some(child) == *rank => {
                rank.take_if(|_| status.exited() || status.signaled());
                let _ = rustix::io::write(lifeline, &status.as_raw().to_ne_bytes());
            }
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Kills one generation. Its children then become ours, and the next call finds them.
fn kill_children(rank: Option<Pid>) {
    if rank.is_some_and(|rank| process::kill_process(rank, Signal::KILL).is_ok()) {
        return;
    }
    for_each_number_in(c"/proc", |number| {
        // Only our own children can be waited for, and their ids are not reused until we reap them.
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if let Some(pid) = Pid::from_raw(number)
            && process::waitid(WaitId::Pid(pid), peek).is_ok()
        {
            let _ = process::kill_process(pid, Signal::KILL);
        }
    });
}

/// Sleeps until a child ends or the lifeline closes. Tells whether the lifeline closed.
fn wait_for_event(exits: BorrowedFd, lifeline: Option<BorrowedFd>) -> bool {
    let mut events =
        [exits, lifeline.unwrap_or(exits)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = poll(&mut events, None);
    let _ = rustix::io::read(exits, &mut [0; size_of::<libc::signalfd_siginfo>()]);
    lifeline.is_some() && !events[1].revents().is_empty()
}

/// Blocks every signal, and returns a descriptor that is readable after a child ends.
fn block_signals() -> Option<BorrowedFd<'static>> {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before it is read. The descriptor is never closed.
    unsafe {
        libc::sigfillset(set.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), ptr::null_mut());
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGCHLD);
        let exits = libc::signalfd(-1, set.as_ptr(), libc::SFD_NONBLOCK);
        (exits >= 0).then(|| BorrowedFd::borrow_raw(exits))
    }
}

/// Moves the lifeline to descriptor 0 and closes the rest, which would hold open the rank's pipes
/// and other keepers' lifelines.
fn close_all_but(lifeline: &OwnedFd) -> BorrowedFd<'static> {
    // SAFETY: the keeper never returns to the code that owns the closed descriptors, and never
    // closes descriptor 0.
    unsafe {
        libc::dup2(lifeline.as_raw_fd(), 0);
        if libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0) != 0 {
            // Before Linux 5.9. The listing takes descriptor 1, the lowest free, and closes it.
            libc::close(1);
            for_each_number_in(c"/proc/self/fd", |fd| {
                if fd > 1 {
                    libc::close(fd);
                }
            });
        }
        BorrowedFd::borrow_raw(0)
    }
}

/// Visits the entries of `directory` whose names are numbers, without allocating.
fn for_each_number_in(directory: &CStr, mut visit: impl FnMut(i32)) {
    let Ok(directory) = rustix::fs::open(directory, OFlags::DIRECTORY, Mode::empty()) else {
        return;
    };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) {
            visit(number);
        }
    }
}
