//! Predictions against what can be worked out by hand.

use halay_core::settings::Settings;
use halay_core::{Algorithm, Compression};
use halay_simulate::{Cluster, Error, Simulator, StepPrediction};

const MIB: u64 = 1 << 20;
/// A card moves a byte in a nanosecond.
const CLUSTER: Cluster = Cluster {
    hosts: 8,
    ranks_per_host: 1,
    has_rdma: false,
    latency_us: 20.0,
    gbits_s: 8.0,
    hosts_per_rack: 4,
    oversubscription: 1.0,
};
/// The cost model's work for a message over TCP.
const MESSAGE_US: f64 = 5.0;

fn settings(algorithm: &str) -> Settings {
    Settings::parse([("HALAY_ALGO".into(), algorithm.into())]).unwrap()
}

fn time_us(cluster: Cluster, algorithm: &str, bytes: u64) -> f64 {
    Simulator::new(cluster, &settings(algorithm)).unwrap().allreduce(bytes).unwrap().time_us
}

fn step(
    cluster: Cluster,
    settings: &Settings,
    counts: &[usize],
    compute_us: f64,
) -> StepPrediction {
    let names = Vec::from_iter((0..counts.len()).map(|index| format!("layers.{index}.weight")));
    let tensors = Vec::from_iter(names.iter().map(String::as_str).zip(counts.iter().copied()));
    Simulator::new(cluster, settings).unwrap().step(&tensors, compute_us).unwrap()
}

/// The time for a card to carry `buffers` of `bytes`.
fn carrying_us(buffers: f64, bytes: u64) -> f64 {
    buffers * bytes as f64 / 1e3
}

#[track_caller]
fn assert_just_over(time_us: f64, least_us: f64, slack: f64) {
    assert!((least_us..least_us * (1.0 + slack)).contains(&time_us), "{time_us} for {least_us}");
}

#[test]
fn a_small_message_takes_its_rounds() {
    let round_us = CLUSTER.latency_us + MESSAGE_US;
    assert_just_over(time_us(CLUSTER, "auto", 8), 3.0 * round_us, 0.001);
    assert_just_over(time_us(Cluster { hosts: 9, ..CLUSTER }, "exchange", 8), 4.0 * round_us, 0.26);
    assert_just_over(time_us(CLUSTER, "ring", 512), 14.0 * round_us, 0.01);
}

#[test]
fn a_large_message_takes_what_the_busiest_card_carries() {
    let crowded = Cluster { ranks_per_host: 4, ..CLUSTER };
    for (cluster, algorithm, buffers) in [
        (CLUSTER, "ring", 2.0 * 7.0 / 8.0),
        (CLUSTER, "circulant", 2.0 * 7.0 / 8.0),
        (CLUSTER, "exchange", 3.0),
        (crowded, "two-level", 2.0 * 7.0 / 8.0),
        (crowded, "exchange", 3.0 * 4.0),
        (Cluster { hosts: 50, ..crowded }, "two-level", 2.0 * 49.0 / 50.0),
    ] {
        let bytes = 256 * MIB;
        assert_just_over(time_us(cluster, algorithm, bytes), carrying_us(buffers, bytes), 0.15);
    }
}

#[test]
fn oversubscription_slows_only_what_crosses_between_racks() {
    let (narrow, bytes) = (Cluster { oversubscription: 4.0, ..CLUSTER }, 64 * MIB);
    // Of a rack's four hosts, a ring has one send to another rack, and an exchange has all four.
    assert_eq!(time_us(narrow, "ring", bytes), time_us(CLUSTER, "ring", bytes));
    assert_just_over(time_us(narrow, "exchange", bytes), carrying_us(4.0, bytes), 0.51);
    let one_rack = Cluster { hosts_per_rack: 8, ..narrow };
    assert_eq!(time_us(one_rack, "exchange", bytes), time_us(CLUSTER, "exchange", bytes));
}

