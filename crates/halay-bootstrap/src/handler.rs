//! Messages between neighbours in the control tree, for protocols that live above this crate.

use std::sync::Arc;

use halay_core::Error;
use halay_engine::News;
use tokio::sync::mpsc::UnboundedSender;

use crate::control::Event;

/// Runs on the control thread, so it must never block.
pub trait ControlHandler: Send + Sync {
    /// Takes what has come.
    fn attend(&self, delivery: Delivery);

    /// What `halay status` is told of this rank, given the job's `failure`.
    fn status(&self, failure: Option<&Error>) -> Vec<u8>;
}

/// What a [`ControlHandler`] is told.
pub enum Delivery {
    /// A neighbour's message.
    Message(usize, Vec<u8>),
    /// This neighbour has left, or is lost.
    Loss(usize),
    /// This rank is a new neighbour: the parent if it is the lower, and else a child.
    Attachment(usize),
    /// It is time for a heartbeat.
    Tick,
    /// The job has failed. It is told once.
    Failure(Error),
}

/// Sends messages, from any thread.
#[derive(Clone)]
pub struct ControlSender(pub(crate) UnboundedSender<Event>);

/// Holds deliveries until there is a handler.
#[derive(Default)]
pub struct HandlerSlot {
    handler: Option<Arc<dyn ControlHandler>>,
    held: Vec<Delivery>,
}

impl ControlSender {
    /// Messages to one neighbour arrive in order. Those to one that is gone are dropped.
    pub fn post(&self, neighbour: usize, message: Vec<u8>) {
        let _ = self.0.send(Event::Post(neighbour, message));
    }
}

impl HandlerSlot {
    pub fn set_handler(&mut self, handler: Arc<dyn ControlHandler>) {
        self.held.drain(..).for_each(|delivery| handler.attend(delivery));
        self.handler = Some(handler);
    }

    pub fn status(&self, news: &News) -> Vec<u8> {
        self.handler
            .as_ref()
            .map(|handler| handler.status(news.failure.as_ref()))
            .unwrap_or_default()
    }

    pub fn deliver(&mut self, delivery: Delivery) {
        match (&self.handler, delivery) {
            (Some(handler), delivery) => handler.attend(delivery),
            (None, Delivery::Tick) => {}
            (None, delivery) => self.held.push(delivery),
        }
    }
}
