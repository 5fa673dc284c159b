//! ResNet-50.

use super::{CLASSES, Layers};

/// Bottleneck blocks in each of the four stages.
const BLOCKS: [usize; 4] = [3, 4, 6, 3];
/// A block's output channels over its inner ones.
const EXPANSION: usize = 4;

pub fn resnet50(layers: &mut Layers) {
    // A convolution has no bias, since a batch norm follows it. `side` is that of its output.
    let mut convolution = |name: String, norm: String, inputs: usize, outputs, side: usize| {
        layers.weight(&name, inputs * outputs, side * side);
        layers.norm(&norm, outputs);
    };

    let (mut channels, mut input_side) = (64, 56);
    convolution("conv1".into(), "bn1".into(), 3 * 7 * 7, channels, 112);
    for (stage, blocks) in BLOCKS.into_iter().enumerate() {
        let (width, side) = (64 << stage, 56 >> stage);
        let outputs = width * EXPANSION;
        for block in 0..blocks {
            let name = |part| format!("layer{}.{block}.{part}", stage + 1);
            convolution(name("conv1"), name("bn1"), channels, width, input_side);
            convolution(name("conv2"), name("bn2"), width * 3 * 3, width, side);
            convolution(name("conv3"), name("bn3"), width, outputs, side);
            if channels != outputs {
                convolution(name("downsample.0"), name("downsample.1"), channels, outputs, side);
            }
            (channels, input_side) = (outputs, side);
        }
    }
    layers.affine("fc", channels, CLASSES, 1);
}
