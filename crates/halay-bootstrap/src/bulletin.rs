//! What the control thread posts for the threads that move data.

use std::collections::HashMap;
use std::sync::Arc;

use halay_core::Result;
use halay_engine::News;
use halay_transport::{Doorbell, Link};
use parking_lot::Mutex;

/// A link, by its channel and its peer.
pub type LinkKey = (u64, usize);

/// Every posting rings every doorbell; a sleeper that it does not concern goes back to sleep.
#[derive(Default)]
pub struct Bulletin {
    news: Mutex<News>,
    links: Mutex<HashMap<LinkKey, Result<Box<dyn Link>>>>,
    doorbells: Mutex<Vec<Arc<Doorbell>>>,
}

impl Bulletin {
    pub fn subscribe(&self, doorbell: Arc<Doorbell>) {
        self.doorbells.lock().push(doorbell);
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

    pub fn post_link(&self, key: LinkKey, link: Result<Box<dyn Link>>) {
        self.links.lock().insert(key, link);
        self.ring();
    }

    pub fn take_link(&self, key: LinkKey) -> Option<Result<Box<dyn Link>>> {
        self.links.lock().remove(&key)
    }

    /// Closes the links that no channel came for.
    pub fn discard_links(&self) {
        self.links.lock().clear();
    }

    pub fn ring(&self) {
        self.doorbells.lock().iter().for_each(|doorbell| doorbell.ring());
    }
}
