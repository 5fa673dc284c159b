//! A rank's buffers that others on its host can map, all in one `memfd`.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::{process, ptr, slice};

use halay_core::Log;
use halay_core::settings::LogLevel;
use parking_lot::RwLock;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::fork::{self, Extent};
use super::mapping::Mapping;
use super::view::Key;

/// The file, and where its buffers lie.
pub struct Arena {
    file: OwnedFd,
    key: Key,
    index: RwLock<Index>,
}

#[derive(Default)]
struct Index {
    /// The end of each stretch of the file that is taken, by its start.
    taken: BTreeMap<usize, usize>,
    by_address: BTreeMap<usize, Weak<Pages>>,
}

/// Zeroed bytes that start on a page. What a forked child writes to them stays its own.
pub struct SharedBuffer {
    pages: Arc<Pages>,
    bytes: usize,
}

struct Pages {
    arena: Arc<Arena>,
    mapping: Mapping,
    offset: usize,
    /// They have become this process's own, after a failed call.
    is_withdrawn: AtomicBool,
}

/// Some bytes of a buffer, while other ranks may write to them.
pub struct Loan {
    pages: Arc<Pages>,
    start: usize,
    bytes: usize,
}

impl Arena {
    /// `nonce` must be random. It tells this file from any other with its descriptor's number.
    pub fn new(nonce: u64) -> io::Result<Arc<Self>> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create(Key::file_name(nonce), flags)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let key = Key { process: process::id().into(), descriptor: file.as_raw_fd() as u64, nonce };
        Ok(Arc::new(Arena { file, key, index: RwLock::default() }))
    }

    /// What another rank needs in order to open it.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The memory is claimed now, so that touching it cannot be a bus error.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> io::Result<SharedBuffer> {
        let length = bytes.max(1).checked_next_multiple_of(page_size());
        let length = length.ok_or(io::ErrorKind::OutOfMemory)?;
        let mut index = self.index.write();
        let offset = index.first_gap(length);
        // A file that passes this limit would get the process a signal.
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let end = offset.checked_add(length).filter(|&end| end as u64 <= limit);
        let end = end.ok_or(io::ErrorKind::FileTooLarge)?;
        let mapping = Mapping::new(&self.file, offset, length)?;
        rustix::io::retry_on_intr(|| {
            fs::fallocate(&self.file, FallocateFlags::empty(), offset as u64, length as u64)
        })?;
        let pages =
            Arc::new(Pages { arena: self.clone(), mapping, offset, is_withdrawn: false.into() });
        // SAFETY: the pages keep the mapping and the file, and are forgotten before either goes.
        unsafe { pages.extent().withhold_from_children() };
        index.taken.insert(offset, end);
        index.by_address.insert(pages.mapping.start().addr(), Arc::downgrade(&pages));
        Ok(SharedBuffer { pages, bytes })
    }

    /// A loan of `bytes`, if they all lie in one of its buffers.
    #[inline]
    pub fn lend(&self, bytes: &mut [u8]) -> Option<Loan> {
        let (address, index) = (bytes.as_ptr().addr(), self.index.read());
        let (first, pages) = index.by_address.range(..=address).next_back()?;
        let (start, pages) = (address - first, pages.upgrade());
        // These may be the last of the pages, whose end takes the lock.
        drop(index);
        let pages = pages.filter(|pages| !pages.is_withdrawn.load(SeqCst))?;
        (start + bytes.len() <= pages.mapping.bytes()).then_some(Loan {
            pages,
            start,
            bytes: bytes.len(),
        })
    }
}

impl Index {
    fn first_gap(&self, length: usize) -> usize {
        let mut gap = 0;
        for (&start, &end) in &self.taken {
            if start - gap >= length {
                break;
            }
            gap = end;
        }
        gap
    }
}

impl SharedBuffer {
    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are mapped. Other ranks write only while a call has a loan, and with it
        // an exclusive borrow.
        unsafe { slice::from_raw_parts(self.pages.mapping.start(), self.bytes) }
    }

    /// The contents.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and only `self` lends them.
        unsafe { slice::from_raw_parts_mut(self.pages.mapping.start(), self.bytes) }
    }
}

impl Loan {
    /// Where the bytes are in the arena.
    pub fn offset(&self) -> usize {
        self.pages.offset + self.start
    }

    /// Whether what other ranks write still shows here.
    pub fn holds(&self) -> bool {
        !self.pages.is_withdrawn.load(SeqCst)
    }

