//! The CUDA driver and NCCL, loaded at run time.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.
//!
//! Every call makes its [`Device`]'s primary context current, so any thread may make it.

mod device;
mod driver;
mod interface;
mod memory;
pub mod nccl;
pub mod packing;
mod stream;

pub use cudarc;
pub use device::{Device, MemorySize};
pub use driver::{Driver, Version};
pub use memory::{Memory, Pinned};
pub use stream::{Event, Stream};
