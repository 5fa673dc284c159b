//! Combining a module's gradients with those of the other ranks.

use std::marker::PhantomData;

use burn::optim::GradientsParams;
use burn::tensor::{DType, TensorData};
use halay::training::adapter;
use halay::{Buffer, BufferMut, ProcessSet, Reduction, Result, Submission, bf16, f16};

use crate::parameters::Parameters;

/// Waits for a call, and gives its gradient back.
type Completion = Box<dyn FnOnce() -> Result<TensorData>>;

#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    pub prefix: String,
    pub reduction: Reduction,
}

impl Exchange {
    /// Submits all gradients, and hands them to `take` a part at a time, as they arrive.
    pub fn run(
        &self,
        ranks: &ProcessSet,
        parameters: &Parameters,
        mut gradients: GradientsParams,
        mut take: impl FnMut(&mut GradientsParams),
    ) -> Result<GradientsParams> {
        let own = parameters.values().map(|parameter| parameter.take_gradient(&mut gradients));
        let own = own.collect::<Result<Vec<_>>>()?;
        let paths = parameters.keys().map(String::as_str);
        let roll = Vec::from_iter(paths.zip(own.iter().map(Option::is_some)));
        let anywhere = adapter::roll_call(ranks, &self.prefix, &roll)?;

        let wanted = parameters.iter().zip(own).zip(anywhere).filter(|&(_, anywhere)| anywhere);
        let wanted = Vec::from_iter(wanted.map(|(((path, parameter), own), _)| {
            let zeros = || TensorData::full_dtype(parameter.shape.clone(), 0, parameter.dtype);
            (path, parameter, own.unwrap_or_else(zeros))
        }));
        let sizes = Vec::from_iter(wanted.iter().map(|(.., gradient)| gradient.bytes().len()));
        let (mut wanted, mut in_flight) = (wanted.into_iter(), Vec::new());
        for (part, range) in adapter::parts(&sizes).into_iter().enumerate() {
            let of_part = wanted.by_ref().take(range.len()).map(|(path, parameter, gradient)| {
                let call = ranks.submit(format!("{}{path}", self.prefix)).priority(-(part as i32));
                (parameter, start(call, gradient, self.reduction))
            });
            in_flight.push(Vec::from_iter(of_part));
        }

        // All are waited for even after a failure, so that their names are free for the next step.
        let (mut reduced, mut outcome) = (GradientsParams::new(), Ok(()));
        for part in in_flight {
            for (parameter, complete) in part {
                let placed =
                    complete().map(|gradient| parameter.put_gradient(&mut reduced, gradient));
                outcome = outcome.and(placed);
            }
            if outcome.is_ok() {
                take(&mut reduced);
            }
        }
        outcome.map(|()| reduced)
    }
}

fn start(call: Submission<'_, 'static>, gradient: TensorData, how: Reduction) -> Completion {
    match gradient.dtype() {
        DType::F64 => start_as::<f64>(call, gradient, how),
        DType::F16 => start_as::<f16>(call, gradient, how),
        DType::BF16 => start_as::<bf16>(call, gradient, how),
        _ => start_as::<f32>(call, gradient.convert::<f32>(), how),
    }
}

fn start_as<T: Float>(
    call: Submission<'_, 'static>,
    gradient: TensorData,
    how: Reduction,
) -> Completion {
    let submitted = call.allreduce(Elements::<T>(gradient, PhantomData), how);
    Box::new(|| Ok(submitted?.wait()?.0))
}

trait Float: halay::Element + burn::tensor::Element {}

impl<T: halay::Element + burn::tensor::Element> Float for T {}

/// Data that is not of type `T` shows no elements, which the call refuses for not fitting the shape.
struct Elements<T>(TensorData, PhantomData<T>);

impl<T: Float> Buffer for Elements<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        self.0.as_slice().unwrap_or_default()
    }

    fn shape(&self) -> Option<&[usize]> {
        Some(self.0.shape().as_slice())
    }
}

impl<T: Float> BufferMut for Elements<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        self.0.as_mut_slice().unwrap_or_default()
    }
}
