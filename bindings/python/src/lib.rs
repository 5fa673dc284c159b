//! `halay._native`: Halay's calls on any framework's tensors. `_native.pyi` describes it.

mod allocation;
mod batch;
mod borrow;
mod compression;
mod direct;
mod dlpack;
mod failure;
mod graph;
mod group;
mod handle;
mod hold;
mod member;
mod ordered;
mod output;
mod ps;
mod signals;
mod stack;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<borrow::ReadLoan>()?;
    module.add_class::<compression::Residual>()?;
    module.add_class::<direct::DirectCall>()?;
    module.add_class::<failure::Failure>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<hold::StorageHolder>()?;
    module.add_class::<ordered::OrderedGroup>()?;
    module.add("Overlap", module.py().get_type::<borrow::Overlap>())?;
    module.add_class::<member::Member>()?;
    module.add_class::<member::World>()?;
    module.add_class::<ps::ParameterServer>()?;
    module.add_function(wrap_pyfunction!(graph::sets::publish_leader, module)?)?;
    module.add_function(wrap_pyfunction!(graph::sets::publish_set, module)?)?;
    module.add_function(wrap_pyfunction!(graph::tensorflow::register_with_tensorflow, module)?)?;
    module.add_function(wrap_pyfunction!(graph::xla::xla_handlers, module)?)?;
    module.add_class::<output::Output>()
}
