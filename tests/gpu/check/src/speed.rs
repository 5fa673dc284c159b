//! Halay beside bare NCCL calls, and packing beside a copy within the GPU.

use std::time::{Duration, Instant};

use halay::gpu::cudarc::driver::DevicePtr;
use halay::{DType, Op, Result, World};
use halay_cuda::nccl::{Communicator, Nccl, Transfer};
use halay_cuda::packing::{Packer, Pass, Segment};
use halay_cuda::{Device, Stream};

use crate::bench::Bench;
use crate::double;

const BYTES: usize = 64 << 20;
const TENSORS: usize = 161;
const REPEATS: usize = 7;
const REPEAT: Duration = Duration::from_millis(100);

/// Prints each figure with its verdict, for `scripts/test-gpu` to read.
pub fn measure(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    let device = Device::open(bench.gpu())?;
    let stream = unsafe { Stream::borrow(&device, bench.stream.cu_stream() as usize) };
    let [mut buffer, other] = [(); 2].map(|()| bench.up(&vec![0.0f32; BYTES / 4]));
    let [at, beside] = [&buffer, &other].map(|slice| slice.device_ptr(&bench.stream).0);
    let report = |what: &str, [ours, theirs]: [f64; 2], least: f64| {
        let verdict = if theirs / ours >= least { "met" } else { "MISSED" };
        if world.rank() == 0 {
            let (ours, theirs, share) = (ours * 1e6, theirs * 1e6, 100.0 * theirs / ours);
            println!(
                "{what}: {ours:.1} us against {theirs:.1} us, {share:.1}% of its speed: {verdict}"
            );
        }
    };

    let (packer, bytes) = (Packer::load(&device)?, (BYTES / TENSORS / 64 * 64) as u64);
    let segment = |n| Segment { tensor: at + n * bytes, fused: beside + n * bytes, bytes };
    let segments: Vec<_> = (0..TENSORS as u64).map(segment).collect();
    let pass =
        Pass { unpacks: false, dtype: DType::F32, wire: DType::F32, factor: 1.0, neutral: 0 };
    let packing = time(&bench, world, || unsafe { packer.launch(&stream, pass, &segments) })?;
    let copying =
        time(&bench, world, || unsafe { stream.copy(beside, at, bytes as usize * TENSORS) })?;
    report("packing 161 tensors, against one copy of 64 MiB", [packing, copying], 0.8);

    let mut small = bench.up(&[0.0f32; 2]);
    let small = time(&bench, world, || world.gpu().allreduce(&mut small, Op::Sum))?;
    if world.rank() == 0 {
        println!("allreduce of 8 B: {:.1} us", small * 1e6);
    }
    let halay = time(&bench, world, || world.gpu().allreduce(&mut buffer, Op::Sum))?;
    if world.size() < 2 || world.gpu().route(DType::F32, Op::Sum).transport() != "nccl" {
        if world.rank() == 0 {
            println!(
                "allreduce of 64 MiB: {:.1} us; not compared, as that takes two GPUs",
                halay * 1e6
            );
        }
        return Ok(());
    }
    let nccl = Nccl::load(std::env::var_os("HALAY_NCCL_LIB").as_ref().map(AsRef::as_ref))?;
    let mut id = if world.rank() == 0 { nccl.unique_id()? } else { [0; _] };
    world.broadcast(&mut id, 0)?;
    let communicator = Communicator::start(&nccl, Some(&device), id, (world.rank(), world.size()))?;
    let (count, dtype, op) = (BYTES / 4, DType::F32, Op::Sum);
    while !communicator.is_idle()? {}
    let bare = time(&bench, world, || {
        unsafe {
            communicator
                .enqueue(&stream, &[Transfer::Allreduce { from: at, to: at, count, dtype, op }])
        }?;
        while !communicator.is_idle()? {}
        Ok(())
    })?;
    report("allreduce of 64 MiB, against bare NCCL", [halay, bare], 1.0 / 1.05);
    world.barrier()
}

/// Halay's own time in an ordered call, with a double that does nothing.
pub fn on_the_host(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    let mut buffer = bench.up(&[0.0f32; 256]);
    world.gpu().allreduce(&mut buffer, Op::Sum)?;
    world.gpu().synchronize()?;
    bench.stream.synchronize().unwrap();
    double::set("double_idle", true);
    for (name, op) in [("sum", Op::Sum), ("average", Op::Average)] {
        let seconds = time(&bench, world, || world.gpu().allreduce(&mut buffer, op))?;
        if world.rank() == 0 {
            println!("an ordered {name} takes {:.1} us on the host", seconds * 1e6);
        }
    }
    Ok(())
}

/// The median over repeats of the slowest rank's seconds a call, with calls back to back.
fn time(bench: &Bench, world: &World, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut repeat = |calls: usize| -> Result<f64> {
        world.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        bench.stream.synchronize().unwrap();
        let mut seconds = start.elapsed().as_secs_f64() / calls as f64;
        world.allreduce(&mut seconds, Op::Max).map(|()| seconds)
    };
    repeat(1)?;
    let calls = (REPEAT.as_secs_f64() / repeat(2)?).ceil() as usize;
    let mut means = (0..REPEATS).map(|_| repeat(calls)).collect::<Result<Vec<_>>>()?;
    means.sort_by(f64::total_cmp);
    Ok(means[REPEATS / 2])
}
