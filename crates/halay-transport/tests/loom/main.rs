//! The shared-memory protocol itself, under loom.
//!
//! Loom tries the interleavings of two ends, and the values that each load may see. It fails on a
//! letter or slot that both could touch at once, and on a sleep from which nobody wakes.

#[path = "../../src/shm/header.rs"]
mod header;
#[path = "../../src/shm/mailbox.rs"]
mod mailbox;
mod model;

use std::io::IoSlice;

use halay_transport::Interest;
use loom::sync::{Arc, Condvar, Mutex};
use mailbox::Mailbox;
use model::{AtomicU32, Segment, UnsafeCell};

/// A message that lies in its envelope, and one that takes a slot.
const SIZES: [usize; 2] = [8, 100];
const RING: u8 = 8;
const PREEMPTIONS: usize = 4;

type Bell = Arc<(Mutex<bool>, Condvar)>;

/// As `ShmLink`, with a flag under a lock for the byte on its socket.
struct End {
    mailbox: Mailbox,
    own: Bell,
    peers: Bell,
}

impl End {
    fn send(&mut self, number: u8, bytes: usize) {
        while self.mailbox.post(&[IoSlice::new(&vec![number; bytes])]) == 0 {
            self.sleep(Interest::ROOM);
        }
        self.wake_peer(Interest::BYTES);
    }

    fn receive(&mut self, number: u8, bytes: usize) {
        loop {
            match self.mailbox.unread().unwrap() {
                [] => self.sleep(Interest::BYTES),
                message => break assert_eq!(message, vec![number; bytes]),
            }
        }
        if self.mailbox.consume(bytes) {
            self.wake_peer(Interest::ROOM);
        }
    }

    fn sleep(&mut self, interest: Interest) {
        if self.mailbox.announce_sleep(interest) {
            let mut is_woken = self.own.0.lock().unwrap();
            while !std::mem::take(&mut *is_woken) {
                is_woken = self.own.1.wait(is_woken).unwrap();
            }
        }
        self.mailbox.announce_awake();
    }

    fn wake_peer(&self, gained: Interest) {
        if self.mailbox.claim_sleeper(gained) {
            *self.peers.0.lock().unwrap() = true;
            self.peers.1.notify_one();
        }
    }
}

/// For each size, runs `before` alone, and then `near` and `far` side by side.
fn explore(
    before: fn(&mut End, &mut End, usize),
    near: fn(&mut End, usize),
    far: fn(&mut End, usize),
) {
    for bytes in SIZES {
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(PREEMPTIONS);
        model.check(move || {
            let bells: [Bell; 2] = Default::default();
            let [mut first, mut second] = Segment::pair().map(|segment| {
                let (own, peers) =
                    (bells[segment.side()].clone(), bells[1 - segment.side()].clone());
                End { mailbox: Mailbox::new(segment), own, peers }
            });
            before(&mut first, &mut second, bytes);
            let other = loom::thread::spawn(move || far(&mut second, bytes));
            near(&mut first, bytes);
            other.join().unwrap();
        });
    }
}

/// The writer gives its shuttle away first, and hears that all so far is read.
fn fill_ring(writer: &mut End, reader: &mut End, bytes: usize) {
    for _ in 0..RING / 2 {
        writer.send(0, bytes);
        reader.receive(0, bytes);
    }
    (0..RING).for_each(|number| writer.send(number, bytes));
}

#[test]
fn shuttles_change_hands_and_keep_their_place_among_the_ring() {
    explore(
        |_, _, _| (),
        |end, bytes| {
            end.send(1, bytes);
            end.send(2, bytes);
            end.receive(9, bytes);
            end.send(3, bytes);
        },
        |end, bytes| {
            end.send(9, bytes);
            (1..=3).for_each(|number| end.receive(number, bytes));
        },
    );
}

#[test]
fn a_slot_that_is_refilled_in_place_goes_back() {
    explore(
        |_, _, _| (),
        |end, _| {
            end.send(1, 100);
            end.receive(2, 60);
        },
        |end, _| {
            loop {
                match end.mailbox.unread_slot().unwrap() {
                    None => end.sleep(Interest::BYTES),
                    Some(slot) => break slot.iter_mut().for_each(|byte| *byte += 1),
                }
            }
            end.mailbox.post_unread_slot(60);
            end.wake_peer(Interest { bytes: true, room: true });
        },
    );
}

#[test]
fn a_slot_goes_there_and_back_and_no_wake_up_is_lost() {
    explore(
        |_, _, _| (),
        |end, bytes| {
            end.send(1, bytes);
            end.receive(2, bytes);
        },
        |end, bytes| {
            end.receive(1, bytes);
            end.send(2, bytes);
        },
    );
}

#[test]
fn two_ends_that_send_at_once_take_different_slots() {
    fn swap<const OWN: u8>(end: &mut End, bytes: usize) {
        end.send(OWN, bytes);
        end.receive(3 - OWN, bytes);
    }
    explore(|_, _, _| (), swap::<1>, swap::<2>);
}

#[test]
fn a_full_ring_is_not_overwritten_and_its_writer_is_woken() {
    explore(
        fill_ring,
        |writer, bytes| writer.send(RING, bytes),
        |reader, bytes| (0..=RING).for_each(|number| reader.receive(number, bytes)),
    );
}

#[test]
fn a_slot_that_the_reader_gives_back_is_reused_safely() {
    explore(
        |writer, _, bytes| (0..5).for_each(|number| writer.send(number, bytes)),
        |writer, bytes| writer.send(5, bytes),
        |reader, bytes| (0..=5).for_each(|number| reader.receive(number, bytes)),
    );
}

#[test]
fn a_reply_makes_room_in_a_full_ring() {
    explore(
        fill_ring,
        |writer, bytes| {
            writer.receive(9, bytes);
            writer.send(RING, bytes);
        },
        |reader, bytes| {
            reader.receive(0, bytes);
            reader.send(9, bytes);
        },
    );
}
