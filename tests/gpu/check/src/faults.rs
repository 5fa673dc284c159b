//! Bad arguments, and jobs in which something goes wrong.

use halay::gpu::Raw;
use halay::gpu::cudarc::driver::{DevicePtr, sys};
use halay::{DType, ErrorKind, Op, Result, Shaped, World};

use crate::bench::Bench;

/// Each is refused with its cause, and the world works on.
pub fn refusals(world: &World) -> Result<()> {
    let (bench, gpu, on_host) = (Bench::new(world), world.gpu(), [0.0f32; 4]);
    let mut buffer = bench.up(&[1.0f32; 4]);
    gpu.allreduce(&mut buffer, Op::Sum)?;
    let (address, stream) = (buffer.device_ptr(&bench.stream).0, bench.stream.cu_stream() as usize);
    let raw = |address, shape: &[usize], number| {
        gpu.allreduce(&mut unsafe { Raw::new(address, DType::F32, shape, number, stream) }, Op::Sum)
    };
    for (outcome, cause) in [
        (raw(on_host.as_ptr() as u64, &[4], bench.gpu()), "is not GPU memory"),
        (raw(address + 1, &[2], bench.gpu()), "is not aligned for f32"),
        (raw(address, &[4], 99), "is on GPU 99, but this rank uses GPU"),
        (raw(address, &[usize::MAX, 2], bench.gpu()), "larger than any memory"),
        (gpu.allreduce(&mut Shaped::new(&mut buffer, [5]), Op::Sum), "does not fit 4 elements"),
        (gpu.allreduce_into(&buffer, &mut bench.up(&[0u32; 4]), Op::Sum), "of f32 and u32"),
        (gpu.allgather_into(&buffer, &mut bench.up(&[0.0f32; 3])), "the output has 3 elements"),
        (gpu.alltoall(&buffer, Some(&vec![5; world.size()])).map(drop), "only 4 rows"),
        (gpu.broadcast(&mut buffer, world.size()), "there is no root"),
        (gpu.send(&buffer, world.rank()), "cannot send to itself"),
    ] {
        let error = outcome.expect_err(cause);
        assert!(
            error.kind() == ErrorKind::InvalidCall && error.to_string().contains(cause),
            "{error}"
        );
    }
    if world.size() > 1 {
        let error = match world.rank() {
            0 => world.submit("w").allreduce(on_host, Op::Sum)?.wait().unwrap_err().to_string(),
            _ => world
                .submit("w")
                .gpu()
                .allreduce(bench.up(&on_host), Op::Sum)?
                .wait()
                .unwrap_err()
                .to_string(),
        };
        assert!(error.contains("disagree on the memory: CPU on rank 0; GPU on rank"), "{error}");
    }
    gpu.allreduce(&mut buffer, Op::Sum)?;
    bench.expect(&buffer, &[world.size().pow(2) as f32; 4]);
    Ok(())
}

/// An ordered call on the CPU against one on the GPU.
pub fn mixed(world: &World) -> Result<()> {
    match world.rank() {
        0 => world.allreduce(&mut [1.0f32; 4], Op::Sum),
        _ => world.gpu().allreduce(&mut Bench::new(world).up(&[1.0f32; 4]), Op::Sum),
    }
}

/// Steps as a program takes them, which waits for its stream and so hangs if a kernel does.
pub fn sums(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    for _ in 0..5 {
        let group = vec![bench.up(&[1.0f32; 100]), bench.up(&[1.0; 100])];
        let sums = world.submit("step").gpu().grouped_allreduce(group, Op::Sum)?.wait()?;
        let found = bench.down(&sums[1]);
        world.gpu().synchronize()?;
        assert_eq!(found, [world.size() as f32; 100]);
    }
    Ok(())
}

/// Asks for an output of 4 MiB from each rank.
pub fn hungry(world: &World) -> Result<()> {
    world.gpu().allgather(&Bench::new(world).up(&vec![0u8; 4 << 20])).map(drop)
}

/// The last rank dies with a call enqueued that its GPU has not begun.
pub fn death(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    let mut buffer = bench.up(&[1.0f32; 100]);
    world.gpu().allreduce(&mut buffer, Op::Sum)?;
    let gate = (world.rank() == world.size() - 1).then(|| bench.hold());
    world.gpu().allreduce(&mut buffer, Op::Sum)?;
    world.barrier()?;
    if gate.is_some() {
        std::process::exit(9);
    }
    bench.stream.synchronize().unwrap();
    world.gpu().synchronize()
}

/// Reads a result on a stream that has not waited for it, which the double must notice.
pub fn race(world: &World) -> Result<()> {
    let (bench, other) = (Bench::new(world), Bench::new(world));
    let (mut buffer, copy) = (bench.up(&[1.0f32; 4]), other.up(&[0.0f32; 4]));
    let (from, to) = (buffer.device_ptr(&bench.stream).0, copy.device_ptr(&other.stream).0);
    let gate = bench.hold();
    world.gpu().allreduce(&mut buffer, Op::Sum)?;
    unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, 16, other.stream.cu_stream()) }.result().unwrap();
    drop(gate);
    bench.stream.context().synchronize().unwrap();
    Ok(())
}
