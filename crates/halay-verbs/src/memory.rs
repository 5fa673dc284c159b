//! The program's memory that devices may read and write.
//!
//! There is no cache of registrations, which would go stale when pages are freed and others are
//! mapped in their place. Memory is either Halay's own, whose registration holds its pages, or is
//! *listed* by a call, and then registered on first use and for no longer than that call.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::{io, slice};

use parking_lot::{Mutex, RwLock};

use crate::ibv::{Access, Device, Pages, Region, fork_copies_pinned_pages};
use crate::locked::{Budget, Lease};

/// Registering has a fixed cost that is worth paying for this much. It is an estimate.
const LEAST_LISTED_BYTES: usize = 2 << 20;
/// Listed memory is registered in spans of one or two times this. So the first travels while the
/// next is registered, and what stays on the host is never registered.
const SPAN_BYTES: usize = 4 << 20;

/// Zeroed bytes that start on a page.
pub struct Memory {
    span: Option<Arc<Span>>,
    pages: Arc<Pages>,
    bytes: usize,
}

/// A rank's spans, by address. An entry dies with its owner's reference.
pub struct MemoryTable {
    pub budget: Budget,
    relaxed: bool,
    by_start: RwLock<BTreeMap<usize, Weak<Span>>>,
    /// The number of entries at which the dead ones are dropped.
    sweep_at: AtomicUsize,
    warn: Box<dyn Fn(&str) + Send + Sync>,
    has_warned: AtomicBool,
}

/// Memory that is registered as one.
struct Span {
    addresses: Range<usize>,
    /// If they are Halay's own.
    pages: Option<Arc<Pages>>,
    is_written: bool,
    /// By the address of each device that was asked. It may have refused.
    registrations: Mutex<Vec<(usize, Option<Arc<Registration>>)>>,
}

pub struct Registration {
    pub region: Region,
    _lease: Lease,
}

/// A registration, and as many of the bytes that were asked for as lie in it.
pub type Found<'a> = Option<(Arc<Registration>, &'a [u8])>;

impl Memory {
    /// Memory that is not registered yet.
    pub fn new(bytes: usize) -> io::Result<Self> {
        Ok(Memory { span: None, pages: Pages::new(bytes)?.into(), bytes })
    }

    /// Whether it stays registered.
    pub fn is_registered(&self) -> bool {
        self.span.is_some()
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are mapped and initialised. A device writes only what was advertised,
        // out of a call's `&mut`.
        unsafe { slice::from_raw_parts(self.pages.start(), self.bytes) }
    }

    /// The contents.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and only `self` lends them.
        unsafe { slice::from_raw_parts_mut(self.pages.start(), self.bytes) }
    }
}

impl MemoryTable {
    /// `warn` hears of the first shortage of locked memory, or other reason to copy.
    pub fn new(budget: Budget, relaxed: bool, warn: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        let (by_start, sweep_at, has_warned) = Default::default();
        MemoryTable { budget, relaxed, by_start, sweep_at, warn, has_warned }
    }

    /// Registers `memory` with all of `devices` for as long as it lives, or else with none.
    pub fn keep(&self, memory: &mut Memory, devices: &[Arc<Device>]) {
        let span = Span::new(addresses(memory.bytes()), Some(memory.pages.clone()), true);
        if devices.iter().all(|device| self.registration(&span, device).is_some()) {
            self.insert(slice::from_ref(memory.span.insert(span)));
        }
    }

    /// Whether the first of `bytes` is in a span.
    pub fn has(&self, bytes: &[u8]) -> bool {
        self.find(bytes).is_some()
    }

