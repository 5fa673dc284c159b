//! NCCL's collectives, and the rules of its user guide for them. Each waits for all of its ranks,
//! so ranks that use two communicators in different orders deadlock, as they can on a GPU.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use halay_core::{DType, Op};
use halay_kernels::{Kernels, Weights};
use parking_lot::Mutex;

use super::mesh::Frame;
use super::{Comm, REMOTE_ERROR, SUCCESS, Status, is_on};
use crate::driver::memory::access;
use crate::driver::streams::{Moment, enqueue, resolve};
use crate::probes::{Count, await_release, is_idle};
use crate::{is_fault, trace, violation};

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
    static GROUP: RefCell<Vec<(Call, Target)>> = const { RefCell::new(Vec::new()) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// The stream and tick of each GPU's last kernel.
static LAST_KERNELS: Mutex<BTreeMap<usize, (usize, u64)>> = Mutex::new(BTreeMap::new());

static LAUNCHES: AtomicU64 = AtomicU64::new(0);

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
    ncclBcast(a: u64, n: usize, t: i32, root: i32) = Broadcast(a, a, n, t, 0, root);
    ncclAllGather(a: u64, b: u64, n: usize, t: i32) = Allgather(a, b, n, t, 0, 0);
    ncclSend(a: u64, n: usize, t: i32, peer: i32) = Send(a, 0, n, t, 0, peer);
    ncclRecv(b: u64, n: usize, t: i32, peer: i32) = Receive(0, b, n, t, 0, peer);
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    if DEPTH.replace(DEPTH.get() + 1) > 0 && !is_on("DOUBLE_PEER") {
        violation("a group was left open");
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    DEPTH.set(DEPTH.get().checked_sub(1).unwrap_or_else(|| violation("no group is open")));
    let group = if DEPTH.get() == 0 { GROUP.take() } else { Vec::new() };
    let Some(&(_, (comm, stream))) = group.first().filter(|_| !is_idle()) else { return SUCCESS };
    let calls: Vec<_> = group.into_iter().map(|(call, _)| call).collect();
    let number = comm.groups.fetch_add(1, SeqCst);
    comm.in_background(move || {
        let launch = LAUNCHES.fetch_add(1, SeqCst);
        enqueue(stream, move |moment| {
            // A communicator's kernels take turns, whatever their streams.
            wait_until(|| comm.ended.load(SeqCst) == number);
            begin(moment, launch);
            run(comm, moment, &calls, number);
            Count::RunningNcclKernels.cell().fetch_sub(1, SeqCst);
            comm.ended.fetch_add(1, SeqCst);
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
    GROUP.with_borrow_mut(|group| group.push((call, target)));
    match DEPTH.get() {
        0 if comm.is_blocking => ncclGroupStart() | ncclGroupEnd(),
        0 => violation("a call is outside a group"),
        _ => SUCCESS,
    }
}

fn wait_until(is_time: impl Fn() -> bool) {
    while !is_time() {
        thread::sleep(Duration::from_micros(100));
    }
}

fn begin(moment: &Moment, launch: u64) {
    if is_on("NCCL_LAUNCH_ORDER_IMPLICIT") {
        wait_until(|| Count::NcclKernels.cell().load(SeqCst) >= launch);
    } else if let Some((stream, tick)) =
        LAST_KERNELS.lock().insert(moment.gpu, (moment.stream, moment.tick()))
        && !moment.follows(stream, tick)
        && !is_on("DOUBLE_PEER")
    {
        violation("two of NCCL's kernels on one GPU are in no certain order");
    }
    Count::RunningNcclKernels.add();
    Count::NcclKernels.add();
}

/// All of a group's calls proceed together.
fn run(comm: &Comm, moment: &Moment, calls: &[Call], number: usize) {
    let is_cut = is_fault("network") && number == 3;
    if is_cut {
        comm.state.store(REMOTE_ERROR, SeqCst);
    }
    if is_cut || is_fault("silence") {
        return comm.mesh.hang();
    }
    calls.iter().for_each(|call| call.send(comm, moment));
    await_release();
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

    fn reduce(&self, mut inputs: Vec<Vec<u8>>) -> Vec<u8> {
        let (kernels, dtype) = (Kernels::new(1), self.dtype);
        let op = match self.op {
            Op::Min | Op::Max if dtype.is_float() && inputs.len() > 1 => {
                violation("NCCL would drop a NaN")
            }
            Op::Average if !is_on("DOUBLE_PEER") => violation("NVSwitch cannot reduce ncclAvg"),
            Op::Average => {
                let factor = 1.0 / inputs.len() as f64;
                inputs.iter_mut().for_each(|input| kernels.scale(dtype, factor, input));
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
