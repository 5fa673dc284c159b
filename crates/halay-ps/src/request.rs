//! What travels on a data link. It is all 32-bit words.
//!
//! ```text
//! worker to server:   flags, learning rate   [a shard of gradients, or of initial values]
//! server to worker:   [a shard of values]    the count of updates, in two words
//! ```
//!
//! The answer begins while the request is still arriving. The next request follows the answer.

pub type Header = [u8; 4];

pub const WORD_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Request {
    /// The initial values follow.
    pub assigns: bool,
    /// Gradients follow.
    pub pushes: bool,
    pub pulls: bool,
    /// The worker has finished. If it pulls, it waits until all have.
    pub is_last: bool,
    pub learning_rate: f32,
}

impl Request {
    pub fn encode(self) -> [Header; 2] {
        let flags = [self.assigns, self.pushes, self.pulls, self.is_last];
        [flags.map(u8::from), self.learning_rate.to_ne_bytes()]
    }

    pub fn decode([flags, rate]: [Header; 2]) -> Self {
        let [assigns, pushes, pulls, is_last] = flags.map(|flag| flag != 0);
        Request { assigns, pushes, pulls, is_last, learning_rate: f32::from_ne_bytes(rate) }
    }
}

/// A server's end of its traffic with one worker, who may be in the same process. Nothing blocks.
pub trait Port {
    /// Lends the next words, up to `most`, or none if none have come.
    fn lend(&mut self, most: usize) -> &[Header];

    /// Drops the first `words` of what was last lent.
    fn release(&mut self, words: usize);

    /// Takes some leading `words` as they are now, and returns how many.
    fn put(&mut self, words: &[Header]) -> usize;
}
