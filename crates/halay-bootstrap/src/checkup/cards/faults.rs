//! What is wrong with which card. A card is blamed only where its counterparts do better.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::Serialize;

use super::networks::{LOW, Network, Networks, median};
use super::{Direction, End, State, Survey, readable_rate};
use crate::checkup::Level;

/// What can be amiss with a card, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// It is down or reaches nobody, and its counterparts work.
    Dead,
    /// All that it sends or receives is slow, or it reports a lower speed than its counterparts.
    Slow,
    /// One of its links is slow, and neither end can be blamed.
    SlowLink,
    /// Its MTU is not that of its counterparts.
    Mtu,
    /// One of its links fails, and neither end can be blamed.
    DeadLink,
    /// Most hosts have a card on some network, and this host has none.
    Missing,
    /// Its rate is unknown, or is low because the hosts or the network were busy.
    Unmeasured,
    /// It reaches nobody, and nor does any counterpart.
    Unconnected,
}

pub struct Fault {
    pub host: usize,
    pub card: String,
    pub kind: Kind,
    /// Finishes a sentence that starts with the card's name.
    pub what: String,
}

/// The faults of a survey.
pub struct Faults<'a> {
    survey: &'a Survey,
    networks: &'a Networks,
    pub all: Vec<Fault>,
    /// The hosts, sender first, between which some fault slows the traffic.
    pub slowed: HashSet<[usize; 2]>,
}

impl Kind {
    pub(super) fn level(self) -> Level {
        match self {
            Kind::Dead | Kind::Slow | Kind::SlowLink => Level::Problem,
            Kind::Mtu | Kind::DeadLink | Kind::Missing => Level::Warning,
            Kind::Unmeasured | Kind::Unconnected => Level::Ok,
        }
    }

    pub(super) fn fix(self) -> &'static str {
        match self {
            Kind::Dead => "check the card's cable, switch port and address",
            Kind::Slow => "check the card's cable, switch port and slot, and its error counters",
            Kind::SlowLink => "check both cards and the switches between them",
            Kind::Mtu => "give all cards of one network the same MTU",
            Kind::DeadLink => {
                "if the cards should be joined, check both and the switches between them"
            }
            Kind::Missing => "if the host should have that card, see whether `halay info` lists it",
            Kind::Unmeasured | Kind::Unconnected => "",
        }
    }
}

impl<'a> Faults<'a> {
    pub fn find(survey: &'a Survey, networks: &'a Networks) -> Self {
        let mut faults = Faults { survey, networks, all: Vec::new(), slowed: HashSet::new() };
        faults.find_down();
        for network in &networks.all {
            faults.find_unreached(network);
            if network.works {
                faults.find_slow(network);
                faults.find_other_mtus(network);
                faults.find_missing(network);
            }
        }
        faults
    }

    /// A card that is in no link has no network, so its counterparts are those of its name.
    fn find_down(&mut self) {
        let hosts = self.survey.hosts.iter().enumerate();
        let ends = hosts.flat_map(|(at, host)| (0..host.cards.len()).map(move |card| (at, card)));
        // For each name, the cards that work and those that had none to be tried with.
        let mut counts = HashMap::<&str, [usize; 2]>::new();
        for end in ends.clone().filter(|&end| self.survey.card(end).state == State::Up) {
            let [working, untried] = counts.entry(&self.survey.card(end).name).or_default();
            match self.networks.cards.get(&end) {
                Some(member) => *working += usize::from(member.works()),
                None => *untried += 1,
            }
        }
        for end in ends {
            let (card, hosts) = (self.survey.card(end), self.survey.hosts.len());
            let [working, untried] = counts.get(&*card.name).copied().unwrap_or_default();
            let why = match card.state {
                State::Down if 2 * (working + untried) >= hosts => "it is down",
                State::NoAddress if 2 * working > hosts => "it has no address",
                _ => continue,
            };
            self.add(end, Kind::Dead, format!("is dead: {why}, unlike its counterparts"));
        }
    }

    fn find_unreached(&mut self, network: &Network) {
        let (survey, cards) = (self.survey, &self.networks.cards);
        let far_end = |end: End, link: usize| {
            let [one, other] = survey.links[link].ends;
            if one == end { other } else { one }
        };
        let is_dead = |end: End| {
            let member = &cards[&end];
            !member.works() && member.links.iter().any(|&link| cards[&far_end(end, link)].works())
        };
        for &end in &network.cards {
            let failures = cards[&end].links.iter();
            let mut failures = failures.filter_map(|&link| {
                Some((far_end(end, link), survey.links[link].failure.as_ref()?))
            });
            if !network.works && network.cards.len() > 2 {
                self.add(end, Kind::Unconnected, "reaches nobody, like its counterparts".into());
            } else if is_dead(end) {
                let why = failures.next().map_or("", |(_, why)| why);
                let what = format!("is dead: it reaches nobody ({why}), unlike its counterparts");
                self.add(end, Kind::Dead, what);
                for &link in &cards[&end].links {
                    let other = far_end(end, link).0;
                    self.slowed.extend([[end.0, other], [other, end.0]]);
                }
            } else {
                for (far, why) in failures.filter(|&(far, _)| !is_dead(far)) {
                    let doubt = match network.cards.len() {
                        2 => {
                            ", and two hosts cannot tell which is dead, or whether they are joined"
                        }
                        _ => "",
                    };
                    let what = format!("does not reach {} ({why}){doubt}", self.label(far));
                    self.add(end, Kind::DeadLink, what);
                }
            }
        }
    }

