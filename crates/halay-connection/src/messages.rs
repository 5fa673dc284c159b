//! Messages over a pair of byte streams, with heartbeats.
//!
//! Each [frame] has the sender's clock, and a message unless it is a heartbeat.

use std::io;
use std::pin::pin;

use halay_engine::Heartbeats;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use crate::frame;

/// Two hosts' clocks part by at most one in this many.
const DRIFT: i64 = 5_000;

/// Sends `outgoing` until it closes. Each message that arrives goes to `deliver`, as does each
/// heartbeat, along with what to add to the other end's [clock](clock_ns) to get ours.
///
/// Too long a silence is `TimedOut`, unless the other end `is_paused`.
pub async fn converse<In: DeserializeOwned, Out: Serialize>(
    (mut reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    heartbeats: Heartbeats,
    mut outgoing: UnboundedReceiver<Out>,
    mut deliver: impl FnMut(Option<In>, i64),
    is_paused: impl Fn() -> bool,
) -> io::Result<()> {
    let speak = async {
        let mut message = None;
        loop {
            frame::write(&mut writer, &(clock_ns(), message)).await?;
            message = match timeout(heartbeats.tick, outgoing.recv()).await {
                Ok(None) => return Ok(()),
                next => next.ok().flatten(),
            };
        }
    };
    let listen = async {
        let (mut clock_offset_ns, mut heard_ns) = (i64::MAX, clock_ns());
        loop {
            let (mut next, mut silent_ticks) = (pin!(frame::read(&mut reader)), 0u32);
            let (sent_ns, message): (i64, Option<In>) = loop {
                match timeout(heartbeats.tick, &mut next).await {
                    Ok(frame) => break frame?,
                    Err(_) => silent_ticks = silent_ticks.saturating_add((!is_paused()).into()),
                }
                if silent_ticks >= heartbeats.ticks_allowed {
                    return Err(io::ErrorKind::TimedOut.into());
                }
            };
            // The frame that travelled fastest tells the most, but less as it ages.
            let now_ns = clock_ns();
            let aged_ns = clock_offset_ns.saturating_add((now_ns - heard_ns) / DRIFT);
            (clock_offset_ns, heard_ns) = (aged_ns.min(now_ns.saturating_sub(sent_ns)), now_ns);
            deliver(message, clock_offset_ns);
        }
    };
    tokio::select! {
        biased;
        ended = listen => ended,
        ended = speak => ended,
    }
}

/// This host's monotonic clock.
pub fn clock_ns() -> i64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{duplex, sink};
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    async fn listen_to(reader: impl AsyncRead + Unpin) -> (Vec<(String, i64)>, io::ErrorKind) {
        let (_open, outgoing) = unbounded_channel::<()>();
        let mut heard = Vec::new();
        let deliver = |message: Option<_>, offset_ns| heard.extend(message.zip(Some(offset_ns)));
        let heartbeats = Heartbeats::new(Some(Duration::from_millis(50)));
        let ended = converse((reader, sink()), heartbeats, outgoing, deliver, || false).await;
        (heard, ended.unwrap_err().kind())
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
            frame::encode(&(clock_ns() - behind_ns, message)).unwrap()
        };
        let frames = [frame(HOUR_NS, None), frame(3 * HOUR_NS, Some("late"))].concat();
        let (heard, _) = listen_to(&frames[..]).await;
        assert!(matches!(&heard[..], [(text, ns)] if text == "late" && ns / HOUR_NS == 1));
    }
}
