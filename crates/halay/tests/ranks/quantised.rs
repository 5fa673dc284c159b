//! Quantised reductions, on threads that take themselves to be on several hosts.

use halay::{Builder, Compression, Element, ErrorKind, Op, Reduction, World, bf16, f16};

const WIDTHS: [(Compression, f64); 2] = [(Compression::Int8, 120.0), (Compression::Int4, 6.8)];
const LAYOUTS: [&[usize]; 5] =
    [&[0, 1], &[0, 1, 2], &[0, 0, 2, 2], &[0, 1, 0, 3, 0], &[0, 1, 0, 1]];

fn on_hosts<R: Send>(hosts: &[usize], work: impl Fn(&World) -> R + Sync) -> Vec<R> {
    halay::testing::run_with(&Builder::new().simulate_hosts(hosts), hosts.len(), work)
}

fn sum_as(compression: Compression) -> Reduction {
    Reduction::new(Op::Sum).compress(compression)
}

fn noise(seed: u64, rank: usize, length: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed << 8 | rank as u64);
    (0..length).map(|_| random.f32() - 0.5).collect()
}

/// Stretches of noise, outliers, zeros, subnormals and huge values.
fn awkward(seed: u64, rank: usize, length: usize) -> Vec<f32> {
    let change = |(index, value): (usize, f32)| match index / 300 % 6 {
        0 if value > 0.49 => 1e6 * value,
        1 => 0.0,
        2 => 1e-40 * value,
        3 => 1e36 * value,
        4 if rank > 0 => 0.0,
        _ => value,
    };
    noise(seed, rank, length).into_iter().enumerate().map(change).collect()
}

/// For each element: the exact sum, and the sum over the ranks of the greatest magnitude near it.
fn exact(inputs: impl Iterator<Item = Vec<f32>>) -> Vec<(f64, f64)> {
    let mut sums = Vec::new();
    for input in inputs {
        sums.resize(input.len(), (0.0, 0.0));
        let greatest = Vec::from_iter(
            input.chunks(64).map(|block| block.iter().fold(0f32, |a, b| a.max(b.abs()))),
        );
        for (index, (sum, size)) in sums.iter_mut().enumerate() {
            let near =
                &greatest[(index / 64).saturating_sub(1)..greatest.len().min(index / 64 + 2)];
            *sum += f64::from(input[index]);
            *size += f64::from(near.iter().copied().fold(0.0, f32::max));
        }
    }
    sums
}

#[track_caller]
fn assert_within(got: &[f32], exact: &[(f64, f64)], share: f64) {
    assert_eq!(got.len(), exact.len());
    for (index, (&got, &(sum, size))) in got.iter().zip(exact).enumerate() {
        let allowed = if size == 0.0 { 0.0 } else { size * share + 1e-37 };
        assert!(
            (f64::from(got) - sum).abs() <= allowed,
            "element {index}: {got} for {sum} of {size}"
        );
    }
}

fn named(world: &World, name: &str, input: Vec<f32>, how: Reduction) -> Vec<f32> {
    world.submit(name).allreduce(input, how).unwrap().wait().unwrap()
}

#[test]
fn awkward_values_keep_the_bound_and_all_ranks_get_the_same() {
    for (seed, hosts) in (0..).zip(LAYOUTS) {
        let mut random = fastrand::Rng::with_seed(seed);
        let lengths = [4097, random.usize(4098..9000), random.usize(270_000..600_000)];
        for (length, (compression, levels)) in
            lengths.into_iter().flat_map(|n| WIDTHS.map(|it| (n, it)))
        {
            let sums = exact((0..hosts.len()).map(|rank| awkward(seed, rank, length)));
            let results = on_hosts(hosts, |world| {
                let mut values = awkward(seed, world.rank(), length);
                let share: Vec<f32> = world.reduce_scatter(&values, sum_as(compression)).unwrap();
                world.allreduce(&mut values, sum_as(compression)).unwrap();
                (values, share)
            });
            assert!(results.iter().all(|result| result.0 == results[0].0));
            assert_within(&results[0].0, &sums, 1.0 / levels);
            assert!(
                results[0]
                    .0
                    .iter()
                    .zip(&sums)
                    .any(|(&got, (sum, size))| (f64::from(got) - sum).abs() > size / levels / 10.0)
            );
            let shares = Vec::from_iter(results.into_iter().flat_map(|result| result.1));
            assert_within(&shares, &sums, 0.5 / levels);
        }
    }
}

