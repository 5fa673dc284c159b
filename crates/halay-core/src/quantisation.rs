//! How large quantised elements are on the wire.

use crate::Compression;

/// The elements that share one step.
pub const BLOCK: usize = 64;
/// A tensor of up to so many elements gains too little, and is often a bias or a norm's weight.
pub const MOST_EXACT_ELEMENTS: usize = 4096;
/// The step is a `bf16`.
pub const STEP_BYTES: usize = 2;

/// How one tensor of a quantised call travels between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// As `f32`.
    Exact,
    /// Each block is its step, and then each element as a multiple of that.
    Int8,
    /// The same, with element `i + 32` in the upper half of element `i`'s byte.
    Int4,
}

impl Format {
    /// That of a tensor of so many `elements`.
    pub fn of(compression: Option<Compression>, elements: usize) -> Self {
        match compression.filter(|_| elements > MOST_EXACT_ELEMENTS) {
            Some(Compression::Int8) => Format::Int8,
            Some(Compression::Int4) => Format::Int4,
            _ => Format::Exact,
        }
    }

    /// What so many `elements` take, in whole blocks.
    pub const fn bytes(self, elements: usize) -> usize {
        elements.div_ceil(BLOCK)
            * match self {
                Format::Exact => BLOCK * size_of::<f32>(),
                Format::Int8 => STEP_BYTES + BLOCK,
                Format::Int4 => STEP_BYTES + BLOCK / 2,
            }
    }

    /// The most by which an element of a sum errs with no feedback, as a share of the sum over the
    /// ranks of the greatest magnitude in its block. It is half a step, twice.
    pub const fn error_bound(self) -> f64 {
        match self {
            Format::Exact => 0.0,
            Format::Int8 => 1.0 / 120.0,
            Format::Int4 => 1.0 / 6.8,
        }
    }
}
