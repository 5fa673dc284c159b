//! NCCL's collectives, and the rules of its user guide for them. Each waits for all of its ranks,
//! so ranks that use two communicators in different orders deadlock, as they can on a GPU.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use halay_core::{DType, Op};
use halay_kernels::{Kernels, Weights};
use parking_lot::Mutex;

use super::mesh::Frame;
use super::{Comm, REMOTE_ERROR, SUCCESS, Status, is_fault};
use crate::driver::memory::access;
use crate::driver::streams::{Moment, enqueue, resolve};
use crate::{trace, violation};

const TYPES: [DType; 10] = {
    use DType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16]
};
const OPS: [Op; 5] = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Allreduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Allgather,
    Send,
    Receive,
}

/// `root` is the peer in a send or a receive.
#[derive(Clone, Copy)]
struct Call {
    kind: Kind,
    from: u64,
    to: u64,
    bytes: usize,
    dtype: DType,
    op: Op,
    root: usize,
}

type Target = (&'static Comm, usize);

thread_local! {
    static GROUP: RefCell<Option<Vec<(Call, Target)>>> = const { RefCell::new(None) };
}

/// The stream and tick of each GPU's last kernel.
static LAST_KERNELS: Mutex<BTreeMap<usize, (usize, u64)>> = Mutex::new(BTreeMap::new());

macro_rules! entry_points {
    ($($name:ident($($parameter:ident: $type:ty),*) = $kind:ident($from:expr, $to:expr, $count:expr, $dtype:expr, $op:expr, $root:expr);)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameter: $type,)* comm: &'static Comm, stream: usize) -> Status {
            let (dtype, op) = (TYPES[$dtype as usize], OPS[$op as usize]);
            let (bytes, root) = ($count * dtype.size(), $root as usize);
            add(Call { kind: Kind::$kind, from: $from, to: $to, bytes, dtype, op, root }, (comm, resolve(stream)))
        }
    )*};
}

