use std::io::{self, IoSlice, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use halay::transport::{Interest, Link, Setup, Transport};

pub struct Unix;

struct UnixLink {
    stream: UnixStream,
    inbox: Vec<u8>,
    unread: Range<usize>,
}

impl Transport for Unix {
    fn name(&self) -> &str {
        "unix"
    }

    /// Anybody on the host can dial the socket, so its name comes with a password.
    fn connect(
        &self,
        rank: usize,
        peer: usize,
        setup: &mut dyn Setup,
    ) -> io::Result<Box<dyn Link>> {
        let mut invitation = [0; 32];
        let stream = if rank < peer {
            std::fs::File::open("/dev/urandom")?.read_exact(&mut invitation)?;
            let listener =
                UnixListener::bind_addr(&SocketAddr::from_abstract_name(&invitation[..16])?)?;
            setup.write_all(&invitation)?;
            // Once the peer has dialled, neither accepting nor reading has to wait.
            setup.read_exact(&mut [0])?;
            let (mut stream, mut password) = (listener.accept()?.0, [0; 16]);
            stream.set_nonblocking(true)?;
            stream.read_exact(&mut password)?;
            (password == invitation[16..])
                .then_some(stream)
                .ok_or(io::ErrorKind::PermissionDenied)?
        } else {
            setup.read_exact(&mut invitation)?;
            let mut stream =
                UnixStream::connect_addr(&SocketAddr::from_abstract_name(&invitation[..16])?)?;
            stream.write_all(&invitation[16..])?;
            stream.set_nonblocking(true)?;
            setup.write_all(&[0])?;
            stream
        };
        Ok(Box::new(UnixLink { stream, inbox: vec![0; 64 << 10], unread: 0..0 }))
    }
}

impl Link for UnixLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.stream.write_vectored(parts) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            sent => sent,
        }
    }

    fn lend(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            self.unread = match self.stream.read(&mut self.inbox) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0..0,
                bytes => 0..bytes?,
            };
        }
        Ok(&self.inbox[self.unread.clone()])
    }

    fn release(&mut self, bytes: usize) {
        self.unread.start += bytes;
    }

    fn arm(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, Interest)> {
        let is_met = interest.bytes && !self.unread.is_empty();
        (!is_met).then(|| (self.stream.as_fd(), interest))
    }
}
