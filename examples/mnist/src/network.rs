//! A classifier with one hidden layer, trained by gradient descent with momentum.
//! Nothing here knows of ranks. A batch is a matrix with one row for each image.

use fastrand::Rng;

use crate::matrix::Matrix;

const MOMENTUM: f32 = 0.9;

/// A dead unit's velocity decays into the denormals, where arithmetic is many times slower.
/// Below this, far too small to move a weight, it becomes zero instead.
const SMALLEST_VELOCITY: f32 = 1e-20;

pub struct Network {
    pub layers: [Layer; 2],
}

/// A fully connected layer.
pub struct Layer {
    pub name: &'static str,
    /// A row of weights for each input, then a row of biases: one buffer, so one message.
    pub parameters: Vec<f32>,
    /// Laid out as `parameters`.
    pub gradient: Vec<f32>,
    pub velocity: Vec<f32>,
    /// The latest batch's input, which the backward pass needs.
    input: Vec<f32>,
    inputs: usize,
    outputs: usize,
    follows_relu: bool,
}

/// The network's output: for each image, a score for each class.
pub struct Scores {
    values: Vec<f32>,
    classes: usize,
}

impl Network {
    pub fn new(pixels: usize, hidden: usize, classes: usize, random: &mut Rng) -> Self {
        let first = Layer::new("fc1", pixels, hidden, random);
        let second = Layer { follows_relu: true, ..Layer::new("fc2", hidden, classes, random) };
        Network { layers: [first, second] }
    }

    pub fn forward<'a>(&mut self, images: impl Iterator<Item = &'a [u8]>) -> Scores {
        let [first, second] = &mut self.layers;
        first.input.clear();
        for image in images {
            first.input.extend(image.iter().map(|&pixel| f32::from(pixel) * (1.0 / 255.0)));
        }
        first.forward(&mut second.input);
        second.input.iter_mut().for_each(|value| *value = value.max(0.0));
        let mut scores = Scores { values: Vec::new(), classes: second.outputs };
        second.forward(&mut scores.values);
        scores
    }

    /// Moves every parameter against its gradient.
    pub fn descend(&mut self, learning_rate: f32) {
        for Layer { parameters, velocity, gradient, .. } in &mut self.layers {
            for ((parameter, velocity), gradient) in
                parameters.iter_mut().zip(velocity).zip(gradient)
            {
                let next = MOMENTUM * *velocity + *gradient;
                *velocity = if next.abs() < SMALLEST_VELOCITY { 0.0 } else { next };
                *parameter -= learning_rate * *velocity;
            }
        }
    }
}

impl Layer {
    /// Glorot's uniform weights, and zero biases.
    fn new(name: &'static str, inputs: usize, outputs: usize, random: &mut Rng) -> Self {
        let bound = (6.0 / (inputs + outputs) as f32).sqrt();
        let zeros = vec![0.0; (inputs + 1) * outputs];
        let mut parameters = zeros.clone();
        parameters[..inputs * outputs].fill_with(|| bound * (2.0 * random.f32() - 1.0));
        let (gradient, velocity, input) = (zeros.clone(), zeros, Vec::new());
        Layer { name, parameters, gradient, velocity, input, inputs, outputs, follows_relu: false }
    }

    fn forward(&self, output: &mut Vec<f32>) {
        let (weights, biases) = self.parameters.split_at(self.inputs * self.outputs);
        output.resize(self.input.len() / self.inputs * self.outputs, 0.0);
        Matrix::new(&self.input, self.inputs).times(Matrix::new(weights, self.outputs), output);
        for row in output.chunks_exact_mut(self.outputs) {
            add(row, biases);
        }
    }

    /// Sets `self.gradient` from `delta`, the loss's derivative by this layer's output, and
    /// replaces `delta` with that of the layer before, if there is one.
    pub fn backward(&mut self, delta: &mut Vec<f32>) {
        let weight_count = self.inputs * self.outputs;
        let by_output = Matrix::new(delta, self.outputs);
        let (by_weight, by_bias) = self.gradient.split_at_mut(weight_count);
        Matrix::new(&self.input, self.inputs).transposed().times(by_output, by_weight);
        by_bias.fill(0.0);
        for row in delta.chunks_exact(self.outputs) {
            add(by_bias, row);
        }
        if self.follows_relu {
            let weights = Matrix::new(&self.parameters[..weight_count], self.outputs);
            let mut by_input = vec![0.0; self.input.len()];
            by_output.times(weights.transposed(), &mut by_input);
            for (derivative, &input) in by_input.iter_mut().zip(&self.input) {
                *derivative = if input > 0.0 { *derivative } else { 0.0 };
            }
            *delta = by_input;
        }
    }
}

