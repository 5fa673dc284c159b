//! Memory of a call's own.

use bytemuck::{cast_slice, cast_slice_mut};
use halay_transport::Fault;

use crate::call::out_of_memory;

/// Bytes that are aligned for any type.
#[derive(Default)]
pub struct Scratch(Vec<u64>);

impl Scratch {
    /// Keeps the contents.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Fault> {
        let words = bytes.div_ceil(size_of::<u64>());
        if let Some(more @ 1..) = words.checked_sub(self.0.len()) {
            self.0.try_reserve(more).map_err(|_| Fault::Own(out_of_memory(bytes)))?;
            self.0.resize(words, 0);
        }
        Ok(())
    }

    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.0)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        cast_slice_mut(&mut self.0)
    }
}
