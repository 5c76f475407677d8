//! Whisper on the fused ops, with its decoder on the paged cache.

use candle_core::{Module, Result, Tensor};
use candle_fused::{Activation, AttentionOptions, CacheLayer, Embedding, LayerNorm, Linear, Step};
use candle_fused::{VarBuilder, Weight, embedding, flash_attn, layer_norm, linear};

/// Every size of Whisper has these heads.
const HEAD_DIM: usize = 64;
const SCALE: f32 = 0.125;
const EPS: f64 = 1e-5;
/// candle's Whisper approximates GELU by tanh.
const GELU: Activation = Activation::NewGelu;

#[derive(serde::Deserialize)]
pub struct Config {
    pub num_mel_bins: usize,
    pub max_source_positions: usize,
    pub max_target_positions: usize,
    pub vocab_size: usize,
    d_model: usize,
    encoder_layers: usize,
    decoder_layers: usize,
}

/// One layer for some of an attention's `q_proj`, `k_proj` and `v_proj`. The keys have no bias.
fn projections(names: &[&str], width: usize, vb: &VarBuilder) -> Result<Linear> {
    let (mut weights, mut biases) = (Vec::new(), Vec::new());
    for &name in names {
        weights.push(vb.pp(name).get((width, width), "weight")?.into());
        biases.push(match name {
            "k_proj" => Tensor::zeros(width, vb.dtype(), vb.device())?,
            _ => vb.pp(name).get(width, "bias")?,
        });
    }
    Ok(Linear::new(Weight::stack(&weights)?, Some(Tensor::cat(&biases, 0)?)))
}

/// `N` views of a `[.., N * width]` projection, each `[.., heads, HEAD_DIM]`.
fn split<const N: usize>(projected: &Tensor) -> Result<[Tensor; N]> {
    let (leading, width) = projected.dims().split_at(projected.rank() - 1);
    let heads = projected.reshape([leading, &[width[0] / HEAD_DIM, HEAD_DIM]].concat())?;
    let parts = heads.chunk(N, leading.len())?;
    Ok(std::array::from_fn(|part| parts[part].clone()))
}

/// The two layers around an attention or an activation. The first has the norm, and the second the residual.
struct Block(Linear, Linear);

impl Block {
    fn attention(name: &str, parts: &[&str], width: usize, vb: &VarBuilder) -> Result<Self> {
        let norm = layer_norm(width, EPS, vb.pp(format!("{name}_layer_norm")))?;
        let output = linear(width, width, vb.pp(name).pp("out_proj"))?;
        Ok(Self(projections(parts, width, &vb.pp(name))?.with_norm(norm), output))
    }

    fn self_attention(width: usize, vb: &VarBuilder) -> Result<Self> {
        Self::attention("self_attn", &["q_proj", "k_proj", "v_proj"], width, vb)
    }

    fn feed_forward(width: usize, vb: &VarBuilder) -> Result<Self> {
        let norm = layer_norm(width, EPS, vb.pp("final_layer_norm"))?;
        let up = linear(width, 4 * width, vb.pp("fc1"))?.with_norm(norm).with_activation(GELU);
        Ok(Self(up, linear(4 * width, width, vb.pp("fc2"))?))
    }

    fn attend<const N: usize>(
        &self,
        x: &Tensor,
        attend: impl Fn([Tensor; N]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.1.forward_residual(&attend(split(&self.0.forward(x)?)?)?.reshape(x.shape())?, x)
    }

    fn feed(&self, x: &Tensor) -> Result<Tensor> {
        self.1.forward_residual(&self.0.forward(x)?, x)
    }
}

pub struct Encoder {
    /// Each is a layer on three neighbouring frames, side by side.
    convolutions: [Linear; 2],
    positions: Tensor,
    layers: Vec<[Block; 2]>,
    norm: LayerNorm,
}

impl Encoder {
    pub fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let width = config.d_model;
        let convolution = |inputs, vb: VarBuilder| {
            let weight = vb.get((width, inputs, 3), "weight")?.transpose(1, 2)?.flatten_from(1)?;
            Result::Ok(Linear::new(weight, Some(vb.get(width, "bias")?)).with_activation(GELU))
        };
        let layer = |vb| Ok([Block::self_attention(width, &vb)?, Block::feed_forward(width, &vb)?]);
        Ok(Self {
            convolutions: [
                convolution(config.num_mel_bins, vb.pp("conv1"))?,
                convolution(width, vb.pp("conv2"))?,
            ],
            positions: vb.get((config.max_source_positions, width), "embed_positions.weight")?,
            layers: (0..config.encoder_layers)
                .map(|i| layer(vb.pp("layers").pp(i)))
                .collect::<Result<_>>()?,
            norm: layer_norm(width, EPS, vb.pp("layer_norm"))?,
        })
    }

