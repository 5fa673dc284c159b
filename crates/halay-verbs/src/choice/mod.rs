//! Which ports to try, in what order, and under which addresses. Only `machine` does any I/O.

mod filter;
mod gid;
mod machine;
mod options;
mod pairs;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

pub use gid::Gid;
pub use machine::{Layer, Port};
pub use options::{Options, PortSettings};
pub use pairs::{Endpoint, Pair, Route, every_pair, matched_pairs, rails_among};

/// NCCL's limit too.
const MAX_PORTS: usize = 32;

/// What becomes of one port.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// The port.
    pub port: Port,
    /// The addresses that it may use, best first, or why it is skipped.
    pub gids: Result<Vec<Gid>, String>,
    /// Whether it is on the same socket as one of the rank's cores, or nothing says otherwise.
    pub is_near: bool,
}

/// A verdict on each of `ports`, for a rank that runs on `cores`. The taken come first: in the order
/// of `HALAY_HCA` if that is set, and else the fastest and then the nearest.
pub fn choose(ports: Vec<Port>, options: &Options, cores: &[usize]) -> Vec<Verdict> {
    let alive: Vec<_> = ports.iter().filter(|port| port.objection().is_none()).collect();
    let (allowed, in_force) = filter::apply(&options.filters, &alive);
    let place = |port: &Port| allowed.iter().position(|name| *name == port.name());
    let judge = |port: Port| {
        let gids = match (port.objection(), place(&port)) {
            (Some(objection), _) => Err(objection),
            _ if options.disabled => Err("NCCL_IB_DISABLE is set".into()),
            (None, None) => Err(format!("barred by {in_force}")),
            (None, Some(_)) => gid::candidates(&port, options),
        };
        Verdict { is_near: port.is_near(cores), port, gids }
    };
    let mut verdicts: Vec<_> = ports.into_iter().map(judge).collect();
    verdicts.sort_by_key(|Verdict { port, gids, is_near }| match gids {
        Err(_) => (true, None, Reverse(0), false),
        Ok(_) => {
            (false, place(port).filter(|_| options.is_ordered()), Reverse(port.mbits_s), !is_near)
        }
    });
    for beyond in verdicts.iter_mut().skip(MAX_PORTS).filter(|verdict| verdict.gids.is_ok()) {
        beyond.gids = Err(format!("a rank uses at most {MAX_PORTS} ports"));
    }
    verdicts
}

/// The place of `local_rank` among the ranks of its host that prefer the same ports, and their
/// number. `cores` has those of each rank there.
pub fn place_among_sharers(
    verdicts: &[Verdict],
    options: &Options,
    cores: &[Vec<usize>],
    local_rank: usize,
) -> (usize, usize) {
    let is_sharer = |cores: &&Vec<usize>| {
        let mut taken = verdicts.iter().filter(|verdict| verdict.gids.is_ok());
        options.is_ordered() || taken.all(|taken| taken.port.is_near(cores) == taken.is_near)
    };
    (
        cores.iter().take(local_rank).filter(is_sharer).count(),
        cores.iter().filter(is_sharer).count(),
    )
}
