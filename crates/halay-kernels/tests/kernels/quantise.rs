//! Quantisation, with and without feedback.

use halay_core::quantisation::{BLOCK, Format};
use halay_core::{DType, bf16};
use halay_kernels::{Block, Kernels};

use crate::samples::mixed;

crate::tests!(matches_the_reference_on_any_values, a_residual_is_never_over_half_the_greatest_step);

const FORMATS: [(Format, f32); 2] = [(Format::Int8, 127.0), (Format::Int4, 7.0)];

/// Every other block has edge values. The rest are of one magnitude, down to the subnormals.
fn blocks(seed: u64) -> Vec<Block> {
    let bits = mixed(DType::F32, 40 * BLOCK, seed);
    let block = |(index, bits): (usize, &[u64])| {
        let scale = 2f64.powi((bits[0] % 280) as i32 - 165);
        let like = |lane: usize| ((bits[lane] % 2001) as f64 - 1000.0) * scale;
        std::array::from_fn(|lane| match index % 2 {
            0 => f32::from_bits(bits[lane] as u32),
            _ => like(lane) as f32,
        })
    };
    bits.chunks(BLOCK).enumerate().map(block).chain([[0.0; BLOCK]]).collect()
}

fn step_of(block: &Block, top: f32) -> f32 {
    if !block.iter().all(|value| value.abs() < 2f32.powi(127)) {
        return f32::NAN;
    }
    let greatest = block.iter().fold(0f32, |most, value| most.max(value.abs()));
    let least = if greatest > 0.0 { (greatest / top).max(f32::MIN_POSITIVE) } else { 0.0 };
    let near = bf16::from_f32(least);
    bf16::from_bits(near.to_bits() + u16::from(near.to_f32() < least)).to_f32()
}

/// The block as it arrives.
fn reference(block: &Block, residual: &mut Block, top: f32) -> Block {
    let step = step_of(block, top);
    if step.is_nan() || step == 0.0 {
        return [step; BLOCK];
    }
    std::array::from_fn(|lane| {
        let wanted = block[lane] + residual[lane].clamp(-step, step);
        let code = (wanted * (1.0 / step)).round_ties_even().clamp(-top, top) as i32;
        residual[lane] += block[lane] - code as f32 * step;
        code as f32 * step
    })
}

fn bits(blocks: &[Block]) -> Vec<u32> {
    blocks.as_flattened().iter().map(|value| value.to_bits()).collect()
}

fn matches_the_reference_on_any_values(kernels: &Kernels) {
    for ((format, top), has_feedback) in
        FORMATS.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (mut residual, mut theirs) = (vec![[0.0; BLOCK]; 41], vec![[0.0; BLOCK]; 41]);
        for seed in 0..60 {
            let values = blocks(seed / 3);
            let (mut wire, mut got) = (vec![0xa5; format.bytes(41 * BLOCK)], values.clone());
            kernels.quantise(format, &mut wire, &values, has_feedback.then_some(&mut residual));
            kernels.dequantise(format, &mut got, &wire, false);
            let pairs = values.iter().zip(&mut theirs);
            let expected = Vec::from_iter(pairs.map(|(block, kept)| reference(block, kept, top)));
            if !has_feedback {
                theirs.fill([0.0; BLOCK]);
            }
            assert!(bits(&got) == bits(&expected), "{format:?}, seed {seed}");
            assert!(residual == theirs, "{format:?}, seed {seed}");

            kernels.dequantise(format, &mut got, &wire, true);
            let doubled = Vec::from_iter(expected.iter().map(|block| block.map(|x| x + x)));
            assert!(bits(&got) == bits(&doubled), "{format:?}, seed {seed}");
        }
    }
}

fn a_residual_is_never_over_half_the_greatest_step(kernels: &Kernels) {
    for (format, top) in FORMATS {
        let (mut residual, mut steps) = (vec![[0f32; BLOCK]; 41], [0f32; 41]);
        for seed in 0..300 {
            let values = blocks(seed / 100);
            let mut wire = vec![0; format.bytes(41 * BLOCK)];
            kernels.quantise(format, &mut wire, &values, Some(&mut residual));
            for ((step, block), kept) in steps.iter_mut().zip(&values).zip(&residual) {
                *step = step.max(step_of(block, top));
                assert!(kept.iter().all(|x| x.abs() <= 0.51 * *step), "{format:?}, seed {seed}");
            }
        }
    }
}
