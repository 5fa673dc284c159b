//! What the control thread posts for the threads that move data.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;

use halay_core::{Error, ErrorKind, Result};
use halay_engine::News;
pub use halay_engine::progress::LinkKey;
use halay_transport::{Doorbell, Link};
use parking_lot::Mutex;

use crate::Meters;

/// Trades a link to a peer for one of another transport. It may block.
pub type Upgrade = Arc<dyn Fn(usize, Box<dyn Link>) -> Result<Box<dyn Link>> + Send + Sync>;

/// Every posting rings every doorbell; a sleeper that it does not concern goes back to sleep.
#[derive(Default)]
pub struct SharedState {
    news: Mutex<News>,
    links: Mutex<HashMap<LinkKey, Result<Box<dyn Link>>>>,
    doorbells: Mutex<Vec<Weak<Doorbell>>>,
    upgrade: Option<Upgrade>,
    pub meters: Arc<Meters>,
}

impl SharedState {
    pub fn new(upgrade: Option<Upgrade>) -> Self {
        SharedState { upgrade, ..SharedState::default() }
    }

    pub fn subscribe(&self, doorbell: &Arc<Doorbell>) {
        self.doorbells.lock().push(Arc::downgrade(doorbell));
    }

    pub fn news(&self) -> News {
        self.news.lock().clone()
    }

    pub fn post_news(&self, news: &News) {
        let mut posted = self.news.lock();
        if *posted != *news {
            posted.clone_from(news);
            drop(posted);
            self.ring();
        }
    }

    pub fn upgrade_and_post_link(self: Arc<Self>, key: LinkKey, link: Result<Box<dyn Link>>) {
        let Some(upgrade) = self.upgrade.clone() else { return self.post_link(key, link) };
        let shared_state = self.clone();
        let upgrading =
            move || shared_state.post_link(key, link.and_then(|link| upgrade(key.1, link)));
        if let Err(error) = thread::Builder::new().name("halay-connect".into()).spawn(upgrading) {
            let message = format!("cannot start a thread: {error}");
            self.post_link(key, Err(Error::new(ErrorKind::System, message)));
        }
    }

    pub fn take_link(&self, key: LinkKey) -> Option<Result<Box<dyn Link>>> {
        self.links.lock().remove(&key)
    }

    /// Closes the links that no channel came for, of the channels that `is_over`.
    pub fn discard_links(&self, is_over: impl Fn(u64) -> bool) {
        self.links.lock().retain(|&(channel, _), _| !is_over(channel));
    }

    pub fn ring(&self) {
        let ring =
            |doorbell: &Weak<Doorbell>| doorbell.upgrade().inspect(|bell| bell.ring()).is_some();
        self.doorbells.lock().retain(ring);
    }

    pub fn post_link(&self, key: LinkKey, link: Result<Box<dyn Link>>) {
        self.links.lock().insert(key, link);
        self.ring();
    }
}
