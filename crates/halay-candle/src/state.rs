//! Variables and an optimizer's moments, as a state to broadcast, check, commit and save.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::PoisonError;

use candle_core::{DType, Tensor, Var};
use candle_nn::{Optimizer, SGD, VarMap};
use halay::checkpoint::{Snapshot, State};
use halay::training::adapter::{self, Forms};
use halay::{ErrorKind, ProcessSet, bf16, f16};

use crate::{DistributedOptimizer, Error, Result};

/// Gives every rank the values that rank `root` has in `variables`, matched by name.
///
/// It is an ordered call. If a name, type or shape differs, all ranks get an error that says which.
pub fn broadcast(ranks: &ProcessSet, variables: &VarMap, root: usize) -> Result<()> {
    Ok(halay::training::broadcast(ranks, &mut Variables::new(variables), root)?)
}

/// A [`VarMap`] as a [`State`], with an entry for each variable. It shares the map's tensors.
///
/// ```
/// # let (world, variables) = (halay::init()?, candle_nn::VarMap::new());
/// halay::training::check_replicas(&world, &halay_candle::Variables::new(&variables))?;
/// # Ok::<(), halay::Error>(())
/// ```
pub struct Variables {
    map: VarMap,
    prefix: String,
}

/// An optimizer that shows what it remembers between steps, so that other ranks can be given it.
///
/// candle's own AdamW keeps its moments private, which is why [`AdamW`](crate::AdamW) exists.
pub trait Stateful: Optimizer {
    /// All that it keeps for `variable`, under names of its choice. These must exist from the start,
    /// and setting them must change the optimizer.
    fn state_of(&self, variable: &Var) -> Vec<(&'static str, Var)>;
}

/// Calls a function with the Rust type of a variable's elements.
macro_rules! by_type {
    ($variable:expr, $function:ident $arguments:tt) => {
        match $variable.dtype() {
            DType::U8 => $function::<u8> $arguments,
            DType::U32 => $function::<u32> $arguments,
            DType::I16 => $function::<i16> $arguments,
            DType::I32 => $function::<i32> $arguments,
            DType::I64 => $function::<i64> $arguments,
            DType::BF16 => $function::<bf16> $arguments,
            DType::F16 => $function::<f16> $arguments,
            DType::F32 => $function::<f32> $arguments,
            DType::F64 => $function::<f64> $arguments,
            other => Err(candle_core::Error::UnsupportedDTypeForOp(other, "snapshot").into()),
        }
    };
}

impl Variables {
    /// The variables of `map`, also those that it gains later.
    pub fn new(map: &VarMap) -> Self {
        Variables { map: map.clone(), prefix: String::new() }
    }

    /// Goes before each entry's name, so that one snapshot can hold several models.
    #[must_use]
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Variables { prefix: prefix.into(), ..self }
    }

    fn forms(&self) -> Forms {
        let form = |variable: Var| format!("{} {:?}", variable.dtype().as_str(), variable.dims());
        by_name(&self.map).into_iter().map(|(name, variable)| (name, form(variable))).collect()
    }

    fn for_each(&self, mut work: impl FnMut(&str, &Var) -> Result<()>) -> halay::Result<()> {
        by_name(&self.map).iter().try_for_each(|(name, variable)| {
            work(&format!("{}{name}", self.prefix), variable).map_err(|error| match error {
                Error::Halay(error) => error,
                Error::Candle(error) => {
                    halay::Error::new(ErrorKind::Value, format!("cannot copy {name:?}: {error}"))
                }
            })
        })
    }
}

impl State for Variables {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        adapter::save_forms(to, &self.prefix, &self.forms())?;
        self.for_each(|name, variable| by_type!(variable, save(to, name, variable)))
    }

    fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
        adapter::check_forms(from, &self.prefix, &self.forms())?;
        self.for_each(|name, variable| by_type!(variable, restore(from, name, variable)))
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.forms()).finish()
    }
}

impl Stateful for SGD {
    fn state_of(&self, _: &Var) -> Vec<(&'static str, Var)> {
        Vec::new()
    }
}

impl<O: Stateful> DistributedOptimizer<O> {
    /// The model's variables and the optimizer's, in one map that shares their tensors. Its
    /// [`save`](VarMap::save) and [`load`](VarMap::load) make a safetensors checkpoint.
    ///
    /// The optimizer's are named like `fc1.weight:first_moment`, so the file also loads into the
    /// bare model.
    pub fn state(&self) -> VarMap {
        let mut all = by_name(&self.variables);
        for (range, optimizer) in &self.parts {
            for parameter in &self.exchange.parameters[range.clone()] {
                let kept = optimizer.state_of(&parameter.variable).into_iter();
                all.extend(kept.map(|(role, kept)| (format!("{}:{role}", parameter.name), kept)));
            }
        }
        let map = VarMap::new();
        map.data().lock().unwrap_or_else(PoisonError::into_inner).extend(all);
        map
    }

    fn entries(&self) -> (Variables, String) {
        let prefix = &self.exchange.prefix;
        (Variables::new(&self.state()).prefix(prefix), format!("{prefix}learning rate"))
    }
}

/// The model, the optimizer and its learning rate. Restoring drops accumulated gradients.
impl<O: Stateful> State for DistributedOptimizer<O> {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        let (variables, rate) = self.entries();
        variables.save(to)?;
        to.put_value(&rate, &self.learning_rate())
    }

    fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
        let (mut variables, rate) = self.entries();
        let rate = from.value(&rate)?;
        variables.restore(from)?;
        self.set_learning_rate(rate);
        self.exchange.parameters.iter_mut().for_each(|parameter| parameter.gradient = None);
        Ok(())
    }
}

pub(crate) fn by_name(variables: &VarMap) -> BTreeMap<String, Var> {
    let variables = variables.data().lock().unwrap_or_else(PoisonError::into_inner);
    variables.iter().map(|(name, variable)| (name.clone(), variable.clone())).collect()
}

fn save<T>(to: &mut Snapshot, name: &str, variable: &Var) -> Result<()>
where
    T: halay::Element + candle_core::WithDType,
{
    Ok(to.put(name, &variable.flatten_all()?.to_vec1::<T>()?)?)
}

fn restore<T>(from: &Snapshot, name: &str, variable: &Var) -> Result<()>
where
    T: halay::Element + candle_core::WithDType,
{
    let mut elements = bytemuck::zeroed_vec::<T>(variable.elem_count());
    from.copy_to(name, &mut elements)?;
    Ok(variable.set(&Tensor::from_vec(elements, variable.shape(), variable.device())?)?)
}