#[test]
fn many_windows_and_many_ranks_keep_the_bound() {
    for (hosts, length) in
        [(vec![0, 0, 2], 5_000_001), (vec![0, 1], 11_000_000), ((0..19).collect(), 9001)]
    {
        let sums = exact((0..hosts.len()).map(|rank| noise(1, rank, length)));
        let results = on_hosts(&hosts, |world| {
            named(world, "big", noise(1, world.rank(), length), sum_as(Compression::Int8))
        });
        assert!(results.iter().all(|result| *result == results[0]));
        assert_within(&results[0], &sums, 1.0 / 120.0);
    }
}

#[test]
fn halves_are_summed_in_f32_and_scaled() {
    fn check<T: Element + Into<f32> + Default>(narrow: fn(f32) -> T, roundoff: f64) {
        let input =
            |rank| Vec::from_iter(noise(2, rank, 5000).iter().map(|x| narrow(6e4 * (x + 0.5))));
        let how = Reduction::new(Op::Average).prescale(4.0).postscale(0.125);
        let results = on_hosts(&[0, 0, 2, 2], |world| {
            let mut values = input(world.rank());
            world.allreduce(&mut values, how.compress(Compression::Int8)).unwrap();
            Vec::from_iter(values.into_iter().map(|value| 8.0 * value.into()))
        });
        let sums = exact((0..4).map(|rank| input(rank).into_iter().map(Into::into).collect()));
        assert_within(&results[3], &sums, 1.0 / 120.0 + roundoff);
    }
    check(f16::from_f32, 5e-4);
    check(bf16::from_f32, 4e-3);
}

#[test]
fn one_host_small_tensors_and_other_types_lose_nothing() {
    for (hosts, length) in [([0, 0, 0], 50_000), ([0, 1, 2], 4096)] {
        on_hosts(&hosts, |world| {
            let input = || noise(3, world.rank(), length);
            let plain = named(world, "plain", input(), Op::Sum.into());
            assert!(named(world, "quantised", input(), sum_as(Compression::Int4)) == plain);
            let mut wide = Vec::from_iter((0..9000).map(f64::from));
            world.allreduce(&mut wide, sum_as(Compression::Int4)).unwrap();
            assert!(wide.into_iter().eq((0..9000).map(|n| f64::from(3 * n))));
        });
    }
}

#[test]
fn ranks_of_one_host_combine_exactly_first() {
    on_hosts(&[0, 0, 2], |world| {
        let (huge, small) = (noise(4, 0, 9000), (0..9000).map(|n| (n % 15 - 7) as f32));
        let mut values = match world.rank() {
            2 => small.clone().collect(),
            rank => Vec::from_iter(huge.iter().map(|x| x * [1e9, -1e9][rank])),
        };
        world.allreduce(&mut values, sum_as(Compression::Int4)).unwrap();
        assert!(values.into_iter().eq(small));
    });
}

#[test]
fn fusion_changes_no_bit() {
    let run = |fusion_bytes: usize| {
        let builder =
            Builder::new().simulate_hosts(&[0, 0, 2, 3]).set("HALAY_FUSION_BYTES", fusion_bytes);
        halay::testing::run_with(&builder, 4, |world| {
            let mut tensors =
                [7, 5000, 0, 300_001, 4097, 70_000].map(|n| noise(5, world.rank(), n));
            let how = Reduction::new(Op::Average).compress(Compression::Int4);
            for _ in 0..3 {
                let submit = |(name, tensor): (usize, &mut Vec<f32>)| {
                    world.submit(name.to_string()).allreduce(std::mem::take(tensor), how).unwrap()
                };
                let pending = Vec::from_iter(tensors.iter_mut().enumerate().map(submit));
                tensors
                    .iter_mut()
                    .zip(pending)
                    .for_each(|(tensor, it)| *tensor = it.wait().unwrap());
            }
            tensors
        })
    };
    assert!(run(0) == run(64 << 20));
}

#[test]
fn a_small_tensor_in_a_group_stays_exact() {
    on_hosts(&[0, 0, 2], |world| {
        let small = Vec::from_iter((0..100).map(|n| (n * n) as f32));
        let group = vec![noise(6, world.rank(), 5000), small.clone()];
        let pending = world.submit("group").grouped_allreduce(group, sum_as(Compression::Int4));
        assert!(
            pending.unwrap().wait().unwrap()[1].iter().copied().eq(small.iter().map(|x| 3.0 * x))
        );
    });
}

