//! Taking a call's tensors from the program, so that no other call has their memory meanwhile.

use std::sync::Arc;

use halay_core::loans::{Holder, Loan};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::failure::refuse;
use crate::tensor::Tensor;

pyo3::create_exception!(halay._native, Overlap, PyValueError, "Two tensors share memory.");

/// What keeps other calls and the framework off a tensor's memory.
pub struct TensorLoan {
    _loan: Option<Loan>,
    _keepers: Keepers,
}

type Keepers = SmallVec<[Py<PyAny>; 2]>;

/// Borrows the tensors of one call.
pub struct Borrower {
    call: Arc<str>,
    pub stream: usize,
    /// A GPU's tensor is free again once its call is waited for, though the GPU may still have it:
    /// later work is ordered by the stream. A tensor in host memory carries its own loan.
    pub gpu_loans: Vec<Loan>,
    /// That is unless the call is ordered. Its tensors are flat, and free once it has ended.
    is_ordered: bool,
    pub call_loans: Vec<Loan>,
}

/// Stands for a tensor of which a call has a copy, and keeps other calls from writing to it.
#[pyclass(frozen, module = "halay._native")]
pub struct ReadLoan {
    _loan: Loan,
}

impl Borrower {
    /// `stream` is the one on which tensors on a GPU will be used.
    pub fn new(call: &str, stream: usize) -> Self {
        Borrower {
            call: call.into(),
            stream,
            gpu_loans: Vec::new(),
            is_ordered: false,
            call_loans: Vec::new(),
        }
    }

    pub fn ordered(stream: usize) -> Self {
        Borrower { is_ordered: true, ..Borrower::new("", stream) }
    }

    /// `lent` is a tensor, or a pair of such and something to keep for as long.
    pub fn take(&mut self, lent: &Bound<'_, PyAny>, writes: bool) -> PyResult<Tensor> {
        let (mut tensor, keepers) = describe(lent, self.stream, self.is_ordered)?;
        if writes && !tensor.layout().is_writable {
            return refuse("the array is read-only");
        }
        let mut loan = Some(Loan::take(&self.call, tensor.addresses(), writes).or_else(overlap)?);
        self.call_loans.extend(loan.take_if(|_| self.is_ordered));
        if tensor.on_gpu().is_some() {
            self.gpu_loans.extend(loan);
            return Ok(tensor.keeping(keepers));
        }
        tensor.loan = Some(TensorLoan { _loan: loan, _keepers: keepers });
        Ok(tensor)
    }

    pub fn take_all(&mut self, lent: &[Bound<'_, PyAny>], writes: bool) -> PyResult<Vec<Tensor>> {
        lent.iter().map(|lent| self.take(lent, writes)).collect()
    }
}

#[pymethods]
impl ReadLoan {
    #[new]
    fn new(start: usize, end: usize) -> PyResult<Self> {
        Ok(ReadLoan {
            _loan: Loan::take(&"on a copy of it".into(), start..end, false).or_else(overlap)?,
        })
    }
}

/// Takes a new tensor on a GPU, which no other call can have.
pub fn take_new(lent: &Bound<'_, PyAny>, stream: usize) -> PyResult<Tensor> {
    describe(lent, stream, false).map(|(tensor, keepers)| tensor.keeping(keepers))
}

fn describe(lent: &Bound<'_, PyAny>, stream: usize, is_flat: bool) -> PyResult<(Tensor, Keepers)> {
    let (mut object, mut keepers) = (lent.clone(), Keepers::new());
    while let Ok(pair) = object.cast::<PyTuple>() {
        keepers.push(pair.get_item(1)?.unbind());
        object = pair.get_item(0)?;
    }
    Ok((Tensor::describe(&object, stream, is_flat)?, keepers))
}

fn overlap<T>(holder: Holder) -> PyResult<T> {
    Err(Overlap::new_err(match holder {
        Holder::SameCall => "two tensors of this call share memory, and it writes to them; list a \
                             tied weight once, or copy it"
            .into(),
        Holder::Other(call) if call.is_empty() => {
            "the tensor shares memory with one of a call that is \
            under way, and one of the two calls writes to it; wait for that call first"
                .into()
        }
        Holder::Other(call) => format!(
            "the tensor shares memory with one of the call {call:?}, and one of the two calls \
             writes to it; wait for that call first, or copy the tensor"
        ),
    }))
}
