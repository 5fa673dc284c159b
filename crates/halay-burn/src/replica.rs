//! One rank's copy of a module and its optimizer.

use std::{fmt, mem};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};
use halay::checkpoint::{Snapshot, State};
use halay::training::adapter::{self, Forms};
use halay::{Op, ProcessSet, Reduction, Result};

use crate::exchange::Exchange;
use crate::moments;
use crate::parameters::{Parameters, overwrite, survey};

/// A module and its optimizer, whose step averages the gradients of all ranks first. The
/// [crate](crate) has an example.
///
/// A rank with no gradient for a parameter adds zeros. A parameter for which no rank has one is left
/// alone, and nothing is sent for it.
///
/// The ranks first compare their parameters' names, and tell each other which have a gradient. Each
/// gradient is then a named allreduce. If a name, shape or type differs, the step fails on all
/// ranks and the world still works. Ranks that have [joined](halay::ProcessSet::join) hold nobody
/// up.
///
/// As a [`State`], it can be [broadcast](halay::training::broadcast),
/// [checked](halay::training::check_replicas), saved and committed. It keeps no world, so it serves
/// one group of an elastic job after another.
#[derive(Clone)]
pub struct Replica<M> {
    /// The module. Its parameters keep their ids through a broadcast or a restore.
    pub module: M,
    /// The optimizer. Its own `step` does not communicate.
    pub optimizer: ModuleOptimizer,
    exchange: Exchange,
}

impl<M: Module> Replica<M> {
    /// Takes any of burn's optimizers but L-BFGS, for which there is [`reduce`](Self::reduce).
    pub fn new(module: M, optimizer: impl Into<ModuleOptimizer>) -> Self {
        let exchange = Exchange { prefix: String::new(), reduction: Op::Average.into() };
        Replica { module, optimizer: optimizer.into(), exchange }
    }

    /// How gradients are combined, in place of a plain average.
    ///
    /// ```
    /// # use burn::{nn::Relu, optim::SgdConfig};
    /// use halay::{Compression, Op, Reduction};
    ///
    /// let halved = Reduction::new(Op::Average).compress(Compression::BF16);
    /// let replica = halay_burn::Replica::new(Relu, SgdConfig::new().init()).reduction(halved);
    /// ```
    #[must_use]
    pub fn reduction(mut self, reduction: impl Into<Reduction>) -> Self {
        self.exchange.reduction = reduction.into();
        self
    }

    /// Goes before each path, in calls and in a snapshot. Give each of several modules its own.
    #[must_use]
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.exchange.prefix = prefix.into();
        self
    }

    /// Combines `gradients` with those of the other `ranks`, and updates the module. A rank with no
    /// examples gives an empty set. To accumulate, give what burn's `GradientsAccumulator` has.
    ///
    /// The optimizer takes up to 8 parts of 4 MiB or more, each while the later ones travel. So after
    /// an error, the step may be partly done.
    pub fn step(
        &mut self,
        ranks: &ProcessSet,
        rate: impl Into<ModuleLearningRate>,
        gradients: GradientsParams,
    ) -> Result<()> {
        let (rate, parameters) = (rate.into(), survey(&self.module)?);
        let update = |part: &mut GradientsParams| {
            self.module = self.optimizer.step(rate.clone(), self.module.clone(), mem::take(part));
        };
        self.exchange.run(ranks, &parameters, gradients, update).map(drop)
    }

    /// The first half of a [`step`](Self::step). Clip or inspect what it returns, and then give that
    /// to an optimizer.
    pub fn reduce(
        &self,
        ranks: &ProcessSet,
        gradients: GradientsParams,
    ) -> Result<GradientsParams> {
        self.exchange.run(ranks, &survey(&self.module)?, gradients, |_| ())
    }

    fn settled_parameters(&self) -> Result<Parameters> {
        // A batch norm holds back its last update, which would be missed by a save and would
        // overwrite a restore. This is the one call that applies it.
        drop(self.module.valid());
        survey(&self.module)
    }
}

/// The module's parameters and running statistics, and the optimizer's moments. A restore that
/// fails changes nothing.
impl<M: Module> State for Replica<M> {
    fn save(&self, to: &mut Snapshot) -> Result<()> {
        let (parameters, prefix) = (self.settled_parameters()?, &self.exchange.prefix);
        adapter::save_forms(to, prefix, &forms(&parameters))?;
        for (path, parameter) in &parameters {
            to.put(&format!("{prefix}{path}"), parameter.value()?.as_bytes())?;
        }
        moments::save(&self.optimizer, &parameters, prefix, to)
    }

    fn restore(&mut self, from: &Snapshot) -> Result<()> {
        let (parameters, prefix) = (self.settled_parameters()?, &self.exchange.prefix);
        adapter::check_forms(from, prefix, &forms(&parameters))?;
        let values = parameters.iter().map(|(path, it)| {
            let value =
                moments::read(from, &format!("{prefix}{path}"), it.dtype, it.shape.as_slice())?;
            Ok((path.clone(), value))
        });
        let values = values.collect::<Result<_>>()?;
        self.optimizer = moments::restored(&self.optimizer, &parameters, prefix, from)?;
        self.module = overwrite(self.module.clone(), values);
        Ok(())
    }
}

impl<M: fmt::Debug> fmt::Debug for Replica<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica")
            .field("module", &self.module)
            .field("reduction", &self.exchange.reduction)
            .finish_non_exhaustive()
    }
}

fn forms(parameters: &Parameters) -> Forms {
    let form = |path: &String| {
        let parameter = &parameters[path];
        (path.clone(), format!("{} {:?}", parameter.dtype.name(), parameter.shape.as_slice()))
    };
    parameters.keys().map(form).collect()
}