    /// Lets `device` read the start of `bytes`.
    pub fn register<'a>(&self, bytes: &'a [u8], device: &Arc<Device>) -> Found<'a> {
        let (span, within) = self.find(bytes)?;
        Some((self.registration(&span, device)?, within))
    }

    /// Lets `device` write the start of `bytes`.
    pub fn register_to_receive<'a>(&self, bytes: &'a [u8], device: &Arc<Device>) -> Found<'a> {
        let (span, within) = self.find(bytes).filter(|(span, _)| span.is_written)?;
        Some((self.registration(&span, device)?, within))
    }

    pub fn warn_once(&self, why: &str) {
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            (self.warn)(why);
        }
    }

    fn find<'a>(&self, bytes: &'a [u8]) -> Option<(Arc<Span>, &'a [u8])> {
        let start = bytes.as_ptr().addr();
        let span = self.by_start.read().range(..=start).next_back()?.1.upgrade()?;
        let within = span.addresses.end.checked_sub(start).filter(|&within| within > 0)?;
        Some((span, &bytes[..bytes.len().min(within)]))
    }

    fn insert(&self, spans: &[Arc<Span>]) {
        let mut by_start = self.by_start.write();
        // A dead entry within a new span would hide the rest of it.
        for span in spans {
            by_start.extract_if(span.addresses.clone(), |_, it| it.strong_count() == 0).count();
        }
        if by_start.len() >= self.sweep_at.load(Ordering::Relaxed) {
            by_start.retain(|_, entry| entry.strong_count() > 0);
            self.sweep_at.store(2 * by_start.len(), Ordering::Relaxed);
        }
        by_start.extend(spans.iter().map(|span| (span.addresses.start, Arc::downgrade(span))));
    }

    fn registration(&self, span: &Span, device: &Arc<Device>) -> Option<Arc<Registration>> {
        let (mut known, key) = (span.registrations.lock(), Arc::as_ptr(device).addr());
        if let Some((_, registration)) = known.iter().find(|(asked, _)| *asked == key) {
            return registration.clone();
        }
        let made = self.pin(span, device).inspect_err(|why| self.warn_once(why)).ok().map(Arc::new);
        known.push((key, made.clone()));
        made
    }

    /// The error gives the cause and the fix. The kernel counts pages once for each registration.
    fn pin(&self, span: &Span, device: &Arc<Device>) -> Result<Registration, String> {
        let bytes = span.addresses.len();
        let shortage = || self.budget.shortage(bytes.saturating_mul(2));
        let lease = self.budget.lease_buffer(bytes).ok_or_else(shortage)?;
        let access = match span.is_written {
            true => Access::Receive { relaxed: self.relaxed },
            false => Access::Read,
        };
        let region = match &span.pages {
            Some(pages) => device.register(pages, access),
            None => device.register_addresses(span.addresses.clone(), access),
        };
        match region {
            Ok(region) => Ok(Registration { region, _lease: lease }),
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Err(shortage()),
            Err(error) => Err(format!(
                "a buffer cannot be registered: {error}; if it maps a file, copy it into memory"
            )),
        }
    }
}

impl halay_transport::Registry for MemoryTable {
    fn list(&self, memory: &[u8], is_written: bool) -> Option<Box<dyn Send>> {
        // An older kernel would hide the pages from a forked child, with whatever else lies on them.
        if memory.len() < LEAST_LISTED_BYTES
            || !fork_copies_pinned_pages()
            || self.find(memory).is_some_and(|(span, _)| span.pages.is_some())
        {
            return None;
        }
        let (Range { start, end }, count) = (addresses(memory), (memory.len() / SPAN_BYTES).max(1));
        let cut = |index| if index == count { end } else { start + index * SPAN_BYTES };
        let span = |index| Span::new(cut(index)..cut(index + 1), None, is_written);
        let spans = Vec::from_iter((0..count).map(span));
        self.insert(&spans);
        Some(Box::new(spans))
    }
}

impl Span {
    fn new(addresses: Range<usize>, pages: Option<Arc<Pages>>, is_written: bool) -> Arc<Self> {
        Arc::new(Span { addresses, pages, is_written, registrations: Mutex::default() })
    }
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    let start = bytes.as_ptr().expose_provenance();
    start..start + bytes.len()
}
