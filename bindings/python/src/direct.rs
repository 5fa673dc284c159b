//! The commonest calls of `torch.distributed`, with no Python between the dispatcher and Halay.
//!
//! They are blocking sums and copies of dense tensors in host memory. No Python runs until such a
//! call has had a few microseconds, so one that is done by then needs no hold on its tensors.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{mem, slice};

use dlpark::ffi::{DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLTensor};
use halay::DType;
use halay_core::loans::{self, Loan};
use halay_runtime::call::{Collective, Kind, Memory, Operand};
use halay_runtime::{Matching, Set, has_ended};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList, PyTuple};

use crate::failure::{raise, refuse};
use crate::hold::StorageHolder;
use crate::ordered::{OrderedGroup, kind_of};
use crate::tensor::ElementType;
use crate::{dlpack, signals};

type Describe = unsafe extern "C" fn(*mut std::ffi::c_void, *mut DLTensor) -> std::ffi::c_int;

/// Stands in for one method of a back end.
#[pyclass(frozen, module = "halay._native")]
pub struct DirectCall {
    set: Set,
    kind: Kind,
    describe: Describe,
    torch: TorchParts,
}

#[derive(FromPyObject)]
struct TorchParts {
    /// The method itself, for all other cases.
    method: Py<PyAny>,
    /// Given an error and the input, it rewords the error.
    reword: Py<PyAny>,
    holder: Py<StorageHolder>,
    is_profiling: Py<PyAny>,
    sum: Py<PyAny>,
}

/// A dense tensor's memory.
struct DenseMemory {
    dtype: DType,
    addresses: Range<usize>,
}

#[pymethods]
impl DirectCall {
    #[new]
    fn new(
        group: &OrderedGroup,
        kind: usize,
        api: &Bound<'_, PyCapsule>,
        torch: TorchParts,
    ) -> PyResult<Self> {
        let api = api.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<DLPackExchangeAPI>();
        // SAFETY: a capsule of this name points to a table that lasts as long as the process. Its
        // header is the same in every version.
        let describe = unsafe {
            let is_known = (*api.as_ptr()).header.version.major == DLPACK_MAJOR_VERSION;
            if is_known { api.as_ref().dltensor_from_py_object_no_sync } else { None }
        };
        let Some(describe) = describe else {
            return refuse("this PyTorch cannot describe a tensor");
        };
        Ok(DirectCall { set: group.set.clone(), kind: kind_of(kind)?, describe, torch })
    }

    #[pyo3(signature = (*arguments))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        match self
            .try_call(arguments.iter_borrowed().collect::<smallvec::SmallVec<[_; 5]>>().as_slice())
        {
            Some(outcome) => outcome.map(|()| py.None()),
            None => self.torch.method.call1(py, arguments),
        }
    }
}

impl DirectCall {
    /// Gives `None`, having done nothing, unless this is one of the commonest calls.
    fn try_call(&self, arguments: &[Borrowed<'_, '_, PyAny>]) -> Option<PyResult<()>> {
        let (options, arguments) = arguments.split_last()?;
        let py = options.py();
        let option = |name| options.getattr(name).ok();
        let is_empty = |list: &Borrowed<PyAny>| list.is_empty().unwrap_or(false);
        let (input, output) = match arguments {
            [list] => {
                (list.cast::<PyList>().ok().filter(|list| list.len() == 1)?.get_item(0).ok()?, None)
            }
            [output, input, splits @ ..] if splits.iter().all(is_empty) => {
                (Bound::clone(input), Some(Bound::clone(output)))
            }
            _ => return None,
        };
        let is_plain = !option(intern!(py, "asyncOp"))?.is_truthy().ok()?
            && !self.torch.is_profiling.bind(py).call0().ok()?.is_truthy().ok()?
            && (!self.kind.reduces()
                || option(intern!(py, "reduceOp"))?.eq(&self.torch.sum).ok()?);
        let root = match self.kind {
            _ if !is_plain => return None,
            Kind::Broadcast => option(intern!(py, "rootRank"))?.extract().ok()?,
            _ => 0,
        };
        let tensors = [Some(&input), output.as_ref()];
        let is_negated = |tensor: &Bound<PyAny>| {
            tensor.call_method0(intern!(py, "is_neg")).and_then(|is| is.is_truthy()).unwrap_or(true)
        };
        if tensors.into_iter().flatten().any(is_negated) {
            return None;
        }
        // From here on, no Python runs until the call is done or its tensors are held.
        let memory = (
            self.dense(&input)?,
            output.as_ref().map_or(Some(None), |to| self.dense(to).map(Some))?,
        );
        let uses = [Some((&memory.0, memory.1.is_none())), memory.1.as_ref().map(|to| (to, true))]
            .map(|used| used.map(|(dense, writes)| (dense.addresses.clone(), writes)));
        let is_unusual = memory.1.as_ref().is_some_and(|to| {
            let (from, to) = (&memory.0.addresses, &to.addresses);
            let is_uneven = from.len() != to.len() * self.set.context().size();
            from.start < to.end && to.start < from.end || self.kind.reduces() && is_uneven
        });
        if is_unusual
            || uses.iter().flatten().any(|(at, writes)| loans::check(at, *writes).is_err())
        {
            return None;
        }
        let outcome = self.run(py, Collective::new(self.kind).at(root), memory, || {
            let (name, holder) = ("".into(), self.torch.holder.bind(py));
            let loans =
                uses.into_iter().flatten().map(|(at, writes)| Loan::take(&name, at, writes).ok());
            let hold = |tensor: &Bound<PyAny>| {
                let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
                Py::new(py, StorageHolder::hold(holder, storage)?)
            };
            let holds = tensors.into_iter().flatten().map(hold).collect::<PyResult<Vec<_>>>()?;
            Ok((Vec::from_iter(loans), holds))
        });
        Some(
            outcome.inspect_err(|error| _ = self.torch.reword.call1(py, (error.value(py), &input))),
        )
    }

