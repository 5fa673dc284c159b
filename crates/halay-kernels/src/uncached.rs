//! Copies whose output goes past the caches, straight to memory.
//!
//! A plain store first reads its line from memory. Skipping that halves the time to write an output
//! that would not stay in the cache anyway. `memcpy` does so only within one large call.
#![allow(unsafe_code)]

use std::ops::Range;

const LINE_BYTES: usize = 64;

/// Copies `from` to `out`.
pub fn copy(out: &mut [u8], from: &[u8]) {
    assert_eq!(out.len(), from.len());
    let (lines, ends) = cut(out);
    ends.into_iter().for_each(|end| out[end.clone()].copy_from_slice(&from[end]));
    fill_lines(&mut out[lines.clone()], from[lines].as_chunks().0.iter().copied());
}

/// Copies `incoming` to `out`, and `next` to `incoming`, which stays in the cache.
pub fn copy_and_refill(out: &mut [u8], incoming: &mut [u8], next: &[u8]) {
    assert_eq!([out.len(); 2], [incoming.len(), next.len()]);
    let (lines, ends) = cut(out);
    for end in ends {
        out[end.clone()].copy_from_slice(&incoming[end.clone()]);
        incoming[end.clone()].copy_from_slice(&next[end]);
    }
    let (incoming, next) = (&mut incoming[lines.clone()], &next[lines.clone()]);
    let pairs = incoming.as_chunks_mut().0.iter_mut().zip(next.as_chunks().0);
    fill_lines(&mut out[lines], pairs.map(|(incoming, next)| std::mem::replace(incoming, *next)));
}

/// The whole cache lines of `out`, and what lies before and after them.
fn cut(out: &[u8]) -> (Range<usize>, [Range<usize>; 2]) {
    let start = (out.as_ptr().addr().wrapping_neg() % LINE_BYTES).min(out.len());
    let end = out.len() - (out.len() - start) % LINE_BYTES;
    (start..end, [0..start, end..out.len()])
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn fill_lines(out: &mut [u8], lines: impl Iterator<Item = [u8; LINE_BYTES]>) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let (_, out, _) = bytemuck::pod_align_to_mut::<u8, [__m128i; 4]>(out);
    for (out, line) in out.iter_mut().zip(lines) {
        for (out, part) in out.iter_mut().zip(bytemuck::cast::<_, [__m128i; 4]>(line)) {
            // SAFETY: `out` is aligned and ours, and nothing touches it again before the fence.
            unsafe { _mm_stream_si128(out, part) };
        }
    }
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() };
}

/// Arm's cores see a run of whole lines, and skip the reads by themselves.
#[cfg(not(target_arch = "x86_64"))]
fn fill_lines(out: &mut [u8], lines: impl Iterator<Item = [u8; LINE_BYTES]>) {
    out.as_chunks_mut().0.iter_mut().zip(lines).for_each(|(out, line)| *out = line);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_writes_its_own_bytes_and_no_others() {
        let pattern = |seed: usize| Vec::from_iter((0..300).map(|at| (at * 7 + seed) as u8));
        for part in (0..70).flat_map(|start| (start..300).map(move |end| start..end)) {
            let (incoming, next) = (&pattern(1)[..part.len()], &pattern(2)[..part.len()]);
            let (mut expected, mut copied, mut refilled) = (pattern(0), pattern(0), pattern(0));
            let mut slot = incoming.to_vec();
            expected[part.clone()].copy_from_slice(incoming);
            copy(&mut copied[part.clone()], incoming);
            copy_and_refill(&mut refilled[part.clone()], &mut slot, next);
            assert!(copied == expected && refilled == expected && slot == next, "{part:?}");
        }
    }
}
