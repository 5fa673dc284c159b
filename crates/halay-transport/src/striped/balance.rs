//! How much of the stream each lane should carry, as the receiver judges it.
//!
//! The stream is as slow as its slowest slice, so shares move until the receiver waits equally long
//! for every lane. The sender could not judge: its acknowledgements queue behind other traffic. A lane
//! far slower than the best could add little and cost much, so it rests, and is tried ever more rarely.

use std::mem;
use std::time::Duration;

/// The wait for one lane after which shares are reviewed.
const PERIOD: Duration = Duration::from_millis(20);
/// Of the best lane's weight.
const LEAST_WEIGHT: f64 = 0.25;
/// How far a review may move a weight's logarithm. The waits show which lane is behind but hardly by
/// how much, so a lane's gain grows along a trend and shrinks when that turns.
const FIRST_GAIN: f64 = 0.15;
const LEAST_GAIN: f64 = 0.01;
const MOST_GAIN: f64 = 0.3;
/// The first swing starts from a guess, so its middle means little.
const MOST_UNDONE: f64 = 0.1;
/// Waits lag behind the weights, so fewer reviews may agree after a mere overshoot.
const TREND_REVIEWS: u32 = 4;
/// A smaller imbalance is no evidence of a trend.
const CLEAR_SLACK: f64 = 0.15;
const FIRST_REST_REVIEWS: u32 = 1 << 10;
const LONGEST_REST_REVIEWS: u32 = 1 << 16;

pub struct Balance {
    lanes: Vec<Lane>,
}

#[derive(Clone)]
struct Lane {
    /// The best lane has 1.
    weight: f64,
    waited: Duration,
    gain: f64,
    /// How much less than the mean it was last waited for, as a part of the longest wait.
    slack: f64,
    /// The reviews in a row that have agreed with that, and how far they moved the logarithm.
    agreeing: u32,
    swing: f64,
    /// The reviews for which it still rests, and for which it will the next time.
    resting: u32,
    next_rest: u32,
}

impl Balance {
    pub fn new(lanes: usize) -> Self {
        Balance { lanes: vec![Lane::fresh(1.0, 0, FIRST_REST_REVIEWS); lanes] }
    }

    /// The best lane has 255, and one that rests has 0.
    pub fn weights(&self) -> impl Iterator<Item = u8> {
        self.lanes.iter().map(|lane| if lane.resting > 0 { 0 } else { (lane.weight * 255.0) as u8 })
    }

    /// Notes that the stream stood still for want of bytes on `lane`. Returns whether the weights
    /// were reviewed.
    pub fn note_wait(&mut self, lane: usize, wait: Duration) -> bool {
        let lane = &mut self.lanes[lane];
        lane.waited += wait;
        let is_due = lane.waited >= PERIOD;
        if is_due {
            self.review();
        }
        is_due
    }

    fn review(&mut self) {
        let working = self.lanes.iter().filter(|lane| lane.resting == 0);
        let waits = working.map(|lane| lane.waited.as_secs_f64());
        let mean = waits.clone().sum::<f64>() / waits.clone().count() as f64;
        let longest = waits.fold(PERIOD.as_secs_f64(), f64::max);
        let mut best_weight = 0.0;
        for lane in self.lanes.iter_mut().filter(|lane| lane.resting == 0) {
            lane.adjust((mean - lane.waited.as_secs_f64()) / longest);
            best_weight = lane.weight.max(best_weight);
        }
        self.lanes.iter_mut().for_each(|lane| lane.settle(best_weight));
    }
}

impl Lane {
    fn fresh(weight: f64, resting: u32, next_rest: u32) -> Self {
        let (waited, gain) = (Duration::ZERO, FIRST_GAIN);
        Lane { weight, waited, gain, slack: 0.0, agreeing: 0, swing: 0.0, resting, next_rest }
    }

    fn adjust(&mut self, slack: f64) {
        let agrees = slack * self.slack >= 0.0 && slack.abs() > CLEAR_SLACK;
        self.agreeing = if agrees { self.agreeing + 1 } else { 0 };
        let change = match self.agreeing {
            0 => 0.4,
            1..TREND_REVIEWS => 1.0,
            _ => 1.3,
        };
        self.gain = (self.gain * change).clamp(LEAST_GAIN, MOST_GAIN);
        // A lane's backlog hides the turning point, which lies about halfway along a swing.
        let turned = slack * self.slack < 0.0;
        let step = if turned {
            -(mem::take(&mut self.swing) / 2.0).clamp(-MOST_UNDONE, MOST_UNDONE)
        } else {
            self.gain * slack
        };
        self.swing += if turned { 0.0 } else { step };
        self.slack = slack;
        self.weight *= step.exp();
    }

    fn settle(&mut self, best_weight: f64) {
        self.waited = Duration::ZERO;
        if self.resting > 0 {
            self.resting -= 1;
            return;
        }
        self.weight /= best_weight;
        if self.weight < LEAST_WEIGHT {
            let longer = LONGEST_REST_REVIEWS.min(4 * self.next_rest);
            *self = Lane::fresh(LEAST_WEIGHT, self.next_rest, longer);
        } else if self.weight > 2.0 * LEAST_WEIGHT {
            self.next_rest = FIRST_REST_REVIEWS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each lane's percentage after some reviews in which the lanes have these `rates`.
    fn shares(balance: &mut Balance, rates: &[u64], reviews: usize) -> Vec<u32> {
        for _ in 0..reviews {
            let time = |(weight, rate)| Duration::from_micros(20 * u64::from(weight) / rate);
            let waits: Vec<_> = balance.weights().zip(rates).map(time).collect();
            waits.iter().enumerate().cycle().find(|&(lane, &wait)| balance.note_wait(lane, wait));
        }
        let sum: u32 = balance.weights().map(u32::from).sum();
        balance.weights().map(|weight| (100 * u32::from(weight) + sum / 2) / sum).collect()
    }

    #[test]
    fn shares_follow_the_rates() {
        let shares = shares(&mut Balance::new(3), &[10, 20, 10], 300);
        assert!(matches!(shares[..], [24..=26, 49..=51, 24..=26]), "{shares:?}");
    }

    #[test]
    fn a_slow_lane_rests_and_returns_once_it_is_fast() {
        let mut balance = Balance::new(2);
        assert_eq!(shares(&mut balance, &[1, 10], 10), [0, 100]);
        assert_eq!(shares(&mut balance, &[1, 10], 1200), [0, 100]);
        assert!(matches!(shares(&mut balance, &[10, 10], 4500)[0], 49..=51));
    }
}
