//! Turning a proven connection into a link.

use std::io;

use halay_transport::shm::{Segment, ShmLink};
use halay_transport::{Link, TcpLink};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use crate::socket::Socket;

/// Over a Unix socket the link is shared memory, which the end that `offers` makes.
pub async fn link_over(socket: Socket, offers: bool) -> io::Result<Box<dyn Link>> {
    match socket {
        Socket::Local(mut stream) => {
            let segment = if offers {
                offer_memory(&mut stream).await?
            } else {
                accept_memory(&mut stream).await?
            };
            Ok(Box::new(ShmLink::new(segment, stream.into_std()?)))
        }
        Socket::Network(stream) => Ok(Box::new(TcpLink::new(stream.into_std()?)?)),
    }
}

/// Returns once the other end has mapped the memory too.
pub async fn offer_memory(stream: &mut UnixStream) -> io::Result<Segment> {
    let segment = stream.async_io(Interest::WRITABLE, || Segment::offer(&*stream)).await?;
    stream.read_u8().await?;
    Ok(segment)
}

pub async fn accept_memory(stream: &mut UnixStream) -> io::Result<Segment> {
    let segment = stream.async_io(Interest::READABLE, || Segment::accept(&*stream)).await?;
    stream.write_u8(0).await?;
    Ok(segment)
}
