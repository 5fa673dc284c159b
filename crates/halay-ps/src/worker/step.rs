//! Lending the program's buffers to the thread, for the length of one request.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::{fmt, mem};

use bytemuck::{cast_slice, cast_slice_mut};
use halay::{Buffer, BufferMut, Result};

use super::{Worker, invalid};
use crate::node::Order;
use crate::request::Request;

/// One variable's buffers. They are good only until the request is answered, or the thread ends.
pub struct Loan {
    pub variable: usize,
    pub input: &'static [u8],
    pub output: &'static mut [u8],
}

/// A step whose gradients are still being computed. [`Worker::step_with`] has an example.
pub struct Step<'worker, 'buffers> {
    worker: &'worker mut Worker,
    /// By variable. It is emptied when the request is over.
    is_lent: Option<Vec<bool>>,
    /// Invariant, so that a shorter borrow cannot pass for `'buffers`.
    buffers: PhantomData<fn(&'buffers ()) -> &'buffers ()>,
}

impl<'buffers> Step<'_, 'buffers> {
    /// Pushes the `gradient` of the variable at `index`, and pulls its `value`. It returns at once.
    pub fn update<G, V>(
        &mut self,
        index: usize,
        gradient: &'buffers G,
        value: &'buffers mut V,
    ) -> Result<()>
    where
        G: Buffer<Element = f32> + ?Sized,
        V: BufferMut<Element = f32> + ?Sized,
    {
        self.worker.check_variable("gradient", index, gradient)?;
        self.worker.check_variable("value", index, value)?;
        if self.is_lent.as_ref().is_some_and(|is_lent| is_lent[index]) {
            return Err(invalid(format!("variable {index} is in this step already")));
        }
        self.lend(index, gradient.elements(), value.elements_mut());
        Ok(())
    }

    pub(super) fn lend(
        &mut self,
        variable: usize,
        input: &'buffers [f32],
        output: &'buffers mut [f32],
    ) {
        self.is_lent.iter_mut().for_each(|is_lent| is_lent[variable] = true);
        // The answer does not wait for an empty variable, so its loan could come too late.
        if self.worker.variables[variable].1 > 0 {
            let (input, output): (&[u8], &mut [u8]) = (cast_slice(input), cast_slice_mut(output));
            // SAFETY: only lifetimes change. `'buffers` outlasts `within`, which owns this step, and
            // neither returns nor unwinds until the thread has given the loans back or has ended.
            let (input, output) = unsafe {
                (
                    mem::transmute::<&[u8], &'static [u8]>(input),
                    mem::transmute::<&mut [u8], &'static mut [u8]>(output),
                )
            };
            self.worker.node.order(Order::Lend(Loan { variable, input, output }));
        }
    }

    /// Makes `request`, with the buffers that `lender` gives.
    pub(super) fn within<T>(
        worker: &mut Worker,
        request: Request,
        lender: impl FnOnce(&mut Step<'_, 'buffers>) -> T,
    ) -> Result<(T, Result<()>)> {
        worker.node.check_process()?;
        let moves_data = request.assigns || request.pushes || request.pulls;
        let is_lent = Some(vec![!moves_data; worker.variables.len()]);
        worker.node.order(Order::Begin(Request { learning_rate: worker.learning_rate, ..request }));
        let mut step = Step { worker, is_lent, buffers: PhantomData };
        let outcome = lender(&mut step);
        Ok((outcome, step.end()))
    }

    fn end(&mut self) -> Result<()> {
        let Some(is_lent) = self.is_lent.take() else { return Ok(()) };
        let Worker { node, answers, updates, .. } = self.worker;
        node.check_process()?;
        // The servers have part of the request, and could make nothing of a later one.
        if let Some(index) = is_lent.iter().position(|is_lent| !is_lent) {
            let what = format!("ended a step without variable {index}; give each one a gradient");
            return node.abandon(&what).map(drop);
        }
        node.order(Order::Wait);
        match answers.recv() {
            Ok(count) => *updates = count,
            Err(_) => _ = node.join()?,
        }
        Ok(())
    }
}

impl Drop for Step<'_, '_> {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

impl fmt::Debug for Step<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Step").field(&self.worker).finish()
    }
}
