//! Times small calls that return at once. Run it on two ranks or more.
//!
//! `latency started` compares `start` and `wait` with a blocking call. `latency urgent` times named
//! scalars of a higher priority while 64 MiB are in flight, which needs a slow network.

use std::time::{Duration, Instant};

use halay::{Error, Op, Result, World};

fn main() -> Result<()> {
    let world = halay::init()?;
    let report = match std::env::args().nth(1).as_deref() {
        Some("started") => started(&world)?,
        Some("urgent") => urgent(&world)?,
        _ => return Err(Error::other("usage: latency started|urgent")),
    };
    if world.rank() == 0 {
        println!("{report}");
    }
    Ok(())
}

fn started(world: &World) -> Result<String> {
    const CALLS: u32 = 50_000;
    let (mut blocking, mut started) = (Vec::new(), Vec::new());
    for _round in 0..21 {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| world.allreduce(&mut [1f32; 2], Op::Sum))?;
        blocking.push(start.elapsed() / CALLS);
        let start = Instant::now();
        for _ in 0..CALLS {
            world.start().allreduce([1f32; 2], Op::Sum)?.wait()?;
        }
        started.push(start.elapsed() / CALLS);
    }
    Ok(format!(
        "8 B: blocking {:?}, start and wait {:?}",
        median(&mut blocking),
        median(&mut started)
    ))
}

fn urgent(world: &World) -> Result<String> {
    let large = world.submit("large").allreduce(vec![1f32; 16 << 20], Op::Sum)?;
    let mut times = Vec::new();
    loop {
        let is_over = u8::from(large.wait_timeout(Duration::from_millis(100)));
        let start = Instant::now();
        if world.submit("over").priority(1).allreduce(is_over, Op::Max)?.wait()? > 0 {
            break;
        }
        times.push(start.elapsed());
    }
    large.wait()?;
    let (median, longest) = (median(&mut times), times.last().copied().unwrap_or_default());
    Ok(format!("{} urgent scalars: median {median:?}, longest {longest:?}", times.len()))
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort();
    times.get(times.len() / 2).copied().unwrap_or_default()
}
