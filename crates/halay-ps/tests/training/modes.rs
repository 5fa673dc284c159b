//! What each mode computes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;

use halay::{Builder, Op};
use halay_ps::{Mode, Plan, Servers};

use crate::{Variables, filled, job, links, noise};

const RATE: f32 = 0.1;
const STEPS: usize = 3;

/// It depends on the values, so a wrong pull shows too.
fn gradients(values: &Variables, worker: usize, step: usize) -> Variables {
    let mut gradients = noise(100 + worker * STEPS + step);
    gradients.iter_mut().flatten().zip(values.iter().flatten()).for_each(|(g, value)| *g += value);
    gradients
}

fn trained_by_allreduce(momentum: f32) -> Vec<f32> {
    let mut models = halay::testing::run(3, |world| {
        let (mut values, mut velocities) = (noise(0), filled(0.0).concat());
        for step in 0..STEPS {
            let mut mean = gradients(&values, world.rank(), step).concat();
            world.allreduce(&mut mean, Op::Average).unwrap();
            for ((value, velocity), mean) in
                values.iter_mut().flatten().zip(&mut velocities).zip(mean)
            {
                *velocity = momentum * *velocity + mean;
                *value -= RATE * *velocity;
            }
        }
        values.concat()
    });
    models.remove(0)
}

#[test]
fn synchronous_training_matches_allreduce_with_the_same_bits_in_every_layout() {
    let [shm, tcp, striped, choppy] = links();
    for momentum in [0.0, 0.9] {
        let mut models = Vec::new();
        for (links, size, servers) in [
            (&shm, 5, Servers::Dedicated(2)),
            (&shm, 3, Servers::Auto),
            (&tcp, 3, Servers::Shared(2)),
            (&striped, 4, Servers::Dedicated(1)),
            (&choppy, 3, Servers::Shared(1)),
        ] {
            let plan = Plan::new(RATE).momentum(momentum).servers(servers);
            let (trained, served) = job((links, size), plan, noise, |_, mut worker, mut values| {
                for step in 0..STEPS {
                    let gradients = gradients(&values, worker.index(), step);
                    if step == worker.index() {
                        worker.push(&gradients).and_then(|()| worker.pull(&mut values)).unwrap();
                    } else {
                        worker.step(&gradients, &mut values).unwrap();
                    }
                    assert_eq!(worker.updates(), step as u64 + 1);
                }
                worker.finish().map(|()| values.concat()).unwrap()
            });
            assert!(served.into_iter().all(|report| report.unwrap().updates == STEPS as u64));
            models.extend(trained);
        }
        assert!(models.len() == 15 && models.iter().all(|model| *model == models[0]));
        let errors = trained_by_allreduce(momentum).into_iter().zip(&models[0]);
        assert!(errors.map(|(theirs, ours)| (theirs - ours).abs()).all(|error| error < 1e-6));
    }
}

#[test]
fn the_mean_is_of_those_that_have_not_finished_at_the_rate_of_the_first() {
    let zeros = |_| filled(0.0);
    let (models, _) =
        job((&Builder::new(), 3), Plan::new(1.0), zeros, |_, mut worker, mut values| {
            let own = worker.index();
            worker.set_learning_rate([1.0, 10.0, 100.0][own]).unwrap();
            for _ in 0..=own {
                worker.push(&filled([-1.0, -2.0, -6.0][own])).unwrap();
            }
            worker.finish_and_pull(&mut values).map(|()| values).unwrap()
        });
    assert!(models == vec![filled(3.0 + 10.0 * 4.0 + 100.0 * 6.0); 3]);
}

#[test]
fn asynchronous_workers_wait_for_nobody_and_every_push_counts_once() {
    for links in links() {
        let plan = Plan::new(1.0).mode(Mode::Asynchronous).servers(Servers::Dedicated(2));
        let others_are_done = Barrier::new(3);
        let (models, served) = job(
            (&links, 5),
            plan,
            |_| filled(0.0),
            |_, mut worker, mut values| {
                let is_late = worker.index() == 0;
                is_late.then(|| others_are_done.wait());
                // Every byte of a value changes, so one that was sent in two parts would show.
                for _ in 0..5 {
                    worker.step(&filled(-1_052_689.0), &mut values).unwrap();
                    assert!(values.iter().flatten().all(|value| value % 1_052_689.0 == 0.0));
                }
                (!is_late).then(|| others_are_done.wait());
                worker.finish_and_pull(&mut values).map(|()| values).unwrap()
            },
        );
        assert!(models == vec![filled(15.0 * 1_052_689.0); 3]);
        assert!(served.into_iter().all(|report| report.unwrap().updates == 15));
    }
}

