//! Who is at the other end of a Unix socket.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

/// rustix cannot do this for a peer in another PID namespace, whose process number is 0.
pub fn peer_user(socket: &impl AsFd) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (mut length, socket) = (size_of_val(&peer) as libc::socklen_t, socket.as_fd().as_raw_fd());
    let into = (&raw mut peer).cast();
    // SAFETY: the descriptor is open, and the call writes at most `length` bytes.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut length) };
    (status == 0).then_some(peer.uid)
}
