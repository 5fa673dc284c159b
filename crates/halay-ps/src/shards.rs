//! Which server holds which elements.
//!
//! The variables are laid end to end, last first, as a backward pass yields their gradients. That
//! row is cut into equal blocks, which are dealt to the servers in turn. So shards are equal however
//! uneven the variables, and every server has work from the first gradient on.

use std::ops::Range;

/// A block is long enough for a link to stripe it.
const MOST_BLOCK_ELEMENTS: usize = 64 << 10;

pub struct Shards {
    /// Where each variable ends in the row, so the last variable's entry comes first.
    ends: Vec<usize>,
    servers: usize,
    block_elements: usize,
}

impl Shards {
    /// `counts` has each variable's elements, in forward order.
    pub fn new(counts: &[usize], servers: usize) -> Self {
        let total: usize = counts.iter().sum();
        let running_total = |end: &mut usize, count| {
            *end += count;
            Some(*end)
        };
        let turns = total.div_ceil(servers * MOST_BLOCK_ELEMENTS).max(1);
        Shards {
            ends: counts.iter().rev().scan(0, running_total).collect(),
            servers,
            block_elements: total.div_ceil(servers * turns).max(1),
        }
    }

    pub fn variables(&self) -> usize {
        self.ends.len()
    }

    /// The elements that `server` holds.
    pub fn length(&self, server: usize) -> usize {
        let (total, turn) = (self.ends.last().unwrap_or(&0), self.servers * self.block_elements);
        let in_last_turn = (total % turn).saturating_sub(server * self.block_elements);
        total / turn * self.block_elements + in_last_turn.min(self.block_elements)
    }

    /// The variable that has element `offset` of the shard of `server`, and its elements that
    /// follow in that shard, from that one on.
    pub fn locate(&self, server: usize, offset: usize) -> (usize, Range<usize>) {
        let (turn, within) = (offset / self.block_elements, offset % self.block_elements);
        let position = (turn * self.servers + server) * self.block_elements + within;
        let place = self.ends.partition_point(|&end| end <= position);
        let start = place.checked_sub(1).map_or(0, |before| self.ends[before]);
        let end = self.ends[place].min(position + self.block_elements - within);
        (self.ends.len() - 1 - place, position - start..end - start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_is_in_one_shard_and_shards_are_even() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let most = 1 << random.usize(1..21);
            let counts = Vec::from_iter((0..random.usize(1..9)).map(|_| random.usize(..most)));
            let servers = random.usize(1..7);
            let shards = Shards::new(&counts, servers);
            let mut runs = Vec::new();
            for server in 0..servers {
                let mut offset = 0;
                while offset < shards.length(server) {
                    let (variable, run) = shards.locate(server, offset);
                    offset += run.len();
                    runs.push((variable, run.start, run.end));
                }
                assert_eq!(offset, shards.length(server));
            }
            runs.sort();
            let mut covered = vec![0; counts.len()];
            for (variable, start, end) in runs {
                assert_eq!(std::mem::replace(&mut covered[variable], end), start);
            }
            assert_eq!(covered, counts);
            let fair = counts.iter().sum::<usize>().div_ceil(servers);
            assert!(shards.length(0) <= fair + fair / 10_000, "{counts:?} on {servers}");
        }
    }
}
