//! ResNet-50's parameters, worked out from its architecture and named as torchvision names them.

use super::tensors::Tensor;

/// Bottleneck blocks in each of the four stages.
const BLOCKS: [usize; 4] = [3, 4, 6, 3];
/// A block's output channels over its inner ones.
const EXPANSION: usize = 4;
const CLASSES: usize = 1000;

/// The trainable tensors, in forward order.
pub fn resnet50() -> Vec<Tensor> {
    let mut tensors = Vec::new();
    let mut add = |name, count| tensors.push(Tensor { name, count });
    // A convolution has no bias, and the batch norm after it has a scale and a shift.
    let mut convolution = |name: String, norm: String, inputs, outputs, kernel: usize| {
        add(format!("{name}.weight"), inputs * outputs * kernel * kernel);
        add(format!("{norm}.weight"), outputs);
        add(format!("{norm}.bias"), outputs);
    };

    let mut channels = 64;
    convolution("conv1".into(), "bn1".into(), 3, channels, 7);
    for (stage, blocks) in BLOCKS.into_iter().enumerate() {
        let width = 64 << stage;
        let outputs = width * EXPANSION;
        for block in 0..blocks {
            let name = |part| format!("layer{}.{block}.{part}", stage + 1);
            convolution(name("conv1"), name("bn1"), channels, width, 1);
            convolution(name("conv2"), name("bn2"), width, width, 3);
            convolution(name("conv3"), name("bn3"), width, outputs, 1);
            if channels != outputs {
                convolution(name("downsample.0"), name("downsample.1"), channels, outputs, 1);
            }
            channels = outputs;
        }
    }
    add("fc.weight".into(), channels * CLASSES);
    add("fc.bias".into(), CLASSES);
    tensors
}

#[cfg(test)]
mod tests {
    #[test]
    fn has_the_published_parameter_count() {
        let tensors = super::resnet50();
        assert_eq!(tensors.len(), 161);
        assert_eq!(tensors.iter().map(|tensor| tensor.count).sum::<usize>(), 25_557_032);
    }
}
