//! What a step does with the ranks' gradients.

use candle_core::backprop::GradStore;
use candle_core::{DType, Storage, Tensor};
use candle_nn::{Init, Optimizer, ParamsAdamW, SGD, VarMap};
use halay::testing::run;
use halay::{Compression, Op, Reduction};
use halay_candle::{AdamW, DistributedOptimizer, Error};

use crate::{CPU, assert_says, gradients, model, values, variable};

fn sgd(map: &VarMap) -> DistributedOptimizer<SGD> {
    DistributedOptimizer::new(map, 1.0).unwrap()
}

#[test]
fn variables_of_every_float_type_are_matched_by_name_and_averaged() {
    run(2, |world| {
        let mut types = [DType::F32, DType::F64, DType::F16, DType::BF16, DType::U32];
        types.rotate_left(2 * world.rank());
        let map = VarMap::new();
        for dtype in types {
            map.get((2, 3), dtype.as_str(), Init::Const(8.0), dtype, CPU).unwrap();
        }
        let slopes = [("f32", 1.0), ("f64", 2.0), ("f16", 3.0), ("bf16", 4.0)];
        let own = slopes.map(|(name, slope)| (name, slope * [0.5, 1.5][world.rank()]));
        let mut optimizer = sgd(&map);
        (0..2).for_each(|_| optimizer.step(world, gradients(&map, &own)).unwrap());
        for (name, slope) in slopes {
            assert_eq!(values(&map, name), [8.0 - 2.0 * slope as f32; 6], "{name}");
        }
    });
}

#[test]
fn gradients_are_reduced_where_they_lie_and_travel_together() {
    let address = |tensor: &Tensor| match &*tensor.storage_and_layout().0 {
        Storage::Cpu(storage) => storage.as_slice::<f32>().unwrap().as_ptr(),
        _ => unreachable!(),
    };
    run(2, |world| {
        let names = Vec::from_iter((0..200).map(|layer| format!("layer{layer}")));
        let map = model(&Vec::from_iter(names.iter().map(|name| (&name[..], 9))), 0.0);
        let slopes =
            Vec::from_iter(names.iter().map(|name| (&name[..], 1.0 + world.rank() as f64)));
        let (own, layer) = (gradients(&map, &slopes), variable(&map, "layer7"));
        let before = address(own.get(&layer).unwrap());
        let reduced = sgd(&map).reduce(world, own).unwrap();
        assert_eq!(address(reduced.get(&layer).unwrap()), before);
        assert_eq!(reduced.get(&layer).unwrap().to_vec1::<f32>().unwrap(), [1.5; 9]);
        assert!(world.counters().named_batches < 200, "{:?}", world.counters());
    });
}

#[test]
fn a_missing_gradient_counts_as_zeros_unless_all_ranks_miss_it() {
    run(3, |world| {
        let map = model(&[("expert", 2), ("frozen", 1 << 16)], 1.0);
        let slopes = if world.rank() == 1 { &[("expert", 3.0)][..] } else { &[] };
        sgd(&map).step(world, gradients(&map, slopes)).unwrap();
        assert_eq!(values(&map, "expert"), [0.0; 2]);

        // Zeros would still decay the weights.
        let adamw = DistributedOptimizer::<candle_nn::AdamW>::new(&map, ParamsAdamW::default());
        adamw.unwrap().step(world, gradients(&map, slopes)).unwrap();
        assert_eq!(values(&map, "frozen"), [1.0; 1 << 16]);
        assert!(world.counters().bytes < 1000);
    });
}

#[test]
fn views_and_shared_tensors_are_copied_first() {
    run(2, |world| {
        let names = ["broadcast", "itself", "narrow", "one", "twin"];
        let own = 2.0 + 2.0 * world.rank() as f32;
        let (map, mut store) = (model(&names.map(|name| (name, 2)), own), GradStore::default());
        let (shared, long) =
            (Tensor::new(&[own; 2], CPU).unwrap(), Tensor::new(&[own; 5], CPU).unwrap());
        let tensors = [
            Tensor::new(own, CPU).unwrap().broadcast_as(2).unwrap(),
            variable(&map, "itself").detach(),
            long.narrow(0, 0, 2).unwrap(),
            shared.clone(),
            shared,
        ];
        for (name, tensor) in names.into_iter().zip(tensors) {
            store.insert(&variable(&map, name), tensor);
        }
        sgd(&map).step(world, store).unwrap();
        names.iter().for_each(|name| assert_eq!(values(&map, name), [own - 3.0; 2], "{name}"));
        assert_eq!(long.to_vec1::<f32>().unwrap(), [own; 5]);
    });
}

#[test]
fn a_variable_with_two_names_takes_one_step() {
    run(2, |world| {
        let map = model(&[("embedding", 2)], 0.0);
        let tied = variable(&map, "embedding");
        map.data().lock().unwrap().insert("head".into(), tied);
        sgd(&map).step(world, gradients(&map, &[("head", 1.0)])).unwrap();
        assert_eq!(values(&map, "head"), [-1.0; 2]);
    });
}

