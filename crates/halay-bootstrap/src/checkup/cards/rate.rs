//! Measuring one direction of one TCP connection.
//!
//! The sender writes zeros with no encryption, and asks its kernel how many were acknowledged, so
//! the figure does not depend on when either program gets a core. The kernel also counts the time
//! in which data waited for the network and not for a program, which tells a slow link from a busy
//! host.

use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use halay_transport::tcp::{prepare, statistics};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const BLOCK_BYTES: usize = 256 << 10;
/// One more comes first, to warm up.
const WINDOWS: usize = 3;
const WINDOW: Duration = Duration::from_millis(100);
/// A slow link's windows last longer, until they hold this.
const WINDOW_BYTES: u64 = 100 << 10;
/// More than a shaper is likely to let through in its first burst.
const WARM_UP_BYTES: u64 = 400 << 10;
const LONGEST_WINDOW: Duration = Duration::from_secs(1);
/// How long a write may keep the sender from looking at the counters.
const POLL: Duration = Duration::from_millis(5);
/// After this much silence, the receiver takes the sender to be done.
const SILENCE: Duration = Duration::from_secs(5);
/// The network set the rate if data waited for it for this share of the time, and the sender used
/// less than that share of a core.
const NETWORK_SHARE: f64 = 0.9;
const CORE_SHARE: f64 = 0.7;
/// A round trip this long shows a queue on the way. The data in it fills the sockets' buffers
/// however promptly the programs run.
const QUEUED_US: u32 = 10_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub gbits_s: f64,
    /// If not, busy hosts or other traffic set the rate, and the link may be faster.
    pub is_link_limited: bool,
}

struct Counters {
    at: Instant,
    acknowledged_bytes: u64,
    busy_us: u64,
    /// The part of that in which the buffers were full.
    full_us: u64,
    round_trip_us: u32,
    core_s: f64,
}

/// Later `attempt`s, counted from 0, last longer.
pub fn send(mut stream: &TcpStream, attempt: u8) -> io::Result<Sample> {
    // The congestion control is then a job's.
    prepare(stream).and_then(|()| stream.set_nonblocking(false))?;
    stream.set_write_timeout(Some(POLL))?;
    // What is still queued at the end must not run into the next measurement.
    socket2::SockRef::from(stream).set_linger(Some(Duration::ZERO))?;
    let (block, window) = (vec![0; BLOCK_BYTES], WINDOW * (2 + u32::from(attempt)) / 2);
    let mut marks = vec![Counters::of(stream)];
    // The handshake has been acknowledged.
    if marks[0].acknowledged_bytes == 0 {
        return Err(io::Error::other("this kernel does not count acknowledged bytes"));
    }
    while marks.len() < WINDOWS + 2 {
        match stream.write(&block) {
            Err(error) if !matches!(error.kind(), WouldBlock | Interrupted) => return Err(error),
            _ => {}
        }
        let (now, last) = (Counters::of(stream), &marks[marks.len() - 1]);
        let enough = if marks.len() == 1 { WARM_UP_BYTES } else { WINDOW_BYTES };
        let is_full = now.acknowledged_bytes >= last.acknowledged_bytes + enough;
        if now.at - last.at >= if is_full { window } else { LONGEST_WINDOW } {
            marks.push(now);
        }
    }
    let mut windows: Vec<_> = marks[1..].windows(2).map(|ends| ends[1].since(&ends[0])).collect();
    windows.sort_by(|a, b| a.gbits_s.total_cmp(&b.gbits_s));
    // A burst can raise the mean or the median, and only a rate that is too low is measured again.
    let mean = marks[WINDOWS + 1].since(&marks[1]);
    Ok(Sample { gbits_s: mean.gbits_s.min(windows[WINDOWS / 2].gbits_s), ..mean })
}

/// Drops all that arrives, until the sender is done.
pub fn receive(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_read_timeout(Some(SILENCE))?;
    let mut block = vec![0; BLOCK_BYTES];
    loop {
        match stream.read(&mut block) {
            Ok(1..) => {}
            Err(error) if error.kind() == Interrupted => {}
            _ => return Ok(()),
        }
    }
}

impl Counters {
    fn of(stream: &TcpStream) -> Self {
        let (info, at) = (statistics(stream), Instant::now());
        // What has arrived behind a lost packet would otherwise count in a later window.
        let out_of_order_bytes = u64::from(info.tcpi_sacked) * u64::from(info.tcpi_snd_mss);
        let core = clock_gettime(ClockId::ThreadCPUTime);
        Counters {
            at,
            acknowledged_bytes: info.tcpi_bytes_acked + out_of_order_bytes,
            busy_us: info.tcpi_busy_time,
            full_us: info.tcpi_rwnd_limited + info.tcpi_sndbuf_limited,
            round_trip_us: info.tcpi_rtt,
            core_s: core.tv_sec as f64 + core.tv_nsec as f64 / 1e9,
        }
    }

    fn since(&self, start: &Counters) -> Sample {
        let seconds = (self.at - start.at).as_secs_f64();
        let bytes = self.acknowledged_bytes.saturating_sub(start.acknowledged_bytes);
        let is_queued = self.round_trip_us >= QUEUED_US;
        let programs_us = if is_queued { 0 } else { self.full_us.saturating_sub(start.full_us) };
        let network_s = self.busy_us.saturating_sub(start.busy_us + programs_us) as f64 / 1e6;
        Sample {
            gbits_s: bytes as f64 * 8e-9 / seconds,
            is_link_limited: network_s >= NETWORK_SHARE * seconds
                && self.core_s - start.core_s < CORE_SHARE * seconds,
        }
    }
}

/// A rate for people, to three significant digits: `94.1 Mbit/s`.
pub fn readable_rate(gbits_s: f64) -> String {
    let (number, unit) = match gbits_s {
        0.9995.. => (gbits_s, "Gbit/s"),
        0.000_999_5.. => (gbits_s * 1e3, "Mbit/s"),
        _ => (gbits_s * 1e6, "kbit/s"),
    };
    format!("{number:.*} {unit}", usize::from(number < 99.95) + usize::from(number < 9.995))
}
