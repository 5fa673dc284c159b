//! Some ranks, and the calls that they make together.

mod composed;
mod exchanges;
mod messages;
mod reductions;
mod values;

use std::fmt;

use halay_core::{DType, Op, Result};
use halay_engine::Kind;

use bytemuck::TransparentWrapper;
use halay_runtime::context::{Context, Job};
use halay_runtime::{Matching, Naming, Set, route};

use crate::{Counters, Route, Scope, Submission, Tagged};

/// Some ranks of a job, as one of them sees it. A [`World`](crate::World) is the set of all.
///
/// Ranks and roots count within the set, from 0. Errors name ranks as the world does. Clones are
/// cheap, and keep the rank in its job.
///
/// **Ordered** calls, such as [`allreduce`](Self::allreduce), block, and every member must make the
/// same ones in the same order. If one fails, other than with `InvalidCall` or `Value`, its output
/// is undefined and the job is over.
///
/// [`start`](Self::start) makes one that returns at once.
///
/// **Named** calls ([`submit`](Self::submit), [`scope`](Self::scope)) return at once and are matched
/// by name, in any order. The two styles mix freely, and no set's calls wait for another's.
///
/// ```
/// halay::testing::run(4, |world| {
///     let parity = world.rank() % 2;
///     let set = world.process_set([parity, parity + 2]).unwrap().unwrap();
///     assert_eq!((set.rank(), set.size()), (world.rank() / 2, 2));
///     assert_eq!(set.ranks(), [parity, parity + 2]);
///
///     let mut total = world.rank() as u32;
///     set.allreduce(&mut total, halay::Op::Sum).unwrap();
///     assert_eq!(total, [2, 4][parity]);
///     set.remove().unwrap();
/// });
/// ```
#[derive(Clone)]
pub struct ProcessSet(pub(crate) Set);

