//! Tensors of one type and place, and the named call that they make.

use halay::{DType, Element, Gathered, Op, Reduction, Submission, gpu};
use halay_core::with_element;
use pyo3::prelude::*;

use crate::failure::refuse;
use crate::handle::{Part, in_place, part};
use crate::output::Output;
use crate::tensor::{Host, Kind, Tensor};

pub struct Batch {
    kind: Kind,
    /// On a GPU, the stream.
    stream: Option<usize>,
    inputs: Vec<Tensor>,
    /// One for each input, unless the call is in place or allocates.
    outputs: Vec<Tensor>,
}

type Named<'a> = Submission<'a, 'static>;

impl Batch {
    /// Sorts tensors by type, since a named call has one. Each batch comes with its tensors' places.
    pub fn sort(
        inputs: Vec<Tensor>,
        outputs: Vec<Tensor>,
        stream: usize,
    ) -> PyResult<Vec<(Batch, Vec<usize>)>> {
        let gpu = inputs.first().and_then(|tensor| tensor.layout().gpu);
        if inputs.iter().chain(&outputs).any(|tensor| tensor.layout().gpu != gpu) {
            return refuse(
                "the tensors of one call are on different devices; make a call for each",
            );
        }
        let (mut batches, mut outputs) = (Vec::<(Batch, Vec<usize>)>::new(), outputs.into_iter());
        for (place, input) in inputs.into_iter().enumerate() {
            let (kind, output) = (input.layout().kind, outputs.next());
            if output.as_ref().is_some_and(|output| output.layout().kind != kind) {
                return refuse("an output differs from its input in type");
            }
            let index = batches.iter().position(|(batch, _)| batch.kind == kind);
            let index = index.unwrap_or_else(|| {
                let stream = gpu.map(|_| stream);
                batches.push((Batch { kind, stream, inputs: vec![], outputs: vec![] }, vec![]));
                batches.len() - 1
            });
            let (batch, places) = &mut batches[index];
            batch.inputs.push(input);
            batch.outputs.extend(output);
            places.push(place);
        }
        Ok(batches)
    }

    /// Refuses a reduction that is not for this type. No batch of a call may leave before all pass.
    pub fn check(&self, how: Reduction) -> PyResult<()> {
        let is_scaled = (how.prescale, how.postscale) != (1.0, 1.0);
        match (self.kind, how.op) {
            (Kind::Bool, op) if is_scaled || matches!(op, Op::Average | Op::Adasum) => {
                refuse("bools cannot be averaged or scaled; give op=Sum or op=Min, or cast them")
            }
            (Kind::Number(dtype), Op::Adasum) if !dtype.is_float() => refuse(format!(
                "Adasum applies only to floats, and a tensor is {dtype}; give op=Sum"
            )),
            _ => Ok(()),
        }
    }

    pub fn allreduce(self, named: Named, how: Reduction) -> PyResult<Part> {
        let Batch { kind, stream, inputs, outputs } = self;
        let how = fit(how, kind);
        match (stream, outputs.is_empty()) {
            (Some(stream), true) => {
                in_place(named.gpu().grouped_allreduce(on_gpu(inputs, stream), how))
            }
            (Some(stream), false) => {
                let pairs = on_gpu(inputs, stream).into_iter().zip(on_gpu(outputs, stream));
                in_place(named.gpu().grouped_allreduce_into(pairs.collect(), how))
            }
            (None, true) => with_element!(kind.dtype(), T => {
                in_place(named.grouped_allreduce(on_host::<T>(inputs), how))
            }),
            (None, false) => with_element!(kind.dtype(), T => {
                let pairs = on_host::<T>(inputs).into_iter().zip(on_host::<T>(outputs));
                in_place(named.grouped_allreduce_into(pairs.collect(), how))
            }),
        }
    }

