//! Named calls that own their buffers.

use halay_core::{Element, Op, Region};

use super::pending::Work;
use super::{Failed, Pending};
use crate::buffer::out_of_place;
use crate::{Buffer, BufferMut, World};

/// A name that waits for its collective. See [`World::submit`].
#[derive(Debug)]
#[must_use = "nothing is submitted until a collective is chosen"]
pub struct Submission<'a> {
    pub(super) world: &'a World,
    pub(super) name: String,
}

impl<'a> Submission<'a> {
    /// Combines the buffers that all ranks submit under this name, in place.
    pub fn allreduce<B>(self, buffer: B, op: Op) -> Result<Pending<B>, Failed<B>>
    where
        B: BufferMut + Send + 'static,
    {
        Pending::owning(self.world, self.name, buffer, in_place(op))
    }

    /// As [`allreduce`](Self::allreduce), but leaves `input` as it is and writes `output`, which
    /// must be as long. Both come back.
    #[allow(clippy::type_complexity)]
    pub fn allreduce_into<I, O>(
        self,
        input: I,
        output: O,
        op: Op,
    ) -> Result<Pending<(I, O)>, Failed<(I, O)>>
    where
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    {
        Pending::owning(self.world, self.name, (input, output), into_output(op))
    }

    pub(crate) fn new(world: &'a World, name: String) -> Self {
        Submission { world, name }
    }
}

pub(super) fn in_place<B: BufferMut>(op: Op) -> Work<B> {
    Work {
        dtype: B::Element::DTYPE,
        op,
        region: |buffer| Ok(Region::in_place(buffer.elements_mut())),
    }
}

pub(super) fn into_output<I: Buffer, O: BufferMut<Element = I::Element>>(op: Op) -> Work<(I, O)> {
    Work {
        dtype: I::Element::DTYPE,
        op,
        region: |(input, output)| out_of_place(I::elements(input), output.elements_mut()),
    }
}
