//! What a step does with the ranks' gradients.

use burn::module::Param;
use burn::optim::{AdamWConfig, GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use burn::tensor::DType;
use halay::testing::run;
use halay::{Compression, Op, Reduction};
use halay_burn::Replica;

use crate::{Model, assert_says, device, model, sgd};

#[test]
fn parameters_of_every_float_type_are_averaged_whatever_their_ids() {
    run(2, |world| {
        let layer = |dtype| Param::from_tensor(Tensor::full([3], 8, (&device(), dtype)));
        let types = [DType::F32, DType::F64, DType::F16, DType::BF16];
        let mut replica = sgd(Model { layers: types.map(layer).into() });
        let slopes =
            [0, 1, 2, 3].map(|layer| (layer, (1 + layer) as f32 * [0.5, 1.5][world.rank()]));
        for _step in 0..2 {
            replica.step(world, 1.0, replica.module.gradients(&slopes)).unwrap();
        }
        for (layer, expected) in [6.0, 4.0, 2.0, 0.0].into_iter().enumerate() {
            assert_eq!(replica.module.values(layer), [expected; 3]);
            assert_eq!(replica.module.layers[layer].dtype(), types[layer]);
        }
    });
}

#[test]
fn gradients_are_reduced_where_they_lie_and_travel_together() {
    run(2, |world| {
        let (replica, mut own) = (sgd(model(&[64; 200], 0.0)), GradientsParams::new());
        let mut before = std::ptr::null();
        for layer in &replica.module.layers {
            let gradient = TensorData::new(vec![1.0 + world.rank() as f32; 64], [64]);
            before = gradient.as_bytes().as_ptr();
            own.register(layer.id, Tensor::<1>::from_data(gradient, &Device::flex()));
        }
        let mut reduced = replica.reduce(world, own).unwrap();
        let last = reduced.remove::<1>(replica.module.layers[199].id).unwrap().into_data();
        assert_eq!(
            (last.as_bytes().as_ptr(), last.as_slice().unwrap()),
            (before, &[1.5f32; 64][..])
        );
        assert!(world.counters().named_batches < 200, "{:?}", world.counters());
    });
}

#[test]
fn a_missing_gradient_counts_as_zeros_unless_all_ranks_miss_it() {
    run(3, |world| {
        let slopes = if world.rank() == 1 { &[(0, 3.0)][..] } else { &[] };
        let mut replica = sgd(model(&[2, 1 << 16], 1.0));
        replica.step(world, 1.0, replica.module.gradients(slopes)).unwrap();
        assert_eq!(replica.module.values(0), [0.0; 2]);

        // Zeros would still decay the weights.
        replica.optimizer = AdamWConfig::new().with_weight_decay(0.5).init();
        replica.step(world, 1.0, replica.module.gradients(slopes)).unwrap();
        assert_eq!(replica.module.values(1), [1.0; 1 << 16]);
        assert!(world.counters().bytes < 1000);
    });
}

#[test]
fn a_parameter_at_two_paths_is_reduced_once() {
    run(2, |world| {
        let tied = model(&[2], 0.0).layers.remove(0);
        let replica = sgd(Model { layers: vec![tied.clone(), tied.clone()] });
        let own = replica.module.gradients(&[(1, 4.0)][..world.rank()]);
        let reduced = replica.reduce(world, own).unwrap().remove::<1>(tied.id).unwrap();
        assert_eq!(crate::values(reduced), [2.0; 2]);
    });
}

#[test]
fn accumulated_gradients_are_compressed_and_summed() {
    run(2, |world| {
        let how = Reduction::new(Op::Sum).compress(Compression::BF16);
        let (mut replica, mut sum) =
            (sgd(model(&[3], 0.0)).reduction(how), GradientsAccumulator::new());
        for _pass in 0..1 + world.rank() {
            sum.accumulate(&replica.module, replica.module.gradients(&[(0, 1.001)]));
        }
        replica.step(world, 1.0, sum.grads()).unwrap();
        assert_eq!(replica.module.values(0), [-3.0; 3]);
    });
}

#[test]
fn a_step_in_parts_gives_the_bits_of_a_whole_one() {
    run(2, |world| {
        let adamw = || Replica::new(model(&[1 << 20, 1 << 20, 5], 1.0), AdamWConfig::new().init());
        let (mut whole, mut parted) = (adamw(), adamw());
        for slope in [0.3, -0.7 * world.rank() as f32] {
            let slopes = [(0, slope), (1, slope + 1.0), (2, -slope)];
            parted.step(world, 0.25, parted.module.gradients(&slopes)).unwrap();
            let reduced = whole.reduce(world, whole.module.gradients(&slopes)).unwrap();
            whole.module = whole.optimizer.step(0.25, whole.module, reduced);
        }
        for layer in 0..3 {
            let values = parted.module.values(layer);
            assert!(values == whole.module.values(layer) && values[0] != 1.0);
        }
    });
}

#[test]
fn another_path_or_shape_is_an_error_after_which_steps_go_on() {
    run(2, |world| {
        let mut deeper = sgd(model(&[1, 1][..1 + world.rank()], 0.0));
        let error = deeper.step(world, 1.0, deeper.module.gradients(&[(0, 1.0)])).unwrap_err();
        assert_says(error, r#""layers.1" is on rank 1, but not on rank 0"#);

        let mut wider = sgd(model(&[2 + world.rank(), 1], 0.0)).prefix("g.");
        let error = wider.step(world, 1.0, wider.module.gradients(&[(0, 1.0), (1, 1.0)]));
        assert_says(error.unwrap_err(), r#""g.layers.0": ranks disagree on the length"#);
        wider.step(world, 1.0, wider.module.gradients(&[(1, 1.0)])).unwrap();
        assert_eq!(wider.module.values(1), [-1.0]);
    });
}
