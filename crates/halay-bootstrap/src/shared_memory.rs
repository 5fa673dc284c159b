//! Passing a segment of shared memory over a proven Unix socket.

use std::io;

use halay_transport::shm::Segment;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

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
