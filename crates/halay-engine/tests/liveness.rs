//! News spreading through a tree of 70 ranks, three levels deep.

use std::sync::Arc;
use std::time::Duration;

use halay_core::{Error, ErrorKind};
use halay_engine::blame::Verdict;
use halay_engine::{Change, Departure, Heartbeats, Liveness, tree};

const SIZE: usize = 70;

/// The timeout is 8 ticks.
fn job() -> Vec<Liveness> {
    let heartbeats = Heartbeats::new(Some(Duration::from_secs(8)));
    let watch =
        |rank| Liveness::new(rank, SIZE, heartbeats, Arc::new(|rank| format!("rank {rank}")));
    (0..SIZE).map(watch).collect()
}

/// Delivers notices until none is left, except those from or to `cut`. Returns how many.
fn settle(ranks: &mut [Liveness], cut: Option<usize>) -> usize {
    let mut delivered = 0;
    while let Some((from, (to, notice))) =
        (0..SIZE).find_map(|from| Some((from, ranks[from].poll_notice()?)))
    {
        if cut != Some(from) && cut != Some(to) {
            ranks[to].handle_notice(from, notice);
            delivered += 1;
        }
    }
    delivered
}

/// Every inquiry finds its suspect frozen.
fn tick(ranks: &mut [Liveness], times: usize, cut: Option<usize>) {
    for _ in 0..times {
        for (_, rank) in ranks.iter_mut().enumerate().filter(|&(rank, _)| cut != Some(rank)) {
            rank.handle_tick();
            while let Some(change) = rank.poll_change() {
                if let Change::Suspected(suspect) = change {
                    rank.handle_verdict(suspect, Verdict::Frozen);
                }
            }
        }
        settle(ranks, cut);
    }
}

fn blamed(ranks: &[Liveness], except: usize) -> Vec<Option<usize>> {
    let others = ranks.iter().enumerate().filter(|&(rank, _)| rank != except);
    others.map(|(_, rank)| rank.news().failure.as_ref().and_then(|error| error.rank())).collect()
}

fn leave(ranks: &mut [Liveness], rank: usize) -> usize {
    let finished = vec![(0, 7), (1, 2)];
    ranks[rank].handle_shutdown(Departure { rank, finished, panicked: false });
    let notices = settle(ranks, None);
    (0..SIZE).for_each(|other| ranks[other].handle_disconnect(rank));
    notices
}

#[test]
fn every_survivor_names_a_dead_rank_wherever_it_sat() {
    for dead in 0..SIZE {
        let mut ranks = job();
        tree::neighbours(dead, SIZE).for_each(|rank| ranks[rank].handle_disconnect(dead));
        settle(&mut ranks, Some(dead));
        assert_eq!(blamed(&ranks, dead), [Some(dead); SIZE - 1]);
    }
}

#[test]
fn silence_is_forgiven_up_to_the_limit() {
    let mut ranks = job();
    for (times, cut, verdict) in [(7, Some(8), None), (10, None, None), (9, Some(8), Some(8))] {
        tick(&mut ranks, times, cut);
        assert_eq!(blamed(&ranks, 8), [verdict; SIZE - 1]);
    }
}

#[test]
fn a_symptom_waits_for_the_verdict_on_a_silent_neighbour() {
    for (cut, verdict) in [(Some(8), 8), (None, 3)] {
        let mut ranks = job();
        tick(&mut ranks, 6, Some(8));
        ranks[0].handle_symptom(Error::new(ErrorKind::PeerLost, "a closed link").blaming(3));
        tick(&mut ranks, 3, cut);
        assert_eq!(blamed(&ranks, 8), [Some(verdict); SIZE - 1]);
    }
}

#[test]
fn orphans_learn_what_happened_while_they_were_apart() {
    let mut ranks = job();
    leave(&mut ranks, 8);
    ranks[0].handle_disconnect(3);
    settle(&mut ranks, Some(3));
    assert_eq!(ranks[9].news().failure, None);
    ranks[9].handle_attachment(0);
    ranks[0].handle_attachment(9);
    settle(&mut ranks, Some(3));
    assert_eq!(ranks[9].news().failure.as_ref().and_then(Error::rank), Some(3));
}

#[test]
fn a_new_neighbour_that_ends_before_it_has_spoken_has_not_died() {
    let mut orphan = job().remove(9);
    orphan.handle_attachment(0);
    orphan.handle_disconnect(0);
    assert_eq!((orphan.poll_change(), &orphan.news().failure), (Some(Change::Parted(0)), &None));
}

#[test]
fn a_clean_shutdown_is_no_failure_and_no_storm() {
    let mut ranks = job();
    let mut notices = 0;
    for rank in (5..SIZE).chain(0..5) {
        notices += leave(&mut ranks, rank);
        assert_eq!(ranks[SIZE - 1].news().earliest[&0].rank, 5);
        assert_eq!(ranks[4].news().failure, None);
    }
    assert!(notices < 4 * SIZE, "{notices}");
}
