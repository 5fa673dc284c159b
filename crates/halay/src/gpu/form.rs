//! From buffers on a GPU to a call with its arguments checked. Both styles of call start here.
#![allow(unsafe_code)]

use std::sync::Arc;

use halay_core::{DType, Op, Reduction, Result};
use halay_engine::{Kind, Operation};

use super::voyage::check_demand;
use super::{Buffer, BufferMut, Handover, Output, Raw};
use crate::call::{Call, check_length, invalid, piece_length, rows_in, share_of_rows, split_rows};
use crate::context::Context;

/// Allocates an output of some shape, and notes the rows by rank.
type Landing<'a> = Box<dyn FnOnce(&[usize], Vec<usize>) -> Result<Raw> + Send + 'a>;

/// A tensor's memory on a GPU.
pub struct Part<'a> {
    pub input: u64,
    pub input_bytes: usize,
    pub output: u64,
    /// The rows for each rank, where this one deals out uneven numbers of them.
    pub splits: Vec<usize>,
    pub handover: Arc<Handover>,
    /// With the shape of the input, until the output is allocated.
    landing: Option<(Landing<'a>, Raw)>,
}

/// The buffers of one tensor, borrowed for `'a`.
pub struct Form<'a> {
    input: Raw,
    output: Target<'a>,
    splits: Option<Vec<usize>>,
}

enum Target<'a> {
    /// The input itself, or nothing.
    Same,
    Given(Raw),
    Allocated(Landing<'a>),
}

/// A call, less its tensors.
#[derive(Clone, Copy)]
pub struct Intent {
    pub kind: Kind,
    reduction: Reduction,
    root: usize,
}

// The forms keep their buffers borrowed, which is what `raw` and `raw_mut` ask.
impl<'a> Form<'a> {
    pub fn in_place(buffer: &'a mut impl BufferMut) -> Result<Self> {
        // SAFETY: see above.
        Ok(Form { input: unsafe { buffer.raw_mut() }?, output: Target::Same, splits: None })
    }

    /// Only for a call that writes nothing.
    pub fn read(input: &'a impl Buffer) -> Result<Self> {
        // SAFETY: see above.
        Ok(Form { input: unsafe { input.raw() }?, output: Target::Same, splits: None })
    }

    pub fn apart(input: &'a impl Buffer, output: &'a mut impl BufferMut) -> Result<Self> {
        // SAFETY: see above.
        Ok(Form { output: Target::Given(unsafe { output.raw_mut() }?), ..Form::read(input)? })
    }

    pub fn allocating<B: Buffer>(
        input: &'a B,
        splits: Option<&[usize]>,
        output: &'a mut Option<Output<B::Owned>>,
    ) -> Result<Self> {
        let landing = move |shape: &[usize], rows| {
            let output = output.insert(Output { buffer: input.allocate(shape)?, rows });
            // SAFETY: see above.
            unsafe { output.buffer.raw_mut() }
        };
        let splits = splits.map(Vec::from);
        Ok(Form { output: Target::Allocated(Box::new(landing)), splits, ..Form::read(input)? })
    }

    fn buffers(&self) -> impl Iterator<Item = &Raw> {
        let given = if let Target::Given(output) = &self.output { Some(output) } else { None };
        [&self.input].into_iter().chain(given)
    }
}

impl Intent {
    pub fn new(kind: Kind) -> Self {
        Intent { kind, reduction: Op::Sum.into(), root: 0 }
    }

    pub fn by(self, reduction: impl Into<Reduction>) -> Self {
        Intent { reduction: reduction.into(), ..self }
    }

    pub fn at(self, root: usize) -> Self {
        Intent { root, ..self }
    }

