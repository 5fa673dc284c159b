//! Messages from one rank to another.
//!
//! Each direction of each pair is a stream of its own: a set of two, in which the sender is the
//! root. So threads can send and receive at once, and collectives are never in the way.

use std::sync::Arc;

use halay_core::{Element, Result};
use halay_engine::Kind;

use crate::call::{Call, invalid};
use crate::ordered::Ordered;
use crate::{Buffer, BufferMut, Gathered, ProcessSet};

impl ProcessSet {
    /// Sends `buffer` to rank `to`, which must [`receive`](Self::receive) as many elements of the
    /// same type. Messages from one rank to another arrive in order.
    ///
    /// It may wait for the receiver, so ranks that send to each other should use
    /// [`send_receive`](Self::send_receive).
    ///
    /// ```
    /// halay::testing::run(2, |world| {
    ///     let mut activations = [0.0f32; 8];
    ///     if world.rank() == 0 {
    ///         world.send(&[0.5f32; 8], 1).unwrap();
    ///     } else {
    ///         world.receive(&mut activations, 0).unwrap();
    ///         assert_eq!(activations, [0.5; 8]);
    ///     }
    /// });
    /// ```
    pub fn send<B: Buffer + ?Sized>(&self, buffer: &B, to: usize) -> Result<()> {
        let (stream, mut call) = self.outgoing(buffer, to)?;
        stream.run(&mut call)
    }

    /// Fills `buffer` with the next message that rank `from` [sends](Self::send).
    pub fn receive<B: BufferMut + ?Sized>(&self, buffer: &mut B, from: usize) -> Result<()> {
        let (stream, mut call) = self.incoming(buffer, from)?;
        stream.run(&mut call)
    }

    /// A [`send`](Self::send) and a [`receive`](Self::receive) at the same time.
    ///
    /// ```
    /// halay::testing::run(3, |world| {
    ///     let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    ///     let mut token = 0u64;
    ///     world.send_receive(&(world.rank() as u64), next, &mut token, previous).unwrap();
    ///     assert_eq!(token, previous as u64);
    /// });
    /// ```
    pub fn send_receive<I, O>(
        &self,
        input: &I,
        to: usize,
        output: &mut O,
        from: usize,
    ) -> Result<()>
    where
        I: Buffer + ?Sized,
        O: BufferMut + ?Sized,
    {
        let (mut sending, mut receiving) =
            (self.outgoing(input, to)?, self.incoming(output, from)?);
        Ordered::run_both([(&sending.0, &mut sending.1), (&receiving.0, &mut receiving.1)])
    }

    /// Passes any number of `bytes` from one rank to another, and returns them on the second.
    pub(super) fn pass_bytes(&self, bytes: &[u8], from: usize, to: usize) -> Result<Vec<u8>> {
        let mut output = Gathered::empty();
        let splits = if from < to { vec![0, bytes.len()] } else { vec![bytes.len(), 0] };
        let describe = |call: &mut _| Call::add_uneven(call, bytes, splits, &mut output);
        self.message::<u8>(from, to, describe)
            .and_then(|(stream, mut call)| stream.run(&mut call))?;
        Ok(output.into_vec())
    }

    fn outgoing<'a, B: Buffer + ?Sized>(
        &self,
        buffer: &'a B,
        to: usize,
    ) -> Result<(Arc<Ordered>, Call<'a>)> {
        self.message::<B::Element>(self.rank(), to, |call| call.add_apart(buffer, &mut [], 0))
    }

    fn incoming<'a, B>(&self, buffer: &'a mut B, from: usize) -> Result<(Arc<Ordered>, Call<'a>)>
    where
        B: BufferMut + ?Sized,
    {
        self.message::<B::Element>(from, self.rank(), |call| call.add_in_place(buffer))
    }

    fn message<'a, T: Element>(
        &self,
        from: usize,
        to: usize,
        describe: impl FnOnce(&mut Call<'a>) -> Result<()>,
    ) -> Result<(Arc<Ordered>, Call<'a>)> {
        let mut call = Call::new::<T>(Kind::Send);
        call.operation.root = (from > to).into();
        Ok((self.stream_between(from, to, || describe(&mut call))?, call))
    }

    /// The stream from one member to another, if they are that and the arguments pass `check`.
    pub(crate) fn stream_between(
        &self,
        from: usize,
        to: usize,
        check: impl FnOnce() -> Result<()>,
    ) -> Result<Arc<Ordered>> {
        let last = self.size() - 1;
        let checked = match from.max(to) {
            peer if peer > last => {
                Err(invalid(format!("there is no rank {peer}; the last is {last}")))
            }
            _ if from == to => {
                Err(invalid("a rank cannot send to itself; copy the buffer instead"))
            }
            _ => check(),
        };
        let stream = checked.and_then(|()| self.streams.messages(from, to));
        stream.map_err(|error| error.during(format_args!("message from rank {from} to rank {to}")))
    }
}
