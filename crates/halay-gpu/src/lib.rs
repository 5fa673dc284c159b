//! The back end for NVIDIA GPUs: NCCL, or windows of host memory over the host's back end.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`, and see
//! `halay::gpu`.

mod backend;
mod buffer;
mod device_batch;
mod device_queue;
mod handover;
pub mod operands;
mod raw;
mod slices;

pub use backend::route;
pub use buffer::{Buffer, BufferMut, Output};
pub use device_queue::Gpu;
pub use halay_cuda::cudarc;
pub use raw::Raw;
