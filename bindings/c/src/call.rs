//! The arguments that collectives share, checked before their element type comes in.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use halay::DType;
use halay_core::loans::{self, Loan};
use halay_engine::Kind;

use crate::caller::Caller;
use crate::options::{dtype_of, halay_options, halay_type};
use crate::span::{Input, Output, Span};
use crate::status::{Failure, Result, halay_status, invalid, overlaps};
use crate::world::{Set, halay_set};

/// The library has the same limit, but would meet it only after the copy.
const MAX_DIMENSIONS: u64 = 64;

pub(crate) struct Call<'call> {
    pub set: Arc<Set>,
    pub dtype: DType,
    pub options: halay_options,
    caller: Caller<'call>,
    /// A call with a name holds its buffers. An ordered one only keeps off those that are held.
    pub name: Option<Arc<str>>,
    pub loans: Vec<Loan>,
}

impl<'call> Call<'call> {
    #[inline]
    pub fn new(
        caller: Caller<'call>,
        set: halay_set,
        r#type: halay_type,
        options: *const halay_options,
    ) -> Result<Self> {
        Ok(Call {
            set: Set::find(set)?,
            dtype: dtype_of(r#type)?,
            options: halay_options::read(caller, options)?,
            caller,
            name: None,
            loans: Vec::new(),
        })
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
        Ok(self.span(name, start, count)?.shaped(self.shape(member)?))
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
        let span = Span::new(self.caller, name, start, count, self.dtype)?;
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

impl Caller<'_> {
    /// Runs an ordered collective. The library must hear of a refusal here, as it does of its own.
    #[inline]
    pub fn run_ordered(
        self,
        set: halay_set,
        kind: Kind,
        body: impl FnOnce(Self) -> Result,
    ) -> halay_status {
        self.run(|caller| {
            body(caller).inspect_err(|failure| {
                if let (Failure::Interface(..), Ok(set)) = (failure, Set::find(set)) {
                    set.note_refusal(kind);
                }
            })
        })
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
