//! What both styles of call share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use halay_bootstrap::{Session, Topology};
use halay_core::settings::Settings;
use halay_core::{Algorithm, DType, Error, ErrorKind, Op, Result};
use halay_kernels::Kernels;
use halay_schedule::CostModel;
use halay_transport::{Channel, Pacer};

/// The channels of a world. Each has links of its own.
#[derive(Clone, Copy)]
pub enum Traffic {
    Ordered,
    Batches,
    Negotiation,
}

pub struct Context {
    pub session: Session,
    pub settings: Settings,
    pub model: CostModel,
    pub kernels: Arc<Kernels>,
    /// The start of a wait on one of the program's threads.
    pub pacer: Pacer,
    /// Why no call can begin any more.
    failure: OnceLock<Error>,
    closing: AtomicBool,
}

impl Context {
    pub fn new(session: Session, settings: Settings) -> Self {
        let topology = session.topology();
        Context {
            model: CostModel::new(topology.size(), topology.fabric(), topology.crowding()),
            kernels: Arc::new(Kernels::new(topology.core_share())),
            pacer: topology.pacer(),
            session,
            settings,
            failure: OnceLock::new(),
            closing: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn topology(&self) -> &Topology {
        self.session.topology()
    }

    pub fn channel(&self, traffic: Traffic) -> Channel {
        self.session.channel(traffic as u64)
    }

    #[inline]
    pub fn ordered_algorithm(&self, dtype: DType, op: Op, bytes: usize) -> Algorithm {
        self.settings.algorithm.unwrap_or_else(|| self.model.allreduce(dtype, op, bytes))
    }

    pub fn named_algorithm(&self, dtype: DType, op: Op, bytes: usize) -> Algorithm {
        let fixed = self.settings.algorithm.or(self.model.named_allreduce(dtype, op));
        fixed.unwrap_or_else(|| self.model.allreduce(dtype, op, bytes))
    }

    /// Whether a call may begin.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Makes every later call fail with `error`, unless an earlier one has that place.
    pub fn refuse_calls(&self, error: &Error) {
        self.failure.get_or_init(|| error.clone());
    }

    /// Bars new calls, and tells those in progress to finish soon or fail.
    pub fn begin_closing(&self) {
        self.refuse_calls(&shut_down());
        self.closing.store(true, Ordering::SeqCst);
        self.session.wake_sleepers();
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(Ordering::SeqCst)
    }
}

pub fn shut_down() -> Error {
    Error::new(ErrorKind::ShutDown, "this rank's world was shut down; call init for a new one")
}
