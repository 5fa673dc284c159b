//! Block quantisation, with error feedback.
//!
//! A block's *step* is its greatest magnitude over the greatest code, rounded up to a `bf16`. The
//! residual has no say in it, and adds at most one step to an element in one call. So the error of
//! a call is bounded by its own inputs, whatever came before, and a zero block stays zero.
//!
//! Everything here must be inlined into its caller in `isa` to get that instruction set.

use halay_core::quantisation::{BLOCK, Format, STEP_BYTES};

use crate::halves::{BF16_NAN, bf16_to_f32};
use crate::prefetch::prefetch_beyond;

/// The elements that share one step.
pub type Block = [f32; BLOCK];

/// The bytes of a block on the wire. Loops over arrays have no bounds to check, and so no tail.
const INT8: usize = Format::Int8.bytes(BLOCK);
const INT4: usize = Format::Int4.bytes(BLOCK);
/// Adding it leaves the nearest whole number in the low bits, in two's complement.
const ROUNDER: f32 = (3 << 22) as f32;
/// The bits of 2^127. From there a code times its step could overflow, so it counts as infinite.
const TOO_GREAT: u32 = 0x7f00_0000;
/// A residual of more steps than this is from much greater values.
const STALE_STEPS: f32 = 4.0;

/// A sample of a residual, against the values that it was added to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Staleness {
    /// The blocks that were finite and not zero.
    pub blocks: usize,
    /// Those of them whose first residual was far over a step.
    pub stale: usize,
}

#[inline(always)]
pub(crate) fn quantise(
    format: Format,
    wire: &mut [u8],
    blocks: &[Block],
    residual: Option<&mut [Block]>,
) -> Staleness {
    match format {
        Format::Int4 => quantise_to::<INT4>(wire, blocks, residual),
        _ => quantise_to::<INT8>(wire, blocks, residual),
    }
}

#[inline(always)]
pub(crate) fn dequantise(format: Format, blocks: &mut [Block], wire: &[u8], adds: bool) {
    match (format, adds) {
        (Format::Int4, false) => dequantise_from::<INT4, false>(blocks, wire),
        (Format::Int4, true) => dequantise_from::<INT4, true>(blocks, wire),
        (_, false) => dequantise_from::<INT8, false>(blocks, wire),
        (_, true) => dequantise_from::<INT8, true>(blocks, wire),
    }
}

#[inline(always)]
fn quantise_to<const BYTES: usize>(
    wire: &mut [u8],
    blocks: &[Block],
    mut residual: Option<&mut [Block]>,
) -> Staleness {
    let (top, mut staleness) = (if BYTES == INT4 { 7.0 } else { 127.0 }, Staleness::default());
    let wire = wire.as_chunks_mut::<BYTES>().0;
    for index in 0..blocks.len() {
        let (wire, values) = (&mut wire[index], &blocks[index]);
        prefetch_beyond(values);
        let step = step_of(values, top);
        [wire[0], wire[1]] = step.to_le_bytes();
        if step == 0 || step == BF16_NAN {
            wire[STEP_BYTES..].fill(0);
            continue;
        }
        let (step, mut codes) = (bf16_to_f32(step), [0; BLOCK]);
        let inverse = 1.0 / step;
        match &mut residual {
            None => {
                for lane in 0..BLOCK {
                    codes[lane] = (within(values[lane] * inverse, top) + ROUNDER).to_bits();
                }
            }
            Some(residual) => {
                let residual = &mut residual[index];
                prefetch_beyond(residual);
                staleness.blocks += 1;
                staleness.stale += usize::from(residual[0].abs() > STALE_STEPS * step);
                for lane in 0..BLOCK {
                    let wanted = values[lane] + within(residual[lane], step);
                    let rounded = within(wanted * inverse, top) + ROUNDER;
                    residual[lane] += values[lane] - (rounded - ROUNDER) * step;
                    codes[lane] = rounded.to_bits();
                }
            }
        }
        for lane in 0..BYTES - STEP_BYTES {
            wire[STEP_BYTES + lane] = match BYTES {
                INT4 => codes[lane] & 0xf | codes[lane + BLOCK / 2] << 4,
                _ => codes[lane],
            } as u8;
        }
    }
    staleness
}

#[inline(always)]
fn dequantise_from<const BYTES: usize, const ADDS: bool>(blocks: &mut [Block], wire: &[u8]) {
    let wire = wire.as_chunks::<BYTES>().0;
    for index in 0..blocks.len() {
        let (values, wire) = (&mut blocks[index], &wire[index]);
        prefetch_beyond(values);
        let step = bf16_to_f32(u16::from_le_bytes([wire[0], wire[1]]));
        let mut put = |lane: usize, code: i32| {
            let value = code as f32 * step;
            values[lane] = if ADDS { values[lane] + value } else { value };
        };
        for lane in 0..BYTES - STEP_BYTES {
            let byte = i32::from(wire[STEP_BYTES + lane] as i8);
            if BYTES == INT4 {
                put(lane, byte << 28 >> 28);
                put(lane + BLOCK / 2, byte >> 4);
            } else {
                put(lane, byte);
            }
        }
    }
}

/// As the bits of a `bf16`. It is a normal number, so that it has an inverse, or zero or NaN.
#[inline(always)]
fn step_of(values: &Block, top: f32) -> u16 {
    let mut greatest = 0;
    for value in values {
        greatest = greatest.max(value.abs().to_bits());
    }
    match greatest {
        0 => 0,
        TOO_GREAT.. => BF16_NAN,
        _ => {
            let step = (f32::from_bits(greatest) / top).max(f32::MIN_POSITIVE);
            step.to_bits().div_ceil(1 << 16) as u16
        }
    }
}

/// Unlike `clamp`, this is two instructions.
#[inline(always)]
fn within(value: f32, limit: f32) -> f32 {
    let value = if value < limit { value } else { limit };
    if value > -limit { value } else { -limit }
}
