//! The collectives that combine elements, against sums taken one element at a time.
//!
//! The inputs are small whole numbers, so the order of summation changes no bit.

use super::expect;
use crate::{Compression, Op, ProcessSet, Reduction};

pub fn check(set: &ProcessSet, length: usize, root: usize) {
    let (size, sum) = (set.size() as f32, Reduction::new(Op::Sum));
    let column = |at| (0..set.size()).map(move |rank| element(rank, at));
    let sums: Vec<f32> = (0..length).map(|at| column(at).sum()).collect();
    let times = |factor: f32| Vec::from_iter(sums.iter().map(|sum| sum * factor));
    let greatest: Vec<_> = (0..length).map(|at| column(at).fold(f32::MIN, f32::max)).collect();

    every_collective(set, root, Op::Max.into(), &greatest);
    every_collective(
        set,
        root,
        Op::Average.into(),
        &Vec::from_iter(sums.iter().map(|sum| sum / size)),
    );
    every_collective(
        set,
        root,
        sum.prescale(4.0).postscale(-0.5).compress(Compression::F16),
        &times(-2.0),
    );

    let mut integers: Vec<_> =
        input(set.rank(), length).into_iter().map(|value| value as i8).collect();
    set.allreduce(&mut integers, Op::Average).unwrap();
    let means: Vec<_> = sums.iter().map(|&sum| (sum as i32 / size as i32) as i8).collect();
    expect(set, "integer average", &integers, &means);

    adasum(set, length);
}

fn element(rank: usize, at: usize) -> f32 {
    ((at * 7 + rank * rank + at / 13 * rank) % 11) as f32 - 5.0
}

fn input(rank: usize, length: usize) -> Vec<f32> {
    (0..length).map(|at| element(rank, at)).collect()
}

fn every_collective(set: &ProcessSet, root: usize, reduction: Reduction, wanted: &[f32]) {
    let (rank, size, own) = (set.rank(), set.size(), input(set.rank(), wanted.len()));
    let share = |length: usize| {
        let start =
            |rank| (0..rank).map(|lower| length / size + usize::from(lower < length % size)).sum();
        &wanted[start(rank)..start(rank + 1)]
    };
    let check = |what, found: &[f32], wanted: &[f32]| {
        expect(set, &format!("{what}, {reduction:?}"), found, wanted)
    };
    let lengths = [own.len() / 2, 0, own.len()];
    let group = || Vec::from(lengths.map(|length| own[..length].to_vec()));

    let in_place = set.submit("in place").allreduce(own.clone(), reduction).unwrap();
    let apart = set
        .submit("apart")
        .allreduce_into(own.clone(), vec![f32::NAN; own.len()], reduction)
        .unwrap();
    let grouped = set.submit("group").grouped_allreduce(group(), reduction).unwrap();
    let scattered = set.submit("share").reduce_scatter(own.clone(), reduction).unwrap();
    let shares = set.submit("shares").grouped_reduce_scatter(group(), reduction).unwrap();

    let mut buffer = own.clone();
    set.allreduce(&mut buffer, reduction).unwrap();
    check("allreduce", &buffer, wanted);
    buffer.clone_from(&own);
    set.reduce(&mut buffer, reduction, root).unwrap();
    check("reduce", &buffer, if rank == root { wanted } else { &own });
    check("reduce_scatter", &set.reduce_scatter(&own, reduction).unwrap(), share(own.len()));

    check("named allreduce", &in_place.wait().unwrap(), wanted);
    let (kept, output) = apart.wait().unwrap();
    check("named allreduce_into", &[kept, output].concat(), &[&own, wanted].concat());
    check("named reduce_scatter", &scattered.wait().unwrap().1, share(own.len()));
    let (grouped, shares) = (grouped.wait().unwrap(), shares.wait().unwrap());
    for (member, length) in lengths.into_iter().enumerate() {
        check("grouped allreduce", &grouped[member], &wanted[..length]);
        check("grouped reduce_scatter", &shares[member].1, share(length));
    }
}

fn adasum(set: &ProcessSet, length: usize) {
    let wide = |rank, length| Vec::from_iter(input(rank, length).into_iter().map(f64::from));
    let lengths = [length, length / 3];
    let group = Vec::from(lengths.map(|length| wide(set.rank(), length)));
    let found = set.submit("adasum").grouped_allreduce(group, Op::Adasum).unwrap().wait().unwrap();
    for found in &found {
        let mut tensors: Vec<_> = (0..set.size()).map(|rank| wide(rank, found.len())).collect();
        while tensors.len() > 1 {
            tensors = tensors.chunks(2).map(combine).collect();
        }
        let worst =
            found.iter().zip(&tensors[0]).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp);
        assert!(worst.unwrap_or(0.0) < 1e-9, "Adasum on {set:?} is off by {worst:?}");
    }
    let mut alone = wide(set.rank(), length);
    set.allreduce(&mut alone, Op::Adasum).unwrap();
    expect(set, "Adasum, alone and in a group", &alone, &found[0]);
}

fn combine(pair: &[Vec<f64>]) -> Vec<f64> {
    let [a, b] = pair else { return pair[0].clone() };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let [of_a, of_b] = [a, b]
        .map(|own| if dot(own, own) == 0.0 { 1.0 } else { 1.0 - dot(a, b) / dot(own, own) / 2.0 });
    a.iter().zip(b).map(|(a, b)| of_a * a + of_b * b).collect()
}

/// The first and the last rank sit out the second step.
pub fn join(set: &ProcessSet, length: usize) {
    let (all, some) = (0..set.size(), 1..set.size() - 1);
    for ranks in [all, some].into_iter().filter(|ranks| ranks.contains(&set.rank())) {
        let pending = [Op::Sum, Op::Min]
            .map(|op| set.submit(op.name()).allreduce(input(set.rank(), length), op));
        let column = |at| ranks.clone().map(move |rank| element(rank, at));
        let sums: Vec<f32> = (0..length).map(|at| column(at).sum()).collect();
        let least: Vec<_> = (0..length).map(|at| column(at).fold(f32::MAX, f32::min)).collect();
        for (pending, wanted) in pending.into_iter().zip([sums, least]) {
            expect(set, "allreduce beside a join", &pending.unwrap().wait().unwrap(), &wanted);
        }
    }
    let last = set.join().unwrap() as u64;
    expect(
        set,
        "the last to join",
        set.allgather(&last).unwrap().elements(),
        &vec![last; set.size()],
    );
}
