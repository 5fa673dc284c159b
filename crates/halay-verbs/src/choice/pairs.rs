//! Which of two ranks' ports to try together, how they address each other, and which to use.
//!
//! Each port is first tried with the peer's likeliest port: one in the same subnet, or else of the
//! same name. The other pairs are tried only if none of those works. A link then takes the fastest
//! pairs, and among those the ones on its rank's CPU socket.
//!
//! On InfiniBand, a peer in the same subnet is addressed by its LID, and one in another subnet by
//! its floating LID and GID. On RoCE, both ends use the same kind of GID. The MTU is the smaller of
//! the two ports'.

use std::cmp::Reverse;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::gid::OFFERED;
use super::{Gid, Layer, MAX_PORTS};

/// More would not add speed that one thread can use.
const MAX_PORTS_OF_A_LINK: usize = 4;

/// An open port, as a rank offers it to a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: String,
    pub layer: Layer,
    pub mbits_s: u32,
    pub is_near: bool,
    pub lid: u16,
    pub needs_gid: bool,
    pub mtu_bytes: u32,
    pub message_bytes: u32,
    /// Best first.
    pub gids: Vec<Gid>,
}

/// At each end, a place among the endpoints and one among that endpoint's GIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pair {
    pub near: (usize, usize),
    pub far: (usize, usize),
}

/// How a queue pair addresses its peer.
#[derive(Debug, PartialEq, Eq)]
pub struct Route {
    pub lid: u16,
    /// The index of this end's GID, and the other's GID, if packets carry them.
    pub gids: Option<(u8, Ipv6Addr)>,
    pub mtu_bytes: u32,
}

impl Endpoint {
    /// Whether an offer is within the limits that an honest one keeps.
    pub fn are_few(offer: &[Endpoint]) -> bool {
        offer.len() <= MAX_PORTS && offer.iter().all(|port| port.gids.len() <= OFFERED)
    }
}

impl Pair {
    /// The same, as the other end sees it.
    pub fn mirrored(self) -> Pair {
        Pair { near: self.far, far: self.near }
    }

    /// `None` if a place is out of range, as one from a peer might be.
    pub fn ends<'a>(
        self,
        near: &'a [Endpoint],
        far: &'a [Endpoint],
    ) -> Option<[(&'a Endpoint, &'a Gid); 2]> {
        let end = |all: &'a [Endpoint], (port, gid): (usize, usize)| {
            Some((all.get(port)?, all.get(port)?.gids.get(gid)?))
        };
        Some([end(near, self.near)?, end(far, self.far)?])
    }
}

impl Route {
    pub fn between([(near, own), (far, theirs)]: [(&Endpoint, &Gid); 2]) -> Route {
        let subnet = |gid: &Gid| gid.address.segments()[3];
        let (lid, is_global) = match near.layer {
            Layer::InfiniBand if subnet(own) == subnet(theirs) => {
                (far.lid, near.needs_gid || far.needs_gid)
            }
            Layer::InfiniBand => {
                (Some(theirs.floating_lid()).filter(|&lid| lid != 0).unwrap_or(far.lid), true)
            }
            _ => (0, true),
        };
        Route {
            lid,
            gids: is_global.then_some((own.index, theirs.address)),
            mtu_bytes: near.mtu_bytes.min(far.mtu_bytes),
        }
    }
}

/// Every way to join a `near` port to a `far` one. For two given ports, the likeliest comes first.
pub fn every_pair(near: &[Endpoint], far: &[Endpoint]) -> Vec<Pair> {
    let places = |all: &[Endpoint]| -> Vec<(usize, usize)> {
        all.iter()
            .enumerate()
            .flat_map(|(port, end)| (0..end.gids.len()).map(move |gid| (port, gid)))
            .collect()
    };
    let mut pairs = Vec::new();
    for own in places(near) {
        pairs.extend(places(far).into_iter().map(|theirs| Pair { near: own, far: theirs }));
    }
    pairs.retain(|pair| {
        pair.ends(near, far).is_some_and(|[(a, own), (b, theirs)]| {
            a.layer == b.layer && (a.layer == Layer::InfiniBand || own.is_like(theirs))
        })
    });
    pairs.sort_by_key(|pair| {
        (kind_of_address(*pair, near), pair.near.0, pair.far.0, Reverse(likeness(*pair, near, far)))
    });
    pairs
}

/// For each `near` port, its likeliest partner: one in the same subnet, of the same name, or unused.
/// Fabrics with several rails join ports of the same name, and often no others.
pub fn matched_pairs(near: &[Endpoint], far: &[Endpoint]) -> Vec<Pair> {
    let (all, mut matched) = (every_pair(near, far), Vec::<Pair>::new());
    for (port, endpoint) in near.iter().enumerate() {
        let merit = |pair: &&Pair| {
            let is_used = matched.iter().any(|taken| taken.far.0 == pair.far.0);
            let is_namesake = far[pair.far.0].name == endpoint.name;
            (
                kind_of_address(**pair, near),
                Reverse(likeness(**pair, near, far)),
                !is_namesake,
                is_used,
            )
        };
        let best = all.iter().filter(|pair| pair.near.0 == port).min_by_key(merit).copied();
        matched.extend(best);
    }
    matched
}

/// The `proven` pairs that one link uses: equals of the best, since they take turns. Ranks that
/// prefer the same ones deal them out; this is number `place` of `sharers`. If `ordered`, the first is the best.
pub fn rails_among(
    mut proven: Vec<Pair>,
    (near, far): (&[Endpoint], &[Endpoint]),
    ordered: bool,
    (place, sharers): (usize, usize),
) -> Vec<Pair> {
    let merit = |pair: &Pair| {
        let (own, theirs) = (&near[pair.near.0], &far[pair.far.0]);
        (Reverse(own.mbits_s.min(theirs.mbits_s)), !ordered && !own.is_near)
    };
    if !ordered {
        proven.sort_by_key(merit);
    }
    let mut equals = Vec::<Pair>::new();
    for pair in proven {
        if equals.iter().all(|other| {
            merit(other) == merit(&pair) && other.near.0 != pair.near.0 && other.far.0 != pair.far.0
        }) {
            equals.push(pair);
        }
    }
    let count = (equals.len() / sharers.max(1)).clamp(1, MAX_PORTS_OF_A_LINK);
    equals.iter().copied().cycle().skip(place * count % equals.len().max(1)).take(count).collect()
}

/// Lower for the kinds that a port prefers.
fn kind_of_address(pair: Pair, near: &[Endpoint]) -> Option<usize> {
    let gids = &near[pair.near.0].gids;
    gids.iter().position(|gid| gid.is_like(&gids[pair.near.1]))
}

/// The leading bytes that two addresses share, short of those that tell hosts apart.
fn likeness(pair: Pair, near: &[Endpoint], far: &[Endpoint]) -> u32 {
    pair.ends(near, far).map_or(0, |[(_, own), (_, theirs)]| {
        let shared = (own.address.to_bits() ^ theirs.address.to_bits()).leading_zeros() / 8;
        shared.min(if own.ip().is_ipv4() { 15 } else { 8 })
    })
}
