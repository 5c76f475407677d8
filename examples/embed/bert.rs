//! A BERT encoder over packed sequences: there is no batch dimension, no padding and no mask.

use candle_core::{DType, Module, Result, Tensor, bail};
use candle_fused::{
    Activation, AttentionOptions, Embedding, LayerNorm, Linear, PackedSequences, Weight,
};
use candle_fused::{embedding, layer_norm, linear, ops};
use candle_nn::VarBuilder;

#[derive(serde::Deserialize)]
pub struct Config {
    model_type: String,
    hidden_act: String,
    position_embedding_type: Option<String>,
    vocab_size: usize,
    type_vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: std::num::NonZeroUsize,
    pub max_position_embeddings: usize,
    layer_norm_eps: f64,
}

pub struct Bert {
    words: Embedding,
    /// With the embedding of the first segment added, as every token is in that.
    positions: Embedding,
    norm: LayerNorm,
    layers: Vec<Layer>,
}

struct Layer {
    qkv: Linear,
    heads: usize,
    output: (Linear, LayerNorm),
    up: Linear,
    down: (Linear, LayerNorm),
}

impl Bert {
    /// The mean of each sequence's last hidden states, of length 1.
    pub fn embed(&self, ids: &Tensor, sequences: &PackedSequences) -> Result<Tensor> {
        let (words, positions) =
            (self.words.forward(ids)?, self.positions.forward(sequences.positions())?);
        let (mut hidden, _) = ops::add_layer_norm(&words, &positions, &self.norm)?;
        for layer in &self.layers {
            hidden = layer.forward(&hidden, sequences)?;
        }
        // With a scale of zero, attention gives each token the mean of its sequence.
        let (all, evenly) = (hidden.unsqueeze(1)?, AttentionOptions::new(0.));
        let unused = all.narrow(2, 0, 1)?;
        let means = ops::sdpa_packed(&unused, &unused, &all, sequences, &evenly)?.squeeze(1)?;
        let firsts =
            Tensor::from_iter(sequences.rows().map(|rows| rows.start as u32), ids.device())?;
        let means = Weight::dense(means)?.embed(&firsts, DType::F32)?;
        ops::rms_norm_no_weight(&means, 0.)? / (means.dim(1)? as f64).sqrt()
    }

    pub fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let kind = [
            &config.model_type,
            &config.hidden_act,
            config.position_embedding_type.as_deref().unwrap_or("absolute"),
        ];
        if kind != ["bert", "gelu", "absolute"] {
            bail!(
                "the model is {kind:?}, and only BERT with gelu and absolute positions is supported"
            );
        }
        let (hidden, at) = (config.hidden_size, vb.pp("embeddings"));
        let positions =
            at.get((config.max_position_embeddings, hidden), "position_embeddings.weight")?;
        let segment =
            at.get((config.type_vocab_size, hidden), "token_type_embeddings.weight")?.get(0)?;
        let layer = |index| Layer::load(config, vb.pp(format!("encoder.layer.{index}")));
        Ok(Self {
            words: embedding(config.vocab_size, hidden, at.pp("word_embeddings"))?,
            positions: Embedding::from_weight(
                Weight::dense(positions.broadcast_add(&segment)?)?,
                vb.dtype(),
            ),
            norm: layer_norm(hidden, config.layer_norm_eps, at.pp("LayerNorm"))?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
        })
    }
}

impl Layer {
    fn forward(&self, hidden: &Tensor, sequences: &PackedSequences) -> Result<Tensor> {
        let qkv = self.qkv.forward(hidden)?.reshape((hidden.dim(0)?, 3 * self.heads, ()))?;
        let [q, k, v] = [0, 1, 2].map(|part| qkv.narrow(1, part * self.heads, self.heads));
        let options = AttentionOptions::new((qkv.dim(2)? as f32).powf(-0.5));
        let attended = ops::sdpa_packed(&q?, &k?, &v?, sequences, &options)?.flatten_from(1)?;
        let hidden = self.output.1.forward(&self.output.0.forward_residual(&attended, hidden)?)?;
        self.down.1.forward(&self.down.0.forward_residual(&self.up.forward(&hidden)?, &hidden)?)
    }

    fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        let stacked = |part: &str, shape: &[usize]| {
            let [q, k, v] = ["query", "key", "value"]
                .map(|name| vb.pp("attention.self").pp(name).get(shape, part));
            Tensor::cat(&[q?, k?, v?], 0)
        };
        let normed = |columns, vb: VarBuilder| {
            let norm = layer_norm(hidden, config.layer_norm_eps, vb.pp("LayerNorm"))?;
            Result::Ok((linear(columns, hidden, vb.pp("dense"))?, norm))
        };
        Ok(Self {
            qkv: Linear::new(
                Weight::dense(stacked("weight", &[hidden, hidden])?)?,
                Some(stacked("bias", &[hidden])?),
            ),
            heads: config.num_attention_heads.get(),
            output: normed(hidden, vb.pp("attention.output"))?,
            up: linear(hidden, wide, vb.pp("intermediate.dense"))?
                .with_activation(Activation::Gelu),
            down: normed(wide, vb.pp("output"))?,
        })
    }
}
