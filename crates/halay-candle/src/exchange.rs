//! Combining a model's gradients with those of the other ranks.

use std::collections::HashSet;
use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::{Optimizer, VarMap};
use halay::training::adapter;
use halay::{Op, ProcessSet, Reduction};

use crate::Result;
use crate::pending_gradient::{PendingGradient, Placeholder, fills_storage, storage_key};
use crate::state::by_name;

pub(crate) struct Exchange {
    /// Sorted by name.
    pub parameters: Vec<Parameter>,
    pub prefix: String,
    pub reduction: Reduction,
}

pub(crate) struct Parameter {
    pub name: String,
    pub variable: Var,
    /// The sum since the last step.
    pub gradient: Option<Tensor>,
    stand_in: Placeholder,
}

impl Exchange {
    /// A variable with two names goes by the first.
    pub fn of(variables: &VarMap) -> Self {
        let mut seen = HashSet::new();
        let parameters = by_name(variables)
            .into_iter()
            .filter(|(_, variable)| variable.dtype().is_float() && seen.insert(variable.id()))
            .map(|(name, variable)| Parameter {
                name,
                variable,
                gradient: None,
                stand_in: Placeholder::default(),
            })
            .collect();
        Exchange { parameters, prefix: String::new(), reduction: Op::Average.into() }
    }

    pub fn part<O: Optimizer>(
        &self,
        range: Range<usize>,
        config: O::Config,
    ) -> Result<(Range<usize>, O)> {
        let variables = self.parameters[range.clone()].iter().map(|it| it.variable.clone());
        Ok((range, O::new(variables.collect(), config)?))
    }

    /// Submits all gradients, and hands each of `parts` to `take` as it arrives.
    pub fn run(
        &mut self,
        ranks: &ProcessSet,
        parts: &[Range<usize>],
        mut take: impl FnMut(usize, GradStore) -> Result<()>,
    ) -> Result<()> {
        let mut wanted = self.wanted(ranks)?.into_iter().zip(&mut self.parameters);
        let mut in_flight = Vec::new();
        for (part, range) in parts.iter().enumerate() {
            let mut of_part = Vec::new();
            for (gradient, parameter) in wanted.by_ref().take(range.len()) {
                let Some(gradient) = gradient else { continue };
                let Parameter { name, variable, stand_in, .. } = parameter;
                let call = ranks.submit(format!("{}{name}", self.prefix)).priority(-(part as i32));
                of_part.push((
                    variable.id(),
                    PendingGradient::start(call, gradient, self.reduction, stand_in)?,
                ));
            }
            in_flight.push(of_part);
        }
        for (part, in_flight) in in_flight.into_iter().enumerate() {
            let mut reduced = GradStore::default();
            for (id, gradient) in in_flight {
                reduced.insert_id(id, gradient.wait()?);
            }
            take(part, reduced)?;
        }
        Ok(())
    }

    /// Takes a tensor that is fit to reduce in place, for each parameter that some rank has a
    /// gradient for.
    fn wanted(&mut self, ranks: &ProcessSet) -> Result<Vec<Option<Tensor>>> {
        let own = Vec::from_iter(self.parameters.iter_mut().map(|it| it.gradient.take()));
        let names = self.parameters.iter().map(|parameter| parameter.name.as_str());
        let roll = Vec::from_iter(names.zip(own.iter().map(Option::is_some)));
        let anywhere = adapter::roll_call(ranks, &self.prefix, &roll)?;

        let variables = || self.parameters.iter().map(|parameter| parameter.variable.as_tensor());
        let mut in_use: HashSet<_> = variables().map(storage_key).collect();
        let fit = |((own, anywhere), variable): ((Option<Tensor>, bool), &Tensor)| match own {
            Some(own) if fills_storage(&own) && in_use.insert(storage_key(&own)) => Some(Ok(own)),
            Some(own) => Some(own.force_contiguous()),
            None => anywhere.then(|| variable.zeros_like()),
        };
        let wanted = own.into_iter().zip(anywhere).zip(variables()).map(fit);
        Ok(wanted.map(Option::transpose).collect::<Result<_, _>>()?)
    }
}
