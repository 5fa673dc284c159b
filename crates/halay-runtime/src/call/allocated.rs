//! An output in host memory whose type is known only at run time.

use bytemuck::cast_slice_mut;

use super::{Memory, Operand, out_of_memory};

/// What a call allocated. Its elements stay where they are when it moves.
#[derive(Default)]
pub struct Allocated {
    /// Empty until the call has allocated it, which only the root of a gather does.
    pub shape: Vec<usize>,
    /// As an [`Operand::allocating`] is told.
    pub rows: Vec<usize>,
    /// Aligned for any type.
    words: Vec<u64>,
    bytes: usize,
}

impl Allocated {
    /// The operand of a call that fills this.
    pub fn operand<'a>(&'a mut self, input: Memory<'a>, splits: Option<&[usize]>) -> Operand<'a> {
        let dtype = input.dtype;
        Operand::allocating(input, splits, move |shape, rows| {
            let bytes = shape.iter().copied().fold(dtype.size(), usize::saturating_mul);
            let words = bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<u64>()));
            let words = words.map_err(|()| out_of_memory(bytes))?;
            *self = Allocated { shape: shape.into(), rows, words, bytes };
            Ok(Memory::of_bytes_mut(dtype, None, self.bytes_mut()))
        })
    }

    /// The elements.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[..self.bytes]
    }
}
