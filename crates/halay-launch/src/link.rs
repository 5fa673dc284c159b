//! Messages over a pair of byte streams, with heartbeats.
//!
//! A frame is a 32-bit length and then, in postcard, the sender's clock and perhaps a message.

use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use crate::clock;
use crate::protocol::clock_ns;

/// Room for the largest command and environment that Linux starts, and for the largest note.
const MAX_FRAME_BYTES: u32 = 16 << 20;
/// Two hosts' clocks part by at most one in this many.
const DRIFT: i64 = 5_000;
const LONGEST_BEAT: Duration = Duration::from_secs(1);

/// Sends `outgoing` until it closes. Each message that arrives goes to `deliver`, along with what
/// to add to the other end's clock to get ours. Silence for longer than `patience` is `TimedOut`.
pub async fn converse<In: DeserializeOwned, Out: Serialize>(
    streams: (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    patience: Option<Duration>,
    outgoing: UnboundedReceiver<Out>,
    deliver: impl FnMut(In, i64),
) -> io::Result<()> {
    converse_with_pauses(streams, patience, outgoing, deliver, || false).await
}

/// As [`converse`], but the other end may be silent for as long as it `is_paused`.
pub async fn converse_with_pauses<In: DeserializeOwned, Out: Serialize>(
    (mut reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    patience: Option<Duration>,
    mut outgoing: UnboundedReceiver<Out>,
    mut deliver: impl FnMut(In, i64),
    is_paused: impl Fn() -> bool,
) -> io::Result<()> {
    let patience = patience.unwrap_or(Duration::MAX);
    let speak = async {
        let mut message = None;
        loop {
            writer.write_all(&encode(message)?).await?;
            writer.flush().await?;
            message = match timeout(LONGEST_BEAT.min(patience / 4), outgoing.recv()).await {
                Ok(None) => return Ok(()),
                next => next.ok().flatten(),
            };
        }
    };
    let listen = async {
        let (mut clock_offset_ns, mut heard_ns) = (i64::MAX, clock_ns());
        loop {
            let limit = if is_paused() { Duration::MAX } else { patience };
            let (sent_ns, message): (i64, Option<In>) =
                clock::timeout(limit, read(&mut reader)).await??;
            // The frame that travelled fastest tells the most, but less as it ages.
            let now_ns = clock_ns();
            let aged_ns = clock_offset_ns.saturating_add((now_ns - heard_ns) / DRIFT);
            (clock_offset_ns, heard_ns) = (aged_ns.min(now_ns.saturating_sub(sent_ns)), now_ns);
            if let Some(message) = message {
                deliver(message, clock_offset_ns);
            }
        }
    };
    tokio::select! {
        biased;
        ended = listen => ended,
        ended = speak => ended,
    }
}

pub fn encode(message: Option<impl Serialize>) -> io::Result<Vec<u8>> {
    let frame = postcard::to_extend(&(clock_ns(), message), vec![0; 4]);
    let mut frame = frame.map_err(io::Error::other)?;
    let length = within_limit(frame.len() - 4)?;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

pub async fn read<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut bytes = vec![0; within_limit(reader.read_u32_le().await? as usize)? as usize];
    reader.read_exact(&mut bytes).await?;
    postcard::from_bytes(&bytes).map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

fn within_limit(length: usize) -> io::Result<u32> {
    u32::try_from(length).ok().filter(|&length| length <= MAX_FRAME_BYTES).ok_or_else(|| {
        let why = format!("a message of {length} bytes is over the limit of {MAX_FRAME_BYTES}");
        io::Error::new(io::ErrorKind::InvalidData, why)
    })
}

#[cfg(test)]
mod tests {
    use tokio::io::{duplex, sink};
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    async fn listen_to(reader: impl AsyncRead + Unpin) -> (Vec<(String, i64)>, io::ErrorKind) {
        let (_open, outgoing) = unbounded_channel::<()>();
        let mut heard = Vec::new();
        let deliver = |message, offset_ns| heard.push((message, offset_ns));
        let patience = Some(Duration::from_millis(50));
        let error = converse((reader, sink()), patience, outgoing, deliver).await.unwrap_err();
        (heard, error.kind())
    }

    #[tokio::test]
    async fn stray_text_is_refused_unread() {
        assert_eq!(listen_to(&b"You have mail."[..]).await, (vec![], io::ErrorKind::InvalidData));
    }

    #[tokio::test]
    async fn silence_is_a_timeout() {
        let (near, _far) = duplex(64);
        assert_eq!(listen_to(near).await.1, io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn a_slow_frame_does_not_move_the_clock() {
        const HOUR_NS: i64 = 3_600_000_000_000;
        let frame = |behind_ns: i64, message: Option<&str>| {
            let body = postcard::to_stdvec(&(clock_ns() - behind_ns, message)).unwrap();
            [&(body.len() as u32).to_le_bytes()[..], &body].concat()
        };
        let frames = [frame(HOUR_NS, None), frame(3 * HOUR_NS, Some("late"))].concat();
        let (heard, _) = listen_to(&frames[..]).await;
        assert!(matches!(&heard[..], [(text, ns)] if text == "late" && ns / HOUR_NS == 1));
    }
}
