//! The agent's hold on one rank.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};

use rustix::process::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::mpsc::UnboundedSender;

use super::keeper;
use super::pipes::Pipes;
use crate::protocol::Stream;

/// News of a rank.
pub enum Event {
    /// Its own process ended.
    Ended(usize, ExitStatus),
    /// Its own process was stopped, or continued.
    Stopped(usize, bool),
    /// Its keeper ended: nothing of it is left.
    Gone(usize),
}

/// A rank and all that it starts. Dropping this kills them.
pub struct Rank {
    keeper: Child,
    lifeline: Option<OwnedWriteHalf>,
    /// Whether its own process has yet to end.
    pub running: bool,
}

impl Rank {
    pub fn start(
        rank: usize,
        command: Command,
        pipes: &mut Pipes,
        events: UnboundedSender<Event>,
    ) -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (mut reports, lifeline) = UnixStream::from_std(ours)?.into_split();
        let mut keeper = keeper::spawn(command, theirs.into())?;
        if let Some((stdout, stderr)) = keeper.stdout.take().zip(keeper.stderr.take()) {
            pipes.forward(rank, Stream::Stdout, stdout.into())?;
            pipes.forward(rank, Stream::Stderr, stderr.into())?;
        }
        if let Some(stdin) = keeper.stdin.take() {
            pipes.feed(stdin.into())?;
        }
        tokio::spawn(async move {
            let mut status = [0; 4];
            while reports.read_exact(&mut status).await.is_ok() {
                let status = ExitStatus::from_raw(i32::from_ne_bytes(status));
                let _ = events.send(match status.stopped_signal() {
                    Some(_) => Event::Stopped(rank, true),
                    None if status.continued() => Event::Stopped(rank, false),
                    None => Event::Ended(rank, status),
                });
            }
            let _ = events.send(Event::Gone(rank));
        });
        Ok(Rank { keeper, lifeline: Some(lifeline), running: true })
    }

    /// The ancestor of all this rank's processes.
    pub fn keeper(&self) -> Pid {
        Pid::from_child(&self.keeper)
    }

    pub fn kill(&mut self) {
        self.lifeline = None;
    }

    /// Collects the keeper, after [`Event::Gone`].
    pub fn reap(mut self) {
        let _ = self.keeper.wait();
    }
}
