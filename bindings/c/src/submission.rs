//! Submitting a named call.
//!
//! A lone tensor goes as a group of one, which is the same call and halves the generic code.

use std::ffi::{c_char, c_void};

use halay::{Element, Submission};
use halay_core::with_element;

use crate::buffer::Block;
use crate::call::Call;
use crate::caller::{Caller, Out};
use crate::options::{halay_op, halay_options, halay_type};
use crate::pending::{self, InFlight, halay_pending, in_flight};
use crate::span::{Input, Output, Span, Typed};
use crate::status::{Result, invalid};
use crate::world::halay_set;

/// The library has the same limit, but would meet it only after the copy.
const MAX_GROUP: u64 = 16_384;

pub(crate) struct Named<'call> {
    pub call: Call<'call>,
    caller: Caller<'call>,
    name: &'call str,
    out: Out<'call, halay_pending>,
}

impl<'call> Named<'call> {
    pub fn new(
        caller: Caller<'call>,
        set: halay_set,
        name: *const c_char,
        r#type: halay_type,
        options: *const halay_options,
        pending: *mut halay_pending,
    ) -> Result<Self> {
        let mut call = Call::new(caller, set, r#type, options)?;
        let (name, out) = (caller.text("name", name)?, caller.out("pending", pending)?);
        call.name = Some(name.into());
        Ok(Named { call, caller, name, out })
    }

    pub fn group<const WRITABLE: bool>(
        &mut self,
        name: &str,
        starts: *const *const c_void,
        counts: *const u64,
        size: u64,
    ) -> Result<Vec<Span<WRITABLE>>> {
        if size > MAX_GROUP {
            return Err(invalid(format!("a group may have {MAX_GROUP} tensors; split this one")));
        }
        let starts = self.caller.array(name, starts, size)?;
        let members = starts.iter().zip(self.caller.array("counts", counts, size)?).enumerate();
        members
            .map(|(member, (&start, &count))| {
                let tensor = self.call.tensor("it", start, count, member);
                tensor.map_err(|failure| failure.about(format_args!("{name}[{member}]")))
            })
            .collect()
    }

    pub fn allreduce(self, buffers: Vec<Output>, op: halay_op) -> Result {
        let how = self.call.options.reduction(op)?;
        let flight = with_element!(self.call.dtype, T => {
            in_flight(self.submit().grouped_allreduce(typed::<T, _>(buffers), how)?, no_results)
        });
        self.hand_over(flight, 0)
    }

    pub fn allreduce_into(self, input: Input, output: Output, op: halay_op) -> Result {
        let how = self.call.options.reduction(op)?;
        let flight = with_element!(self.call.dtype, T => {
            in_flight(self.submit().allreduce_into(input.of::<T>(), output.of(), how)?, no_results)
        });
        self.hand_over(flight, 0)
    }

    pub fn broadcast(self, buffer: Output, root: usize) -> Result {
        let flight = with_element!(self.call.dtype, T => {
            in_flight(self.submit().broadcast(buffer.of::<T>(), root)?, no_results)
        });
        self.hand_over(flight, 0)
    }

    pub fn allgather(self, inputs: Vec<Input>) -> Result {
        let results = inputs.len();
        let flight = with_element!(self.call.dtype, T => {
            let pending = self.submit().grouped_allgather(typed::<T, _>(inputs))?;
            in_flight(pending, |all| all.into_iter().map(|(_, to)| Block::gathered(to)).collect())
        });
        self.hand_over(flight, results)
    }

    pub fn alltoall(self, input: Input, splits: Option<&[usize]>) -> Result {
        let flight = with_element!(self.call.dtype, T => {
            let pending = self.submit().alltoall(input.of::<T>(), splits)?;
            in_flight(pending, |(_, rows)| vec![Block::gathered(rows)])
        });
        self.hand_over(flight, 1)
    }

    pub fn reduce_scatter(self, inputs: Vec<Input>, op: halay_op) -> Result {
        let (how, results) = (self.call.options.reduction(op)?, inputs.len());
        let flight = with_element!(self.call.dtype, T => {
            let pending = self.submit().grouped_reduce_scatter(typed::<T, _>(inputs), how)?;
            in_flight(pending, |all| all.into_iter().map(|(_, share)| Block::of(share)).collect())
        });
        self.hand_over(flight, results)
    }

    pub fn barrier(self) -> Result {
        let flight = in_flight(self.submit().barrier()?, no_results);
        self.hand_over(flight, 0)
    }

    fn submit(&self) -> Submission<'_, 'static> {
        self.call.set.submit(self.name).priority(self.call.options.priority)
    }

    fn hand_over(self, flight: Box<dyn InFlight>, results: usize) -> Result {
        self.out.put(pending::add(flight, results, self.call.loans, &self.call.set.job));
        Ok(())
    }
}

fn typed<T: Element, const WRITABLE: bool>(spans: Vec<Span<WRITABLE>>) -> Vec<Typed<T, WRITABLE>> {
    let mut typed = Vec::with_capacity(spans.len());
    for span in spans {
        typed.push(span.of());
    }
    typed
}

fn no_results<B>(_: B) -> Vec<Block> {
    Vec::new()
}
