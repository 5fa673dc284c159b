//! What a transport must provide.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};

/// To have a device move bytes where they lie costs a round trip, as does a copy of about this many.
pub const LEAST_DIRECT_BYTES: usize = 64 << 10;

/// One end of a reliable, ordered, two-way stream of bytes. No call blocks.
///
/// A link may cut the stream anywhere, but must be able to hold 128 bytes that the other end has
/// not read. When the other end is gone, what it sent can still be read; after that, calls fail.
pub trait Link: Send {
    /// Takes some leading bytes of `parts` and returns how many, or 0 if there is no room. The
    /// rest must be offered again unchanged, since the link may have begun on it.
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Lends the oldest bytes that were not yet released, or nothing if none have arrived.
    ///
    /// `wanted` says how many the caller could use now. The link may lend more or fewer.
    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]>;

    /// Drops the first `bytes` of what was last lent.
    fn release(&mut self, bytes: usize);

    /// Moves arrived bytes to the start of `into`, and returns how many. A link that can skip its
    /// own buffer overrides this.
    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        receive_lent(self, into, <[u8]>::copy_from_slice)
    }

    /// As [`receive`](Self::receive), for bytes that are better kept out of the cache.
    fn receive_uncached(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.receive(into)
    }

    /// As [`lend`](Self::lend), if the bytes lie in memory that can go straight back to the other
    /// end with new bytes in their place.
    fn lend_to_refill(&mut self) -> io::Result<Option<&mut [u8]>> {
        Ok(None)
    }

    /// Releases all that [`lend_to_refill`](Self::lend_to_refill) has just lent, and sends its first
    /// `bytes`, which are at least one.
    fn send_refilled(&mut self, bytes: usize) {
        let _ = bytes;
    }

    /// Where to list memory, if the link has a device that can read and write it.
    fn registry(&self) -> Option<Arc<dyn Registry>> {
        None
    }

    /// Says that the bytes after the next `ahead` are for `into`, and returns whether the link may
    /// put them there as they come. If so, only [`receive`](Self::receive) may read them, into there.
    ///
    /// # Safety
    /// Until they are read or the link is dropped, `into` stays allocated. Nothing uses a byte of it
    /// once the other end could have sent that byte.
    #[allow(unsafe_code)]
    unsafe fn advertise(&mut self, ahead: usize, into: &mut [u8]) -> bool {
        let _ = (ahead, into);
        false
    }

    /// Prepares for a sleep: returns a descriptor that becomes ready when `interest` is met or the
    /// link fails, or `None` if that has already happened.
    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>>;

    /// Undoes [`arm`](Self::arm). `signalled` says whether its descriptor became ready.
    fn disarm(&mut self, signalled: bool) {
        let _ = signalled;
    }
}

/// The memory that a rank's devices may use.
pub trait Registry: Send + Sync {
    /// Lists `memory`, if that is worth it, until the result is dropped. That must come before the
    /// memory is freed, or links could send what its pages held then.
    fn list(&self, memory: &[u8], is_written: bool) -> Option<Box<dyn Send>>;
}

/// A link over TCP, which can be one of those that a [`StripedLink`](crate::StripedLink) joins.
pub trait Lane: Link {
    /// As [`arm`](Link::arm), in a form that can be joined with another's.
    fn watch(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, PollFlags)>;
}

/// What a rank waits for on one link. Either is enough.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest {
    /// Bytes to read.
    pub bytes: bool,
    /// Room to send.
    pub room: bool,
}

impl Interest {
    /// Only bytes to read.
    pub const BYTES: Interest = Interest { bytes: true, room: false };
    /// Only room to send.
    pub const ROOM: Interest = Interest { bytes: false, room: true };
}

pub(crate) fn receive_lent(
    link: &mut (impl Link + ?Sized),
    into: &mut [u8],
    copy: impl FnOnce(&mut [u8], &[u8]),
) -> io::Result<usize> {
    let lent = link.lend(into.len())?;
    let bytes = lent.len().min(into.len());
    copy(&mut into[..bytes], &lent[..bytes]);
    link.release(bytes);
    Ok(bytes)
}

/// The error of a link whose other end is gone.
pub fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")
}
