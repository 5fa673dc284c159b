//! From a call to a schedule on an executor. Both styles of call come through here.

use halay_core::{Algorithm, DType, Op, Region};
use halay_engine::Request;
use halay_schedule::{Broadcast, Schedule};
use halay_transport::{Call, Channel, Executor, Fault, Progress};

use crate::context::{Context, Traffic};
use crate::integer_mean::IntegerMean;
use crate::signature::{Kind, Signature};

/// Schedules kept at once. Only broadcasts from many roots need more.
const PLANS_KEPT: usize = 16;
/// However many blocks a step has, each moves at least this much.
const LEAST_CHUNK_BYTES: usize = 4 << 10;

/// Which schedule a call takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Allreduce(Algorithm),
    Broadcast(Broadcast, usize),
    Barrier,
}

/// Runs one call at a time on one channel.
pub struct Runner {
    executor: Executor,
    plans: Vec<Plan>,
    current: usize,
    /// While the current call is an integer average, its type and the call that sums each window.
    widened: Option<(DType, Call)>,
    mean: IntegerMean,
}

struct Plan {
    shape: Shape,
    schedule: Schedule,
    chunk_bytes: usize,
}

impl Runner {
    pub fn new(context: &Context, traffic: Traffic) -> Self {
        let executor = Executor::new(context.channel(traffic), context.kernels.clone());
        Runner {
            executor,
            plans: Vec::new(),
            current: 0,
            widened: None,
            mean: IntegerMean::default(),
        }
    }

    #[inline]
    pub fn start(
        &mut self,
        context: &Context,
        shape: Shape,
        signature: Signature,
        regions: &mut [Region],
    ) {
        let known = self.plans.iter().position(|plan| plan.shape == shape);
        self.current = known.unwrap_or_else(|| self.add_plan(context, shape));
        let Plan { schedule, chunk_bytes, .. } = &self.plans[self.current];
        let (dtype, op) = match shape {
            Shape::Allreduce(_) => (signature.request.dtype, signature.request.op),
            Shape::Broadcast(..) | Shape::Barrier => (DType::U8, Op::Max),
        };
        let may_differ = signature.kind != Kind::Batch;
        let call = Call {
            signature: signature.encode(),
            may_differ,
            dtype,
            op,
            chunk_bytes: *chunk_bytes,
        };

        self.widened = None;
        if context.topology().size() == 1 {
            for region in regions.iter_mut() {
                if let (output, Some(input)) = region.split(0..region.bytes()) {
                    context.kernels.copy(output, input);
                }
            }
        } else if op == Op::Average && !dtype.is_float() {
            let call = Call { dtype: DType::I64, op: Op::Sum, ..call };
            self.widened = Some((dtype, call));
            self.mean.rewind();
            self.mean.load(&context.kernels, dtype, regions);
            return self.executor.start(call, schedule, &self.mean.lanes());
        }
        self.executor.start(call, schedule, regions);
    }

    /// `regions` are those that [`start`](Self::start) was given.
    #[inline]
    pub fn advance(
        &mut self,
        context: &Context,
        regions: &mut [Region],
    ) -> Result<Progress, Fault> {
        let schedule = &self.plans[self.current].schedule;
        let Some((dtype, call)) = self.widened else {
            return self.executor.advance(schedule, regions);
        };

        let progress = self.executor.advance(schedule, &mut self.mean.lanes())?;
        if progress == Progress::Done {
            self.mean.store(&context.kernels, dtype, context.topology().size(), regions);
            if self.mean.load(&context.kernels, dtype, regions) {
                self.executor.start(call, schedule, &self.mean.lanes());
                return Ok(Progress::Moved);
            }
        }
        Ok(progress)
    }

    pub fn blocked_on(&mut self) -> &mut Channel {
        self.executor.blocked_on()
    }

    pub fn close(&mut self) {
        self.executor.close();
    }

    #[cold]
    fn add_plan(&mut self, context: &Context, shape: Shape) -> usize {
        let (rank, size) = (context.topology().rank(), context.topology().size());
        let schedule = match shape {
            Shape::Allreduce(algorithm) => {
                halay_schedule::allreduce(algorithm, rank, context.topology().hosts())
            }
            Shape::Broadcast(shape, root) => halay_schedule::broadcast(shape, root, rank, size),
            Shape::Barrier => halay_schedule::barrier(rank, size),
        };
        let chunk_bytes =
            LEAST_CHUNK_BYTES.max(context.model.step_bytes() / schedule.blocks_per_step);
        if self.plans.len() == PLANS_KEPT {
            self.plans.clear();
        }
        self.plans.push(Plan { shape, schedule, chunk_bytes });
        self.plans.len() - 1
    }
}

/// The request to reduce `region`, whose elements are of `dtype`.
#[inline]
pub fn request(dtype: DType, op: Op, region: &Region) -> Request {
    Request { dtype, op, count: (region.bytes() / dtype.size()) as u64 }
}
