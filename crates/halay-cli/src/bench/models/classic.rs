//! AlexNet and VGG-16: convolutions that do most of the work, and then dense layers that hold most
//! of the parameters.

use super::{CLASSES, Layers};

const HIDDEN: usize = 4096;

pub fn alexnet(layers: &mut Layers) {
    let mut channels = 3;
    for (place, outputs, kernel, side) in
        [(0, 64, 11, 55), (3, 192, 5, 27), (6, 384, 3, 13), (8, 256, 3, 13), (10, 256, 3, 13)]
    {
        let inputs = channels * kernel * kernel;
        layers.affine(&format!("features.{place}"), inputs, outputs, side * side);
        channels = outputs;
    }
    classifier(layers, channels * 6 * 6, [1, 4, 6]);
}

pub fn vgg16(layers: &mut Layers) {
    let (mut channels, mut side, mut place) = (3, 224, 0);
    for (convolutions, outputs) in [(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)] {
        // Each activation and each pooling has a place too.
        for _ in 0..convolutions {
            layers.affine(&format!("features.{place}"), channels * 3 * 3, outputs, side * side);
            (channels, place) = (outputs, place + 2);
        }
        (side, place) = (side / 2, place + 1);
    }
    classifier(layers, channels * side * side, [0, 3, 6]);
}

fn classifier(layers: &mut Layers, features: usize, places: [usize; 3]) {
    let widths = [features, HIDDEN, HIDDEN, CLASSES];
    for (place, widths) in places.into_iter().zip(widths.windows(2)) {
        layers.affine(&format!("classifier.{place}"), widths[0], widths[1], 1);
    }
}
