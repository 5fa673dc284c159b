//! Letters between neighbours in the control tree, for protocols that live above this crate.

use std::sync::Arc;

use halay_core::Error;
use halay_engine::News;
use tokio::sync::mpsc::UnboundedSender;

use crate::control::Event;

/// Runs on the control thread, so it must never block.
pub trait Clerk: Send + Sync {
    /// Takes what has come.
    fn attend(&self, delivery: Delivery);

    /// What `halay status` is told of this rank, given the job's `failure`.
    fn status(&self, failure: Option<&Error>) -> Vec<u8>;
}

/// What a [`Clerk`] is told.
pub enum Delivery {
    /// A neighbour's letter.
    Letter(usize, Vec<u8>),
    /// This neighbour has left, or is lost.
    Loss(usize),
    /// This rank is a new neighbour: the parent if it is the lower, and else a child.
    Attachment(usize),
    /// It is time for a heartbeat.
    Tick,
}

/// Sends letters, from any thread.
#[derive(Clone)]
pub struct Mailer(pub(crate) UnboundedSender<Event>);

/// Holds deliveries until there is a clerk.
#[derive(Default)]
pub struct Desk {
    clerk: Option<Arc<dyn Clerk>>,
    held: Vec<Delivery>,
}

impl Mailer {
    /// Letters to one neighbour arrive in order. Those to one that is gone are dropped.
    pub fn post(&self, neighbour: usize, letter: Vec<u8>) {
        let _ = self.0.send(Event::Post(neighbour, letter));
    }
}

impl Desk {
    pub fn employ(&mut self, clerk: Arc<dyn Clerk>) {
        self.held.drain(..).for_each(|delivery| clerk.attend(delivery));
        self.clerk = Some(clerk);
    }

    pub fn status(&self, news: &News) -> Vec<u8> {
        self.clerk.as_ref().map(|clerk| clerk.status(news.failure.as_ref())).unwrap_or_default()
    }

    pub fn deliver(&mut self, delivery: Delivery) {
        match (&self.clerk, delivery) {
            (Some(clerk), delivery) => clerk.attend(delivery),
            (None, Delivery::Tick) => {}
            (None, delivery) => self.held.push(delivery),
        }
    }
}
