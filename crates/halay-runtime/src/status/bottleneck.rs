//! What holds a job up at present: a rank that does not come, one that comes late, or a slow link.

use std::collections::{BTreeMap, BTreeSet};

use halay_bootstrap::{LinkLoad, RECENT};
use serde::Serialize;

use super::overview::records;
use super::{RankStatus, Record, Wait};

/// A younger call may simply be in progress.
const NOTABLE_AGE_S: f64 = 1.0;
/// A rank is late if the others spend this much more of their time in calls.
const LATE_SHARE: f64 = 0.1;
/// A link is slow if it is busy for twice as long as is usual for its bytes, and for this much
/// more of the time. That is three times the error of comparing two shares of 50 samples.
const SLOW_SHARE: f64 = 0.3;
/// Links that carry less than this share of the most are left out, being bound by latency.
const LEAST_TRAFFIC: f64 = 0.1;

/// One direction between two ranks.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct SlowLink {
    pub from: usize,
    pub to: usize,
    /// Its rate while it was busy.
    pub bytes_s: f64,
    pub busy_share: f64,
    /// How busy a typical link of the job would have been with those bytes.
    pub usual_busy_share: f64,
}

/// A rank that calls wait for, and that does not answer or has left them idle for seconds.
pub fn stuck_on(pending: &[Wait], ranks: &[RankStatus]) -> Option<usize> {
    let record = |rank: usize| ranks.get(rank)?.record.as_ref();
    let mut waited_s = BTreeMap::<usize, f64>::new();
    for wait in pending {
        let age_s = wait.age_s.unwrap_or(NOTABLE_AGE_S);
        // Over a slow link, some ranks are a call behind, or have finished this one already.
        let is_moving = |&rank: &usize| record(rank).is_some_and(|own| own.received_bytes_s > 0.0);
        let is_stuck = age_s >= NOTABLE_AGE_S && !wait.ranks.iter().any(is_moving);
        for &rank in wait.missing.iter().filter(|&&rank| is_stuck || record(rank).is_none()) {
            let is_behind = is_moving(&rank) && record(rank).is_some_and(is_in_call);
            if !is_behind {
                *waited_s.entry(rank).or_default() += age_s * wait.ranks.len() as f64;
            }
        }
    }
    // A rank that is itself in a call may only be passing on another's delay.
    let is_source = |rank: usize| !record(rank).is_some_and(is_in_call);
    let worst = (waited_s.into_iter().rev())
        .max_by(|&(a, a_s), &(b, b_s)| is_source(a).cmp(&is_source(b)).then(a_s.total_cmp(&b_s)));
    worst.map(|(rank, _)| rank)
}

/// The rank that spends the least time in calls, and by what share, if that stands out. A slow link
/// lengthens all ranks' calls alike.
pub fn late_rank(pending: &[Wait], ranks: &[RankStatus]) -> Option<(usize, f64)> {
    // A rank that has no part in the calls, such as a parameter server, is not late for them.
    let awaited = BTreeSet::from_iter(pending.iter().flat_map(|wait| &wait.missing));
    let takes_part = |(rank, record): &(usize, &Record)| {
        let last_s = record.recent.first().and_then(|last| last.age_s);
        awaited.contains(rank)
            || is_in_call(record)
            || record.in_calls_share > 0.0
            || last_s.is_some_and(|age_s| age_s <= RECENT.as_secs_f64())
    };
    let shares = records(ranks).filter(takes_part).map(|(rank, own)| (rank, own.in_calls_share));
    let mut shares = Vec::from_iter(shares);
    shares.sort_by(|a, b| a.1.total_cmp(&b.1));
    let (&(rank, least), others) = shares.split_first()?;
    let lead = others.get(others.len().saturating_sub(1) / 2)?.1 - least;
    (lead >= LATE_SHARE).then_some((rank, lead))
}

