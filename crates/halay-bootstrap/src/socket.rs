//! The two kinds of socket, behind one face.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use crate::fork::withhold;
use crate::network::Source;
use crate::stream::Ends;

/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

/// Bytes both ways.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

pub enum Socket {
    /// An abstract Unix socket. It has no file, and only its own network namespace can reach it.
    Local(UnixStream),
    Network(TcpStream),
}

pub enum Listener {
    Local(UnixListener),
    Network(TcpListener),
}

impl Socket {
    pub async fn connect_local(name: &str) -> io::Result<Self> {
        Ok(Socket::Local(withhold(UnixStream::connect(format!("\0{name}")).await?)))
    }

    pub async fn connect_network(address: SocketAddr, source: Source) -> io::Result<Self> {
        let socket = tcp_socket(address)?;
        if let Source::From(own) = source {
            socket.bind((own, 0).into())?;
        }
        let stream = socket.connect(address).await?;
        // Dialling a free port of one's own host can connect a socket to itself.
        if stream.local_addr()? == stream.peer_addr()? {
            socket2::SockRef::from(&stream).set_linger(Some(std::time::Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        Ok(Socket::Network(stream))
    }

    /// This end's address and the other's, if it is over TCP.
    pub fn ends(&self) -> Option<Ends> {
        if let Socket::Network(stream) = self { ends_of(stream) } else { None }
    }

    /// As far as this end can tell. The other may be behind a forwarded port.
    pub fn is_within_host(&self) -> bool {
        let is_own = |[near, far]: Ends| near.ip() == far.ip() || far.ip().is_loopback();
        matches!(self, Socket::Local(_)) || self.ends().is_some_and(is_own)
    }

    pub fn io(&mut self) -> &mut dyn Duplex {
        match self {
            Socket::Local(stream) => stream,
            Socket::Network(stream) => stream,
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Socket::Local(stream) => stream.as_fd(),
            Socket::Network(stream) => stream.as_fd(),
        }
    }
}

impl Listener {
    pub fn bind_local(name: &str) -> io::Result<Self> {
        Ok(Listener::Local(withhold(UnixListener::bind(format!("\0{name}"))?)))
    }

    pub fn bind_network(address: SocketAddr) -> io::Result<Self> {
        let socket = tcp_socket(address)?;
        if address.is_ipv6() {
            socket2::SockRef::from(&socket).set_only_v6(false)?;
        }
        // A job can then follow another on the same port at once.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Listener::Network(socket.listen(BACKLOG)?))
    }

    /// One port for every address of both families, or for IPv4 where there is no IPv6.
    pub fn bind_everywhere(port: u16) -> io::Result<Self> {
        Listener::bind_network((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| {
            match error.kind() {
                io::ErrorKind::AddrInUse => Err(error),
                _ => Listener::bind_network((Ipv4Addr::UNSPECIFIED, port).into()),
            }
        })
    }

    pub fn port(&self) -> Option<u16> {
        let Listener::Network(listener) = self else { return None };
        Some(listener.local_addr().ok()?.port())
    }

    pub async fn accept(&self) -> io::Result<Socket> {
        match self {
            Listener::Local(listener) => Ok(Socket::Local(withhold(listener.accept().await?.0))),
            Listener::Network(listener) => {
                let stream = withhold(listener.accept().await?.0);
                stream.set_nodelay(true)?;
                Ok(Socket::Network(stream))
            }
        }
    }
}

fn tcp_socket(family: SocketAddr) -> io::Result<TcpSocket> {
    if family.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.map(withhold)
}

pub fn ends_of(stream: &TcpStream) -> Option<Ends> {
    let ends = [stream.local_addr().ok()?, stream.peer_addr().ok()?];
    Some(ends.map(|end| (end.ip().to_canonical(), end.port()).into()))
}
