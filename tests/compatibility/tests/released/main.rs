//! Programs written from the manual and the public API of release 0.1.0.
//!
//! Frozen: a failure to build or pass means that a user's program would break, so change the
//! library and not these files. They pin names, paths, signatures, bounds, inference and results.
//! The annotations and turbofishes that look needless are the point.

/// Fails to compile unless each type has all the bounds.
macro_rules! implements {
    ($($type:ty),+ => $($bounds:tt)+) => {
        const _: () = {
            const fn check<T: ?Sized + $($bounds)+>() {}
            $(check::<$type>();)+
        };
    };
}

mod extensions;
mod gpu;
mod launch;
mod named;
mod ordered;
mod parameter_server;
mod training;
mod types;

/// Runs `work` on two ranks, and gives it the rank too.
fn on_two_ranks(work: impl Fn(&halay::World, usize) -> halay::Result<()> + Sync) {
    halay::testing::run::<()>(2, |world: &halay::World| work(world, world.rank()).unwrap());
}
