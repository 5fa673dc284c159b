//! Making, passing and mapping the shared memory.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use super::header::SEGMENT_BYTES;
use super::mapping::Mapping;
use crate::link::closed;

/// One end's mapping of a link's memory, which starts out as zeros.
pub struct Segment {
    mapping: Mapping,
    /// 0 for the end that made the segment, 1 for the other.
    side: usize,
}

impl Segment {
    /// Makes a segment and passes it over a Unix socket.
    pub fn offer(socket: impl AsFd) -> io::Result<Self> {
        let file = fs::memfd_create("halay", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, SEGMENT_BYTES as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let segment = Segment::map(&file, 0)?;

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        let files = [file.as_fd()];
        ancillary.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?;
        Ok(segment)
    }

    /// Maps the segment that the other end of a Unix socket offered.
    pub fn accept(socket: impl AsFd) -> io::Result<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let parts = &mut [IoSliceMut::new(&mut byte)];
        if net::recvmsg(socket, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
            return Err(closed());
        }
        let file = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let file =
            file.ok_or_else(|| io::Error::other("no descriptor arrived; check `ulimit -n`"))?;
        // Touching a page past the end of the file would be a bus error.
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || fs::fstat(&file)?.st_size as u64 != SEGMENT_BYTES as u64
        {
            return Err(io::Error::other("the shared memory is unsealed or of another size"));
        }
        Segment::map(&file, 1)
    }

    fn map(file: &OwnedFd, side: usize) -> io::Result<Self> {
        Ok(Segment { mapping: Mapping::new(file, 0, SEGMENT_BYTES)?, side })
    }

    /// One of `SEGMENT_BYTES` bytes, the first of which is aligned to a page.
    #[inline]
    pub(super) fn at(&self, offset: usize) -> *mut u8 {
        self.mapping.start().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn side(&self) -> usize {
        self.side & 1
    }
}
