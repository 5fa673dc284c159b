//! The way by which two ranks compare notes before RDMA works.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A way to the other end of a meeting.
pub trait SideChannel {
    /// Gives the other end `own`, and waits for what it gave.
    fn swap(&mut self, own: &[u8]) -> io::Result<Vec<u8>>;
}

pub fn swap<T: DeserializeOwned>(
    side_channel: &mut dyn SideChannel,
    own: &impl Serialize,
) -> io::Result<T> {
    let theirs = side_channel.swap(&postcard::to_stdvec(own).map_err(io::Error::other)?)?;
    postcard::from_bytes(&theirs).map_err(io::Error::other)
}
