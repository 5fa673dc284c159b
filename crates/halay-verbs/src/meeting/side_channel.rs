//! The way by which two ranks compare notes before RDMA works.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use halay_transport::closed;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Well above the longest note, which has a reason for each of 64 pairs.
const MAX_NOTE_BYTES: usize = 1 << 20;
/// The other end may be waiting for ports that do not answer. A frozen rank is the heartbeats' to find.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A way to the other end of a meeting.
pub trait SideChannel {
    /// Gives the other end `own`, and waits for what it gave.
    fn swap(&mut self, own: &[u8]) -> io::Result<Vec<u8>>;
}

/// A [`SideChannel`] over a connected socket. It reads nothing beyond the last note.
pub struct SocketSideChannel(pub OwnedFd);

pub fn swap<T: DeserializeOwned>(
    side_channel: &mut dyn SideChannel,
    own: &impl Serialize,
) -> io::Result<T> {
    let theirs = side_channel.swap(&postcard::to_stdvec(own).map_err(io::Error::other)?)?;
    postcard::from_bytes(&theirs).map_err(io::Error::other)
}

impl SideChannel for SocketSideChannel {
    fn swap(&mut self, own: &[u8]) -> io::Result<Vec<u8>> {
        let note = [&(own.len() as u32).to_le_bytes(), own].concat();
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.persist(PollFlags::OUT, note.len(), |done| send(&self.0, &note[done..], flags))?;
        let mut length = [0; 4];
        self.read(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_NOTE_BYTES {
            return Err(io::Error::other(format!("a note of {length} bytes is over the limit")));
        }
        let mut theirs = vec![0; length];
        self.read(&mut theirs).map(|()| theirs)
    }
}

impl SocketSideChannel {
    fn read(&self, into: &mut [u8]) -> io::Result<()> {
        self.persist(PollFlags::IN, into.len(), |done| {
            recv(&self.0, &mut into[done..], RecvFlags::DONTWAIT).map(|(bytes, _)| bytes)
        })
    }

    /// Repeats `attempt`, which is told how far it has got, until it has moved `bytes`.
    fn persist(
        &self,
        awaited: PollFlags,
        bytes: usize,
        mut attempt: impl FnMut(usize) -> Result<usize, Errno>,
    ) -> io::Result<()> {
        let (start, mut done) = (Instant::now(), 0);
        while done < bytes {
            match attempt(done) {
                Ok(0) => return Err(closed()),
                Ok(moved) => done += moved,
                Err(Errno::AGAIN | Errno::INTR) => {
                    let left =
                        TIMEOUT.checked_sub(start.elapsed()).ok_or(io::ErrorKind::TimedOut)?;
                    let _ = poll(
                        &mut [PollFd::new(&self.0, awaited)],
                        Timespec::try_from(left).ok().as_ref(),
                    );
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}
