//! What the cost model chooses.

use halay_core::{Algorithm, DType, Op};
use halay_schedule::{Broadcast, CostModel, Fabric, Pattern};

#[test]
fn small_messages_take_few_rounds_and_large_ones_few_bytes() {
    for fabric in [Fabric::SharedMemory, Fabric::Loopback, Fabric::Network { hosts: 4 }] {
        let model = CostModel::new(4, fabric, 1.0);
        assert_eq!(model.allreduce(DType::F32, Op::Sum, 8), Algorithm::Exchange);
        let large = model.allreduce(DType::F32, Op::Sum, 64 << 20);
        assert!(matches!(large, Algorithm::Circulant | Algorithm::Ring), "{large}");
        let model = CostModel::new(16, fabric, 1.0);
        assert_eq!(model.broadcast(8), Broadcast::Binomial);
        assert_eq!(model.broadcast(64 << 20), Broadcast::Chain);
    }
}

#[test]
fn two_ranks_on_loopback_stop_exchanging_at_64_kib() {
    let choice =
        |bytes| CostModel::new(2, Fabric::Loopback, 1.0).allreduce(DType::F32, Op::Sum, bytes);
    assert_eq!([32 << 10, 64 << 10].map(choice), [Algorithm::Exchange, Algorithm::Circulant]);
}

#[test]
fn ranks_on_two_cores_take_what_measured_fastest() {
    use Algorithm::*;
    for (ranks, expected) in [
        (2, [Exchange, Exchange, Circulant, Circulant]),
        (3, [Exchange, Exchange, Exchange, Circulant]),
        (4, [Exchange, Exchange, Exchange, Tree]),
        (8, [Star, Star, Star, Tree]),
    ] {
        let model = CostModel::new(ranks, Fabric::SharedMemory, ranks as f64 / 2.0);
        let choice = |bytes| model.allreduce(DType::F32, Op::Sum, bytes);
        assert_eq!([8, 1 << 10, 64 << 10, 16 << 20].map(choice), expected, "{ranks} ranks");
    }
}

#[test]
fn ranks_that_share_a_network_card_take_two_levels() {
    let model = CostModel::new(16, Fabric::Network { hosts: 4 }, 1.0);
    assert_eq!(model.allreduce(DType::F32, Op::Sum, 64 << 20), Algorithm::TwoLevel);
    assert_eq!(model.named_allreduce(DType::F32, Op::Sum), Some(Algorithm::TwoLevel));
    assert_eq!(model.named_allreduce(DType::BF16, Op::Average), Some(Algorithm::Circulant));
}

#[test]
fn a_few_hosts_take_the_ring_once_its_rounds_cost_little() {
    let model = CostModel::new(8, Fabric::Network { hosts: 8 }, 1.0);
    let choice = |bytes| model.allreduce(DType::F32, Op::Sum, bytes);
    assert_eq!(choice(256 << 10), Algorithm::Circulant);
    assert_eq!([1 << 20, 16 << 20].map(choice), [Algorithm::Ring; 2]);
}

#[test]
fn named_calls_take_the_ring_on_up_to_32_hosts() {
    let choice = |hosts| {
        CostModel::new(hosts, Fabric::Network { hosts }, 1.0).named_allreduce(DType::F32, Op::Sum)
    };
    assert_eq!([3, 8, 32].map(choice), [Some(Algorithm::Ring); 3]);
    assert_eq!(choice(64), Some(Algorithm::Circulant));
}

#[test]
fn named_calls_take_two_levels_on_thousands_of_hosts() {
    let model = CostModel::new(16_384, Fabric::Network { hosts: 2048 }, 1.0);
    assert_eq!(model.named_allreduce(DType::F32, Op::Sum), Some(Algorithm::TwoLevel));
}

#[test]
fn half_precision_means_never_take_the_ring() {
    let model = CostModel::new(256, Fabric::Network { hosts: 32 }, 1.0);
    let considered = |dtype| model.explain(dtype, Op::Average, 1 << 30).to_string();
    assert!(considered(DType::F32).contains("ring"));
    assert!(!considered(DType::BF16).contains("ring"));
}

#[test]
fn an_alltoall_fills_no_more_of_a_ranks_local_links_on_a_larger_host() {
    let chunk = |pattern: Pattern, size, fabric| {
        CostModel::new(size, fabric, 1.0).chunk_bytes(&pattern.schedule(0, &vec![0; size]))
    };
    for size in [16, 64, 256, 512] {
        assert_eq!(chunk(Pattern::Alltoall, size, Fabric::SharedMemory) * size, 2 << 20);
    }
    assert_eq!(chunk(Pattern::Alltoall, 256, Fabric::Network { hosts: 32 }), 1 << 20);
    assert_eq!(chunk(Pattern::Gather { root: 0 }, 256, Fabric::SharedMemory), 128 << 10);
}
