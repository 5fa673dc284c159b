//! Bitwise, located, sparse and users' reductions, and `ndarray`'s arrays.

use std::collections::BTreeMap;

use halay::{ErrorKind, Op, Reduction, Shaped, f16};
use ndarray::{Array2, arr2, s};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says};

fn of_rank(rank: usize, length: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..length).map(|_| random.u64(..)).collect()
}

fn folded(ranks: usize, length: usize, combine: fn(u64, u64) -> u64) -> Vec<u64> {
    let pairwise = |a: Vec<_>, b| a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect();
    (0..ranks).map(|rank| of_rank(rank, length)).reduce(pairwise).unwrap()
}

#[test]
fn bitwise_and_users_reductions_match_a_fold_in_rank_order() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (rank, size) = (world.rank(), world.size());
        for length in [0, 1, 7, 40_001] {
            let combines: [fn(u64, u64) -> u64; 3] = [|a, b| a & b, |a, b| a | b, |a, b| a ^ b];
            for (op, combine) in [Op::BitAnd, Op::BitOr, Op::BitXor].into_iter().zip(combines) {
                let mut own = of_rank(rank, length);
                let named = world.submit("bits").allreduce(own.clone(), op).unwrap();
                world.allreduce(&mut own, op).unwrap();
                assert!(own == folded(size, length, combine) && own == named.wait().unwrap());
            }
            let in_order = |a: u64, b| a.wrapping_mul(31).wrapping_add(b);
            let mut own = of_rank(rank, length);
            world.allreduce_with(&mut own, |a, b| a[0] = in_order(a[0], b[0])).unwrap();
            assert!(own == folded(size, length, in_order));
        }
        assert_eq!([world.any(rank == 0), world.all(rank == 0)], [Ok(true), Ok(size == 1)]);
        assert_eq!([world.any(false), world.all(true)], [Ok(false), Ok(true)]);
        assert_says(world.allreduce(&mut 1f32, Op::BitOr).unwrap_err(), "only to integers");
        let scaled = Reduction::new(Op::BitOr).prescale(2.0);
        assert_says(world.allreduce(&mut 1u8, scaled).unwrap_err(), "with no scaling");
    });
    Job::new(1).succeed();
    for transport in TRANSPORTS {
        Job::new(3).set("HALAY_TRANSPORT", transport).succeed();
    }
}

#[test]
fn a_users_reduction_of_different_lengths_fails_every_rank() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut own = vec![1u8; 6 + usize::from(world.rank() == 2)];
        let error = world.allreduce_with(&mut own, |_, _| ()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_says(error, "ranks 0 and 2 gave allreduce_with buffers of different lengths");
    });
    Job::new(3).succeed();
}

#[test]
fn the_lowest_rank_with_the_extreme_is_named() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let columns = [[1.0, 5.0, 5.0], [0.0, -0.0, 0.0], [1.0, 2.0, -f32::NAN], [3.0, 2.0, 1.0]];
        let own = columns.map(|column| column[world.rank()]);
        let (mut least, mut greatest) = (own, own.map(f16::from_f32));
        assert_eq!(world.arg_min(&mut least).unwrap(), [0, 1, 2, 2]);
        assert_eq!(world.arg_max(&mut greatest).unwrap(), [1, 0, 2, 0]);
        assert_eq!(format!("{least:?}"), "[1.0, -0.0, NaN, 1.0]");
        assert_eq!(format!("{:?}", greatest.map(f16::to_f32)), "[5.0, 0.0, NaN, 3.0]");
    });
    Job::new(3).succeed();
}

#[test]
fn a_sparse_sum_has_each_index_once() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let indices = |rank| Vec::from_iter(of_rank(rank, 40 * rank).into_iter().map(|x| x % 50));
        let mut wanted = BTreeMap::<u64, [i32; 2]>::new();
        for (rank, index) in
            (0..3).flat_map(|rank| indices(rank).into_iter().map(move |i| (rank, i)))
        {
            let row = wanted.entry(index).or_default();
            *row = [row[0] + 1, row[1] + rank as i32];
        }
        let own = indices(world.rank());
        let rows = Shaped::new([1, world.rank() as i32].repeat(own.len()), [own.len(), 2]);
        let (found, sums) = world.allreduce_sparse(&own, &rows).unwrap();
        assert_eq!(found, Vec::from_iter(wanted.keys().copied()));
        assert_eq!(sums, Vec::from_iter(wanted.into_values().flatten()));
        assert_says(world.allreduce_sparse(&[1], &[0u8; 2]).unwrap_err(), "1 indices for 2 rows");
    });
    Job::new(3).succeed();
}

#[test]
fn arrays_are_buffers_unless_they_have_gaps_or_another_order() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut matrix = arr2(&[[1, 2], [3, 4], [5, 6]]);
        world.allreduce(&mut matrix.slice_mut(s![1.., ..]), Op::Sum).unwrap();
        assert_eq!(matrix, arr2(&[[1, 2], [6, 8], [10, 12]]));
        assert_eq!(world.allgather(&matrix).unwrap().rows(), [3, 3]);

        let shape = [(2, 3), (3, 2)][world.rank()];
        let pending = world.submit("w").allreduce(Array2::<f32>::zeros(shape), Op::Sum).unwrap();
        assert_says(pending.wait().unwrap_err(), "[2, 3]");

        let fix = "copy it to a dense, row-major one";
        assert_says(world.allreduce(&mut matrix.column_mut(0), Op::Sum).unwrap_err(), fix);
        assert_says(world.allgather(&matrix.t()).unwrap_err(), fix);
        let mut output = matrix.clone().reversed_axes();
        assert_says(world.alltoall_into(&matrix.t(), &mut output).unwrap_err(), fix);
        assert_says(world.allreduce_into(&matrix, &mut output, Op::Sum).unwrap_err(), "output");
    });
    Job::new(2).succeed();
}
