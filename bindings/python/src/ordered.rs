//! A process set's ordered calls and tagged messages, for `torch.distributed`.

use std::time::Duration;

use halay_core::settings::Settings;
use halay_runtime::call::{Collective, Kind};
use halay_runtime::context::Vocabulary;
use halay_runtime::{Envelope, Matching, Set};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::batch::{Batch, Target};
use crate::borrow::Borrower;
use crate::compression::{Codec, How};
use crate::failure::{raise, refuse};
use crate::group::{Allocator, Group, reduction};
use crate::handle::Handle;
use crate::signals;
use crate::tensor::Tensor;

#[pyclass(frozen, module = "halay._native")]
pub struct OrderedGroup {
    pub set: Set,
}

/// The bytes for each rank where this one deals them out, and those that must come from each.
type Sizes = (Option<Vec<usize>>, Option<Vec<usize>>);

#[pymethods]
impl OrderedGroup {
    #[new]
    fn new(group: &Group, label: String) -> Self {
        let _ = group.0.context().vocabulary.set(Vocabulary { set: label, name_of });
        OrderedGroup { set: group.0.clone() }
    }

    #[pyo3(signature = (kind, inputs, outputs, op, root, stream, blocks, sizes=None, allocate=None, codec=None))]
    #[expect(clippy::too_many_arguments, reason = "an object to hold them would slow every call")]
    fn start(
        &self,
        kind: usize,
        inputs: &Bound<'_, PyList>,
        outputs: Option<&Bound<'_, PyList>>,
        op: i64,
        root: usize,
        stream: usize,
        blocks: bool,
        sizes: Option<Sizes>,
        allocate: Allocator<'_>,
        codec: Codec<'_>,
    ) -> PyResult<Option<Handle>> {
        let (kind, mut borrower) = (kind_of(kind)?, Borrower::ordered(stream));
        let take = |(index, input)| {
            let is_in_place = outputs.is_none() && sizes.is_none();
            let input = borrower.take(&input, is_in_place)?;
            let output =
                outputs.map(|all| borrower.take(&all.get_item(index)?, true)).transpose()?;
            let target = target(&input, output, sizes.clone(), &allocate)?;
            Ok((input, target))
        };
        let batches = Batch::sort(inputs.iter().enumerate().map(take))?;
        let how = kind.reduces().then(|| How::new(reduction(op, 1.0, 1.0)?, codec)).transpose()?;
        let matching = |_, _| Matching::Order;
        let collective = Collective::new(kind).at(root);
        let handle =
            Handle::submit(&self.set, (collective, how), batches, borrower, blocks, matching)?;
        if blocks && (outputs.is_some() || sizes.is_none()) {
            handle.finish(inputs.py(), None)?;
            return Ok(None);
        }
        Ok(Some(handle))
    }

    #[pyo3(signature = (tensor, peer, tag, stream=0))]
    fn send(
        &self,
        tensor: Bound<'_, PyAny>,
        peer: usize,
        tag: u64,
        stream: usize,
    ) -> PyResult<Option<Handle>> {
        let envelope = Envelope { tag, peer: Some(peer) };
        let handle = self.post(Kind::Send, &tensor, envelope, stream, |_| Ok(Target::Nothing))?;
        let has_left = handle.has_left() && handle.wait_until(tensor.py(), None)?;
        Ok((!has_left).then_some(handle))
    }

    #[pyo3(signature = (tensor, peer, tag, stream=0, allocates=false))]
    fn receive(
        &self,
        tensor: Bound<'_, PyAny>,
        peer: Option<usize>,
        tag: u64,
        stream: usize,
        allocates: bool,
    ) -> PyResult<Handle> {
        self.post(Kind::Receive, &tensor, Envelope { tag, peer }, stream, |tensor| match peer {
            _ if allocates => Target::allocated(tensor, None, None),
            Some(_) => Ok(Target::InPlace),
            None => Ok(Target::FromAny(0, tensor.empty_on_gpu())),
        })
    }

    fn note_refusal(&self, kind: usize) -> PyResult<()> {
        kind_of(kind).map(|kind| self.set.note_refusal(kind))
    }

    fn wait_for_started(&self, py: Python<'_>) -> PyResult<()> {
        signals::wait(py, |patience| self.set.wait_for_started(patience).then_some(()))
    }

    fn set_timeout(&self, seconds: Option<f64>) {
        let own = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let chosen = self.set.job().settings.stall_timeout;
        let chosen = chosen.filter(|_| chosen != Settings::default().stall_timeout);
        let shorter = |own: Duration| chosen.map_or(own, |chosen| chosen.min(own));
        self.set.context().set_stall_timeout(own.map(shorter));
    }

    fn counters(&self, py: Python<'_>) -> (u64, u64) {
        let counters = py.detach(|| self.set.counters());
        (counters.ordered_calls, counters.bytes)
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.set.release()).map_err(raise)
    }
}

impl OrderedGroup {
    fn post(
        &self,
        kind: Kind,
        lent: &Bound<'_, PyAny>,
        envelope: Envelope,
        stream: usize,
        target: impl FnOnce(&Tensor) -> PyResult<Target>,
    ) -> PyResult<Handle> {
        let mut borrower = Borrower::ordered(stream);
        // PyTorch's other back ends match a message by its length alone.
        let tensor = borrower.take(lent, kind == Kind::Receive)?.into_bytes();
        let target = target(&tensor)?;
        let batches = Batch::sort([Ok((tensor, target))].into_iter())?;
        let matching = |_, _| Matching::Envelope(envelope);
        Handle::submit(&self.set, (Collective::new(kind), None), batches, borrower, false, matching)
    }
}

fn target(
    input: &Tensor,
    output: Option<Tensor>,
    sizes: Option<Sizes>,
    allocate: &Allocator<'_>,
) -> PyResult<Target> {
    let element = input.layout().element_type.dtype().size();
    let counts = |bytes: Option<Vec<usize>>| {
        bytes.map(|bytes| bytes.into_iter().map(|bytes| bytes / element).collect())
    };
    Ok(match (output, sizes) {
        (None, None) => Target::InPlace,
        (Some(output), None) => Target::Given(output),
        (None, Some((sent, _))) => Target::allocated(input, counts(sent), allocate.as_ref())?,
        (Some(output), Some((sent, expected))) => {
            Target::Uneven(counts(sent), counts(expected), output)
        }
    })
}

pub fn kind_of(number: usize) -> PyResult<Kind> {
    Kind::ALL
        .get(number)
        .map_or_else(|| refuse(format!("{number} is no kind of call")), |&kind| Ok(kind))
}

fn name_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Allreduce => "all_reduce",
        Kind::Allgather => "all_gather",
        Kind::Alltoall => "all_to_all",
        Kind::ReduceScatter => "reduce_scatter",
        Kind::Form => "new_group",
        Kind::Remove => "destroy_process_group",
        other => other.name(),
    }
}
