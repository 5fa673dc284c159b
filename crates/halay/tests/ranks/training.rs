//! The helpers of a training loop.

use halay::ErrorKind;
use halay::checkpoint::Snapshot;
use halay::training::{Metrics, Sampler, adapter, broadcast, check_replicas};

use crate::job::{Job, as_rank, assert_says};

fn state(weights: &[f32]) -> Snapshot {
    let mut state = Snapshot::default();
    state.put("bias", &[f32::NAN]).unwrap();
    state.put("weights", weights).unwrap();
    state
}

#[test]
fn one_changed_bit_or_a_missing_entry_is_named_on_all_ranks() {
    as_rank(|| {
        let world = halay::init().unwrap();
        check_replicas(&world, &state(&[0.0])).unwrap();

        let mut own = state(&[1.0, if world.rank() == 2 { -0.0 } else { 0.0 }]);
        let error = check_replicas(&world, &own).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(2)));
        assert_says(error, r#""weights" differs from rank 0's on rank 2 ("#);

        if world.rank() == 0 {
            own.put_value("step", &1).unwrap();
        }
        let error = check_replicas(&world, &own).unwrap_err();
        assert_says(error, r#""step" differs from rank 0's on ranks 1"#);

        broadcast(&world, &mut own, 2).unwrap();
        check_replicas(&world, &own).unwrap();
        assert!(own.tensor::<f32>("weights").unwrap()[1].is_sign_negative());
    });
    Job::new(3).succeed();
}

#[test]
fn a_state_that_does_not_fit_one_rank_fails_the_broadcast_on_all() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut sampler = Sampler::in_order([10, 10, 11][world.rank()]);
        let error = broadcast(&world, &mut sampler, 0).unwrap_err();
        assert_eq!(error.rank(), Some(2));
        assert_says(error, "saved with 10 examples, and has 11");
        assert_eq!(broadcast(&world, &mut sampler, 3).unwrap_err().kind(), ErrorKind::InvalidCall);
        world.barrier().unwrap();
    });
    Job::new(3).succeed();
}

#[test]
fn metrics_need_not_be_on_every_rank() {
    as_rank(|| {
        let (world, mut metrics) = (halay::init().unwrap(), Metrics::default());
        match world.rank() {
            0 => metrics.add("loss", f64::NAN, 0),
            1 => [1.0, 2.0].into_iter().for_each(|mean| metrics.add("loss", mean, 3)),
            _ => ["loss", "accuracy"].into_iter().for_each(|name| metrics.add(name, 0.5, 2)),
        }
        let means = Vec::from_iter(metrics.average(&world).unwrap());
        assert_eq!(means, [("accuracy".into(), 0.5), ("loss".into(), 1.25)]);
        assert!(metrics.average(&world).unwrap().is_empty());
    });
    Job::new(3).succeed();
}

#[test]
fn a_roll_call_finds_the_gradients_and_refuses_other_names() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let is_last = world.rank() == 2;
        let own = [("a", true), ("b", is_last), ("c", false)];
        let renamed = [own[0], own[1], (if is_last { "d" } else { "c" }, true)];
        for unlike in [&renamed[..], &own[..if is_last { 2 } else { 3 }]] {
            let error = adapter::roll_call(&world, "", unlike).unwrap_err();
            assert_says(&error, r#""c" is on ranks 0"#);
            assert_says(&error, "but not on rank 2;");
        }
        assert_eq!(adapter::roll_call(&world, "", &own).unwrap(), [true, true, false]);
    });
    Job::new(3).succeed();
}
