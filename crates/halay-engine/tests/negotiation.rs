//! Whole jobs of coordinators in one thread, with every event in a seeded random order.

use std::collections::{BTreeMap, VecDeque};

use halay_core::{DType, Op};
use halay_engine::{
    Coordinator, Decision, Direction, Message, Request, describe_disagreement, tree,
};

const REQUEST: Request = Request { dtype: DType::F32, op: Op::Sum, count: 10 };

/// Each rank submits its list in a random order. Returns the decisions, which all ranks must share.
fn negotiate(seed: u64, mut unsubmitted: Vec<Vec<(String, Request)>>) -> Vec<Decision> {
    let size = unsubmitted.len();
    let mut random = fastrand::Rng::with_seed(seed);
    unsubmitted.iter_mut().for_each(|tensors| random.shuffle(tensors));
    let mut ranks: Vec<_> = (0..size).map(|rank| Coordinator::new(rank, size, 200)).collect();
    let mut wires: BTreeMap<(usize, usize), VecDeque<Message>> = BTreeMap::new();
    let mut decided = vec![Vec::new(); size];

    let mut events: Vec<_> =
        (0..size).flat_map(|rank| (0..4).map(move |kind| (rank, kind))).collect();
    let mut active = true;
    while std::mem::take(&mut active) {
        random.shuffle(&mut events);
        for &(rank, kind) in &events {
            let coordinator = &mut ranks[rank];
            let happened = match kind {
                0 => unsubmitted[rank]
                    .pop()
                    .map(|(name, request)| coordinator.handle_submission(name.into(), request)),
                1 => coordinator.poll_message().map(|(direction, message)| {
                    let goes = |&to: &usize| (to < rank) == (direction == Direction::Up);
                    for to in tree::neighbours(rank, size).filter(goes) {
                        wires.entry((to, rank)).or_default().push_back(message.clone());
                    }
                }),
                2 => {
                    let full = wires
                        .range_mut((rank, 0)..(rank + 1, 0))
                        .filter(|(_, wire)| !wire.is_empty());
                    let wire = random.choice(full.collect::<Vec<_>>());
                    wire.map(|(_, wire)| coordinator.handle_message(wire.pop_front().unwrap()))
                }
                _ => coordinator.poll_decision().map(|decision| {
                    if let Decision::Batch(names) = &decision {
                        let early = unsubmitted
                            .iter()
                            .flatten()
                            .any(|(name, _)| names.contains(&name.as_str().into()));
                        assert!(!early, "seed {seed}: decided before all had submitted");
                    }
                    decided[rank].push(decision);
                }),
            };
            active |= happened.is_some();
        }
    }
    assert!(decided.iter().all(|own| *own == decided[0]), "seed {seed}: ranks differ");
    decided.swap_remove(0)
}

#[test]
fn all_ranks_decide_every_tensor_once_and_in_one_order() {
    let tensors: Vec<_> = (10..40).map(|index| (format!("t{index}"), REQUEST)).collect();
    for (seed, size) in (0..60).zip([1, 2, 3, 8, 9, 70].into_iter().cycle()) {
        let mut names = Vec::new();
        for decision in negotiate(seed, vec![tensors.clone(); size]) {
            let Decision::Batch(batch) = decision else { panic!("seed {seed}: {decision:?}") };
            assert!(batch.len() <= 5, "seed {seed}: over the fusion limit");
            names.extend(batch.iter().map(|name| name.to_string()));
        }
        names.sort();
        assert!(names.iter().eq(tensors.iter().map(|(name, _)| name)), "seed {seed}");
    }
}

#[test]
fn a_tensor_that_one_rank_lacks_holds_up_no_other() {
    let mut submissions = vec![vec![("all".to_owned(), REQUEST), ("most".to_owned(), REQUEST)]; 20];
    submissions[17].pop();
    assert_eq!(negotiate(0, submissions), [Decision::Batch(vec!["all".into()])]);
}

#[test]
fn a_refusal_says_who_sent_what() {
    let mut submissions = vec![vec![("w".to_owned(), REQUEST)]; 20];
    submissions[9][0].1.count = 11;
    submissions[17][0].1.count = 11;
    submissions[3][0].1.op = Op::Max;
    for seed in 0..10 {
        let [Decision::Refusal(refusal)] = &negotiate(seed, submissions.clone())[..] else {
            panic!()
        };
        assert_eq!(
            describe_disagreement(&refusal.claims),
            "ranks disagree on the length and operation: 10, sum on ranks 0-2, 4-8, 10-16, 18-19; \
             10, max on rank 3; 11, sum on ranks 9, 17"
        );
    }
}
