//! Measuring one direction between two ranks.
//!
//! The receiver asks for a number of blocks and times their arrival. It doubles the number until a
//! trial is long enough, so that a slow link takes about as long to measure as a fast one.

use std::time::{Duration, Instant};

use halay::{Result, World};

use super::matrix::Cell;
use crate::bench::options::Timing;

const BLOCK_WORDS: usize = 32 << 10;
/// The most blocks in one message.
const MESSAGE_BLOCKS: usize = 16;
const MOST_BLOCKS: u64 = 1 << 32;
const PINGS: usize = 21;
/// Requests that are no number of blocks.
const PING: u64 = u64::MAX;
const STOP: u64 = 0;

/// Sends what rank `to` asks for, until it has had enough.
pub fn serve(world: &World, to: usize) -> Result<()> {
    let data: Vec<u64> = pattern().collect();
    loop {
        let mut request = STOP;
        world.receive(&mut request, to)?;
        match request {
            STOP => return Ok(()),
            PING => world.send(&request, to)?,
            blocks => messages(blocks).try_for_each(|words| world.send(&data[..words], to))?,
        }
    }
}

/// Measures the way from rank `from`, which [`serve`]s.
pub fn draw(world: &World, from: usize, timing: &Timing) -> Result<Cell> {
    let (mut data, mut wrong) = (vec![0; MESSAGE_BLOCKS * BLOCK_WORDS], 0);
    let mut trial = |blocks: u64| -> Result<Duration> {
        data.fill(0);
        let start = Instant::now();
        world.send(&blocks, from)?;
        messages(blocks).try_for_each(|words| world.receive(&mut data[..words], from))?;
        let took = start.elapsed();
        let filled = pattern().take(messages(blocks).next().unwrap_or(0));
        wrong += filled.zip(&data).filter(|&(sent, &received)| sent != received).count();
        Ok(took)
    };
    // The first of these opens the link.
    let ping = |_| {
        let start = Instant::now();
        world.send(&PING, from)?;
        world.receive(&mut 0u64, from).map(|()| start.elapsed())
    };
    let round_trip = median((0..PINGS).map(ping).collect::<Result<_>>()?);

    let (mut blocks, long_enough) = (1, Duration::from_millis(timing.repeat_ms.into()));
    // One trial alone may be long because a rank was kept from its core.
    while blocks < MOST_BLOCKS && (trial(blocks)? < long_enough || trial(blocks)? < long_enough) {
        blocks *= 2;
    }
    (0..timing.warmup_iters).try_for_each(|_| trial(blocks).map(drop))?;
    let took = median((0..timing.repeats).map(|_| trial(blocks)).collect::<Result<_>>()?);
    world.send(&STOP, from)?;
    Ok(Cell {
        gbits_s: (blocks * BLOCK_WORDS as u64 * 64) as f64 / took.as_nanos().max(1) as f64,
        round_trip_us: round_trip.as_secs_f64() * 1e6,
        wrong: wrong as u64,
        is_slowed: false,
    })
}

/// The words in each of the messages that carry `blocks`.
fn messages(blocks: u64) -> impl Iterator<Item = usize> {
    let left = move |sent: u64| (blocks - sent).min(MESSAGE_BLOCKS as u64) as usize;
    (0..blocks).step_by(MESSAGE_BLOCKS).map(move |sent| left(sent) * BLOCK_WORDS)
}

fn pattern() -> impl Iterator<Item = u64> {
    (1..=(MESSAGE_BLOCKS * BLOCK_WORDS) as u64).map(|at| at.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