    /// Ends the loan while other ranks may still be at work. The whole buffer becomes private, and
    /// keeps its contents. The call must still have its borrow.
    pub fn withdraw(self) {
        let Pages { arena, mapping, is_withdrawn, .. } = &*self.pages;
        let lock = arena.index.write();
        // Mapping a second time would discard what was written since the first.
        if !is_withdrawn.swap(true, SeqCst) {
            fork::forget(mapping.start().addr());
            // SAFETY: the pages keep the mapping and the file.
            let private = unsafe { self.pages.extent().make_private() };
            // The buffer is now either unmapped or still open to other ranks, and safe code is
            // about to get it back.
            if let Err(cause) = private {
                Log(LogLevel::Warn).warn(format_args!(
                    "cannot take a buffer from alloc back from the other ranks after a failed call: \
                     {cause}; this process ends, so check `ulimit -d` and vm.overcommit_memory"
                ));
                process::abort();
            }
        }
        drop(lock);
        // A private page follows the file until it is first written.
        let (first, end, page) = (self.start, self.start + self.bytes, page_size());
        for at in (first - first % page..end).step_by(page).map(|at| at.max(first)) {
            let byte = mapping.start().wrapping_add(at);
            if at < end {
                // SAFETY: the byte is among those that the call has borrowed.
                unsafe { ptr::write_volatile(byte, ptr::read_volatile(byte)) };
            }
        }
    }
}

impl Pages {
    fn extent(&self) -> Extent {
        let (address, bytes) = (self.mapping.start().addr(), self.mapping.bytes());
        Extent { address, bytes, file: self.arena.file.as_raw_fd(), offset: self.offset as u64 }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let Arena { file, key, index } = &*self.arena;
        // In a forked child, the memory is still its parent's.
        if key.process != u64::from(process::id()) {
            return;
        }
        fork::forget(self.mapping.start().addr());
        let mut index = index.write();
        index.by_address.remove(&self.mapping.start().addr());
        // A rank that has not heard of the failure must find its inputs unchanged.
        if !*self.is_withdrawn.get_mut() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            if fs::fallocate(file, punch, self.offset as u64, self.mapping.bytes() as u64).is_ok() {
                index.taken.remove(&self.offset);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::View;
    use super::*;

    fn peek(view: &mut View, range: std::ops::Range<usize>) -> io::Result<&mut [u8]> {
        // SAFETY: these tests have one thread, and use one slice at a time.
        unsafe { view.bytes(range) }
    }

    #[test]
    fn freed_space_is_used_again_as_zeros() {
        let arena = Arena::new(1).unwrap();
        let [mut first, mut second] = [5000, 1].map(|bytes| arena.allocate(bytes).unwrap());
        first.bytes_mut().fill(7);
        drop(first);
        let mut again = arena.allocate(100).unwrap();
        assert_eq!(again.bytes(), [0; 100]);
        assert_eq!(arena.lend(&mut again.bytes_mut()[3..]).unwrap().offset(), 3);
        assert!(arena.lend(second.bytes_mut()).unwrap().offset() >= 5000);
        assert!(arena.lend(&mut [0; 4]).is_none());
    }

    #[test]
    fn a_withdrawn_loan_is_out_of_the_peers_reach_and_loses_nothing() {
        let arena = Arena::new(2).unwrap();
        let mut buffer = arena.allocate(200_000).unwrap();
        let mut view = View::open(arena.key()).unwrap();
        let [loan, other] = [10..150_000, 150_000..200_000]
            .map(|range| arena.lend(&mut buffer.bytes_mut()[range]).unwrap());
        peek(&mut view, 0..200_000).unwrap().fill(1);

        loan.withdraw();
        assert!(!other.holds() && arena.lend(buffer.bytes_mut()).is_none());
        buffer.bytes_mut()[0] = 5;
        other.withdraw();
        peek(&mut view, 10..200_000).unwrap().fill(2);
        assert_eq!(buffer.bytes()[0], 5);
        assert!(buffer.bytes()[1..].iter().all(|&byte| byte == 1));

        drop(buffer);
        arena.allocate(200_000).unwrap().bytes_mut().fill(3);
        assert_eq!(peek(&mut view, 0..11).unwrap(), [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2]);
    }

    #[test]
    fn a_view_opens_only_the_arena_of_its_key_and_stays_within_it() {
        let arena = Arena::new(3).unwrap();
        assert!(View::open(Key { nonce: 4, ..arena.key() }).is_err());
        assert!(View::open(Key { descriptor: 0, ..arena.key() }).is_err());
        let mut view = View::open(arena.key()).unwrap();
        assert!(peek(&mut view, 0..1).is_err());
        let _buffer = arena.allocate(1).unwrap();
        assert!(peek(&mut view, 0..1).is_ok() && peek(&mut view, 0..page_size() + 1).is_err());
    }
}
