//! The processors that a rank may use, and how the ranks on one kernel share them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// The processors that a rank may use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cores {
    /// Its affinity mask, 64 processors to a word.
    pub mask: Vec<u64>,
    pub quota: Option<CpuQuota>,
}

/// A control group's limit on processor time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CpuQuota {
    /// The inode of the group's folder. Its path is `/` in every container.
    pub group: u64,
    /// In whole cores, and at least 1.
    pub cores: usize,
}

/// Some cores, and the ranks that compete for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CorePool {
    pub ranks: usize,
    pub cores: usize,
    /// What sets the number of cores, unless the ranks' affinity does.
    pub quota: Option<CpuQuota>,
}

impl Cores {
    pub fn of_this_thread() -> Self {
        let allowed: Vec<usize> = match sched_getaffinity(None) {
            Ok(set) => (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect(),
            Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
        };
        let mut mask = vec![0; allowed.last().map_or(0, |last| last / 64 + 1)];
        allowed.iter().for_each(|cpu| mask[cpu / 64] |= 1 << (cpu % 64));
        let groups = text(Path::new("/proc/self/cgroup"));
        Cores { mask, quota: CpuQuota::tightest(&groups, Path::new("/sys/fs/cgroup")) }
    }

    pub fn allowed(&self) -> impl Iterator<Item = usize> {
        (0..self.mask.len() * 64).filter(|cpu| self.mask[cpu / 64] >> (cpu % 64) & 1 == 1)
    }

    pub fn count(&self) -> usize {
        self.allowed().count().min(self.quota.map_or(usize::MAX, |quota| quota.cores)).max(1)
    }

    /// A processor for number `place` of the `ranks` that have this mask. Neighbours get the same
    /// socket, and no two get one core's hyperthreads while another core is free.
    pub fn home(&self, place: usize, ranks: usize) -> Option<usize> {
        self.home_under(Path::new("/sys/devices/system/cpu"), place, ranks)
    }

    fn home_under(&self, root: &Path, place: usize, ranks: usize) -> Option<usize> {
        let mut cores = BTreeMap::<_, Vec<usize>>::new();
        for cpu in self.allowed() {
            let first = |name| {
                let list = text(&root.join(format!("cpu{cpu}/topology/{name}")));
                list.split([',', '-', '\n']).next()?.parse::<usize>().ok()
            };
            let core = (first("physical_package_id"), first("thread_siblings_list").unwrap_or(cpu));
            cores.entry(core).or_default().push(cpu);
        }
        let position = place * cores.len();
        let threads = cores.values().nth(position / ranks.max(1))?;
        threads.get(position % ranks.max(1) * threads.len() / ranks.max(1)).copied()
    }
}

impl CpuQuota {
    /// The lowest on any of `groups` or above them. That text is as in `/proc/self/cgroup`.
    fn tightest(groups: &str, mount: &Path) -> Option<CpuQuota> {
        let folders = groups.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let root = match controllers {
                "" => mount.to_owned(),
                _ if controllers.split(',').any(|name| name == "cpu") => mount.join("cpu"),
                _ => return None,
            };
            Some(Path::new(path).ancestors().map(move |group| root.join(group)))
        });
        let quota = |folder: &Path| {
            let files = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];
            let limit = files.map(|name| text(&folder.join(name))).join(" ");
            let mut numbers = limit.split_whitespace().map(|word| word.parse::<usize>().ok());
            let cores = numbers.next()??.checked_div(numbers.next()??)?.max(1);
            Some(CpuQuota { group: fs::metadata(folder).ok()?.ino(), cores })
        };
        // Of two equal ones, the outer is shared by more ranks.
        let quotas = folders.flatten().filter_map(|folder| quota(&folder));
        quotas.reduce(|inner, outer| if outer.cores <= inner.cores { outer } else { inner })
    }
}