    fn dense(&self, tensor: &Bound<'_, PyAny>) -> Option<DenseMemory> {
        // SAFETY: zeros are a valid `DLTensor`. PyTorch checks that the object is a tensor, and what
        // it writes lasts until Python next runs.
        let layout = unsafe {
            let mut described = mem::zeroed();
            if (self.describe)(tensor.as_ptr().cast(), &mut described) != 0 {
                PyErr::take(tensor.py());
                return None;
            }
            dlpack::layout_of(&described, true).ok()?
        };
        let ElementType::Number(dtype) = layout.element_type else { return None };
        let bytes = layout.shape.iter().copied().try_fold(dtype.size(), usize::checked_mul)?;
        let is_usable = layout.gpu.is_none() && bytes > 0 && layout.address != 0;
        (is_usable && layout.address.is_multiple_of(dtype.size())).then_some(DenseMemory {
            dtype,
            addresses: layout.address..layout.address.checked_add(bytes)?,
        })
    }

    fn run<H: Send + 'static>(
        &self,
        py: Python<'_>,
        collective: Collective,
        memory: (DenseMemory, Option<DenseMemory>),
        hold: impl FnOnce() -> PyResult<H>,
    ) -> PyResult<()> {
        let mut submission = self.set.submission(Matching::Order);
        submission.is_awaited = true;
        // SAFETY: the memory is dense, aligned and in no other call. It stays so while this thread
        // has the GIL, and after that by the holds, which last until the call is done.
        let pending = submission.call_one(collective, memory, |(input, output)| unsafe {
            Ok(match output {
                None => Operand::in_place(input.memory_mut()),
                Some(output) => Operand::apart(input.memory(), output.memory_mut()),
            })
        });
        let pending = pending.map_err(raise)?;
        if !has_ended(&pending) {
            // With no holds, the call must end before any Python runs.
            if let Ok(holds) = hold()
                && let Err(interrupt) =
                    signals::wait(py, |time| pending.wait_timeout(time).then_some(()))
            {
                pending.when_done(move || drop(holds));
                return Err(interrupt);
            }
        }
        pending.wait().map(drop).map_err(raise)
    }
}

impl DenseMemory {
    /// # Safety
    /// The memory must last, and nothing may write to it meanwhile.
    unsafe fn memory(&self) -> Memory<'_> {
        // SAFETY: the caller's.
        let bytes =
            unsafe { slice::from_raw_parts(self.addresses.start as _, self.addresses.len()) };
        Memory::of_bytes(self.dtype, None, bytes)
    }

    /// # Safety
    /// The memory must last, and nothing else may use it meanwhile.
    unsafe fn memory_mut(&mut self) -> Memory<'_> {
        // SAFETY: the caller's.
        let bytes =
            unsafe { slice::from_raw_parts_mut(self.addresses.start as _, self.addresses.len()) };
        Memory::of_bytes_mut(self.dtype, None, bytes)
    }
}
