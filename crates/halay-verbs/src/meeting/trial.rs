//! Trying every pair of two ranks' ports, for `halay doctor` and `halay bench links`.

use std::io;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::round::{Blocking, Round, pattern};
use super::side_channel::{SideChannel, swap};
use super::{MAX_PAIRS, Role};
use crate::choice::{Pair, every_pair};
use crate::{Rdma, VerbsLink};

const BLOCK_BYTES: usize = 256 << 10;
const PINGS: usize = 21;
/// Beyond the time that was asked for.
const TIMEOUT: Duration = Duration::from_secs(30);
const MORE: u8 = 1;
const LAST: u8 = 0;

/// What came of one pair of ports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// This rank's port.
    pub from: String,
    /// The other rank's.
    pub to: String,
    /// The smaller of their MTUs.
    pub mtu_bytes: u32,
    /// Why they do not reach each other, or else their speed if that was measured.
    pub outcome: Result<Option<Speed>, String>,
}

/// The speed of one direction.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Speed {
    /// One thread copies into the ring, and the other checks each byte.
    pub gbits_s: f64,
    /// The median, for one byte.
    pub round_trip_us: f64,
}

impl Rdma {
    /// Tries each of this rank's ports with each of the peer's of the same kind. With a `duration`,
    /// each pair that works then sends for that long in each direction, one at a time.
    pub fn try_every_pair(
        &self,
        side_channel: &mut dyn SideChannel,
        role: Role,
        duration: Option<Duration>,
    ) -> io::Result<Vec<Trial>> {
        let mut round = Round::begin(self, side_channel, role)?;
        let mut pairs = Vec::<Pair>::new();
        for pair in every_pair(&self.endpoints, &round.far) {
            if pairs.iter().all(|known| (known.near.0, known.far.0) != (pair.near.0, pair.far.0)) {
                pairs.push(pair);
            }
        }
        let theirs: Vec<Pair> = swap(round.side_channel, &pairs)?;
        if role == Role::Follower {
            pairs = theirs.into_iter().map(Pair::mirrored).collect();
        }
        let mut trials = Vec::new();
        for some in pairs.chunks(MAX_PAIRS) {
            for (&pair, proof) in some.iter().zip(round.prove(some)?) {
                let outcome = match (proof, duration) {
                    (Ok(()), Some(duration)) => round.measure(pair, duration)?.map(Some),
                    (proof, _) => proof.map(|()| None),
                };
                let (near, far) = (&self.endpoints[pair.near.0], &round.far[pair.far.0]);
                let mtu_bytes = near.mtu_bytes.min(far.mtu_bytes);
                trials.push(Trial {
                    from: near.name.clone(),
                    to: far.name.clone(),
                    mtu_bytes,
                    outcome,
                });
            }
        }
        Ok(trials)
    }
}

impl Round<'_> {
    fn measure(&mut self, pair: Pair, duration: Duration) -> io::Result<Result<Speed, String>> {
        let mut link = match self.open(&[pair])? {
            Ok(link) => link,
            Err(why) => return Ok(Err(why)),
        };
        let speed = take_turns(&mut link, self.role, duration).map_err(|error| error.to_string());
        self.agree(vec![speed])?.pop().ok_or_else(super::unexpected)
    }
}

fn take_turns(link: &mut VerbsLink, role: Role, duration: Duration) -> io::Result<Speed> {
    let (start, block) = (Instant::now(), pattern(BLOCK_BYTES));
    let mut link = Blocking { link, is_late: &|| start.elapsed() > 2 * duration + TIMEOUT };
    if role == Role::Follower {
        answer(&mut link, &block)?;
    }
    let speed = time(&mut link, &block, duration)?;
    if role == Role::Leader {
        answer(&mut link, &block)?;
    }
    Ok(speed)
}

fn time(link: &mut Blocking, block: &[u8], duration: Duration) -> io::Result<Speed> {
    let ping = |_| {
        let start = Instant::now();
        link.send(&[MORE]).and_then(|()| link.next_byte()).map(|_| start.elapsed())
    };
    let mut round_trips = (0..PINGS).map(ping).collect::<io::Result<Vec<_>>>()?;
    round_trips.sort_unstable();
    let (start, mut bytes) = (Instant::now(), 0);
    while bytes == 0 || start.elapsed() < duration {
        link.send(&[MORE]).and_then(|()| link.send(block))?;
        bytes += block.len();
    }
    link.send(&[LAST]).and_then(|()| link.next_byte())?;
    Ok(Speed {
        gbits_s: bytes as f64 * 8.0 / start.elapsed().as_nanos().max(1) as f64,
        round_trip_us: round_trips[PINGS / 2].as_secs_f64() * 1e6,
    })
}

fn answer(link: &mut Blocking, block: &[u8]) -> io::Result<()> {
    (0..PINGS).try_for_each(|_| link.next_byte().and_then(|byte| link.send(&[byte])))?;
    while link.next_byte()? == MORE {
        link.expect(block)?;
    }
    link.send(&[LAST])
}
