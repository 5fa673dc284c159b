//! Joining a job, and going from one of its worlds to the next.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use halay::{Builder, Error, ErrorKind, elastic};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::failure::{Failure, raise};
use crate::group::Group;
use crate::output::Output;
use crate::signals::run_aside;

/// Python keeps and spreads the commits itself.
#[pyclass(frozen, module = "halay._native")]
pub struct Member(Arc<Mutex<elastic::Member>>);

#[pyclass(frozen, module = "halay._native")]
pub struct World(pub halay::World);

struct Rendezvous {
    place: (usize, usize),
    /// Shares rank 0's ticket.
    share: Py<PyAny>,
    is_open_store: bool,
    is_on_one_host: bool,
}

impl halay::Rendezvous for Rendezvous {
    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn share(&self, ticket: Option<&str>) -> io::Result<String> {
        Python::attach(|py| self.share.call1(py, (ticket,))?.extract(py))
            .map_err(|error: PyErr| io::Error::other(error.to_string()))
    }

    fn is_open_store(&self) -> bool {
        self.is_open_store
    }

    fn is_on_one_host(&self) -> bool {
        self.is_on_one_host
    }
}

#[pymethods]
impl Member {
    #[new]
    #[pyo3(signature = (rendezvous=None, *, is_open_store=false, is_on_one_host=false))]
    fn new(
        py: Python<'_>,
        rendezvous: Option<(usize, usize, Py<PyAny>)>,
        is_open_store: bool,
        is_on_one_host: bool,
    ) -> PyResult<Self> {
        let rendezvous = rendezvous.map(|(rank, size, share)| Rendezvous {
            place: (rank, size),
            share,
            is_open_store,
            is_on_one_host,
        });
        let builder = rendezvous.into_iter().fold(Builder::new(), Builder::rendezvous);
        crate::stack::add_to_records(py)?;
        let member = run_aside(py, || elastic::Member::join(builder))?;
        Ok(Member(Arc::new(Mutex::new(member))))
    }

    fn world(&self, py: Python<'_>) -> World {
        World(py.detach(|| self.0.lock().world().clone()))
    }

    fn is_elastic(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.lock().is_elastic())
    }

    /// The rank with the newest commit, and whether this one holds that already.
    fn begin_sync(&self, py: Python<'_>) -> PyResult<(usize, bool)> {
        self.with(py, |member| member.begin_sync().map(|newest| (newest.source, newest.is_held)))
    }

    fn end_sync(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().end_sync());
    }

    fn note_commit(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().note_commit());
    }

    fn note_lost_commit(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().note_lost_commit());
    }

    fn have_hosts_changed(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, |member| match member.check_hosts() {
            Err(error) if error.kind() == ErrorKind::HostsUpdated => Ok(true),
            outcome => outcome.map(|()| false),
        })
    }

    /// With no `cause`, the hosts have changed.
    fn regroup(&self, py: Python<'_>, cause: Option<PyRef<'_, Failure>>) -> PyResult<()> {
        let planned =
            || Error::new(ErrorKind::HostsUpdated, "this job is not elastic; see --min-np");
        let cause = cause.map_or_else(planned, |cause| cause.0.clone());
        self.with(py, |member| member.change_group(cause))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, elastic::Member::finish)
    }
}

impl Member {
    fn with<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut elastic::Member) -> halay::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let member = self.0.clone();
        run_aside(py, move || call(&mut member.lock()))
    }
}

#[pymethods]
impl World {
    #[getter]
    fn hosts(&self) -> Vec<usize> {
        (0..self.0.size()).filter_map(|rank| self.0.host_of(rank)).collect()
    }

    fn everyone(&self) -> Group {
        Group(self.0.as_ref().clone())
    }

    fn process_set(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Option<Group>> {
        let world = self.0.clone();
        Ok(run_aside(py, move || world.as_ref().subset(&ranks))?.map(Group))
    }

    fn alloc(&self, py: Python<'_>, bytes: usize) -> PyResult<Output> {
        py.detach(|| self.0.alloc(bytes)).map(Output::of_bytes).map_err(raise)
    }

    fn start_timeline(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.start_timeline(path)).map_err(raise)
    }

    fn stop_timeline(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.stop_timeline()).map_err(raise)
    }

    fn abort(&self, cause: Bound<'_, PyString>) {
        self.0.abort(cause.to_string_lossy());
    }

    fn shutdown(&self, py: Python<'_>) {
        py.detach(|| self.0.shutdown());
    }
}
