//! cudarc's slices as buffers.
//!
//! A slice must belong to its GPU's primary context. It may be dropped as soon as its call returns,
//! because cudarc frees in stream order. An output that a call allocates is a `CudaSlice` on the
//! same stream.
#![allow(unsafe_code)]

use std::sync::Arc;

use halay_core::{Element, Error, ErrorKind, Result};
use halay_cuda::Device;
use halay_cuda::cudarc::driver::sys::CUresult;
use halay_cuda::cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use crate::raw::bytes_in;
use crate::{Buffer, BufferMut, Raw};
use halay_runtime::call::invalid;

/// Asking cudarc for the address has made `stream` wait for the slice's users on other streams.
fn describe<T: Element>(
    stream: &CudaStream,
    count: usize,
    (address, on_drop): (u64, SyncOnDrop),
) -> Result<Raw> {
    let context = stream.context();
    if !context.is_primary() {
        return Err(invalid("the slice is not in its GPU's primary context; use CudaContext::new"));
    }
    let tracker = match &on_drop {
        SyncOnDrop::Record(Some((event, _))) => Some(event.cu_event() as usize),
        _ => None,
    };
    let (device, stream) = (context.ordinal(), stream.cu_stream() as usize);
    // SAFETY: a slice holds its stream, and is freed in that stream's order.
    Ok(Raw { tracker, ..unsafe { Raw::new(address, T::DTYPE, &[count], device, stream) } })
}

fn allocate<T: Element>(stream: &Arc<CudaStream>, shape: &[usize]) -> Result<CudaSlice<T>> {
    let (bytes, number) = (bytes_in(shape, T::DTYPE)?, stream.context().ordinal());
    // SAFETY: any bytes make an element. The driver may refuse a size of zero.
    match unsafe { stream.alloc::<u8>(bytes.max(1)) } {
        // SAFETY: it is cudarc's own allocation on this stream, aligned for any type.
        Ok(slice) => Ok(unsafe { stream.upgrade_device_ptr(slice.leak(), bytes / size_of::<T>()) }),
        Err(error) if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            Err(Device::open(number)?.shortage(bytes))
        }
        Err(error) => Err(Error::new(
            ErrorKind::Device,
            format!("cannot allocate on GPU {number}: {:?}; check nvidia-smi", error.0),
        )),
    }
}

macro_rules! slices {
    (read $($slice:ty),*; write $($unique:ty),*) => {
        // SAFETY: see `describe`.
        $(unsafe impl<T: Element> Buffer for $slice {
            type Owned = CudaSlice<T>;

            unsafe fn raw(&self) -> Result<Raw> {
                let stream = DeviceSlice::stream(self);
                describe::<T>(stream, self.len(), self.device_ptr(stream))
            }

            fn allocate(&self, shape: &[usize]) -> Result<CudaSlice<T>> {
                allocate(DeviceSlice::stream(self), shape)
            }
        })*

        // SAFETY: as above, and cudarc lends one mutable view of an element at a time.
        $(unsafe impl<T: Element> BufferMut for $unique {
            unsafe fn raw_mut(&mut self) -> Result<Raw> {
                let (stream, count) = (DeviceSlice::stream(self).clone(), self.len());
                describe::<T>(&stream, count, self.device_ptr_mut(&stream))
            }
        })*
    };
}

slices!(read CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; write CudaSlice<T>, CudaViewMut<'_, T>);
