//! The response cache: numbers that stand for requests which the ranks have agreed on before.
//!
//! Every rank learns entries from the one stream of decisions, so all number them alike. A number
//! is never used again, and always means the same name and request: a changed tensor simply gets a
//! new one. The count of entries learnt so far is the *epoch*, and the latest of them are *live*.
//!
//! A child can be behind its parent, so a parent keeps what may still be live for a child.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Entry, NameTable};

/// How a message refers to an entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Token {
    Cached(u64),
    Spelled(Arc<Entry>),
}

pub struct Cache {
    capacity: u64,
    /// The number of the oldest entry that is kept.
    first: u64,
    entries: VecDeque<Arc<Entry>>,
    /// The latest number of each name.
    numbers: NameTable<Option<u64>>,
    /// A fault, planted to show that the simulator finds it.
    #[cfg(test)]
    pub never_invalidates: bool,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Cache {
            capacity: capacity as u64,
            first: 0,
            entries: VecDeque::new(),
            numbers: NameTable::new(Option::is_some),
            #[cfg(test)]
            never_invalidates: false,
        }
    }

    pub fn epoch(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub fn token(&mut self, entry: Arc<Entry>) -> Token {
        let number = self.numbers.find(&entry.name).and_then(|number| *number);
        let fits = |&number: &u64| {
            #[cfg(test)]
            if self.never_invalidates {
                return true;
            }
            number + self.capacity >= self.epoch()
                && self.get(number).is_some_and(|known| known.request == entry.request)
        };
        number.filter(fits).map_or(Token::Spelled(entry), Token::Cached)
    }

    pub fn resolve(&self, token: &Token) -> Option<Arc<Entry>> {
        match token {
            Token::Cached(number) => self.get(*number).cloned(),
            Token::Spelled(entry) => Some(entry.clone()),
        }
    }

    pub fn learn(&mut self, entry: Arc<Entry>) {
        if self.capacity > 0 {
            *self.numbers.entry(&entry.name) = Some(self.epoch());
            self.entries.push_back(entry);
        }
    }

    /// Drops what is no longer live at `epoch`.
    pub fn forget_before(&mut self, epoch: u64) {
        while self.first + self.capacity < epoch.min(self.epoch()) {
            let Some(entry) = self.entries.pop_front() else { return };
            if let Some(number) = self.numbers.find(&entry.name) {
                number.take_if(|number| *number == self.first);
            }
            self.first += 1;
        }
    }

    #[cfg(test)]
    pub fn kept(&self) -> usize {
        self.entries.len().max(self.numbers.iter().count())
    }

    fn get(&self, number: u64) -> Option<&Arc<Entry>> {
        self.entries.get(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }
}
