//! A model's settings and weights from a GGUF file.

use super::{Source, check_shape, checked_layers, gguf_tokenizer};
use crate::model::{Checkpoint, Config};
use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::gguf::{Gguf, Value};
use candle_fused::{RopeConfig, Weight, Yarn, lowbit::Format};
use std::path::Path;

/// The keys that begin with `prefix` and a dot.
pub struct Keys<'a> {
    pub file: &'a Gguf,
    pub prefix: &'a str,
}

impl<'a> Keys<'a> {
    pub fn get<T>(
        &self,
        key: &str,
        read: impl Fn(&'a Value) -> candle_core::Result<T>,
    ) -> Result<Option<T>> {
        let key = format!("{}.{key}", self.prefix);
        let read =
            |value| read(value).ok().with_context(|| format!("the key {key} has the wrong type"));
        self.file.metadata().get(&key).map(read).transpose()
    }

    pub fn need<T>(
        &self,
        key: &str,
        read: impl Fn(&'a Value) -> candle_core::Result<T>,
    ) -> Result<T> {
        self.get(key, read)?.with_context(|| format!("the key {}.{key} is missing", self.prefix))
    }
}

pub fn count(value: &Value) -> candle_core::Result<usize> {
    Ok(match *value {
        Value::I32(signed) => signed.try_into()?,
        Value::I64(signed) => signed.try_into()?,
        _ => value.to_u64()?.try_into()?,
    })
}

fn real(value: &Value) -> candle_core::Result<f64> {
    value.to_f32().map(f64::from).or_else(|_| value.to_f64())
}

pub fn open(
    path: &Path,
    type_42: Option<Format>,
    dtype: DType,
    device: &Device,
) -> Result<(Source, Box<dyn Checkpoint>)> {
    let mut file = Gguf::open(path)?;
    type_42.map_or(Ok(()), |format| file.set_type_42(format))?;
    let source = describe(&mut file).with_context(|| path.display().to_string())?;
    Ok((source, Box::new(Tensors { file, dtype, device: device.clone() })))
}

fn describe(file: &mut Gguf) -> Result<Source> {
    let divisors = file.shape("rope_freqs.weight").is_some().then(|| {
        file.tensor("rope_freqs.weight", DType::F64, &Device::Cpu)?.flatten_all()?.to_vec1()
    });
    let family = Keys { file, prefix: "general" }.need("architecture", Value::to_string)?;
    let supported = ["llama", "qwen2", "qwen3"];
    ensure!(
        supported.contains(&&**family),
        "the architecture {family} is not supported, only {supported:?}"
    );
    let keys = Keys { file, prefix: family };
    ensure!(
        keys.get("expert_count", count)?.unwrap_or(0) == 0,
        "mixtures of experts are not supported"
    );
    ensure!(
        file.shape("blk.0.ffn_up.bias").is_none(),
        "a bias in the feed-forward block is not supported"
    );

    let (hidden, heads) =
        (keys.need("embedding_length", count)?, keys.need("attention.head_count", count)?);
    let head_dim = keys.get("attention.key_length", count)?.unwrap_or(hidden / heads.max(1));
    let (context, window) =
        (keys.need("context_length", count)?, keys.get("attention.sliding_window", count)?);
    let config = Config {
        vocab: file
            .shape("token_embd.weight")
            .context("the tensor token_embd.weight is missing")?[0],
        hidden,
        ffn: keys.need("feed_forward_length", count)?,
        heads,
        kv_heads: keys.get("attention.head_count_kv", count)?.unwrap_or(heads),
        head_dim,
        windows: vec![
            window.filter(|&keys| keys > 0 && family == "llama");
            checked_layers(keys.need("block_count", count)?)?
        ],
        norm_eps: keys.need("attention.layer_norm_rms_epsilon", real)?,
        rope: rope(&keys, head_dim, context, divisors.transpose()?)?,
        qk_norm: family == "qwen3",
        tied_head: file.shape("output.weight").is_none(),
    };
    let keys = Keys { file, prefix: "tokenizer" };
    Ok(Source {
        config,
        context,
        end_tokens: gguf_tokenizer::end_tokens(&keys)?,
        text: gguf_tokenizer::read(&keys),
    })
}

fn rope(
    keys: &Keys,
    head_dim: usize,
    context: usize,
    divisors: Option<Vec<f64>>,
) -> Result<RopeConfig> {
    let dim = keys.get("rope.dimension_count", count)?.unwrap_or(head_dim);
    let plain = RopeConfig::new(dim, keys.get("rope.freq_base", real)?.unwrap_or(10_000.));
    // Converting a Llama reorders the rows of Q and K.
    let plain = if keys.prefix == "llama" { plain.interleaved() } else { plain };
    let factor =
        keys.get("rope.scaling.factor", real)?.filter(|&factor| factor != 0.).unwrap_or(1.);
    let kind = keys.get("rope.scaling.type", Value::to_string)?.map_or("linear", String::as_str);
    Ok(match (kind, divisors) {
        ("none", None) => plain,
        ("linear", None) => plain.linear(factor),
        ("none", Some(divisors)) => plain.divisors(divisors),
        ("linear", Some(divisors)) => plain.divisors(divisors.iter().map(|d| d * factor).collect()),
        ("yarn", None) => plain.yarn(Yarn::new(
            factor,
            keys.get("rope.scaling.original_context_length", count)?.unwrap_or(context),
        )),
        ("yarn", Some(_)) => bail!("YaRN together with rope_freqs is not supported"),
        (other, _) => bail!("the RoPE type {other} is not supported, only none, linear and yarn"),
    })
}

/// A module's name in `transformers`, and in GGUF.
const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

struct Tensors {
    file: Gguf,
    dtype: DType,
    device: Device,
}

impl Tensors {
    /// The tensor's name in the file. If it is there, it has this shape.
    fn name(&self, module: &str, part: &str, shape: &[usize]) -> Result<String> {
        let name = NAMES
            .iter()
            .fold(format!("{module}.{part}"), |name, (from, to)| name.replace(from, to));
        check_shape(&name, self.file.shape(&name).unwrap_or(shape), shape).map(|()| name)
    }
}

impl Checkpoint for Tensors {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> Result<Weight> {
        Ok(self.file.weight(&self.name(module, "weight", &shape)?, self.dtype, &self.device)?)
    }

    fn vector(&mut self, module: &str, len: usize) -> Result<Tensor> {
        Ok(self.file.tensor(&self.name(module, "weight", &[len])?, self.dtype, &self.device)?)
    }

    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Tensor>> {
        let name = self.name(module, "bias", &[len])?;
        let present = self.file.shape(&name).is_some();
        Ok(present.then(|| self.file.tensor(&name, self.dtype, &self.device)).transpose()?)
    }
}
