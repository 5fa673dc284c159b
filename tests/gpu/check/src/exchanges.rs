//! The collectives that move elements, against the CPU's.

use halay::gpu::Output;
use halay::gpu::cudarc::driver::CudaSlice;
use halay::{Gathered, ProcessSet, Result, Shaped};

use crate::bench::Bench;

/// The elements in a row of an uneven call.
const WIDTH: usize = 3;

/// No two ranks' elements are alike.
fn elements(rank: usize, length: usize) -> Vec<u32> {
    (0..length).map(|at| (at * 67 + rank) as u32).collect()
}

pub fn even(bench: &Bench, set: &ProcessSet, length: usize, root: usize) -> Result<()> {
    let (gpu, rank, size) = (set.gpu(), set.rank(), set.size());
    let (one, all) = (elements(rank, length), elements(rank, length * size));
    let (one_there, all_there) = (bench.up(&one), bench.up(&all));

    let named =
        [1, 2].map(|n| set.submit(format!("broadcast {n}")).gpu().broadcast(bench.up(&one), root));
    let mut found = bench.up(&one);
    gpu.broadcast(&mut found, root)?;
    bench.expect(&found, &elements(root, length));
    for pending in named {
        bench.expect(&pending?.wait()?, &elements(root, length));
    }
    let mut wanted = one.clone();
    set.scatter_into(&all, &mut wanted, root)?;
    gpu.scatter_into(&all_there, &mut found, root)?;
    bench.expect(&found, &wanted);

    if size > 1 {
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        gpu.send_receive(&one_there, next, &mut found, previous)?;
        bench.expect(&found, &elements(previous, length));
        match rank {
            0 => gpu.send(&one_there, 1)?,
            1 => gpu.receive(&mut found, 0)?,
            _ => {}
        }
    }

    let (mut wanted, mut found) = (all.clone(), bench.up(&all));
    set.gather_into(&one, &mut wanted, root)?;
    gpu.gather_into(&one_there, &mut found, root)?;
    bench.expect(&found, &wanted);
    set.alltoall_into(&all, &mut wanted)?;
    gpu.alltoall_into(&all_there, &mut found)?;
    bench.expect(&found, &wanted);
    set.allgather_into(&one, &mut wanted)?;
    gpu.allgather_into(&one_there, &mut found)?;
    bench.expect(&found, &wanted);

    let (mut wanted, mut found) = (all, all_there);
    set.allgather_in_place(&mut wanted)?;
    gpu.allgather_in_place(&mut found)?;
    bench.expect(&found, &wanted);
    Ok(())
}

pub fn uneven(bench: &Bench, set: &ProcessSet, length: usize, root: usize) -> Result<()> {
    let (gpu, rank) = (set.gpu(), set.rank());
    let rows = |to: usize| length.div_ceil(WIDTH) * [2, 0, 1][(rank + 2 * to) % 3] / 2;
    let splits: Vec<_> = (0..set.size()).map(rows).collect();
    let here = |rows: usize| Shaped::new(elements(rank, rows * WIDTH), [rows, WIDTH]);
    let there = |rows: usize| Shaped::new(bench.up(&elements(rank, rows * WIDTH)), [rows, WIDTH]);
    let (all, splits) = (splits.iter().sum(), Some(&splits[..]));
    let expect = |found: Option<Output<CudaSlice<u32>>>, wanted: Option<&Gathered<u32>>| {
        assert_eq!(found.as_ref().map(|found| &found.rows[..]), wanted.map(Gathered::rows));
        found
            .iter()
            .zip(wanted)
            .for_each(|(found, wanted)| bench.expect(&found.buffer, wanted.elements()));
    };

    let gather = set.submit("allgather").gpu().allgather(there(rows(0)))?;
    let deals = [1, 2].map(|n| set.submit(format!("deal {n}")).gpu().alltoall(there(all), splits));
    let group = set.submit("group").gpu().grouped_allgather(vec![there(rows(1)), there(2)])?;

    let (gathered, dealt) = (set.allgather(&here(rows(0)))?, set.alltoall(&here(all), splits)?);
    expect(Some(gpu.allgather(&there(rows(0)))?), Some(&gathered));
    expect(Some(gpu.alltoall(&there(all), splits)?), Some(&dealt));
    expect(gpu.gather(&there(rows(0)), root)?, (rank == root).then_some(&gathered));
    bench.expect(&gpu.scatter(&there(all), splits, root)?, &set.scatter(&here(all), splits, root)?);

    expect(gather.wait()?.1, Some(&gathered));
    for pending in deals {
        expect(pending?.wait()?.1, Some(&dealt));
    }
    for ((_, found), rows) in group.wait()?.into_iter().zip([rows(1), 2]) {
        expect(found, Some(&set.allgather(&here(rows))?));
    }
    Ok(())
}
