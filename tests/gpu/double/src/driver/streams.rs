//! Streams and events, and the order that they put work in.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{NOT_READY, SUCCESS, Status, current, give};
use crate::probes::{Count, is_idle};
use crate::{is_fault, violation};

/// The handles below this stand for default streams.
const FIRST_HANDLE: usize = 16;
const PER_THREAD: usize = 2;

/// A point in a stream, with how much of each stream is certain to be done by then.
#[derive(Clone, Default)]
pub struct Moment {
    pub gpu: usize,
    pub stream: usize,
    clock: Vec<u64>,
}

type Work = Box<dyn FnOnce(&Moment) + Send>;

struct Stream {
    latest: Moment,
    finished: u64,
    /// Absent once it is destroyed.
    queue: Option<Sender<(Moment, Work)>>,
    /// If it is a default stream: the thread that has it, or none for the legacy one.
    default_of: Option<Option<ThreadId>>,
}

pub struct Machine {
    streams: Vec<Stream>,
    /// With its GPU, and where it was last recorded.
    events: BTreeMap<usize, (usize, Option<Moment>)>,
    events_made: usize,
    /// What the host has seen finish.
    seen: Vec<u64>,
}

static MACHINE: Mutex<Machine> = Mutex::new(Machine {
    streams: Vec::new(),
    events: BTreeMap::new(),
    events_made: 0,
    seen: Vec::new(),
});
static ADVANCED: Condvar = Condvar::new();

impl Moment {
    pub fn tick(&self) -> u64 {
        self.clock.get(self.stream).copied().unwrap_or(0)
    }

    pub fn follows(&self, stream: usize, tick: u64) -> bool {
        self.clock.get(stream).is_some_and(|&known| known >= tick)
    }

    /// Blocks the host until the stream has got here.
    pub fn wait(&self) {
        Count::HostWaits.add();
        let mut machine = self.reached();
        merge(&mut machine.seen, &self.clock);
    }

    pub fn reached(&self) -> MutexGuard<'static, Machine> {
        let mut machine = MACHINE.lock();
        ADVANCED.wait_while(&mut machine, |all| all.streams[self.stream].finished < self.tick());
        machine
    }
}

fn merge(clock: &mut Vec<u64>, other: &[u64]) {
    clock.resize(clock.len().max(other.len()), 0);
    clock.iter_mut().zip(other).for_each(|(own, &other)| *own = other.max(*own));
}

/// What the host is certain of, as a moment.
pub fn seen_by_host() -> Moment {
    Moment { clock: MACHINE.lock().seen.clone(), ..Moment::default() }
}

/// Sometimes long, so that work which ought to wait gets its chance to run early.
pub fn dawdle() {
    match fastrand::u32(..64) {
        0 => thread::sleep(Duration::from_micros(fastrand::u64(..3000))),
        1..8 => thread::sleep(Duration::from_micros(fastrand::u64(..200))),
        _ => {}
    }
}

/// The stream that `handle` means to this thread.
pub fn resolve(handle: usize) -> usize {
    let (gpu, mut machine) = (current(), MACHINE.lock());
    let Some(index) = handle.checked_sub(FIRST_HANDLE) else {
        let default_of = Some((handle == PER_THREAD).then(|| thread::current().id()));
        let is_it = |stream: &Stream| stream.latest.gpu == gpu && stream.default_of == default_of;
        let known = machine.streams.iter().position(is_it);
        return known.unwrap_or_else(|| machine.add_stream(gpu, default_of));
    };
    match machine.streams.get(index) {
        Some(stream) if stream.queue.is_some() && stream.latest.gpu == gpu => index,
        _ => violation("a stream is destroyed, or is not of the current context"),
    }
}

pub fn enqueue(stream: usize, work: impl FnOnce(&Moment) + Send + 'static) -> Moment {
    if is_idle() {
        return Moment { gpu: current(), stream, ..Moment::default() };
    }
    let Machine { streams, seen, .. } = &mut *MACHINE.lock();
    let Stream { latest, queue, .. } = &mut streams[stream];
    merge(&mut latest.clock, seen);
    latest.clock[stream] += 1;
    let queue = queue.as_ref().unwrap_or_else(|| violation("work for a destroyed stream"));
    queue.send((latest.clone(), Box::new(work))).unwrap();
    latest.clone()
}

impl Machine {
    fn add_stream(&mut self, gpu: usize, default_of: Option<Option<ThreadId>>) -> usize {
        let ((queue, work), stream) = (channel::<(Moment, Work)>(), self.streams.len());
        thread::spawn(move || {
            for (moment, work) in work {
                dawdle();
                work(&moment);
                MACHINE.lock().streams[stream].finished = moment.tick();
                ADVANCED.notify_all();
            }
        });
        let latest = Moment { gpu, stream, clock: vec![0; stream + 1] };
        self.streams.push(Stream { latest, finished: 0, queue: Some(queue), default_of });
        stream
    }

    fn event(&mut self, handle: usize) -> &mut (usize, Option<Moment>) {
        self.events.get_mut(&handle).unwrap_or_else(|| violation("an event is destroyed"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: *mut usize, flags: u32) -> Status {
    if flags != 1 {
        violation("a blocking stream would wait for the program's default stream");
    }
    give(stream, FIRST_HANDLE + MACHINE.lock().add_stream(current(), None))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: *mut usize, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> Status {
    let stream = resolve(stream);
    MACHINE.lock().streams[stream].queue = None;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: usize, status: *mut u32) -> Status {
    resolve(stream);
    give(status, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    enqueue(resolve(stream), |_| ()).wait();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    let all: Vec<_> = MACHINE.lock().streams.iter().map(|stream| stream.latest.clone()).collect();
    all.iter().filter(|latest| latest.gpu == current()).for_each(Moment::wait);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: usize,
    function: extern "C" fn(usize),
    data: usize,
) -> Status {
    enqueue(resolve(stream), move |_| function(data));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: *mut usize, _flags: u32) -> Status {
    let Machine { events, events_made, .. } = &mut *MACHINE.lock();
    *events_made += 1;
    events.insert(*events_made, (current(), None));
    give(event, *events_made)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> Status {
    let mut machine = MACHINE.lock();
    machine.event(event);
    machine.events.remove(&event);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> Status {
    let moment = enqueue(resolve(stream), |_| ());
    match MACHINE.lock().event(event) {
        (gpu, recorded) if *gpu == moment.gpu => *recorded = Some(moment),
        _ => violation("an event is recorded on a stream of another context"),
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> Status {
    let stream = resolve(stream);
    let Some(moment) = MACHINE.lock().event(event).1.clone() else { return SUCCESS };
    let clock = moment.clock.clone();
    enqueue(stream, move |_| drop(moment.reached()));
    merge(&mut MACHINE.lock().streams[stream].latest.clock, &clock);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> Status {
    while is_fault("wedge") && Count::RunningNcclKernels.cell().load(SeqCst) > 0 {
        thread::sleep(Duration::from_millis(1));
    }
    let mut machine = MACHINE.lock();
    let Some(moment) = machine.event(event).1.clone() else { return SUCCESS };
    if machine.streams[moment.stream].finished < moment.tick() {
        return NOT_READY;
    }
    merge(&mut machine.seen, &moment.clock);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> Status {
    let moment = MACHINE.lock().event(event).1.clone();
    moment.iter().for_each(Moment::wait);
    SUCCESS
}
