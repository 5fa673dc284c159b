//! The signals that stop a job, and who gets them.
#![allow(unsafe_code)]

use std::task::Poll;
use std::{future, io, mem, ptr};

use rustix::process;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct StopSignals(Vec<(i32, Signal)>);

impl StopSignals {
    /// Catches SIGINT, SIGTERM, SIGHUP and SIGUSR1, except those being ignored, as under `nohup`.
    pub fn catch() -> io::Result<Self> {
        let wanted = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1].into_iter();
        let caught = wanted
            .filter(|&number| !is_ignored(number))
            .map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        caught.collect::<io::Result<_>>().map(StopSignals)
    }

    /// The number of the next signal.
    pub async fn next(&mut self) -> i32 {
        future::poll_fn(|context| {
            for (number, signal) in &mut self.0 {
                if let Poll::Ready(Some(())) = signal.poll_recv(context) {
                    return Poll::Ready(*number);
                }
            }
            Poll::Pending
        })
        .await
    }
}

/// Undoes an inherited "ignore" of SIGCHLD, under which the kernel discards exit statuses.
pub fn keep_exit_statuses() {
    if is_ignored(libc::SIGCHLD) {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    }
}

/// Gives `command` no terminal, so that it cannot prompt and Ctrl-C does not reach it, and has it
/// killed when this thread ends.
pub fn detach(command: &mut tokio::process::Command) {
    let prepare = || {
        process::setsid()?;
        Ok(process::set_parent_process_death_signal(Some(process::Signal::KILL))?)
    };
    // SAFETY: `prepare` makes only system calls.
    unsafe { command.pre_exec(prepare) };
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(number, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
