//! A kernel's inputs and outputs as the tensors of a call.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use halay::{DType, Error, ErrorKind, Result};
use halay_cuda::Device;
use halay_runtime::call::invalid;
use parking_lot::Mutex;

use super::api::{self, Context};
use super::pool::{Block, LEAST_POOLED_BYTES};
use crate::batch::Target;
use crate::graph::plan::Frame;
use crate::tensor::{ElementType, Layout, Tensor};

/// The inputs that come before the tensors: the caller, and the splits.
const LEADING_INPUTS: usize = 2;
const INT32: i32 = 3;
const INT64: i32 = 9;

pub struct KernelFrame {
    /// Until the run is over. A part of a failed call may outlast it.
    pub context: Mutex<Option<Context>>,
    pub gpu: Option<Arc<Device>>,
    /// Whether the node's large inputs have been its own to overwrite. Asking for one that is not
    /// allocates an output, and not from the pool.
    pub forwards: Arc<AtomicBool>,
}

impl KernelFrame {
    /// The shape and elements of a leading input, which is of int64 and in host memory.
    pub fn numbers(&self, index: usize) -> Result<(usize, Vec<i64>)> {
        let tensor = self.with(|context| context.input(index))?;
        assert!(index < LEADING_INPUTS && tensor.dtype() == INT64);
        let start = std::ptr::with_exposed_provenance::<i64>(tensor.address());
        // SAFETY: the tensor holds so many.
        let numbers = (0..tensor.bytes() / size_of::<i64>()).map(|at| unsafe { *start.add(at) });
        Ok((tensor.shape().len(), numbers.collect()))
    }

    /// TensorFlow's streams are out of reach, so the host waits for all of them.
    pub fn wait_for_gpu(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.synchronize())
    }

    pub fn with<T>(&self, action: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        let over = || Error::new(ErrorKind::System, "its operation has failed");
        action(self.context.lock().as_ref().ok_or_else(over)?)
    }

    fn raw_input(&self, index: usize) -> Result<api::Tensor> {
        self.with(|context| context.input(LEADING_INPUTS + index))
    }

    fn allocate(&self, index: usize, shape: &[usize]) -> Result<Tensor> {
        let dtype = self.raw_input(index)?.dtype();
        let size = parse_type(dtype)?.dtype().size();
        let bytes = shape.iter().copied().fold(size, usize::saturating_mul);
        self.lend(self.with(|context| match bytes >= LEAST_POOLED_BYTES && self.gpu.is_none() {
            true => context.set_output_in(index, dtype, shape, Block::take(bytes)?),
            false => context.allocate_output(index, dtype, shape),
        })?)
    }

    fn lend(&self, tensor: api::Tensor) -> Result<Tensor> {
        let layout = Layout {
            address: tensor.address(),
            element_type: parse_type(tensor.dtype())?,
            shape: tensor.shape(),
            gpu: self.gpu.as_ref().map(|gpu| gpu.number()),
            is_writable: true,
        };
        // SAFETY: the tensor holds its memory. Nothing else writes to an input, or uses an output.
        Ok(unsafe { Tensor::foreign(layout, 0, tensor) })
    }
}

impl Frame for KernelFrame {
    fn count(&self) -> usize {
        self.with(|context| Ok(context.input_count() - LEADING_INPUTS)).unwrap_or(0)
    }

    fn input(&self, index: usize) -> Result<Tensor> {
        self.lend(self.raw_input(index)?)
    }

    /// Work that TensorFlow has queued on a GPU may still be using memory that it hands out.
    fn output(&self, index: usize, shape: &[usize]) -> Result<Tensor> {
        self.allocate(index, shape).and_then(|output| self.wait_for_gpu().map(|()| output))
    }

    fn for_allreduce(&self, index: usize) -> Result<(Tensor, Target)> {
        // A hold on the input would keep it from being forwarded.
        let (shape, bytes) = self.raw_input(index).map(|input| (input.shape(), input.bytes()))?;
        let is_large = bytes >= LEAST_POOLED_BYTES && self.gpu.is_none();
        if is_large && !self.forwards.load(Relaxed) {
            return Ok((self.input(index)?, Target::Given(self.allocate(index, &shape)?)));
        }
        let places = (LEADING_INPUTS + index, index);
        let (output, is_input) = self.with(|it| it.forward_or_allocate(places, &shape))?;
        if is_input {
            return Ok((self.lend(output)?, Target::InPlace));
        }
        self.forwards.fetch_and(!is_large, Relaxed);
        Ok((self.input(index)?, Target::Given(self.lend(output)?)))
    }

    fn for_broadcast(&self, index: usize, is_root: bool) -> Result<(Tensor, Target)> {
        let input = self.raw_input(index)?;
        if is_root {
            self.with(|context| context.set_output(index, &input))?;
            return Ok((self.lend(input)?, Target::Nothing));
        }
        Ok((self.allocate(index, &input.shape())?, Target::InPlace))
    }
}

/// Sets an output of int32 that is in host memory.
pub fn set_numbers(
    context: &Context,
    index: usize,
    shape: &[usize],
    numbers: &[i32],
) -> Result<()> {
    let tensor = context.allocate_output(index, INT32, shape)?;
    assert_eq!(tensor.bytes(), size_of_val(numbers));
    let start = std::ptr::with_exposed_provenance_mut::<i32>(tensor.address());
    // SAFETY: the tensor is new, and holds so many.
    numbers.iter().enumerate().for_each(|(at, &number)| unsafe { start.add(at).write(number) });
    Ok(())
}

fn parse_type(code: i32) -> Result<ElementType> {
    Ok(ElementType::Number(match code {
        1 => DType::F32,
        2 => DType::F64,
        INT32 => DType::I32,
        4 => DType::U8,
        5 => DType::I16,
        6 => DType::I8,
        INT64 => DType::I64,
        10 => return Ok(ElementType::Bool),
        14 => DType::BF16,
        17 => DType::U16,
        19 => DType::F16,
        22 => DType::U32,
        23 => DType::U64,
        _ => return Err(invalid("a collective takes only bools, integers and floats")),
    }))
}
