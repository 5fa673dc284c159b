//! Finds the processes of a job by their ancestry.

use std::collections::HashMap;
use std::{fs, iter};

use rustix::process::{Pid, getpid};

/// Every process below `roots`, parents before their children.
pub fn of(roots: impl IntoIterator<Item = Pid>) -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        // A process may end while it is being looked at.
        if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent_in(&stat)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found: Vec<_> =
        roots.into_iter().filter_map(|root| children.remove(&root)).flatten().collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

/// Whether this process started the one numbered `pid`, however indirectly.
pub fn include(pid: i32) -> bool {
    let parent = |pid: &Pid| parent_in(&fs::read(format!("/proc/{pid}/stat")).ok()?);
    iter::successors(Pid::from_raw(pid.max(0)), parent).skip(1).any(|pid| pid == getpid())
}

/// Reads `pid (name) state parent ...`, where the name may hold any bytes.
fn parent_in(stat: &[u8]) -> Option<Pid> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    parse_pid(str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?)
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&pid| pid > 0)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_disguise_the_parent() {
        assert_eq!(parent_in(b"12 (a) S 1 \xff) R 34 12 12 0"), Pid::from_raw(34));
    }
}
