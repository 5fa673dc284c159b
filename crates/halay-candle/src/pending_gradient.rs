//! One gradient on its way through an allreduce.

use std::cell::RefCell;

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Storage, Tensor, WithDType};
use halay::{Element, Pending, Reduction, Shaped, Submission, bf16, f16};

use crate::Result;

/// Waits, and gives the gradient back.
pub(crate) type Completion<'a> = Box<dyn FnOnce() -> Result<Tensor> + 'a>;

/// A call in flight. Dropping it waits too, so that its name is free for the next step.
pub(crate) struct PendingGradient<'a>(Option<Completion<'a>>);

/// What a CPU tensor holds while the engine has its elements.
///
/// candle lends elements only for the length of a closure, and calls fuse only if all are in flight
/// at once. So each `Vec` is taken out of its tensor. candle indexes without checks, and the program
/// may have kept a clone, so one as long goes in. Nothing touches its pages.
#[derive(Default)]
pub(crate) struct Placeholder(Option<CpuStorage>);

impl<'a> PendingGradient<'a> {
    /// `gradient` must [fill its storage](fills_storage), and share it with no other in flight.
    pub fn start(
        call: Submission<'_, 'static>,
        gradient: Tensor,
        how: Reduction,
        stand_in: &'a mut Placeholder,
    ) -> Result<Self> {
        let start = match gradient.dtype() {
            DType::F32 => start::<f32>,
            DType::F64 => start::<f64>,
            DType::F16 => start::<f16>,
            DType::BF16 => start::<bf16>,
            other => Err(candle_core::Error::UnsupportedDTypeForOp(other, "allreduce"))?,
        };
        Ok(PendingGradient(Some(start(call, gradient, how, stand_in)?)))
    }

    pub fn wait(mut self) -> Result<Tensor> {
        self.0.take().expect("it is waited for once")()
    }
}

impl Drop for PendingGradient<'_> {
    fn drop(&mut self) {
        drop(self.0.take().map(|complete| complete()));
    }
}

/// Whether `tensor` can be reduced where it lies.
pub(crate) fn fills_storage(tensor: &Tensor) -> bool {
    let (storage, layout) = tensor.storage_and_layout();
    let held = match &*storage {
        Storage::Cpu(storage) => length(storage),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => crate::cuda::length(storage),
        _ => None,
    };
    layout.is_contiguous() && held == Some(tensor.elem_count())
}

/// The same for two tensors just when they share their elements.
pub(crate) fn storage_key(tensor: &Tensor) -> *const Storage {
    &raw const *tensor.storage_and_layout().0
}

#[cfg(not(feature = "cuda"))]
use through_host as start;

#[cfg(feature = "cuda")]
fn start<'a, T: Element + WithDType + candle_core::cuda::CudaDType>(
    call: Submission<'_, 'static>,
    gradient: Tensor,
    how: Reduction,
    stand_in: &'a mut Placeholder,
) -> Result<Completion<'a>> {
    match gradient.device() {
        Device::Cuda(_) => crate::cuda::start::<T>(call, gradient, how),
        _ => through_host::<T>(call, gradient, how, stand_in),
    }
}

/// It copies nothing for a tensor that is on the CPU.
fn through_host<'a, T: Element + WithDType>(
    call: Submission<'_, 'static>,
    gradient: Tensor,
    how: Reduction,
    Placeholder(kept): &'a mut Placeholder,
) -> Result<Completion<'a>> {
    let (device, gradient) = (gradient.device().clone(), gradient.to_device(&Device::Cpu)?);
    let count = gradient.elem_count();
    let fits = |kept: &CpuStorage| kept.as_slice::<T>().is_ok_and(|kept| kept.len() == count);
    let fresh = || T::to_cpu_storage_owned(bytemuck::zeroed_vec(count));
    let elements = swap(&gradient, kept.take().filter(fits).unwrap_or_else(fresh))?;
    let submitted =
        call.allreduce(Shaped::new(T::cpu_storage_data(elements)?, gradient.dims()), how);

    Ok(Box::new(move || {
        let (outcome, elements) = match submitted.and_then(Pending::wait) {
            Ok(elements) => (Ok(()), elements),
            Err(failed) => (Err(failed.error().clone()), failed.into_buffer()),
        };
        *kept = Some(swap(&gradient, T::to_cpu_storage_owned(elements.into_inner()))?);
        outcome?;
        Ok(gradient.to_device(&device)?)
    }))
}

fn length(storage: &CpuStorage) -> Option<usize> {
    match storage {
        CpuStorage::F32(elements) => Some(elements.len()),
        CpuStorage::F64(elements) => Some(elements.len()),
        CpuStorage::F16(elements) => Some(elements.len()),
        CpuStorage::BF16(elements) => Some(elements.len()),
        _ => None,
    }
}

fn swap(tensor: &Tensor, storage: CpuStorage) -> Result<CpuStorage> {
    let swap = Swap(RefCell::new(storage));
    tensor.inplace_op1(&swap)?;
    Ok(swap.0.into_inner())
}

struct Swap(RefCell<CpuStorage>);

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "halay-swap"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        std::mem::swap(storage, &mut self.0.borrow_mut());
        Ok(())
    }
}