#[test]
fn accumulated_passes_are_summed_and_sent_once() {
    run(2, |world| {
        let map = model(&[("a", 1), ("b", 1)], 0.0);
        let mut optimizer = sgd(&map);
        for _pass in 0..1 + 2 * world.rank() {
            optimizer.accumulate(gradients(&map, &[("a", 1.0), ("b", 1.0)])).unwrap();
        }
        assert_eq!(world.counters().named_calls, 0);
        for expected in [-3.0, -4.0] {
            optimizer.step(world, gradients(&map, &[("a", 1.0)])).unwrap();
            assert_eq!([values(&map, "a"), values(&map, "b")], [[expected], [-2.0]]);
        }
    });
}

#[test]
fn compression_rounds_what_travels() {
    run(2, |world| {
        let map = model(&[("w", 3)], 0.0);
        let mut optimizer =
            sgd(&map).reduction(Reduction::new(Op::Sum).compress(Compression::BF16));
        optimizer.step(world, gradients(&map, &[("w", 1.001)])).unwrap();
        assert_eq!(values(&map, "w"), [-2.0; 3]);
    });
}

#[test]
fn an_overlapping_step_gives_the_same_bits() {
    run(2, |world| {
        let lengths = [("a", 1 << 20), ("b", 1 << 20), ("c", 5)];
        let maps = [model(&lengths, 1.0), model(&lengths, 1.0)];
        let mut whole = DistributedOptimizer::<AdamW>::new(&maps[0], Default::default()).unwrap();
        let mut parted = DistributedOptimizer::overlapping(&maps[1], Default::default()).unwrap();
        assert_eq!(parted.inner_mut().count(), 3);
        for (map, optimizer) in maps.iter().zip([&mut whole, &mut parted]) {
            for slope in [0.3, -0.7 * world.rank() as f64] {
                optimizer.set_learning_rate(0.25);
                let slopes = [("a", slope), ("b", slope + 1.0), ("c", -slope)];
                optimizer.step(world, gradients(map, &slopes)).unwrap();
            }
        }
        for (name, _) in lengths {
            assert!(
                values(&maps[0], name) == values(&maps[1], name)
                    && values(&maps[1], name)[0] != 1.0
            );
        }
    });
}

#[test]
fn our_adamw_follows_candles() {
    let (ours, theirs) = (model(&[("w", 2)], 1.0), model(&[("w", 2)], 1.0));
    let params = ParamsAdamW { lr: 0.05, weight_decay: 0.1, eps: 1e-3, ..Default::default() };
    let mut our = AdamW::new(ours.all_vars(), params.clone()).unwrap();
    let mut their = candle_nn::AdamW::new(theirs.all_vars(), params).unwrap();
    for slope in (1..40).map(|step| f64::from(step).sin()) {
        our.step(&gradients(&ours, &[("w", slope)])).unwrap();
        their.step(&gradients(&theirs, &[("w", slope)])).unwrap();
        assert!((values(&ours, "w")[0] - values(&theirs, "w")[0]).abs() < 1e-5);
    }
}

#[test]
fn another_name_or_shape_is_an_error_after_which_steps_go_on() {
    run(2, |world| {
        let map = model(&[("bias", 1), (["fc1", "fc2"][world.rank()], 2)], 0.0);
        let error = sgd(&map).step(world, gradients(&map, &[("bias", 1.0)])).unwrap_err();
        assert_says(error, r#""fc1" is on rank 0, but not on rank 1"#);

        let map = model(&[("a", 2 + world.rank()), ("bias", 1)], 0.0);
        let (mut optimizer, own) = (sgd(&map), gradients(&map, &[("a", 1.0), ("bias", 1.0)]));
        let kept = own.get(&variable(&map, "a")).unwrap().clone();
        let Err(Error::Halay(error)) = optimizer.step(world, own) else { panic!("no mismatch") };
        assert_says(error, r#""a": ranks disagree on the length"#);
        assert_eq!(kept.to_vec1::<f32>().unwrap(), vec![1.0; 2 + world.rank()]);
        optimizer.step(world, gradients(&map, &[("bias", 1.0)])).unwrap();
        assert_eq!(values(&map, "bias"), [-1.0]);
    });
}

#[test]
fn two_models_with_prefixes_step_from_two_threads() {
    run(2, |world| {
        std::thread::scope(|threads| {
            for (prefix, slope) in [("generator.", 1.0), ("critic.", 2.0)] {
                threads.spawn(move || {
                    let map = model(&[("w", 1)], 0.0);
                    let mut optimizer = sgd(&map).prefix(prefix);
                    (0..20).for_each(|_| {
                        optimizer.step(world, gradients(&map, &[("w", slope)])).unwrap()
                    });
                    assert_eq!(values(&map, "w"), [-20.0 * slope as f32]);
                });
            }
        });
    });
}

#[test]
fn steps_go_on_after_a_rank_has_joined() {
    run(2, |world| {
        let map = model(&[("w", 1)], 0.0);
        let mut optimizer = sgd(&map);
        for _step in 0..[1, 3][world.rank()] {
            optimizer.step(world, gradients(&map, &[("w", 2.0)])).unwrap();
        }
        halay_candle::broadcast(world, &map, world.join().unwrap()).unwrap();
        assert_eq!(values(&map, "w"), [-4.0]);
    });
}
