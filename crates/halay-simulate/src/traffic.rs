//! All ranks' runners, the network between them, and the clock.

use std::rc::Rc;

use halay_core::settings::Settings;

use crate::Cluster;
use crate::event_queue::EventQueue;
use crate::network::{Network, Sent, Span};
use crate::planner::SimulatedSum;
use crate::runner::Runner;

/// It moves the data by itself, and hands back its user's own events `E` when they are due.
pub struct Traffic<E> {
    runners: Vec<Runner>,
    network: Network,
    event_queue: EventQueue<Event<E>>,
    pub now_us: f64,
}

enum Event<E> {
    /// The rest of the transfer at a place in a rank's window.
    Send {
        rank: usize,
        place: usize,
        sent_bytes: usize,
    },
    News(News<E>),
}

pub enum News<E> {
    /// This rank's call has ended.
    Finished(usize),
    Due(E),
}

impl<E> Traffic<E> {
    pub fn new(cluster: Cluster, settings: &Settings) -> Self {
        Traffic {
            runners: (0..cluster.ranks()).map(Runner::new).collect(),
            network: Network::new(cluster, settings),
            event_queue: EventQueue::new(),
            now_us: 0.0,
        }
    }

    pub fn start(&mut self, rank: usize, call: Rc<SimulatedSum>) {
        self.runners[rank].start(call, self.now_us);
        self.advance(rank);
    }

    pub fn remind(&mut self, time_us: f64, event: E) {
        self.event_queue.add(time_us, Event::News(News::Due(event)));
    }

    /// Sends a message that is no part of a call. `event` is due when it has arrived.
    pub fn post(&mut self, ends: [usize; 2], bytes: usize, event: E) {
        // Its segments go together, so that a later one cannot overtake it.
        let (now, mut so_far) = (Span::at(self.now_us), 0);
        loop {
            match self.network.send(ends, bytes, so_far, now) {
                Sent::Part { sent_bytes, .. } => so_far = sent_bytes,
                Sent::Whole { arrival, .. } => return self.remind(arrival.last_us, event),
            }
        }
    }

    /// Runs the clock up to the next news, unless nothing more can happen.
    pub fn poll(&mut self) -> Option<News<E>> {
        loop {
            let event;
            (self.now_us, event) = self.event_queue.pop()?;
            match event {
                Event::Send { rank, place, sent_bytes } => self.send(rank, place, sent_bytes),
                Event::News(news) => return Some(news),
            }
        }
    }

    fn send(&mut self, rank: usize, place: usize, sent_bytes: usize) {
        let (peer, bytes, span) = self.runners[rank].send(place);
        match self.network.send([rank, peer], bytes, sent_bytes, span.max(Span::at(self.now_us))) {
            Sent::Part { sent_bytes, next_us } => {
                self.event_queue.add(next_us, Event::Send { rank, place, sent_bytes })
            }
            Sent::Whole { left, arrival } => {
                self.runners[rank].settle(place, left);
                self.runners[peer].deliver(rank, arrival);
                self.advance(rank);
                self.advance(peer);
            }
        }
    }

    fn advance(&mut self, rank: usize) {
        let launch = |place, time_us| {
            self.event_queue.add(time_us, Event::Send { rank, place, sent_bytes: 0 })
        };
        if let Some(time_us) = self.runners[rank].advance(launch) {
            self.event_queue.add(time_us, Event::News(News::Finished(rank)));
        }
    }
}
