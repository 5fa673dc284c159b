//! The one way in: a collective on untyped buffers, on the host or on a device.
//!
//! A call's arguments are checked here alone.

mod allocated;
mod handover;
mod memory;
mod operand;
mod rows;
mod tensor;

use std::fmt::Display;
use std::sync::Arc;

use halay_core::quantisation::{Format, MOST_EXACT_ELEMENTS};
use halay_core::{DType, Error, ErrorKind, Op, Reduction, Region, Result};
pub use halay_engine::{Kind, Position};
use halay_engine::{NotFinite, Operation, Shapes};
use halay_kernels::Kernels;
use smallvec::SmallVec;

pub use self::allocated::Allocated;
pub use self::handover::{DeviceBuffers, Handover};
pub use self::memory::{DeviceMemory, Memory, Place};
pub use self::operand::Operand;
use self::operand::Output;
use self::rows::{piece_length, split_rows};
pub use self::rows::{rows_in, share_of_rows};
pub use self::tensor::Tensor;
use self::tensor::{DeviceTensor, Uneven, read_only};
use crate::context::Context;
use crate::residuals::Residual;

const MAX_GROUP: usize = 16_384;

/// What a call does to its operands.
#[derive(Clone, Copy)]
pub struct Collective {
    /// Which one it is.
    pub kind: Kind,
    reduction: Reduction,
    root: usize,
}

/// A call whose arguments have passed.
pub(crate) struct Call<'a> {
    pub operation: Operation,
    pub shapes: Shapes,
    pub tensors: SmallVec<[Tensor<'a>; 1]>,
}

impl Collective {
    /// With a plain sum and the root 0, where it has those.
    #[inline]
    pub const fn new(kind: Kind) -> Self {
        Collective { kind, reduction: Reduction::new(Op::Sum), root: 0 }
    }

    /// How it combines elements.
    #[inline]
    pub fn by(self, reduction: impl Into<Reduction>) -> Self {
        Collective { reduction: reduction.into(), ..self }
    }

    /// Its root.
    #[inline]
    pub const fn at(self, root: usize) -> Self {
        Collective { root, ..self }
    }

    #[inline(always)]
    fn check(self, context: &Context, dtype: DType) -> Result<()> {
        let Collective { kind, reduction, root } = self;
        check_reduction(kind, dtype, reduction)?;
        if root != 0 && root >= context.size() {
            let last = context.size() - 1;
            return Err(invalid(format!("there is no root {root}; the last rank is {last}")));
        }
        Ok(())
    }

    /// It is not the check's result, since a copy out of a `Result` would show in a small call.
    #[inline(always)]
    fn operation(self, dtype: DType, on_gpu: bool) -> Operation {
        let Collective { kind, reduction, root } = self;
        Operation { reduction, root: root as u16, on_gpu, ..Operation::new(kind, dtype) }
    }
}

impl<'a> Call<'a> {
    /// A call with no tensors yet. It is filled where it lies, since moving it would show in a
    /// small call.
    #[inline(always)]
    pub fn empty(kind: Kind) -> Self {
        let operation = Operation::new(kind, DType::F32);
        Call { operation, shapes: Shapes::default(), tensors: SmallVec::new() }
    }

