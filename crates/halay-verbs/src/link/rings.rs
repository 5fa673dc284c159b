//! A rail's registered memory: the ring that the peer writes, and a twin of the peer's own.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::{io, slice};

use crate::ibv::{Access, Device, Pages, Region};

pub struct Rings {
    /// A message waits here, at the place where it will land, until its credit comes.
    pub outgoing: Region,
    pub incoming: Region,
    pages: [Arc<Pages>; 2],
}

impl Rings {
    pub fn new(device: &Arc<Device>, ring_bytes: usize, relaxed: bool) -> io::Result<Self> {
        let pages = [Pages::new(ring_bytes)?.into(), Pages::new(ring_bytes)?.into()];
        Ok(Rings {
            outgoing: device.register(&pages[0], Access::Send)?,
            incoming: device.register(&pages[1], Access::Receive { relaxed })?,
            pages,
        })
    }

    /// Fills `place` in the outgoing ring with the first bytes of `parts`.
    pub fn stage<'a>(&mut self, place: Range<usize>, parts: impl Iterator<Item = &'a [u8]>) {
        let pages = &self.pages[0];
        assert!(place.start <= place.end && place.end <= pages.bytes());
        // SAFETY: the range is mapped. `&mut self` bars other users, and the device only reads.
        let mut room =
            unsafe { slice::from_raw_parts_mut(pages.start().add(place.start), place.len()) };
        for part in parts {
            let (filled, rest) = room.split_at_mut(part.len().min(room.len()));
            filled.copy_from_slice(&part[..filled.len()]);
            room = rest;
        }
    }

    pub fn staged(&self, place: Range<usize>) -> &[u8] {
        let pages = &self.pages[0];
        assert!(place.start <= place.end && place.end <= pages.bytes());
        // SAFETY: the range is mapped, and only `stage` writes there.
        unsafe { slice::from_raw_parts(pages.start().add(place.start), place.len()) }
    }

    /// A message that has landed, and whose credit has not gone out.
    pub fn landed(&self, place: Range<usize>) -> &[u8] {
        let pages = &self.pages[1];
        assert!(place.start <= place.end && place.end <= pages.bytes());
        // SAFETY: the range is mapped. The peer writes there again only after the credit, which
        // takes `&mut` of the rail. One that breaks this rule can change the bytes, but no more.
        unsafe { slice::from_raw_parts(pages.start().add(place.start), place.len()) }
    }
}
