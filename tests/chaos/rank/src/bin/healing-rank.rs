//! One rank of a job whose network fails and comes back: `healing-rank MODE`.
//!
//! | Mode | What it does |
//! |---|---|
//! | a number | Takes steps from that one on, until rank 0's input ends. A step makes every kind of call, and prints a digest of the results, which repeat after `PERIOD` steps. |
//! | `steady` | Makes one allreduce over and over. Like the first, it prints when each slow step began and ended. |
//! | `marks` | Sends text that a capture could find. |
//! | `mismatch` | Has one rank broadcast bytes, and the others numbers. |
//! | `exit` | Has rank 0 exit straight after a broadcast, with no shutdown. |

use std::hash::{DefaultHasher, Hasher};
use std::io::stdin;
use std::time::{Duration, SystemTime};
use std::{env, process, thread};

use fastrand::Rng;
use halay::{Op, Result, World};

const PERIOD: u64 = 8;
/// One for each step of the period. The greatest is more than a connection's window.
const LENGTHS: [usize; PERIOD as usize] = [2, 300, 70_000, 9, 20_000, 1_500_000, 4_000, 200_000];
const NOTABLE_PAUSE_S: f64 = 0.002;

fn main() -> Result<()> {
    let (mode, world) = (env::args().nth(1).unwrap_or_default(), halay::init()?);
    println!("started");
    match &mode[..] {
        "marks" => send_marks(&world)?,
        "mismatch" if world.rank() == 2 => world.broadcast(&mut [0u8; 4], 0)?,
        "mismatch" => world.broadcast(&mut [0f32; 1], 0)?,
        "exit" => {}
        "steady" => repeat(&world, 0, |_| world.allreduce(&mut vec![0f32; 64 << 10], Op::Sum))?,
        first => repeat(&world, first.parse().unwrap(), |step| {
            every_call(&world, step).map(|digest| println!("step {step} {digest:x}"))
        })?,
    }
    // Its root leaves while much of it is on its way.
    let mut last = vec![world.rank() as f32; 1 << 19];
    world.broadcast(&mut last, 0)?;
    if mode == "exit" && world.rank() == 0 {
        process::exit(0);
    }
    assert!(last.iter().all(|&value| value == 0.0));
    world.shutdown();
    println!("done");
    Ok(())
}

/// Until rank 0's input ends.
fn repeat(world: &World, first: u64, step: impl Fn(u64) -> Result<()>) -> Result<()> {
    let input = thread::spawn(|| stdin().lines().count());
    for number in first.. {
        let before_s = now_s();
        if world.any(world.rank() == 0 && input.is_finished())? {
            break;
        }
        step(number % PERIOD)?;
        if now_s() - before_s > NOTABLE_PAUSE_S {
            println!("paused {before_s} {}", now_s());
        }
    }
    Ok(())
}

fn send_marks(world: &World) -> Result<()> {
    let tensor: Vec<i8> = bytemuck::cast_slice(&b"a tensor's bytes".repeat(50)).into();
    world.submit("a tensor's name").allreduce(tensor, Op::Max)?.wait()?;
    world.allgather_values(&"an object's text".to_owned())?;
    let (message, peer) = (b"a message's bytes".to_vec(), 1 - world.rank());
    world.submit("bytes").allgather(message.clone())?.wait()?;
    world.send_receive(&message, peer, &mut message.clone(), peer)?;
    for message in [message.clone(), message.repeat(10_000)] {
        let sent = world.tagged(0).send(message.clone(), peer)?;
        assert!(world.tagged(0).receive(vec![0u8; message.len()], peer)?.wait()? == sent.wait()?);
    }
    Ok(())
}

/// The sums are inexact, so their bits show the order of the additions too.
fn every_call(world: &World, step: u64) -> Result<u64> {
    let (rank, size, root) = (world.rank(), world.size(), step as usize % world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut random = Rng::with_seed(step << 16 | rank as u64);
    let block = Vec::from_iter((0..1009).map(|_| random.f32()));
    let tensor = |length: usize| {
        let mut tensor = block.repeat(length.div_ceil(block.len()));
        tensor.truncate(length);
        tensor
    };
    let (length, mut results) = (LENGTHS[step as usize], Vec::new());
    let small = length / 16 + 1;

    let mut sum = tensor(length);
    world.allreduce(&mut sum, Op::Sum)?;
    results.push(sum);
    let named = [("a", small), ("b", 3), ("c", length / 2)]
        .map(|(name, length)| world.submit(name).allreduce(tensor(length), Op::Average));
    let started = world.start().allreduce(tensor(small), Op::Sum)?;
    let sent = world.tagged(1).send(tensor(small), next)?;
    let received = world.tagged(1).receive(vec![0.0; small], previous)?;
    let sent_bytes = world.tagged(2).send(vec![rank as u8; small], next)?;
    let received_bytes = world.tagged(2).receive(vec![0u8; small], previous)?;
    for pending in named {
        results.push(pending?.wait()?);
    }
    results.extend([started.wait()?, sent.wait()?, received.wait()?]);
    sent_bytes.wait()?;
    assert!(received_bytes.wait()? == vec![previous as u8; small]);

    let [mut copy, mut total, mut passed] = [(); 3].map(|()| tensor(small));
    world.broadcast(&mut copy, root)?;
    world.reduce(&mut total, Op::Sum, root)?;
    world.send_receive(&tensor(small), next, &mut passed, previous)?;
    world.barrier()?;
    results.extend([copy, total, passed]);
    results.push(world.allgather(&tensor(small + rank))?.into_vec());
    results.push(world.alltoall(&tensor(small * size), None)?.into_vec());
    results.push(world.reduce_scatter(&tensor(small * size), Op::Sum)?);
    results.push(world.scatter(&tensor(small * size), None, root)?);
    results.extend(world.gather(&tensor(small), root)?.map(|gathered| gathered.into_vec()));
    results.extend(world.allgather_values(&tensor(5))?);

    // New links open while the faults strike, and close.
    if let Some(set) = world.process_set((0..size).filter(|&other| other != root))? {
        results.push(set.submit("in a set").allreduce(tensor(small), Op::Sum)?.wait()?);
        set.remove()?;
    }
    if rank != root {
        results.push(world.submit("uneven").allreduce(tensor(3), Op::Sum)?.wait()?);
    }
    world.join()?;
    // A pause in which only the control thread can send anything again.
    thread::sleep(Duration::from_millis(random.u64(..30)));

    let mut digest = DefaultHasher::new();
    results.iter().for_each(|result| digest.write(bytemuck::cast_slice(result)));
    Ok(digest.finish())
}

fn now_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}
