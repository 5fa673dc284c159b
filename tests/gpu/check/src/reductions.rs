//! The collectives that combine elements, against the CPU's.
//!
//! The inputs are small whole numbers, so the order of summation changes no bit.

use halay::gpu::Raw;
use halay::gpu::cudarc::driver::DevicePtr;
use halay::{Compression, DType, Op, ProcessSet, Reduction, Result, Shaped, World};
use halay_kernels::Kernels;

use crate::bench::Bench;

pub fn input(rank: usize, length: usize) -> Vec<f32> {
    (0..length).map(|at| ((at * 7 + rank * rank + at / 13 * rank) % 11) as f32 - 5.0).collect()
}

pub fn check(bench: &Bench, set: &ProcessSet, length: usize, root: usize) -> Result<()> {
    let sum = Reduction::new(Op::Sum);
    for how in [sum, sum.prescale(4.0).postscale(-0.5).compress(Compression::F16), Op::Max.into()] {
        ordered_and_named(bench, set, length, root, how)?;
    }
    let (mut wanted, mut found) = (input(set.rank(), length), bench.up(&input(set.rank(), length)));
    set.allreduce(&mut wanted, Op::Adasum)?;
    set.gpu().allreduce(&mut found, Op::Adasum)?;
    bench.expect(&found, &wanted);
    Ok(())
}

/// The two layouts of a reduction, for a `length` that is slow to check.
pub fn few(bench: &Bench, set: &ProcessSet, length: usize) -> Result<()> {
    let (own, how) = (input(set.rank(), length), Reduction::new(Op::Sum).postscale(2.0));
    let (mut wanted, mut found) = (own.clone(), bench.up(&own));
    bench.expect(&set.gpu().reduce_scatter(&found, Op::Sum)?, &set.reduce_scatter(&own, Op::Sum)?);
    set.allreduce(&mut wanted, how)?;
    set.gpu().allreduce(&mut found, how)?;
    bench.expect(&found, &wanted);
    Ok(())
}

fn ordered_and_named(
    bench: &Bench,
    set: &ProcessSet,
    length: usize,
    root: usize,
    how: Reduction,
) -> Result<()> {
    let (gpu, own) = (set.gpu(), input(set.rank(), length));
    let (mut wanted, lengths) = (own.clone(), [length / 2, 0, length]);
    set.allreduce(&mut wanted, how)?;
    let share = |length| set.reduce_scatter(&own[..length], how);
    let group = || Vec::from(lengths.map(|length| bench.up(&own[..length])));
    let blank = |length| bench.up(&vec![f32::NAN; length]);

    let in_place = set.submit("in place").gpu().allreduce(bench.up(&own), how)?;
    let apart = set.submit("apart").gpu().allreduce_into(bench.up(&own), blank(length), how)?;
    let grouped = set.submit("group").gpu().grouped_allreduce(group(), how)?;
    let scattered = set.submit("share").gpu().reduce_scatter(bench.up(&own), how)?;
    let shares = set.submit("shares").gpu().grouped_reduce_scatter(group(), how)?;

    let (mut buffer, mut output, own_share) = (bench.up(&own), blank(length), share(length)?);
    bench.expect(&gpu.reduce_scatter(&buffer, how)?, &own_share);
    gpu.allreduce_into(&buffer, &mut output, how)?;
    bench.expect(&output, &wanted);
    output = blank(own_share.len());
    gpu.reduce_scatter_into(&buffer, &mut output, how)?;
    bench.expect(&output, &own_share);
    gpu.reduce(&mut buffer, how, root)?;
    bench.expect(&buffer, if set.rank() == root { &wanted } else { &own });

    // Rows of 3 that divide evenly, from an address that is not aligned for vectors.
    let rows = length.saturating_sub(1) / 3 / set.size() * set.size();
    let (range, buffer) = (length.min(1)..length.min(1) + 3 * rows, bench.up(&own));
    let found = gpu.reduce_scatter(&Shaped::new(buffer.slice(range.clone()), [rows, 3]), how)?;
    bench.expect(&found, &set.reduce_scatter(&Shaped::new(&own[range], [rows, 3]), how)?);

    bench.expect(&in_place.wait()?, &wanted);
    let (kept, output) = apart.wait()?;
    bench.expect(&kept, &own);
    bench.expect(&output, &wanted);
    bench.expect(&scattered.wait()?.1.unwrap().buffer, &own_share);
    for ((sum, (_, output)), length) in grouped.wait()?.iter().zip(shares.wait()?).zip(lengths) {
        bench.expect(sum, &wanted[..length]);
        bench.expect(&output.unwrap().buffer, &share(length)?);
    }
    Ok(())
}

