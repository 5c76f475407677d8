//! Encoders, over packed sequences: there is no batch dimension, no padding, no mask and no cache.

mod bert;
mod modernbert;

use super::blocks::{FeedForward, Hidden};
use super::config::json::ConfigJson;
use super::config::{MAX_LAYERS, check_factors, check_sizes, gguf::GgufConfig};
use super::tensors::{Bias, Tensors};
use super::top::{Pooling, Stage};
use crate::{Activation, AttentionOptions, Embedding, LayerNorm, Linear, PackedSequences};
use crate::{RopeTable, Weight, ops};
use candle_core::{Module, Result, Tensor, bail};

/// One text, or a pair of them, as a model reads it.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// So many of the last tokens have the second token type.
    pub second_len: usize,
    /// So many of the first tokens are left out of the pooling.
    pub unpooled: usize,
}

#[derive(Clone, Debug)]
pub struct EncoderConfig {
    pub vocab: usize,
    pub hidden: usize,
    /// The most tokens that it has positions for.
    pub context: usize,
    heads: usize,
    layers: usize,
    width: usize,
    eps: f64,
    activation: Activation,
    family: Family,
}

#[derive(Clone, Debug)]
enum Family {
    Bert(bert::Bert),
    ModernBert(Box<modernbert::ModernBert>),
}

pub fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluPytorchTanh,
        "relu" => Activation::Relu,
        "silu" | "swish" => Activation::Silu,
        other => bail!("the activation {other} is not supported, only gelu, relu and silu"),
    })
}

impl EncoderConfig {
    pub fn has_family(name: &str) -> bool {
        bert::NAMES.contains(&name) || modernbert::NAMES.contains(&name)
    }

    /// The model's type must be one that we [have](Self::has_family).
    pub fn from_json(json: ConfigJson) -> Result<Self> {
        match modernbert::NAMES.contains(&&*json.model_type()?) {
            true => modernbert::from_json(json)?.checked(),
            false => bert::from_json(json)?.checked(),
        }
    }

    pub fn from_gguf(file: &GgufConfig) -> Result<Self> {
        use crate::checkpoint::keys::{count, real};
        let (keys, vocab) = (file.keys(), file.vocab_size()?);
        let layers = keys.need("block_count", count)?;
        let config = Self {
            vocab,
            hidden: keys.need("embedding_length", count)?,
            context: keys.need("context_length", count)?,
            heads: keys.need("attention.head_count", count)?,
            layers,
            width: keys.need("feed_forward_length", count)?,
            eps: keys.need("attention.layer_norm_epsilon", real)?,
            activation: activation(file.word("hidden_activation")?.unwrap_or("gelu"))?,
            family: match modernbert::NAMES.contains(&&*file.architecture) {
                true => Family::ModernBert(modernbert::from_gguf(file, layers)?.into()),
                false => Family::Bert(bert::from_gguf(file)),
            },
        };
        config.checked()
    }

    fn checked(self) -> Result<Self> {
        check_sizes([
            (self.vocab, "vocabulary size"),
            (self.hidden, "hidden size"),
            (self.context, "context"),
            (self.heads, "number of heads"),
            (self.width, "intermediate size"),
        ])?;
        check_factors([(self.eps, "norm's epsilon")])?;
        if !(1..=MAX_LAYERS).contains(&self.layers) {
            bail!("the model has {} layers, expected 1 to {MAX_LAYERS}", self.layers);
        }
        if !self.hidden.is_multiple_of(self.heads) {
            bail!("the model's {} heads don't divide its width of {}", self.heads, self.hidden);
        }
        Ok(self)
    }

    /// For sequences of up to `context` tokens.
    pub fn load(&self, context: usize, from: &mut Tensors) -> Result<Encoder> {
        match &self.family {
            Family::Bert(own) => own.load(self, from),
            Family::ModernBert(own) => own.load(self, context, from),
        }
    }

    /// What a model for sequence classification has on top of the encoder, which was loaded first.
    pub fn load_classifier(&self, from: &mut Tensors) -> Result<(Pooling, Vec<Stage>)> {
        match &self.family {
            Family::Bert(_) => Ok((Pooling::First, bert::load_classifier(self, from)?)),
            Family::ModernBert(own) => own.load_classifier(self, from),
        }
    }

    fn norm(&self, module: &str, from: &mut Tensors) -> Result<LayerNorm> {
        let bias = match &self.family {
            Family::Bert(_) => Bias::Yes,
            Family::ModernBert(own) => own.norm_bias,
        };
        from.layer_norm(module, self.hidden, self.eps, bias)
    }

