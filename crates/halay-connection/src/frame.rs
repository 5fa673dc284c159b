//! Messages on a byte stream: a 32-bit length, then postcard.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Room for the roster of the largest job.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const LENGTH_BYTES: usize = 4;

/// Adds the frame of `message` to `bytes`.
pub fn append(bytes: &mut Vec<u8>, message: &impl Serialize) -> io::Result<()> {
    let start = bytes.len();
    bytes.extend([0; LENGTH_BYTES]);
    postcard::to_io(message, &mut *bytes).map_err(io::Error::other)?;
    let length = within_limit(bytes.len() - start - LENGTH_BYTES)? as u32;
    bytes[start..][..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// The frame of `message`.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    append(&mut bytes, message).map(|()| bytes)
}

/// The first message in `bytes` and what follows it, once all of it is there.
pub fn split<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<Option<(T, &[u8])>> {
    let Some((&header, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let Some((body, rest)) = rest.split_at_checked(length(header)?) else { return Ok(None) };
    Ok(Some((decode(body, body.len())?, rest)))
}

/// Writes one message, and returns once the stream has passed it on.
pub async fn write(to: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(message)?).await?;
    to.flush().await
}

/// Reads one message. Memory grows with the bytes that arrive, not with the length that was claimed.
pub async fn read<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let (mut header, mut body) = ([0; LENGTH_BYTES], Vec::new());
    from.read_exact(&mut header).await?;
    let length = length(header)?;
    from.take(length as u64).read_to_end(&mut body).await?;
    decode(&body, length)
}

/// As [`read`], on a stream that blocks.
pub fn read_blocking<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let (mut header, mut body) = ([0; LENGTH_BYTES], Vec::new());
    from.read_exact(&mut header)?;
    let length = length(header)?;
    from.take(length as u64).read_to_end(&mut body)?;
    decode(&body, length)
}

fn decode<T: DeserializeOwned>(body: &[u8], length: usize) -> io::Result<T> {
    if body.len() < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(body).map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

fn length(header: [u8; LENGTH_BYTES]) -> io::Result<usize> {
    within_limit(u32::from_le_bytes(header) as usize)
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE_BYTES {
        let why = format!("a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    Ok(length)
}
