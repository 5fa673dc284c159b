//! Buffers that stay registered, so that links send them with no copy.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::{io, slice};

use parking_lot::RwLock;

use crate::ibv::{Access, Device, Pages, Region};
use crate::locked::Lease;

/// Zeroed bytes that start on a page.
pub struct Memory {
    registered: Option<Arc<Registered>>,
    pages: Arc<Pages>,
    bytes: usize,
}

/// Pages, and a registration of them for each of a rank's devices.
pub struct Registered {
    regions: Vec<Region>,
    pages: Arc<Pages>,
    _lease: Lease,
}

/// A rank's registered memory, by address. An entry dies with its registration, which holds the
/// pages, so a later buffer at the same address is never taken for it.
#[derive(Default)]
pub struct Memories {
    is_used: AtomicBool,
    by_start: RwLock<BTreeMap<usize, Weak<Registered>>>,
}

impl Memory {
    /// Memory that is not registered yet.
    pub fn new(bytes: usize) -> io::Result<Self> {
        Ok(Memory { registered: None, pages: Pages::new(bytes)?.into(), bytes })
    }

    /// Whether links send it with no copy.
    pub fn is_registered(&self) -> bool {
        self.registered.is_some()
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are mapped and initialised. Devices only read them.
        unsafe { slice::from_raw_parts(self.pages.start(), self.bytes) }
    }

    /// The contents.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and only `self` lends them.
        unsafe { slice::from_raw_parts_mut(self.pages.start(), self.bytes) }
    }
}

impl Registered {
    /// The registration for the device at place `device`, and the offset of `address` in it.
    pub fn locate(&self, device: usize, address: usize) -> (&Region, usize) {
        (&self.regions[device], address - self.pages.start().addr())
    }
}

impl Memories {
    pub fn register(
        &self,
        memory: &mut Memory,
        devices: &[Arc<Device>],
        lease: Lease,
    ) -> io::Result<()> {
        let pages = memory.pages.clone();
        let regions = devices
            .iter()
            .map(|device| device.register(&pages, Access::Send))
            .collect::<io::Result<_>>()?;
        let registered =
            memory.registered.insert(Arc::new(Registered { regions, pages, _lease: lease }));
        let mut by_start = self.by_start.write();
        by_start.retain(|_, entry| entry.strong_count() > 0);
        by_start.insert(memory.pages.start().addr(), Arc::downgrade(registered));
        self.is_used.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// The registered memory in which all of `bytes` lie.
    pub fn holding(&self, bytes: &[u8]) -> Option<Arc<Registered>> {
        if !self.is_used.load(Ordering::Relaxed) {
            return None;
        }
        let (wanted, by_start) = (bytes.as_ptr_range(), self.by_start.read());
        let (start, entry) = by_start.range(..=wanted.start.addr()).next_back()?;
        entry.upgrade().filter(|memory| wanted.end.addr() <= start + memory.pages.bytes())
    }
}
