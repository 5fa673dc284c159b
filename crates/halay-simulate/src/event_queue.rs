//! What is yet to happen, in order.

use std::collections::{BTreeMap, VecDeque};

/// Events by time, and then in the order that they were added. Thousands of like ranks act at the
/// same instant, so each instant has a list.
pub struct EventQueue<E>(BTreeMap<u64, VecDeque<E>>);

impl<E> EventQueue<E> {
    pub fn new() -> Self {
        EventQueue(BTreeMap::new())
    }

    pub fn add(&mut self, time_us: f64, event: E) {
        // Floats that are not negative sort as their bits do.
        self.0.entry(time_us.to_bits()).or_default().push_back(event);
    }

    pub fn pop(&mut self) -> Option<(f64, E)> {
        let mut first = self.0.first_entry()?;
        let (time_us, event) = (f64::from_bits(*first.key()), first.get_mut().pop_front()?);
        if first.get().is_empty() {
            first.remove();
        }
        Some((time_us, event))
    }
}
