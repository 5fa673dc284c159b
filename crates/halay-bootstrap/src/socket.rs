//! The two kinds of socket, behind one face.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use crate::fork::withhold;
use crate::network::Source;

/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

/// A connection of either kind.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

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

    /// This end's IP address and the other's, if it is a TCP connection.
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        let Socket::Network(stream) = self else { return None };
        Some((
            stream.local_addr().ok()?.ip().to_canonical(),
            stream.peer_addr().ok()?.ip().to_canonical(),
        ))
    }

    /// Another descriptor for the same connection, for a thread that may block.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        match self {
            Socket::Local(stream) => stream.as_fd().try_clone_to_owned(),
            Socket::Network(stream) => stream.as_fd().try_clone_to_owned(),
        }
    }

    pub fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Socket::Local(stream) => stream,
            Socket::Network(stream) => stream,
        }
    }

    pub fn into_stream(self) -> Box<dyn Stream> {
        match self {
            Socket::Local(stream) => Box::new(stream),
            Socket::Network(stream) => Box::new(stream),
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
