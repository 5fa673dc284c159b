//! The signals that stop a job, and who gets them.
#![allow(unsafe_code)]

use std::task::Poll;
use std::{future, io, mem, ptr};

use rustix::process;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct StopSignals(Vec<(i32, Signal)>);

impl StopSignals {
    /// Catches SIGINT, SIGTERM, SIGHUP, SIGUSR1 and SIGTSTP, except those being ignored, as under
    /// `nohup`.
    pub fn catch() -> io::Result<Self> {
        let wanted = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1, libc::SIGTSTP];
        let caught = wanted
            .into_iter()
            .filter(|&number| !is_ignored(number))
            .map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        caught.collect::<io::Result<_>>().map(StopSignals)
    }

    /// The number of the next signal that ends a job. SIGTSTP suspends this process alone.
    pub async fn next(&mut self) -> i32 {
        loop {
            match self.next_of_any_kind().await {
                libc::SIGTSTP => suspend_this_process(),
                signal => return signal,
            }
        }
    }

    pub async fn next_of_any_kind(&mut self) -> i32 {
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

/// Does what SIGTSTP would have done uncaught, which is nothing where no shell could continue us.
pub fn suspend_this_process() {
    // SAFETY: zeroes are the default action, which runs no code of ours. The handler that is put back
    // is the one that was there.
    unsafe {
        let (default, mut caught): (libc::sigaction, libc::sigaction) = mem::zeroed();
        libc::sigaction(libc::SIGTSTP, &default, &mut caught);
        libc::raise(libc::SIGTSTP);
        libc::sigaction(libc::SIGTSTP, &caught, ptr::null_mut());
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