#[test]
fn over_a_thousand_steps_the_results_add_up_to_the_exact_sum() {
    const LENGTH: usize = 4200;
    // With no feedback, the constant part would be rounded the same way each time.
    let input = |step: u64, rank| {
        let pairs = awkward(0, rank, LENGTH).into_iter().zip(awkward(step % 7, rank, LENGTH));
        Vec::from_iter(pairs.map(|(constant, varying)| constant + 0.01 * varying))
    };
    for (hosts, (compression, levels)) in [&[0, 1, 2][..], &[0, 0, 2]].into_iter().zip(WIDTHS) {
        let totals = on_hosts(hosts, |world| {
            let inputs = Vec::from_iter((0..7).map(|step| input(step, world.rank())));
            let (mut whole, mut share) = (vec![0f64; LENGTH], vec![0f64; LENGTH / 3]);
            for values in inputs.iter().cycle().take(1001) {
                let scattering =
                    world.submit("share").reduce_scatter(values.clone(), sum_as(compression));
                let result = named(world, "whole", values.clone(), sum_as(compression));
                whole.iter_mut().zip(result).for_each(|(total, x)| *total += f64::from(x));
                let result = scattering.unwrap().wait().unwrap().1;
                share.iter_mut().zip(result).for_each(|(total, x)| *total += f64::from(x));
            }
            (whole, share)
        });
        let steps = Vec::from_iter((0..7).map(|step| exact((0..3).map(|rank| input(step, rank)))));
        let shares = totals.iter().flat_map(|total| &total.1);
        for (index, (whole, share)) in totals[0].0.iter().zip(shares).enumerate() {
            let sum: f64 = steps.iter().map(|step| 143.0 * step[index].0).sum();
            let size = steps.iter().map(|step| step[index].1).fold(0.0, f64::max);
            let allowed = 1.1 * size / levels + 1e-37;
            assert!((whole - sum).abs() <= allowed && (share - sum).abs() <= allowed, "{index}");
        }
    }
}

#[test]
fn what_is_not_finite_reaches_every_rank_and_no_later_step() {
    on_hosts(&[0, 0, 2, 3], |world| {
        let sums = exact((0..4).map(|rank| noise(7, rank, 5000)));
        for (step, flaw) in
            (0..8).zip([f32::INFINITY, f32::NAN, f32::NEG_INFINITY].into_iter().cycle())
        {
            let (mut values, place) = (noise(7, world.rank(), 5000), 700 * step + 99);
            values[place] = if world.rank() == step % 4 { flaw } else { values[place] };
            assert!(named(world, "g", values, sum_as(Compression::Int8))[place].is_nan());
            let next = named(world, "g", noise(7, world.rank(), 5000), sum_as(Compression::Int8));
            assert_within(&next, &sums, 3.0 / 120.0);
        }
    });
}

#[test]
fn a_change_of_loss_scale_or_shape_leaves_nothing_behind() {
    on_hosts(&[0, 1, 2], |world| {
        let how = sum_as(Compression::Int4);
        let input = |scale: f32, rank, length| {
            Vec::from_iter(noise(8, rank, length).iter().map(|x| x * scale))
        };
        for (scale, length) in
            [(65536.0, 6000), (32768.0, 6000), (1.0, 6000), (4.0, 5000), (1.0, 9000)]
        {
            let (sums, mut mean) =
                (exact((0..3).map(|rank| input(scale, rank, length))), vec![0.0; length]);
            for _ in 0..50 {
                let result = named(world, "g", input(scale, world.rank(), length), how);
                assert_within(&result, &sums, 3.0 / 6.8);
                mean.iter_mut().zip(result).for_each(|(mean, x)| *mean += x / 50.0);
            }
            assert_within(&mean, &sums, 4.0 / 6.8 / 50.0);
        }
    });
}

#[test]
fn a_rank_that_has_joined_keeps_up_the_feedback_of_its_blocks() {
    on_hosts(&[0, 1, 1], |world| {
        let (sums, mut mean) = (exact((0..2).map(|rank| noise(9, rank, 6000))), vec![0.0; 6000]);
        if world.rank() < 2 {
            for _ in 0..100 {
                let result =
                    named(world, "g", noise(9, world.rank(), 6000), sum_as(Compression::Int4));
                mean.iter_mut().zip(result).for_each(|(mean, x)| *mean += x / 100.0);
            }
            assert_within(&mean, &sums, 1.1 / 6.8 / 100.0);
        }
        world.join().unwrap();
    });
}

#[test]
fn other_operations_are_refused_and_ranks_must_agree() {
    on_hosts(&[0, 1], |world| {
        let mut values = vec![1f32; 5000];
        let maximum =
            world.allreduce(&mut values, Reduction::new(Op::Max).compress(Compression::Int8));
        for refusal in [maximum, world.reduce(&mut values, sum_as(Compression::Int8), 0)] {
            assert!(refusal.unwrap_err().to_string().contains("only to a sum or average"));
        }
        let error = world.allreduce(&mut values, sum_as(WIDTHS[world.rank()].0)).unwrap_err();
        assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("compression"));
    });
}
