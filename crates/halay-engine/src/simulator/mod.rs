//! Whole jobs of production coordinators and liveness watches in one thread, on virtual time.
//!
//! A seed decides everything: the job, each rank's program, every delay, and who dies. To replay
//! one, run `SEED=17 cargo test -p halay-engine --lib every_seed`.

mod cluster;
mod plan;
mod verdict;

use cluster::Cluster;
use plan::Plan;

const SEEDS: u64 = 1000;

/// What a run got to do, so that the tests can tell that the seeds reach everything.
#[derive(Debug, Default)]
struct Coverage {
    fused: u64,
    cache_hits: u64,
    refusals: u64,
    absent: u64,
    joins: u64,
    deaths: u64,
}

fn simulate(seed: u64, broken_cache: bool, coverage: &mut Coverage) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let plan = Plan::draw(&mut random);
    let mut cluster = Cluster::new(&plan, random, broken_cache);
    let outcome = cluster.run().and_then(|()| verdict::judge(&plan, &cluster.ranks, coverage));
    outcome.map_err(|why| format!("seed {seed} fails; replay it with SEED={seed}: {why}"))
}

#[test]
fn every_seed_ends_in_agreement_or_a_named_failure() {
    let mut coverage = Coverage::default();
    if let Ok(seed) = std::env::var("SEED") {
        return simulate(seed.parse().unwrap(), false, &mut coverage).unwrap();
    }
    (0..SEEDS).try_for_each(|seed| simulate(seed, false, &mut coverage)).unwrap();
    let Coverage { fused, cache_hits, refusals, absent, joins, deaths } = coverage;
    let counts = [fused, cache_hits, refusals, absent, joins, deaths];
    assert!(counts.iter().all(|&count| count > 100), "{coverage:?}");
}

#[test]
fn a_cache_that_never_invalidates_is_caught_and_the_seed_replays() {
    let broken = |seed| simulate(seed, true, &mut Coverage::default()).err();
    let (seed, failure) = (0..20).find_map(|seed| Some((seed, broken(seed)?))).unwrap();
    assert!(failure.contains(&format!("SEED={seed}")), "{failure}");
    assert_eq!(broken(seed), Some(failure));
}
