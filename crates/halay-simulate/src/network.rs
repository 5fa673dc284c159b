//! How long a message takes.
//!
//! A message needs time from each *port* on its way: the two ranks, their hosts' cards, and their
//! racks' links. A port serves segments in the order that they were sent, and a message has crossed
//! when its slowest port has served it. Its sender may go on once it has left the host. Nothing
//! is lost or sent again.

use halay_core::settings::Settings;
use halay_schedule::{Fabric, LinkCosts};

use crate::Cluster;

/// What must have come before a receiver passes any of a message on.
const LEAD_BYTES: f64 = 16_384.0;
/// A long message takes turns with others, as flows that share a card do.
const SEGMENTS: usize = 8;
const LEAST_SEGMENT_BYTES: usize = 64 << 10;

/// What came of sending a segment.
pub enum Sent {
    /// There is more to send, at `next_us`.
    Part { sent_bytes: usize, next_us: f64 },
    /// It was the last, and these are its times.
    Whole { left: Span, arrival: Span },
}

/// When the first and the last bytes of a transfer pass some point.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub first_us: f64,
    pub last_us: f64,
}

pub struct Network {
    cluster: Cluster,
    near: LinkCosts,
    far: LinkCosts,
    ranks: Ports,
    cards: Ports,
    racks: Ports,
}

/// When each port is next free, outward and inward.
struct Ports(Vec<[f64; 2]>);

impl Span {
    pub fn at(time_us: f64) -> Self {
        Span { first_us: time_us, last_us: time_us }
    }

    /// The later of the two, at each end.
    pub fn max(self, other: Span) -> Self {
        Span {
            first_us: self.first_us.max(other.first_us),
            last_us: self.last_us.max(other.last_us),
        }
    }
}

impl Network {
    pub fn new(cluster: Cluster, settings: &Settings) -> Self {
        let mut far = cluster.model(cluster.fabric(), settings).link();
        (far.latency_us, far.byte_us) = (cluster.latency_us, 8e-3 / cluster.gbits_s);
        let ports = |count| Ports(vec![[0.0; 2]; count]);
        Network {
            near: cluster.model(Fabric::SharedMemory, settings).link(),
            far,
            ranks: ports(cluster.ranks()),
            cards: ports(cluster.hosts),
            racks: ports(cluster.hosts.div_ceil(cluster.hosts_per_rack)),
            cluster,
        }
    }

    /// Sends the segment after the first `sent_bytes` of a message, no faster than its bytes `come`.
    /// Calls must be in order of `come.first_us`.
    pub fn send(&mut self, ends: [usize; 2], bytes: usize, sent_bytes: usize, come: Span) -> Sent {
        let Cluster { ranks_per_host, hosts_per_rack, oversubscription, .. } = self.cluster;
        let hosts = ends.map(|rank| rank / ranks_per_host);
        let is_near = hosts[0] == hosts[1];
        let link = if is_near { self.near } else { self.far };
        let most = if is_near { bytes } else { LEAST_SEGMENT_BYTES.max(bytes.div_ceil(SEGMENTS)) };
        let segment = most.min(bytes - sent_bytes);
        // Half of a message's work is its sender's, and half its receiver's.
        let (end_us, bytes_us) = (link.message_us / 2.0, segment as f64 * link.byte_us);

        let now_us = come.first_us + end_us;
        let [mut left, mut crossed] = match sent_bytes {
            0 => {
                self.ranks.serve(ends, come.first_us, end_us + if is_near { bytes_us } else { 0.0 })
            }
            _ => [Span::default(); 2],
        };
        if !is_near {
            let [outward, inward] = self.cards.serve(hosts, now_us, bytes_us);
            (left, crossed) = (left.max(outward), crossed.max(inward));
            let racks = hosts.map(|host| host / hosts_per_rack);
            if racks[0] != racks[1] && oversubscription > 1.0 {
                let busy_us = bytes_us * oversubscription / hosts_per_rack as f64;
                let [outward, inward] = self.racks.serve(racks, now_us, busy_us);
                crossed = crossed.max(outward).max(inward);
            }
        }
        if sent_bytes + segment < bytes {
            let next_us = come.first_us.max(left.last_us - end_us);
            return Sent::Part { sent_bytes: sent_bytes + segment, next_us };
        }
        let left = left.max(come);
        let Span { first_us, last_us } = crossed.max(left).max(Span::at(now_us));
        let lead_us = last_us.min(first_us + LEAD_BYTES * link.byte_us);
        let delay_us = link.latency_us + end_us;
        let arrival = Span { first_us: lead_us + delay_us, last_us: last_us + delay_us };
        Sent::Whole { left, arrival }
    }
}

impl Ports {
    /// Takes `busy_us` of one outward port and one inward, each as soon as it is free.
    fn serve(&mut self, ends: [usize; 2], now_us: f64, busy_us: f64) -> [Span; 2] {
        [0, 1].map(|direction| {
            let free_us = &mut self.0[ends[direction]][direction];
            let first_us = free_us.max(now_us);
            *free_us = first_us + busy_us;
            Span { first_us, last_us: *free_us }
        })
    }
}
