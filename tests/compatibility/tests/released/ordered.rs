//! Frozen at release 0.1.0: the ordered calls. Rank 0 holds `[1, 2]`, and rank 1 `[3, 4]`.

use halay::{
    Allocation, Buffer, Compression, ErrorKind, Gathered, Op, ProcessSet, Reduction, Result,
    Shaped, bf16, f16,
};

use crate::on_two_ranks;

pub const ROWS: [[i32; 2]; 2] = [[1, 2], [3, 4]];

#[test]
fn reductions() {
    on_two_ranks(|world, rank| {
        let (mine, mut output, mut share) = (ROWS[rank], vec![0; 2], 0);
        let mut total = mine;
        let (): () = world.allreduce::<[i32]>(&mut total, Op::Sum)?;
        let (): () = world.allreduce_into::<[i32], [i32]>(&mine, &mut output, Op::Product)?;
        assert_eq!((total, output), ([4, 6], vec![3, 8]));
        let mut most = mine;
        let (): () = world.reduce::<[i32]>(&mut most, Op::Max, 0usize)?;
        assert_eq!(most, [3, 4]);
        let mean: Vec<i32> = world.reduce_scatter::<[i32]>(&mine, Op::Average)?;
        let (): () = world.reduce_scatter_into::<[i32], i32>(&mine, &mut share, Op::Min)?;
        assert_eq!((mean, share), (vec![[2, 3][rank]], [1, 2][rank]));

        const HOW: Reduction =
            Reduction::new(Op::Sum).prescale(0.5f64).compress(Compression::F16).postscale(2f64);
        let (mut rounded, mut parallel) = (1025.25f32, [2f64, 0.0]);
        ProcessSet::allreduce(world, &mut rounded, HOW)?;
        world.allreduce(&mut parallel, Op::Adasum)?;
        assert_eq!((rounded, parallel), (2050.0, [2.0, 0.0]));
        let mut halves = (f16::ONE, bf16::ONE);
        world.allreduce(&mut halves.0, Op::Sum)?;
        world.allreduce(&mut halves.1, Op::Sum)?;
        assert_eq!(halves, (f16::from_f32(2.0), bf16::from_f32(2.0)));

        let mut shared: Allocation<f32> = world.alloc::<f32>(8192usize)?;
        let _: bool = shared.is_registered();
        shared[0] = 1.0;
        world.allreduce(&mut shared, Op::Sum)?;
        world.allreduce(&mut shared[..1], Op::Sum)?;
        assert_eq!(shared[..2], [4.0, 0.0]);
        Ok(())
    });
}

#[test]
fn exchanges_that_allocate() {
    on_two_ranks(|world, rank| {
        let mine = ROWS[rank];
        let all: Gathered<i32> = world.allgather::<[i32]>(&mine[..=rank])?;
        let (elements, rows): (&[i32], &[usize]) = (all.elements(), all.rows());
        assert_eq!((elements, rows), (&[1, 3, 4][..], &[1, 2][..]));
        assert_eq!(all.parts().collect::<Vec<&[i32]>>(), [&[1][..], &[3, 4]]);

        let matrix: Shaped<[i32; 2]> = Shaped::<[i32; 2]>::new(mine, [1, 2]);
        assert_eq!(matrix.shape(), Some(&[1usize, 2][..]));
        let stacked: Option<Gathered<i32>> = world.gather::<Shaped<_>>(&matrix, 1usize)?;
        assert_eq!(stacked.map(|all| all.rows().to_vec()), [None, Some(vec![1, 1])][rank]);
        assert_eq!(matrix.into_inner(), mine);

        let column: Vec<i32> = world.alltoall::<[i32]>(&mine, None)?.into_vec();
        assert_eq!(column, [[1, 3], [2, 4]][rank]);
        assert_eq!(world.alltoall(&mine, Some(&[2, 0]))?.rows(), [[2, 2], [0, 0]][rank]);
        let dealt: Vec<i32> = world.scatter::<[i32]>(&mine, Some(&[0, 2]), 0usize)?;
        assert_eq!(dealt, [&[][..], &[1, 2]][rank]);
        Ok(())
    });
}

#[test]
fn exchanges_into_the_callers_memory() {
    on_two_ranks(|world, rank| {
        let (mine, mut all, mut pair) = (ROWS[rank], [0; 4], ROWS[rank]);
        let (): () = world.broadcast::<[i32]>(&mut pair, 1usize)?;
        let (): () = world.allgather_into::<[i32], [i32]>(&mine, &mut all)?;
        assert_eq!((pair, all), ([3, 4], [1, 2, 3, 4]));
        pair = mine;
        let (): () = world.allgather_in_place::<[i32]>(&mut pair)?;
        assert_eq!(pair, [1, 4]);
        let (): () = world.alltoall_into::<[i32], [i32]>(&mine, &mut pair)?;
        assert_eq!(pair, [[1, 3], [2, 4]][rank]);
        let (): () = world.gather_into::<[i32], [i32]>(&mine[1..], &mut pair, 0usize)?;
        assert_eq!(pair, [2, 4]);
        let (): () = world.scatter_into::<[i32], [i32]>(&mine, &mut pair[..1], 1usize)?;
        assert_eq!(pair[0], [3, 4][rank]);
        // The output alone gives the literals their type.
        let mut seed = 0u64;
        world.scatter_into(&[17, 23], &mut seed, 0)?;
        assert_eq!(seed, [17, 23][rank]);
        world.barrier()
    });
}

#[test]
fn messages_and_values() {
    on_two_ranks(|world, rank| {
        let (other, mut pair) = (1 - rank, [0; 2]);
        let (): () = world.send_receive::<[i32], [i32]>(&ROWS[rank], other, &mut pair, other)?;
        assert_eq!(pair, ROWS[other]);
        if rank == 0 {
            let (): () = world.send::<[i32]>(&[5, 6], 1usize)?;
            let (): () = world.send_value::<str>("ready", 1usize)?;
            world.send_value(&1.5, 1)?;
        } else {
            let (): () = world.receive::<[i32]>(&mut pair, 0usize)?;
            assert_eq!((pair, world.receive_value::<String>(0usize)?), ([5, 6], "ready".into()));
            let text: Result<String> = world.receive_value(0);
            assert_eq!(text.unwrap_err().kind(), ErrorKind::Value);
        }

        let mut root = Some(rank);
        let (): () = world.broadcast_value::<Option<usize>>(&mut root, 1usize)?;
        let all: Vec<usize> = world.allgather_values::<usize>(&rank)?;
        let gathered: Option<Vec<usize>> = world.gather_values::<usize>(&rank, 0usize)?;
        let dealt: char = world.scatter_values::<char>(&['a', 'b'], 0usize)?;
        assert_eq!((root, &all[..], dealt), (Some(1), &[0, 1][..], ['a', 'b'][rank]));
        assert_eq!(gathered, [Some(all), None][rank]);
        Ok(())
    });
}
