//! The variables that torchrun gives a rank. Without them, a script that was written for it would
//! take each rank for a job of its own.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::agent_group::AgentGroup;
use crate::plan::Site;
use crate::protocol::{Assignment, MasterOffer, Order, Report};
use crate::system::random_hex;
use crate::{Error, Job};

/// An elastic job has no lasting size. A script that needs one fails as it reads this for a number,
/// and shows it.
const NO_SIZE: &str = "none, since this job is elastic: join it with Halay's elastic interface, or \
                       leave out --min-np, --max-np and --host-discovery-script";

/// Halay's ranks know by its start that no torchrun lies between them and `halay run`.
pub fn run_id() -> io::Result<String> {
    Ok(format!("halay-run-{}", random_hex::<8>()?))
}

/// Adds the variables that are the same on all ranks of one attempt at `job`.
pub fn of_attempt(job: Job, run_id: &str, restarts: usize) -> Job {
    let max_restarts = job.max_restarts;
    job.env("TORCHELASTIC_RUN_ID", run_id)
        .env("TORCHELASTIC_RESTART_COUNT", restarts.to_string())
        .env("TORCHELASTIC_MAX_RESTARTS", max_restarts.to_string())
        // No store runs before the ranks do, so rank 0 must start one.
        .env("TORCHELASTIC_USE_AGENT_STORE", "False")
}

/// The variables of the site that is number `index` of `count`.
pub fn of_site(
    index: usize,
    count: usize,
    address: &str,
    port: u16,
) -> [(&'static str, String); 4] {
    [
        ("GROUP_RANK", index.to_string()),
        ("GROUP_WORLD_SIZE", count.to_string()),
        ("MASTER_ADDR", address.into()),
        ("MASTER_PORT", port.to_string()),
    ]
}

/// The variables of one rank, or one worker, which is in `slot` on its host.
pub fn of_rank(assignment: &Assignment, rank: usize, slot: usize) -> [(&'static str, String); 7] {
    let size = assignment.size.map_or(NO_SIZE.into(), |size| size.to_string());
    [
        ("RANK", rank.to_string()),
        ("WORLD_SIZE", size.clone()),
        ("LOCAL_RANK", slot.to_string()),
        ("LOCAL_WORLD_SIZE", assignment.local_size.to_string()),
        ("ROLE_NAME", "default".into()),
        ("ROLE_RANK", rank.to_string()),
        ("ROLE_WORLD_SIZE", size),
    ]
}

/// Each site's `MASTER_ADDR`, and `MASTER_PORT`. The agents must have had no other orders.
pub async fn find_master(
    job: &Job,
    agent_group: &mut AgentGroup,
    sites: &[Site],
) -> Result<(Vec<String>, u16), Error> {
    let given = |name| job.variable(name).map(|value| value.to_string_lossy().into_owned());
    let (address, port) = (given("MASTER_ADDR"), given("MASTER_PORT"));
    let port = port.and_then(|port| port.trim().parse().ok()).filter(|&port| port > 0);
    // Halay's own commands use neither.
    let is_probed = job.program.is_some() && address.is_none() && sites.len() > 1;
    let variables = job.assignment(&sites[0], None, &[]).variables;
    agent_group.order(0, Order::ReserveMaster { variables, port, is_probed });

    let (mut offer, mut reached) = (None, BTreeMap::new());
    let offer: MasterOffer = loop {
        match agent_group.next().await {
            (_, Err(fault)) => return Err(Error::Hosts(vec![fault])),
            (0, Ok(Report::Master(made))) => {
                let others = (1..sites.len()).filter(|_| is_probed);
                others.for_each(|site| agent_group.order(site, Order::ProbeMaster(made.clone())));
                offer = Some(made);
            }
            (site, Ok(Report::Reached(places))) => _ = reached.insert(site, places),
            _ => {}
        }
        if let Some(offer) = offer.take_if(|_| !is_probed || reached.len() + 1 == sites.len()) {
            break offer;
        }
    };
    if let Some((&site, _)) = reached.iter().find(|(_, places)| places.is_empty()) {
        let _ = writeln!(
            io::stderr(),
            "halay: warning: {} cannot dial {} at port {} of {}, so MASTER_ADDR will not work \
             there; see `halay doctor`, or give -x MASTER_ADDR=... and -x MASTER_PORT=...",
            sites[site].name(),
            sites[0].name(),
            offer.port,
            offer.addresses.join(", "),
        );
    }
    let places = choose(offer.addresses.len(), sites.len(), &reached);
    let address = |place: usize| offer.addresses.get(place).cloned().unwrap_or_default();
    Ok((places.into_iter().map(address).collect(), offer.port))
}

/// Each site gets the address that most have `reached`, unless it has reached only others.
fn choose(addresses: usize, sites: usize, reached: &BTreeMap<usize, Vec<usize>>) -> Vec<usize> {
    let callers = |place: &usize| reached.values().filter(|own| own.contains(place)).count();
    let common = (0..addresses).rev().max_by_key(callers).unwrap_or(0);
    let other = |site| reached.get(&site).filter(|own| !own.contains(&common))?.iter().min();
    (0..sites).map(|site| other(site).copied().unwrap_or(common)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_share_the_best_address_that_they_can() {
        let chosen = |reached: [&[usize]; 3]| {
            choose(3, 4, &(1..).zip(reached.map(<[usize]>::to_vec)).collect())
        };
        assert_eq!(chosen([&[2, 1], &[1, 2], &[2, 1]]), [1, 1, 1, 1]);
        assert_eq!(chosen([&[1, 2], &[2], &[]]), [2, 2, 2, 2]);
        assert_eq!(chosen([&[1], &[0], &[1]]), [1, 1, 0, 1]);
    }
}
