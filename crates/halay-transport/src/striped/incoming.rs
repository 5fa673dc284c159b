//! Putting a striped stream together again.

use std::io;
use std::net::TcpStream;

use arrayvec::ArrayVec;

use super::record::{self, MAX_LANES, Record, WORD_BYTES};
use super::shares::Reporter;
use super::{LaneSocket, Sockets, WORTH_A_THREAD_BYTES};
use crate::link::Link;
use crate::tcp::{self, TcpLink};

pub struct Incoming {
    lanes: usize,
    reporter: Reporter,
    /// What is left of the current record's slices, or the first slices of the next record.
    record: Record,
    is_whole: bool,
    /// The first bytes of a word that the spine cut in two.
    word: ArrayVec<u8, WORD_BYTES>,
}

/// One read from one lane.
struct Read<'a> {
    lane: &'a TcpStream,
    into: &'a mut [u8],
    outcome: io::Result<usize>,
}

impl Incoming {
    pub fn new(lanes: usize) -> Self {
        Incoming {
            lanes,
            reporter: Reporter::new(lanes),
            record: Record::new(),
            is_whole: false,
            word: ArrayVec::new(),
        }
    }

    /// The connection on which the next bytes will come.
    pub fn awaited(&self) -> LaneSocket {
        if self.is_whole { self.record[0].wire } else { LaneSocket::Spine }
    }

    /// Reads a record if none is current. Returns where the next bytes are and how many are there,
    /// or `None` until the record has come.
    #[inline]
    pub fn advance(&mut self, spine: &mut TcpLink) -> io::Result<Option<(LaneSocket, usize)>> {
        while !self.is_whole {
            // A small send comes in the same system call as its record.
            let lent = spine.lend(WORD_BYTES + super::outgoing::SMALL_BYTES)?;
            let taken = lent.len().min(self.word.remaining_capacity());
            if taken == 0 {
                return Ok(None);
            }
            self.word.extend(lent[..taken].iter().copied());
            spine.release(taken);
            if let Ok(word) = self.word.as_slice().try_into() {
                self.word.clear();
                self.is_whole = record::decode(word, self.lanes, &mut self.record)?;
            }
        }
        Ok(Some((self.record[0].wire, self.record[0].bytes)))
    }

    /// Moves on by `bytes` within the first slice.
    pub fn pass(&mut self, bytes: usize) {
        self.record[0].bytes -= bytes;
        if self.record[0].bytes == 0 {
            self.record.remove(0);
            self.is_whole = !self.record.is_empty();
        }
    }

    /// Reads on in a record that is on the lanes. Several are read at once only as far as the kernel
    /// holds every byte, so that `into` is left with no hole.
    pub fn read(&mut self, wires: &Sockets, mut into: &mut [u8]) -> io::Result<usize> {
        let mut reads = ArrayVec::<Read, MAX_LANES>::new();
        for slice in &self.record {
            let lane = wires.stream(slice.wire);
            let (part, rest) = into.split_at_mut(slice.bytes.min(into.len()));
            let goes_on = wires.workers.cores() > 1
                && rest.len() >= WORTH_A_THREAD_BYTES
                && rustix::io::ioctl_fionread(lane)? >= part.len() as u64;
            reads.push(Read { lane, into: part, outcome: Ok(0) });
            if !goes_on {
                break;
            }
            into = rest;
        }
        let is_large = reads[0].into.len() >= WORTH_A_THREAD_BYTES;
        wires
            .workers
            .each(&mut reads, is_large, |read| read.outcome = tcp::read(read.lane, read.into));

        let (mut total, mut holes) = (0, 0);
        for Read { into, outcome, .. } in reads {
            let bytes = outcome?;
            if bytes > 0 && holes > 0 {
                return Err(io::Error::other("the kernel withheld bytes that it had announced"));
            }
            if let (LaneSocket::Lane(lane), 0) = (self.record[0].wire, total) {
                self.reporter.note_read(&wires.reports, lane, bytes);
            }
            self.pass(bytes);
            (total, holes) = (total + bytes, holes + into.len() - bytes);
        }
        Ok(total)
    }
}
