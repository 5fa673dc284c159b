//! What the kernel knows about a connection.
#![allow(unsafe_code)]

use std::mem;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

/// Whatever a kernel does not count is 0.
pub fn statistics(stream: &TcpStream) -> libc::tcp_info {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` is made of integers, so zeros are a value of it. The descriptor is open,
    // and the call writes at most `length` bytes.
    unsafe {
        let mut info: libc::tcp_info = mem::zeroed();
        let into = (&raw mut info).cast();
        libc::getsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut length);
        info
    }
}
