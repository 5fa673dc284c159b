//! Trying each pair of two hosts' RDMA ports, for `halay doctor` and `halay bench links`.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use halay::World;
use halay_bootstrap::checkup::Group;
use halay_bootstrap::checkup::cards::{Card, State, Survey, partner, rounds};
use halay_verbs::{Rdma, Role, SideChannel, Trial, Verdict};

/// This host's ports, if any are open, and the verdict on each.
#[derive(Default)]
pub struct Ports(pub Option<Rdma>, pub Vec<Verdict>);

/// A trial, after the places of its sender and its receiver among the survey's hosts.
pub type Placed = (usize, usize, Trial);

struct Messages<'a> {
    world: &'a World,
    peer: usize,
}

/// Tries this host's ports with those of each host that it meets in the first `most_rounds` rounds,
/// and adds all hosts' ports to `survey`. Returns the trials that this rank sent in.
pub fn survey_ports(
    world: &World,
    group: &Group,
    survey: &mut Survey,
    ports: &Ports,
    most_rounds: usize,
    duration: Option<Duration>,
) -> io::Result<Vec<Placed>> {
    let (cards, count) = (group.gather(&ports.cards())?, survey.hosts.len());
    let (mut placed, mut links) = (Vec::new(), Vec::new());
    if let Some(own) = survey.hosts.iter().position(|host| host.rank == world.rank()) {
        let rounds = 0..rounds(count).min(most_rounds);
        for other in rounds.filter_map(|round| partner(own, round, count)) {
            let trials = try_ports(world, ports.0.as_ref(), survey.hosts[other].rank, duration)?;
            if own < other {
                links.extend(counterparts(&trials).map(|trial| (own, other, trial.clone())));
            }
            placed.extend(trials.into_iter().map(|trial| (own, other, trial)));
        }
    }
    survey.hosts.iter_mut().for_each(|host| host.cards.extend_from_slice(&cards[host.rank]));
    for (near, far, trial) in group.gather(&links)?.into_iter().flatten() {
        survey.add_link([(near, &trial.from), (far, &trial.to)], trial.outcome.err());
    }
    Ok(placed)
}

impl Ports {
    /// A port that is active, but barred or unusable, is left out.
    fn cards(&self) -> Vec<Card> {
        let card = |Verdict { port, gids, .. }: &Verdict| {
            let (name, mbits_s) = (port.name(), Some(port.mbits_s).filter(|&rate| rate > 0));
            let state = match self.0 {
                Some(_) if gids.is_ok() => State::Up,
                _ if port.state != "ACTIVE" => State::Down,
                _ => return None,
            };
            let mtu_bytes = self.0.as_ref().and_then(|rdma| rdma.mtu_bytes(&name));
            Some(Card { name, state, mtu_bytes, mbits_s })
        };
        self.1.iter().filter_map(card).collect()
    }
}

/// One trial for each port at most, by which to judge it: that with the port of the same name, or
/// else one that worked. Many fabrics join only some pairs, so a failure counts only if one of the
/// two ports reaches nothing at all.
fn counterparts(trials: &[Trial]) -> impl Iterator<Item = &Trial> {
    let working = || trials.iter().filter(|trial| trial.outcome.is_ok());
    let ports: BTreeSet<_> = trials.iter().map(|trial| &trial.from).collect();
    ports.into_iter().filter_map(move |port| {
        let any = working().find(|trial| trial.from == *port);
        let is_reached = working().any(|trial| trial.to == *port);
        let namesake = trials.iter().find(|trial| trial.from == *port && trial.to == *port);
        namesake.filter(|trial| trial.outcome.is_ok() || any.is_none() || !is_reached).or(any)
    })
}

/// Tries this rank's ports with those of `peer`, which does the same. There are no trials if either
/// has none. See [`Rdma::try_every_pair`].
fn try_ports(
    world: &World,
    rdma: Option<&Rdma>,
    peer: usize,
    duration: Option<Duration>,
) -> io::Result<Vec<Trial>> {
    let mut side_channel = Messages { world, peer };
    let peer_has_ports = side_channel.swap(&[rdma.is_some().into()])? == [1];
    let role = if world.rank() < peer { Role::Leader } else { Role::Follower };
    rdma.filter(|_| peer_has_ports)
        .map_or(Ok(Vec::new()), |rdma| rdma.try_every_pair(&mut side_channel, role, duration))
}

impl SideChannel for Messages<'_> {
    fn swap(&mut self, own: &[u8]) -> io::Result<Vec<u8>> {
        let (send, receive) =
            (|| self.world.send_value(own, self.peer), || self.world.receive_value(self.peer));
        let theirs = match self.world.rank() < self.peer {
            true => send().and_then(|()| receive()),
            false => receive().and_then(|theirs| send().map(|()| theirs)),
        };
        theirs.map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host has the ports a and b, and the pairs in `working` reach each other.
    fn chosen(working: &str) -> String {
        let trial = |pair: &str| Trial {
            from: pair[..1].into(),
            to: pair[1..].into(),
            mtu_bytes: 4096,
            outcome: if working.contains(pair) { Ok(None) } else { Err("no answer".into()) },
        };
        let trials = ["aa", "ab", "ba", "bb"].map(trial);
        let pairs = counterparts(&trials).map(|trial| format!("{}{}", trial.from, trial.to));
        pairs.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_port_is_judged_with_its_namesake_unless_they_are_on_different_rails() {
        for working in ["aa ab ba bb", "aa bb", "aa ba", "aa ab", ""] {
            assert_eq!(chosen(working), "aa bb", "{working}");
        }
        assert_eq!(chosen("ab ba"), "ab ba");
    }
}