/// The slow worker takes a step only once the fast ones have gone as far as the bound allows. So a
/// bound that is too tight hangs, and one that is too loose shows in what they pull.
#[test]
fn fast_workers_run_ahead_of_a_slow_one_by_the_bound_and_no_more() {
    const PUSHES: usize = 6;
    const SLOW_PUSH: f32 = 1000.0;
    for (links, bound) in links().iter().zip([2, 0, 1, 3]) {
        let plan = Plan::new(1.0).mode(Mode::Bounded(bound as u32)).servers(Servers::Dedicated(2));
        let fast_steps = [(); 2].map(|()| AtomicUsize::new(0));
        job(
            (links, 5),
            plan,
            |_| filled(0.0),
            |_, mut worker, mut values| {
                for step in 1..=PUSHES {
                    let Some(own_steps) = fast_steps.get(worker.index()) else {
                        let (furthest, seen) =
                            (PUSHES.min(step - 1 + bound), |at: usize| fast_steps[at].load(SeqCst));
                        // The fast ones have then pushed once more, and wait in their pulls.
                        let fast_pushes = (2 * PUSHES.min(furthest + 1)) as f32;
                        let has_all = |value: &f32| value % SLOW_PUSH == fast_pushes;
                        while seen(0).min(seen(1)) < furthest
                            || !values.iter().flatten().all(has_all)
                        {
                            worker.pull(&mut values).unwrap();
                        }
                        assert_eq!([seen(0), seen(1)], [furthest; 2]);
                        worker.push(&filled(-SLOW_PUSH)).unwrap();
                        continue;
                    };
                    worker.step(&filled(-1.0), &mut values).unwrap();
                    let least = step.saturating_sub(bound) as f32 * (SLOW_PUSH + 1.0) + step as f32;
                    assert!(values.iter().flatten().all(|&value| value >= least));
                    own_steps.store(step, SeqCst);
                }
                worker.finish().unwrap();
            },
        );
    }
}

#[test]
fn gradients_travel_while_the_backward_pass_goes_on() {
    let plan = Plan::new(1.0).mode(Mode::Asynchronous).servers(Servers::Dedicated(1));
    let has_arrived = Barrier::new(2);
    job(
        (&Builder::new(), 3),
        plan,
        |_| vec![vec![0.0; 2]; 2],
        |_, mut worker, mut values| {
            if worker.index() == 0 {
                let [first, last] = &mut values[..] else { unreachable!() };
                let backward = worker.step_with(|step| {
                    step.update(1, &[-1.0; 2], last)?;
                    has_arrived.wait();
                    step.update(0, &[-2.0; 2], first)
                });
                assert_eq!(backward.map(|()| values), Ok(vec![vec![2.0; 2], vec![1.0; 2]]));
            } else {
                while values != [[0.0; 2], [1.0; 2]] {
                    worker.pull(&mut values).unwrap();
                }
                has_arrived.wait();
            }
            worker.finish().unwrap();
        },
    );
}

#[test]
fn a_server_may_have_nothing_to_hold_and_a_world_may_train_twice() {
    let (sender, results) = mpsc::channel();
    halay::testing::run(3, |world| {
        for mode in [Mode::Synchronous, Mode::Bounded(0)] {
            let mut values = [0.0f32];
            let role = Plan::new(1.0).mode(mode).start(world, &mut values).unwrap();
            let halay_ps::Role::Worker(mut worker) = role else { unreachable!() };
            worker.step(&[-3.0f32], &mut values).unwrap();
            thread::spawn(|| worker.finish()).join().unwrap().unwrap();
            sender.send((world.rank(), values[0])).unwrap();
        }
    });
    assert_eq!(results.try_iter().map(|(_, value)| value).sum::<f32>(), 3.0 * (3.0 + 9.0));
}
