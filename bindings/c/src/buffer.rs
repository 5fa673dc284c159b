//! Memory that the library allocates for the program.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use halay::{BufferMut, Element, Gathered};
use halay_core::{loans, with_element};

use crate::caller::Caller;
use crate::handles::Handles;
use crate::options::{dtype_of, halay_type};
use crate::status::{Result, guard, halay_status, overlaps};
use crate::world::{Set, halay_set};

/// Elements that the library allocated. The program may read and write them, and pass them to any
/// call, until it gives `handle` to `halay_free`.
#[repr(C)]
pub struct halay_buffer {
    /// The elements, or null if there are none.
    pub data: *mut c_void,
    /// How many there are.
    pub count: u64,
    /// After an allgatherv, an alltoallv, or a gatherv on its root: how many rows came from each rank
    /// of the set. Otherwise null.
    pub rows: *const u64,
    /// Never 0.
    pub handle: u64,
}

/// Allocates `count` zeros, which ranks on one host reduce where they lie, and RDMA links send with
/// no copy. It is slow, so keep the buffer for many calls. Other ranks need not call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn halay_alloc(
    world: halay_set,
    count: u64,
    r#type: halay_type,
    buffer: *mut halay_buffer,
) -> halay_status {
    // SAFETY: halay.h asks it of the program.
    unsafe { Caller::of("halay_alloc") }.run(|caller| {
        let (set, out) = (Set::find(world)?, caller.out("buffer", buffer)?);
        let (world, count) = (set.world()?, usize::try_from(count).unwrap_or(usize::MAX));
        let block = with_element!(dtype_of(r#type)?, T => Block::of(world.alloc::<T>(count)?));
        out.put(block.hand_over());
        Ok(())
    })
}

/// Frees a `halay_buffer`, and spends its `handle`. It refuses one that a pending call is using.
#[unsafe(no_mangle)]
pub extern "C" fn halay_free(handle: u64) -> halay_status {
    guard("halay_free", || {
        BLOCKS.read(handle, Block::check_unused)??;
        BLOCKS.spend(handle).map(drop)
    })
}

static BLOCKS: Handles<Block> = Handles::new("a buffer", "halay_free");

/// What stands behind a [`halay_buffer`].
pub(crate) struct Block {
    addresses: Range<usize>,
    count: usize,
    rows: Option<Vec<u64>>,
    _owner: Box<dyn Send + Sync>,
}

impl Block {
    /// `owner` must keep its elements where they are when it moves.
    pub fn of(mut owner: impl BufferMut + Send + Sync + 'static) -> Self {
        let elements = owner.elements_mut();
        let (count, bytes) = (elements.len(), size_of_val(elements));
        let start = if count == 0 { 0 } else { elements.as_mut_ptr().expose_provenance() };
        Block { addresses: start..start + bytes, count, rows: None, _owner: Box::new(owner) }
    }

    pub fn gathered<T: Element>(gathered: Gathered<T>) -> Self {
        let rows = Some(widen(gathered.rows()));
        Block { rows, ..Block::of(gathered.into_vec()) }
    }

    pub fn empty() -> Self {
        Block::of(Vec::<u8>::new())
    }

    pub fn hand_over(self) -> halay_buffer {
        halay_buffer {
            data: ptr::with_exposed_provenance_mut(self.addresses.start),
            count: self.count as u64,
            rows: self.rows.as_ref().map_or(ptr::null(), Vec::as_ptr),
            handle: BLOCKS.add(self),
        }
    }

    fn check_unused(&self) -> Result {
        let rows = self.rows.as_deref().unwrap_or_default().as_ptr_range();
        loans::check(&self.addresses, true).map_err(|holder| overlaps("the buffer", holder))?;
        loans::check(&(rows.start.addr()..rows.end.addr()), true)
            .map_err(|holder| overlaps("its list of rows", holder))
    }
}

fn widen(rows: &[usize]) -> Vec<u64> {
    rows.iter().map(|&rows| rows as u64).collect()
}
