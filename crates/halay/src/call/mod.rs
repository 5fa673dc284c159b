//! A call with its types erased and its arguments checked. Both styles of call start here.

mod rows;

use std::borrow::{Borrow, BorrowMut};
use std::fmt::Display;

use halay_core::{Element, Error, ErrorKind, Op, Reduction, Region, Result};
use halay_engine::{Kind, NotFinite, Operation, Shapes};
use halay_kernels::Kernels;
use smallvec::SmallVec;

use self::rows::rows_of;
pub use self::rows::{
    check_splits, piece_length, rows_in, share_length, share_of_rows, split_rows,
};
use crate::gathered::Landing;
use crate::gpu::Part;
use crate::{Buffer, BufferMut, Gathered};

const MAX_GROUP: usize = 16_384;

pub struct Call<'a> {
    pub operation: Operation,
    pub shapes: Shapes,
    pub tensors: SmallVec<[Tensor<'a>; 1]>,
}

pub struct Tensor<'a> {
    pub region: Region<'a>,
    /// The size of the input. Where ranks exchange even pieces, the size of one.
    pub rows: usize,
    pub row_bytes: usize,
    /// What an uneven call needs besides.
    pub uneven: Option<Box<Uneven<'a>>>,
    /// Its memory, if that is on a GPU. The region is then empty.
    pub gpu: Option<Box<Part<'a>>>,
}

pub struct Uneven<'a> {
    /// The rows for each rank, where this one deals them out.
    pub splits: Vec<usize>,
    pub landing: &'a mut dyn Landing,
}

impl<'a> Call<'a> {
    /// A call with no tensors yet.
    #[inline]
    pub fn new<T: Element>(kind: Kind) -> Self {
        Call::of(Operation::new(kind, T::DTYPE))
    }

    #[inline]
    pub fn of(operation: Operation) -> Self {
        Call { operation, shapes: Shapes::default(), tensors: SmallVec::new() }
    }

    #[inline]
    pub fn reduce_by(&mut self, reduction: Reduction) -> Result<()> {
        let Operation { kind, dtype, .. } = self.operation;
        if reduction.op == Op::Adasum && (kind != Kind::Allreduce || !dtype.is_float()) {
            return Err(invalid("Adasum applies only to an allreduce of floats; use Op::Sum"));
        }
        if !(reduction.prescale.is_finite() && reduction.postscale.is_finite()) {
            return Err(invalid("a scale factor is NaN or infinite; give a finite one"));
        }
        self.operation.reduction = reduction;
        Ok(())
    }

    #[inline]
    pub fn root_at(&mut self, root: usize, size: usize) -> Result<()> {
        if root >= size {
            return Err(invalid(format!("there is no root {root}; the last rank is {}", size - 1)));
        }
        self.operation.root = root as u16;
        Ok(())
    }

    #[inline]
    pub fn add_in_place<B: BufferMut + ?Sized>(&mut self, buffer: &'a mut B) -> Result<()> {
        let size = self.measure(buffer)?;
        self.add(Region::in_place(buffer.elements_mut()), size)
    }

    /// `output` must have `length` elements.
    #[inline]
    pub fn add_apart<I: Buffer + ?Sized>(
        &mut self,
        input: &'a I,
        output: &'a mut [I::Element],
        length: usize,
    ) -> Result<()> {
        check_length("output", output.len(), length)?;
        let size = self.measure(input)?;
        self.add(Region::apart(input.elements(), output), size)
    }

    /// The input and the output are each so many `pieces` of one `length`, unless that is `None`.
    #[inline]
    pub fn add_pieces<T: Element>(
        &mut self,
        (input, output): (&'a [T], &'a mut [T]),
        pieces: [Option<usize>; 2],
        length: usize,
    ) -> Result<()> {
        for (name, found, pieces) in
            [("input", input.len(), pieces[0]), ("output", output.len(), pieces[1])]
        {
            pieces.map_or(Ok(()), |pieces| {
                check_length(name, found, length.saturating_mul(pieces))
            })?;
        }
        self.shapes.push_flat(length);
        self.add(Region::apart(input, output), (length, size_of::<T>()))
    }

    /// `buffer` is a number of equal `pieces`, one of which is the input.
    #[inline]
    pub fn add_pieces_in_place<T: Element>(
        &mut self,
        buffer: &'a mut [T],
        pieces: usize,
    ) -> Result<()> {
        let length = piece_length(buffer.len(), pieces)?;
        self.shapes.push_flat(length);
        self.add(Region::in_place(buffer), (length, size_of::<T>()))
    }

