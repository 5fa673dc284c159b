//! Broadcasting, checking and restoring.

use candle_core::DType;
use candle_nn::{Init, SGD, VarMap};
use halay::checkpoint::{Snapshot, State};
use halay::testing::run;
use halay::training::{self, check_replicas};
use halay_candle::{AdamW, DistributedOptimizer, Variables, broadcast};

use crate::{CPU, assert_says, gradients, model, values};

fn adamw(value: f32) -> (VarMap, DistributedOptimizer<AdamW>) {
    let map = model(&[("w", 2)], value);
    let optimizer = DistributedOptimizer::new(&map, Default::default()).unwrap();
    (map, optimizer)
}

fn step_alone((map, optimizer): &mut (VarMap, DistributedOptimizer<AdamW>), slope: f64) {
    optimizer.apply(&gradients(map, &[("w", slope)])).unwrap();
}

#[test]
fn a_broadcast_reaches_the_tensors_that_the_model_holds() {
    run(3, |world| {
        let (map, own) = (VarMap::new(), Init::Const(world.rank() as f64));
        let types =
            [DType::U8, DType::U32, DType::I64, DType::BF16, DType::F16, DType::F32, DType::F64];
        let held = types.map(|dtype| map.get((1, 2), dtype.as_str(), own, dtype, CPU).unwrap());
        assert_says(check_replicas(world, &Variables::new(&map)).unwrap_err(), r#""bf16" differs"#);
        broadcast(world, &map, 2).unwrap();
        check_replicas(world, &Variables::new(&map)).unwrap();
        for tensor in held {
            assert_eq!(tensor.to_dtype(DType::F32).unwrap().to_vec2::<f32>().unwrap(), [[2.0; 2]]);
        }
    });
}

#[test]
fn a_broadcast_to_another_model_fails_everywhere_and_changes_nothing() {
    for (other, expected) in [
        (&[("a", 1), ("w", 3)][..], r#""w" is f32 [2] in the saved state, and f32 [3] in this"#),
        (&[("a", 1)], r#""w" is f32 [2] in the saved state, and absent"#),
        (&[("a", 1), ("w", 2), ("x", 1)], r#""x" is absent in the saved state"#),
    ] {
        run(2, |world| {
            let map = model([&[("a", 1), ("w", 2)], other][world.rank()], world.rank() as f32);
            assert_says(broadcast(world, &map, 0).unwrap_err(), expected);
            assert_eq!(values(&map, "a"), [world.rank() as f32]);
        });
    }
}

#[test]
fn a_fresh_rank_takes_over_the_moments_and_the_rate() {
    let ends = run(2, |world| {
        let mut own = adamw(world.rank() as f32);
        if world.rank() == 0 {
            own.1.set_learning_rate(0.5);
            [1.0, -3.0].into_iter().for_each(|slope| step_alone(&mut own, slope));
        } else {
            own.1.accumulate(gradients(&own.0, &[("w", 1e6)])).unwrap();
        }
        training::broadcast(world, &mut own.1, 0).unwrap();
        own.1.step(world, gradients(&own.0, &[("w", 0.5)])).unwrap();
        values(&own.0, "w")
    });
    let mut alone = adamw(0.0);
    alone.1.set_learning_rate(0.5);
    [1.0, -3.0, 0.5].into_iter().for_each(|slope| step_alone(&mut alone, slope));
    assert_eq!(ends, [values(&alone.0, "w"), values(&alone.0, "w")]);
}

#[test]
fn a_safetensors_file_resumes_the_optimizer_and_loads_into_the_bare_model() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut first, mut resumed) = (folder.path().join("save"), adamw(1.0), adamw(9.0));
    step_alone(&mut first, 2.0);
    first.1.state().save(&path).unwrap();

    let mut bare = model(&[("w", 2)], 0.0);
    bare.load(&path).unwrap();
    assert_eq!(values(&bare, "w"), values(&first.0, "w"));
    resumed.1.state().load(&path).unwrap();
    [&mut first, &mut resumed].into_iter().for_each(|run| step_alone(run, -1.0));
    assert_eq!(values(&resumed.0, "w"), values(&first.0, "w"));
}

#[test]
fn a_state_in_layout_1_is_restored_and_a_later_layout_is_refused() {
    let saved = |version: u32| {
        let mut saved = Snapshot::default();
        saved.put_value("g.layout version", &version).unwrap();
        let index = std::collections::BTreeMap::from([("w", "f32 [2]")]);
        saved.put_value("g.tensor index", &index).unwrap();
        saved.put_value("g.learning rate", &0.5).unwrap();
        saved.put("g.w", &[1f32, 2.0]).unwrap();
        saved
    };
    let map = model(&[("w", 2)], 0.0);
    let mut optimizer = DistributedOptimizer::<SGD>::new(&map, 1.0).unwrap().prefix("g.");
    assert_says(optimizer.restore(&saved(2)).unwrap_err(), "layout 2");
    optimizer.restore(&saved(1)).unwrap();
    assert_eq!((values(&map, "w"), optimizer.learning_rate()), (vec![1.0, 2.0], 0.5));
    let kept = adamw(0.0).1.state().data().lock().unwrap().keys().cloned().collect::<Vec<_>>();
    for name in ["w", "w:first_moment", "w:second_moment", "w:steps"] {
        assert!(kept.iter().any(|kept| kept == name), "{kept:?}");
    }
}
