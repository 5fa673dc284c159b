//! The cost model. It reads only what all ranks agree on, so all of them choose alike.

use std::fmt;

use halay_core::settings::{FabricKind, Tuning};
use halay_core::{Algorithm, DType, Op};

use crate::algorithms::doublings;
use crate::algorithms::star::GROUP;
use crate::algorithms::two_level::sides;
use crate::{Broadcast, Scatter, Schedule};

/// However many blocks a step has, each moves at least this much.
pub const LEAST_CHUNK_BYTES: usize = 4 << 10;

/// The slowest kind of link in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// Shared memory.
    SharedMemory,
    /// TCP within one kernel, where the ranks' own cores do all the copying.
    Loopback,
    /// TCP between hosts.
    Network {
        /// How many there are.
        hosts: usize,
    },
    /// InfiniBand or RoCE.
    Rdma {
        /// How many hosts there are.
        hosts: usize,
    },
}

impl Fabric {
    /// What a tuning file calls it.
    pub fn kind(self) -> FabricKind {
        match self {
            Fabric::SharedMemory => FabricKind::SharedMemory,
            Fabric::Loopback | Fabric::Rdma { hosts: 1 } => FabricKind::Loopback,
            Fabric::Network { .. } | Fabric::Rdma { .. } => FabricKind::Network,
        }
    }
}

/// Predicts how long each algorithm takes on one layout of ranks.
#[derive(Clone, Debug)]
pub struct CostModel {
    size: usize,
    fabric: Fabric,
    hosts: usize,
    /// The ranks on the most crowded core.
    crowding: f64,
    link: LinkCosts,
    /// The choice for each `size_class`, with the rings and without them. A call looks it up, since
    /// estimating takes about as long as a small allreduce.
    fastest: [[Algorithm; SIZE_CLASSES]; 2],
    broadcasts: [Broadcast; SIZE_CLASSES],
}

/// The predicted time of each algorithm that may be used, in microseconds. It prints them, best
/// first.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimates(Vec<(Algorithm, f64)>);

/// What one kind of link costs.
#[derive(Clone, Copy, Debug)]
pub struct LinkCosts {
    /// For a message to cross, beyond the work at its ends.
    pub latency_us: f64,
    /// The work of sending one message and receiving one.
    pub message_us: f64,
    /// To send a byte and receive one.
    pub byte_us: f64,
    /// The most that one step should move.
    step_bytes: usize,
}

/// What an algorithm asks of the ranks. Traffic is in multiples of the buffer.
struct Load {
    rounds: f64,
    /// Along the longest path.
    messages: f64,
    traffic: f64,
    /// For the average rank.
    mean_messages: f64,
    mean_traffic: f64,
}

/// For a rank to hand its core to another.
const SWITCH_US: f64 = 2.7;
const TYPICAL_BATCH_BYTES: usize = 4 << 20;
/// What a round or a byte costs within a host, next to one across the network.
const WITHIN_HOST: f64 = 0.05;
/// Up to this many ranks, sparing a copy through scratch memory is worth a link to each.
const PAIRWISE_RANKS: usize = 8;
/// What a byte of an exchange costs on loopback, next to one of the other algorithms. All of it is
/// staged and reduced, where they receive half straight into place. Two ranks cross over at 64 KiB.
const LOOPBACK_EXCHANGE: f64 = 1.4;
/// The same over shared memory on two ranks, where the others answer each slot in the pass that
/// reads it. They cross over at 64 KiB too. Over RDMA it is an estimate: they reduce half as much.
const PAIR_EXCHANGE: f64 = 1.08;
/// What a byte costs over TCP between hosts where a rank hears from several others, next to one of a
/// ring. Once ranks drift apart, two of them send to one card at once, while another card idles. On
/// 8 hosts that cost the circulant schedule from 0 to 53%.
const CROSSING_FLOWS: f64 = 1.25;
/// What a chunk may put in all of a rank's links within its host. Shared memory gets pages only as
/// far as it is filled, so it then grows with the ranks, and not with their pairs.
const LOCAL_LINKS_BYTES: usize = 2 << 20;
const SIZE_CLASSES: usize = 32;

