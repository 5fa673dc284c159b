//! The executor over a link, with ranks as threads.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use halay_core::{Algorithm, DType, Error, Op, Region};
use halay_kernels::Kernels;
use halay_schedule::{Broadcast, Pattern, Schedule};
use halay_transport::conformance::Connect;
use halay_transport::{
    Channel, Connector, Doorbell, Executor, Fault, Link, Piece, Progress, Round, sleep,
};

const DEADLINE: Duration = Duration::from_secs(30);
const HOSTS: [usize; 11] = [0, 0, 1, 1, 1, 2, 2, 0, 2, 3, 3];
const SUM: Round =
    Round { signature: 1, may_differ: true, dtype: DType::F64, op: Op::Sum, chunk_bytes: 20_000 };

struct Prepared(HashMap<usize, Box<dyn Link>>);

impl Connector for Prepared {
    fn poll_link(&mut self, peer: usize) -> Result<Option<Box<dyn Link>>, Error> {
        Ok(self.0.remove(&peer))
    }
}

/// Runs `work` on each rank of a fully linked group. Links stay open until all have finished.
fn on_ranks<R: Send>(
    connect: Connect,
    size: usize,
    work: impl Fn(usize, &mut Executor) -> R + Sync,
) -> Vec<R> {
    let mut links: Vec<_> = (0..size).map(|_| HashMap::new()).collect();
    for (low, high) in (0..size).flat_map(|high| (0..high).map(move |low| (low, high))) {
        let (near, far) = connect();
        links[low].insert(high, near);
        links[high].insert(low, far);
    }
    let executor = |(rank, links)| {
        Executor::new(
            Channel::new(rank, size, Box::new(Prepared(links))),
            Arc::new(Kernels::new(1)),
        )
    };
    let mut executors: Vec<_> = links.into_iter().enumerate().map(executor).collect();
    let work = &work;
    thread::scope(|scope| {
        let ranks = executors.iter_mut().enumerate();
        let threads: Vec<_> =
            ranks.map(|(rank, executor)| scope.spawn(move || work(rank, executor))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Sleeps whenever it is blocked, so that a lost wake-up fails the test.
fn run(
    executor: &mut Executor,
    call: Round,
    schedule: &Schedule,
    regions: &mut [Region],
) -> Result<(), Fault> {
    let doorbell = Doorbell::new().unwrap();
    executor.start(call, schedule, regions.len(), |tensor, block| {
        Piece::share(tensor, regions[tensor].input_bytes(), block, schedule.blocks)
    });
    loop {
        match executor.advance(schedule, regions)? {
            Progress::Done => return Ok(()),
            Progress::Moved => {}
            Progress::Blocked => {
                let start = Instant::now();
                sleep(&mut [executor.blocked_on(Some(schedule))], &doorbell, DEADLINE);
                assert!(start.elapsed() < DEADLINE, "deadlock");
            }
        }
    }
}

pub fn every_algorithm_sums_every_length(connect: Connect) {
    for size in [2, 3, 5, 8, 11] {
        on_ranks(connect, size, |rank, executor| {
            for (&algorithm, length) in
                Algorithm::ALL.iter().flat_map(|a| [0, 1, 3, 512, 777, 30_001].map(|l| (a, l)))
            {
                let schedule = Pattern::Allreduce(algorithm).schedule(rank, &HOSTS[..size]);
                let mut input: Vec<f64> = (0..length).map(|at| (at * size + rank) as f64).collect();
                let sum = |at| (0..size).map(|rank| (at * size + rank) as f64).sum::<f64>();
                let expected: Vec<f64> = (0..length).map(sum).collect();
                let mut output = vec![f64::NAN; length];
                let region = Region::apart(&input, &mut output);
                run(executor, SUM, &schedule, &mut [region]).unwrap();
                run(executor, SUM, &schedule, &mut [Region::in_place(&mut input)]).unwrap();
                assert!(
                    input == expected && output == expected,
                    "{algorithm}, {size} ranks, {length}"
                );
            }
        });
    }
}

pub fn fusion_and_chunking_leave_the_bits_alone(connect: Connect) {
    on_ranks(connect, 5, |rank, executor| {
        // Magnitudes far apart, so that any change of order changes the rounding.
        let value =
            |at: usize| ((at * 7 + rank * 13) as f64).sin() * 1e3f64.powi(((at + rank) % 5) as i32);
        let lengths = [1, 0, 5000, 9, 333, 12_345].into_iter().chain(0..300);
        let tensors: Vec<Vec<f64>> =
            lengths.map(|length| (0..length).map(value).collect()).collect();
        for &algorithm in Algorithm::ALL {
            let schedule = Pattern::Allreduce(algorithm).schedule(rank, &HOSTS[..5]);
            let (mut alone, mut fused) = (tensors.clone(), tensors.clone());
            for tensor in &mut alone {
                run(executor, SUM, &schedule, &mut [Region::in_place(tensor)]).unwrap();
            }
            let mut regions: Vec<_> =
                fused.iter_mut().rev().map(|tensor| Region::in_place(tensor)).collect();
            run(executor, Round { chunk_bytes: 7000, ..SUM }, &schedule, &mut regions).unwrap();
            assert!(alone == fused && alone != tensors, "{algorithm}");
        }
    });
}

/// Where a link allows it, nearly all of these bytes are answered in the pass that reads them.
pub fn two_ranks_reduce_ragged_batches(connect: Connect) {
    on_ranks(connect, 2, |rank, executor| {
        let schedule = Pattern::Allreduce(Algorithm::Circulant).schedule(rank, &[0; 2]);
        let mut random = fastrand::Rng::with_seed(7);
        for round in 0..12 {
            let lengths =
                Vec::from_iter((0..20).map(|_| random.usize(..40_000) >> random.u8(..14)));
            let tensors = |value: &dyn Fn(usize) -> usize| {
                let tensor = |&length| (0..length).map(|at| value(at + length) as f64).collect();
                lengths.iter().map(tensor).collect::<Vec<Vec<_>>>()
            };
            let (mut inputs, mut outputs) = (tensors(&|at| at + rank), tensors(&|_| 0));
            let call = Round { chunk_bytes: [128 << 10, 70_000, 3000][round % 3], ..SUM };
            let apart = inputs.iter().zip(&mut outputs).map(|(from, to)| Region::apart(from, to));
            run(executor, call, &schedule, &mut Vec::from_iter(apart)).unwrap();
            let in_place = inputs.iter_mut().map(|tensor| Region::in_place(tensor));
            run(executor, Round { op: Op::Max, ..call }, &schedule, &mut Vec::from_iter(in_place))
                .unwrap();
            assert!(outputs == tensors(&|at| 2 * at + 1) && inputs == tensors(&|at| at + 1));
        }
    });
}

pub fn broadcasts_reach_everyone(connect: Connect) {
    on_ranks(connect, 6, |rank, executor| {
        for (shape, root) in
            [(Broadcast::Binomial, 0), (Broadcast::Binomial, 4), (Broadcast::Chain, 3)]
        {
            let data_of =
                |rank: usize| (0..100_003).map(|at| (at % 251 + rank) as u8).collect::<Vec<_>>();
            let mut data = data_of(rank);
            let call = Round { dtype: DType::U8, ..SUM };
            run(
                executor,
                call,
                &Pattern::Broadcast { shape, root }.schedule(rank, &[0; 6]),
                &mut [Region::in_place(&mut data)],
            )
            .unwrap();
            assert!(data == data_of(root), "{shape:?} from {root}");
        }
    });
}

pub fn ranks_whose_schedules_never_meet_still_notice(connect: Connect) {
    // Each rank takes another for the root, so both only wait to receive.
    let faults = on_ranks(connect, 2, |rank, executor| {
        let call = Round { signature: u128::MAX - rank as u128, ..SUM };
        let schedule = Pattern::Broadcast { shape: Broadcast::Binomial, root: 1 - rank }
            .schedule(rank, &[0; 2]);
        let outcome = run(executor, call, &schedule, &mut [Region::in_place(&mut [0.0])]);
        executor.close();
        outcome.unwrap_err()
    });
    let noticed = |(rank, fault): (usize, &Fault)| matches!(*fault, Fault::Mismatch { peer, theirs, .. } if peer == 1 - rank && theirs == u128::MAX - peer as u128);
    assert!(faults.iter().enumerate().any(noticed), "{faults:?}");
}
