//! Memory that the library allocates for the program.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use halay::{DType, gpu};
use halay_core::loans;
use halay_runtime::call::Kind;

use crate::caller::Caller;
use crate::handles::Handles;
use crate::options::{dtype_of, halay_type};
use crate::span::{Allocation, Buffers};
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
        let dtype = dtype_of(r#type)?;
        let mut memory = world.alloc::<u8>(count.saturating_mul(dtype.size()))?;
        let block = Block::new(memory.as_mut_ptr_range(), dtype, None, memory);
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
    /// `owner` must keep the `bytes` where they are when it moves.
    fn new(
        bytes: Range<*mut u8>,
        dtype: DType,
        rows: Option<Vec<u64>>,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let addresses =
            if bytes.is_empty() { 0..0 } else { bytes.start.expose_provenance()..bytes.end.addr() };
        Block { count: addresses.len() / dtype.size(), addresses, rows, _owner: Box::new(owner) }
    }

    /// What a finished call of this `kind` allocated, if it is one that does.
    pub fn result_of(kind: Kind, buffers: Buffers) -> Option<Self> {
        let (Allocation { on_host: mut output, on_gpu }, dtype) = buffers.into_result()?;
        let has_rows = !matches!(kind, Kind::Scatter | Kind::ReduceScatter);
        let listed =
            |rows: &[usize]| has_rows.then(|| rows.iter().map(|&rows| rows as u64).collect());
        if let Some(gpu::Output { buffer, rows, .. }) = on_gpu {
            let start = ptr::with_exposed_provenance_mut::<u8>(buffer.address() as usize);
            let end = start.wrapping_add(buffer.shape().iter().product::<usize>() * dtype.size());
            return Some(Block::new(start..end, dtype, listed(&rows), buffer));
        }
        let rows = listed(&output.rows).filter(|_| !output.shape.is_empty());
        Some(Block::new(output.bytes_mut().as_mut_ptr_range(), dtype, rows, output))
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
