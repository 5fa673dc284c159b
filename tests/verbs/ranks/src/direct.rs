//! Transfers from and into the program's ordinary memory.
#![allow(unsafe_code)]

use std::{fs, ptr, slice};

use halay::{Counters, ErrorKind, Op, Result, World};

use crate::sum_and_check;

/// Enough to be registered, and no multiple of anything.
const COUNT: usize = 800_003;

fn pinned_kib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// The bytes that `work` sent, and those that it sent and received with no copy.
fn traffic(world: &World, work: impl FnOnce() -> Result<()>) -> Result<[u64; 3]> {
    let read = |it: Counters| {
        [it.rdma_sent_bytes, it.rdma_direct_sent_bytes, it.rdma_direct_received_bytes]
    };
    let before = read(world.counters());
    work()?;
    let after = read(world.counters());
    Ok([0, 1, 2].map(|at| after[at] - before[at]))
}

/// The ranks together reduce half of what they receive, and could copy the rest and all they send.
pub fn copies(world: &World) -> Result<()> {
    let mut buffer = vec![0; 4 << 20];
    sum_and_check(world, &mut buffer[..COUNT], 0)?;
    let mut bytes = traffic(world, || sum_and_check(world, &mut buffer, 1))?;
    world.allreduce(&mut bytes[..], Op::Sum)?;
    let [sent, direct, placed] = bytes;
    println!("copied {} bytes", (sent - direct) + (sent / 2).saturating_sub(placed));
    Ok(())
}

/// One address has other pages behind it in each call, in each way that this can happen.
pub fn remap(world: &World) -> Result<()> {
    let (bytes, access) = (4 * COUNT, libc::PROT_READ | libc::PROT_WRITE);
    let map = |at, flags| {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: it is new memory, or replaces this test's own.
        unsafe { libc::mmap(at, bytes, access, flags, -1, 0) }
    };
    let start = map(ptr::null_mut(), 0);
    // SAFETY: it is mapped whenever this is called, and only one such slice is in use.
    let elements = || unsafe { slice::from_raw_parts_mut(start.cast::<u32>(), COUNT) };
    sum_and_check(world, elements(), 0)?;
    let pinned = pinned_kib();
    for seed in 1..4 {
        // SAFETY: no slice of it is in use.
        assert!(unsafe {
            match seed {
                1 => libc::madvise(start, bytes, libc::MADV_DONTNEED) == 0,
                2 => map(start, libc::MAP_FIXED) == start,
                _ => {
                    libc::munmap(start, bytes) == 0
                        && map(start, libc::MAP_FIXED_NOREPLACE) == start
                }
            }
        });
        let [_, direct, placed] = traffic(world, || sum_and_check(world, elements(), seed))?;
        assert!(direct > 0 && placed > 0 && pinned_kib() == pinned, "{direct} {placed}");
    }

    elements().fill(3);
    // SAFETY: it is only read from here on.
    let input = unsafe {
        assert_eq!(libc::mprotect(start, bytes, libc::PROT_READ), 0);
        slice::from_raw_parts(start.cast::<u32>(), COUNT)
    };
    let mut sums = vec![0; COUNT];
    let [sent, direct, _] = traffic(world, || world.allreduce_into(input, &mut sums, Op::Sum))?;
    assert!(direct > sent / 10 * 9 && sums.iter().all(|&sum| sum == 3 * world.size() as u32));

    let error = world.allreduce(&mut sums[world.rank()..], Op::Sum).unwrap_err();
    assert!(error.kind() == ErrorKind::Mismatch && pinned_kib() < pinned, "{error}");
    Ok(())
}

pub fn every_collective(world: &World) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let of = |rank: usize, count| Vec::from_iter((0..count as u32).map(|at| at * 7 + rank as u32));
    let summed = |count| {
        Vec::from_iter(
            of(0, count).iter().map(|it| it * size as u32 + (size * (size - 1) / 2) as u32),
        )
    };
    let places = |what: &str, work: &mut dyn FnMut() -> Result<bool>| {
        let [.., placed] = traffic(world, || work().map(|is_right| assert!(is_right, "{what}")))?;
        world.any(placed > 0).map(|is_placed| assert!(is_placed, "{what} was only copied"))
    };
    let (own, share) = (of(rank, COUNT), COUNT / size);
    places("broadcast", &mut || {
        let mut buffer = own.clone();
        world.broadcast(&mut buffer, 1).map(|()| buffer == of(1, COUNT))
    })?;
    places("allgather", &mut || {
        let mut all = vec![0; size * COUNT];
        world.allgather_into(&own, &mut all)?;
        Ok(all.chunks(COUNT).enumerate().all(|(from, part)| part == of(from, COUNT)))
    })?;
    places("alltoall", &mut || {
        let (input, mut all) = (of(rank, size * COUNT), vec![0; size * COUNT]);
        world.alltoall_into(&input, &mut all)?;
        let sent_here = |from| of(from, (rank + 1) * COUNT).split_off(rank * COUNT);
        Ok(all.chunks(COUNT).enumerate().all(|(from, part)| part == sent_here(from)))
    })?;
    places("a batch of large and small tensors", &mut || {
        let counts = [5, COUNT, 20_000, 1, 600_000, 300];
        let group = Vec::from(counts.map(|count| of(rank, count)));
        let sums = world.submit("group").grouped_allreduce(group, Op::Sum)?.wait()?;
        Ok(sums == counts.map(summed))
    })?;
    let mut scattered = vec![0; share];
    world.reduce_scatter_into(&own[..share * size], &mut scattered, Op::Sum)?;
    assert!(scattered == summed(COUNT)[rank * share..][..share]);
    Ok(())
}
