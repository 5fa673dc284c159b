//! What a server does with its workers' requests. There is no link, thread or clock here.
//!
//! Everything goes a piece at a time, so a value is updated and sent back while it is in cache, and
//! a gradient is never held whole. A worker's *progress* is the count of all gradient elements that
//! it has pushed, and each mode is a rule about progress:
//!
//! - Synchronous: a worker's piece is added to a small window of sums once the worker before it has
//!   passed that place. The values change as far as the slowest has come.
//! - Bounded: a value is sent once the slowest is within the bound of it.

use bytemuck::cast_slice;

use super::store::Store;
use crate::request::{Header, Port, Request};
use crate::{Mode, Plan};

/// The most elements that go to or from one worker in a pass.
const PIECE: usize = 32 << 10;
/// The elements by which a worker may be ahead in a synchronous update.
const WINDOW: usize = 2 * PIECE;

pub struct Shard {
    store: Store,
    mode: Mode,
    length: usize,
    /// The elements that have their initial value.
    assigned: usize,
    /// A ring, which is zero wherever it is not in use.
    sums: Vec<f32>,
    /// The least progress among the workers that train, as of the last [`settle`](Self::settle).
    slowest: u64,
    pub seats: Vec<WorkerState>,
    pub updates: u64,
}

/// One worker.
#[derive(Default)]
pub struct WorkerState {
    pub rank: usize,
    /// Whether it will push no more.
    pub has_left: bool,
    /// Whether the last pass wanted words from it, and none had come.
    is_silent: bool,
    pushes: u64,
    progress: u64,
    header: Vec<Header>,
    request: Option<Request>,
    /// The words of the answer that have gone.
    answered: usize,
    /// The count that ends the answer, once all before it has gone.
    updates: Option<u64>,
}

impl Shard {
    /// Gives `None` if there is no memory.
    pub fn new(plan: &Plan, length: usize, workers: &[usize]) -> Option<Self> {
        Some(Shard {
            store: Store::new(length, plan.momentum)?,
            mode: plan.mode,
            length,
            assigned: 0,
            sums: vec![0.0; if plan.mode == Mode::Synchronous { WINDOW } else { 0 }],
            slowest: 0,
            seats: workers
                .iter()
                .map(|&rank| WorkerState { rank, ..WorkerState::default() })
                .collect(),
            updates: 0,
        })
    }

    /// Takes a piece from the worker in `seat`, and gives it one. Returns whether anything moved.
    pub fn serve(&mut self, seat: usize, port: &mut dyn Port) -> bool {
        let has_read = self.seats[seat].read_request(port);
        let Some(request) = self.seats[seat].request else { return has_read };
        if self.assigned < self.length {
            return (request.assigns && self.assign(seat, port)) | has_read;
        }
        has_read | self.take_gradients(seat, request, port) | self.answer(seat, request, port)
    }

    /// Follows the slowest worker, after all have been served. Returns whether it has moved on.
    pub fn settle(&mut self) -> bool {
        let training = || self.seats.iter().filter(|seat| !seat.has_left);
        let (Some(first), Some(slowest)) =
            (training().next(), training().map(|seat| seat.progress).min())
        else {
            return false;
        };
        let (workers, before) = (training().count(), self.slowest);
        let learning_rate = first.request.unwrap_or_default().learning_rate;
        while self.mode == Mode::Synchronous && self.slowest < slowest {
            let offset = (self.slowest % self.length as u64) as usize;
            let sums = &mut self.sums[offset % WINDOW..];
            let count = sums.len().min((slowest - self.slowest) as usize);
            self.store.update(offset, cast_slice(&sums[..count]), workers, learning_rate);
            sums[..count].fill(0.0);
            self.slowest += count as u64;
        }
        self.slowest = slowest;
        slowest > before
    }

    /// Whether training can go on without the worker in `seat`.
    pub fn can_spare(&self, seat: usize) -> bool {
        self.mode != Mode::Synchronous && (seat > 0 || self.assigned == self.length)
    }

    /// The seat of a worker that keeps another waiting, or keeps the server after another has left.
    pub fn laggard(&self) -> Option<usize> {
        let silent = || self.seats.iter().enumerate().filter(|(_, seat)| seat.is_silent);
        let slowest = silent().min_by_key(|(_, seat)| seat.progress);
        slowest.filter(|_| silent().count() < self.seats.len()).map(|(index, _)| index)
    }

