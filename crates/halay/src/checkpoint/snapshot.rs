//! A copy of a program's state, as named runs of bytes.

use std::collections::BTreeMap;
use std::{fmt, mem};

use halay_core::{DType, Element, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::State;
use crate::ProcessSet;
use halay_runtime::call::{invalid, out_of_memory};

const MAX_ENTRIES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 1024;
/// The type of an entry that is no tensor.
const VALUE: &str = "cbor";

/// Named tensors and values. A tensor is copied, sent and stored as its raw bytes.
///
/// It holds up to 1,048,576 entries, with names of up to 1,024 bytes. It is a [`State`] itself.
///
/// ```
/// let mut snapshot = halay::checkpoint::Snapshot::default();
/// snapshot.put("bias", &[0.5f32, 1.5])?;
/// snapshot.put_value("shape", &[1, 2])?;
/// assert_eq!(snapshot.tensor::<f32>("bias")?, [0.5, 1.5]);
/// assert_eq!(snapshot.value::<Vec<usize>>("shape")?, [1, 2]);
/// assert!(snapshot.tensor::<f64>("bias").is_err());
/// # Ok::<(), halay::Error>(())
/// ```
#[derive(Default)]
pub struct Snapshot {
    entries: BTreeMap<String, Entry>,
    /// While it is refilled, the memory of its former entries.
    spare: BTreeMap<String, Entry>,
}

#[derive(Default)]
struct Entry {
    /// `None` for a value.
    dtype: Option<DType>,
    /// Aligned for every type of element.
    words: Vec<u64>,
    bytes: usize,
}

/// What is said of an entry ahead of its bytes, in a file or to other ranks.
#[derive(Serialize, Deserialize)]
pub(super) struct Heading {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub bytes: u64,
}

impl Snapshot {
    /// Adds a copy of a tensor's elements.
    pub fn put<T: Element>(&mut self, name: &str, elements: &[T]) -> Result<()> {
        self.put_bytes(name, Some(T::DTYPE), bytemuck::cast_slice(elements))
    }

    /// Adds anything that serde can write, as CBOR. Values may nest 256 deep.
    pub fn put_value<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result<()> {
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes)
            .map_err(|cause| unfit(format!("cannot serialise {name:?}: {cause}")))?;
        self.put_bytes(name, None, &bytes)
    }

    /// The elements that were [`put`](Self::put) under `name`.
    pub fn tensor<T: Element>(&self, name: &str) -> Result<&[T]> {
        self.find(name, Some(T::DTYPE)).map(bytemuck::cast_slice)
    }

    /// Overwrites `elements` with those under `name`, which must be as many.
    pub fn copy_to<T: Element>(&self, name: &str, elements: &mut [T]) -> Result<()> {
        let (saved, wanted) = (self.tensor(name)?, elements.len());
        if saved.len() != wanted {
            let what =
                format!("{name:?} was saved with {} elements, and has {wanted}", saved.len());
            return Err(unlike(what));
        }
        elements.copy_from_slice(saved);
        Ok(())
    }

    /// The value that was [put](Self::put_value) under `name`.
    pub fn value<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        ciborium::from_reader(self.find(name, None)?).map_err(|cause| {
            unlike(format!("{name:?} is no {}: {cause}", std::any::type_name::<T>()))
        })
    }

    /// Each entry's name, in order, and its type if it is a tensor.
    pub fn entries(&self) -> impl Iterator<Item = (&str, Option<DType>)> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), entry.dtype))
    }

    /// Replaces the entries with those of `state`, in the same memory where their names recur.
    pub(crate) fn refill(&mut self, state: &(impl State + ?Sized)) -> Result<()> {
        self.spare = mem::take(&mut self.entries);
        let outcome = state.save(self);
        self.spare.clear();
        outcome
    }

    /// Gives every rank the snapshot of `root`. After a failure, each still has its own.
    pub(crate) fn broadcast(&mut self, set: &ProcessSet, root: usize) -> Result<()> {
        let is_root = set.rank() == root;
        let mut headings = if is_root { self.headings() } else { Vec::new() };
        set.broadcast_value(&mut headings, root)?;
        // The others would wait for ever for a rank that has no room.
        let room = || Snapshot::with_room_for(headings).map_err(|why| set.context().spread(why));
        let mut received = (!is_root).then(room).transpose()?;
        for bytes in received.as_mut().unwrap_or(self).contents_mut() {
            set.broadcast(bytes, root)?;
        }
        received.into_iter().for_each(|received| *self = received);
        Ok(())
    }

    pub(super) fn headings(&self) -> Vec<Heading> {
        let head = |(name, entry): (&String, &Entry)| Heading {
            name: name.clone(),
            kind: kind(entry.dtype).into(),
            bytes: entry.bytes as u64,
        };
        self.entries.iter().map(head).collect()
    }

    /// Entries of zeros. Their contents come in the order of `headings`.
    pub(super) fn with_room_for(headings: Vec<Heading>) -> Result<Self> {
        if !headings.is_sorted_by(|first, second| first.name < second.name) {
            return Err(unfit("its entries are out of order".into()));
        }
        let mut snapshot = Snapshot::default();
        for Heading { name, kind: given, bytes } in headings {
            let mut types = DType::ALL.iter().copied().map(Some).chain([None]);
            let fits = |dtype: Option<DType>| bytes % dtype.map_or(1, DType::size) as u64 == 0;
            let dtype = types.find(|&dtype| kind(dtype) == given && fits(dtype));
            let dtype = dtype.ok_or_else(|| unfit(format!("{name:?} is of no known type")))?;
            snapshot.make_room(&name, dtype, bytes.try_into().unwrap_or(usize::MAX))?;
        }
        Ok(snapshot)
    }

    pub(crate) fn contents(&self) -> impl Iterator<Item = &[u8]> {
        self.entries.values().map(Entry::as_bytes)
    }

    pub(super) fn contents_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.entries.values_mut().map(Entry::as_bytes_mut)
    }

    fn put_bytes(&mut self, name: &str, dtype: Option<DType>, bytes: &[u8]) -> Result<()> {
        self.make_room(name, dtype, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    fn make_room(&mut self, name: &str, dtype: Option<DType>, bytes: usize) -> Result<&mut [u8]> {
        if name.len() > MAX_NAME_BYTES || self.entries.len() == MAX_ENTRIES {
            return Err(invalid(format!(
                "a snapshot holds {MAX_ENTRIES} entries, with names of up to {MAX_NAME_BYTES} bytes"
            )));
        }
        if self.entries.contains_key(name) {
            return Err(invalid(format!("{name:?} is put twice; give each part its own name")));
        }
        let (name, Entry { mut words, .. }) =
            self.spare.remove_entry(name).unwrap_or_else(|| (name.into(), Entry::default()));
        let count = bytes.div_ceil(size_of::<u64>());
        if words.len() != count {
            words = bytemuck::try_zeroed_vec(count).map_err(|()| out_of_memory(bytes))?;
        }
        Ok(self.entries.entry(name).or_insert(Entry { dtype, words, bytes }).as_bytes_mut())
    }

    fn find(&self, name: &str, dtype: Option<DType>) -> Result<&[u8]> {
        match self.entries.get(name) {
            Some(entry) if entry.dtype == dtype => Ok(entry.as_bytes()),
            Some(entry) => Err(unlike(format!(
                "{name:?} was saved as {}, and is read as {}",
                kind(entry.dtype),
                kind(dtype)
            ))),
            None => Err(unlike(format!("nothing was saved as {name:?}"))),
        }
    }
}

impl State for Snapshot {
    fn save(&self, to: &mut Snapshot) -> Result<()> {
        let mut entries = self.entries.iter();
        entries.try_for_each(|(name, entry)| to.put_bytes(name, entry.dtype, entry.as_bytes()))
    }

    fn restore(&mut self, from: &Snapshot) -> Result<()> {
        self.refill(from)
    }
}

/// Shows names and types alone.
impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.entries().map(|(name, dtype)| (name, kind(dtype)))).finish()
    }
}

impl Entry {
    fn as_bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.bytes]
    }

    fn as_bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.bytes]
    }
}

pub(super) fn kind(dtype: Option<DType>) -> &'static str {
    dtype.map_or(VALUE, DType::name)
}

fn unfit(message: String) -> Error {
    Error::new(ErrorKind::Value, message)
}

/// What was saved is not what the program expects.
pub(crate) fn unlike(what: String) -> Error {
    unfit(format!("{what}; restore it with the model and settings that saved it"))
}
