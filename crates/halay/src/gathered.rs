//! An output whose size is found during its call.

use halay_core::Element;

use crate::Buffer;
use crate::operands::{memory, zeros};
use halay_runtime::call::Operand;

/// Rows from every rank, one after another in rank order.
///
/// ```
/// halay::testing::run(3, |world| {
///     let gathered = world.allgather(&vec![world.rank() as u8; world.rank()]).unwrap();
///     assert_eq!(gathered.rows(), [0, 1, 2]);
///     assert_eq!(gathered.elements(), [1, 2, 2]);
///     assert_eq!(gathered.parts().last(), Some(&[2, 2][..]));
///     assert_eq!(gathered.into_vec(), [1, 2, 2]);
/// });
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Gathered<T> {
    elements: Vec<T>,
    rows: Vec<usize>,
    row_length: usize,
}

impl<T> Gathered<T> {
    /// All the elements.
    pub fn elements(&self) -> &[T] {
        &self.elements
    }

    /// How many rows came from each rank. Without a shape, each element is a row.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// The elements from each rank.
    pub fn parts(&self) -> impl Iterator<Item = &[T]> {
        self.rows
            .iter()
            .scan(&self.elements[..], |rest, rows| rest.split_off(..rows * self.row_length))
    }

    /// All the elements.
    pub fn into_vec(self) -> Vec<T> {
        self.elements
    }

    pub(crate) fn row_length(&self) -> usize {
        self.row_length
    }

    pub(crate) fn empty() -> Self {
        Gathered { elements: Vec::new(), rows: Vec::new(), row_length: 0 }
    }
}

impl<T: Element> Gathered<T> {
    /// The operand of a call that fills this.
    pub(crate) fn operand<'a, I>(
        &'a mut self,
        input: &'a I,
        splits: Option<&[usize]>,
    ) -> Operand<'a>
    where
        I: Buffer<Element = T> + ?Sized,
    {
        Operand::allocating(memory(input), splits, |shape, rows| {
            (self.rows, self.row_length) = (rows, shape[1..].iter().product());
            zeros(&mut self.elements, shape)
        })
    }
}
