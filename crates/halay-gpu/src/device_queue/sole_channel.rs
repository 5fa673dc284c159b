//! Sparing batches their stamps while a rank has used only one channel.
//!
//! One channel's batches are in one order on all its members anyway. A call that counts on that
//! holds an exemption. From a rank's first call on a second channel, it grants no more, and until
//! the last is given back, other channels' batches go through host memory. They cannot wait for it,
//! since the ranks that it waits for may be waiting for them.

use std::sync::Arc;

use parking_lot::Mutex;

use halay_runtime::device::Exemption;

#[derive(Default)]
pub struct SoleChannel {
    /// The first that was used, and whether another has been.
    used: Mutex<Option<(u64, bool)>>,
    exemption: Exemption,
}

impl SoleChannel {
    pub fn exempt(&self, channel: u64) -> Option<Exemption> {
        let mut used = self.used.lock();
        let (first, has_others) = used.get_or_insert((channel, false));
        *has_others |= *first != channel;
        (!*has_others).then(|| self.exemption.clone())
    }

    /// Whether a batch of `channel` may take a stamp.
    pub fn allows(&self, channel: u64) -> bool {
        drop(self.exempt(channel));
        self.used.lock().is_some_and(|(first, _)| first == channel)
            || Arc::strong_count(&self.exemption) == 1
    }
}