pub fn slow_links(ranks: &[RankStatus]) -> Vec<SlowLink> {
    let all = records(ranks).flat_map(|(from, own)| own.links.iter().map(move |&to| (from, to)));
    let mut links = Vec::from_iter(all);
    let most_bytes_s = links.iter().map(|(_, load)| load.bytes_s).fold(1.0, f64::max);
    links.retain(|(_, load)| load.bytes_s >= LEAST_TRAFFIC * most_bytes_s);
    let cost = |load: &LinkLoad| load.busy_share / load.bytes_s;
    links.sort_by(|a, b| cost(&a.1).total_cmp(&cost(&b.1)));
    // A slow card delays the acknowledgements of the link into it too, so two may be slow of three.
    let Some((_, typical)) = links.get(links.len().saturating_sub(2) / 2) else {
        return Vec::new();
    };
    let judge = |&(from, LinkLoad { to, bytes_s, busy_share }): &(usize, LinkLoad)| {
        let usual_busy_share = cost(typical) * bytes_s;
        let is_slow = busy_share >= usual_busy_share + usual_busy_share.max(SLOW_SHARE);
        let bytes_s = (bytes_s / busy_share).round();
        is_slow.then_some(SlowLink { from, to, bytes_s, busy_share, usual_busy_share })
    };
    links.iter().rev().filter_map(judge).collect()
}

fn is_in_call(record: &Record) -> bool {
    record.pending_count > 0
}

#[cfg(test)]
mod tests {
    use super::super::{Operation, Overview, State, Stream};
    use super::*;

    /// Ranks in a ring, each with its share in calls and that of its link to the next.
    fn ring(shares: &[(f64, f64)]) -> Vec<RankStatus> {
        let status = |(rank, &(in_calls_share, busy_share))| {
            let links = vec![LinkLoad { to: (rank + 1) % shares.len(), bytes_s: 1e6, busy_share }];
            let streams =
                vec![Stream { set: "0".into(), ranks: (0..shares.len()).into(), begun: 7 }];
            let record = Record {
                in_calls_share,
                links,
                streams,
                received_bytes_s: 1e6,
                ..Record::default()
            };
            RankStatus { rank, host: String::new(), state: State::Computing, record: Some(record) }
        };
        shares.iter().enumerate().map(status).collect()
    }

    fn verdict(ranks: Vec<RankStatus>) -> (Option<usize>, Vec<usize>) {
        let overview = Overview::of(ranks);
        (overview.most_waited_for, overview.slow_links.iter().map(|link| link.from).collect())
    }

    #[test]
    fn a_late_rank_is_told_from_a_slow_link() {
        let judge = |shares: &[_]| verdict(ring(shares));
        assert_eq!(judge(&[(0.5, 0.4), (0.55, 0.6), (0.48, 0.5)]), (None, vec![]));
        assert_eq!(judge(&[(0.7, 0.1), (0.1, 0.5), (0.7, 0.1)]), (Some(1), vec![]));
        assert_eq!(judge(&[(0.7, 0.1), (0.1, 0.1), (0.12, 0.1), (0.7, 0.1)]), (Some(1), vec![]));
        assert_eq!(judge(&[(0.9, 0.0), (0.9, 0.7), (0.9, 0.9)]), (None, vec![2, 1]));
        assert_eq!(judge(&[(0.9, 0.9), (0.9, 0.1)]), (None, vec![0]));
        // Neither a rank with no part in the calls, nor a job of one.
        assert_eq!(judge(&[(0.5, 0.4), (0.5, 0.4), (0.0, 0.4)]), (None, vec![]));
        assert_eq!(judge(&[(0.5, 0.9)]), (None, vec![]));
    }

    #[test]
    fn a_rank_that_is_a_call_behind_is_not_blamed_while_its_bytes_move() {
        let mut ranks = ring(&[(1.0, 0.9), (1.0, 0.1)]);
        for (status, (sequence, received_bytes_s)) in ranks.iter_mut().zip([(8, 0.0), (7, 1e6)]) {
            let (record, call) = (status.record.as_mut().unwrap(), sequence.to_string());
            let (set, age_s) = ("0".into(), Some(20.0));
            record.pending.push(Operation { call, set, sequence: Some(sequence), age_s });
            (record.pending_count, record.streams[0].begun) = (1, sequence);
            record.received_bytes_s = received_bytes_s;
        }
        assert_eq!(verdict(ranks.clone()), (None, vec![0]));
        ranks[1].record.as_mut().unwrap().received_bytes_s = 0.0;
        assert_eq!(verdict(ranks), (Some(1), vec![]));
    }
}
