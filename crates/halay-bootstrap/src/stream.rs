//! A socket whose other end has proven itself, and the byte stream that it becomes.

use std::io;
use std::net::SocketAddr;

use halay_connection::{Connection, Driver, Keys};
use halay_transport::{Lane, TcpLink};
use rustix::net::{SendFlags, send};
use tokio::net::{TcpStream, UnixStream};

use crate::socket::{Duplex, Socket};

pub struct Proven {
    pub socket: Socket,
    /// Kept, since a socket that was reset no longer knows them.
    pub ends: Option<Ends>,
    /// With none, both ends have found that the socket stays within a host.
    pub keys: Option<Keys>,
    /// Whether the other end waits to hear that this socket is the one to use.
    pub awaits_choice: bool,
}

pub enum Stream {
    Local(UnixStream),
    Loopback(TcpStream),
    /// With this end's address and the other's, on its first socket.
    Remote(Connection, Ends),
}

pub type Ends = [SocketAddr; 2];

impl Proven {
    /// A stream that ends with this socket.
    pub fn into_stream(self) -> io::Result<Stream> {
        let (stream, driver) = self.open(true)?;
        driver.into_iter().for_each(|driver| _ = tokio::spawn(driver.run_without_healing()));
        Ok(stream)
    }

    /// Between hosts, the stream comes with a driver that must be run.
    pub fn open(self, is_encrypted: bool) -> io::Result<(Stream, Option<Driver>)> {
        let ends = self.ends;
        if self.keys.is_some() {
            let (socket, keys) = self.into_remote(is_encrypted)?;
            let (connection, driver) = Connection::new(socket, keys);
            return Ok((
                Stream::Remote(connection, ends.ok_or(io::ErrorKind::NotConnected)?),
                Some(driver),
            ));
        }
        self.choose()?;
        match self.socket {
            Socket::Local(stream) => Ok((Stream::Local(stream), None)),
            Socket::Network(stream) => Ok((Stream::Loopback(stream), None)),
        }
    }

    /// What a connection needs to use this socket.
    pub fn into_remote(self, is_encrypted: bool) -> io::Result<(std::net::TcpStream, Keys)> {
        // If the socket has broken, the connection finds out, and heals.
        let _ = self.choose();
        let (Socket::Network(socket), Some(keys)) = (self.socket, self.keys) else {
            return Err(io::Error::other("the socket does not lead to another host"));
        };
        Ok((socket.into_std()?, if is_encrypted { keys } else { keys.without_encryption() }))
    }

    /// A new socket always has room for a byte.
    fn choose(&self) -> io::Result<()> {
        if self.awaits_choice {
            send(&self.socket, &[0], SendFlags::NOSIGNAL)?;
        }
        Ok(())
    }
}

impl Stream {
    pub fn io(&mut self) -> &mut dyn Duplex {
        match self {
            Stream::Local(stream) => stream,
            Stream::Loopback(stream) => stream,
            Stream::Remote(connection, _) => connection,
        }
    }

    /// This end's address and the other's, unless it is over a Unix socket.
    pub fn ends(&self) -> Option<Ends> {
        match self {
            Stream::Local(_) => None,
            Stream::Loopback(stream) => crate::socket::ends_of(stream),
            Stream::Remote(_, ends) => Some(*ends),
        }
    }

    pub fn into_lane(self) -> io::Result<Box<dyn Lane>> {
        match self {
            Stream::Local(_) => Err(io::Error::other("a Unix socket carries no data")),
            Stream::Loopback(stream) => Ok(Box::new(TcpLink::new(stream.into_std()?)?)),
            Stream::Remote(connection, _) => Ok(connection.into_lane()),
        }
    }
}
