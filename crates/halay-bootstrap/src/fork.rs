//! What a forked child inherits, and must not use.
//!
//! A child has copies of a rank's sockets, which would keep them open after the rank's death, and
//! of its locks, which a thread that is not in the child may hold. A handler in the child shuts the
//! sockets, and counts the fork so that calls can refuse before they take a lock.
//!
//! The state here is process-wide, as a fork is.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// The kernel's own limit, unless it was raised. Only the pages in use take memory.
const DESCRIPTORS: usize = 1 << 20;

static FORKS: AtomicUsize = AtomicUsize::new(0);
/// For each descriptor, the inode of the last of Halay's sockets to have it. An entry is never
/// cleared: once the socket is closed, no other has that inode.
static INODES: [AtomicU32; DESCRIPTORS] = [const { AtomicU32::new(0) }; DESCRIPTORS];
static ENTRIES: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct ForkGuard(usize);

impl ForkGuard {
    /// This process.
    pub fn here() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that are safe between a fork and an exec.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        ForkGuard(FORKS.load(Relaxed))
    }

    /// Whether this is that process, and not a fork of it.
    #[inline]
    pub fn is_here(self) -> bool {
        FORKS.load(Relaxed) == self.0
    }
}

/// Has `socket` shut in every child that is forked from now on.
pub fn withhold<S: AsFd>(socket: S) -> S {
    let descriptor = socket.as_fd().as_raw_fd();
    if let Some((entry, inode)) = INODES.get(descriptor as usize).zip(socket_inode(descriptor)) {
        entry.store(inode, SeqCst);
        ENTRIES.fetch_max(descriptor as usize + 1, SeqCst);
    }
    socket
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (descriptor, entry) in (0..).zip(INODES.iter().take(ENTRIES.load(SeqCst))) {
        let inode = entry.load(SeqCst);
        if inode != 0 && socket_inode(descriptor) == Some(inode) {
            shut(descriptor);
        }
    }
}

/// Leaves a dummy in its place, so that the number stays its owner's to close.
fn shut(descriptor: i32) {
    // SAFETY: the descriptor is one of Halay's sockets, which no code uses in a child, and no other
    // thread exists that could take the number in between.
    unsafe {
        libc::close(descriptor);
        let dummy = libc::eventfd(0, libc::EFD_CLOEXEC);
        if dummy >= 0 && dummy != descriptor {
            libc::dup3(dummy, descriptor, libc::O_CLOEXEC);
            libc::close(dummy);
        }
    }
}

/// Linux numbers sockets with 32 bits.
fn socket_inode(descriptor: i32) -> Option<u32> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills in the whole of `status` when it succeeds.
    let status = unsafe {
        (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init())
    }?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino as u32)
}
