//! The one order in which all ranks issue batches, whichever sets and styles of call they are of.
//!
//! NCCL deadlocks unless ranks that share two communicators use them in the same order. This is
//! Skeen's algorithm, which needs no rank outside a batch. Each member proposes a stamp later than
//! any it has seen, and the greatest becomes the batch's. A rank issues the batch with the least
//! stamp once that is final: a proposal can only grow, and a new one starts beyond it.

/// A channel has one batch at a time, so its number names the batch and breaks ties.
pub struct Order<T> {
    clock: u64,
    places: Vec<Place<T>>,
}

struct Place<T> {
    stamp: u64,
    channel: u64,
    work: Option<T>,
}

impl<T> Order<T> {
    pub fn propose(&mut self, channel: u64) -> u64 {
        self.clock += 1;
        self.places.push(Place { stamp: self.clock, channel, work: None });
        self.clock
    }

    /// `stamp` is the greatest that any member proposed.
    pub fn fix(&mut self, channel: u64, stamp: u64) {
        self.clock = self.clock.max(stamp);
        self.place(channel).into_iter().for_each(|place| place.stamp = stamp);
    }

    /// Follows [`fix`](Self::fix).
    pub fn fill(&mut self, channel: u64, work: T) {
        if let Some(place) = self.place(channel) {
            place.work = Some(work);
        }
    }

    /// Gives back any work that was not issued.
    pub fn withdraw(&mut self, channel: u64) -> Option<T> {
        let index = self.places.iter().position(|place| place.channel == channel)?;
        self.places.swap_remove(index).work
    }

    /// The next work, if its turn has come.
    pub fn peek(&self) -> Option<&T> {
        self.first()?.work.as_ref()
    }

    pub fn pop(&mut self) -> Option<T> {
        let channel = self.first().filter(|first| first.work.is_some())?.channel;
        self.withdraw(channel)
    }

    fn first(&self) -> Option<&Place<T>> {
        self.places.iter().min_by_key(|place| (place.stamp, place.channel))
    }

    fn place(&mut self, channel: u64) -> Option<&mut Place<T>> {
        self.places.iter_mut().find(|place| place.channel == channel)
    }
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Order { clock: 0, places: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETS: [&[usize]; 5] = [&[0, 1], &[1, 2], &[2, 0], &[0, 1, 2], &[0, 1, 2]];

    /// Each rank's batches as it issued them, and their stamps.
    fn run(seed: u64) -> ([Vec<usize>; 3], [u64; 5]) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut orders: [Order<usize>; 3] = Default::default();
        let (mut issued, mut stamps, mut proposals) = (<[Vec<_>; 3]>::default(), [0; 5], [0; 5]);
        let mut steps: Vec<_> = (SETS.iter().enumerate())
            .flat_map(|(set, ranks)| ranks.iter().map(move |&rank| (set, rank, false)))
            .collect();
        while !steps.is_empty() {
            let index = random.usize(..steps.len());
            let (set, rank, has_proposed) = steps[index];
            if !has_proposed {
                stamps[set] = stamps[set].max(orders[rank].propose(set as u64));
                (proposals[set], steps[index].2) = (proposals[set] + 1, true);
            } else if proposals[set] == SETS[set].len() {
                orders[rank].fix(set as u64, stamps[set]);
                orders[rank].fill(set as u64, set);
                steps.swap_remove(index);
            }
            issued[rank].extend(std::iter::from_fn(|| orders[rank].pop()));
        }
        (issued, stamps)
    }

    #[test]
    fn all_ranks_follow_one_order_however_their_steps_interleave() {
        for seed in 0..2000 {
            let (issued, stamps) = run(seed);
            for (rank, issued) in issued.iter().enumerate() {
                let mut own: Vec<_> = (0..5).filter(|&set| SETS[set].contains(&rank)).collect();
                own.sort_by_key(|&set| (stamps[set], set));
                assert_eq!(*issued, own, "seed {seed}, rank {rank}");
            }
        }
    }
}
