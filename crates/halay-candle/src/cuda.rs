//! A gradient in GPU memory, as a buffer of Halay's.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;

use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, Tensor};
use halay::gpu::{BufferMut, Raw};
use halay::{Element, Reduction, Shaped, Submission};

use crate::Result;
use crate::pending_gradient::Completion;

pub(crate) fn start<T: Element + CudaDType>(
    call: Submission<'_, 'static>,
    gradient: Tensor,
    how: Reduction,
) -> Result<Completion<'static>> {
    let locate = Locate::<T>(Cell::new(None), PhantomData);
    gradient.inplace_op1(&locate)?;
    let raw = locate.0.take().expect("the operation has run")?.owned_by(gradient.clone());
    let pending = call.gpu().allreduce(Shaped::new(raw, gradient.dims()), how);
    let pending = pending.map_err(halay::Error::from)?;
    Ok(Box::new(move || {
        pending.wait().map_err(halay::Error::from)?;
        Ok(gradient)
    }))
}

pub(crate) fn length(storage: &CudaStorage) -> Option<usize> {
    match &storage.slice {
        CudaStorageSlice::F32(slice) => Some(slice.len()),
        CudaStorageSlice::F64(slice) => Some(slice.len()),
        CudaStorageSlice::F16(slice) => Some(slice.len()),
        CudaStorageSlice::BF16(slice) => Some(slice.len()),
        _ => None,
    }
}

/// Finds where a tensor's elements are. candle lends them for writing only to an operation.
struct Locate<T>(Cell<Option<halay::Result<Raw>>>, PhantomData<T>);

impl<T: Element + CudaDType> InplaceOp1 for Locate<T> {
    fn name(&self) -> &'static str {
        "halay-locate"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        candle_core::bail!("the tensor is not on a GPU")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        // SAFETY: the result outlives this borrow, but `start` makes the tensor its owner, and candle
        // never moves a tensor's elements. The step owns the gradient until it has waited.
        self.0.set(Some(unsafe { T::as_cuda_slice_mut(storage)?.raw_mut() }));
        Ok(())
    }
}
