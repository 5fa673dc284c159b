//! News spreading through a tree of 70 ranks, three levels deep.

use halay_engine::{Departure, Liveness, tree};

const SIZE: usize = 70;

fn job() -> Vec<Liveness> {
    let labelled =
        |rank| tree::neighbours(rank, SIZE).map(|other| (other, format!("rank {other}")));
    (0..SIZE).map(|rank| Liveness::new(labelled(rank), 3)).collect()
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

fn blamed(ranks: &[Liveness], except: usize) -> Vec<Option<usize>> {
    let others = ranks.iter().enumerate().filter(|&(rank, _)| rank != except);
    others.map(|(_, rank)| rank.news().failure.as_ref().and_then(|error| error.rank())).collect()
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
    let mut tick = |times, cut| {
        for _ in 0..times {
            ranks
                .iter_mut()
                .enumerate()
                .filter(|&(rank, _)| cut != Some(rank))
                .for_each(|(_, rank)| rank.handle_tick());
            settle(&mut ranks, cut);
        }
        blamed(&ranks, 8)
    };
    assert_eq!(tick(2, Some(8)), [None; SIZE - 1]);
    assert_eq!(tick(10, None), [None; SIZE - 1]);
    assert_eq!(tick(4, Some(8)), [Some(8); SIZE - 1]);
}

#[test]
fn a_clean_shutdown_is_no_failure_and_no_storm() {
    let mut ranks = job();
    let mut notices = 0;
    for rank in (5..SIZE).chain(0..5) {
        ranks[rank].handle_shutdown(Departure {
            rank,
            finished: vec![(0, 7), (1, 2)],
            panicked: false,
        });
        notices += settle(&mut ranks, None);
        tree::neighbours(rank, SIZE).for_each(|other| ranks[other].handle_disconnect(rank));
        assert_eq!(ranks[SIZE - 1].news().earliest[&0].rank, 5);
        assert_eq!(ranks[4].news().failure, None);
    }
    assert!(notices < 4 * SIZE, "{notices}");
}
