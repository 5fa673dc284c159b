//! What happens to elements between a caller's tensor and the wire.

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use halay_core::{DType, Op, Reduction};
use halay_engine::Operation;
use halay_kernels::{Kernels, lanes_per_element};

/// Prescaled elements wait here, in cache, to be converted.
const TILE_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
pub struct Codec {
    dtype: DType,
    reduction: Reduction,
    /// The type that travels, and how it is combined.
    pub wire: DType,
    pub op: Op,
    /// An integer average travels as sums of 64-bit lanes, which cannot overflow.
    is_widened: bool,
}

impl Codec {
    #[inline]
    pub fn new(&Operation { dtype, reduction, .. }: &Operation) -> Self {
        let is_widened = reduction.op == Op::Average && !dtype.is_float();
        let (wire, op) = if is_widened {
            (DType::I64, Op::Sum)
        } else {
            (reduction.wire_type(dtype), reduction.op)
        };
        Codec { dtype, reduction, wire, op, is_widened }
    }

    /// Whether the elements can travel as they are.
    #[inline]
    pub fn is_identity(&self) -> bool {
        !self.converts() && self.reduction.prescale == 1.0 && self.reduction.postscale == 1.0
    }

    /// What `bytes` of a tensor become.
    #[inline]
    pub fn wire_bytes(&self, bytes: usize) -> usize {
        if self.converts() {
            (bytes / self.dtype.size()).saturating_mul(self.wire_size())
        } else {
            bytes
        }
    }

    /// How much of a tensor becomes `wire_bytes`.
    pub fn tensor_bytes(&self, wire_bytes: usize) -> usize {
        wire_bytes / self.wire_size() * self.dtype.size()
    }

    pub fn encode(&self, kernels: &Kernels, wire: &mut [u8], input: &[u8]) {
        if self.reduction.prescale == 1.0 {
            return self.convert(kernels, wire, input);
        }
        let mut tile = [0; TILE_BYTES];
        for (wire, input) in
            wire.chunks_mut(self.wire_bytes(TILE_BYTES)).zip(input.chunks(TILE_BYTES))
        {
            let scaled = &mut tile[..input.len()];
            scaled.copy_from_slice(input);
            kernels.scale(self.dtype, self.reduction.prescale, scaled);
            self.convert(kernels, wire, scaled);
        }
    }

    /// What a rank that has joined contributes: the value that changes nothing.
    pub fn encode_nothing(&self, kernels: &Kernels, wire: &mut [u8]) {
        // A cast saturates, so the infinities serve integers too.
        let neutral: f64 = match self.op {
            Op::Product => 1.0,
            Op::Min => f64::INFINITY,
            Op::Max => f64::NEG_INFINITY,
            Op::BitAnd => return wire.fill(u8::MAX),
            _ => return wire.fill(0),
        };
        let element = &mut [0; 8][..self.wire.size()];
        kernels.cast(self.wire, element, DType::F64, bytes_of(&neutral));
        wire.chunks_exact_mut(element.len()).for_each(|slot| slot.copy_from_slice(element));
    }

    pub fn decode(&self, kernels: &Kernels, ranks: usize, output: &mut [u8], wire: &[u8]) {
        if self.is_widened {
            kernels.narrow_mean(self.dtype, ranks as u32, output, cast_slice(wire));
        } else if self.converts() {
            kernels.cast(self.dtype, output, self.wire, wire);
        } else {
            kernels.copy(output, wire);
        }
        if self.reduction.postscale != 1.0 {
            kernels.scale(self.dtype, self.reduction.postscale, output);
        }
    }

    fn convert(&self, kernels: &Kernels, wire: &mut [u8], input: &[u8]) {
        if self.is_widened {
            kernels.widen(self.dtype, cast_slice_mut(wire), input);
        } else if self.converts() {
            kernels.cast(self.wire, wire, self.dtype, input);
        } else {
            kernels.copy(wire, input);
        }
    }

    #[inline]
    fn converts(&self) -> bool {
        self.is_widened || self.wire != self.dtype
    }

    fn wire_size(&self) -> usize {
        self.wire.size() * if self.is_widened { lanes_per_element(self.dtype) } else { 1 }
    }
}