impl CorePool {
    /// The most crowded of the pools of `ranks`, which are on one kernel. It considers their
    /// affinity, and those quotas that `count`.
    pub fn tightest(ranks: &[&Cores], count: impl Fn(CpuQuota) -> bool) -> CorePool {
        let allowed: BTreeSet<_> = ranks.iter().flat_map(|cores| cores.allowed()).collect();
        let by_affinity = CorePool { ranks: ranks.len(), cores: allowed.len().max(1), quota: None };
        let mut members = BTreeMap::<CpuQuota, usize>::new();
        for quota in ranks.iter().filter_map(|cores| cores.quota).filter(|&quota| count(quota)) {
            *members.entry(quota).or_default() += 1;
        }
        members.into_iter().fold(by_affinity, |tightest, (quota, ranks)| {
            let pool = CorePool { ranks, cores: quota.cores.max(1), quota: Some(quota) };
            if pool.crowding() > tightest.crowding() { pool } else { tightest }
        })
    }

    /// Ranks for each core.
    pub fn crowding(self) -> f64 {
        self.ranks as f64 / self.cores as f64
    }
}

/// Empty if it cannot be read.
fn text(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn folder_of(files: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<str>)>) -> TempDir {
        let root = TempDir::new().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{}\n", text.as_ref())).unwrap();
        }
        root
    }

    #[test]
    fn a_quota_belongs_to_the_group_that_sets_it() {
        let mount = folder_of([
            ("job/cpu.max", "400000 100000"),
            ("job/0/cpu.max", "max 100000"),
            ("job/1/cpu.max", "400000 100000"),
            ("job/2/cpu.max", "50000 100000"),
            ("cpu/cpu.cfs_quota_us", "250000"),
            ("cpu/cpu.cfs_period_us", "100000"),
            ("cpu/free/cpu.cfs_quota_us", "-1"),
            ("cpu/free/cpu.cfs_period_us", "100000"),
        ]);
        let of = |folder, cores| {
            Some(CpuQuota { group: fs::metadata(mount.path().join(folder)).unwrap().ino(), cores })
        };
        for (groups, expected) in [
            ("0::/job/0", of("job", 4)),
            ("0::/job/1", of("job", 4)),
            ("0::/job/2", of("job/2", 1)),
            ("0::/elsewhere", None),
            ("3:cpuset:/job\n2:cpu,cpuacct:/free\n0::/", of("cpu", 2)),
            // A container sees its own group at the root, whatever its path is.
            ("2:cpu:/docker/0a1b", of("cpu", 2)),
        ] {
            assert_eq!(CpuQuota::tightest(groups, mount.path()), expected, "{groups}");
        }
    }

    #[test]
    fn homes_keep_off_each_others_hyperthreads_and_fill_one_socket_after_another() {
        // Four cores, which take the two sockets in turn. Processors i and i + 4 are one core.
        let root = folder_of((0..8).flat_map(|cpu| {
            [
                (format!("cpu{cpu}/topology/physical_package_id"), format!("{}", cpu % 2)),
                (
                    format!("cpu{cpu}/topology/thread_siblings_list"),
                    format!("{},{}", cpu % 4, cpu % 4 + 4),
                ),
            ]
        }));
        let homes = |root: &Path, mask, ranks| {
            let cores = Cores { mask: vec![mask], quota: None };
            Vec::from_iter((0..ranks).map(|place| cores.home_under(root, place, ranks).unwrap()))
        };
        assert_eq!(homes(root.path(), 0xff, 2), [0, 1]);
        assert_eq!(homes(root.path(), 0xff, 4), [0, 2, 1, 3]);
        assert_eq!(homes(root.path(), 0xff, 8), [0, 4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(homes(root.path(), 0b0001_0101, 2), [0, 2]);
        let unknown = root.path().join("none");
        assert_eq!(homes(&unknown, 0b1111_0000, 2), [4, 6]);
        assert_eq!(homes(&unknown, 0b101, 4), [0, 0, 2, 2]);
    }
}
