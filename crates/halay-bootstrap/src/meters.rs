//! The gauges of all of a rank's links.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use halay_engine::progress::{LinkKey, Reading};
use halay_transport::Gauge;
use parking_lot::Mutex;

use crate::link_load::{LinkLoad, LoadSamples};

/// The time over which a recent rate or share is taken.
pub const RECENT: Duration = Duration::from_secs(5);

/// What a rank's links have carried, and what it waits for on them.
pub struct Meters {
    gauges: Mutex<HashMap<LinkKey, Arc<Gauge>>>,
    /// The bytes sent and received on links that are gone. It changes under the lock of `gauges`.
    forgotten: Mutex<[u64; 2]>,
    pub(crate) load_samples: Mutex<LoadSamples>,
    /// The bytes sent and received by some recent moments, oldest first.
    samples: Mutex<VecDeque<(Instant, [u64; 2])>>,
    reconnections: AtomicU64,
}

impl Meters {
    /// How each link stands.
    pub fn readings(&self) -> Vec<(LinkKey, Reading)> {
        self.gauges.lock().iter().map(|(&key, gauge)| (key, read(gauge))).collect()
    }

    /// The bytes sent and received in a second, over the last [`RECENT`] or so.
    pub fn recent_rates(&self) -> [f64; 2] {
        let Some(&(then, before)) = self.samples.lock().front() else { return [0.0; 2] };
        let (totals, seconds) = (self.totals(), then.elapsed().as_secs_f64());
        [0, 1].map(|way| totals[way].saturating_sub(before[way]) as f64 / seconds.max(1e-3))
    }

    /// The bytes sent and received since the start.
    pub fn totals(&self) -> [u64; 2] {
        let gauges = self.gauges.lock();
        gauges.values().fold(*self.forgotten.lock(), |totals, gauge| add(totals, gauge))
    }

    /// How busy each TCP link to another host has been, over the same time.
    pub fn link_loads(&self) -> Vec<LinkLoad> {
        self.load_samples.lock().loads()
    }

    /// How often a connection has moved to a new socket.
    pub fn reconnections(&self) -> u64 {
        self.reconnections.load(Ordering::Relaxed)
    }

    pub(crate) fn count_reconnection(&self) {
        self.reconnections.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn reading(&self, key: LinkKey) -> Reading {
        self.gauges.lock().get(&key).map(|gauge| read(gauge)).unwrap_or_default()
    }

    pub(crate) fn gauge(&self, key: LinkKey) -> Arc<Gauge> {
        self.gauges.lock().entry(key).or_default().clone()
    }

    pub(crate) fn forget(&self, channel: u64) {
        let (mut gauges, mut forgotten) = (self.gauges.lock(), self.forgotten.lock());
        for (_, gauge) in gauges.extract_if(|key, _| key.0 == channel) {
            *forgotten = add(*forgotten, &gauge);
        }
    }

    pub(crate) fn take_sample(&self) {
        let (totals, mut samples) = (self.totals(), self.samples.lock());
        samples.retain(|(then, _)| then.elapsed() < RECENT);
        samples.push_back((Instant::now(), totals));
    }
}

impl Default for Meters {
    fn default() -> Self {
        Meters {
            gauges: Mutex::default(),
            forgotten: Mutex::default(),
            load_samples: Mutex::default(),
            samples: Mutex::new([(Instant::now(), [0; 2])].into()),
            reconnections: 0.into(),
        }
    }
}

fn add([sent, received]: [u64; 2], gauge: &Gauge) -> [u64; 2] {
    [sent.wrapping_add(gauge.sent_bytes()), received.wrapping_add(gauge.received_bytes())]
}

fn read(gauge: &Gauge) -> Reading {
    let awaited = gauge.awaited();
    Reading {
        sent_bytes: gauge.sent_bytes(),
        received_bytes: gauge.received_bytes(),
        awaits_bytes: awaited.bytes,
        awaits_room: awaited.room,
    }
}
