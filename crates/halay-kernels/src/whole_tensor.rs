//! Work that looks at more than one element at a time: Adasum, and the search for NaN.

use bytemuck::{cast_slice, cast_slice_mut};
use halay_core::DType;

use crate::cast::cast;
use crate::{Kernels, float_mode};

/// Elements are widened to `f64` this many at a time.
const TILE: usize = 512;
/// Independent sums, which vectorise without changing the order of any one.
const LANES: usize = 8;
/// The square root of the least normal `f64`. A smaller squared norm counts as zero.
const LEAST_SQUARED_NORM: f64 = 1.4916681462400413e-154;

/// `a·b`, `|a|²` and `|b|²`. Those of a tensor's parts add up to those of the whole.
pub type Products = [f64; 3];

impl Kernels {
    /// The products that Adasum needs, of two slices of floats.
    pub fn products(&self, dtype: DType, a: &[u8], b: &[u8]) -> Products {
        let (mut tiles, mut products) = ([[0.0; TILE]; 2], [0.0; 3]);
        float_mode::in_default(|| {
            let mut sums = [[0.0; LANES]; 3];
            for (a, b) in a.chunks(TILE * dtype.size()).zip(b.chunks(TILE * dtype.size())) {
                let [wide_a, wide_b] = &mut tiles;
                let (a, b) = (self.widen_tile(dtype, a, wide_a), self.widen_tile(dtype, b, wide_b));
                for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
                    for lane in 0..LANES {
                        sums[0][lane] += a[lane] * b[lane];
                        sums[1][lane] += a[lane] * a[lane];
                        sums[2][lane] += b[lane] * b[lane];
                    }
                }
            }
            products = sums.map(|lanes| lanes.iter().sum());
        });
        products
    }

    /// Replaces `a` with its Adasum with `b`, given the `products` of the whole tensors.
    pub fn adasum(&self, dtype: DType, products: Products, a: &mut [u8], b: &[u8]) {
        let mut tiles = [[0.0; TILE]; 2];
        float_mode::in_default(|| {
            let [dot, norms @ ..] = products;
            let [of_a, of_b] = norms
                .map(|norm| if norm < LEAST_SQUARED_NORM { 1.0 } else { 1.0 - dot / norm * 0.5 });
            for (out, b) in a.chunks_mut(TILE * dtype.size()).zip(b.chunks(TILE * dtype.size())) {
                let [wide_a, wide_b] = &mut tiles;
                let (a, b) =
                    (self.widen_tile(dtype, out, wide_a), self.widen_tile(dtype, b, wide_b));
                a.iter_mut().zip(b).for_each(|(a, b)| *a = of_a * *a + of_b * *b);
                let combined = cast_slice(&a[..out.len() / dtype.size()]);
                cast(self.cpu, dtype, out, DType::F64, combined);
            }
        });
    }

    /// The place and value of the first NaN or infinity.
    pub fn first_not_finite(&self, dtype: DType, data: &[u8]) -> Option<(usize, f64)> {
        let mut tile = [0.0; TILE];
        let floats = if dtype.is_float() { data } else { &[] };
        floats.chunks(TILE * dtype.size()).enumerate().find_map(|(index, elements)| {
            let values = self.widen_tile(dtype, elements, &mut tile);
            // A fold with no early exit vectorises.
            let suspect = values.iter().fold(false, |found, value| found | !value.is_finite());
            let at = suspect.then(|| values.iter().position(|value| !value.is_finite()))??;
            Some((index * TILE + at, values[at]))
        })
    }

    /// Pads with zeros to a whole number of lanes.
    fn widen_tile<'a>(
        &self,
        dtype: DType,
        from: &[u8],
        tile: &'a mut [f64; TILE],
    ) -> &'a mut [f64] {
        let count = from.len() / dtype.size();
        let padded = &mut tile[..count.next_multiple_of(LANES)];
        padded[count..].fill(0.0);
        cast(self.cpu, DType::F64, cast_slice_mut(&mut padded[..count]), dtype, from);
        padded
    }
}
