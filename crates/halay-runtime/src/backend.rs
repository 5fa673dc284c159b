//! What carries out calls, below the ordered and the named queues.

use halay_core::Result;
use halay_transport::{Channel, Fault, Progress};

use crate::call::Tensor;
use crate::context::Context;
use crate::signature::Signature;

/// How a call came to be run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Nobody has checked that all ranks make it.
    Ordered,
    /// The ranks agreed on it, and timing decided what it holds. It needs a stamp unless every rank
    /// holds an [`Exemption`](crate::device::Exemption) for each of its calls.
    Batch { has_absentees: bool, needs_stamp: bool },
}

impl Style {
    /// Whether a rank that has joined lacks some of the tensors.
    #[inline]
    pub fn has_absentees(self) -> bool {
        matches!(self, Style::Batch { has_absentees: true, .. })
    }
}

/// Runs one call at a time on one channel, and never blocks.
pub trait Backend: Send {
    fn start(
        &mut self,
        context: &Context,
        signature: &Signature,
        style: Style,
        tensors: &[Tensor],
    ) -> Result<(), Fault>;

    /// `tensors` are those that [`start`](Self::start) was given.
    fn advance(&mut self, context: &Context, tensors: &mut [Tensor]) -> Result<Progress, Fault>;

    /// The channel, set to watch what the call waits for.
    fn blocked_on(&mut self) -> &mut Channel;

    /// Abandons any call, and closes the links.
    fn close(&mut self);
}
