//! A handler for XLA's custom calls, through version 0.1 of its C interface.
//!
//! JAX keeps a program's calls in order with a token, so they block, and those with no name
//! can share one.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use halay::{DType, Error, ErrorKind};
use halay_runtime::call::{Position, invalid};
use pyo3::prelude::*;

use super::plan::{Frame, Plan, Prepared};
use super::{sets, status_of};
use crate::batch::Target;
use crate::borrow::Borrower;
use crate::failure::raise;
use crate::group::Name;
use crate::handle::Handle;
use crate::tensor::{ElementType, Layout, Tensor};

const METADATA_EXTENSION: i32 = 1;
const STRING_ATTRIBUTE: i32 = 4;
const TOKEN: i32 = 17;

/// How most of the interface's structures begin.
#[repr(C)]
struct Extensible<T> {
    size: usize,
    extension: *mut Extension,
    fields: T,
}

#[repr(C)]
struct Extension {
    size: usize,
    kind: i32,
    next: *mut Extension,
    /// Only in an extension of that kind.
    metadata: *mut Metadata,
}

#[repr(C)]
struct Metadata {
    size: usize,
    version: Extensible<[i32; 2]>,
    traits: u32,
}

#[repr(C)]
struct CallFrame {
    api: *const Extensible<Api>,
    context: *mut c_void,
    stage: i32,
    arguments: Extensible<Buffers>,
    results: Extensible<Buffers>,
    attributes: Extensible<Attributes>,
}

#[repr(C)]
struct Buffers {
    count: usize,
    kinds: *const i32,
    buffers: *const *const Extensible<Buffer>,
}

#[repr(C)]
struct Buffer {
    element_type: i32,
    address: usize,
    rank: usize,
    shape: *const usize,
}

#[repr(C)]
struct Attributes {
    count: usize,
    kinds: *const i32,
    names: *const c_void,
    values: *const *const Pair<*const u8, usize>,
}

#[repr(C)]
struct Pair<A, B>(A, B);

/// It returns an error, or null.
type Function<A, B> = unsafe extern "C" fn(*mut Extensible<Pair<A, B>>) -> *mut c_void;

#[repr(C)]
struct Api {
    version: Extensible<[i32; 2]>,
    internal: *const c_void,
    create_error: Function<*const c_char, i32>,
    _others: [*const c_void; 3],
    stream: Function<*mut c_void, usize>,
}

/// A call's buffers, but for its token. They last until the handler returns.
struct XlaFrame {
    inputs: Vec<Layout>,
    outputs: Vec<Layout>,
    stream: usize,
}

/// The addresses of the handlers for the CPU and for CUDA.
#[pyfunction]
pub fn xla_handlers() -> [usize; 2] {
    [handle::<false> as *const (), handle::<true> as *const ()].map(<*const ()>::expose_provenance)
}

unsafe extern "C" fn handle<const ON_GPU: bool>(frame: *mut Extensible<CallFrame>) -> *mut c_void {
    // SAFETY: XLA passes a frame, whose extension says of what kind it is.
    unsafe {
        let extension = (*frame).extension;
        if !extension.is_null() && (*extension).kind == METADATA_EXTENSION {
            let metadata = (*extension).metadata;
            ((*metadata).version, (*metadata).traits) = (Extensible::new([0, 1]), 0);
            return ptr::null_mut();
        }
        let frame = &(*frame).fields;
        let Err(error) = describe(frame, ON_GPU).map_err(raise).and_then(run) else {
            return ptr::null_mut();
        };
        let (code, text) = status_of(error);
        let text = CString::new(text).unwrap_or_default();
        ((*frame.api).fields.create_error)(&mut Extensible::new(Pair(text.as_ptr(), code)))
    }
}

fn run((plan, frame, splits): (Plan, Arc<XlaFrame>, Option<Vec<usize>>)) -> PyResult<()> {
    let members = sets::find(&plan.ranks)?;
    let Prepared { collective, how, batches } = plan.prepare(&members, &frame, splits)?;
    let name = match plan.full_name(0) {
        Some(name) => Name(name, None),
        // A position also keeps unrelated tensors from sharing the residuals of this name.
        None => {
            let position = Position { thread: plan.thread, ..Position::default() };
            Name("the next call of JAX".into(), Some(position))
        }
    };
    let count = batches.len();
    // One at a time, so that after a failure no other has XLA's memory.
    batches.into_iter().enumerate().try_for_each(|(index, batch)| {
        let (call, borrower) = ((collective, how.clone()), Borrower::ordered(frame.stream));
        let (batch, matching) = ([batch].into_iter().collect(), |_, _| name.matching(index, count));
        let handle = Handle::submit(&members.set, call, batch, borrower, true, matching)?;
        handle.block().map(drop).map_err(raise)
    })
}

