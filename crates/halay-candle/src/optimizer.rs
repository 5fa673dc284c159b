//! An optimizer whose step first combines all ranks' gradients.

use std::fmt;
use std::ops::Range;

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_nn::{Optimizer, VarMap};
use halay::training::adapter;
use halay::{ProcessSet, Reduction};

use crate::Result;
use crate::exchange::{Exchange, Parameter};

/// Wraps any candle [`Optimizer`], so that its step averages the gradients of all ranks first. The
/// [crate](crate) has an example.
///
/// A rank with no gradient for a variable adds zeros. A variable for which no rank has one is left
/// alone, and nothing is sent for it.
///
/// The ranks first compare their variables' names, and tell each other which have a gradient. Each
/// gradient is then a named allreduce. If a name, shape or type differs, the step fails on all
/// ranks and the world still works. Ranks that have [joined](halay::ProcessSet::join) hold nobody
/// up.
///
/// Gradients on the CPU are reduced where they lie, unless one is a view or shares its elements. To
/// train only some variables, give it a map of those. To train on only some ranks, step with a
/// process set.
///
/// It keeps no world, so it serves one group of an elastic job after another. If the optimizer is
/// [`Stateful`](crate::Stateful), it is a [`State`](halay::checkpoint::State).
pub struct DistributedOptimizer<O> {
    pub(crate) variables: VarMap,
    pub(crate) exchange: Exchange,
    /// At least one. Each has the next few of the exchange's parameters.
    pub(crate) parts: Vec<(Range<usize>, O)>,
}

impl<O: Optimizer> DistributedOptimizer<O> {
    /// Makes an `O` for the variables that are now in `variables`. It gets them in the order of
    /// their names, so that a sum over all of them has the same bits on every rank.
    pub fn new(variables: &VarMap, config: O::Config) -> Result<Self> {
        let exchange = Exchange::of(variables);
        let parts = vec![exchange.part(0..exchange.parameters.len(), config)?];
        Ok(DistributedOptimizer { variables: variables.clone(), exchange, parts })
    }

    /// As [`new`](Self::new), but cuts the variables into up to 8 parts of 4 MiB or more, with an
    /// `O` for each. A step then updates one part while the later ones travel.
    ///
    /// The result is the same only if `O` treats each variable on its own, as SGD and AdamW do.
    pub fn overlapping(variables: &VarMap, config: O::Config) -> Result<Self>
    where
        O::Config: Clone,
    {
        let exchange = Exchange::of(variables);
        let size = |Parameter { variable, .. }: &_| {
            variable.elem_count() * variable.dtype().size_in_bytes()
        };
        let ranges = adapter::parts(&Vec::from_iter(exchange.parameters.iter().map(size)));
        if ranges.is_empty() {
            return Self::new(variables, config);
        }
        let parts = ranges.into_iter().map(|range| exchange.part(range, config.clone()));
        let parts = parts.collect::<Result<_>>()?;
        Ok(DistributedOptimizer { variables: variables.clone(), exchange, parts })
    }

    /// How gradients are combined, in place of a plain average.
    ///
    /// ```
    /// # use {candle_nn::{SGD, VarMap}, halay_candle::DistributedOptimizer};
    /// use halay::{Compression, Op, Reduction};
    ///
    /// let halved = Reduction::new(Op::Average).compress(Compression::BF16);
    /// let optimizer = DistributedOptimizer::<SGD>::new(&VarMap::new(), 0.1)?.reduction(halved);
    /// # Ok::<(), halay_candle::Error>(())
    /// ```
    #[must_use]
    pub fn reduction(mut self, reduction: impl Into<Reduction>) -> Self {
        self.exchange.reduction = reduction.into();
        self
    }

    /// Goes before each name, in calls and in a snapshot. Give each of several models its own.
    #[must_use]
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.exchange.prefix = prefix.into();
        self
    }

    /// The backward pass of `loss`, and a [`step`](Self::step).
    pub fn backward_step(&mut self, ranks: &ProcessSet, loss: &Tensor) -> Result<()> {
        self.step(ranks, loss.backward()?)
    }

    /// Combines `gradients`, and any that were [accumulated](Self::accumulate), with those of the
    /// other `ranks`, and updates the variables. A rank with no examples gives an empty store.
    ///
    /// The gradients are overwritten where they lie, which a clone of one will show. After an error
    /// they are dropped, and an [`overlapping`](Self::overlapping) step may be partly done.
    pub fn step(&mut self, ranks: &ProcessSet, gradients: GradStore) -> Result<()> {
        self.accumulate(gradients)?;
        let ranges = Vec::from_iter(self.parts.iter().map(|(range, _)| range.clone()));
        self.exchange
            .run(ranks, &ranges, |part, gradients| Ok(self.parts[part].1.step(&gradients)?))
    }

    /// Adds `gradients` to those of the next step, with no communication. They are summed, so divide
    /// each loss by the number of passes.
    pub fn accumulate(&mut self, mut gradients: GradStore) -> Result<()> {
        for Parameter { variable, gradient: sum, .. } in &mut self.exchange.parameters {
            // Detaching frees the activations that a gradient was computed from.
            let Some(gradient) = gradients.remove(variable).map(|it| it.detach()) else { continue };
            *sum = Some(match sum.take() {
                Some(sum) => (sum + gradient)?,
                None => gradient,
            });
        }
        Ok(())
    }

    /// The first half of a [`step`](Self::step). Clip or inspect what it returns, and then
    /// [`apply`](Self::apply) that.
    pub fn reduce(&mut self, ranks: &ProcessSet, gradients: GradStore) -> Result<GradStore> {
        self.accumulate(gradients)?;
        let (all, mut reduced) = (0..self.exchange.parameters.len(), GradStore::default());
        self.exchange.run(ranks, &[all], |_, gradients| Ok(reduced.extend(gradients)?))?;
        Ok(reduced)
    }

    /// The wrapped optimizer's own step, with no communication.
    pub fn apply(&mut self, gradients: &GradStore) -> Result<()> {
        Ok(self.inner_mut().try_for_each(|optimizer| optimizer.step(gradients))?)
    }

    /// The wrapped optimizer's learning rate.
    pub fn learning_rate(&self) -> f64 {
        self.parts[0].1.learning_rate()
    }

    /// Sets it. All ranks must give the same one.
    pub fn set_learning_rate(&mut self, rate: f64) {
        self.inner_mut().for_each(|optimizer| optimizer.set_learning_rate(rate));
    }

    /// The wrapped optimizer, or one for each [part](Self::overlapping).
    pub fn inner_mut(&mut self) -> impl Iterator<Item = &mut O> {
        self.parts.iter_mut().map(|(_, optimizer)| optimizer)
    }
}

impl<O> fmt::Debug for DistributedOptimizer<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedOptimizer")
            .field("parameters", &self.exchange.parameters.len())
            .field("parts", &self.parts.len())
            .field("reduction", &self.exchange.reduction)
            .finish_non_exhaustive()
    }
}
