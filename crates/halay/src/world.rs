//! The public face of a rank.

use std::fmt;
use std::sync::Arc;

use halay_core::{DType, Element, Error, ErrorKind, Op, Region, Result};

use crate::buffer::out_of_place;
use crate::context::Context;
use crate::named::Engine;
use crate::ordered::Ordered;
use crate::runner::request;
use crate::signature::Kind;
use crate::{Buffer, BufferMut, Route, Scope, Submission};

/// All the ranks of a job, as one of them sees it.
///
/// Clones are cheap and share one rank. Dropping the last one [shuts it down](Self::shutdown).
///
/// **Ordered** calls ([`allreduce`](Self::allreduce), [`broadcast`](Self::broadcast),
/// [`barrier`](Self::barrier)) block, and every rank must make the same ones in the same order.
/// If one fails, other than with [`ErrorKind::InvalidCall`], its output is undefined and the world
/// is of no further use.
///
/// **Named** calls ([`submit`](Self::submit), [`scope`](Self::scope)) return at once and are matched
/// by name, in any order. The two styles mix freely.
#[derive(Clone)]
pub struct World(Arc<Parts>);

/// What a rank has completed since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Ordered calls.
    pub ordered_calls: u64,
    /// Named tensors.
    pub named_tensors: u64,
    /// The transfers that those tensors were fused into.
    pub named_batches: u64,
}

struct Parts {
    context: Arc<Context>,
    ordered: Ordered,
    engine: Arc<Engine>,
}

impl World {
    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.context.topology().rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.context.topology().size()
    }

    /// This rank's place among those on its host, from 0.
    pub fn local_rank(&self) -> usize {
        self.0.context.topology().local_rank()
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.0.context.topology().local_size()
    }

    /// Combines all ranks' buffers element by element, and leaves the result in each.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let mut examples_seen = 128u64;
    /// world.allreduce(&mut examples_seen, halay::Op::Sum)?;
    /// assert_eq!(examples_seen, 128 * world.size() as u64);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn allreduce<B: BufferMut + ?Sized>(&self, buffer: &mut B, op: Op) -> Result<()> {
        self.call(
            Kind::Allreduce,
            B::Element::DTYPE,
            op,
            0,
            Region::in_place(buffer.elements_mut()),
        )
    }

    /// As [`allreduce`](Self::allreduce), but leaves `input` as it is and writes `output`, which
    /// must be as long. Ranks need not agree on which of the two they use.
    pub fn allreduce_into<I, O>(&self, input: &I, output: &mut O, op: Op) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element> + ?Sized,
    {
        let region = out_of_place(input.elements(), output.elements_mut())
            .map_err(|error| error.during("allreduce"))?;
        self.call(Kind::Allreduce, I::Element::DTYPE, op, 0, region)
    }

    /// Copies the buffer of rank `root` over every other rank's.
    ///
    /// A rank that needs nothing from one that made another call, such as the root, may learn of
    /// the mismatch only at its next call.
    pub fn broadcast<B: BufferMut + ?Sized>(&self, buffer: &mut B, root: usize) -> Result<()> {
        if root >= self.size() {
            let message =
                format!("broadcast: there is no root {root}; the last rank is {}", self.size() - 1);
            return Err(Error::new(ErrorKind::InvalidCall, message));
        }
        self.call(
            Kind::Broadcast,
            B::Element::DTYPE,
            Op::Sum,
            root,
            Region::in_place(buffer.elements_mut()),
        )
    }

    /// Returns once every rank has called it. It does not wait for named calls.
    pub fn barrier(&self) -> Result<()> {
        self.call(Kind::Barrier, DType::U8, Op::Sum, 0, Region::in_place::<u8>(&mut []))
    }

    /// Begins a named call that takes its buffer and gives it back when done.
    ///
    /// A name has at most 1,024 bytes, and may be used again once its call is done. A rank may have
    /// 1,048,576 calls pending. If ranks disagree about a tensor, its call alone fails, on all of
    /// them, with the buffers untouched.
    ///
    /// ```
    /// # let world = halay::init()?;
    /// let pending = world.submit("fc1.bias").allreduce(vec![1.0f32; 256], halay::Op::Average)?;
    /// // The rest of the backward pass goes here.
    /// assert_eq!(pending.wait()?, [1.0; 256]);
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn submit(&self, name: impl Into<String>) -> Submission<'_> {
        Submission::new(self, name.into())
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
        Scope::run(self, work)
    }

    /// What this rank has completed.
    pub fn counters(&self) -> Counters {
        let (named_tensors, named_batches) = self.0.engine.completed();
        Counters { ordered_calls: self.0.ordered.completed(), named_tensors, named_batches }
    }

    /// How an ordered allreduce of `count` elements would travel.
    pub fn route(&self, dtype: DType, op: Op, count: usize) -> Route {
        Route::ordered(&self.0.context, dtype, op, count.saturating_mul(dtype.size()))
    }

    /// How named allreduces of this type and operation travel.
    pub fn named_route(&self, dtype: DType, op: Op) -> Route {
        Route::named(&self.0.context, dtype, op)
    }

    /// Leaves the job, for all clones. It does not wait for other ranks to do so.
    ///
    /// Pending calls finish if they keep moving, and otherwise fail within a fraction of a second.
    /// Other ranks can finish every call that this one did; their later calls fail.
    pub fn shutdown(&self) {
        self.0.shut_down();
    }

    pub(crate) fn new(context: Context) -> Result<Self> {
        let context = Arc::new(context);
        let (ordered, engine) = (Ordered::new(&context)?, Engine::new(context.clone())?);
        Ok(World(Arc::new(Parts { context, ordered, engine })))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }

    #[inline]
    fn call(&self, kind: Kind, dtype: DType, op: Op, root: usize, region: Region) -> Result<()> {
        self.0.ordered.call(&self.0.context, kind, request(dtype, op, &region), root, region)
    }
}

impl Parts {
    /// The other ranks hear why before they see a link close.
    fn shut_down(&self) {
        self.context.begin_closing();
        self.engine.close(|decisions| {
            self.ordered.close(|| self.context.session.leave(self.ordered.completed(), decisions));
        });
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