    fn attention(&self, qkv: Linear, output: Linear) -> Attention {
        Attention::new(qkv, output, [self.heads, self.hidden], None)
    }
}

#[derive(Debug)]
pub struct Encoder {
    words: Embedding,
    places: Option<Places>,
    first_norm: LayerNorm,
    layers: Vec<Layer>,
    last_norm: Option<LayerNorm>,
}

/// Learnt positions. The table has them once for each token type, with that type's embedding added.
#[derive(Debug)]
struct Places {
    table: Weight,
    per_type: usize,
    /// RoBERTa's padding token has a position of its own number, and the others count on from there.
    padding: Option<u32>,
}

#[derive(Debug)]
pub struct Attention {
    qkv: Linear,
    output: Linear,
    heads: usize,
    options: AttentionOptions,
    rope: Option<RopeTable>,
}

#[derive(Debug)]
struct Layer {
    attention: Attention,
    mlp: Mlp,
}

#[derive(Debug)]
enum Mlp {
    /// BERT normalises each sum with the residual: that of attention, and then its own.
    NormsAfter(Box<([Linear; 2], [LayerNorm; 2])>),
    Gated(Box<FeedForward>),
}

impl Encoder {
    /// The last hidden states of all tokens, as `[tokens, hidden]`.
    pub fn forward(&self, batch: &[&Sequence]) -> Result<Tensor> {
        let device = self.words.weight().device();
        let lens = Vec::from_iter(batch.iter().map(|sequence| sequence.tokens.len()));
        let ids = Tensor::from_iter(batch.iter().flat_map(|one| &one.tokens).copied(), &device)?;
        let (sequences, words) = (PackedSequences::new(&lens, &device)?, self.words.forward(&ids)?);
        let mut hidden = match &self.places {
            Some(places) => {
                let rows = batch.iter().flat_map(|sequence| places.rows(sequence));
                let added =
                    places.table.embed(&Tensor::from_iter(rows, &device)?, words.dtype())?;
                ops::add_layer_norm(&words, &added, &self.first_norm)?.0
            }
            None => self.first_norm.forward(&words)?,
        };
        for Layer { attention, mlp } in &self.layers {
            hidden = mlp.add_to(attention.add_to(&hidden, &sequences, sequences.positions())?)?;
        }
        self.last_norm.iter().try_fold(hidden, |hidden, norm| norm.forward(&hidden))
    }
}

impl Places {
    fn rows(&self, Sequence { tokens, second_len, .. }: &Sequence) -> impl Iterator<Item = u32> {
        let has_two_types = self.table.shape()[0] > self.per_type;
        let second_from = tokens.len() - if has_two_types { *second_len } else { 0 };
        let mut positions = self.padding.map_or(0, |padding| padding + 1)..;
        tokens.iter().enumerate().map(move |(index, &token)| {
            let own = self.padding.filter(|&padding| padding == token).or_else(|| positions.next());
            own.unwrap_or_default() + if index < second_from { 0 } else { self.per_type as u32 }
        })
    }
}

impl Attention {
    pub fn new(
        qkv: Linear,
        output: Linear,
        [heads, hidden]: [usize; 2],
        rope: Option<RopeTable>,
    ) -> Self {
        let options = AttentionOptions::new(((hidden / heads) as f32).powf(-0.5));
        Self { qkv, output, heads, options, rope }
    }

    pub fn add_to(
        &self,
        hidden: &Tensor,
        sequences: &PackedSequences,
        positions: &Tensor,
    ) -> Result<Tensor> {
        let qkv = self.qkv.forward(hidden)?.reshape((hidden.dim(0)?, 3 * self.heads, ()))?;
        let [q, k, v] = [0, 1, 2].map(|part| qkv.narrow(1, part * self.heads, self.heads));
        let (q, k) = match &self.rope {
            Some(rope) => ops::qk_rope(&q?, &k?, rope, positions)?,
            None => (q?, k?),
        };
        let attended = ops::sdpa_packed(&q, &k, &v?, sequences, &self.options)?;
        self.output.forward_residual(&attended.flatten_from(1)?, hidden)
    }
}

impl Mlp {
    fn add_to(&self, hidden: Tensor) -> Result<Tensor> {
        match self {
            Self::NormsAfter(parts) => {
                let ([up, down], [before, after]) = &**parts;
                let hidden = before.forward(&hidden)?;
                after.forward(&down.forward_residual(&up.forward(&hidden)?, &hidden)?)
            }
            Self::Gated(block) => block.add_to(Hidden::from(hidden))?.settled(),
        }
    }
}