/// The last rank sits out a step.
pub fn join(bench: &Bench, set: &ProcessSet, length: usize) -> Result<()> {
    let active = 0..set.size() - 1;
    if active.contains(&set.rank()) {
        let own = input(set.rank(), length);
        let halved = Reduction::new(Op::Product).compress(Compression::BF16);
        let sum = set.submit("sum").gpu().allreduce(bench.up(&own), Op::Sum)?;
        let product =
            set.submit("product").gpu().allreduce(bench.up(&vec![2.0f64; length]), halved)?;
        let least =
            set.submit("least").gpu().allreduce(bench.up(&vec![3.0f32; length]), Op::Min)?;
        bench.expect(&least.wait()?, &vec![3.0; length]);
        let inputs: Vec<_> = active.clone().map(|rank| input(rank, length)).collect();
        let sums: Vec<f32> = (0..length).map(|at| inputs.iter().map(|one| one[at]).sum()).collect();
        bench.expect(&sum.wait()?, &sums);
        bench.expect(&product.wait()?, &vec![2f64.powi(active.len() as i32); length]);
    }
    set.join().map(drop)
}

/// Every type and operation through a raw pointer, alone and fused, against arithmetic in `f64`.
pub fn every_type(bench: &Bench, set: &ProcessSet) -> Result<()> {
    const LENGTH: usize = 301;
    let kernels = Kernels::new(1);
    let value = |rank: usize, at: usize| [1.0, 2.0, 1.0, 3.0][(at + at / 4 * rank) % 4];
    for (&dtype, &op) in
        DType::ALL.iter().flat_map(|ty| Op::ELEMENTWISE.iter().map(move |op| (ty, op)))
    {
        if op == Op::Product && set.size() > 4 {
            continue;
        }
        let own: Vec<f64> = (0..3 * LENGTH).map(|at| value(set.rank(), at)).collect();
        let mut bytes = vec![0u8; own.len() * dtype.size()];
        kernels.cast(dtype, &mut bytes, DType::F64, bytemuck::cast_slice(&own));
        let buffer = bench.up(&bytes);
        let (start, stream) =
            (buffer.device_ptr(&bench.stream).0, bench.stream.cu_stream() as usize);
        let third = |place: usize| {
            let address = start + (place * LENGTH * dtype.size()) as u64;
            unsafe { Raw::new(address, dtype, &[LENGTH], bench.gpu(), stream) }
        };
        set.gpu().allreduce(&mut third(0), op)?;
        set.submit("fused").gpu().grouped_allreduce(vec![third(1), third(2)], op)?.wait()?;

        let mut found = own;
        kernels.cast(DType::F64, bytemuck::cast_slice_mut(&mut found), dtype, &bench.down(&buffer));
        for (at, found) in found.into_iter().enumerate() {
            let column = (0..set.size()).map(|rank| value(rank, at));
            let mean = column.clone().sum::<f64>() / set.size() as f64;
            let (wanted, slack) = match op {
                Op::Sum => (column.sum(), 0.0),
                Op::Product => (column.product(), 0.0),
                Op::Min => (column.fold(9.0, f64::min), 0.0),
                Op::Max => (column.fold(0.0, f64::max), 0.0),
                _ if dtype.is_float() => (mean, if dtype.size() == 2 { 0.06 } else { 1e-6 }),
                _ => (mean.trunc(), 0.0),
            };
            assert!(
                (found - wanted).abs() <= slack,
                "{op} of {dtype} at {at}: {found} for {wanted}"
            );
        }
    }
    Ok(())
}

/// What NCCL's own average, minimum and maximum would get wrong.
pub fn edges(world: &World) -> Result<()> {
    let (bench, kernels, is_last) =
        (Bench::new(world), Kernels::new(1), world.rank() + 1 == world.size());
    let pick = |last: f64, others: f64| if is_last { last } else { others };
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let extremes = [pick(nan, -1.0), pick(-nan, infinity), pick(-0.0, 0.0), pick(-3.0, -2.0)];
        for (op, own) in
            [(Op::Average, [1.0, 49_152.0, -5.0, 0.375]), (Op::Min, extremes), (Op::Max, extremes)]
        {
            let mut bytes = vec![0u8; own.len() * dtype.size()];
            kernels.cast(dtype, &mut bytes, DType::F64, bytemuck::cast_slice(&own));
            let buffer = bench.up(&bytes);
            let (address, stream) = (buffer.device_ptr(&bench.stream).0, bench.stream.cu_stream());
            let mut raw = unsafe { Raw::new(address, dtype, &[4], bench.gpu(), stream as usize) };
            world.gpu().allreduce(&mut raw, op)?;
            let mut found = [0.0f64; 4];
            kernels.cast(
                DType::F64,
                bytemuck::cast_slice_mut(&mut found),
                dtype,
                &bench.down(&buffer),
            );
            let wanted = match op {
                Op::Min => [nan, nan, -0.0, -3.0],
                Op::Max => [nan, nan, 0.0, -2.0],
                _ => own,
            };
            assert_eq!(format!("{found:?}"), format!("{wanted:?}"), "{op} of {dtype}");
        }
    }
    Ok(())
}

/// One batch of many tensors, for counting its kernels.
pub fn one_batch(world: &World) -> Result<()> {
    let bench = Bench::new(world);
    let tensors = (1..=161).map(|length| bench.up(&vec![1.0f32; length])).collect();
    let how = Reduction::new(Op::Sum).prescale(0.5).compress(Compression::BF16);
    for sum in world.submit("all").gpu().grouped_allreduce(tensors, how)?.wait()? {
        bench.expect(&sum, &vec![world.size() as f32 / 2.0; sum.len()]);
    }
    Ok(())
}