    /// Allocates the `output` of `rank` in a reduce-scatter.
    pub fn add_scattered<I: Buffer + ?Sized>(
        &mut self,
        input: &'a I,
        output: &'a mut Vec<I::Element>,
        (rank, size): (usize, usize),
    ) -> Result<()> {
        let length = share_length(input, rank, size)?;
        *output = bytemuck::try_zeroed_vec(length)
            .map_err(|()| out_of_memory(length * size_of::<I::Element>()))?;
        self.add_apart(input, output, length)
    }

    /// `splits` is empty, or comes from [`check_splits`].
    pub fn add_uneven<I: Buffer + ?Sized>(
        &mut self,
        input: &'a I,
        splits: Vec<usize>,
        landing: &'a mut Gathered<I::Element>,
    ) -> Result<()> {
        let (rows, row_bytes) = rows_of(input)?;
        self.note_uneven(input.shape().unwrap_or_default());
        self.add(Region::apart(input.elements(), &mut []), (rows, row_bytes))?;
        let last = self.tensors.len() - 1;
        self.tensors[last].uneven = Some(Box::new(Uneven { splits, landing }));
        Ok(())
    }

    /// Ranks need agree only on the shape of a row.
    pub fn note_uneven(&mut self, shape: &[usize]) {
        let row = shape.iter().skip(1).copied();
        self.shapes.push(Vec::from_iter([0].into_iter().chain(row)).into_iter());
        self.operation.uneven = true;
    }

    /// Its shape must have been noted.
    pub fn add_on_gpu(&mut self, part: Part<'a>, size: (usize, usize)) -> Result<()> {
        self.add(Region::in_place::<u8>(&mut []), size)?;
        let last = self.tensors.len() - 1;
        self.tensors[last].gpu = Some(Box::new(part));
        Ok(())
    }

    /// The first NaN or infinity that a reduction would take in.
    pub fn find_not_finite(&self, kernels: &Kernels) -> Option<NotFinite> {
        let reduced = self.tensors.iter().filter(|_| self.operation.kind.reduces());
        reduced.enumerate().find_map(|(member, tensor)| {
            let input = tensor.region.input(0..tensor.region.input_bytes());
            let (element, value) = kernels.first_not_finite(self.operation.dtype, input)?;
            let member = (self.tensors.len() > 1).then_some(member as u32);
            Some(NotFinite { member, element: element as u64, is_nan: value.is_nan() })
        })
    }

    #[inline]
    fn measure<B: Buffer + ?Sized>(&mut self, buffer: &B) -> Result<(usize, usize)> {
        let size = rows_of(buffer)?;
        match buffer.shape() {
            Some(shape) => self.shapes.push(shape.iter().copied()),
            None => self.shapes.push_flat(size.0),
        }
        Ok(size)
    }

    #[inline]
    fn add(&mut self, region: Region<'a>, (rows, row_bytes): (usize, usize)) -> Result<()> {
        if self.tensors.len() == MAX_GROUP {
            return Err(invalid(format!("a group may have {MAX_GROUP} tensors; split this one")));
        }
        self.tensors.push(Tensor::new(region, rows, row_bytes));
        Ok(())
    }
}

impl<'a> Tensor<'a> {
    #[inline]
    pub fn new(region: Region<'a>, rows: usize, row_bytes: usize) -> Self {
        Tensor { region, rows, row_bytes, uneven: None, gpu: None }
    }

    /// Stands in for the tensor that a rank which has joined does not have.
    pub fn absent(bytes: usize) -> Self {
        Tensor::new(Region::in_place::<u8>(&mut []), 1, bytes)
    }

    pub fn is_absent(&self) -> bool {
        self.region.input_bytes() == 0
    }

    /// All that this rank gave.
    #[inline]
    pub fn input_bytes(&self) -> usize {
        self.gpu.as_ref().map_or(self.region.input_bytes(), |part| part.input_bytes)
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes
    }
}

impl<'a> Borrow<Region<'a>> for Tensor<'a> {
    #[inline]
    fn borrow(&self) -> &Region<'a> {
        &self.region
    }
}

impl<'a> BorrowMut<Region<'a>> for Tensor<'a> {
    #[inline]
    fn borrow_mut(&mut self) -> &mut Region<'a> {
        &mut self.region
    }
}

#[cold]
pub fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidCall, message)
}

#[cold]
pub fn out_of_memory(bytes: impl Display) -> Error {
    let message =
        format!("cannot allocate {bytes} bytes; free some memory, or send less at a time");
    Error::new(ErrorKind::System, message)
}

#[inline]
pub fn check_length(name: &str, found: usize, needed: usize) -> Result<()> {
    if found == needed {
        return Ok(());
    }
    Err(invalid(format!("the {name} has {found} elements, but this call needs {needed}")))
}
