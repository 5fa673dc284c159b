//! Another rank's arena, as this one maps it.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::slice;

use rustix::fs::{Mode, OFlags, SealFlags, fcntl_get_seals, open};

use super::mapping::Mapping;

/// The way to an arena through `/proc`.
#[derive(Clone, Copy)]
pub struct Key {
    /// Its owner, as that numbers itself. In another PID namespace, this is some other process.
    pub process: u64,
    /// Its descriptor there.
    pub descriptor: u64,
    /// What its name holds, which proves that those two led to it.
    pub nonce: u64,
}

/// All of an arena. The mapping grows as the arena does.
pub struct View {
    file: File,
    mapping: Option<Mapping>,
}

impl Key {
    pub(super) fn file_name(nonce: u64) -> String {
        format!("halay-buffers-{nonce:016x}")
    }
}

impl View {
    /// Opens the arena of a rank on this host, under the same user.
    pub fn open(Key { process, descriptor, nonce }: Key) -> io::Result<Self> {
        // Opening only the path has no effect on whatever else it may lead to.
        let path = format!("/proc/{process}/fd/{descriptor}");
        let handle = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let held = format!("/proc/self/fd/{}", handle.as_raw_fd());
        let expected = format!("/memfd:{} (deleted)", Key::file_name(nonce));
        if fs::read_link(&held)? != Path::new(&expected) {
            return Err(io::Error::other("it is in another PID namespace"));
        }
        let file = File::options().read(true).write(true).open(held)?;
        // Touching a page past the end of the file would be a bus error.
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("its memory is unsealed"));
        }
        Ok(View { file, mapping: None })
    }

    /// Some of the owner's bytes.
    ///
    /// # Safety
    ///
    /// The owner must have lent them, and no other rank may touch them while the slice lives.
    #[inline]
    pub unsafe fn bytes(&mut self, range: Range<usize>) -> io::Result<&mut [u8]> {
        let start = match &self.mapping {
            Some(mapping) if range.end <= mapping.bytes() => mapping.start(),
            _ => self.grow(range.end)?,
        };
        // SAFETY: the range is mapped, any bytes are valid, `&mut self` keeps the mapping, and the
        // caller vouches that nobody else uses them.
        Ok(unsafe { slice::from_raw_parts_mut(start.wrapping_add(range.start), range.len()) })
    }

    #[cold]
    fn grow(&mut self, end: usize) -> io::Result<*mut u8> {
        let bytes = usize::try_from(self.file.metadata()?.len()).map_err(io::Error::other)?;
        if bytes < end {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it lent memory that it lacks"));
        }
        self.mapping = None;
        Ok(self.mapping.insert(Mapping::new(&self.file, 0, bytes)?).start())
    }
}
