//! Buffers, and the check that they will fit.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use halay::{Allocation, Element, World};

use super::sizes::readable;
use crate::failure::Failure;

pub const PAGE_BYTES: usize = 4096;

/// Ordinary heap memory that starts at a multiple of some alignment.
pub struct Aligned<T> {
    storage: Vec<T>,
    start: usize,
}

/// An allreduce's buffer: the one that `--shared-buffer` asks for, or an ordinary one.
pub enum Storage<T> {
    Heap(Aligned<T>),
    Shared(Allocation<T>),
}

impl<T: Element + Default> Storage<T> {
    pub fn new(
        shared_in: Option<&World>,
        count: usize,
        alignment_bytes: usize,
    ) -> Result<Self, Failure> {
        Ok(match shared_in {
            Some(world) => Storage::Shared(world.alloc(count)?),
            None => Storage::Heap(Aligned::new(count, alignment_bytes)?),
        })
    }
}

impl<T: Element> Deref for Storage<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Storage::Heap(elements) => elements,
            Storage::Shared(elements) => elements,
        }
    }
}

impl<T: Element> DerefMut for Storage<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Storage::Heap(elements) => elements,
            Storage::Shared(elements) => elements,
        }
    }
}

impl<T: Copy + Default> Aligned<T> {
    pub fn new(count: usize, alignment_bytes: usize) -> Result<Self, Failure> {
        let mut storage = Vec::<T>::new();
        let padding = alignment_bytes / size_of::<T>();
        storage.try_reserve_exact(count.saturating_add(padding)).map_err(|_| {
            let size = readable(count as f64 * size_of::<T>() as f64);
            Failure::usage(format!("cannot allocate {size}: measure less, or raise `ulimit -v`"))
        })?;
        let start = storage.as_ptr().align_offset(alignment_bytes);
        storage.resize(start + count, T::default());
        Ok(Aligned { storage, start })
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.storage[self.start..]
    }
}

impl<T> DerefMut for Aligned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.start..]
    }
}

/// Refuses buffers that this host cannot hold. Linux would grant them, and kill something later.
pub fn check_room(bytes_per_rank: u64, local_ranks: usize, advice: &str) -> Result<(), Failure> {
    let needed = bytes_per_rank as f64 * local_ranks as f64;
    match free_bytes().into_iter().chain(cgroup_limits()).min() {
        Some(room) if needed > room as f64 => Err(Failure::usage(format!(
            "the buffers need {} of memory on this host ({} a rank), and {} is available: {advice}",
            readable(needed),
            readable(bytes_per_rank as f64),
            readable(room as f64),
        ))),
        _ => Ok(()),
    }
}

fn free_bytes() -> Option<u64> {
    let table = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = table.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    kib.trim_end_matches("kB").trim().parse::<u64>().ok()?.checked_mul(1024)
}

/// The memory limits of this process's control group and those above it, in either version.
fn cgroup_limits() -> Vec<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group).ancestors() {
            let limit = fs::read_to_string(format!("{mount}{}/{file}", group.display()));
            limits.extend(limit.ok().and_then(|text| text.trim().parse::<u64>().ok()));
        }
    }
    limits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_or_refused() {
        let buffer = Aligned::<u16>::new(5, PAGE_BYTES).unwrap();
        assert_eq!((buffer.len(), buffer.as_ptr().addr() % PAGE_BYTES), (5, 0));
        assert!(Aligned::<u16>::new(usize::MAX, PAGE_BYTES).is_err());
    }
}
