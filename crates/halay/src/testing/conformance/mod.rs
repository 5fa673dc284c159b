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
    thread::scope(|scope| {
        for ranks in subsets {
            scope.spawn(|| {
                if let Some(set) = world.process_set(ranks).unwrap() {
                    check_set(world, &set);
                    set.remove().unwrap();
                }
            });
        }
        check_set(world, world);
    });
}

fn check_set(world: &World, set: &ProcessSet) {
    let checks = std::panic::AssertUnwindSafe(|| {
        for (turn, length) in LENGTHS.into_iter().enumerate() {
            let root = turn % set.size();
            exchanges::check(set, length, root);
            reductions::check(set, length, root);
        }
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
