//! Control messages on a stream: a 32-bit length, then postcard.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Room for the roster of the largest job.
const MAX_FRAME_BYTES: u32 = 64 << 20;

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub async fn write(to: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(message)?).await
}

/// Memory grows with the bytes that arrive, not with the length that was claimed.
pub async fn read<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let (length, mut bytes) = (allowed(from.read_u32_le().await?)?, Vec::new());
    from.take(length).read_to_end(&mut bytes).await?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

pub fn read_blocking<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 4], Vec::new());
    from.read_exact(&mut length)?;
    from.take(allowed(u32::from_le_bytes(length))?).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

fn allowed(length: u32) -> io::Result<u64> {
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a message of {length} bytes is over the limit")));
    }
    Ok(length.into())
}