    /// From `[batch, frames, mels]` to `[batch, frames / 2, width]`.
    pub fn forward(&self, mel: &Tensor) -> Result<Tensor> {
        let ((batch, frames, _), (len, width)) = (mel.dims3()?, self.positions.dims2()?);
        let padded = mel.pad_with_zeros(1, 1, 1)?;
        let [before, own, after] = [0, 1, 2].map(|first| padded.narrow(1, first, frames));
        let x = self.convolutions[0].forward(&Tensor::cat(&[before?, own?, after?], 2)?)?;
        // With a stride of two, a pair of frames goes with the second frame of the pair before it.
        let pairs = x.reshape((batch, len, 2 * width))?;
        let earlier = pairs.pad_with_zeros(1, 1, 0)?.narrow(1, 0, len)?.narrow(2, width, width)?;
        let triples = Tensor::cat(&[earlier, pairs], 2)?;
        let mut x = self.convolutions[1]
            .forward_residual(&triples, &self.positions.broadcast_left(batch)?)?;
        for [attention, feed_forward] in &self.layers {
            x = feed_forward
                .feed(&attention.attend(&x, |[q, k, v]| flash_attn(&q, &k, &v, SCALE, false))?)?;
        }
        self.norm.forward(&x)
    }
}

pub struct Decoder {
    tokens: Embedding,
    positions: Embedding,
    /// Self-attention, cross-attention and feed-forward, and then what makes the source's keys and values.
    layers: Vec<([Block; 3], Linear)>,
    head: Linear,
}

impl Decoder {
    pub fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let width = config.d_model;
        let layer = |vb: VarBuilder| {
            let cross = Block::attention("encoder_attn", &["q_proj"], width, &vb)?;
            let blocks =
                [Block::self_attention(width, &vb)?, cross, Block::feed_forward(width, &vb)?];
            Ok((blocks, projections(&["k_proj", "v_proj"], width, &vb.pp("encoder_attn"))?))
        };
        let tokens = embedding(config.vocab_size, width, vb.pp("embed_tokens"))?;
        Ok(Self {
            positions: embedding(config.max_target_positions, width, vb.pp("embed_positions"))?,
            layers: (0..config.decoder_layers)
                .map(|i| layer(vb.pp("layers").pp(i)))
                .collect::<Result<_>>()?,
            head: Linear::new(tokens.weight().clone(), None).with_norm(layer_norm(
                width,
                EPS,
                vb.pp("layer_norm"),
            )?),
            tokens,
        })
    }

    /// Two for each of the decoder's layers: its own tokens', and its source's.
    pub fn cache_layers(&self) -> Vec<CacheLayer> {
        let heads = self.tokens.hidden_size() / HEAD_DIM;
        [CacheLayer::gqa(heads, HEAD_DIM), CacheLayer::cross(heads, HEAD_DIM)]
            .repeat(self.layers.len())
    }

    /// Each layer's keys and values for one clip's `[frames, width]` encoding.
    pub fn source(&self, encoded: &Tensor) -> Result<Vec<(Tensor, Tensor)>> {
        self.layers
            .iter()
            .map(|(_, both)| Ok(split::<2>(&both.forward(encoded)?)?.into()))
            .collect()
    }

    pub fn forward(&self, step: &Step) -> Result<Tensor> {
        let options = &AttentionOptions::new(SCALE);
        let mut x = (self.tokens.forward(step.token_ids()?)?
            + self.positions.forward(step.positions())?)?;
        for (i, ([own, cross, feed_forward], _)) in self.layers.iter().enumerate() {
            x = own.attend(&x, |[q, k, v]| step.attend(2 * i, &q, &k, &v, options))?;
            x = feed_forward
                .feed(&cross.attend(&x, |[q]| step.attend_cross(2 * i + 1, &q, options))?)?;
        }
        self.head.forward(&step.last_tokens(&x)?)
    }
}
