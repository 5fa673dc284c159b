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
//!
//! # The built-in TCP transport
//!
//! A rank offers at most 16 addresses, and never loopback. Within each kind of interface, the
//! fastest card comes first. A path is taken once a handshake and 20,000 bytes have passed each way.
//! IPv4 or IPv6 is chosen for each pair, and what a host's own name resolves to does not matter.
//!
//! **Filters** limit control and data alike. One that allows nothing, or has an entry that cannot be
//! read, is an error, and so is giving both of Open MPI's. Unknown names are skipped, so one list
//! serves unlike hosts, and all of an interface's addresses are used. `btl_tcp_if_include` takes
//! whole names and `btl_tcp_if_exclude` prefixes; `/32` and IPv6 CIDRs select what they say. Filters
//! from the environment come before those from files. NCCL's files are `NCCL_CONF_FILE` or
//! `~/.nccl.conf`, and then `/etc/nccl.conf`. Open MPI's are those in
//! `OMPI_MCA_mca_base_param_files`, or else `~/.openmpi/mca-params.conf` and then
//! `openmpi-mca-params.conf` in `/etc/openmpi` or `$OPAL_PREFIX/etc`; its `btl` and `pml` are not
//! read. A job on one host ignores all filters, and none applies to the coordinator's address.
//!
//! **Striping** pairs a card with one of the other host's in its subnet, or to which it has the
//! route, but adds no bridge or tunnel. A card that reaches nobody is left out after 250 ms, and one
//! that passes only small packets after 8 s. Each link learns the cards' rates for itself, so the
//! first few large calls can be slower than on the fast card alone. A link holds at most 33
//! descriptors. One that opens during an outage keeps to one card. Where BBR is replaced and CUBIC
//! is not permitted, Reno is used.
//!
//! **Resuming** takes about seven round trips. A connection leaves a card that has been silent for
//! 1.5 s, tries it every second or two, and moves back. On a long path it keeps up to three times
//! the kernel's send buffer, at most 256 MiB. Up to twice as much again is kept for reuse, and freed
//! after 10 s without data. Shutdown waits until the peers have this rank's last bytes, and so does
//! `exit`, for at most 10 s.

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
