//! The loops that every kernel is made of, written for the compiler to vectorise.
//!
//! It cannot find the `f16` conversion instructions by itself, so a loop that touches `f16` first
//! goes through whole blocks with an [`F16Converter`], and takes only the rest by the element.
//!
//! Everything here must be inlined into its caller in `isa` to get that instruction set.

use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::isa::{BLOCK, F16Converter};
use crate::number::{Number, block_of};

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

/// As [`combine`], and `incoming[i] = out[i]`.
#[inline(always)]
pub(crate) fn combine_and_echo<T: Number>(
    converter: Option<impl F16Converter>,
    out: &mut [u8],
    own: Option<&[u8]>,
    incoming: &mut [u8],
    kernel: impl Fn(T::Value, T::Value) -> T::Value,
) {
    if T::PREFERS_BLOCKS {
        combine::<T>(converter, out, own, incoming, kernel);
        return incoming.copy_from_slice(out);
    }
    let out: &mut [T::Bytes] = cast_slice_mut(out);
    let (count, incoming): (_, &mut [T::Bytes]) = (out.len(), cast_slice_mut(incoming));
    let incoming = &mut incoming[..count];
    let step = |a, b| T::store(kernel(T::load(a), T::load(b)));
    match own.map(|own| &cast_slice::<_, T::Bytes>(own)[..count]) {
        None => {
            for index in 0..count {
                let result = step(out[index], incoming[index]);
                (out[index], incoming[index]) = (result, result);
            }
        }
        Some(own) => {
            for index in 0..count {
                let result = step(own[index], incoming[index]);
                (out[index], incoming[index]) = (result, result);
            }
        }
    }
}

/// `out[i] = incoming[i]`, and then `incoming[i] = next[i]`.
#[inline(always)]
pub(crate) fn copy_and_refill(out: &mut [u8], incoming: &mut [u8], next: &[u8]) {
    // Without the fence, the optimiser may make two calls of `memcpy` out of this.
    let ((out, out_rest), (next, next_rest)) = (out.as_chunks_mut::<32>(), next.as_chunks());
    let (incoming, incoming_rest) = incoming.as_chunks_mut();
    for ((out, incoming), next) in out.iter_mut().zip(incoming).zip(next) {
        *out = std::mem::replace(incoming, *next);
        compiler_fence(Ordering::SeqCst);
    }
    out_rest.copy_from_slice(incoming_rest);
    incoming_rest.copy_from_slice(next_rest);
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
