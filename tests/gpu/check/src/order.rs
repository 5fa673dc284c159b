//! Several communicators, styles of call and threads on one GPU.

use std::thread;

use halay::{Op, Result, World};

use crate::bench::Bench;

/// Every two neighbours share a set, and each set has a thread for each style of call. Unless the
/// ranks agree on one order, their kernels wait for each other in a circle.
pub fn overlapping_sets(world: &World) -> Result<()> {
    let size = world.size();
    let pairs =
        (0..size).filter(|_| size > 1).map(|rank| world.process_set([rank, (rank + 1) % size]));
    let sets = pairs.chain([world.process_set(0..size)]).collect::<Result<Vec<_>>>()?;
    let work = |set: &halay::ProcessSet, is_named: bool| -> Result<()> {
        let bench = Bench::new(world);
        let input = bench.up(&[1u32; 64]);
        let mut outputs = Vec::new();
        for step in 0..20 {
            let mut output = input.try_clone().unwrap();
            match is_named {
                true => {
                    output =
                        set.submit(format!("{step}")).gpu().allreduce(output, Op::Sum)?.wait()?
                }
                false => set.gpu().allreduce(&mut output, Op::Sum)?,
            }
            outputs.push(output);
        }
        outputs.iter().for_each(|output| bench.expect(output, &[set.size() as u32; 64]));
        Ok(())
    };
    thread::scope(|threads| {
        let spawn = |set| [false, true].map(|is_named| threads.spawn(move || work(set, is_named)));
        let all: Vec<_> = sets.iter().flatten().flat_map(spawn).collect();
        all.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Ranks differ in which style they use first, and rank 0 has its named call pending meanwhile.
pub fn crossed_styles(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    let submit = || world.submit("named").gpu().allreduce(bench.up(&[1u32; 9]), Op::Sum);
    for _ in 0..3 {
        let early = (world.rank() == 0).then(submit).transpose()?;
        let gathered = world.gpu().allgather(&bench.up(&[2u32; 3]))?.buffer;
        bench.expect(&early.map_or_else(submit, Ok)?.wait()?, &[world.size() as u32; 9]);
        bench.expect(&gathered, &vec![2; 3 * world.size()]);
    }
    Ok(())
}

/// Each call is started by a thread that ends at once.
pub fn brief_threads(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    for _ in 0..20 {
        let buffer = bench.up(&[1u32; 9]);
        let start = || world.start().gpu().allreduce(buffer, Op::Sum);
        let pending = thread::scope(|threads| threads.spawn(start).join().unwrap())?;
        bench.expect(&pending.wait()?, &[world.size() as u32; 9]);
    }
    Ok(())
}

/// On 3 ranks, rank 0's call with rank 2 ends while its earlier one waits for rank 1's GPU.
pub fn independent_sets(world: &World) -> Result<()> {
    let mut calls = Vec::new();
    for other in [1, 2] {
        let Some(set) = world.process_set([0, other])? else { continue };
        let bench = Bench::new(world);
        let mut buffer = bench.up(&[1u32; 9]);
        set.gpu().allreduce(&mut buffer, Op::Sum)?;
        set.gpu().synchronize()?;
        calls.push((other, set, bench, buffer));
    }
    let gate = (world.rank() == 1).then(|| calls[0].2.hold());
    for (other, set, bench, buffer) in &mut calls {
        set.gpu().allreduce(buffer, Op::Sum)?;
        if *other == 2 {
            bench.expect(buffer, &[4; 9]);
        }
    }
    world.barrier()?;
    drop(gate);
    calls.iter().for_each(|(.., bench, buffer)| bench.expect(buffer, &[4; 9]));
    Ok(())
}
