//! NCCL's entry points for communicators. Only non-blocking ones are accepted, since a blocking
//! one cannot be aborted.

mod calls;
mod mesh;
mod threads;

use std::env;
use std::ffi::c_char;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use self::mesh::Mesh;
use crate::driver::streams::dawdle;
use crate::driver::{card_of, current};
use crate::{is_fault, setting, trace, violation};

type Status = i32;
const SUCCESS: Status = 0;
const SYSTEM_ERROR: Status = 2;
const INVALID_ARGUMENT: Status = 4;
const INVALID_USAGE: Status = 5;
const REMOTE_ERROR: Status = 6;
const IN_PROGRESS: Status = 7;

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u64; 16]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

/// It is never freed, so that a use after its end can be seen.
struct Comm {
    gpu: usize,
    is_blocking: bool,
    mesh: Mesh,
    state: AtomicI32,
    has_ended: AtomicBool,
    /// How many groups it has been given, and how many the GPU has finished.
    groups: AtomicUsize,
    ended: AtomicUsize,
}

fn version() -> usize {
    static VERSION: LazyLock<usize> = LazyLock::new(|| setting("DOUBLE_NCCL", 22_703));
    *VERSION
}

fn is_on(name: &str) -> bool {
    env::var(name).is_ok_and(|text| text == "1")
}

/// What NCCL takes for one GPU.
fn identity(gpu: usize) -> u64 {
    let host = env::var("NCCL_HOSTID").unwrap_or_else(|_| setting("DOUBLE_HOST", 0).to_string());
    BuildHasherDefault::<DefaultHasher>::new().hash_one((host, card_of(gpu)))
}

impl Comm {
    fn check_alive(&self) {
        if self.has_ended.load(SeqCst) {
            violation("a communicator is used after its end");
        }
    }

    fn check_idle(&self) {
        self.check_alive();
        if self.state.load(SeqCst) == IN_PROGRESS {
            violation("a communicator is used while it is in progress");
        }
    }

    /// Does `work` a little later, on a thread of NCCL's own.
    fn in_background(&'static self, work: impl FnOnce() -> Status + Send + 'static) -> Status {
        if self.is_blocking {
            return work();
        }
        threads::note_call(self);
        self.state.store(IN_PROGRESS, SeqCst);
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(if is_fault("slow") { 5 } else { 0 }));
            dawdle();
            let _ = self.state.compare_exchange(IN_PROGRESS, work(), SeqCst, SeqCst);
        });
        IN_PROGRESS
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(code: &mut i32) -> Status {
    *code = version() as i32;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    match status {
        SYSTEM_ERROR => c"a system error",
        REMOTE_ERROR => c"a remote error",
        _ => c"invalid usage",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    c"as the double was told".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut Id) -> Status {
    id.0.fill_with(|| fastrand::u64(..));
    id.0[0] = std::process::id().into();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    made: *mut &'static Comm,
    size: i32,
    id: Id,
    rank: i32,
    config: &Config,
) -> Status {
    if config.magic != 0xcafe_beef
        || config.size < size_of::<Config>()
        || !(0..size).contains(&rank)
    {
        return INVALID_ARGUMENT;
    }
    let is_blocking = config.version < 21_400 || config.blocking != 0;
    if is_blocking && !is_on("DOUBLE_PEER") {
        violation("a communicator is blocking");
    }
    let names = ["NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_DISABLE"];
    trace(format_args!("communicator of {size} with {:?}", names.map(|name| env::var(name).ok())));
    let comm = &*Box::leak(Box::new(Comm {
        gpu: current(),
        is_blocking,
        mesh: Mesh::new(rank as usize, size as usize),
        state: SUCCESS.into(),
        has_ended: false.into(),
        groups: 0.into(),
        ended: 0.into(),
    }));
    unsafe { made.write(comm) };
    comm.in_background(move || {
        let name = id.0.iter().fold(0u64, |hash, word| hash.rotate_left(7) ^ word);
        let (own, may_share) =
            (identity(comm.gpu), version() >= 23_000 && is_on("NCCL_MULTI_RANK_GPU_ENABLE"));
        match comm.mesh.connect(name, own) {
            _ if is_fault("start") => SYSTEM_ERROR,
            Some(gpus) if may_share || gpus.iter().filter(|&&gpu| gpu == own).count() == 1 => {
                SUCCESS
            }
            _ => INVALID_USAGE,
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: &Comm, state: &mut Status) -> Status {
    comm.check_alive();
    *state = comm.state.load(SeqCst);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: &'static Comm) -> Status {
    comm.check_idle();
    comm.in_background(|| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: &Comm) -> Status {
    comm.check_idle();
    if comm.ended.load(SeqCst) < comm.groups.load(SeqCst) {
        violation("a communicator is destroyed before its kernels are done");
    }
    trace("destroy");
    comm.has_ended.store(true, SeqCst);
    comm.mesh.abort();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: &Comm) -> Status {
    comm.check_alive();
    trace("abort");
    while is_fault("abort") {
        thread::park();
    }
    comm.has_ended.store(true, SeqCst);
    comm.mesh.abort();
    while comm.state.load(SeqCst) == IN_PROGRESS {
        thread::yield_now();
    }
    SUCCESS
}
