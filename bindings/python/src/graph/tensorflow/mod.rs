//! TensorFlow's two operations: `HalayCollective`, and `HalayQuery` for a number that Python knows.

mod api;
mod callback;
mod frame;
mod pool;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;

use halay_cuda::Device;
use halay_runtime::call::Position;
use pyo3::prelude::*;

use self::api::{Context, Definition, Kernel};
use self::frame::{KernelFrame, set_numbers};
use super::matching::{Caller, matched};
use super::plan::{Frame, Plan, Prepared};
use super::sets::{self, Members};
use super::{status_of, task};
use crate::borrow::Borrower;
use crate::failure::{raise, refuse};
use crate::group::Name;
use crate::handle::Handle;

/// `counts` has, for each tensor of an allgather or alltoall, the rows that came from each rank.
const COLLECTIVE: Definition = Definition {
    name: c"HalayCollective",
    attributes: &[c"T: list(type)"],
    inputs: &[c"caller: int64", c"splits: int64", c"inputs: T"],
    outputs: &[c"outputs: T", c"counts: int32"],
};
const QUERY: Definition =
    Definition { name: c"HalayQuery", attributes: &[], inputs: &[], outputs: &[c"answer: int32"] };

#[derive(Clone)]
struct CollectiveKernel<const ON_GPU: bool> {
    plan: Arc<halay::Result<Plan>>,
    forwards: Arc<AtomicBool>,
}

#[derive(Clone)]
struct QueryKernel(Arc<[u8]>);

/// `library` is the path of `libtensorflow_framework`.
#[pyfunction]
pub fn register_with_tensorflow(
    library: PathBuf,
    version: (u32, u32),
    has_cuda: bool,
) -> PyResult<()> {
    let register = || -> halay::Result<()> {
        if api::load(&library, version)? {
            QUERY.register()?;
            QUERY.add_kernel::<QueryKernel>(c"CPU", &[])?;
            COLLECTIVE.register()?;
            COLLECTIVE.add_kernel::<CollectiveKernel<false>>(c"CPU", &[])?;
            if has_cuda {
                let on_host = [c"caller", c"splits", c"counts"];
                COLLECTIVE.add_kernel::<CollectiveKernel<true>>(c"GPU", &on_host)?;
            }
        }
        Ok(())
    };
    register().map_err(raise)
}

impl<const ON_GPU: bool> Kernel for CollectiveKernel<ON_GPU> {
    fn new(plan: &[u8]) -> Self {
        let plan = Plan::parse(plan);
        // Python holds the inputs of an eager call.
        let forwards = plan.as_ref().is_ok_and(|plan| !plan.is_eager);
        CollectiveKernel { plan: plan.into(), forwards: Arc::new(forwards.into()) }
    }

    fn compute(self, context: Context) {
        let CollectiveKernel { plan, forwards } = self;
        let gpu = match ON_GPU.then(|| Device::open(Device::current_number()?)).transpose() {
            Ok(gpu) => gpu,
            Err(error) => return context.fail(status_of(raise(error))),
        };
        let frame = Arc::new(KernelFrame { context: Some(context).into(), gpu, forwards });
        let is_eager = plan.as_ref().as_ref().is_ok_and(|plan| plan.is_eager);
        let own = frame.clone();
        let run = async move {
            let outcome = match &*plan {
                Ok(plan) => run(plan, &own, is_eager || ON_GPU).await,
                Err(error) => Err(raise(error.clone())),
            };
            finish(own.context.lock().take(), outcome);
        };
        // Waiting for a GPU must not hold one of the graph's threads.
        if !ON_GPU || is_eager {
            task::spawn(run);
        } else if let Err(error) = builder().spawn(|| task::spawn(run)) {
            finish(frame.context.lock().take(), Err(error.into()));
        }
    }
}

