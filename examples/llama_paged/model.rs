//! A Llama-family decoder on candle-fused: Llama, Mistral, Qwen2 and Qwen3.
//!
//! There is no batch dimension and no mask. A step's tokens, from however many sequences, are the
//! rows of one matrix, and the step knows whose they are.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_fused::{
    AttentionOptions, CacheConfig, GatedLinear, Linear, RmsNorm, RopeConfig, RopeTable, Step,
    Weight,
};

#[derive(Clone, Debug)]
pub struct Config {
    pub vocab: usize,
    pub hidden: usize,
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// One entry for each layer: its sliding window, if it has one.
    pub windows: Vec<Option<usize>>,
    pub norm_eps: f64,
    pub rope: RopeConfig,
    pub qk_norm: bool,
    /// Whether the embedding serves as the output head too.
    pub tied_head: bool,
}

impl Config {
    /// The shape of this model's KV cache, which still needs a size.
    pub fn cache(&self) -> CacheConfig {
        CacheConfig::gqa(self.windows.len(), self.kv_heads, self.head_dim)
    }
}

/// Where a model's parameters come from, by their modules' names in `transformers`.
pub trait Checkpoint {
    fn dtype(&self) -> DType;
    fn device(&self) -> &Device;
    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Weight>;
    fn vector(&mut self, module: &str, len: usize) -> Result<Tensor>;
    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Tensor>>;
}

pub struct Model {
    embedding: Weight,
    layers: Vec<Layer>,
    head: Linear,
    rope: RopeTable,
    dtype: DType,
}

struct Layer {
    qkv: Linear,
    qk_norms: Option<(RmsNorm, RmsNorm)>,
    attention: AttentionOptions,
    output: Linear,
    gate_up: GatedLinear,
    down: Linear,
    head_dim: usize,
}

impl Model {
    /// The logits of each sequence's next token, as `[seqs, vocab]`.
    pub fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        let mut hidden = self.embedding.embed(step.token_ids()?, self.dtype)?;
        for (index, layer) in self.layers.iter().enumerate() {
            hidden = layer.forward(&hidden, index, step, &self.rope)?;
        }
        self.head.forward(&step.last_tokens(&hidden)?)
    }

    /// Loads a model for sequences of up to `positions` tokens.
    pub fn load(config: &Config, positions: usize, from: &mut dyn Checkpoint) -> Result<Self> {
        let shape = [config.vocab, config.hidden];
        let embedding = from.matrix("model.embed_tokens", shape)?;
        let head =
            if config.tied_head { embedding.clone() } else { from.matrix("lm_head", shape)? };
        let norm = RmsNorm::new(from.vector("model.norm", config.hidden)?, config.norm_eps);
        let layers = (0..config.windows.len()).map(|index| Layer::load(config, index, from));
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            head: Linear::new(head).with_norm(norm),
            rope: RopeTable::new(&config.rope, positions, from.device())?,
            dtype: from.dtype(),
        })
    }
}

impl Layer {
    fn forward(
        &self,
        hidden: &Tensor,
        index: usize,
        step: &Step,
        rope: &RopeTable,
    ) -> candle_core::Result<Tensor> {
        let qkv = self.qkv.forward(hidden)?.reshape((hidden.dim(0)?, (), self.head_dim))?;
        let qk_norms = self.qk_norms.as_ref().map(|(q, k)| (q, k));
        let attended = step.attend_qkv(index, &qkv, qk_norms, rope, &self.attention)?;
        let hidden = self.output.forward_residual(&attended.flatten_from(1)?, hidden)?;
        self.down.forward_residual(&self.gate_up.forward(&hidden)?, &hidden)
    }

    fn load(config: &Config, index: usize, from: &mut dyn Checkpoint) -> Result<Self> {
        let &Config { hidden, ffn, head_dim, .. } = config;
        let (q_width, kv_width) = (config.heads * head_dim, config.kv_heads * head_dim);
        let name = |module: &str| format!("model.layers.{index}.{module}");

        let mut norm = |module, len| {
            anyhow::Ok(RmsNorm::new(from.vector(&name(module), len)?, config.norm_eps))
        };
        let attention_norm = norm("input_layernorm", hidden)?;
        let ffn_norm = norm("post_attention_layernorm", hidden)?;
        let qk_norms = match config.qk_norm {
            true => {
                Some((norm("self_attn.q_norm", head_dim)?, norm("self_attn.k_norm", head_dim)?))
            }
            false => None,
        };

        // Several projections of one input become one layer, and so one launch.
        let mut linear = |projections: &[(&str, usize)], columns| {
            let (mut weights, mut biases) = (Vec::new(), Vec::new());
            for &(module, rows) in projections {
                weights.push(from.matrix(&name(module), [rows, columns])?);
                biases.extend(from.bias(&name(module), rows)?);
            }
            let bias = (!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?;
            anyhow::Ok(Linear::new(Weight::stack(&weights)?).with_bias(bias))
        };
        let qkv = [
            ("self_attn.q_proj", q_width),
            ("self_attn.k_proj", kv_width),
            ("self_attn.v_proj", kv_width),
        ];
        let qkv = linear(&qkv, hidden)?.with_norm(attention_norm);
        let output = linear(&[("self_attn.o_proj", hidden)], q_width)?;
        let down = linear(&[("mlp.down_proj", hidden)], ffn)?;

        let gate = from.matrix(&name("mlp.gate_proj"), [ffn, hidden])?;
        let up = from.matrix(&name("mlp.up_proj"), [ffn, hidden])?;
        let gate_up = GatedLinear::new(gate, up)?.with_norm(ffn_norm);

        let scale = (head_dim as f32).powf(-0.5);
        let attention = AttentionOptions::new(scale).sliding_window(config.windows[index]);
        Ok(Self { qkv, qk_norms, attention, output, gate_up, down, head_dim })
    }
}
