//! The names that a rank has pending, and what it last submitted under each.

use std::sync::Arc;

use halay_core::Result;
use halay_engine::{Entry, Name, NameTable, Request};

use crate::call::invalid;

const MAX_NAME_BYTES: usize = 1024;
const MAX_PENDING: usize = 1 << 20;

pub struct Names {
    table: NameTable<Use>,
    pending: usize,
}

#[derive(Default)]
struct Use {
    is_pending: bool,
    submitted_ns: u64,
    /// Kept so that a repeated call allocates nothing.
    last: Option<Arc<Entry>>,
}

impl Names {
    pub fn new() -> Self {
        Names { table: NameTable::new(|known| known.is_pending), pending: 0 }
    }

    /// Makes `name` pending.
    pub fn claim(&mut self, name: &str, request: Request, time_ns: u64) -> Result<Arc<Entry>> {
        if name.len() > MAX_NAME_BYTES {
            let bytes = name.len();
            return Err(invalid(format!(
                "the name has {bytes} bytes, and the limit is {MAX_NAME_BYTES}"
            )));
        }
        if self.pending == MAX_PENDING {
            return Err(invalid(format!(
                "{MAX_PENDING} calls are pending, which is the limit; wait for some"
            )));
        }
        let entry = match self.table.find(name) {
            Some(Use { is_pending: true, .. }) => {
                return Err(invalid(
                    "a call of this name is still pending; wait for it, or use another name",
                ));
            }
            Some(Use { is_pending, submitted_ns, last: Some(last) }) if last.request == request => {
                (*is_pending, *submitted_ns) = (true, time_ns);
                last.clone()
            }
            _ => {
                let entry = Arc::new(Entry { name: name.into(), request });
                *self.table.entry(&entry.name) =
                    Use { is_pending: true, submitted_ns: time_ns, last: Some(entry.clone()) };
                entry
            }
        };
        self.pending += 1;
        Ok(entry)
    }

    pub fn release(&mut self, name: &Name) {
        self.table.entry(name).is_pending = false;
        self.pending -= 1;
    }

    /// The last call under each name, when it was submitted, and whether it is pending.
    pub fn history(&self) -> impl Iterator<Item = (Arc<Entry>, u64, bool)> {
        let uses = self.table.values();
        uses.filter_map(|known| Some((known.last.clone()?, known.submitted_ns, known.is_pending)))
    }

    pub fn pending(&self) -> impl Iterator<Item = &Name> {
        self.table.iter().map(|(name, _)| name)
    }
}