    /// `place` is this rank and the number of ranks.
    pub fn reduce_scatter(
        self,
        named: Named,
        how: Reduction,
        place: (usize, usize),
    ) -> PyResult<Part> {
        let Batch { kind, stream, inputs, .. } = self;
        let how = fit(how, kind);
        match stream {
            Some(stream) => {
                let submitted = named.gpu().grouped_reduce_scatter(on_gpu(inputs, stream), how);
                part(submitted, move |done| from_gpu(kind, done))
            }
            None => with_element!(kind.dtype(), T => {
                let submitted = named.grouped_reduce_scatter(on_host::<T>(inputs), how);
                part(submitted, move |done| done.into_iter().map(|done| share(done, place)).collect())
            }),
        }
    }

    pub fn allgather(self, named: Named) -> PyResult<Part> {
        let Batch { kind, stream, inputs, .. } = self;
        match stream {
            Some(stream) => {
                let submitted = named.gpu().grouped_allgather(on_gpu(inputs, stream));
                part(submitted, move |done| from_gpu(kind, done))
            }
            None => with_element!(kind.dtype(), T => {
                let submitted = named.grouped_allgather(on_host::<T>(inputs));
                part(submitted, |done| done.into_iter().map(gathered).collect())
            }),
        }
    }
}

pub fn alltoall(
    named: Named,
    input: Tensor,
    splits: Option<&[usize]>,
    stream: usize,
) -> PyResult<Part> {
    let kind = input.layout().kind;
    match input.layout().gpu {
        Some(_) => {
            let submitted = named.gpu().alltoall(input.on_gpu(stream), splits);
            part(submitted, move |done| from_gpu(kind, vec![done]))
        }
        None => with_element!(kind.dtype(), T => {
            part(named.alltoall(input.on_host::<T>(), splits), |done| vec![gathered(done)])
        }),
    }
}

pub fn broadcast(named: Named, tensor: Tensor, root: usize, stream: usize) -> PyResult<Part> {
    match tensor.layout().gpu {
        Some(_) => in_place(named.gpu().broadcast(tensor.on_gpu(stream), root)),
        None => with_element!(tensor.layout().kind.dtype(), T => {
            in_place(named.broadcast(tensor.on_host::<T>(), root))
        }),
    }
}

/// A sum of bools is whether any is true, as in NumPy and PyTorch. Nothing but 0 or 1 may result.
fn fit(how: Reduction, kind: Kind) -> Reduction {
    match kind {
        Kind::Bool if matches!(how.op, Op::Sum | Op::Max) => Op::Max.into(),
        Kind::Bool => Op::Min.into(),
        Kind::Number(DType::F32 | DType::F16 | DType::BF16) => {
            how.prescale(in_single(how.prescale)).postscale(in_single(how.postscale))
        }
        Kind::Number(_) => how,
    }
}

/// Frameworks and Horovod round a factor before they multiply, and scripts compare the bits.
fn in_single(factor: f64) -> f64 {
    let rounded = factor as f32;
    if rounded.is_normal() { rounded.into() } else { factor }
}

fn on_host<T: Element>(tensors: Vec<Tensor>) -> Vec<Host<T>> {
    tensors.into_iter().map(Tensor::on_host).collect()
}

fn on_gpu(tensors: Vec<Tensor>, stream: usize) -> Vec<gpu::Raw> {
    tensors.into_iter().map(|tensor| tensor.on_gpu(stream)).collect()
}

fn gathered<T: Element>((input, gathered): (Host<T>, Gathered<T>)) -> Output {
    let rows = gathered.rows().to_vec();
    Output::on_host(input.layout(), rows.iter().sum(), gathered.into_vec(), rows)
}

fn share<T: Element>((input, share): (Host<T>, Vec<T>), (rank, size): (usize, usize)) -> Output {
    // The length of the share cannot tell, since a row may be empty.
    let rows = input.layout().shape.first().copied().unwrap_or(1);
    Output::on_host(
        input.layout(),
        rows / size + usize::from(rank < rows % size),
        share,
        Vec::new(),
    )
}

fn from_gpu(kind: Kind, done: Vec<(gpu::Raw, Option<gpu::Output<gpu::Raw>>)>) -> Vec<Output> {
    done.into_iter().filter_map(|(_, output)| Some(Output::on_gpu(kind, output?))).collect()
}
