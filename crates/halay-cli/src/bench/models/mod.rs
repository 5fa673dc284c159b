//! Well-known models' parameters, worked out from their architectures. They are named as torchvision
//! and Hugging Face name them, and images are 224 pixels square.

mod bert;
mod classic;
mod resnet;

use super::tensors::Tensor;

const CLASSES: usize = 1000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Model {
    Alexnet,
    Vgg16,
    Resnet50,
    BertBase,
}

impl Model {
    /// The trainable tensors, in forward order.
    pub fn tensors(self) -> Vec<Tensor> {
        let mut layers = Layers(Vec::new());
        match self {
            Model::Alexnet => classic::alexnet(&mut layers),
            Model::Vgg16 => classic::vgg16(&mut layers),
            Model::Resnet50 => resnet::resnet50(&mut layers),
            Model::BertBase => bert::base(&mut layers),
        }
        layers.0
    }
}

struct Layers(Vec<Tensor>);

impl Layers {
    /// A matrix or a convolution's kernels, applied at so many positions of a sample.
    fn weight(&mut self, name: &str, count: usize, positions: usize) {
        self.0.push(Tensor { name: format!("{name}.weight"), count, uses: positions });
    }

    /// A weight and a bias, each of whose `outputs` depends on so many `inputs`.
    fn affine(&mut self, name: &str, inputs: usize, outputs: usize, positions: usize) {
        self.weight(name, inputs * outputs, positions);
        self.0.push(Tensor { name: format!("{name}.bias"), count: outputs, uses: 0 });
    }

    /// A scale and a shift.
    fn norm(&mut self, name: &str, channels: usize) {
        self.affine(name, 1, channels, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_has_the_published_parameters_and_multiplications() {
        for (model, count, parameters, giga_multiplications) in [
            (Model::Alexnet, 16, 61_100_840, Some("0.71")),
            (Model::Vgg16, 32, 138_357_544, Some("15.47")),
            (Model::Resnet50, 161, 25_557_032, Some("4.09")),
            (Model::BertBase, 199, 109_482_240, None),
        ] {
            let tensors = model.tensors();
            assert_eq!(tensors.len(), count);
            assert_eq!(tensors.iter().map(|tensor| tensor.count).sum::<usize>(), parameters);
            let work = format!("{:.2}", tensors.iter().map(Tensor::work).sum::<f64>() / 1e9);
            assert!(giga_multiplications.is_none_or(|published| published == work), "{work}");
        }
    }
}
