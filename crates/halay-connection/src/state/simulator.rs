//! Two ends on virtual time, over sockets that a seed resets, damages, silences and replaces.
//!
//! `SEED=17 cargo test -p halay-connection --lib every_seed` replays one.

use std::collections::VecDeque;
use std::panic::catch_unwind;

use fastrand::Rng;

use super::outgoing::LEAST_WINDOW_BYTES;
use super::*;

const SEEDS: u64 = 300;

struct End {
    state: State,
    /// The socket that it has attached, and one that was chosen and that it has yet to.
    socket: Option<usize>,
    offered: Option<usize>,
    /// The length of its stream, and how much it has written and read.
    length: usize,
    written: usize,
    read: usize,
    payloads: Payloads,
}

/// The bytes on their way to each end.
#[derive(Default)]
struct Socket {
    queues: [VecDeque<u8>; 2],
    capacity: usize,
    is_reset: bool,
    is_silent: bool,
}

struct Simulation {
    random: Rng,
    ends: [End; 2],
    sockets: Vec<Socket>,
    is_encrypted: bool,
    stream: &'static [u8],
    /// Memory of the program's that payloads may go to.
    direct: Vec<u8>,
    resumptions: Vec<Cause>,
}

impl Simulation {
    fn new(seed: u64, stream: &'static [u8]) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut end = || End {
            state: State::default(),
            socket: None,
            offered: None,
            // A few streams are longer than the window.
            length: random.usize(..if seed.is_multiple_of(10) { stream.len() } else { 200_000 }),
            written: 0,
            read: 0,
            payloads: Payloads::default(),
        };
        let (ends, is_encrypted) = ([end(), end()], !seed.is_multiple_of(3));
        Simulation {
            random,
            ends,
            sockets: Vec::new(),
            is_encrypted,
            stream,
            direct: vec![0; 100_000],
            resumptions: Vec::new(),
        }
    }

    /// Returns the causes of its resumptions.
    fn run(mut self) -> Vec<Cause> {
        let mut faults_left = self.random.usize(..40);
        for _ in 0..2_000_000 {
            let side = self.random.usize(..2);
            match self.random.usize(..100) {
                0 if faults_left > 0 => {
                    faults_left -= 1;
                    self.strike(side);
                }
                0..4 => self.connect(side),
                4..6 => self.ends[side].state.handle_tick(true),
                6..25 => self.write(side),
                25..50 => self.transmit(side),
                50..85 => self.receive(side),
                _ => self.read(side),
            }
            let state = &mut self.ends[side].state;
            self.resumptions.extend(state.poll_resumption());
            let bound = LEAST_WINDOW_BYTES as usize + 2 * BATCH_BYTES;
            assert!(state.payload_bytes() < bound && state.outgoing.held_bytes() < 6 * bound);
            if self.ends.iter().all(|end| end.state.is_finished()) {
                [1, 1].into_iter().for_each(|side| self.read(side));
                assert_eq!(
                    [self.ends[0].read, self.ends[1].read],
                    [1, 0].map(|side| self.ends[side].length)
                );
                return self.resumptions;
            }
        }
        panic!("it hangs");
    }

    fn strike(&mut self, side: usize) {
        let Some(socket) = self.sockets.last_mut() else { return };
        let queue = &mut socket.queues[side];
        match self.random.usize(..4) {
            0 => socket.is_reset = true,
            1 => socket.is_silent = true,
            2 if !queue.is_empty() => {
                // Often in a header, which is at the front when the reader has kept up.
                let place =
                    self.random.usize(..queue.len()) % [4, usize::MAX][self.random.usize(..2)];
                queue[place] ^= self.random.u8(1..);
            }
            _ => self.offer_socket(),
        }
    }

    /// The ends attach a new socket at different times, and one may never hear of it.
    fn connect(&mut self, side: usize) {
        let end = &mut self.ends[side];
        if let Some(socket) = end.offered.take() {
            let [own, theirs] = [side, 1 - side].map(|side| [(2 * socket + side) as u8; 32]);
            let keys = Keys::new(&own, &theirs);
            end.state.attach(if self.is_encrypted { keys } else { keys.without_encryption() });
            end.socket = Some(socket);
        } else if end.socket.is_none() || end.state.is_silent() {
            self.offer_socket();
        }
    }

    fn offer_socket(&mut self) {
        let capacity = [100, 70_000, 70_000, 3_000_000][self.random.usize(..4)];
        let is_long = self.ends.iter().any(|end| end.length > 200_000);
        let capacity = if is_long { capacity.max(70_000) } else { capacity };
        self.sockets.push(Socket { capacity, ..Socket::default() });
        self.ends.iter_mut().for_each(|end| end.offered = Some(self.sockets.len() - 1));
    }

    /// The first end closes once it has written and read everything.
    fn write(&mut self, side: usize) {
        let (incoming, end) = (self.ends[1 - side].length, &mut self.ends[side]);
        let most = [1, 100, 40_000, 1 << 20][self.random.usize(..4)];
        let bytes =
            &self.stream[end.written..end.length.min(end.written + self.random.usize(..=most))];
        let (head, tail) = bytes.split_at(self.random.usize(..=bytes.len()));
        end.written += end.state.write(&[head, &[], tail].map(IoSlice::new));
        if side == 0 && (end.written, end.read) == (end.length, incoming) {
            end.state.close();
        }
    }

    fn transmit(&mut self, side: usize) {
        let End { state, socket: Some(socket), .. } = &mut self.ends[side] else { return };
        let Socket { queues, capacity, .. } = &mut self.sockets[*socket];
        let bytes = state.unsent().len().min(*capacity - queues[1 - side].len());
        let bytes = bytes.min([7, usize::MAX, usize::MAX][self.random.usize(..3)]);
        queues[1 - side].extend(&state.unsent()[..bytes]);
        state.handle_sent(bytes);
    }

    fn receive(&mut self, side: usize) {
        let end = &mut self.ends[side];
        let Some(socket) = end.socket.map(|socket| &mut self.sockets[socket]) else { return };
        let room = end.state.room(self.random.usize(..2 * MOST_READ_BYTES));
        let most = room.len().min([3, usize::MAX, usize::MAX][self.random.usize(..3)]);
        let bytes = std::io::Read::read(&mut socket.queues[side], &mut room[..most]).unwrap();
        let is_reading = end.payloads.unread().is_empty() && self.random.bool();
        let length = if is_reading { self.random.usize(..self.direct.len()) } else { 0 };
        let mut direct = &mut self.direct[..length];
        let outcome = match socket.is_reset {
            true => Err(Cause::Reset),
            false if bytes == 0 || socket.is_silent => Ok(()),
            false => end.state.handle_received(bytes, &mut direct).map_err(|_| Cause::Damaged),
        };
        let read = length - direct.len();
        assert!(self.direct[..read] == self.stream[end.read..][..read], "wrong bytes");
        end.read += read;
        let Err(cause) = outcome else { return };
        end.state.detach(cause);
        (end.socket, socket.is_reset) = (None, true);
    }

    fn read(&mut self, side: usize) {
        let end = &mut self.ends[side];
        if end.payloads.unread().is_empty() && end.state.has_payloads() {
            end.state.take_payloads(&mut end.payloads);
        }
        // What has come before the other end closed can all be read.
        let most = if end.state.is_finished() { usize::MAX } else { self.random.usize(..100_000) };
        let bytes = end.payloads.unread().len().min(most);
        assert!(end.payloads.unread()[..bytes] == self.stream[end.read..][..bytes], "wrong bytes");
        end.payloads.release(bytes);
        end.read += bytes;
    }
}

#[test]
fn every_seed_delivers_both_streams_whole_and_ends() {
    let mut stream = vec![0; 12 << 20];
    Rng::with_seed(0).fill(&mut stream);
    let stream = &*stream.leak();
    let run = |seed| {
        catch_unwind(|| Simulation::new(seed, stream).run())
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    if let Ok(seed) = std::env::var("SEED") {
        run(seed.parse().unwrap());
        return;
    }
    let causes = Vec::from_iter((0..SEEDS).flat_map(run));
    for cause in [Cause::Moved, Cause::Reset, Cause::Silent, Cause::Damaged] {
        assert!(causes.iter().filter(|&&seen| seen == cause).count() > 20, "few were {cause:?}");
    }
}