    /// Each low rate is put down to one cause: a card's own report, its sender, its receiver, or
    /// else its link.
    fn find_slow(&mut self, network: &Network) {
        let (survey, networks) = (self.survey, self.networks);
        let members = || network.cards.iter().map(|end| (*end, &networks.cards[end]));
        let directions = || members().flat_map(|(_, member)| member.directions[0].iter().copied());
        let mut unexplained: BTreeSet<_> =
            directions().filter(|&one| networks.is_low(survey, one)).collect();
        let rates = |gbits_s: f64, usual_gbits_s: f64| {
            format!("{}, where {} is usual", readable_rate(gbits_s), readable_rate(usual_gbits_s))
        };

        let reported = |end: End| survey.card(end).mbits_s.map(|mbits_s| f64::from(mbits_s) / 1e3);
        let usual = median(network.cards.iter().filter_map(|&end| reported(end))).unwrap_or(0.0);
        for (end, member) in members().filter(|(_, member)| member.works()) {
            if let Some(own) = reported(end).filter(|&own| own < LOW * usual) {
                self.add(end, Kind::Slow, format!("is slow: it reports {}", rates(own, usual)));
                self.explain(member.directions.concat(), &mut unexplained);
            }
        }
        for (role, verb) in ["sends", "receives"].into_iter().enumerate() {
            for (end, member) in members() {
                let all = &member.directions[role];
                if all.len() > 1
                    && all.iter().all(|&one| networks.is_low(survey, one))
                    && all.iter().any(|one| unexplained.contains(one) && self.is_certain(*one))
                {
                    let best = member.best_gbits_s(survey)[role].unwrap_or(0.0);
                    let what = format!("is slow: it {verb} {}", rates(best, network.usual_gbits_s));
                    self.add(end, Kind::Slow, what);
                    self.explain(all.clone(), &mut unexplained);
                }
            }
        }
        let doubt = match network.cards.len() {
            2 => ", and two hosts cannot tell which end is at fault",
            _ => "",
        };
        for direction in directions() {
            let [sender, receiver] = survey.ends(direction);
            if unexplained.contains(&direction) && self.is_certain(direction) {
                let rates = rates(survey.gbits_s(direction).unwrap_or(0.0), network.usual_gbits_s);
                for (end, way, far) in [(sender, "to", receiver), (receiver, "from", sender)] {
                    let what = format!("has a slow link {way} {}: {rates}{doubt}", self.label(far));
                    self.add(end, Kind::SlowLink, what);
                }
                self.slowed.insert([sender.0, receiver.0]);
            }
        }
        // RDMA ports have no measurements here, and a network of them no usual rate.
        for (end, member) in members().filter(|_| network.usual_gbits_s > 0.0) {
            let is_unknown = |one: &Direction| {
                survey.gbits_s(*one).is_none()
                    || unexplained.contains(one) && !self.is_certain(*one)
            };
            if member.works() && member.directions.iter().any(|all| all.iter().all(is_unknown)) {
                let what = "could not be timed, since the hosts or the network were busy, or \
                            transfers failed";
                self.add(end, Kind::Unmeasured, what.into());
            }
        }
    }

    /// The usual MTU is the most common, and of two as common the larger.
    fn find_other_mtus(&mut self, network: &Network) {
        let mtus =
            network.cards.iter().filter_map(|&end| Some((end, self.survey.card(end).mtu_bytes?)));
        let (mtus, mut counts) = (Vec::from_iter(mtus), BTreeMap::<u32, usize>::new());
        mtus.iter().for_each(|&(_, mtu)| *counts.entry(mtu).or_default() += 1);
        let Some((usual, _)) = counts.into_iter().max_by_key(|&(_, count)| count) else { return };
        for (end, mtu) in mtus.into_iter().filter(|&(_, mtu)| mtu != usual) {
            self.add(end, Kind::Mtu, format!("has MTU {mtu}, where {usual} is usual"));
        }
    }

    fn find_missing(&mut self, network: &Network) {
        let joined: HashSet<_> = network.cards.iter().map(|&(host, _)| host).collect();
        let (hosts, name) = (&self.survey.hosts, &self.survey.card(network.cards[0]).name);
        for (at, host) in hosts.iter().enumerate().filter(|_| 2 * joined.len() > hosts.len()) {
            let has_it = joined.contains(&at) || host.cards.iter().any(|card| card.name == *name);
            if !has_it && host.unchecked.is_none() {
                let what = format!("is missing: {} other hosts have such a card", joined.len());
                self.all.push(Fault { host: at, card: name.clone(), kind: Kind::Missing, what });
            }
        }
    }

    /// Whether the link itself set most of the measurements.
    fn is_certain(&self, (link, sender): Direction) -> bool {
        let samples = &self.survey.links[link].samples[sender];
        2 * samples.iter().filter(|sample| sample.is_link_limited).count() > samples.len()
    }

    fn explain(&mut self, directions: Vec<Direction>, unexplained: &mut BTreeSet<Direction>) {
        for direction in directions {
            unexplained.remove(&direction);
            self.slowed.insert(self.survey.ends(direction).map(|(host, _)| host));
        }
    }

    fn label(&self, end: End) -> String {
        format!("{} of {}", self.survey.card(end).name, self.survey.hosts[end.0].name)
    }

    fn add(&mut self, end: End, kind: Kind, what: String) {
        self.all.push(Fault { host: end.0, card: self.survey.card(end).name.clone(), kind, what });
    }
}