impl Scores {
    /// The softmax cross-entropy summed over these images, and the derivative by each score of
    /// its mean over a batch of `batch` images, of which these may be only a part.
    pub fn cross_entropy(
        mut self,
        labels: impl Iterator<Item = usize>,
        batch: usize,
    ) -> (f64, Vec<f32>) {
        let mut loss = 0.0;
        for (row, label) in self.values.chunks_exact_mut(self.classes).zip(labels) {
            let highest = row.iter().copied().fold(f32::MIN, f32::max);
            let labelled = row[label] - highest;
            row.iter_mut().for_each(|score| *score = (*score - highest).exp());
            let total: f32 = row.iter().sum();
            loss += f64::from(total.ln() - labelled);
            row[label] -= total;
            row.iter_mut().for_each(|value| *value /= total * batch as f32);
        }
        (loss, self.values)
    }

    /// How many images score higher for their label than for every other class.
    pub fn correct(&self, labels: impl Iterator<Item = usize>) -> usize {
        let wins = |&(row, label): &(&[f32], usize)| {
            row.iter().filter(|&&score| score < row[label]).count() == self.classes - 1
        };
        self.values.chunks_exact(self.classes).zip(labels).filter(wins).count()
    }
}

fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

#[cfg(test)]
mod tests {
    use super::*;

    const IMAGES: [[u8; 4]; 3] = [[255, 0, 90, 30], [10, 200, 0, 140], [70, 70, 250, 180]];
    const LABELS: [usize; 3] = [2, 0, 1];

    fn small_network() -> Network {
        Network::new(4, 6, 3, &mut Rng::with_seed(1))
    }

    /// Runs both passes over the first `count` images, and returns their share of the mean loss.
    fn differentiate(network: &mut Network, count: usize) -> f64 {
        let scores = network.forward(IMAGES[..count].iter().map(|image| &image[..]));
        let (loss, mut delta) = scores.cross_entropy(LABELS.into_iter(), IMAGES.len());
        network.layers.iter_mut().rev().for_each(|layer| layer.backward(&mut delta));
        loss / IMAGES.len() as f64
    }

    #[test]
    fn gradients_match_finite_differences() {
        const STEP: f32 = 1e-3;
        let mut network = small_network();
        differentiate(&mut network, 3);
        for (layer, Layer { name, gradient, .. }) in network.layers.iter().enumerate() {
            assert!(gradient.iter().any(|derivative| derivative.abs() > 0.01));
            for (index, &derivative) in gradient.iter().enumerate() {
                let loss_after = |change| {
                    let mut nudged = small_network();
                    nudged.layers[layer].parameters[index] += change;
                    differentiate(&mut nudged, 3)
                };
                let slope = (loss_after(STEP) - loss_after(-STEP)) as f32 / (2.0 * STEP);
                assert!(
                    (slope - derivative).abs() < 3e-4,
                    "{name}[{index}]: {slope}, {derivative}"
                );
            }
        }
    }

    #[test]
    fn no_images_give_a_zero_gradient() {
        let mut network = small_network();
        differentiate(&mut network, 3);
        differentiate(&mut network, 0);
        assert!(network.layers.iter().flat_map(|layer| &layer.gradient).all(|&value| value == 0.0));
    }

    #[test]
    fn velocity_never_becomes_denormal() {
        let mut network = small_network();
        network.layers[0].velocity.fill(1.0);
        for _ in 0..1000 {
            network.descend(0.1);
            assert!(!network.layers[0].velocity[0].is_subnormal());
        }
    }

    #[test]
    fn ties_and_nan_are_not_correct() {
        let scores =
            Scores { values: vec![2.0, 1.0, 1.0, 2.0, 1.0, 1.0, f32::NAN, 0.0], classes: 2 };
        assert_eq!(scores.correct([0; 4].into_iter()), 1);
    }
}
