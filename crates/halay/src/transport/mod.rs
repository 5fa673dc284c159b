//! Moving data over a transport of your own.
//!
//! Halay still finds the ranks, authenticates them and watches that they live. Whenever it needs a
//! link between two, it opens one of its own and lends it to your [`Transport`] on both, to agree on
//! whatever yours needs. `testing::check_transport`, with the `conformance` feature, then tries
//! every rule here and every collective.
//!
//! Between hosts, negotiation and serialised objects also stay on Halay's own connections, because
//! they must be encrypted.
//!
//! This is `examples/unix_transport`, a transport over Unix sockets:
//!
//! ```
#![doc = include_str!("../../examples/unix_transport/unix.rs")]
//!
//! halay::testing::run_with(&halay::Builder::new().transport(Unix), 3, |world| {
//!     let mut ranks = 1u32;
//!     world.allreduce(&mut ranks, halay::Op::Sum).unwrap();
//!     assert_eq!(ranks, 3);
//! });
//! ```

mod adapter;

use std::io::{self, IoSlice, Read, Write};
use std::os::fd::BorrowedFd;

#[cfg(feature = "conformance")]
pub(crate) use adapter::Adapter;
pub(crate) use adapter::upgrade_to;
pub use halay_transport::Interest;

/// Opens links. Give it to [`Builder::transport`](crate::Builder::transport).
pub trait Transport: Send + Sync + 'static {
    /// What messages call it. All ranks must give the same.
    fn name(&self) -> &str;

    /// Opens this end of a new link from `rank` to `peer`, while `peer` does the same.
    ///
    /// It runs on a thread of its own and may block. Two ranks have several links, which may be
    /// opened at the same time, and none of which may hold up another.
    fn connect(&self, rank: usize, peer: usize, setup: &mut dyn Setup)
    -> io::Result<Box<dyn Link>>;
}

/// A blocking stream to the other end of a new link, which has proven its job and rank. A read or
/// write fails after `HALAY_PEER_TIMEOUT`.
pub trait Setup: Read + Write {}

impl<T: Read + Write> Setup for T {}

/// One end of a reliable, ordered, two-way stream of bytes. No call may block.
///
/// A link may cut the stream anywhere, but must be able to hold 128 bytes that the other end has
/// not read. When the other end is dropped, what it sent can still be read; after that, calls fail.
pub trait Link: Send {
    /// Takes some leading bytes of `parts` and returns how many, or 0 if there is no room.
    ///
    /// What it has taken must arrive with no further call on this end, or the link counts as
    /// stopped.
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Lends the oldest bytes that were not yet released, or nothing if none have arrived. Halay
    /// reduces straight out of them.
    ///
    /// `wanted` says how many the caller could use now. The link may lend more or fewer.
    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]>;

    /// Drops the first `bytes` of what was last lent.
    fn release(&mut self, bytes: usize);

    /// Prepares for a sleep that must end when `interest` is met or the link fails. Returns a
    /// descriptor, and whether to wait for it to be readable (`bytes`), writable (`room`) or either;
    /// or `None` if there is no need to sleep.
    fn arm(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, Interest)>;

    /// Undoes [`arm`](Self::arm). `signalled` says whether its descriptor became ready.
    fn disarm(&mut self, signalled: bool) {
        let _ = signalled;
    }
}
