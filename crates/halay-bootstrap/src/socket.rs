//! The two kinds of socket, behind one face.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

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
        Ok(Socket::Local(UnixStream::connect(format!("\0{name}")).await?))
    }

    pub async fn connect_network(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        // Dialling a free port of one's own host can connect a socket to itself.
        if stream.local_addr()? == stream.peer_addr()? {
            socket2::SockRef::from(&stream).set_linger(Some(std::time::Duration::ZERO))?;
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        Ok(Socket::Network(stream))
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
        Ok(Listener::Local(UnixListener::bind(format!("\0{name}"))?))
    }

    pub fn bind_network(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        // A job can then follow another on the same port at once.
        socket.set_reuseaddr(address.port() != 0)?;
        socket.bind(address)?;
        Ok(Listener::Network(socket.listen(BACKLOG)?))
    }

    pub fn network_address(&self) -> Option<SocketAddr> {
        match self {
            Listener::Local(_) => None,
            Listener::Network(listener) => listener.local_addr().ok(),
        }
    }

    pub async fn accept(&self) -> io::Result<Socket> {
        match self {
            Listener::Local(listener) => Ok(Socket::Local(listener.accept().await?.0)),
            Listener::Network(listener) => {
                let stream = listener.accept().await?.0;
                stream.set_nodelay(true)?;
                Ok(Socket::Network(stream))
            }
        }
    }
}
