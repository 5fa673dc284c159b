//! What a steady step must not ask of the driver, or of the other ranks' CPUs.

use std::fs;

use halay::{Compression, Op, Reduction, Result, World};

use crate::bench::Bench;
use crate::double;

const CALLS: u32 = 50;
/// That of `tcpi_data_segs_out`, among the words of Linux's `tcp_info`.
const SEGMENTS_SENT: usize = 39;

/// Gathers, reduce-scatters and fused gradients, with the GPU held so that none is retired.
pub fn steady_step(world: &World) -> Result<()> {
    let (bench, how) = (Bench::new(world), Reduction::new(Op::Average).compress(Compression::F16));
    let (mut shard, mut whole) =
        (bench.up(&[1.0f32; 64]), bench.up(&vec![0.0f32; 64 * world.size()]));
    let mut gradients = Vec::from_iter((1..40).map(|length| bench.up(&vec![1.0f32; length])));
    let mut step = || {
        world.gpu().allgather_into(&shard, &mut whole)?;
        world.gpu().reduce_scatter_into(&whole, &mut shard, Op::Average)?;
        world.gpu().allreduce(&mut shard, Op::Max)?;
        world.scope(|scope| {
            for (layer, gradient) in gradients.iter_mut().enumerate() {
                drop(scope.submit(format!("{layer}")).gpu().allreduce(gradient, how)?);
            }
            Ok(())
        })
    };
    step()?;
    let counts =
        || [double::ALLOCATIONS, double::HOST_WAITS, double::HOST_COPIES].map(double::count);
    let (before, gate) = (counts(), bench.hold());
    (0..5).try_for_each(|_| step())?;
    assert_eq!(counts(), before);
    drop(gate);
    bench.expect(&shard, &[1.0; 64]);
    gradients.iter().for_each(|gradient| bench.expect(gradient, &vec![1.0; gradient.len()]));
    Ok(())
}

/// Prints how many messages a call of the style `$STYLE` costs, beyond those of a barrier in that
/// style. The two ranks must use TCP.
pub fn rounds(world: &World) -> Result<()> {
    let (bench, is_named) = (Bench::new(world), std::env::var("STYLE").unwrap() == "named");
    let call = || match is_named {
        true => {
            Ok(world.submit("sum").gpu().allreduce(bench.up(&[1u32]), Op::Sum)?.wait().map(drop)?)
        }
        false => world.gpu().allreduce(&mut bench.up(&[1u32]), Op::Sum),
    };
    let barrier = || match is_named {
        true => Ok(world.submit("barrier").barrier()?.wait()?),
        false => world.barrier(),
    };
    call().and_then(|()| barrier())?;
    let cost = |call: &dyn Fn() -> Result<()>| {
        let before = segments_sent();
        (0..CALLS).try_for_each(|_| call()).map(|()| (segments_sent() - before + CALLS / 2) / CALLS)
    };
    let (own, least) = (cost(&call)?, cost(&barrier)?);
    assert!(least > 0, "the ranks do not use TCP");
    println!("{} further rounds", own - least);
    Ok(())
}

fn segments_sent() -> u32 {
    let sent_by = |entry: std::io::Result<fs::DirEntry>| {
        let descriptor = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let mut info = [0u32; SEGMENTS_SENT + 1];
        let (to, mut bytes) = (info.as_mut_ptr().cast(), size_of_val(&info) as u32);
        unsafe { libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, to, &mut bytes) };
        Some(info[SEGMENTS_SENT])
    };
    fs::read_dir("/proc/self/fd").unwrap().filter_map(sent_by).sum()
}