    fn assign(&mut self, seat: usize, port: &mut dyn Port) -> bool {
        let values = port.lend(PIECE.min(self.length - self.assigned));
        self.store.assign(self.assigned, values);
        let count = values.len();
        port.release(count);
        self.assigned += count;
        self.seats[seat].is_silent = count == 0;
        count > 0
    }

    fn take_gradients(&mut self, index: usize, request: Request, port: &mut dyn Port) -> bool {
        let (before, [seat, ..]) = self.seats.split_at_mut(index) else { return false };
        let left = (seat.pushes * self.length as u64 - seat.progress) as usize;
        let (offset, mut most) = (self.length - left, left.min(PIECE));
        if self.mode == Mode::Synchronous {
            let ahead = before.iter().rfind(|other| !other.has_left).map(|other| other.progress);
            let limit = ahead.unwrap_or(self.slowest + WINDOW as u64);
            let allowed = limit.saturating_sub(seat.progress) as usize;
            most = most.min(allowed).min(WINDOW - offset % WINDOW);
        }
        if most == 0 {
            return false;
        }
        let gradients = port.lend(most);
        if self.mode == Mode::Synchronous {
            let sums = self.sums[offset % WINDOW..].iter_mut().zip(gradients);
            sums.for_each(|(sum, &gradient)| *sum += f32::from_ne_bytes(gradient));
        } else {
            self.store.update(offset, gradients, 1, request.learning_rate);
        }
        let count = gradients.len();
        port.release(count);
        seat.progress += count as u64;
        seat.is_silent = count == 0;
        count > 0
    }

    fn answer(&mut self, index: usize, request: Request, port: &mut dyn Port) -> bool {
        let (applied, fresh) = self.readiness(&self.seats[index], request);
        let seat = &mut self.seats[index];
        let values = if request.pulls { self.length } else { 0 };
        if seat.answered < values {
            let piece = seat.answered..fresh.clamp(seat.answered, seat.answered + PIECE);
            let count = if piece.is_empty() { 0 } else { port.put(&self.store.values()[piece]) };
            seat.answered += count;
            return count > 0;
        }
        if applied < self.length {
            return false;
        }
        let updates = seat.updates.get_or_insert_with(|| {
            self.updates = match self.mode {
                Mode::Synchronous => self.updates.max(seat.pushes),
                _ => self.updates + u64::from(request.pushes),
            };
            self.updates
        });
        let count = port.put(&updates.to_ne_bytes().as_chunks().0[seat.answered - values..]);
        seat.answered += count;
        if seat.answered == values + 2 {
            (seat.request, seat.answered, seat.updates) = (None, 0, None);
        }
        count > 0
    }

    /// How many values hold this worker's last push, and how many it may have.
    fn readiness(&self, seat: &WorkerState, request: Request) -> (usize, usize) {
        let length = self.length as u64;
        let within = |progress: u64| {
            length.saturating_sub((seat.pushes * length).saturating_sub(progress)) as usize
        };
        let (own, everyone_has_left) =
            (within(seat.progress), || self.seats.iter().all(|seat| seat.has_left));
        match self.mode {
            _ if request.is_last => (own, if everyone_has_left() { own } else { 0 }),
            Mode::Synchronous => (within(self.slowest), within(self.slowest)),
            Mode::Asynchronous => (own, own),
            Mode::Bounded(bound) => {
                let reach = self.slowest.saturating_add(length.saturating_mul(bound.into()));
                (own, own.min(within(reach)))
            }
        }
    }
}

impl WorkerState {
    /// Whether it has had its last answer, or is lost.
    pub fn is_done(&self) -> bool {
        self.has_left && self.request.is_none()
    }

    pub fn vacate(&mut self) {
        (self.has_left, self.is_silent, self.request) = (true, false, None);
    }

    fn read_request(&mut self, port: &mut dyn Port) -> bool {
        self.is_silent = false;
        if self.request.is_some() || self.has_left {
            return false;
        }
        let words = port.lend(2 - self.header.len());
        self.header.extend_from_slice(words);
        let count = words.len();
        port.release(count);
        if let Ok(header) = self.header[..].try_into() {
            let request = self.request.insert(Request::decode(header));
            self.pushes += u64::from(request.pushes);
            self.has_left = request.is_last;
            self.header.clear();
        }
        self.is_silent = count == 0;
        count > 0
    }
}
