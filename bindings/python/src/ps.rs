//! The parameter server, on float32 tensors in host memory.

use std::sync::Arc;

use halay::{Error, ErrorKind};
use halay_ps::{Mode, Plan, Role, Servers, Worker};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::borrow::Borrower;
use crate::failure::refuse;
use crate::member::World;
use crate::signals::run_aside;
use crate::tensor::{F32Tensor, Tensor};

type Objects<'py> = Vec<Bound<'py, PyAny>>;

/// A rank's role, until it has finished. A call that Ctrl-C interrupts goes on, and keeps the lock.
#[pyclass(frozen, module = "halay._native")]
pub struct ParameterServer {
    role: Arc<Mutex<Option<Role>>>,
    /// A worker's index, and the number of workers.
    #[pyo3(get)]
    place: Option<(usize, usize)>,
}

/// The learning rate, the momentum, whether it is synchronous, and the bound on staleness.
#[derive(FromPyObject)]
struct Rule(f32, f32, bool, Option<u32>);

#[pymethods]
impl ParameterServer {
    #[new]
    fn new(
        py: Python<'_>,
        world: &World,
        variables: Objects<'_>,
        rule: Rule,
        servers: Option<usize>,
        is_shared: bool,
    ) -> PyResult<Self> {
        let Rule(learning_rate, momentum, is_synchronous, staleness) = rule;
        let unbounded = if is_synchronous { Mode::Synchronous } else { Mode::Asynchronous };
        let count = if is_shared { Servers::Shared } else { Servers::Dedicated };
        let plan = Plan::new(learning_rate)
            .momentum(momentum)
            .mode(staleness.map_or(unbounded, Mode::Bounded))
            .servers(servers.map_or(Servers::Auto, count));
        let (world, [_, mut values]) = (world.0.clone(), borrow(&[], &variables)?);
        let role = run_aside(py, move || plan.start(&world, &mut values))?;
        let place = match &role {
            Role::Worker(worker) => Some((worker.index(), worker.workers())),
            Role::Server(_) => None,
        };
        Ok(ParameterServer { role: Arc::new(Mutex::new(Some(role))), place })
    }

    /// Pushes and pulls whichever is given, and returns the count of updates.
    fn exchange(
        &self,
        py: Python<'_>,
        gradients: Option<Objects<'_>>,
        values: Option<Objects<'_>>,
        learning_rate: f32,
    ) -> PyResult<u64> {
        let ways = (gradients.is_some(), values.is_some());
        let [gradients, mut values] =
            borrow(&gradients.unwrap_or_default(), &values.unwrap_or_default())?;
        self.with(py, move |role| {
            let Some(Role::Worker(worker)) = role else { return Err(is_over()) };
            worker.set_learning_rate(learning_rate)?;
            match ways {
                (true, true) => worker.step(&gradients, &mut values),
                (true, false) => worker.push(&gradients),
                (false, _) => worker.pull(&mut values),
            }?;
            Ok(worker.updates())
        })
    }

    fn finish(&self, py: Python<'_>, values: Option<Objects<'_>>) -> PyResult<()> {
        let values = values.map(|values| borrow(&[], &values)).transpose()?;
        self.with(py, |role| match values {
            Some([_, mut values]) => take_worker(role)?.finish_and_pull(&mut values),
            None => take_worker(role)?.finish(),
        })
    }

    /// Does nothing while a call is in progress. The world's shutdown then ends that.
    fn abort(&self, py: Python<'_>, cause: String) {
        let worker = self.role.try_lock().and_then(|mut role| take_worker(&mut role).ok());
        py.detach(|| worker.into_iter().for_each(|worker| worker.abort(&cause)));
    }

    /// The count of updates, and the ranks that were lost.
    fn wait(&self, py: Python<'_>) -> PyResult<(u64, Vec<usize>)> {
        self.with(py, |role| match role.take() {
            Some(Role::Server(server)) => server.wait().map(|report| (report.updates, report.lost)),
            _ => Err(is_over()),
        })
    }
}

impl ParameterServer {
    fn with<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Option<Role>) -> halay::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let role = self.role.clone();
        run_aside(py, move || call(&mut role.lock()))
    }
}

fn take_worker(role: &mut Option<Role>) -> halay::Result<Worker> {
    match role.take() {
        Some(Role::Worker(worker)) => Ok(worker),
        _ => Err(is_over()),
    }
}

fn is_over() -> Error {
    Error::new(ErrorKind::InvalidCall, "this rank has finished with the parameter server")
}

fn borrow<'py>(
    gradients: &[Bound<'py, PyAny>],
    values: &[Bound<'py, PyAny>],
) -> PyResult<[Vec<F32Tensor>; 2]> {
    let mut borrower = Borrower::new("of the parameter server", 0);
    let mut all = |what, objects: &[Bound<'py, PyAny>], writes| {
        let one = |(index, object): (usize, &Bound<'py, PyAny>)| {
            let floats = borrower.take(object, writes).and_then(Tensor::into_f32);
            floats.or_else(|why| refuse(format!("{what} {index}: {}", why.value(object.py()))))
        };
        objects.iter().enumerate().map(one).collect::<PyResult<Vec<_>>>()
    };
    let values = all("variable", values, true)?;
    Ok([all("gradient", gradients, false)?, values])
}