impl CostModel {
    /// The model of `size` ranks on `fabric`, `crowding` of which share each core.
    pub fn new(size: usize, fabric: Fabric, crowding: f64) -> Self {
        let link = match fabric {
            Fabric::SharedMemory => LinkCosts {
                latency_us: 0.2,
                message_us: 0.1,
                byte_us: 1.0 / 11_000.0,
                step_bytes: 128 << 10,
            },
            Fabric::Loopback => LinkCosts {
                latency_us: 1.0,
                message_us: 6.0,
                byte_us: 1.0 / 3_000.0,
                step_bytes: 1 << 20,
            },
            // Assumes 10 Gbit/s Ethernet.
            Fabric::Network { .. } => LinkCosts {
                latency_us: 25.0,
                message_us: 5.0,
                byte_us: 1.0 / 1_200.0,
                step_bytes: 1 << 20,
            },
            // Assumes 100 Gbit/s, and is not measured.
            Fabric::Rdma { .. } => LinkCosts {
                latency_us: 2.0,
                message_us: 0.5,
                byte_us: 1.0 / 10_000.0,
                step_bytes: 1 << 20,
            },
        };
        CostModel::with_link(size, fabric, crowding, link)
    }

    /// As [`new`](Self::new), with measured constants in place of the built-in ones.
    pub fn tuned(size: usize, fabric: Fabric, crowding: f64, tuning: &Tuning) -> Self {
        let link = LinkCosts {
            latency_us: tuning.latency_us,
            message_us: tuning.message_us,
            byte_us: 1e-3 / tuning.gbytes_s,
            step_bytes: tuning.step_bytes as usize,
        };
        CostModel::with_link(size, fabric, crowding, link)
    }

    fn with_link(size: usize, fabric: Fabric, crowding: f64, link: LinkCosts) -> Self {
        let fastest = [[Algorithm::Circulant; SIZE_CLASSES]; 2];
        let hosts = match fabric {
            Fabric::Network { hosts } | Fabric::Rdma { hosts } => hosts,
            Fabric::SharedMemory | Fabric::Loopback => 1,
        };
        let broadcasts = [Broadcast::Binomial; SIZE_CLASSES];
        let mut model = CostModel {
            size,
            fabric,
            hosts,
            crowding: crowding.ceil().max(1.0),
            link,
            fastest,
            broadcasts,
        };
        model.broadcasts = std::array::from_fn(|class| model.faster_broadcast(1 << class));
        model.fastest = [false, true]
            .map(|shallow| std::array::from_fn(|class| model.estimate(shallow, class).0[0].0));
        model
    }

    /// The fastest algorithm for an allreduce of `bytes`.
    #[inline]
    pub fn allreduce(&self, dtype: DType, op: Op, bytes: usize) -> Algorithm {
        self.fastest[usize::from(must_be_shallow(dtype, op))][size_class(bytes)]
    }

    /// The figures behind [`allreduce`](Self::allreduce), for the power of two below `bytes`.
    pub fn explain(&self, dtype: DType, op: Op, bytes: usize) -> Estimates {
        self.estimate(must_be_shallow(dtype, op), size_class(bytes))
    }

    /// The one algorithm of all named allreduces of a kind, or `None` if every algorithm sums alike.
    ///
    /// Timing decides which tensors share a batch, so a batch's size must not decide the order of
    /// summation. The circulant schedule is never far from the best at any size, unless its flows
    /// meet at a network card.
    pub fn named_allreduce(&self, dtype: DType, op: Op) -> Option<Algorithm> {
        match self.allreduce(dtype, op, TYPICAL_BATCH_BYTES) {
            _ if self.size <= 2 => None,
            ring @ (Algorithm::Ring | Algorithm::TwoLevel) if self.hosts > 1 => Some(ring),
            _ => Some(Algorithm::Circulant),
        }
    }

