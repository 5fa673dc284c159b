//! Telling a user how an allreduce would travel, and why.

use std::fmt;

use halay_core::{Algorithm, DType, Op};

use crate::context::Context;

/// The algorithm and transport that an allreduce takes. It prints the reason for them.
///
/// ```
/// use halay::{DType, Op};
///
/// halay::testing::run(3, |world| {
///     assert_eq!(world.route(DType::F32, Op::Sum, 1000).transport(), "shm");
///     assert_eq!(world.named_route(DType::F32, Op::Sum).algorithm(), "circulant");
/// });
/// ```
#[derive(Clone, Debug)]
pub struct Route {
    algorithm: &'static str,
    transport: String,
    reason: String,
}

impl Route {
    /// The algorithm, as `HALAY_ALGO` names it. `auto` means that it varies with the size.
    pub fn algorithm(&self) -> &str {
        self.algorithm
    }

    /// What carries the data: `shm`, `verbs`, `tcp`, several as in `shm+tcp`, the name of the
    /// program's own transport, or `none` for a single rank. It is the same for all of a job's sets,
    /// except that GPU buffers may go by `nccl`.
    pub fn transport(&self) -> &str {
        &self.transport
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}: {}", self.algorithm, self.transport, self.reason)
    }
}

pub fn ordered(context: &Context, dtype: DType, op: Op, bytes: usize) -> Route {
    let reason = format!("the cost model predicts {}", context.model.explain(dtype, op, bytes));
    unless_forced(context, Some(context.model.allreduce(dtype, op, bytes)), reason)
}

pub fn named(context: &Context, dtype: DType, op: Op) -> Route {
    let algorithm = context.model.named_allreduce(dtype, op);
    let reason = match algorithm {
        Some(_) => "one algorithm for all named tensors keeps fusion from changing their bits",
        None => "all algorithms sum alike on so few ranks, so each batch takes the fastest",
    };
    unless_forced(context, algorithm, reason.into())
}

/// That of GPU buffers, which go through the CPU's transports unless `by_nccl`.
pub fn on_gpu(context: &Context, dtype: DType, op: Op, by_nccl: bool) -> Route {
    match by_nccl {
        true => {
            let reason = "NCCL chooses its own algorithm and links".into();
            Route { algorithm: "auto", transport: "nccl".into(), reason }
        }
        false => named(context, dtype, op),
    }
}

fn unless_forced(context: &Context, unforced: Option<Algorithm>, reason: String) -> Route {
    let forced = context.job.settings.algorithm;
    let own = context.job.settings.own_transport.clone();
    Route {
        algorithm: forced.or(unforced).map_or("auto", Algorithm::name),
        transport: own.unwrap_or_else(|| context.job.session.topology().transports()),
        reason: if forced.is_some() { "HALAY_ALGO is set".into() } else { reason },
    }
}