#[test]
fn compression_takes_as_long_as_its_bytes() {
    let (bytes, settings) = (256 * MIB, Settings::default());
    let shares = [(Compression::F16, 0.5), (Compression::Int8, 0.258), (Compression::Int4, 0.133)];
    for ((compression, share), ranks) in shares.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let simulator =
            Simulator::new(Cluster { hosts: 4, ranks_per_host: ranks, ..CLUSTER }, &settings)
                .unwrap();
        let prediction = simulator.compressing(Some(compression)).allreduce(bytes).unwrap();
        assert_just_over(prediction.time_us, carrying_us(1.5 * share, bytes) * 0.99, 0.4);
        assert_eq!(prediction.algorithm == "quantised", share < 0.5);
    }
}

#[test]
fn every_algorithm_finishes_and_none_beats_the_cards() {
    for (hosts, ranks_per_host) in [(1, 5), (2, 1), (3, 1), (5, 3), (19, 2)] {
        let cluster = Cluster { hosts, ranks_per_host, ..CLUSTER };
        for (algorithm, bytes) in Algorithm::ALL.iter().flat_map(|a| [4, 9 * MIB].map(|b| (a, b))) {
            let least_us = carrying_us(2.0 * (hosts - 1) as f64 / hosts as f64, bytes);
            let time_us = time_us(cluster, algorithm.name(), bytes);
            assert!(time_us > least_us, "{algorithm}, {bytes} bytes, {cluster:?}: {time_us}");
        }
    }
}

#[test]
fn gradients_travel_while_later_ones_are_computed() {
    let (counts, auto) = ([1 << 18; 20], settings("auto"));
    let at_once = step(CLUSTER, &auto, &counts, 0.0);
    assert_eq!(at_once.batches, 1);
    assert_just_over(at_once.whole.time_us, carrying_us(1.75, 20 * MIB), 0.05);

    // Only the last gradient is left to wait for.
    let spread = step(CLUSTER, &auto, &counts, 1e6);
    assert_eq!(spread.batches, counts.len());
    assert_just_over(spread.whole.time_us - 1e6, carrying_us(1.75, MIB), 0.15);
    assert_eq!(step(Cluster { hosts: 1, ..CLUSTER }, &auto, &counts, 1e6).whole.time_us, 1e6);
}

#[test]
fn a_step_is_negotiated_from_the_cache() {
    let bytes = |settings| step(CLUSTER, &settings, &[100; 50], 0.0).control_bytes;
    let uncached = Settings { cache_entries: 0, ..settings("auto") };
    assert!(3 * bytes(settings("auto")) < bytes(uncached));
}

#[test]
fn control_messages_at_the_busiest_rank_grow_as_the_logarithm_up_to_16384_ranks() {
    for (ranks, children) in [(8, 7), (64, 14), (512, 21), (4096, 28), (16_384, 31)] {
        let cluster = Cluster { hosts: ranks / 8, ranks_per_host: 8, ..CLUSTER };
        let step = step(cluster, &settings("auto"), &[1000; 4], 0.0);
        // Rank 0 hears one report from each child, and tells each of one batch.
        assert_eq!(step.control_messages, 2 * children, "{ranks} ranks");
        assert!(3 * step.control_messages <= 14 * ranks.ilog2() as usize, "{ranks} ranks");
        assert!(step.whole.peers <= 2 * ranks.ilog2() as usize, "{ranks} ranks");
    }
}

#[test]
fn what_is_too_large_is_refused() {
    let auto = settings("auto");
    let huge = Cluster { hosts: 65_536, ..CLUSTER };
    let too_many = Simulator::new(Cluster { ranks_per_host: 2, ..huge }, &auto).err();
    assert_eq!(too_many, Some(Error::Ranks(131_072)));
    let steps = Simulator::new(huge, &auto).unwrap().step(&[("w", 1); 257], 0.0);
    assert_eq!(steps, Err(Error::Tensors { tensors: 257, ranks: 65_536 }));
    for (hosts, bytes) in [(2, u64::MAX), (256, 1 << 40)] {
        let call = Simulator::new(Cluster { hosts, ..CLUSTER }, &auto).unwrap().allreduce(bytes);
        assert_eq!(call, Err(Error::Transfers { bytes, ranks: hosts }));
    }
}
