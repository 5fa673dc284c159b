//! A segment whose every access goes through loom.
//!
//! The mailbox lays its own types over raw bytes, so these stand-ins keep their sizes, and find
//! loom's objects by their addresses.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::sync::atomic::{self, fence};

use crate::header::SEGMENT_BYTES;

const PAGE_BYTES: usize = 4096;
const LINE_BYTES: usize = 64;
const SLOT_BYTES: usize = 64 << 10;

/// An atomic and a cell for each line of the header, and a cell for each slot.
struct Shadow {
    words: Vec<atomic::AtomicU32>,
    letters: Vec<loom::cell::UnsafeCell<()>>,
    slots: Vec<loom::cell::UnsafeCell<()>>,
}

// Loom runs all of a model's threads on one real one.
thread_local! {
    static MEMORY: RefCell<Vec<u8>> = vec![0; SEGMENT_BYTES + PAGE_BYTES].into();
    static SHADOW: RefCell<Option<Rc<Shadow>>> = const { RefCell::new(None) };
}

pub struct Segment {
    base: usize,
    side: usize,
}

pub struct AtomicU32(#[allow(dead_code)] std::sync::atomic::AtomicU32);

/// Only one end at a time may touch a letter or a slot, so every access counts as a write.
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl Segment {
    /// Both ends of a segment in its initial state.
    pub fn pair() -> [Segment; 2] {
        let cells = |count| (0..count).map(|_| loom::cell::UnsafeCell::new(())).collect();
        let lines = PAGE_BYTES / LINE_BYTES;
        let words = (0..lines).map(|_| atomic::AtomicU32::new(0)).collect();
        let shadow =
            Shadow { words, letters: cells(lines), slots: cells(SEGMENT_BYTES / SLOT_BYTES) };
        SHADOW.set(Some(shadow.into()));
        let base = MEMORY
            .with_borrow_mut(|memory| memory.as_mut_ptr() as usize)
            .next_multiple_of(PAGE_BYTES);
        [0, 1].map(|side| Segment { base, side })
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        if let Some(past_header) = offset.checked_sub(PAGE_BYTES) {
            shadow().slots[past_header / SLOT_BYTES].with_mut(|_| ());
        }
        (self.base + offset) as *mut u8
    }

    pub fn side(&self) -> usize {
        self.side
    }
}

impl<T> UnsafeCell<T> {
    pub fn get(&self) -> *mut T {
        shadow().letters[line_of(self)].with_mut(|_| ());
        self.0.get()
    }
}

impl AtomicU32 {
    pub fn load(&self, order: Ordering) -> u32 {
        shadow().words[line_of(self)].load(order)
    }

    /// Loom takes a sequentially consistent store for a mere release, but does model such a fence.
    /// The fence also orders the relaxed stores after it, so a missing release there can go unseen.
    ///
    /// It is a swap, because loom would let another thread's earlier swap land after a plain store.
    pub fn store(&self, value: u32, order: Ordering) {
        shadow().words[line_of(self)].swap(value, order);
        if order == Ordering::SeqCst {
            fence(order);
        }
    }

    pub fn swap(&self, value: u32, order: Ordering) -> u32 {
        shadow().words[line_of(self)].swap(value, order)
    }

    pub fn fetch_and(&self, value: u32, order: Ordering) -> u32 {
        shadow().words[line_of(self)].fetch_and(value, order)
    }

    pub fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        update: impl FnMut(u32) -> Option<u32>,
    ) -> Result<u32, u32> {
        shadow().words[line_of(self)].fetch_update(set, fetch, update)
    }
}

fn shadow() -> Rc<Shadow> {
    SHADOW.with_borrow(|shadow| shadow.clone().unwrap())
}

fn line_of<T>(field: &T) -> usize {
    std::ptr::from_ref(field).addr() % PAGE_BYTES / LINE_BYTES
}
