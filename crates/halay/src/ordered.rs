//! Ordered calls. They run on the caller's thread, with no negotiation.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use halay_core::{RankSet, Region, Result};
use halay_engine::Request;
use halay_transport::{Doorbell, Progress, sleep};
use parking_lot::Mutex;

use crate::context::{Context, Traffic};
use crate::runner::{Runner, Shape};
use crate::signature::{Kind, Signature};
use crate::vigil::{Finished, Vigil};

pub struct Ordered {
    /// Threads that call at once take turns.
    runner: Mutex<Runner>,
    /// Written under the runner's lock.
    completed: AtomicU64,
    doorbell: Arc<Doorbell>,
}

impl Ordered {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Ordered {
            runner: Runner::new(context, Traffic::Ordered).into(),
            completed: AtomicU64::new(0),
            doorbell: context.session.doorbell()?,
        })
    }

    pub fn completed(&self) -> u64 {
        self.completed.load(Ordering::Relaxed)
    }

    pub fn call(
        &self,
        context: &Context,
        kind: Kind,
        request: Request,
        root: usize,
        region: Region,
    ) -> Result<()> {
        let mut token = [0u8];
        let (shape, region) = match (kind, region.bytes()) {
            // With no data to depend on, a token still lets every rank learn of a mismatch.
            (Kind::Barrier, _) | (_, 0) => (Shape::Barrier, Region::in_place(&mut token)),
            (Kind::Broadcast, bytes) => {
                (Shape::Broadcast(context.model.broadcast(bytes), root), region)
            }
            (_, bytes) => (
                Shape::Allreduce(context.ordered_algorithm(request.dtype, request.op, bytes)),
                region,
            ),
        };

        let mut runner = self.runner.lock();
        let completed = self.completed();
        let signature =
            Signature { sequence: (completed + 1) as u32, kind, request, root: root as u16 };
        context.check_open().map_err(|error| error.during(signature))?;
        match self.run(context, &mut runner, shape, signature, &mut [region]) {
            Ok(()) => {
                self.completed.store(completed + 1, Ordering::Relaxed);
                Ok(())
            }
            Err(error) => {
                context.refuse_calls(&error);
                runner.close();
                Err(error.during(signature))
            }
        }
    }

    /// Waits for a call in progress, runs `farewell`, and only then closes the links.
    pub fn close(&self, farewell: impl FnOnce()) {
        let mut runner = self.runner.lock();
        farewell();
        runner.close();
    }

    #[inline]
    fn run(
        &self,
        context: &Context,
        runner: &mut Runner,
        shape: Shape,
        signature: Signature,
        regions: &mut [Region],
    ) -> Result<()> {
        let finished = Finished::OrderedCalls(self.completed());
        let mut vigil = Vigil::new(context, context.pacer);
        runner.start(context, shape, signature, regions);
        loop {
            match runner.advance(context, regions) {
                Ok(Progress::Done) => return Ok(()),
                Ok(Progress::Moved) => vigil.reset(),
                Ok(Progress::Blocked) => {
                    if let Some(idle) = vigil.pause() {
                        self.sleep(&mut vigil, runner, idle, signature, finished)?;
                    }
                }
                Err(fault) => {
                    return Err(vigil.explain(fault, signature, finished, &self.doorbell));
                }
            }
        }
    }

    #[cold]
    fn sleep(
        &self,
        vigil: &mut Vigil,
        runner: &mut Runner,
        idle: Duration,
        signature: Signature,
        finished: Finished,
    ) -> Result<()> {
        let channel = runner.blocked_on();
        let limit = vigil.allow_sleep(idle, finished, || {
            let peers: RankSet = channel.watched_peers().collect();
            format!("for {peers} in {signature}; check that every rank makes this call")
        })?;
        sleep(&mut [channel], &self.doorbell, limit);
        Ok(())
    }
}
