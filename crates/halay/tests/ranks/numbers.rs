//! Sizes and shapes at their extremes, and what scaling, compression and Adasum do to values.

use halay::{Buffer, Compression, Op, Reduction, Shaped, bf16, f16};

use crate::job::{Job, as_rank, given};

/// Bytes around which an offset of 32 bits would go wrong.
const HUGE: usize = (1 << 31) + 5;
const MARKS: [usize; 5] = [0, (1 << 30) - 1, (1 << 31) - 1, 1 << 31, HUGE - 1];

#[test]
fn buffers_beyond_32_bits_are_right_at_both_ends_and_each_boundary() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let marked = |length, first: u8| {
            let mut data = vec![0u8; length];
            (first..)
                .zip(MARKS)
                .filter(|&(_, at)| at < length)
                .for_each(|(mark, at)| data[at] = mark);
            data
        };
        let is_marked = |data: &[u8], marks: [u8; 5]| {
            let blank = |chunk: &[u8]| chunk == &[0; 4096][..chunk.len()];
            let stray =
                data.chunks(4096).filter(|chunk| !blank(chunk)).flatten().filter(|&&byte| byte > 0);
            data.len() == HUGE && MARKS.map(|at| data[at]) == marks && stray.count() == MARKS.len()
        };
        let own = marked([HUGE, 0, HUGE][world.rank()], 10 * world.rank() as u8 + 1);
        if let Some(all) = world.gather(&own, 1).unwrap() {
            assert_eq!(all.rows(), [HUGE, 0, HUGE]);
            let (first, last) = all.elements().split_at(HUGE);
            assert!(is_marked(first, [1, 2, 3, 4, 5]) && is_marked(last, [21, 22, 23, 24, 25]));
        }
        world.barrier().unwrap();
        if let Some(pair) = world.process_set([0, 2]).unwrap() {
            let sum = pair.submit("w").allreduce(own, Op::Sum).unwrap().wait().unwrap();
            assert!(is_marked(&sum, [22, 24, 26, 28, 30]));
        }
        world.barrier().unwrap();
    });
    Job::new(3).succeed();
}

#[test]
fn empty_scalar_and_tiny_tensors_keep_their_shapes_and_values() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let rank = world.rank();
        let (hollow, scalar) =
            (Shaped::new(Vec::<f32>::new(), [3, 0]), Shaped::new(rank as f32, []));
        let rows = vec![rank as f32; usize::from(rank != 2) * 2];
        let flat = |values: &[f32]| Shaped::new(values.to_vec(), [values.len()]);
        let shapes = [hollow.clone(), Shaped::new(vec![1.0], []), flat(&[1.0, 2.0])];

        let sums = shapes.clone().map(|tensor| {
            world.submit(format!("{:?}", tensor.shape())).allreduce(tensor, Op::Sum).unwrap()
        });
        let hollows = world.submit("hollow").allgather(hollow.clone()).unwrap();
        let scalars = world.submit("scalar").allgather(scalar).unwrap();
        let gapped = world.submit("gapped").allgather(rows).unwrap();
        let shares = world.submit("shares").grouped_reduce_scatter(shapes.into(), Op::Sum).unwrap();
        let nothing =
            world.submit("nothing").grouped_allreduce(Vec::<f32>::new(), Op::Sum).unwrap();

        let wanted = [hollow, Shaped::new(vec![5.0], []), flat(&[5.0, 10.0])];
        assert_eq!(sums.map(|pending| pending.wait().unwrap()), wanted);
        let (hollows, scalars) = (hollows.wait().unwrap().1, scalars.wait().unwrap().1);
        assert_eq!((hollows.rows(), hollows.elements()), (&[3; 5][..], &[][..]));
        assert_eq!((scalars.rows(), scalars.elements()), (&[1; 5][..], &[0., 1., 2., 3., 4.][..]));
        let gapped = gapped.wait().unwrap().1;
        assert!(gapped.parts().eq([&[0., 0.][..], &[1., 1.], &[], &[3., 3.], &[4., 4.]]));
        let shares: Vec<_> = shares.wait().unwrap().into_iter().map(|(_, share)| share).collect();
        let own = |values: &[f32]| Vec::from_iter(values.get(rank).copied());
        assert_eq!(shares, [vec![], own(&[5.0]), own(&[5.0, 10.0])]);
        assert!(nothing.wait().unwrap().is_empty());
        if given("HALAY_FUSION_BYTES") == "0" {
            assert_eq!(world.counters().named_batches, 8);
        }
    });
    for fusion in ["", "0"] {
        Job::new(5).set("HALAY_FUSION_BYTES", fusion).succeed();
    }
}

#[test]
fn a_reduce_scatter_cuts_between_rows() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let rows = Shaped::new(Vec::from_iter(0..30u8), [10, 3]);
        let [start, end] = [0, 1].map(|next| 3 * [0, 3, 6, 8, 10][world.rank() + next]);
        assert_eq!(world.reduce_scatter(&rows, Op::Max).unwrap(), Vec::from_iter(start..end));
    });
    Job::new(4).succeed();
}

#[test]
fn scaling_and_compression_round_where_they_say() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let reduce = |value: f32, how: Reduction| {
            let mut data = vec![value; 300_001];
            world.allreduce(&mut data, how).unwrap();
            assert!(data.iter().all(|&other| other == data[0]));
            data[0]
        };
        let (sum, mean) = (Reduction::new(Op::Sum), Reduction::new(Op::Average));
        assert_eq!(reduce(0.1, mean.compress(Compression::F16)), f16::from_f32(0.1).to_f32());
        assert_eq!(reduce(0.1, mean.compress(Compression::BF16)), bf16::from_f32(0.1).to_f32());
        assert_eq!(reduce(40_000.0, sum.compress(Compression::F16)), f32::INFINITY);
        let guarded = sum.prescale(1.0 / 1024.0).compress(Compression::F16).postscale(1024.0);
        assert_eq!(reduce(1_048_576.0, guarded), 2_097_152.0);

        let mut integers = [7, -7, i32::MAX];
        world
            .allreduce(&mut integers, sum.prescale(0.25).postscale(1.6).compress(Compression::F16))
            .unwrap();
        assert_eq!(integers, [3, -3, 1_717_986_915]);
    });
    Job::new(2).succeed();
}

#[test]
fn adasum_adds_orthogonal_tensors_and_keeps_equal_ones() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut own_axis: Vec<_> =
            (0..1000).map(|at| f32::from(at % world.size() == world.rank())).collect();
        world.allreduce(&mut own_axis, Op::Adasum).unwrap();
        assert_eq!(own_axis, [1.0; 1000]);

        let same: Vec<_> = (0..1000).map(|at| bf16::from_f32(at as f32)).collect();
        let pending = world.submit("same").allreduce(same.clone(), Op::Adasum).unwrap();
        assert_eq!(pending.wait().unwrap(), same);
    });
    [1, 2, 3, 4, 7].into_iter().for_each(|size| _ = Job::new(size).succeed());
}
