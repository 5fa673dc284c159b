//! Named calls: any order, any thread, fused.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use halay::{Buffer, BufferMut, ErrorKind, Op, World, bf16};

use crate::job::{Job, TRANSPORTS, as_rank, assert_says, await_release, given};
use crate::reference::{Case, Number, digest};

fn succeed_on_each_transport(sizes: &[usize]) {
    for (&size, transport) in sizes.iter().flat_map(|size| TRANSPORTS.map(|name| (size, name))) {
        Job::new(size).set("HALAY_TRANSPORT", transport).succeed();
    }
}

/// The numbers below `count`, in an order of this rank's own.
fn shuffled(world: &World, count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(world.rank() as u64).shuffle(&mut order);
    order
}

fn length_of(tensor: usize) -> usize {
    [0, 1, 2, 64, 1001, 50_000][tensor % 6] + tensor / 6
}

#[test]
fn two_hundred_shuffled_tensors_come_out_right_and_fused() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let case = Case::<f32>::new(Op::Sum, world.size());
        // Made beforehand, so that tensors come far faster than they could travel one by one.
        let make = |tensor| (tensor, case.input(world.rank(), length_of(tensor)));
        let tensors: Vec<_> = shuffled(&world, 200).into_iter().map(make).collect();
        let submit = |(tensor, data)| {
            (tensor, world.submit(format!("t{tensor}")).allreduce(data, Op::Sum).unwrap())
        };
        let pending: Vec<_> = tensors.into_iter().map(submit).collect();
        for (tensor, pending) in pending {
            let result = pending.wait().unwrap();
            assert_eq!(result.len(), length_of(tensor));
            case.check(&result, tensor);
        }
        let counters = world.counters();
        assert_eq!(counters.named_calls, 200);
        match given("HALAY_FUSION_BYTES").as_str() {
            "0" => assert_eq!(counters.named_batches, 200),
            _ => assert!(counters.named_batches <= 100, "{counters:?}"),
        }
    });
    for (size, transport) in
        [2, 3, 5, 8].into_iter().flat_map(|size| TRANSPORTS.map(|name| (size, name)))
    {
        for fusion in ["", "0"] {
            Job::new(size)
                .set("HALAY_TRANSPORT", transport)
                .set("HALAY_FUSION_BYTES", fusion)
                .succeed();
        }
    }
}

fn reduce_every_way<T: Number>(world: &World) {
    for step in 0..3 {
        let submit = |tensor: usize| {
            let op = Op::ELEMENTWISE[(tensor + step) % Op::ELEMENTWISE.len()];
            let case = Case::<T>::new(op, world.size());
            let input = case.input(world.rank(), length_of(tensor));
            let output = vec![T::zeroed(); input.len()];
            let name = format!("{} {tensor}", T::DTYPE);
            (case, world.submit(name).allreduce_into(input, output, op).unwrap())
        };
        for (case, pending) in shuffled(world, 30).into_iter().map(submit).collect::<Vec<_>>() {
            let (input, output) = pending.wait().unwrap();
            assert!(input == case.input(world.rank(), input.len()));
            case.check(&output, T::DTYPE);
        }
    }
}

#[test]
fn threads_submit_every_kind_at_once_beside_ordered_calls() {
    as_rank(|| {
        let world = halay::init().unwrap();
        thread::scope(|threads| {
            threads.spawn(|| reduce_every_way::<f64>(&world));
            threads.spawn(|| reduce_every_way::<bf16>(&world));
            threads.spawn(|| reduce_every_way::<i8>(&world));
            threads.spawn(|| reduce_every_way::<u64>(&world));
            for step in 0..200 {
                let mut value = step;
                world.allreduce(&mut value, Op::Sum).unwrap();
                assert_eq!(value, step * world.size() as u32);
            }
        });
    });
    succeed_on_each_transport(&[1, 2, 3, 5]);
}

#[test]
fn fusion_and_timing_leave_the_bits_alone() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let mut random = fastrand::Rng::with_seed(world.rank() as u64);
        let mut value = || (random.f32() - 0.5) * 10f32.powi(random.i32(-4..4));
        let mut tensors: Vec<Vec<f32>> =
            (0..50).map(|tensor| (0..length_of(tensor)).map(|_| value()).collect()).collect();
        let mut unordered: Vec<_> = tensors.iter_mut().enumerate().collect();
        fastrand::shuffle(&mut unordered);
        world
            .scope(|scope| {
                for (tensor, data) in unordered {
                    let pending = scope.submit(tensor.to_string()).allreduce(data, Op::Average)?;
                    if fastrand::bool() {
                        pending.is_done();
                        thread::sleep(Duration::from_micros(fastrand::u64(..500)));
                    }
                }
                Ok(())
            })
            .unwrap();
        eprintln!("{:x}", tensors.iter().fold(0, |seen, tensor| digest(seen, tensor)));
    });
    // Between hosts, the automatic choice is the ring.
    for (size, algorithm) in [(2, "auto"), (3, "auto"), (5, "auto"), (5, "ring")] {
        let settings = ["0", "4K", "300K", "64M", "0", "1M", "64M", "0", "64M", "64M"]
            .into_iter()
            .flat_map(|fusion| TRANSPORTS.map(|name| (fusion, name)));
        let run = |(fusion, transport)| {
            Job::new(size)
                .set("HALAY_ALGO", algorithm)
                .set("HALAY_FUSION_BYTES", fusion)
                .set("HALAY_TRANSPORT", transport)
                .succeed()
        };
        let outputs: Vec<_> = settings.flat_map(run).collect();
        assert_eq!(outputs.len(), 20 * size);
        assert!(outputs.iter().all(|output| *output == outputs[0]), "{outputs:?}");
    }
}

