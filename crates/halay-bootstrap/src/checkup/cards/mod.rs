//! The check of each network card, which `halay doctor` and `halay bench links` share.
//!
//! A job stripes over a host's cards and leaves out those that fail, so its own links hide a bad
//! one. Here each card is tried alone. A *link* joins a card of one host to a card of another, and
//! the cards that links join, directly or not, are a *network*. A card is judged against its
//! *counterparts*, the other cards of its network.

mod faults;
mod measure;
mod networks;
mod rate;
mod schedule;
#[cfg(test)]
mod tests;
mod verdict;

pub use faults::Kind;
pub use rate::readable_rate;
pub use schedule::{partner, rounds};
use serde::{Deserialize, Serialize};
pub use verdict::{CardReport, Verdict};

/// What was found out about every host's cards. All ranks hold the same.
#[derive(Default)]
pub struct Survey {
    /// In order of rank.
    pub hosts: Vec<Host>,
    links: Vec<Link>,
}

/// One host's cards.
pub struct Host {
    /// The rank that speaks for it.
    pub rank: usize,
    /// Fit to print, and unlike any other's.
    pub name: String,
    /// Its interfaces, and then any RDMA ports.
    pub cards: Vec<Card>,
    /// Why its interfaces were not tried.
    unchecked: Option<String>,
}

/// A network interface or an RDMA port.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Card {
    pub name: String,
    pub state: State,
    pub mtu_bytes: Option<u32>,
    /// The speed that it reports.
    pub mbits_s: Option<u32>,
}

/// Whether a job would try a card.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// It would.
    Up,
    /// It has no link, or is switched off.
    Down,
    /// Nobody has set it up, or its address went away with its link.
    NoAddress,
}

/// The places of a host in the survey, and of a card in that host.
type End = (usize, usize);

struct Link {
    /// The first is the one that dials.
    ends: [End; 2],
    /// Why neither end reaches the other.
    failure: Option<String>,
    /// Each measurement of the data that each end sent.
    samples: [Vec<rate::Sample>; 2],
}

/// The place of a link in the survey, and that of the sender among its ends.
type Direction = (usize, usize);

impl Survey {
    /// Records that two cards, each given by its host's place and its name, were tried with each
    /// other. A card that its host did not list is ignored.
    pub fn add_link(&mut self, ends: [(usize, &str); 2], failure: Option<String>) {
        let find = |(host, name): (usize, &str)| {
            Some((host, self.hosts.get(host)?.cards.iter().position(|card| card.name == name)?))
        };
        if let [Some(near), Some(far)] = ends.map(find) {
            self.links.push(Link { ends: [near, far], failure, samples: Default::default() });
        }
    }

    fn card(&self, (host, card): End) -> &Card {
        &self.hosts[host].cards[card]
    }

    /// Both directions of every link that works.
    fn directions(&self) -> impl Iterator<Item = Direction> {
        let working = self.links.iter().enumerate().filter(|(_, link)| link.failure.is_none());
        working.flat_map(|(link, _)| [(link, 0), (link, 1)])
    }

    /// The sender and the receiver.
    fn ends(&self, (link, sender): Direction) -> [End; 2] {
        [sender, 1 - sender].map(|end| self.links[link].ends[end])
    }

    /// The best measurement, since a disturbance lowers one.
    fn gbits_s(&self, (link, sender): Direction) -> Option<f64> {
        self.links[link].samples[sender].iter().map(|sample| sample.gbits_s).reduce(f64::max)
    }
}
