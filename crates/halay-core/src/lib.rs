//! The vocabulary that Halay's crates share: element types, operations, buffers, errors and
//! settings.
//!
//! This crate is internal to Halay and promises no stable interface. Depend on `halay`.

mod algorithm;
mod element;
mod error;
pub mod filters;
pub mod launcher_connection;
pub mod loans;
mod log;
mod op;
pub mod parameter_files;
pub mod quantisation;
mod ranks;
mod reduction;
mod region;
pub mod settings;
pub mod text;

pub use algorithm::Algorithm;
pub use element::{DType, Element};
pub use error::{Error, ErrorKind, Loss, Result};
pub use half::{bf16, f16};
pub use log::Log;
pub use op::Op;
pub use ranks::RankSet;
pub use reduction::{Compression, Reduction};
pub use region::Region;
