//! How busy this rank's TCP links to other hosts are, from samples of their sockets. A slow link is
//! busy for longer than the others that carry as many bytes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::connections::Connections;
use crate::meters::{Meters, RECENT};

/// Random, so that samples do not keep falling on one part of a regular step.
const INTERVAL_MS: std::ops::Range<u64> = 50..150;
/// With very many connections, samples come so seldom that they take one part in this of the time.
const TIME_SHARE: u32 = 500;
/// A share of fewer samples would be mostly chance.
const FEWEST_SAMPLES: usize = 20;

/// What went to one peer in the last few seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkLoad {
    /// The peer's rank.
    pub to: usize,
    /// The bytes delivered in a second.
    pub bytes_s: f64,
    /// The share of the time in which data was waiting on the network.
    pub busy_share: f64,
}

/// For each peer, whether any of its connections was busy, and the bytes that all had delivered.
type Sample = BTreeMap<usize, (bool, u64)>;

/// Oldest first.
#[derive(Default)]
pub struct LoadSamples(VecDeque<(Instant, Sample)>);

impl LoadSamples {
    /// Those of the links that have delivered anything.
    pub fn loads(&self) -> Vec<LinkLoad> {
        let Some(((start, first), (end, last))) = self.0.front().zip(self.0.back()) else {
            return Vec::new();
        };
        let load = |(&to, &(_, bytes)): (&usize, &(bool, u64))| {
            let bytes = bytes.saturating_sub(first.get(&to).map_or(0, |&(_, before)| before));
            let busy = self.0.iter().filter(|(_, all)| matches!(all.get(&to), Some((true, _))));
            (bytes > 0 && self.0.len() >= FEWEST_SAMPLES).then(|| LinkLoad {
                to,
                bytes_s: (bytes as f64 / (*end - *start).as_secs_f64()).round(),
                busy_share: busy.count() as f64 / self.0.len() as f64,
            })
        };
        last.iter().filter_map(load).collect()
    }
}

pub async fn keep_sampling(connections: Arc<Connections>, meters: Arc<Meters>) {
    loop {
        let (start, mut sample) = (Instant::now(), Sample::new());
        let loads = connections.loads();
        // Not the time that it took, which would count any wait for a core.
        let cost = Duration::from_micros(loads.len() as u64);
        for (peer, (is_busy, bytes)) in loads {
            let known = sample.entry(peer).or_default();
            *known = (known.0 || is_busy, known.1.wrapping_add(bytes));
        }
        {
            let LoadSamples(samples) = &mut *meters.load_samples.lock();
            while samples.len() > FEWEST_SAMPLES && start - samples[0].0 > RECENT {
                samples.pop_front();
            }
            samples.push_back((start, sample));
        }
        sleep(Duration::from_millis(fastrand::u64(INTERVAL_MS)).max(cost * TIME_SHARE)).await;
    }
}
