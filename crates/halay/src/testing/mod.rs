//! Running several ranks as threads, inside your own tests.

#[cfg(feature = "conformance")]
mod conformance;

use std::panic::resume_unwind;
use std::sync::OnceLock;
use std::{env, thread};

#[cfg(feature = "conformance")]
pub use conformance::{check_collectives, check_transport};

use crate::{Builder, World};

/// A test whose ranks wait for each other should fail while somebody is still watching.
const STALL_TIMEOUT_S: u32 = 20;
const STALL_SETTINGS: [&str; 3] =
    ["HALAY_STALL_TIMEOUT", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "HOROVOD_STALL_CHECK_DISABLE"];

/// Runs `work` on each of `size` ranks, and returns their results in rank order.
///
/// A call that waits 20 s for another rank fails, unless `HALAY_STALL_TIMEOUT` is set.
///
/// # Panics
/// If the ranks cannot start, or with the panic of the first rank to have one. The others then fail
/// in their next call, and do not hang.
///
/// ```
/// let totals = halay::testing::run(3, |world| {
///     let mut total = world.rank() as u32;
///     world.allreduce(&mut total, halay::Op::Sum).map(|()| total)
/// });
/// assert_eq!(totals, [Ok(3), Ok(3), Ok(3)]);
/// ```
pub fn run<R: Send>(size: usize, work: impl Fn(&World) -> R + Sync) -> Vec<R> {
    run_with(&Builder::new(), size, work)
}

/// As [`run`], with the settings of `builder`.
///
/// ```
/// let over_tcp = halay::Builder::new().set("HALAY_TRANSPORT", "tcp");
/// halay::testing::run_with(&over_tcp, 2, |world| {
///     assert_eq!(world.route(halay::DType::F32, halay::Op::Sum, 1).transport(), "tcp");
/// });
/// ```
pub fn run_with<R: Send>(
    builder: &Builder,
    size: usize,
    work: impl Fn(&World) -> R + Sync,
) -> Vec<R> {
    let random = || getrandom::u64().expect("the system has no random numbers");
    let mut builder = builder.clone().coordinator(format!("@halay-test-{:x}", random()));
    builder = builder.secret(format!("{:x}{:x}", random(), random()));
    builder.overrides.insert(0, ("HALAY_LOG".into(), "warn".into()));
    let is_set = |name: &&str| env::var_os(name).is_some_and(|value| !value.is_empty());
    if !STALL_SETTINGS.iter().any(is_set) {
        builder.overrides.insert(0, ("HALAY_STALL_TIMEOUT".into(), STALL_TIMEOUT_S.to_string()));
    }

    let first_to_panic = OnceLock::new();
    let rank = |rank| {
        let world = builder.clone().rank(rank, size).init().expect("a rank cannot start");
        // It is dropped before the world, whose end makes the other ranks fail.
        let _witness = PanicGuard { rank, first_to_panic: &first_to_panic };
        work(&world)
    };
    let mut outcomes: Vec<_> = thread::scope(|scope| {
        let spawn = |number| {
            let thread = thread::Builder::new().name(format!("rank {number}"));
            thread.spawn_scoped(scope, move || rank(number)).expect("cannot start a thread")
        };
        Vec::from_iter((0..size).map(spawn)).into_iter().map(|thread| thread.join()).collect()
    });
    outcomes.rotate_left(first_to_panic.get().copied().unwrap_or(0));
    outcomes
        .into_iter()
        .map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
        .collect()
}

struct PanicGuard<'a> {
    rank: usize,
    first_to_panic: &'a OnceLock<usize>,
}

impl Drop for PanicGuard<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.first_to_panic.get_or_init(|| self.rank);
        }
    }
}