impl ProcessSet {
    /// This rank's place in the set, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.context().rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.context().size()
    }

    /// Each member's rank in the world, in rising order.
    pub fn ranks(&self) -> &[usize] {
        &self.context().members
    }

    /// Returns once every member has called it. It does not wait for named calls.
    ///
    /// ```
    /// halay::testing::run(2, |world| world.barrier().unwrap());
    /// ```
    pub fn barrier(&self) -> Result<()> {
        self.0.meet(Kind::Barrier)
    }

    /// Begins a named call that takes its buffer and gives it back when done.
    ///
    /// A name has at most 1,024 bytes, and may be used again once its call is done. A rank may have
    /// 1,048,576 calls pending in a set. If ranks disagree about a call, that one alone fails, on
    /// all of them, with the buffers untouched.
    ///
    /// The call makes progress while the program computes. If the rank has two cores or more, a
    /// background thread starts on it at once. With fewer, that thread would take its time from
    /// training, so it starts only on a call that nobody has waited for in 2 to 4 ms. The same
    /// holds for [`start`](Self::start).
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let pending = world.submit("fc1.bias").allreduce(vec![1.0f32; 256], halay::Op::Average)?;
    /// // The rest of the backward pass goes here.
    /// assert_eq!(pending.wait()?, [1.0; 256]);
    /// # Ok::<(), halay::Error>(())
    /// ```
    ///
    /// Only a [`scope`](Self::scope) can lend a buffer:
    ///
    /// ```compile_fail,E0597
    /// # let world = halay::init()?;
    /// let mut gradient = [0.5f32; 10];
    /// std::mem::forget(world.submit("bias").allreduce(&mut gradient, halay::Op::Average));
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn submit(&self, name: impl Into<String>) -> Submission<'_, 'static> {
        Submission(self.0.submission(Matching::Name(Naming::new(name.into()))))
    }

    /// Begins an ordered call that returns at once, takes its buffer, and gives it back when done.
    ///
    /// It takes its turn among the set's ordered calls, and needs no negotiation. So it is quicker
    /// than a named call, but is never fused, and a mismatch fails the job. Other ranks may make the
    /// same call in its blocking form. A blocking call first waits for all that were started.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let pending = world.start().allreduce(vec![1.0f32; 256], halay::Op::Sum).unwrap();
    ///     // Other work goes here.
    ///     assert_eq!(pending.wait().unwrap(), [2.0; 256]);
    /// });
    /// ```
    pub fn start(&self) -> Submission<'_, 'static> {
        Submission(self.0.submission(Matching::Order))
    }

    /// Begins a send or a receive that returns at once, takes its buffer, and gives it back when
    /// done. Messages with different tags may be received in any order, and none of them is ever
    /// matched with a plain [`send`](Self::send) or [`receive`](Self::receive).
    ///
    /// A receive may stay open for any time: `HALAY_STALL_TIMEOUT` counts from the first wait for it.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let other = 1 - world.rank();
    ///     let stop = world.tagged(9).receive(0u8, other).unwrap();
    ///     let sent = world.tagged(1).send([0.5f32; 8], other).unwrap();
    ///     assert_eq!(world.tagged(1).receive([0.0f32; 8], other).unwrap().wait().unwrap(), [0.5; 8]);
    ///     sent.wait().unwrap();
    ///     world.tagged(9).send(1u8, other).unwrap().wait().unwrap();
    ///     assert_eq!(stop.wait().unwrap(), 1);
    /// });
    /// ```
    pub fn tagged(&self, tag: u64) -> Tagged<'_, 'static> {
        Tagged { submission: self.0.submission(Matching::Order), tag }
    }

    /// Runs `work`, whose named calls may borrow their buffers, and then waits for them all.
    ///
    /// The error is that of `work`, or else of the first failed call that nobody waited for. A
    /// panic in `work` fails the job, since other ranks might never match its calls.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let mut gradients = [0.5f32; 1000];
    /// let (weights, bias) = gradients.split_at_mut(990);
    /// world.scope(|scope| {
    ///     scope.submit("bias").allreduce(bias, halay::Op::Average)?;
    ///     scope.submit("weights").allreduce(weights, halay::Op::Average)?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(gradients, [0.5; 1000]);
    /// # Ok::<(), halay::Error>(())
    /// ```
    ///
    /// A buffer in flight is out of the program's reach:
    ///
    /// ```compile_fail,E0506
    /// # let world = halay::init()?;
    /// let mut gradient = [0.5f32; 10];
    /// world.scope(|scope| {
    ///     drop(scope.submit("bias").allreduce(&mut gradient, halay::Op::Average)?);
    ///     gradient[0] = 1.0;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn scope<'env, R>(
        &'env self,
        work: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        halay_runtime::Scope::run(&self.0, |scope| work(Scope::wrap_ref(scope)))
    }

    /// Says that this rank has run out of data, and returns once every member has, with the one that
    /// did last.
    ///
    /// Meanwhile the others' named allreduces go on. This rank adds nothing to them, and an average
    /// still divides by the whole size. Other named collectives, barriers aside, fail until the
    /// join is over, and an ordered call waits for this rank as ever.
    ///
    /// The same holds in each smaller set within this one. The world's join covers all sets.
    ///
    /// Adding nothing also applies to a minimum, maximum or product, where Horovod adds zeros. A
    /// joined rank gets no results, and none of its other threads may make a named call in the sets
    /// that the join covers.
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut weight = 0.0f32;
    ///     for _batch in 0..[3, 1][world.rank()] {
    ///         let pending = world.submit("gradient").allreduce(1.0f32, halay::Op::Sum).unwrap();
    ///         weight += pending.wait().unwrap();
    ///     }
    ///     // The last rank to join has seen every step.
    ///     world.broadcast(&mut weight, world.join().unwrap()).unwrap();
    ///     assert_eq!(weight, 4.0);
    /// });
    /// ```
    pub fn join(&self) -> Result<usize> {
        self.0.join()
    }

    /// Ends a set that [`World::process_set`](crate::World::process_set) made, and closes its links.
    /// It is an ordered call of all members. Named calls that are still unmatched fail.
    pub fn remove(&self) -> Result<()> {
        self.0.remove()
    }

    /// What this rank has completed in this set.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// for _step in 0..3 {
    ///     world.submit("loss").allreduce(1.0f32, halay::Op::Sum)?.wait()?;
    /// }
    /// let counters = world.counters();
    /// assert_eq!((counters.named_calls, counters.cache_hits, counters.bytes), (3, 2, 12));
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// How an ordered allreduce of `count` elements would travel. [`Route`] has an example.
    pub fn route(&self, dtype: DType, op: Op, count: usize) -> Route {
        route::ordered(self.context(), dtype, op, count.saturating_mul(dtype.size()))
    }

    /// How named allreduces of this type and operation travel.
    pub fn named_route(&self, dtype: DType, op: Op) -> Route {
        route::named(self.context(), dtype, op)
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        self.0.context()
    }

    pub(crate) fn job(&self) -> &Job {
        self.0.job()
    }

    pub(crate) fn synchronize_device(&self) -> Result<()> {
        self.0.synchronize_device()
    }
}

/// How Halay's bindings and its parameter server reach the untyped calls, which are not stable.
impl AsRef<Set> for ProcessSet {
    #[inline]
    fn as_ref(&self) -> &Set {
        &self.0
    }
}

impl fmt::Debug for ProcessSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessSet")
            .field("rank", &self.rank())
            .field("ranks", &self.ranks())
            .finish()
    }
}
