//! What a call promises about streams, buffers' lives and order.

use std::sync::Arc;
use std::{mem, thread};

use halay::gpu::Raw;
use halay::gpu::cudarc::driver::sys;
use halay::{DType, Op, Result, World};
use halay_cuda::{Device, Memory, Stream};

use crate::bench::Bench;

const LENGTH: usize = 5000;

pub fn check(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    let context = bench.stream.context();
    for stream in [context.default_stream(), context.per_thread_stream(), bench.stream.clone()] {
        let bench = Bench { stream };
        chain(&bench, world)?;
        abandoned_calls(&bench, world)?;
    }
    another_stream(&bench, world)?;
    owners(&bench, world)?;
    if world.size() == 1 || world.gpu().route(DType::F32, Op::Sum).transport() == "nccl" {
        host_runs_ahead(&bench, world)?;
    }
    world.gpu().synchronize()
}

fn sums(world: &World, times: i32) -> Vec<f32> {
    vec![(world.size() as f32).powi(times); LENGTH]
}

/// Each call reads what the one before wrote, with no wait of the host's between them.
fn chain(bench: &Bench, world: &World) -> Result<()> {
    let mut buffer = bench.up(&sums(world, 0));
    for _ in 0..3 {
        let copy = buffer.try_clone().unwrap();
        buffer = world.submit("link").gpu().allreduce(copy, Op::Sum)?.wait()?;
        world.gpu().allreduce(&mut buffer, Op::Sum)?;
    }
    bench.expect(&buffer, &sums(world, 6));
    Ok(())
}

/// Buffers are freed as early as safe code can free them.
fn abandoned_calls(bench: &Bench, world: &World) -> Result<()> {
    let ones = || bench.up(&sums(world, 0));
    drop(world.submit("waited").gpu().allreduce(ones(), Op::Sum)?.wait()?);
    let late = world.submit("dropped late").gpu().allreduce(ones(), Op::Sum)?;
    while !late.is_done() {
        thread::yield_now();
    }
    drop(late);
    let name = format!("dropped early {}", (bench.stream.cu_stream() as usize).min(3));
    drop(world.submit(name).gpu().allreduce(ones(), Op::Sum)?);
    let (mut dropped, mut forgotten) = (ones(), ones());
    world.scope(|scope| {
        drop(scope.submit("dropped").gpu().allreduce(&mut dropped, Op::Sum)?);
        mem::forget(scope.submit("forgotten").gpu().allreduce(&mut forgotten, Op::Sum)?);
        Ok(())
    })?;
    bench.expect(&forgotten, &sums(world, 1));
    Ok(())
}

/// cudarc orders a slice's users on other streams by itself, and must know of Halay's work too.
fn another_stream(bench: &Bench, world: &World) -> Result<()> {
    let other = Bench { stream: bench.stream.context().new_stream().unwrap() };
    let mut buffer = bench.up(&[0.0f32; LENGTH]);
    other.stream.memcpy_htod(&sums(world, 0), &mut buffer).unwrap();
    world.gpu().allreduce(&mut buffer, Op::Sum)?;
    other.expect(&buffer, &sums(world, 1));
    Ok(())
}

/// Memory that is freed with its owner, in no stream's order.
fn owners(bench: &Bench, world: &World) -> Result<()> {
    let (device, handle) = (Device::open(bench.gpu())?, bench.stream.cu_stream());
    for _ in 0..10 {
        let (memory, ones) = (Arc::new(Memory::new(&device, 4 * LENGTH)?), sums(world, 0));
        let (address, watcher) = (memory.address(), Arc::downgrade(&memory));
        unsafe { sys::cuMemcpyHtoDAsync_v2(address, ones.as_ptr().cast(), 4 * LENGTH, handle) }
            .result()
            .unwrap();
        let raw = unsafe { Raw::new(address, DType::F32, &[LENGTH], bench.gpu(), handle as usize) };
        let gathered = world.gpu().allgather(&raw.owned_by(memory))?.buffer;
        // A further owner must not displace the one that holds the memory.
        let gathered = gathered.owned_by(());
        assert_eq!(gathered.shape(), [LENGTH * world.size()]);

        let mut found = vec![0.0f32; LENGTH * world.size()];
        let (to, bytes) = (found.as_mut_ptr().cast(), size_of_val(&found[..]));
        unsafe { sys::cuMemcpyDtoHAsync_v2(to, gathered.address(), bytes, handle) }
            .result()
            .unwrap();
        assert!(found.iter().all(|&value| value == 1.0));
        while watcher.strong_count() > 0 {
            thread::yield_now();
        }
    }
    Ok(())
}

/// Calls return while the GPU is busy, and a pending one does not hold up its stream.
fn host_runs_ahead(bench: &Bench, world: &World) -> Result<()> {
    let (mut ordered, named) = (bench.up(&sums(world, 0)), bench.up(&sums(world, 0)));
    let gate = bench.hold();
    world.gpu().allreduce(&mut ordered, Op::Sum)?;
    let named = world.submit("ahead").gpu().allreduce(named, Op::Sum)?.wait()?;
    drop(gate);
    bench.expect(&named, &sums(world, 1));

    // The other ranks keep the collective from finishing until rank 0's stream has gone on.
    let gate = (world.rank() > 0).then(|| bench.hold());
    let pending = world.submit("overlap").gpu().allreduce(ordered, Op::Sum)?;
    while !pending.is_done() {
        thread::yield_now();
    }
    if gate.is_none() {
        let stream = unsafe {
            Stream::borrow(&Device::open(bench.gpu())?, bench.stream.cu_stream() as usize)
        };
        let mark = stream.mark()?;
        while !mark.has_passed()? {}
    }
    world.barrier()?;
    drop(gate);
    bench.expect(&pending.wait()?, &sums(world, 2));
    Ok(())
}
