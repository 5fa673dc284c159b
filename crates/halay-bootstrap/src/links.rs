//! Turning a proven connection into a link.

use std::io;

use halay_transport::shm::{Segment, ShmLink};
use halay_transport::{Link, MAX_LANES, StripedLink, TcpLink, Workers};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};

use crate::link_broker::LinkBroker;
use crate::shared_state::LinkKey;
use crate::socket::Socket;

/// Over a Unix socket the link is shared memory, which the higher rank makes.
pub async fn link_over(
    socket: Socket,
    (channel, peer): LinkKey,
    link_broker: &LinkBroker,
    workers: Workers,
) -> io::Result<Box<dyn Link>> {
    if let (Socket::Network(_), Some(verbs)) = (&socket, &link_broker.verbs)
        && let Some(link) = verbs.upgrade(peer, &socket).await?
    {
        return Ok(link);
    }
    match socket {
        Socket::Local(mut stream) => {
            let segment = if link_broker.rank() > peer {
                offer_memory(&mut stream).await?
            } else {
                accept_memory(&mut stream).await?
            };
            Ok(Box::new(ShmLink::new(segment, stream.into_std()?)))
        }
        Socket::Network(mut stream) => {
            let lanes = link_broker
                .open_lanes(peer, channel, &mut stream, workers.cores().min(MAX_LANES))
                .await?;
            let (spine, mut lanes) =
                (stream.into_std()?, lanes.into_iter().map(TcpStream::into_std));
            let Some(reports) = lanes.next() else { return Ok(Box::new(TcpLink::new(spine)?)) };
            Ok(Box::new(StripedLink::new(
                spine,
                reports?,
                lanes.collect::<io::Result<_>>()?,
                workers,
            )?))
        }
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
