//! The three loops that every kernel is made of, written for the compiler to vectorise.
//!
//! It cannot find the `f16` conversion instructions by itself, so a loop that touches `f16` first
//! goes through whole blocks with an [`F16Converter`], and takes only the rest by the element.
//!
//! Everything here must be inlined into its caller in `isa` to get that instruction set.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::isa::{BLOCK, F16Converter};
use crate::number::{Number, block_of};

/// The slices of one reduction. `own` is `out` itself when `None`.
pub(crate) struct Operands<'a> {
    pub out: &'a mut [u8],
    pub own: Option<&'a [u8]>,
    pub incoming: &'a [u8],
}

impl Operands<'_> {
    pub(crate) fn split_at(self, bytes: usize) -> (Self, Self) {
        let out = self.out.split_at_mut(bytes);
        let own = self.own.map(|own| own.split_at(bytes)).unzip();
        let incoming = self.incoming.split_at(bytes);
        (
            Self { out: out.0, own: own.0, incoming: incoming.0 },
            Self { out: out.1, own: own.1, incoming: incoming.1 },
        )
    }
}

/// `out[i] = kernel(own[i], incoming[i])`
#[inline(always)]
pub(crate) fn combine<T: Number>(
    converter: Option<impl F16Converter>,
    out: &mut [u8],
    own: Option<&[u8]>,
    incoming: &[u8],
    kernel: impl Fn(T::Value, T::Value) -> T::Value,
) {
    let mut out: &mut [T::Bytes] = cast_slice_mut(out);
    let mut own: Option<&[T::Bytes]> = own.map(cast_slice);
    let mut incoming: &[T::Bytes] = cast_slice(incoming);
    if let Some(converter) = converter.filter(|_| T::PREFERS_BLOCKS) {
        let (out_blocks, incoming_blocks);
        (out_blocks, out) = out.as_chunks_mut::<BLOCK>();
        (incoming_blocks, incoming) = incoming.as_chunks();
        let own_blocks = own.map(|own| own.as_chunks().0);
        own = own.map(|own| own.as_chunks::<BLOCK>().1);
        zip(
            out_blocks,
            own_blocks,
            incoming_blocks,
            #[inline(always)]
            |a, b| {
                let (a, b) = (T::load_block(converter, a), T::load_block(converter, b));
                T::store_block(converter, block_of(|lane| kernel(a[lane], b[lane])))
            },
        );
    }
    zip(
        out,
        own,
        incoming,
        #[inline(always)]
        |a, b| T::store(kernel(T::load(a), T::load(b))),
    );
}

/// `out[i] = kernel(input[i])`
#[inline(always)]
pub(crate) fn map<In: Number, Out: Number>(
    converter: Option<impl F16Converter>,
    out: &mut [u8],
    input: &[u8],
    kernel: impl Fn(In::Value) -> Out::Value,
) {
    let mut out: &mut [Out::Bytes] = cast_slice_mut(out);
    let mut input: &[In::Bytes] = cast_slice(input);
    if let Some(converter) = converter.filter(|_| In::PREFERS_BLOCKS || Out::PREFERS_BLOCKS) {
        let (out_blocks, input_blocks);
        (out_blocks, out) = out.as_chunks_mut();
        (input_blocks, input) = input.as_chunks();
        for (out, &input) in out_blocks.iter_mut().zip(input_blocks) {
            let values = In::load_block(converter, input);
            *out = Out::store_block(converter, block_of(|lane| kernel(values[lane])));
        }
    }
    for (out, &input) in out.iter_mut().zip(input) {
        *out = Out::store(kernel(In::load(input)));
    }
}

/// `data[i] = kernel(data[i])`
#[inline(always)]
pub(crate) fn update<T: Number>(
    converter: Option<impl F16Converter>,
    data: &mut [u8],
    kernel: impl Fn(T::Value) -> T::Value,
) {
    let mut data: &mut [T::Bytes] = cast_slice_mut(data);
    if let Some(converter) = converter.filter(|_| T::PREFERS_BLOCKS) {
        let blocks;
        (blocks, data) = data.as_chunks_mut();
        for block in blocks {
            let values = T::load_block(converter, *block);
            *block = T::store_block(converter, block_of(|lane| kernel(values[lane])));
        }
    }
    for element in data {
        *element = T::store(kernel(T::load(*element)));
    }
}

#[inline(always)]
fn zip<T: Copy>(out: &mut [T], own: Option<&[T]>, incoming: &[T], step: impl Fn(T, T) -> T) {
    // Indices into slices of one known length vectorise more surely than nested iterators.
    let count = out.len();
    let incoming = &incoming[..count];
    match own.map(|own| &own[..count]) {
        None => {
            for index in 0..count {
                out[index] = step(out[index], incoming[index]);
            }
        }
        Some(own) => {
            for index in 0..count {
                out[index] = step(own[index], incoming[index]);
            }
        }
    }
}
