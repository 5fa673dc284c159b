//! A module's parameters by path, with their ranks and kinds erased.

use std::collections::BTreeMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, Parameter as Trainable};
use burn::optim::GradientsParams;
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Device, Int, Shape, Tensor, TensorData};
use halay::{Error, ErrorKind, Result};

pub(crate) type Parameters = BTreeMap<String, Parameter>;

pub(crate) struct Parameter {
    pub id: ParamId,
    pub dtype: DType,
    pub shape: Shape,
    device: Device,
    read: Box<dyn Fn() -> Result<TensorData>>,
    /// Only a float has one. burn finds a gradient by its number of dimensions too.
    access: Option<GradientAccess>,
}

struct GradientAccess {
    take: fn(&mut GradientsParams, ParamId) -> Option<Result<TensorData>>,
    put: fn(&mut GradientsParams, &Parameter, TensorData),
}

pub(crate) fn survey(module: &impl Module) -> Result<Parameters> {
    let mut survey = Walk { path: Vec::new(), work: Vec::new() };
    module.visit(&mut survey);
    let mut parameters = Parameters::new();
    for (path, parameter) in survey.work {
        if parameters.insert(path.clone(), parameter).is_some() {
            let message = format!(
                "two parameters have the path {path:?}; derive Module, or have visit and map call \
                 enter_module for each field"
            );
            return Err(Error::new(ErrorKind::InvalidCall, message));
        }
    }
    Ok(parameters)
}

/// Replaces the values at these paths. Each keeps its id, its device and whether it is trained.
pub(crate) fn overwrite<M: Module>(module: M, values: BTreeMap<String, TensorData>) -> M {
    module.map(&mut Walk { path: Vec::new(), work: values })
}

impl Parameter {
    pub fn value(&self) -> Result<TensorData> {
        (self.read)()
    }

    /// On the CPU, it moves the elements out if nothing else has them.
    pub fn take_gradient(&self, from: &mut GradientsParams) -> Result<Option<TensorData>> {
        self.access.as_ref().and_then(|access| (access.take)(from, self.id)).transpose()
    }

    pub fn put_gradient(&self, to: &mut GradientsParams, gradient: TensorData) {
        if let Some(access) = &self.access {
            (access.put)(to, self, gradient);
        }
    }
}

struct Walk<T> {
    path: Vec<String>,
    work: T,
}

macro_rules! track_path {
    () => {
        fn enter_module(&mut self, name: &str, _container: &str) {
            self.path.push(name.into());
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.path.pop();
        }
    };
}

impl Walk<Vec<(String, Parameter)>> {
    fn note<const D: usize, K: Basic + 'static>(
        &mut self,
        (id, tensor): (ParamId, Tensor<D, K>),
        access: Option<GradientAccess>,
    ) {
        let (dtype, shape, device) = (tensor.dtype(), tensor.shape(), tensor.device());
        let read = Box::new(move || to_host(tensor.clone()));
        self.work.push((self.path.join("."), Parameter { id, dtype, shape, device, read, access }));
    }
}

impl ModuleVisitor for Walk<Vec<(String, Parameter)>> {
    track_path!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let access = GradientAccess {
            take: |from, id| from.remove::<D>(id).map(to_host),
            put: |to, Parameter { id, dtype, device, .. }, gradient| {
                let device = device.clone().without_autodiff();
                to.register(*id, Tensor::<D>::from_data(gradient, (&device, *dtype)));
            },
        };
        self.note((param.id, param.val()), Some(access));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.note((param.id, param.val()), None);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.note((param.id, param.val()), None);
    }
}

impl Walk<BTreeMap<String, TensorData>> {
    fn replace<const D: usize, K: Basic>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Trainable,
    {
        let Some(value) = self.work.remove(&self.path.join(".")) else { return param };
        param.map(|old| {
            let new = Tensor::from_data(value, (&old.device(), old.dtype()));
            Trainable::set_require_grad(new, Trainable::is_require_grad(&old))
        })
    }
}

impl ModuleMapper for Walk<BTreeMap<String, TensorData>> {
    track_path!();

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.replace(param)
    }
}

fn to_host<const D: usize, K: Basic>(tensor: Tensor<D, K>) -> Result<TensorData> {
    tensor.try_into_data().map_err(|cause| {
        Error::new(ErrorKind::Device, format!("burn cannot read a tensor from its device: {cause}"))
    })
}
