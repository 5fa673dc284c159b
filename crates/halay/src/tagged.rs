//! Messages with a tag.

use std::fmt;

use halay_engine::Kind;
use halay_runtime::call::{Collective, Operand};
use halay_runtime::{Envelope, Matching};

use crate::operands::{in_place, memory, memory_mut};
use crate::{Buffer, BufferMut, Failed, Pending};

/// A message that waits for its direction. See [`ProcessSet::tagged`](crate::ProcessSet::tagged).
///
/// A receive takes the oldest message that has its tag and comes from its rank. It must have as many
/// elements of the same type, or it fails with `Mismatch` and that message is dropped.
///
/// A message of up to 64 KiB is sent at once, until its receiver holds 1 MiB of unreceived messages
/// from this rank. Any other message waits for its receive, and then goes straight into that
/// buffer. A rank that has left the job fails only its own messages.
#[must_use = "nothing is sent or received until a direction is chosen"]
pub struct Tagged<'a, 'b> {
    pub(crate) submission: halay_runtime::Submission<'a, 'b>,
    pub(crate) tag: u64,
}

type Submitted<B> = Result<Pending<B>, Failed<B>>;

impl<'a, 'b> Tagged<'a, 'b> {
    /// Sends `buffer` to rank `to`. It may not be done until that rank has posted its receive.
    pub fn send<B: Buffer + Send + 'b>(self, buffer: B, to: usize) -> Submitted<B> {
        self.with(Some(to)).call_one(Collective::new(Kind::Send), buffer, |buffer| {
            Ok(Operand::read(memory::<B>(buffer)))
        })
    }

    /// Fills `buffer` with a message from rank `from`.
    pub fn receive<B: BufferMut + Send + 'b>(self, buffer: B, from: usize) -> Submitted<B> {
        self.with(Some(from))
            .call_one(Collective::new(Kind::Receive), buffer, |buffer| Ok(in_place(buffer)))
    }

    /// Fills `buffer` with a message from any rank, and gives that rank back with it.
    ///
    /// ```
    /// halay::testing::run(3, |world| match world.rank() {
    ///     0 => (1..3).for_each(|_| {
    ///         let (square, from) = world.tagged(5).receive_any(0u64).unwrap().wait().unwrap();
    ///         assert_eq!(square, (from * from) as u64);
    ///     }),
    ///     rank => _ = world.tagged(5).send((rank * rank) as u64, 0).unwrap().wait().unwrap(),
    /// });
    /// ```
    pub fn receive_any<B: BufferMut + Send + 'b>(self, buffer: B) -> Submitted<(B, usize)> {
        self.with(None).call_one(Collective::new(Kind::Receive), (buffer, 0), |(buffer, from)| {
            Ok(Operand::receiving(memory_mut(buffer), |sender| *from = sender))
        })
    }

    fn with(mut self, peer: Option<usize>) -> halay_runtime::Submission<'a, 'b> {
        self.submission.matching = Matching::Envelope(Envelope { tag: self.tag, peer });
        self.submission
    }
}

impl fmt::Debug for Tagged<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tagged").field(&self.tag).finish()
    }
}
