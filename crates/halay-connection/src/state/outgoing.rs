//! The records that were sealed, each kept until the other end has it.

use std::collections::VecDeque;

use super::record::{self, Damage, MAX_PAYLOAD_BYTES, OVERHEAD_BYTES};
use crate::cipher::Cipher;

/// Small records share a block up to this length.
const SHARED_BLOCK_BYTES: usize = 16 << 10;
/// On a short path, what is kept and what is on its way then stay in cache.
pub const LEAST_WINDOW_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Outgoing {
    /// Oldest first.
    blocks: VecDeque<Block>,
    /// The newest is used first, since it is likeliest to be in cache.
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
    pub fitted_window_bytes: u64,
    /// The positions up to which records were sealed, given to the socket, and received.
    pub sealed: u64,
    pub sent: u64,
    pub received: u64,
}

/// Whole records.
struct Block {
    start: u64,
    bytes: Vec<u8>,
    /// As it was before the first of them.
    cipher: Cipher,
}

impl Outgoing {
    #[inline]
    pub fn window_bytes(&self) -> u64 {
        self.fitted_window_bytes.max(LEAST_WINDOW_BYTES)
    }

    /// Returns the memory to which the next records, of about `bytes`, must be added with `cipher`.
    /// [`finish_records`](Self::finish_records) follows.
    #[inline]
    pub fn begin_records(&mut self, cipher: &Cipher, bytes: usize) -> &mut Vec<u8> {
        if self.blocks.back().is_none_or(|last| last.bytes.len() + bytes > SHARED_BLOCK_BYTES) {
            let mut block = self.spare.pop().unwrap_or_default();
            self.spare_bytes -= block.capacity();
            block.reserve_exact(bytes);
            self.blocks.push_back(Block {
                start: self.sealed,
                bytes: block,
                cipher: cipher.clone(),
            });
        }
        let last = self.blocks.len() - 1;
        &mut self.blocks[last].bytes
    }

    #[inline]
    pub fn finish_records(&mut self) {
        self.sealed = self.blocks.back().map_or(self.sealed, Block::end);
    }

    /// The next bytes for the socket.
    #[inline]
    pub fn unsent(&self) -> &[u8] {
        let block = self.blocks.iter().rev().find(|block| block.start <= self.sent);
        block.map_or(&[], |block| &block.bytes[(self.sent - block.start) as usize..])
    }

    /// Notes that the other end has all up to `position`.
    #[inline]
    pub fn acknowledge(&mut self, position: u64) -> Result<(), Damage> {
        if position > self.sealed {
            return Err(Damage);
        }
        self.received = self.received.max(position);
        self.sent = self.sent.max(position);
        while let Some(mut block) = self.blocks.pop_front_if(|first| first.end() <= position) {
            if self.spare_bytes as u64 <= 2 * self.window_bytes() {
                block.bytes.clear();
                self.spare_bytes += block.bytes.capacity();
                self.spare.push(block.bytes);
            }
        }
        Ok(())
    }

    /// Seals anew, with a new socket's `cipher`, all that follows `position`.
    pub fn rewind(&mut self, position: u64, cipher: &mut Cipher) -> Result<(), Damage> {
        if !self.is_between_records(position) {
            return Err(Damage);
        }
        self.acknowledge(position)?;
        (self.sealed, self.sent) = (position, position);
        let mut opened = vec![0; MAX_PAYLOAD_BYTES + OVERHEAD_BYTES];
        for Block { start, bytes, cipher: mut old } in std::mem::take(&mut self.blocks) {
            let (resealed, mut offset) = (self.begin_records(cipher, bytes.len()), 0);
            while let Some(length) = record::length(&bytes[offset..])? {
                let body = record::open(&bytes[offset..][..length], &mut old, &mut opened)?;
                if start + offset as u64 >= position {
                    record::append(resealed, cipher, [body, &[]]);
                }
                offset += length;
            }
            self.finish_records();
        }
        Ok(())
    }

    pub fn free_spare_memory(&mut self) {
        (self.spare, self.spare_bytes) = Default::default();
    }

    #[cfg(test)]
    pub fn held_bytes(&self) -> usize {
        self.blocks.iter().map(|block| &block.bytes).chain(&self.spare).map(Vec::capacity).sum()
    }

    /// Whether `position` is kept, and is the start of a record or the end of the last.
    fn is_between_records(&self, position: u64) -> bool {
        let Some(block) = self.blocks.iter().rev().find(|block| block.start <= position) else {
            return position == self.sealed;
        };
        let next = |&offset: &usize| Some(offset + record::length(&block.bytes[offset..]).ok()??);
        let mut offsets = std::iter::successors(Some(0), next);
        position >= self.received && offsets.any(|offset| block.start + offset as u64 == position)
    }
}

impl Block {
    #[inline]
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}
