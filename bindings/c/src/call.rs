//! The arguments that collectives share, and making an ordered call of them.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use halay::DType;
use halay_core::loans::{self, Loan};
use halay_runtime::call::{Collective, Kind};

use crate::buffer::{Block, halay_buffer};
use crate::caller::{Caller, index};
use crate::options::{dtype_of, halay_op, halay_options, halay_type};
use crate::span::{Buffers, Input, Output, Span};
use crate::status::{Failure, Result, halay_status, invalid, overlaps};
use crate::world::{Set, halay_set};

/// The library has the same limit, but would meet it only after the copy.
const MAX_DIMENSIONS: u64 = 64;

pub(crate) struct Arguments<'call> {
    pub set: Arc<Set>,
    pub collective: Collective,
    pub dtype: DType,
    pub options: halay_options,
    pub caller: Caller<'call>,
    /// A submitted call holds its buffers. A blocking one only keeps off those that are held.
    pub name: Option<Arc<str>>,
    pub loans: Vec<Loan>,
}

impl<'call> Arguments<'call> {
    #[inline]
    pub fn new(
        caller: Caller<'call>,
        kind: Kind,
        set: halay_set,
        r#type: halay_type,
        options: *const halay_options,
    ) -> Result<Self> {
        Ok(Arguments {
            set: Set::find(set)?,
            collective: Collective::new(kind),
            dtype: dtype_of(r#type)?,
            options: halay_options::read(caller, options)?,
            caller,
            name: None,
            loans: Vec::new(),
        })
    }

    #[inline]
    pub fn reduce_by(&mut self, op: halay_op) -> Result {
        self.collective = self.collective.by(self.options.reduction(op)?);
        Ok(())
    }

    /// Returns whether that is this rank.
    #[inline]
    pub fn root_at(&mut self, root: i32) -> Result<bool> {
        let root = index("root", root)?;
        self.collective = self.collective.at(root);
        Ok(root == self.set.rank())
    }

    #[inline]
    pub fn run(&self, mut buffers: Buffers) -> Result {
        Ok(self.set.untyped().run(self.collective, buffers.operand())?)
    }

    /// Runs a call that allocates its `result`.
    pub fn collect(
        &mut self,
        input: *const c_void,
        count: u64,
        splits: Option<Vec<usize>>,
        result: *mut halay_buffer,
    ) -> Result {
        let out = self.caller.out("result", result)?;
        let mut buffers = Buffers::allocating(self.tensor("input", input, count, 0)?, splits);
        self.set.untyped().run(self.collective, buffers.operand())?;
        if let Some(block) = Block::result_of(self.collective.kind, buffers) {
            out.put(block.hand_over());
        }
        Ok(())
    }

    /// The buffers of an allreduce.
    #[inline]
    pub fn in_place_or_apart(
        &mut self,
        input: *const c_void,
        output: *mut c_void,
        count: u64,
    ) -> Result<Buffers> {
        if input == output {
            return self.tensor("output", output, count, 0).map(Buffers::InPlace);
        }
        let (input, output) = self.apart((input, count), (output, count))?;
        Ok(Buffers::Apart(input.shaped(self.shape(0)?)?, output))
    }

    /// The one buffer of a call, or number `member` of a group, with its shape.
    #[inline]
    pub fn tensor<const WRITABLE: bool>(
        &mut self,
        name: &str,
        start: *const c_void,
        count: u64,
        member: usize,
    ) -> Result<Span<WRITABLE>> {
        self.span(name, start, count)?.shaped(self.shape(member)?)
    }

    /// An input and an output, with no shape.
    #[inline]
    pub fn apart(
        &mut self,
        (input, input_count): (*const c_void, u64),
        (output, output_count): (*mut c_void, u64),
    ) -> Result<(Input, Output)> {
        let input: Input = self.span("input", input, input_count)?;
        let output: Output = self.span("output", output, output_count)?;
        if overlap(&input.addresses(), &output.addresses()) {
            return Err(invalid("output overlaps input; give each its own memory"));
        }
        Ok((input, output))
    }

    #[inline]
    pub fn span<const WRITABLE: bool>(
        &mut self,
        name: &str,
        start: *const c_void,
        count: u64,
    ) -> Result<Span<WRITABLE>> {
        let span = Span::new(self.caller, name, start, count, self.dtype, self.options.gpu()?)?;
        let held = match &self.name {
            Some(call) => {
                Loan::take(call, span.addresses(), WRITABLE).map(|loan| self.loans.push(loan))
            }
            None => loans::check(&span.addresses(), WRITABLE),
        };
        held.map_err(|holder| overlaps(name, holder))?;
        Ok(span)
    }

    #[inline]
    pub fn shape(&self, member: usize) -> Result<Option<Vec<usize>>> {
        if self.options.shapes.is_null() {
            return Ok(None);
        }
        let shapes = self.caller.array("options.shapes", self.options.shapes, member as u64 + 1)?;
        let (dimensions, count) = (shapes[member].dimensions, shapes[member].count);
        if count > MAX_DIMENSIONS {
            return Err(invalid(format!(
                "a shape has {count} dimensions, and the limit is {MAX_DIMENSIONS}"
            )));
        }
        self.caller.lengths("a shape's dimensions", dimensions, count).map(Some)
    }

    /// The rows for each rank, unless `splits` is null.
    pub fn splits(&self, splits: *const u64) -> Result<Option<Vec<usize>>> {
        let read = || self.caller.lengths("splits", splits, self.set.size() as u64);
        (!splits.is_null()).then(read).transpose()
    }

    /// The elements in a piece of `count` for each rank.
    pub fn for_each_rank(&self, count: u64) -> Result<u64> {
        let size = self.set.size();
        count.checked_mul(size as u64).ok_or_else(|| {
            invalid(format!("{size} pieces cannot have {count} elements: no memory is so large"))
        })
    }
}

impl<'call> Caller<'call> {
    /// Runs an ordered collective.
    #[inline]
    pub fn ordered(
        self,
        kind: Kind,
        set: halay_set,
        r#type: halay_type,
        options: *const halay_options,
        body: impl FnOnce(&mut Arguments<'call>) -> Result,
    ) -> halay_status {
        self.run(|caller| {
            let outcome = Arguments::new(caller, kind, set, r#type, options)
                .and_then(|mut call| body(&mut call));
            outcome.inspect_err(|failure| note_refusal(set, kind, failure))
        })
    }
}

/// The library must hear of an ordered call that is refused here, as it does of its own refusals.
#[cold]
pub(crate) fn note_refusal(set: halay_set, kind: Kind, failure: &Failure) {
    if let (Failure::Interface(..), Ok(set)) = (failure, Set::find(set)) {
        set.untyped().note_refusal(kind);
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