    /// The algorithm of an allreduce of `bytes`. That of a `fused` one must not depend on those.
    #[inline]
    pub fn choose(&self, dtype: DType, op: Op, bytes: usize, fused: bool) -> Algorithm {
        let fixed = fused.then(|| self.named_allreduce(dtype, op)).flatten();
        fixed.unwrap_or_else(|| self.allreduce(dtype, op, bytes))
    }

    /// The faster shape for a broadcast of `bytes`.
    #[inline]
    pub fn broadcast(&self, bytes: usize) -> Broadcast {
        self.broadcasts[size_class(bytes)]
    }

    /// The algorithm of every reduce-scatter. The size plays no part, so neither does fusion.
    pub fn reduce_scatter(&self) -> Scatter {
        if self.size <= PAIRWISE_RANKS { Scatter::Pairwise } else { Scatter::Circulant }
    }

    /// The most bytes that one step should move: enough to bury the cost of a message, and few
    /// enough to be in cache for the next step.
    pub fn step_bytes(&self) -> usize {
        self.link.step_bytes
    }

    /// The bytes of each block that go through `schedule` together.
    pub fn chunk_bytes(&self, schedule: &Schedule) -> usize {
        let most = match self.size.div_ceil(self.hosts) {
            local_ranks @ 17.. if schedule.joins_every_pair => LOCAL_LINKS_BYTES / local_ranks,
            _ => usize::MAX,
        };
        (self.link.step_bytes / schedule.blocks_per_step).min(most).max(LEAST_CHUNK_BYTES)
    }

    /// The constants behind its choices.
    pub fn link(&self) -> LinkCosts {
        self.link
    }

    /// The bytes that a staged call holds at a time. Its pipeline drains after each such window,
    /// which only a network makes costly.
    pub fn window_bytes(&self) -> usize {
        self.link.step_bytes * if self.hosts > 1 { 8 } else { 2 }
    }

    fn faster_broadcast(&self, bytes: usize) -> Broadcast {
        let (hops, depth) = (self.size as f64 - 1.0, doublings(self.size) as f64);
        let mean = hops / self.size as f64;
        let time_us = |rounds, traffic| {
            let load =
                Load { rounds, messages: rounds, traffic, mean_messages: mean, mean_traffic: mean };
            self.time_us(&load, bytes)
        };
        if time_us(hops, self.pipelined(1.0, hops, bytes)) < time_us(depth, depth) {
            Broadcast::Chain
        } else {
            Broadcast::Binomial
        }
    }

    fn estimate(&self, shallow: bool, class: usize) -> Estimates {
        let bytes = 1 << class;
        let mut estimates: Vec<_> = Algorithm::ALL
            .iter()
            .filter(|&&algorithm| match algorithm {
                Algorithm::Ring => !shallow,
                // On fewer ranks its trees are mere chains.
                Algorithm::Tree => self.size >= 4,
                Algorithm::TwoLevel => !shallow && self.has_two_levels(),
                _ => true,
            })
            .map(|&algorithm| (algorithm, self.time_us(&self.load(algorithm, bytes), bytes)))
            .collect();
        estimates.sort_by(|a, b| a.1.total_cmp(&b.1));
        Estimates(estimates)
    }

    fn has_two_levels(&self) -> bool {
        (2..self.size).contains(&self.hosts)
    }

    /// A host's ranks share its network card. The rings send one stream through it, and the other
    /// algorithms one for each rank.
    fn load(&self, algorithm: Algorithm, bytes: usize) -> Load {
        let load = self.load_of_rank(algorithm, bytes);
        match algorithm {
            Algorithm::Ring | Algorithm::TwoLevel | Algorithm::Star => load,
            _ if self.hosts == 1 => load,
            _ => {
                let crosses = matches!(self.fabric, Fabric::Network { hosts: 3.. });
                let dearer = if crosses { CROSSING_FLOWS } else { 1.0 };
                let streams = self.size as f64 / self.hosts as f64;
                Load { traffic: load.traffic * streams * dearer, ..load }
            }
        }
    }