#[test]
fn a_tensor_is_reduced_while_its_owner_is_busy() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let pending = world.submit("w").allreduce(vec![1u32; 1 << 20], Op::Sum).unwrap();
        if world.rank() != 1 {
            await_release();
        }
        assert!(pending.wait().unwrap().iter().all(|&sum| sum == 3));
        eprintln!("reduced");
    });
    let mut ranks = Job::new(3).start();
    ranks[1].await_line("reduced");
    ranks[0].release();
    ranks[2].release();
    ranks.into_iter().for_each(|rank| _ = rank.succeed());
}

#[test]
fn a_call_can_be_awaited() {
    as_rank(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let world = halay::init().unwrap();
            for step in 0..50 {
                let pending = world.submit("loss").allreduce(f64::from(step), Op::Sum).unwrap();
                assert_eq!(tokio::spawn(pending).await.unwrap().unwrap(), f64::from(2 * step));
            }
        });
    });
    succeed_on_each_transport(&[2]);
}

/// Reports its contents when it is dropped.
struct Telltale(Vec<u32>, mpsc::Sender<Vec<u32>>);

impl Buffer for Telltale {
    type Element = u32;

    fn elements(&self) -> &[u32] {
        &self.0
    }
}

impl BufferMut for Telltale {
    fn elements_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

impl Drop for Telltale {
    fn drop(&mut self) {
        self.1.send(self.0.clone()).unwrap();
    }
}

#[test]
fn a_dropped_call_keeps_its_buffer_until_it_is_done() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (sender, dropped) = mpsc::channel();
        let submit =
            || drop(world.submit("w").allreduce(Telltale(vec![2; 9], sender), Op::Sum).unwrap());
        if world.rank() == 0 {
            submit();
            assert!(dropped.try_recv().is_err());
            world.barrier().unwrap();
        } else {
            world.barrier().unwrap();
            submit();
        }
        assert_eq!(dropped.recv().unwrap(), [4; 9]);
    });
    Job::new(2).succeed();
}

#[test]
fn a_scope_waits_even_for_a_forgotten_call() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (input, mut output) = (vec![3i16; 100_000], vec![0; 100_000]);
        let forget = world.scope(|scope| {
            std::mem::forget(scope.submit("w").allreduce_into(&input, &mut output, Op::Product)?);
            Ok(7)
        });
        assert_eq!(forget, Ok(7));
        assert!(output.iter().all(|&product| product == 9));
        world.shutdown();
    });
    Job::new(2).succeed();
}

#[test]
fn a_scope_drops_an_abandoned_buffer_before_it_returns() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let (sender, dropped) = mpsc::channel();
        let outcome = world.scope(|scope| {
            drop(scope.submit("w").allreduce(Telltale(vec![2; 9], sender), Op::Sum)?);
            Ok(())
        });
        assert_eq!((outcome, dropped.try_recv()), (Ok(()), Ok(vec![4; 9])));
    });
    Job::new(2).succeed();
}

#[test]
fn a_refused_submission_gives_its_buffer_back() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let refuse = |name: &str, expected| {
            let failed = world.submit(name).allreduce(vec![5u8], Op::Sum).unwrap_err();
            assert_eq!(failed.error().kind(), ErrorKind::InvalidCall);
            assert_says(&failed, expected);
            assert_eq!(failed.into_buffer(), [5]);
        };
        refuse(&"é".repeat(513), "the name has 1026 bytes, and the limit is 1024");
        let failed = world.submit("w").allreduce_into(vec![1u8], vec![], Op::Sum).unwrap_err();
        assert_says(failed, "allreduce \"w\": the output has 0 elements, but this call needs 1");

        // Rank 1 submits only after the barrier, so until then rank 0's call stays pending.
        let submit = || world.submit("w").allreduce(1u8, Op::Sum).unwrap();
        let early = (world.rank() == 0).then(submit);
        if early.is_some() {
            refuse("w", "allreduce \"w\": a call of this name is still pending");
        }
        world.barrier().unwrap();
        assert_eq!(early.unwrap_or_else(submit).wait().unwrap(), 2);
    });
    Job::new(2).succeed();
}
