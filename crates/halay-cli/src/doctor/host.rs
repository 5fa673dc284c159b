//! A host's limits, and what on it trips the libraries that a job uses beside Halay.

use std::fs;
use std::net::ToSocketAddrs;

use halay_bootstrap::checkup::Finding;
use rustix::fs::{Access, access, statvfs};
use rustix::process::{Resource, getrlimit};

/// Docker gives a container 64 MiB.
const ROOMY_SHM_BYTES: u64 = 256 << 20;
const ROOMY_LOCKED_BYTES: u64 = 64 << 20;
const FEWEST_PROCESSES: u64 = 256;

pub fn check(ranks: usize) -> Vec<Finding> {
    let mut found = limits(ranks);
    found.extend(shm_directory());
    found.extend(own_name());
    found
}

fn limits(ranks: usize) -> Vec<Finding> {
    let has_rdma =
        fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some());
    let wanted = [
        (Resource::Nofile, "open files", 128 + 4 * ranks as u64, 'n', "nofile"),
        (Resource::Nproc, "processes", FEWEST_PROCESSES, 'u', "nproc"),
        (
            Resource::Memlock,
            "locked bytes",
            if has_rdma { ROOMY_LOCKED_BYTES } else { 0 },
            'l',
            "memlock",
        ),
    ];
    let (mut found, mut enough) = (Vec::new(), Vec::new());
    for (resource, name, least, flag, key) in wanted {
        match getrlimit(resource).current {
            Some(limit) if limit < least => found.push(Finding::warning(
                "limits",
                format_args!("the limit on {name} is {limit}, and a job may need {least}"),
                format_args!("raise `ulimit -{flag}`: {key} in /etc/security/limits.conf, or docker's --ulimit {key}"),
            )),
            Some(limit) => enough.push(format!("{limit} {name}")),
            None => enough.push(format!("unlimited {name}")),
        }
    }
    found.extend((!enough.is_empty()).then(|| Finding::ok("limits", enough.join(", "))));
    found
}

fn shm_directory() -> Option<Finding> {
    let what = match access("/dev/shm", Access::WRITE_OK).and_then(|()| statvfs("/dev/shm")) {
        Err(cause) => format!("it cannot be written: {cause}"),
        Ok(space) => match space.f_bavail.saturating_mul(space.f_frsize) {
            // A tmpfs with no limit counts no blocks.
            free if free >= ROOMY_SHM_BYTES || space.f_blocks == 0 => return None,
            free => format!("it has only {} MiB free", free >> 20),
        },
    };
    let fix = "Halay does not use it, but NCCL and PyTorch's data loaders do: give docker \
               --shm-size=8g, or the pod an emptyDir in memory";
    Some(Finding::warning("/dev/shm", what, fix))
}

/// Harmless to Halay, and so common that it is no warning.
fn own_name() -> Option<Finding> {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").ok()?;
    let mut addresses =
        (name.trim(), 0).to_socket_addrs().into_iter().flatten().map(|found| found.ip());
    let resolved = match addresses.next() {
        None => "nothing".into(),
        Some(first) if first.is_loopback() && addresses.all(|other| other.is_loopback()) => {
            first.to_string()
        }
        Some(_) => return None,
    };
    Some(Finding::ok(
        "name",
        format_args!("its own name resolves to {resolved}, which trips Gloo but not Halay"),
    ))
}
