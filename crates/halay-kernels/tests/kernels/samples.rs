//! Inputs for the tests, and buffers that hold them at any address.

use std::fmt::Debug;

use halay_core::DType;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::reference::{from_float, limits, wrap};

/// Either side of each vector width and unrolled loop.
pub const LENGTHS: &[usize] = &[0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 63, 65, 129, 255, 257, 4099];
/// Distances from the start of a cache line.
pub const OFFSETS: &[usize] = &[0, 1, 3, 16, 40, 63];

const CACHE_LINE: usize = 64;
const GUARD: u8 = 0xa5;

/// Elements at a chosen offset from a cache line, between guard bytes.
pub struct Buffer {
    dtype: DType,
    storage: Vec<u8>,
    range: std::ops::Range<usize>,
}

impl Buffer {
    pub fn new(dtype: DType, elements: &[u64], offset: usize) -> Self {
        let bytes = elements.len() * dtype.size();
        let storage = vec![GUARD; bytes + 4 * CACHE_LINE];
        let start = storage.as_ptr().align_offset(CACHE_LINE) + CACHE_LINE + offset % CACHE_LINE;
        let mut buffer = Self { dtype, storage, range: start..start + bytes };
        for (slot, element) in buffer.bytes_mut().chunks_mut(dtype.size()).zip(elements) {
            slot.copy_from_slice(&element.to_le_bytes()[..dtype.size()]);
        }
        buffer
    }

    /// Room for `count` elements, holding junk.
    pub fn output(dtype: DType, count: usize, offset: usize) -> Self {
        Self::new(dtype, &vec![0x5a5a_5a5a_5a5a_5a5a; count], offset)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.storage[self.range.clone()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.range.clone()]
    }

    /// Checks the elements and the guards. `case` describes the inputs of one element.
    #[track_caller]
    pub fn assert_holds<Case: Debug>(&self, expected: &[u64], case: impl Fn(usize) -> Case) {
        assert_eq!(self.range.len(), expected.len() * self.dtype.size());
        for (index, bytes) in self.bytes().chunks(self.dtype.size()).enumerate() {
            let actual = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let (wanted, count) = (expected[index], expected.len());
            assert!(
                actual == wanted,
                "element {index} of {count} is {actual:x}, not {wanted:x}, for {:x?}",
                case(index)
            );
        }
        let mut guards =
            self.storage[..self.range.start].iter().chain(&self.storage[self.range.end..]);
        assert!(guards.all(|&byte| byte == GUARD), "wrote outside the slice");
    }
}

/// The values most likely to go wrong.
pub fn edges(dtype: DType) -> Vec<u64> {
    if !dtype.is_float() {
        let (least, greatest) = limits(dtype);
        let values = [0, 1, 2, 3, 10, 100, least, least + 1, greatest, greatest - 1, (1 << 53) + 1];
        return values
            .iter()
            .flat_map(|&value| [wrap(dtype, value), wrap(dtype, -value)])
            .collect();
    }
    let (infinity, nan) = (from_float(dtype, f64::INFINITY), from_float(dtype, f64::NAN));
    let least_normal = 1 << infinity.trailing_zeros();
    let sign = 1 << (8 * dtype.size() - 1);
    let tiny = [0, 1, 2, 3, least_normal - 1, least_normal, least_normal + 1];
    let huge_and_nan = [infinity - 1, infinity, infinity + 1, nan, nan + 5, sign - 1];
    let ordinary = [0.1, 0.5, 1.0, 1.5, 3.0, 127.9, 255.5, 30000.0, 65520.0];
    let integer_limits = [7, 8, 15, 16, 31, 32, 63, 64].map(|bits| (1u128 << bits) as f64);
    let values = ordinary.into_iter().chain(integer_limits).map(|value| from_float(dtype, value));
    values.chain(tiny).chain(huge_and_nan).flat_map(|bits| [bits, bits | sign]).collect()
}

/// Every ordered pair of edge values.
pub fn edge_pairs(dtype: DType) -> (Vec<u64>, Vec<u64>) {
    let edges = edges(dtype);
    edges.iter().flat_map(|&a| edges.iter().map(move |&b| (a, b))).unzip()
}

/// All 65,536 bit patterns of a half.
pub fn every_half() -> Vec<u64> {
    (0..1 << 16).collect()
}

/// A repeatable mix of edge values, ordinary numbers and arbitrary bits.
pub fn mixed(dtype: DType, count: usize, seed: u64) -> Vec<u64> {
    let edges = edges(dtype);
    let mut state = seed;
    let mut random = move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        state ^ state >> 32
    };
    let element = |_| match (random() % 4, random()) {
        (0, bits) => edges[bits as usize % edges.len()],
        (1, bits) => from_float(dtype, f64::from(bits as i32) / f64::from(1 << 24)),
        (_, bits) => wrap(dtype, bits.into()),
    };
    (0..count).map(element).collect()
}

pub fn any_dtype() -> impl Strategy<Value = DType> {
    prop::sample::select(DType::ALL)
}

/// Runs a property on the same cases every time.
pub fn for_all<S: Strategy>(cases: S, property: impl Fn(S::Value)) {
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&cases, |case| {
        property(case);
        Ok(())
    });
    outcome.unwrap();
}
