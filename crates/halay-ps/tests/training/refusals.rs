//! Plans, models and arguments that make no sense.

use halay::{Builder, ErrorKind, Shaped};
use halay_ps::{Mode, Plan, Role, Servers};

use crate::job;

#[test]
fn every_rank_hears_of_a_bad_plan_or_model_and_the_world_goes_on() {
    halay::testing::run(2, |world| {
        let (good, is_odd) = (Plan::new(0.1), world.rank() == 1);
        let refused = |plan: Plan, shapes: &[[usize; 2]], kind, expected| {
            let shaped = |shape: &[usize; 2]| Shaped::new(vec![0.0; shape[0] * shape[1]], shape);
            let error =
                plan.start(world, &mut Vec::from_iter(shapes.iter().map(shaped))).unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(expected), "{error}");
        };
        let (invalid, mismatch) = (ErrorKind::InvalidCall, ErrorKind::Mismatch);
        refused(if is_odd { Plan::new(f32::NAN) } else { good }, &[], invalid, "rate is NaN");
        refused(good.momentum(1.0), &[], invalid, "momentum is 1");
        refused(good.servers(Servers::Dedicated(2)), &[], invalid, "leave no worker");
        refused(good.mode(Mode::Bounded(is_odd.into())), &[], mismatch, "(staleness up to 1,");
        refused(good, &[if is_odd { [3, 2] } else { [2, 3] }], mismatch, "variable 0: [2, 3] on");
        refused(good, &[[1, 1]; 2][world.rank()..], mismatch, "number of variables: 2 on rank 0");
        world.barrier().unwrap();
    });
}

#[test]
fn a_call_that_does_not_fit_changes_nothing() {
    let world = Builder::new().rank(0, 1).init().unwrap();
    let matrix = |shape: [usize; 2]| [Shaped::new([1.0f32; 6], shape)];
    let Ok(Role::Worker(mut worker)) = Plan::new(1.0).start(&world, &mut matrix([2, 3])) else {
        unreachable!()
    };
    let (mut flat, mut again) = ([[9.0f32; 6]], [0.0f32; 6]);
    for (outcome, expected) in [
        (worker.push(&[[0.0; 6]; 2]), "2 gradients for 1 variables"),
        (worker.push(&matrix([3, 2])), "has the shape [3, 2], and the variable [2, 3]"),
        (worker.step(&flat, &mut [[0.0; 5]]), "the value of variable 0 has the shape [5]"),
        (worker.set_learning_rate(-1.0), "rate is -1"),
        (
            worker.step_with(|step| {
                assert!(step.update(1, &[0.0; 6], &mut [0.0f32; 0][..]).is_err());
                step.update(0, &[0.25; 6], &mut flat[0])?;
                step.update(0, &[0.25; 6], &mut again)
            }),
            "in this step already",
        ),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    assert_eq!((flat, worker.updates()), ([[0.75; 6]], 1));
    worker.finish().unwrap();
}

#[test]
fn a_step_that_lacks_a_gradient_fails_by_name() {
    let plan = Plan::new(1.0).servers(Servers::Dedicated(1));
    let (errors, served) = job(
        (&Builder::new(), 2),
        plan,
        |_| vec![vec![0.0]; 2],
        |_, mut worker, mut values| {
            let first =
                worker.step_with(|step| step.update(1, &[1.0], &mut values[1])).unwrap_err();
            assert_eq!(worker.pull(&mut values), Err(first.clone()));
            first
        },
    );
    assert!(errors[0].to_string().contains("ended a step without variable 0"), "{errors:?}");
    assert_eq!(served, [Err(errors[0].clone())]);
}
