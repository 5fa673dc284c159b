//! One tensor's buffers in a call.

use halay_core::Result;

use super::Memory;

/// Gives an output of this shape, whose rows come from the ranks in these numbers. After a
/// reduce-scatter, those are the rows that each rank gets. Any thread may call it.
pub type Allocator<'a> = Box<dyn FnOnce(&[usize], Vec<usize>) -> Result<Memory<'a>> + Send + 'a>;

/// An input, and where its result goes.
pub struct Operand<'a> {
    pub(super) input: Memory<'a>,
    pub(super) output: Output<'a>,
}

pub(super) enum Output<'a> {
    Nothing,
    InPlace,
    Given(Memory<'a>),
    /// With the rows for each rank, where this one deals them out. `None` deals as many to each.
    Allocated(Allocator<'a>, Option<Vec<usize>>),
}

impl<'a> Operand<'a> {
    /// For a message that is sent.
    #[inline(always)]
    pub fn read(input: Memory<'a>) -> Self {
        Operand { input, output: Output::Nothing }
    }

    /// The result replaces the input.
    #[inline(always)]
    pub fn in_place(buffer: Memory<'a>) -> Self {
        Operand { input: buffer, output: Output::InPlace }
    }

    /// Where ranks exchange pieces, all are then of one length.
    #[inline(always)]
    pub fn apart(input: Memory<'a>, output: Memory<'a>) -> Self {
        Operand { input, output: Output::Given(output) }
    }

    /// Where ranks exchange rows, each may then have any number. A rank that deals them out gives
    /// `splits[j]` to rank `j`, or as many to each.
    pub fn allocating(
        input: Memory<'a>,
        splits: Option<&[usize]>,
        allocator: impl FnOnce(&[usize], Vec<usize>) -> Result<Memory<'a>> + Send + 'a,
    ) -> Self {
        Operand { input, output: Output::Allocated(Box::new(allocator), splits.map(Vec::from)) }
    }

    /// A receive from any rank, which sets `sender` when it is known.
    pub fn receiving(output: Memory<'a>, sender: impl FnOnce(usize) + Send + 'a) -> Self {
        let nothing = Memory::of_bytes(output.dtype, None, &[]);
        Operand::allocating(nothing, None, |_, rows| {
            rows.into_iter().next().map(sender);
            Ok(output)
        })
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &Memory<'a>> {
        let given = if let Output::Given(output) = &self.output { Some(output) } else { None };
        [&self.input].into_iter().chain(given)
    }
}