    fn load_of_rank(&self, algorithm: Algorithm, bytes: usize) -> Load {
        let size = self.size as f64;
        let depth = doublings(self.size) as f64;
        let least_traffic = 2.0 * (size - 1.0) / size;
        let even = |rounds| Load {
            rounds,
            messages: rounds,
            traffic: least_traffic,
            mean_messages: rounds,
            mean_traffic: least_traffic,
        };
        match algorithm {
            Algorithm::Ring => even(2.0 * (size - 1.0)),
            Algorithm::TwoLevel => {
                let (hosts, local) = (self.hosts as f64, size / self.hosts as f64);
                let between: usize = sides(self.hosts).map(|side| side - 1).sum();
                let rounds = 2.0 * (between as f64 + WITHIN_HOST * (local - 1.0));
                let traffic = 2.0 * ((hosts - 1.0) / hosts + WITHIN_HOST * (local - 1.0) / local);
                Load { traffic, mean_traffic: traffic / local, ..even(rounds) }
            }
            Algorithm::Circulant => even(2.0 * depth),
            Algorithm::Exchange => {
                let swaps = f64::from(self.size.ilog2());
                let extras = size - swaps.exp2();
                let hops = if extras > 0.0 { swaps + 2.0 } else { swaps };
                // Nobody waits for a partner that had no extra rank to hear from first.
                let between_extras = 2.0 + doublings(extras as usize) as f64;
                let rounds = hops.min(between_extras.max(swaps + 1.0));
                let mean = (swaps * swaps.exp2() + 2.0 * extras) / size;
                let dearer = match (self.fabric, self.size) {
                    (Fabric::Loopback, _) => LOOPBACK_EXCHANGE,
                    (Fabric::SharedMemory | Fabric::Rdma { .. }, 2) => PAIR_EXCHANGE,
                    _ => 1.0,
                };
                let (traffic, mean_traffic) = (dearer * hops, dearer * mean);
                Load { traffic, mean_traffic, mean_messages: mean, ..even(rounds) }
            }
            Algorithm::Tree => Load {
                traffic: self.pipelined(2.0, 2.0 * depth, bytes),
                mean_messages: 2.0 * least_traffic,
                ..even(2.0 * depth)
            },
            Algorithm::Star => {
                let levels = doublings(self.size).div_ceil(doublings(GROUP)) as f64;
                let spokes = levels * (self.size.min(GROUP) - 1) as f64;
                Load {
                    messages: spokes + levels,
                    traffic: spokes + levels,
                    mean_messages: least_traffic,
                    ..even(2.0 * levels)
                }
            }
        }
    }

    /// The traffic of a pipeline of `hops`, counting the time that it takes to fill.
    fn pipelined(&self, steady: f64, hops: f64, bytes: usize) -> f64 {
        steady + (hops - 1.0) * (self.link.step_bytes as f64 / bytes.max(1) as f64).min(1.0)
    }

    /// The longer of the critical path and the work that falls to each core.
    fn time_us(&self, load: &Load, bytes: usize) -> f64 {
        let work_us = |messages: f64, traffic: f64| {
            messages * self.link.message_us + traffic * bytes as f64 * self.link.byte_us
        };
        let round_us = self.link.latency_us + (self.crowding - 1.0) * SWITCH_US;
        let shared_us = self.crowding * work_us(load.mean_messages, load.mean_traffic);
        load.rounds * round_us + work_us(load.messages, load.traffic).max(shared_us)
    }
}

/// A running mean is rounded to 16 bits at each hop, and a long ring has too many.
#[inline]
fn must_be_shallow(dtype: DType, op: Op) -> bool {
    op == Op::Average && matches!(dtype, DType::F16 | DType::BF16)
}

#[inline]
fn size_class(bytes: usize) -> usize {
    (bytes.max(1).ilog2() as usize).min(SIZE_CLASSES - 1)
}

impl fmt::Display for Estimates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (algorithm, time_us)) in self.0.iter().enumerate() {
            write!(f, "{}{algorithm} {time_us:.1} µs", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}
