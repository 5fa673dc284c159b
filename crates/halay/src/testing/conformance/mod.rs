//! The suite that every transport passes, Halay's own included.

mod exchanges;
mod reductions;

use std::os::unix::net::UnixStream;
use std::thread;

use halay_transport::conformance::CHECKS;

use crate::transport::{Adapter, Transport};
use crate::{Builder, ProcessSet, World};

/// None, one, fewer than most sets have ranks, odd, and several chunks.
const LENGTHS: [usize; 5] = [0, 1, 2, 777, 150_001];

/// Tries the rules of [`Link`](crate::transport::Link) on `transport`, and then [every collective](check_collectives) over
/// it, with ranks as threads. `examples/unix_transport` shows its use.
///
/// # Panics
/// If anything is wrong.
pub fn check_transport(transport: impl Transport) {
    let connect = || {
        let end = |rank, mut setup: UnixStream| -> Box<dyn halay_transport::Link> {
            Box::new(Adapter(
                transport.connect(rank, 1 - rank, &mut setup).expect("cannot connect"),
            ))
        };
        let (near, far) = UnixStream::pair().expect("cannot make a socket pair");
        thread::scope(|scope| {
            let far = scope.spawn(|| end(1, far));
            (end(0, near), far.join().expect("cannot connect"))
        })
    };
    CHECKS.iter().for_each(|check| check(&connect));
    let builder = Builder::new().transport(transport);
    for size in [2, 5] {
        super::run_with(&builder, size, check_collectives);
    }
}

/// Checks every collective, ordered and named, against plain arithmetic: on the world, and at the
/// same time on two subsets that overlap. All ranks call it, as threads or as processes.
///
/// # Panics
/// If a call fails or a result is wrong.
///
/// ```
/// halay::testing::run(3, halay::testing::check_collectives);
/// ```
pub fn check_collectives(world: &World) {
    let size = world.size();
    let subsets: [Vec<_>; 2] = [(size / 3..size).collect(), (0..size).step_by(2).collect()];
    let sets =
        Vec::from_iter(subsets.into_iter().filter_map(|ranks| world.process_set(ranks).unwrap()));
    let check_set = |set: &ProcessSet| {
        for_each_length(world, |turn, length| {
            exchanges::check(set, length, turn % set.size());
            reductions::check(set, length, turn % set.size());
        });
    };
    thread::scope(|scope| {
        for set in &sets {
            scope.spawn(|| check_set(set));
        }
        check_set(world);
    });
    // A join covers the sets within its own, so they take turns.
    for set in sets.iter().chain([&**world]) {
        for_each_length(world, |_, length| reductions::join(set, length));
    }
    sets.into_iter().for_each(|set| set.remove().unwrap());
}

fn for_each_length(world: &World, check: impl Fn(usize, usize)) {
    let checks = std::panic::AssertUnwindSafe(|| {
        LENGTHS.into_iter().enumerate().for_each(|(turn, length)| check(turn, length));
    });
    if let Err(panic) = std::panic::catch_unwind(checks) {
        // The other threads and ranks would wait for this one.
        world.shutdown();
        std::panic::resume_unwind(panic);
    }
}

/// Compares without printing a huge vector.
#[track_caller]
fn expect<T: PartialEq + std::fmt::Debug>(set: &ProcessSet, what: &str, found: &[T], wanted: &[T]) {
    let wrong = found.iter().zip(wanted).enumerate().find(|(_, (found, wanted))| found != wanted);
    assert!(
        found.len() == wanted.len() && wrong.is_none(),
        "{what} on {set:?}: {} elements for {}; place, found and wanted: {wrong:?}",
        found.len(),
        wanted.len(),
    );
}
