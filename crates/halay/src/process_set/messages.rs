//! Messages from one rank to another.
//!
//! Each direction of each pair is a stream of its own: a set of two, in which the sender is the
//! root. So threads can send and receive at once, and collectives are never in the way.

use std::sync::Arc;

use halay_core::Result;
use halay_engine::Kind;

use crate::call::{Call, Collective, Memory, Operand, attribute, invalid};
use crate::ordered::Ordered;
use crate::{Buffer, BufferMut, Gathered, ProcessSet};

type Message<'a> = (Result<Operand<'a>>, usize);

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
        self.run_messages(Some((Ok(Operand::read(Memory::of(buffer))), to)), None)
    }

    /// Fills `buffer` with the next message that rank `from` [sends](Self::send).
    pub fn receive<B: BufferMut + ?Sized>(&self, buffer: &mut B, from: usize) -> Result<()> {
        self.run_messages(None, Some((Ok(Operand::replacing(buffer)), from)))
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
        let outgoing = (Ok(Operand::read(Memory::of(input))), to);
        self.run_messages(Some(outgoing), Some((Ok(Operand::replacing(output)), from)))
    }

    /// Sends a message, receives one, or does both at once. Each comes with its peer.
    #[doc(hidden)]
    pub fn run_messages<'a>(
        &self,
        outgoing: Option<Message<'a>>,
        incoming: Option<Message<'a>>,
    ) -> Result<()> {
        let sending =
            outgoing.map(|(operand, to)| self.message(self.rank(), to, operand)).transpose()?;
        let receiving = incoming.map(|(operand, from)| self.message(from, self.rank(), operand));
        match (sending, receiving.transpose()?) {
            (Some(mut first), Some(mut second)) => {
                Ordered::run_both([(&first.0, &mut first.1), (&second.0, &mut second.1)])
            }
            (Some((stream, mut call)), None) | (None, Some((stream, mut call))) => {
                stream.run(&mut call, || ())
            }
            (None, None) => Ok(()),
        }
    }

    /// Passes any number of `bytes` from one rank to another, and returns them on the second.
    pub(super) fn pass_bytes(&self, bytes: &[u8], from: usize, to: usize) -> Result<Vec<u8>> {
        let mut output = Gathered::empty();
        let splits = if from < to { [0, bytes.len()] } else { [bytes.len(), 0] };
        self.message(from, to, Ok(output.operand(bytes, Some(&splits))))
            .and_then(|(stream, mut call)| stream.run(&mut call, || ()))?;
        Ok(output.into_vec())
    }

    /// The stream from one member to another, and a call on it.
    fn message<'a>(
        &self,
        from: usize,
        to: usize,
        operand: Result<Operand<'a>>,
    ) -> Result<(Arc<Ordered>, Call<'a>)> {
        let check = || {
            let (peer, last) = (from.max(to), self.size() - 1);
            if peer > last {
                return Err(invalid(format!("there is no rank {peer}; the last is {last}")));
            }
            if from == to {
                return Err(invalid("a rank cannot send to itself; copy the buffer instead"));
            }
            let (stream, mut call) = (self.streams.messages(from, to)?, Call::empty(Kind::Send));
            let collective = Collective::new(Kind::Send).at((from > to).into());
            (operand.and_then(|operand| call.fill(&stream.context, collective, operand)))
                .map_err(|error| attribute(&stream.context, error))?;
            Ok((stream, call))
        };
        check().map_err(|error| error.during(format_args!("message from rank {from} to rank {to}")))
    }
}
