//! A small training loop on several ranks, against one process that sees all of the data.
//!
//! The model is a logistic regression, worked out on the host. Its weights and gradients go through
//! the GPU, as a framework's would.

use halay::{Op, Result, World};

use crate::bench::Bench;

const FEATURES: usize = 32;
const EXAMPLES_PER_RANK: usize = 32;
const STEPS: usize = 60;

type Example = (Vec<f32>, f32);

pub fn check(world: &World) -> Result<()> {
    let (bench, mut random) = (Bench::new(world), fastrand::Rng::with_seed(7));
    let mut vector = || Vec::from_iter((0..FEATURES).map(|_| random.f32() * 2.0 - 1.0));
    let (truth, starts) = (vector(), Vec::from_iter((0..world.size()).map(|_| vector())));
    let label = |features: Vec<f32>| (features.clone(), f32::from(dot(&truth, &features) > 0.0));
    let all: Vec<_> = (0..EXAMPLES_PER_RANK * world.size()).map(|_| label(vector())).collect();
    let own = &all[world.rank() * EXAMPLES_PER_RANK..][..EXAMPLES_PER_RANK];

    let mut start = bench.up(&starts[world.rank()]);
    world.gpu().broadcast(&mut start, 0)?;
    let (mut weights, mut alone) = (bench.down(&start), starts[0].clone());
    let first_loss = loss(&weights, &all);
    for _ in 0..STEPS {
        let layers = gradient(&weights, own);
        let submit = |(layer, part)| {
            world.submit(format!("{layer}")).gpu().allreduce(bench.up(part), Op::Average)
        };
        let pending = layers.chunks(7).enumerate().map(submit).collect::<Result<Vec<_>, _>>()?;
        let mut mean = Vec::new();
        for layer in pending {
            mean.extend(bench.down(&layer.wait()?));
        }
        descend(&mut weights, &mean);
        let whole = gradient(&alone, &all);
        descend(&mut alone, &whole);
    }

    let gap = weights.iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    let last_loss = loss(&weights, &all);
    assert!(
        gap < 1e-4 && last_loss < first_loss / 4.0,
        "gap {gap}, loss {first_loss} to {last_loss}"
    );
    assert!(world.allgather(&weights)?.parts().all(|theirs| theirs == weights), "the ranks differ");
    if world.rank() == 0 {
        println!(
            "loss {first_loss:.3} to {last_loss:.3}; the weights are within {gap:.1e} of one process's"
        );
    }
    Ok(())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn error(weights: &[f32], (features, label): &Example) -> f32 {
    1.0 / (1.0 + (-dot(weights, features)).exp()) - label
}

fn loss(weights: &[f32], examples: &[Example]) -> f32 {
    let losses = examples.iter().map(|example| -(1.0 - error(weights, example).abs()).ln());
    losses.sum::<f32>() / examples.len() as f32
}

fn gradient(weights: &[f32], examples: &[Example]) -> Vec<f32> {
    let errors: Vec<_> = examples.iter().map(|example| error(weights, example)).collect();
    let slope =
        |at: usize| examples.iter().zip(&errors).map(|((x, _), error)| x[at] * error).sum::<f32>();
    (0..FEATURES).map(|at| slope(at) / examples.len() as f32).collect()
}

fn descend(weights: &mut [f32], gradient: &[f32]) {
    weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= 2.0 * slope);
}