    /// Checks the arguments of a call with one operand.
    #[inline(always)]
    pub fn fill<'d>(
        &mut self,
        context: &Context,
        device: impl FnOnce() -> Option<&'d dyn DeviceBuffers>,
        collective: Collective,
        operand: Operand<'a>,
    ) -> Result<()> {
        if operand.input.on_device().is_some() || collective.reduction.quantises() {
            return self.fill_group(context, device(), collective, vec![operand]);
        }
        collective.check(context, operand.input.dtype)?;
        self.operation = collective.operation(operand.input.dtype, false);
        self.add(context, operand, None)
    }

    /// The same for any number of them, which have one type and place.
    #[inline(never)]
    pub fn fill_group(
        &mut self,
        context: &Context,
        device: Option<&dyn DeviceBuffers>,
        collective: Collective,
        operands: Vec<Operand<'a>>,
    ) -> Result<()> {
        if operands.len() > MAX_GROUP {
            return Err(invalid(format!("a group may have {MAX_GROUP} tensors; split this one")));
        }
        let first = operands.first().map(|first| &first.input);
        let (dtype, on_gpu) =
            first.map_or((DType::F32, false), |first| (first.dtype, first.on_device().is_some()));
        collective.check(context, dtype)?;
        self.operation = collective.operation(dtype, on_gpu);
        if collective.reduction.quantises()
            && !gains_by_quantising(context, &self.operation, &operands)
        {
            self.operation.reduction.compression = None;
        }
        let buffers = || operands.iter().flat_map(Operand::buffers);
        let mut handover = None;
        if on_gpu {
            buffers().try_for_each(|buffer| buffer.check_like(dtype, true))?;
            let buffers = Vec::from_iter(buffers().filter_map(Memory::on_device));
            handover = Some(device.ok_or_else(lack_of_device)?.borrow(
                context,
                &self.operation,
                &buffers,
            )?);
        }
        self.tensors.reserve(operands.len());
        operands.into_iter().try_for_each(|operand| self.add(context, operand, handover.as_ref()))
    }

    #[inline(always)]
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Call::empty(self.operation.kind))
    }

    /// That of its buffers, if they are on a device.
    #[inline]
    pub fn handover(&self) -> Option<&Arc<dyn Handover>> {
        Some(&self.tensors.first()?.device.as_ref()?.handover)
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

    #[inline(always)]
    fn add(
        &mut self,
        context: &Context,
        Operand { input, output }: Operand<'a>,
        handover: Option<&Arc<dyn Handover>>,
    ) -> Result<()> {
        let Operation { kind, dtype, root, on_gpu, .. } = self.operation;
        let (rank, ranks, length) = (context.rank, context.size(), input.length());
        input.check_like(dtype, on_gpu)?;
        if let Output::Given(output) = &output {
            output.check_like(dtype, on_gpu)?;
        }
        if length == 0 {
            input.rows()?;
        }
        // Where ranks exchange even pieces, a tensor is one piece, and its shape does not count.
        let piece = match (kind, &output) {
            (Kind::Allgather, Output::InPlace) => Some(piece_length(length, ranks)?),
            (
                Kind::Allgather | Kind::Alltoall | Kind::Gather | Kind::Scatter,
                Output::Given(output),
            ) => {
                Some(even_piece(kind, (rank == usize::from(root), ranks), length, output.length())?)
            }
            _ => None,
        };
        let (rows, row_bytes) =
            piece.map_or_else(|| input.rows(), |piece| Ok((piece, dtype.size())))?;
        self.operation.uneven = matches!(output, Output::Allocated(..)) && !kind.reduces();
        match input.shape.as_deref().filter(|_| piece.is_none()) {
            // Ranks need agree only on the shape of a row.
            shape if self.operation.uneven => {
                let row = shape.unwrap_or_default().iter().skip(1).copied();
                self.shapes.push(Vec::from_iter([0].into_iter().chain(row)).into_iter());
            }
            Some(shape) => self.shapes.push(shape.iter().copied()),
            None => self.shapes.push_flat(rows),
        }

        let (is_in_place, mut device) = (matches!(output, Output::InPlace), None);
        let region = match input.place {
            Place::Write(bytes) if is_in_place => Region::in_place(bytes),
            Place::Write(bytes) => Region::apart(bytes, &mut []),
            Place::Read(bytes) if !is_in_place => Region::apart(bytes, &mut []),
            Place::Device(memory) if memory.is_writable || !is_in_place => {
                let DeviceMemory { address: output, bytes: input_bytes, .. } = *memory;
                let own_piece =
                    if is_in_place && piece.is_some() { rank * rows * row_bytes } else { 0 };
                let input = output + own_piece as u64;
                device = handover.cloned().map(|handover| {
                    Box::new(DeviceTensor { input, input_bytes, output, handover })
                });
                Region::in_place::<u8>(&mut [])
            }
            _ => return Err(read_only()),
        };
        self.tensors.push(Tensor { region, rows, row_bytes, uneven: None, device, residual: None });
        let last = self.tensors.len() - 1;
        let tensor = &mut self.tensors[last];

        let share = |rank| share_of_rows(rows, rank, ranks).len();
        match output {
            Output::Nothing | Output::InPlace => Ok(()),
            Output::Given(output) => {
                let needed = match kind {
                    Kind::ReduceScatter => share(rank) * row_bytes / dtype.size(),
                    _ => piece.map_or(length, |_| output.length()),
                };
                check_length("output", output.length(), needed)?;
                tensor.set_output(output)
            }
            Output::Allocated(allocator, splits) => {
                let deals = matches!(kind, Kind::Alltoall | Kind::Send)
                    || kind == Kind::Scatter && rank == usize::from(root);
                let splits = if deals { split_rows(rows, splits, ranks)? } else { Vec::new() };
                let shape = input.shape.unwrap_or_default().into_owned();
                tensor.uneven = Some(Box::new(Uneven { splits, dtype, shape, allocator }));
                match kind {
                    Kind::ReduceScatter => {
                        tensor.allocate(share(rank), (0..ranks).map(share).collect())
                    }
                    _ => Ok(()),
                }
            }
        }
    }
}