/// # Safety
/// XLA must have filled `frame` for a call that is under way.
unsafe fn describe(
    frame: &CallFrame,
    is_on_gpu: bool,
) -> halay::Result<(Plan, Arc<XlaFrame>, Option<Vec<usize>>)> {
    // SAFETY: each list has as many entries as it says, and each of the kind that it says.
    unsafe {
        let Attributes { count, kinds, values, .. } = frame.attributes.fields;
        let texts = list(values, count).iter().map(|&text| list((*text).0, (*text).1));
        let texts = (list(kinds, count) == [STRING_ATTRIBUTE; 2]).then(|| Vec::from_iter(texts));
        // XLA sorts them by name.
        let Some([plan, splits]) = texts.as_deref() else { return Err(foreign()) };
        let splits = serde_json::from_slice(splits).map_err(|_| foreign())?;

        let mut stream = Extensible::new(Pair(frame.context, 0));
        if is_on_gpu && !((*frame.api).fields.stream)(&mut stream).is_null() {
            return Err(Error::new(ErrorKind::Device, "XLA has no stream for this call"));
        }
        let gpu = is_on_gpu.then(halay_cuda::Device::current_number).transpose()?;
        let layouts = |Buffers { count, buffers, .. }: &Buffers| {
            let buffers = list(*buffers, *count).iter().map(|&buffer| &(*buffer).fields);
            let layout = |&Buffer { element_type, address, rank, shape }| {
                let (element_type, shape) = (parse_type(element_type)?, list(shape, rank).into());
                Ok(Layout { address, element_type, shape, gpu, is_writable: true })
            };
            buffers
                .filter(|buffer| buffer.element_type != TOKEN)
                .map(layout)
                .collect::<halay::Result<Vec<_>>>()
        };
        let (inputs, outputs) =
            (layouts(&frame.arguments.fields)?, layouts(&frame.results.fields)?);
        if !inputs.iter().map(|it| it.element_type).eq(outputs.iter().map(|it| it.element_type)) {
            return Err(foreign());
        }
        Ok((
            Plan::parse(plan)?,
            XlaFrame { inputs, outputs, stream: stream.fields.1 }.into(),
            splits,
        ))
    }
}

impl XlaFrame {
    fn tensor(&self, layout: &Layout) -> Tensor {
        // SAFETY: XLA keeps its buffers until the handler returns, and then in the order of its
        // stream. `run` waits for each call. Outputs overlap nothing but an input that is left out.
        unsafe { Tensor::foreign(layout.clone(), self.stream, ()) }
    }
}

impl Frame for XlaFrame {
    fn count(&self) -> usize {
        self.inputs.len()
    }

    fn input(&self, index: usize) -> halay::Result<Tensor> {
        Ok(self.tensor(&self.inputs[index]))
    }

    fn output(&self, index: usize, shape: &[usize]) -> halay::Result<Tensor> {
        let compiled = &self.outputs[index];
        if compiled.shape[..] == *shape {
            return Ok(self.tensor(compiled));
        }
        let message = format!(
            "the result has the shape {shape:?}, and was compiled for {:?}; within jit, give all \
             ranks as many rows",
            compiled.shape
        );
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    fn for_allreduce(&self, index: usize) -> halay::Result<(Tensor, Target)> {
        let input = &self.inputs[index];
        let output = self.output(index, &input.shape)?;
        Ok(match input.address == output.layout().address {
            true => (output, Target::InPlace),
            false => (self.tensor(input), Target::Given(output)),
        })
    }

    /// The program has XLA put the input in the output.
    fn for_broadcast(&self, index: usize, _: bool) -> halay::Result<(Tensor, Target)> {
        Ok((self.tensor(&self.outputs[index]), Target::InPlace))
    }
}

impl<T> Extensible<T> {
    fn new(fields: T) -> Self {
        Extensible { size: size_of::<Self>(), extension: ptr::null_mut(), fields }
    }
}

/// # Safety
/// Unless `count` is 0, `start` must point to that many.
unsafe fn list<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: by the caller's terms.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

fn parse_type(code: i32) -> halay::Result<ElementType> {
    use DType::*;
    Ok(ElementType::Number(match code {
        1 => return Ok(ElementType::Bool),
        2..=12 => [I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64][code as usize - 2],
        16 => BF16,
        _ => return Err(foreign()),
    }))
}

fn foreign() -> Error {
    invalid("this custom call was not made by halay.jax")
}
