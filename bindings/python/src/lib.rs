//! `halay._native`: Halay's named calls on any framework's tensors. `_native.pyi` describes it.

mod batch;
mod borrow;
mod dlpack;
mod failure;
mod group;
mod handle;
mod member;
mod output;
mod ps;
mod signals;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<borrow::ReadLoan>()?;
    module.add_class::<failure::Failure>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<member::Member>()?;
    module.add_class::<member::World>()?;
    module.add_class::<ps::ParameterServer>()?;
    module.add_class::<output::Output>()
}
