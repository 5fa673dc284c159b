//! Broadcasting, checking and restoring.

use std::collections::BTreeMap;

use burn::module::{Param, ParamId};
use burn::nn::{BatchNormConfig, Linear, LinearConfig, LinearLayout};
use burn::optim::{AdamConfig, GradientsParams, RmsPropConfig};
use burn::prelude::*;
use halay::checkpoint::{Snapshot, State};
use halay::testing::run;
use halay::training::{broadcast, check_replicas};
use halay_burn::Replica;

use crate::{Model, assert_says, device, model, sgd, values};

fn adam(value: f32) -> Replica<Model> {
    Replica::new(model(&[2], value), AdamConfig::new().init())
}

fn step_alone(replica: &mut Replica<Model>, slope: f32) {
    let gradients = replica.module.gradients(&[(0, slope)]);
    replica.module = replica.optimizer.step(0.5, replica.module.clone(), gradients);
}

fn saved(state: &impl State) -> Snapshot {
    let mut snapshot = Snapshot::default();
    state.save(&mut snapshot).unwrap();
    snapshot
}

#[derive(Module, Debug)]
struct Mixed {
    transposed: Linear,
    frozen: Linear,
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
}

#[test]
fn a_broadcast_carries_every_kind_and_keeps_ids_and_what_is_trained() {
    let weights = run(2, |world| {
        let mut replica = sgd(Mixed {
            transposed: LinearConfig::new(2, 3).with_layout(LinearLayout::Col).init(&device()),
            frozen: LinearConfig::new(3, 1).init(&device()).no_grad(),
            counts: Param::initialized(
                ParamId::new(),
                Tensor::from_data([world.rank() as i32], &device()),
            ),
            mask: Param::initialized(
                ParamId::new(),
                Tensor::from_data([world.rank() == 1], &device()),
            ),
        });
        let id = replica.module.transposed.weight.id;
        assert_says(check_replicas(world, &replica).unwrap_err(), r#""counts" differs"#);
        broadcast(world, &mut replica, 1).unwrap();
        check_replicas(world, &replica).unwrap();

        let Mixed { transposed, frozen, counts, mask } = &replica.module;
        assert_eq!((transposed.weight.id, counts.val().into_scalar::<i64>()), (id, 1));
        assert!(mask.val().into_scalar::<bool>());
        let loss = frozen.forward(transposed.forward(Tensor::<2>::ones([1, 2], &device()))).sum();
        assert_eq!(GradientsParams::from_grads(loss.backward(), &replica.module).len(), 2);
        values(transposed.weight.val())
    });
    assert_eq!(weights[0], weights[1]);
}

#[test]
fn a_fresh_rank_takes_over_the_moments() {
    let ends = run(2, |world| {
        let mut own = adam(world.rank() as f32);
        if world.rank() == 0 {
            [1.0, -3.0].into_iter().for_each(|slope| step_alone(&mut own, slope));
        }
        broadcast(world, &mut own, 0).unwrap();
        own.step(world, 0.5, own.module.gradients(&[(0, 0.5)])).unwrap();
        check_replicas(world, &own).unwrap();
        own.module.values(0)
    });
    let mut alone = adam(0.0);
    [1.0, -3.0, 0.5].into_iter().for_each(|slope| step_alone(&mut alone, slope));
    assert_eq!(ends, [alone.module.values(0), alone.module.values(0)]);
}

#[test]
fn a_batch_norms_last_update_is_saved_and_does_not_outlast_a_restore() {
    let mut replica = sgd(BatchNormConfig::new(1).with_momentum(1.0).init(&device()));
    let see = |replica: &Replica<burn::nn::BatchNorm>, mean: f32| {
        drop(replica.module.forward(Tensor::<3>::full([2, 1, 1], mean, &device())));
    };
    see(&replica, 3.0);
    let commit = saved(&replica);
    see(&replica, 9.0);
    replica.restore(&commit).unwrap();
    assert_eq!(values(replica.module.running_mean.value_sync()), [3.0]);
}

#[test]
fn another_model_or_optimizer_is_refused_and_changes_nothing() {
    let mut trained = adam(1.0);
    step_alone(&mut trained, 1.0);
    let rms_prop = Replica::new(model(&[2], 7.0), RmsPropConfig::new().init());
    for (mut other, expected) in [
        (sgd(model(&[3], 7.0)), r#""layers.0" is f32 [2] in the saved state, and f32 [3] in"#),
        (sgd(model(&[2, 1], 7.0)), r#""layers.1" is absent in the saved state"#),
        (rms_prop, "another kind of optimizer"),
    ] {
        assert_says(other.restore(&saved(&trained)).unwrap_err(), expected);
        assert_eq!(other.module.values(0)[0], 7.0);
    }
}

#[test]
fn a_state_in_layout_1_is_restored() {
    #[derive(serde::Serialize)]
    struct Kept<S, T> {
        scalars: S,
        tensors: T,
    }
    let (mut saved, number) = (Snapshot::default(), |value: u64| BTreeMap::from([("UInt", value)]));
    let bytes = |value: f32| [value.to_le_bytes(); 2].concat();
    let kept = Kept {
        scalars: BTreeMap::from([("__rank", number(1)), ("momentum.time", number(1_000_000))]),
        tensors: BTreeMap::from(
            ["momentum.moment_1", "momentum.moment_2"].map(|role| (role, ("F32", [2]))),
        ),
    };
    saved.put_value("layout version", &1).unwrap();
    saved.put_value("tensor index", &BTreeMap::from([("layers.0", "f32 [2]")])).unwrap();
    saved.put_value("optimizer index", &BTreeMap::from([("layers.0", kept)])).unwrap();
    saved.put("layers.0", &bytes(5.0)).unwrap();
    saved.put("layers.0:momentum.moment_1", &bytes(-2.0)).unwrap();
    saved.put("layers.0:momentum.moment_2", &bytes(4.0)).unwrap();

    let mut replica = adam(0.0);
    replica.restore(&saved).unwrap();
    // The first moment becomes -1.6 and the second stays 4, so the weight rises by 0.5 × 1.6 / 2.
    step_alone(&mut replica, 2.0);
    assert!((replica.module.values(0)[0] - 5.4).abs() < 1e-4, "{:?}", replica.module.values(0));
}