    pub fn describe<'a>(self, context: &Context, forms: Vec<Form<'a>>) -> Result<Call<'a>> {
        let dtype = forms.first().map_or(DType::F32, |form| form.input.dtype);
        let mut call = Call::of(Operation { on_gpu: true, ..Operation::new(self.kind, dtype) });
        call.reduce_by(self.reduction)?;
        call.root_at(self.root, context.size())?;
        let buffers: Vec<_> = forms.iter().flat_map(Form::buffers).collect();
        let Some(first) = buffers.first() else { return Ok(call) };
        if let Some(other) = buffers.iter().find(|raw| raw.dtype != dtype) {
            let other = other.dtype;
            return Err(invalid(format!("the buffers are of {dtype} and {other}; use one type")));
        }
        check_demand(context, &call.operation)?;
        let handover = Handover::new(&context.job.gpu.open(context, first.device)?.device);
        handover.borrow(&buffers)?;
        forms.into_iter().try_for_each(|form| self.add(context, &mut call, form, &handover))?;
        Ok(call)
    }

    fn add<'a>(
        self,
        context: &Context,
        call: &mut Call<'a>,
        Form { input, output, splits }: Form<'a>,
        handover: &Arc<Handover>,
    ) -> Result<()> {
        let (rank, ranks, element) = (context.rank, context.size(), input.dtype.size());
        let count = input.count()?;
        let mut size = rows_in(&input.shape, count, element)?;
        let mut part = Part {
            input: input.address,
            input_bytes: count * element,
            output: input.address,
            splits: Vec::new(),
            handover: handover.clone(),
            landing: None,
        };
        let shares = || (0..ranks).map(move |rank| share_of_rows(size.0, rank, ranks).len());
        let moves_pieces =
            !self.kind.reduces() && !matches!(self.kind, Kind::Broadcast | Kind::Send);
        match output {
            Target::Allocated(landing) if moves_pieces => {
                if self.kind == Kind::Alltoall || (self.kind == Kind::Scatter && rank == self.root)
                {
                    part.splits = split_rows(size.0, splits.as_deref(), ranks)?;
                }
                call.note_uneven(&input.shape);
                part.landing = Some((landing, input));
                return call.add_on_gpu(part, size);
            }
            Target::Allocated(landing) => {
                call.shapes.push(input.shape.iter().copied());
                part.landing = Some((landing, input));
                part.allocate(share_of_rows(size.0, rank, ranks).len(), shares().collect())?;
                return call.add_on_gpu(part, size);
            }
            Target::Given(output) if moves_pieces => {
                part.output = output.address;
                size = (self.piece(context, count, output.count()?)?, element);
            }
            Target::Given(output) => {
                part.output = output.address;
                let is_share = self.kind == Kind::ReduceScatter;
                let rows = shares().nth(rank).filter(|_| is_share).unwrap_or(size.0);
                check_length("output", output.count()?, rows * size.1 / element)?;
            }
            Target::Same if moves_pieces => {
                size = (piece_length(count, ranks)?, element);
                part.input += (rank * size.0 * element) as u64;
            }
            Target::Same => {}
        }
        let shape = if moves_pieces { &[size.0][..] } else { &input.shape };
        call.shapes.push(shape.iter().copied());
        call.add_on_gpu(part, size)
    }

    /// The length of a piece, where ranks exchange even ones.
    fn piece(self, context: &Context, input: usize, output: usize) -> Result<usize> {
        let (ranks, is_root) = (context.size(), context.rank == self.root);
        match self.kind {
            Kind::Alltoall => check_length("output", output, input).and(piece_length(input, ranks)),
            Kind::Scatter if is_root => {
                check_length("input", input, output.saturating_mul(ranks)).map(|()| output)
            }
            Kind::Scatter => Ok(output),
            Kind::Gather if !is_root => Ok(input),
            _ => check_length("output", output, input.saturating_mul(ranks)).map(|()| input),
        }
    }
}

impl Part<'_> {
    /// Allocates an output of so many `rows`, unless there is one.
    pub fn allocate(&mut self, rows: usize, by_rank: Vec<usize>) -> Result<()> {
        let Some((landing, input)) = self.landing.take() else { return Ok(()) };
        let shape: Vec<_> = [rows].into_iter().chain(input.shape.iter().skip(1).copied()).collect();
        let output = landing(&shape, by_rank)?;
        let needed = super::raw::bytes_in(&shape, input.dtype)? / input.dtype.size();
        if output.dtype != input.dtype {
            return Err(invalid("the buffer's allocate gave another type; give its own"));
        }
        check_length("allocated output", output.count()?, needed)?;
        self.output = output.address;
        self.handover.borrow(&[&output])
    }
}

impl Call<'_> {
    /// That of its buffers, if they are on a GPU.
    pub fn handover(&self) -> Option<Arc<Handover>> {
        Some(self.tensors.first()?.gpu.as_ref()?.handover.clone())
    }
}