/// Refuses a `reduction` that does not apply to this call and type.
#[inline(always)]
pub fn check_reduction(kind: Kind, dtype: DType, reduction: Reduction) -> Result<()> {
    if reduction.op == Op::Adasum && (kind != Kind::Allreduce || !dtype.is_float()) {
        return Err(invalid("Adasum applies only to an allreduce of floats; use a sum"));
    }
    if reduction.op.is_bitwise() && (dtype.is_float() || reduction.scales()) {
        return Err(invalid("a bitwise operation applies only to integers, with no scaling"));
    }
    if reduction.quantises()
        && (kind == Kind::Reduce || !matches!(reduction.op, Op::Sum | Op::Average))
    {
        return Err(invalid(
            "quantisation applies only to a sum or average, in an allreduce or a reduce-scatter; \
             leave out the compression, or use a cast",
        ));
    }
    if !(reduction.prescale.is_finite() && reduction.postscale.is_finite()) {
        return Err(invalid("a scale factor is NaN or infinite; give a finite one"));
    }
    Ok(())
}

fn gains_by_quantising(context: &Context, operation: &Operation, operands: &[Operand]) -> bool {
    operation.kind.reduces()
        && matches!(operation.dtype, DType::F32 | DType::BF16 | DType::F16)
        && operands.iter().any(|operand| operand.input.length() > MOST_EXACT_ELEMENTS)
        && context.spans_hosts()
}

/// Gives a quantised call's tensors the residuals of its `name`, unless they have their own.
pub(crate) fn recall_residuals(
    context: &Context,
    name: &str,
    dtype: DType,
    tensors: &mut [Tensor],
) {
    if tensors.iter().all(|tensor| tensor.residual.is_none()) {
        let bytes = tensors.iter().map(|tensor| Format::Exact.bytes(tensor.bytes() / dtype.size()));
        let residuals = context.residuals.lock().find(name, tensors.len(), bytes.sum());
        attach_residuals(tensors, residuals);
    }
}

pub(crate) fn attach_residuals(tensors: &mut [Tensor], residuals: Vec<Residual>) {
    tensors.iter_mut().zip(residuals).for_each(|(tensor, own)| tensor.residual = Some(own));
}

/// The length of a piece, from those of the `input` and the `output`.
#[inline(always)]
fn even_piece(
    kind: Kind,
    (is_root, ranks): (bool, usize),
    input: usize,
    output: usize,
) -> Result<usize> {
    match kind {
        Kind::Alltoall => piece_length(input, ranks)
            .and_then(|piece| check_length("output", output, input).map(|()| piece)),
        Kind::Scatter if is_root => {
            check_length("input", input, output.saturating_mul(ranks)).map(|()| output)
        }
        Kind::Scatter => Ok(output),
        Kind::Gather if !is_root => Ok(input),
        _ => check_length("output", output, input.saturating_mul(ranks)).map(|()| input),
    }
}

/// Says whose call was refused, where the cause lies in this rank's device.
#[cold]
pub(crate) fn attribute(context: &Context, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Device => {
            error.during(context.own_label()).blaming(context.global(context.rank))
        }
        _ => error,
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

#[cold]
pub(crate) fn lack_of_device() -> Error {
    let lack = "this program was built with no GPU support; turn on Halay's feature `cuda`";
    Error::new(ErrorKind::Device, lack)
}

#[inline]
fn check_length(name: &str, found: usize, needed: usize) -> Result<()> {
    if found == needed {
        return Ok(());
    }
    Err(invalid(format!("the {name} has {found} elements, but this call needs {needed}")))
}
