//! BERT-base with its pooler and no head, on sequences of 128 tokens.

use super::Layers;

const ENCODERS: usize = 12;
const HIDDEN: usize = 768;
const INTERMEDIATE: usize = 4 * HIDDEN;
const TOKENS: usize = 128;

pub fn base(layers: &mut Layers) {
    // A look-up multiplies nothing.
    for (table, rows) in [("word", 30_522), ("position", 512), ("token_type", 2)] {
        layers.weight(&format!("embeddings.{table}_embeddings"), rows * HIDDEN, 0);
    }
    layers.norm("embeddings.LayerNorm", HIDDEN);
    for encoder in 0..ENCODERS {
        let name = |part: &str| format!("encoder.layer.{encoder}.{part}");
        for part in ["self.query", "self.key", "self.value", "output.dense"] {
            layers.affine(&name(&format!("attention.{part}")), HIDDEN, HIDDEN, TOKENS);
        }
        layers.norm(&name("attention.output.LayerNorm"), HIDDEN);
        layers.affine(&name("intermediate.dense"), HIDDEN, INTERMEDIATE, TOKENS);
        layers.affine(&name("output.dense"), INTERMEDIATE, HIDDEN, TOKENS);
        layers.norm(&name("output.LayerNorm"), HIDDEN);
    }
    layers.affine("pooler.dense", HIDDEN, HIDDEN, 1);
}