entry_points! {
    ncclAllReduce(a: u64, b: u64, n: usize, t: i32, op: i32) = Allreduce(a, b, n, t, op, 0);
    ncclReduce(a: u64, b: u64, n: usize, t: i32, op: i32, root: i32) = Reduce(a, b, n, t, op, root);
    ncclReduceScatter(a: u64, b: u64, n: usize, t: i32, op: i32) = ReduceScatter(a, b, n, t, op, 0);
    ncclBroadcast(a: u64, b: u64, n: usize, t: i32, root: i32) = Broadcast(a, b, n, t, 0, root);
    ncclAllGather(a: u64, b: u64, n: usize, t: i32) = Allgather(a, b, n, t, 0, 0);
    ncclSend(a: u64, n: usize, t: i32, peer: i32) = Send(a, 0, n, t, 0, peer);
    ncclRecv(b: u64, n: usize, t: i32, peer: i32) = Receive(0, b, n, t, 0, peer);
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    if GROUP.replace(Some(Vec::new())).is_some() {
        violation("a group was left open");
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    let group = GROUP.take().unwrap_or_else(|| violation("no group is open"));
    let Some(&(_, (comm, stream))) = group.first() else { return SUCCESS };
    let calls: Vec<_> = group.into_iter().map(|(call, _)| call).collect();
    let number = comm.groups.fetch_add(1, SeqCst);
    comm.unfinished.fetch_add(1, SeqCst);
    comm.in_background(move || {
        enqueue(stream, move |moment| {
            run(comm, moment, &calls, number);
            comm.unfinished.fetch_sub(1, SeqCst);
        });
        SUCCESS
    })
}

fn add(call: Call, target @ (comm, _): Target) -> Status {
    comm.check_idle();
    let (Call { kind, from, to, bytes, root, .. }, rank) = (call, comm.mesh.rank);
    if root >= comm.mesh.size || crate::driver::current() != comm.gpu {
        violation("a root is out of range, or another GPU is current");
    }
    let (reads, writes) = call.lengths(comm);
    let in_place = match kind {
        Kind::Allgather => to + (rank * bytes) as u64 == from,
        Kind::ReduceScatter => from + (rank * bytes) as u64 == to,
        _ => from == to,
    };
    if from < to + writes as u64 && to < from + reads as u64 && reads * writes > 0 && !in_place {
        violation("buffers overlap without being in place");
    }
    trace(format_args!("{kind:?} of {bytes} bytes"));
    let add = |group: &mut Option<Vec<_>>| group.as_mut().map(|group| group.push((call, target)));
    GROUP.with_borrow_mut(add).map_or_else(|| violation("a call is outside a group"), |()| SUCCESS)
}

/// All of a group's calls proceed together.
fn run(comm: &Comm, moment: &Moment, calls: &[Call], number: usize) {
    let last = LAST_KERNELS.lock().insert(moment.gpu, (moment.stream, moment.tick()));
    if last.is_some_and(|(stream, tick)| !moment.follows(stream, tick)) {
        violation("two of NCCL's kernels on one GPU are in no certain order");
    }
    let is_cut = is_fault("network") && number == 3;
    if is_cut {
        comm.state.store(REMOTE_ERROR, SeqCst);
    }
    if is_cut || is_fault("silence") {
        return comm.mesh.hang();
    }
    calls.iter().for_each(|call| call.send(comm, moment));
    calls.iter().try_for_each(|call| call.receive(comm, moment));
}

impl Call {
    /// The bytes that this rank reads and writes.
    fn lengths(&self, comm: &Comm) -> (usize, usize) {
        let (one, all) = (self.bytes, self.bytes * comm.mesh.size);
        let on_root = if comm.mesh.rank == self.root { one } else { 0 };
        match self.kind {
            Kind::Allreduce => (one, one),
            Kind::Reduce => (one, on_root),
            Kind::ReduceScatter => (all, one),
            Kind::Broadcast => (on_root, if self.from == self.to { one - on_root } else { one }),
            Kind::Allgather => (one, all),
            Kind::Send => (one, 0),
            Kind::Receive => (0, one),
        }
    }

    /// What ranks must agree on.
    fn header(&self) -> String {
        let Call { kind, bytes, dtype, op, root, .. } = self;
        match kind {
            Kind::Send | Kind::Receive => format!("a message of {bytes} bytes of {dtype};"),
            _ => format!("{kind:?} of {bytes} bytes of {dtype} by {op} at {root};"),
        }
    }

    fn send(&self, comm: &Comm, moment: &Moment) {
        let input = access(moment, self.from, self.lengths(comm).0, false);
        let (mesh, frame) = (&comm.mesh, [self.header().as_bytes(), input].concat());
        match self.kind {
            Kind::Send => mesh.send(self.root, Frame::Message, &frame),
            Kind::Receive => mesh.send(self.root, Frame::Receipt, &frame),
            _ => (0..mesh.size).for_each(|peer| mesh.send(peer, Frame::Collective, &frame)),
        }
    }

    fn receive(&self, comm: &Comm, moment: &Moment) -> Option<()> {
        let (mesh, header) = (&comm.mesh, self.header());
        let from = |peer, kind| match mesh.receive(peer, kind)?.strip_prefix(header.as_bytes()) {
            Some(input) => Some(input.to_vec()),
            None => violation(format_args!("rank {peer} made another call than {header}")),
        };
        let inputs: Vec<_> = match self.kind {
            Kind::Send => vec![from(self.root, Frame::Receipt)?],
            Kind::Receive => vec![from(self.root, Frame::Message)?],
            _ => (0..mesh.size).map(|peer| from(peer, Frame::Collective)).collect::<Option<_>>()?,
        };
        let (result, start) = match self.kind {
            Kind::Allreduce | Kind::Reduce => (self.reduce(inputs), 0),
            Kind::ReduceScatter => (self.reduce(inputs), mesh.rank * self.bytes),
            _ => (inputs.concat(), 0),
        };
        let output = access(moment, self.to, self.lengths(comm).1, true);
        output.copy_from_slice(&result[start..][..output.len()]);
        Some(())
    }

    /// An average scales each input first, as NCCL's does.
    fn reduce(&self, mut inputs: Vec<Vec<u8>>) -> Vec<u8> {
        let (kernels, ranks, dtype) = (Kernels::new(1), inputs.len(), self.dtype);
        let op = match self.op {
            Op::Min | Op::Max if dtype.is_float() => violation("NCCL would drop a NaN"),
            Op::Average if !dtype.is_float() => violation("NCCL's sum could overflow"),
            Op::Average => {
                inputs.iter_mut().for_each(|input| kernels.scale(dtype, 1.0 / ranks as f64, input));
                Op::Sum
            }
            op => op,
        };
        let mut result = inputs.swap_remove(0);
        for input in inputs.iter().skip(is_fault("sum").into()) {
            kernels.reduce(
                dtype,
                op,
                Weights { own: 1, incoming: 1, total: 2 },
                &mut result,
                None,
                input,
            );
        }
        result
    }
}
