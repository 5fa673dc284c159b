//! The worker's side.

mod client;
mod step;

use std::fmt;
use std::sync::mpsc::Receiver;

pub use client::Client;
use halay::{Buffer, BufferMut, Error, ErrorKind, Result};
pub use step::{Loan, Step};

use crate::Plan;
use crate::node::Handle;
use crate::plan::check_learning_rate;
use crate::request::Request;

/// A rank that trains. The [crate's page](crate) has an example.
///
/// Each list of gradients or values has one buffer for each variable, in the order given to
/// [`Plan::start`]. One that does not fit is refused, and the worker goes on. After any other error
/// the values of that call are undefined, and every later call fails.
///
/// End with [`finish`](Self::finish). A worker that is only dropped counts as lost.
#[must_use]
pub struct Worker {
    node: Handle,
    answers: Receiver<u64>,
    /// The shape of each, and its elements.
    variables: Vec<(Vec<usize>, usize)>,
    index: usize,
    workers: usize,
    learning_rate: f32,
    updates: u64,
}

impl Worker {
    /// This worker's place among the workers, from 0. Choose its share of the data by it.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many workers started.
    pub fn workers(&self) -> usize {
        self.workers
    }

    /// The updates that every server had applied when this worker last heard from it.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// Sets the rate at which this worker's later pushes are applied. A synchronous update takes
    /// that of the first worker that has not finished.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        check_learning_rate(learning_rate).map_err(invalid)?;
        self.learning_rate = learning_rate;
        Ok(())
    }

    /// A [`push`](Self::push) and then a [`pull`](Self::pull), but faster: values come back while
    /// gradients are still going out.
    pub fn step<G, V>(&mut self, gradients: &[G], values: &mut [V]) -> Result<()>
    where
        G: Buffer<Element = f32>,
        V: BufferMut<Element = f32>,
    {
        self.check_list("gradient", gradients)?;
        self.check_list("value", values)?;
        self.exchange(
            Request { pushes: true, pulls: true, ..Request::default() },
            gradients,
            values,
        )
    }

    /// A [`step`](Self::step) whose data travels while `backward` computes. It must give every
    /// variable to [`Step::update`], or else this worker is lost. They travel last first, in
    /// whatever order they are given.
    ///
    /// ```
    /// # use halay_ps::{Plan, Role};
    /// let (mut values, mut gradients) = ([[1.0f32; 8]; 3], [[0.0f32; 8]; 3]);
    /// let world = halay::init()?;
    /// let Role::Worker(mut worker) = Plan::new(0.5).start(&world, &mut values)? else { panic!() };
    /// worker.step_with(|step| {
    ///     for (layer, (gradient, value)) in gradients.iter_mut().zip(&mut values).enumerate().rev() {
    ///         gradient.fill(layer as f32);
    ///         step.update(layer, gradient, value)?;
    ///     }
    ///     Ok::<_, halay::Error>(())
    /// })?;
    /// assert_eq!(values.map(|value| value[0]), [1.0, 0.5, 0.0]);
    /// worker.finish()?;
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn step_with<'buffers, T, E: From<Error>>(
        &mut self,
        backward: impl FnOnce(&mut Step<'_, 'buffers>) -> Result<T, E>,
    ) -> Result<T, E> {
        let request = Request { pushes: true, pulls: true, ..Request::default() };
        let (computed, exchanged) = Step::within(self, request, backward)?;
        let computed = computed?;
        Ok(exchanged.map(|()| computed)?)
    }

    /// Sends `gradients` to the servers, and returns once they are applied.
    pub fn push<G: Buffer<Element = f32>>(&mut self, gradients: &[G]) -> Result<()> {
        self.check_list("gradient", gradients)?;
        self.exchange::<_, f32>(Request { pushes: true, ..Request::default() }, gradients, &mut [])
    }

    /// Fills `values` with the servers', once the [`Mode`](crate::Mode) allows.
    pub fn pull<V: BufferMut<Element = f32>>(&mut self, values: &mut [V]) -> Result<()> {
        self.check_list("value", values)?;
        self.exchange::<f32, _>(Request { pulls: true, ..Request::default() }, &[], values)
    }

    /// Tells the servers that this worker is done. The others train on. If this rank also serves,
    /// it returns when they are done too.
    pub fn finish(mut self) -> Result<()> {
        self.exchange::<f32, f32>(Request { is_last: true, ..Request::default() }, &[], &mut [])?;
        self.node.join().map(drop)
    }

    /// As [`finish`](Self::finish), but waits until every worker is done or lost, and fills `values`
    /// with the trained model. They are the same for all workers that call it.
    pub fn finish_and_pull<V: BufferMut<Element = f32>>(mut self, values: &mut [V]) -> Result<()> {
        self.check_list("value", values)?;
        let request = Request { pulls: true, is_last: true, ..Request::default() };
        self.exchange::<f32, _>(request, &[], values)?;
        self.node.join().map(drop)
    }

    /// Leaves as a lost worker does, with an error that gives the first 1,000 characters of `cause`.
    pub fn abort(mut self, cause: impl fmt::Display) {
        if self.node.check_process().is_ok() {
            let _ = self.node.abandon(&format!("gave up: {:.1000}", cause.to_string()));
        }
    }

    pub(crate) fn new(
        node: Handle,
        answers: Receiver<u64>,
        variables: Vec<(Vec<usize>, usize)>,
        (index, workers): (usize, usize),
        &Plan { learning_rate, .. }: &Plan,
    ) -> Self {
        Worker { node, answers, variables, index, workers, learning_rate, updates: 0 }
    }

    /// Gives the servers their initial values.
    pub(crate) fn assign<V: Buffer<Element = f32>>(&mut self, values: &[V]) -> Result<()> {
        self.exchange::<_, f32>(Request { assigns: true, ..Request::default() }, values, &mut [])
    }

    /// A list that `request` does not need is empty.
    fn exchange<I, O>(&mut self, request: Request, inputs: &[I], outputs: &mut [O]) -> Result<()>
    where
        I: Buffer<Element = f32>,
        O: BufferMut<Element = f32>,
    {
        let count = inputs.len().max(outputs.len());
        let mut inputs = inputs.iter().rev().map(I::elements);
        let mut outputs = outputs.iter_mut().rev().map(O::elements_mut);
        let ((), exchanged) = Step::within(self, request, |step| {
            for index in (0..count).rev() {
                let (input, output) = (inputs.next(), outputs.next());
                step.lend(index, input.unwrap_or_default(), output.unwrap_or_default());
            }
        })?;
        exchanged
    }

    fn check_list<B: Buffer<Element = f32>>(&self, what: &str, list: &[B]) -> Result<()> {
        let (given, expected) = (list.len(), self.variables.len());
        if given != expected {
            return Err(invalid(format!("there are {given} {what}s for {expected} variables")));
        }
        list.iter().enumerate().try_for_each(|(index, one)| self.check_variable(what, index, one))
    }

    /// A flat buffer fits a variable of any shape, and the other way round.
    fn check_variable<B>(&self, what: &str, index: usize, buffer: &B) -> Result<()>
    where
        B: Buffer<Element = f32> + ?Sized,
    {
        let Some((expected, count)) = self.variables.get(index) else {
            let count = self.variables.len();
            return Err(invalid(format!("there is no variable {index}; there are {count}")));
        };
        let length = [buffer.elements().len()];
        let shape = buffer.shape().unwrap_or(&length);
        if length == [0] && !shape.contains(&0) {
            return Err(invalid(format!("the {what} of variable {index} is not dense; copy it")));
        }
        if length == [*count] && (shape == expected || shape.len().min(expected.len()) <= 1) {
            return Ok(());
        }
        Err(invalid(format!(
            "the {what} of variable {index} has the shape {shape:?}, and the variable {expected:?}"
        )))
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("index", &self.index)
            .field("workers", &self.workers)
            .finish()
    }
}

fn invalid(why: String) -> Error {
    Error::new(ErrorKind::InvalidCall, why).during("parameter server")
}
