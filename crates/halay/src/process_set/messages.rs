//! Messages with no tag, from one rank to another.

use halay_core::Result;
use halay_runtime::call::Operand;

use crate::operands::{in_place, memory};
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
        self.0.run_messages(Some((Ok(Operand::read(memory(buffer))), to)), None)
    }

    /// Fills `buffer` with the next message that rank `from` [sends](Self::send).
    pub fn receive<B: BufferMut + ?Sized>(&self, buffer: &mut B, from: usize) -> Result<()> {
        self.0.run_messages(None, Some((Ok(in_place(buffer)), from)))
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
        let outgoing = (Ok(Operand::read(memory(input))), to);
        self.0.run_messages(Some(outgoing), Some((Ok(in_place(output)), from)))
    }

    /// Passes any number of `bytes` from one rank to another, and returns them on the second.
    pub(super) fn pass_bytes(&self, bytes: &[u8], from: usize, to: usize) -> Result<Vec<u8>> {
        let mut output = Gathered::empty();
        let splits = if from < to { [0, bytes.len()] } else { [bytes.len(), 0] };
        let operand = Ok(output.operand(bytes, Some(&splits)));
        match from == self.rank() {
            true => self.0.run_messages(Some((operand, to)), None),
            false => self.0.run_messages(None, Some((operand, from))),
        }?;
        Ok(output.into_vec())
    }
}