/// If it `blocks`, it waits on this thread.
async fn run(plan: &Plan, frame: &Arc<KernelFrame>, blocks: bool) -> PyResult<()> {
    let (members, (_, caller)) = (sets::find(&plan.ranks)?, frame.numbers(0).map_err(raise)?);
    let call = |name| call(plan, &members, frame, name, blocks);
    match (caller.first().and_then(|&number| plan.full_name(number)), &caller[..]) {
        (Some(name), _) if plan.is_eager => call(Name(name, None)).await,
        (Some(name), &[_, thread, is_shared]) => {
            let caller = Caller { thread, is_shared, refusals: plan.refusals };
            matched(&members, &name, caller, blocks, call(Name(name.clone(), None))).await
        }
        (None, &[number, thread, site, refusals, is_at_refused_site]) => {
            let [thread, site, refusals] = [thread, site, refusals].map(i64::cast_unsigned);
            let is_at_refused_site = is_at_refused_site != 0;
            let position = Position { thread, site, refusals, is_at_refused_site };
            call(Name::numbered(number.cast_unsigned(), position)).await
        }
        _ => refuse("this operation was not made by halay.tensorflow"),
    }
}

async fn call(
    plan: &Plan,
    members: &Members,
    frame: &Arc<KernelFrame>,
    name: Name,
    blocks: bool,
) -> PyResult<()> {
    let splits = plan.has_splits.then(|| splits_of(frame)).transpose()?;
    let Prepared { collective, how, batches } = plan.prepare(members, frame, splits)?;
    frame.wait_for_gpu().map_err(raise)?;
    let (borrower, matching) = (Borrower::ordered(0), |index, count| name.matching(index, count));
    let handle =
        Handle::submit(&members.set, (collective, how), batches, borrower, true, matching)?;
    let outputs = if blocks { handle.block() } else { handle.await_on_host().await };
    let finish = |outputs: Vec<crate::output::Output>| {
        if frame.gpu.is_some() {
            members.set.synchronize_device()?;
        }
        let rows = outputs.iter().flat_map(|output| &output.rows);
        let counts = Vec::from_iter(rows.map(|&rows| rows.try_into().unwrap_or(i32::MAX)));
        let index = frame.count();
        frame.with(|context| set_numbers(context, index, &[counts.len()], &counts))
    };
    outputs.and_then(finish).map_err(raise)
}

fn splits_of(frame: &KernelFrame) -> PyResult<Vec<usize>> {
    let (dimensions, splits) = frame.numbers(1).map_err(raise)?;
    match splits.iter().map(|&rows| rows.try_into().ok()).collect() {
        Some(rows) if dimensions == 1 => Ok(rows),
        _ => refuse(format!("splits is {splits:?}; give a count of rows for each rank")),
    }
}

impl Kernel for QueryKernel {
    fn new(plan: &[u8]) -> Self {
        QueryKernel(plan.into())
    }

    /// A join blocks, so it gets a thread.
    fn compute(self, context: Context) {
        let context = Arc::new(parking_lot::Mutex::new(Some(context)));
        let own = context.clone();
        let answer = move || {
            let answer = Python::try_attach(|py| {
                let layout = py.import("halay.tensorflow._layout")?;
                layout.call_method1("answer", (&*self.0,))?.extract()
            });
            let Some(context) = own.lock().take() else { return };
            let answer = answer.unwrap_or_else(|| refuse("Python is exiting"));
            let outcome = answer.and_then(|it| set_numbers(&context, 0, &[], &[it]).map_err(raise));
            finish(Some(context), outcome);
        };
        if let Err(error) = builder().spawn(answer) {
            finish(context.lock().take(), Err(error.into()));
        }
    }
}

fn builder() -> thread::Builder {
    thread::Builder::new().name("halay-tensorflow".into())
}

fn finish(context: Option<Context>, outcome: PyResult<()>) {
    if let (Some(context), Err(error)) = (context, outcome) {
        context.fail(status_of(error));
    }
}
