//! Hands a model its parameters by their modules' names in `transformers`, and sees that none is
//! left over.

use super::shard::{Own, Shard};
use crate::checkpoint::{Source, keys};
use crate::nn::weight::slice::Slice;
use crate::nn::weight::{load::check_shape, slice::Target};
use crate::{LayerNorm, Linear, Quantization, RmsNorm, Weight};
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use rayon::prelude::*;
use std::{collections::BTreeSet, ops::Range};

/// A module's name in `transformers`, and in GGUF.
const GGUF_NAMES: [(&str, &str); 18] = [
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
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// The ends of names that no layer loads: RoPE's frequencies, which come with the settings, and
/// the scales of FP8 attention that aren't one number for a layer's keys or values.
#[rustfmt::skip]
const NOT_PARAMETERS: [&str; 9] = [
    "rotary_emb.inv_freq", "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight",
    ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale",
];

const OTHER_SENSES: [&str; 9] = [
    "vision_model.",
    "connector.",
    "vision_tower.",
    "vision_embedder.",
    "visual.",
    "multi_modal_projector.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Transformers,
    Gguf,
}

#[derive(Clone, Copy, Debug)]
pub struct NormConfig {
    pub eps: f64,
    /// Whether a norm scales by one more than its weight.
    pub unit_offset: bool,
}

/// Whether a layer has a bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bias {
    No,
    Yes,
    IfStored,
}

impl From<bool> for Bias {
    fn from(has: bool) -> Self {
        if has { Self::Yes } else { Self::No }
    }
}

pub struct Tensors<'a> {
    source: &'a mut Source,
    pub shard: Shard,
    pub naming: Naming,
    /// Parts of names, each replaced in turn.
    renames: Vec<(&'static str, &'static str)>,
    unused: BTreeSet<String>,
    /// Why a bias didn't load. That waits for the end, as what is left over may tell more.
    lacking: Option<Error>,
    quantization: Option<Quantization>,
    pub rounds_activations: bool,
    pub dtype: DType,
    pub device: &'a Device,
}

impl<'a> Tensors<'a> {
    pub fn new(
        source: &'a mut Source,
        shard: Shard,
        quantization: Option<Quantization>,
        dtype: DType,
        device: &'a Device,
    ) -> Self {
        let naming = if let Source::Gguf(_) = source { Naming::Gguf } else { Naming::Transformers };
        let unused = source.whole().tensor_names().into_iter().collect();
        let renames = if naming == Naming::Gguf { GGUF_NAMES.into() } else { Vec::new() };
        Self {
            source,
            shard,
            naming,
            renames,
            unused,
            lacking: None,
            quantization,
            rounds_activations: false,
            dtype,
            device,
        }
    }

    /// A family's own names, which go before the common ones.
    pub fn rename_first(&mut self, renames: &[(&'static str, &'static str)]) {
        self.renames.splice(..0, renames.iter().copied());
    }

    /// A name that no other rule may touch again.
    pub fn rename_last(&mut self, from: &'static str, to: &'static str) {
        self.renames.push((from, to));
    }

    /// The tensors of another checkpoint, to be loaded in the same way.
    pub fn of_other<'b>(&self, source: &'b mut Source) -> Tensors<'b>
    where
        'a: 'b,
    {
        let other =
            Tensors::new(source, self.shard.clone(), self.quantization, self.dtype, self.device);
        Tensors { rounds_activations: self.rounds_activations, ..other }
    }

    /// How many of a GGUF file's layers only draft further tokens.
    pub fn drafting_layers(&self) -> usize {
        let Source::Gguf(file) = &*self.source else { return 0 };
        let key = file.metadata().iter().find(|(key, _)| key.ends_with(".nextn_predict_layers"));
        key.and_then(|(_, layers)| keys::count(layers).ok()).unwrap_or(0)
    }

    /// Knowingly leaves out the tensors with these stored names.
    pub fn skip(&mut self, is_skipped: impl Fn(&str) -> bool) {
        self.unused.retain(|name| !is_skipped(name));
    }

    pub fn skip_layers(&mut self, layers: Range<usize>) {
        let prefix = self.renamed("model.layers.");
        let layer_of = |name: &str| name.strip_prefix(&prefix)?.split_once('.')?.0.parse().ok();
        self.skip(|name| layer_of(name).is_some_and(|layer| layers.contains(&layer)));
    }

    /// Leaves out every layer in which some stored name has `sign`.
    pub fn skip_beside(&mut self, sign: &str) {
        let layers =
            self.unused.iter().filter_map(|name| Some(format!("{}.", name.split_once(sign)?.0)));
        let layers: Vec<_> = layers.collect();
        self.skip(|name| layers.iter().any(|layer| name.starts_with(layer)));
    }

    pub fn skip_module(&mut self, module: &str) {
        let prefix = self.name(module, "");
        self.skip(|name| name.starts_with(&prefix));
    }

    fn renamed(&self, name: &str) -> String {
        self.renames.iter().fold(name.into(), |name, (from, to)| name.replace(from, to))
    }

    fn name(&self, module: &str, part: &str) -> String {
        self.renamed(&format!("{module}.{part}"))
    }

    fn take(&mut self, module: &str, part: &str) -> String {
        let name = self.name(module, part);
        self.unused.remove(&name);
        name
    }

    /// Whether a module's weight is stored, and still to be loaded.
    pub fn has(&self, module: &str) -> bool {
        self.unused.contains(&self.name(module, "weight"))
    }

    /// The same for a tensor's whole name.
    pub fn stores(&self, name: &str) -> bool {
        self.unused.contains(&self.renamed(name))
    }

    /// Whether any tensor that is still to be loaded has a stored name that begins so.
    pub fn has_prefix(&self, start: &str) -> bool {
        self.unused.iter().any(|name| name.starts_with(start))
    }

    /// Whether any stored name has this in it.
    pub fn mentions(&self, part: &str) -> bool {
        self.unused.iter().any(|name| name.contains(part))
    }

    pub fn matrix(&mut self, module: &str, [rows, columns]: [usize; 2]) -> Result<Weight> {
        self.part(module, [&rows.into(), &columns.into()])
    }

    /// Some rows and columns of a module's weight. A packed one may keep further columns.
    pub fn part(&mut self, module: &str, own: [&Own; 2]) -> Result<Weight> {
        let name = self.take(module, "weight");
        self.rounded(module, |from, dtype, device| match slice(&name, own) {
            Some(slice) => from.source.slice(&slice, None, dtype, device),
            None => from.source.whole().matrix(&name, own.map(|own| own.all), dtype, device),
        })
    }

    /// The same of several modules, one below the other.
    pub fn each_part(&mut self, modules: &[String], own: [&Own; 2]) -> Result<Weight> {
        let names = Vec::from_iter(modules.iter().map(|module| self.take(module, "weight")));
        let (Source::Folder(folder), None) = (&*self.source, self.quantization) else {
            let each = modules.iter().map(|module| self.part(module, own));
            return Weight::stack(&each.collect::<Result<Vec<_>>>()?);
        };
        // An expert's matrix is too small to keep several threads busy.
        let (dtype, device) = (self.dtype, self.device);
        let load = |name: &String| {
            let slice = slice(name, own);
            let weight = folder.weight_to(name, dtype, Target { device, slice: slice.as_ref() })?;
            if slice.is_none() {
                check_shape(name, &weight.shape(), &own.map(|own| own.all))?;
            }
            // Each thread has its own CUDA stream, so its upload must end before the caller reads the weight.
            device.synchronize().map(|()| weight)
        };
        let each = names.par_iter().map(load).collect::<Vec<_>>();
        let stack = Weight::stack(&each.into_iter().collect::<Result<Vec<_>>>()?)?;
        Ok(self.with_rounding(&modules[0], stack))
    }

    /// The same of a matrix for each expert, by the tensor's whole name.
    pub fn parts(
        &mut self,
        name: &str,
        count: usize,
        [rows, columns]: [&Own; 2],
    ) -> Result<Weight> {
        let stored = self.renamed(name);
        self.unused.remove(&stored);
        self.rounded(name, |from, dtype, device| {
            match slice(&stored, [&rows.repeated(count), columns]) {
                Some(slice) => from.source.slice(&slice, Some(count), dtype, device),
                None => from.source.whole().matrices(
                    &stored,
                    [count, rows.all, columns.all],
                    dtype,
                    device,
                ),
            }
        })
    }

    /// Loads a weight, with whatever rounding of it and of its activations was asked for.
    pub fn rounded(
        &mut self,
        module: &str,
        load: impl FnOnce(&mut Self, DType, &Device) -> Result<Weight>,
    ) -> Result<Weight> {
        self.quantized(module, load).map(|weight| self.with_rounding(module, weight))
    }

    /// On a GPU only GGUF weights get int8 activations, as they do in llama.cpp. The head doesn't: its
    /// error would go straight into the logits, and a prefill would gain little, as it runs the head for
    /// only the last token of each prompt. A tied head is the embedding's weight.
    fn with_rounding(&self, module: &str, weight: Weight) -> Weight {
        let may_be_head = matches!(module, "lm_head" | "model.embed_tokens");
        let suits = self.device.is_cpu() || self.naming == Naming::Gguf && !may_be_head;
        if self.rounds_activations && suits { weight.round_activations() } else { weight }
    }

    fn quantized(
        &mut self,
        module: &str,
        load: impl FnOnce(&mut Self, DType, &Device) -> Result<Weight>,
    ) -> Result<Weight> {
        let Some(quantization) = self.quantization else {
            return load(self, self.dtype, self.device);
        };
        // On the CPU, so that the GPU never holds a dense matrix and nothing is rounded twice.
        let weight = load(self, DType::F32, &Device::Cpu)?;
        let Some(tensor) = weight.as_dense() else {
            bail!("only a dense model can be quantised, and {module} is quantised already")
        };
        // As in llama.cpp, the matrices at either end keep more bits: their errors cost the most.
        let quantization = match quantization {
            Quantization::Q4K if !module.contains(".layers.") => Quantization::Q8_0,
            other => other,
        };
        if quantization != Quantization::Fp8 && !weight.shape()[1].is_multiple_of(32) {
            return Weight::dense(tensor.to_dtype(self.dtype)?.to_device(self.device)?);
        }
        let failure = |error| Error::Msg(format!("cannot quantise {module}: {error}"));
        quantization.apply(tensor, self.device).map_err(failure)
    }

    pub fn norm(&mut self, module: &str, len: usize, config: NormConfig) -> Result<RmsNorm> {
        let name = self.take(module, "weight");
        let norm = RmsNorm::new(
            self.source.whole().dense(&name, &[len], self.dtype, self.device)?,
            config.eps,
        );
        Ok(if config.unit_offset { norm.with_unit_offset() } else { norm })
    }

    pub fn layer_norm(
        &mut self,
        module: &str,
        len: usize,
        eps: f64,
        bias: Bias,
    ) -> Result<LayerNorm> {
        let weight = self.dense(&format!("{module}.weight"), &[len], self.dtype, self.device)?;
        Ok(match self.bias(module, len, bias)? {
            Some(bias) => LayerNorm::new(weight, bias, eps),
            None => LayerNorm::new_no_bias(weight, eps),
        })
    }

    /// From now on, loads in f32 on the CPU and rounds nothing.
    pub fn load_for_host(&mut self) {
        (self.dtype, self.device) = (DType::F32, &Device::Cpu);
        (self.quantization, self.rounds_activations) = (None, false);
    }

    /// One row of a module's weight, as `[1, columns]` in f32. The weight doesn't count as used.
    pub fn row_on_host(&mut self, module: &str, shape: [usize; 2], row: usize) -> Result<Tensor> {
        let name = self.name(module, "weight");
        if row >= shape[0] {
            bail!("{name} has no row {row}");
        }
        let [rows, columns] = [row..row + 1, 0..shape[1]].map(|run| Vec::from_iter([run]));
        let slice = Slice { name, shape, rows, columns };
        self.source.slice(&slice, None, DType::F32, &Device::Cpu)?.dequantize(DType::F32)
    }

    /// Any other tensor, by its whole name.
    pub fn dense(
        &mut self,
        name: &str,
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let name = self.renamed(name);
        self.unused.remove(&name);
        self.source.whole().dense(&name, shape, dtype, device)
    }

    /// A folder's tensor that has each number below `len` once.
    pub fn permutation(&mut self, name: &str, len: usize) -> Result<Vec<u32>> {
        self.unused.remove(name);
        let Source::Folder(folder) = &*self.source else {
            bail!("only a folder can have the tensor {name}")
        };
        let (numbers, mut seen) = (folder.integers(name, len)?, vec![false; len]);
        let is_new = |&number: &i64| {
            seen.get_mut(number as usize).is_some_and(|seen| !std::mem::replace(seen, true))
        };
        if !numbers.iter().all(is_new) {
            bail!("the tensor {name} doesn't have each number below {len} once");
        }
        Ok(numbers.into_iter().map(|number| number as u32).collect())
    }

    /// Finds the text model of a multimodal checkpoint, and leaves out the parts that only images
    /// and sound pass through.
    pub fn enter_text_model(&mut self) {
        self.skip(|name| {
            // Some tools that fine-tune a model save its tower inside the text model.
            let mut modules = name.split_inclusive('.');
            let own = modules.find(|module| !matches!(*module, "model." | "language_model."));
            own.is_some_and(|module| OTHER_SENSES.contains(&module))
        });
        if self.has("language_model.model.norm") {
            self.rename_first(&[
                ("model.", "language_model.model."),
                ("lm_head", "language_model.lm_head"),
            ]);
        } else if self.has("model.language_model.norm") {
            self.rename_first(&[("model.", "model.language_model.")]);
        } else if self.has("model.text_model.norm") {
            self.rename_first(&[("model.", "model.text_model.")]);
        }
    }

    /// A tensor of one number, if it is stored.
    pub fn scalar(&mut self, name: &str) -> Result<Option<f64>> {
        let stored = self.unused.take(&self.renamed(name));
        let read = |name: String| {
            self.source.whole().dense(&name, &[1], DType::F64, &Device::Cpu)?.get(0)?.to_scalar()
        };
        stored.map(read).transpose()
    }

    /// The first of these that is stored as one number, or else 1. It only moves an FP8 cache's range.
    pub fn cache_scale(&mut self, names: [String; 3]) -> Result<f32> {
        let stored = names.into_iter().find_map(|name| self.unused.take(&self.renamed(&name)));
        let read = |name: String| {
            let mut as_shape =
                |shape| self.source.whole().dense(&name, shape, DType::F32, &Device::Cpu);
            as_shape(&[]).or_else(|_| as_shape(&[1])).ok()
        };
        stored.and_then(read).map_or(Ok(1.), |scale| scale.flatten_all()?.get(0)?.to_scalar())
    }

    pub fn bias(&mut self, module: &str, len: usize, bias: Bias) -> Result<Option<Tensor>> {
        let name = self.name(module, "bias");
        if bias != Bias::Yes && !self.unused.contains(&name) {
            return Ok(None);
        }
        if bias == Bias::No {
            // GPTQ's tools store a bias of zeros for every layer. Any other stays unused.
            let stored = self.source.whole().dense(&name, &[len], DType::F32, &Device::Cpu)?;
            if stored.to_vec1::<f32>()?.iter().all(|&value| value == 0.) {
                self.unused.remove(&name);
            }
            return Ok(None);
        }
        match (
            self.unused.remove(&name),
            self.source.whole().dense(&name, &[len], self.dtype, self.device),
        ) {
            (false, Err(error)) => {
                self.lacking.get_or_insert(error);
                Ok(None)
            }
            (_, loaded) => loaded.map(Some),
        }
    }

    /// Several projections of one input, each with its rows, become one layer and so one launch.
    pub fn linear(
        &mut self,
        projections: &[(String, Own)],
        columns: usize,
        bias: Bias,
    ) -> Result<Linear> {
        let parts = projections.iter().map(|(module, rows)| self.rows(module, rows, columns, bias));
        let parts = parts.collect::<Result<_>>()?;
        self.stacked(parts)
    }

    /// Of a module's weight, and of its bias.
    pub fn rows(
        &mut self,
        module: &str,
        rows: &Own,
        columns: usize,
        bias: Bias,
    ) -> Result<(Weight, Option<Tensor>)> {
        let weight = self.part(module, [rows, &columns.into()])?;
        Ok((weight, self.bias(module, rows.all, bias)?.map(|bias| rows.of(bias, 0)).transpose()?))
    }

    pub fn stacked(&self, parts: Vec<(Weight, Option<Tensor>)>) -> Result<Linear> {
        let biases: Vec<_> =
            parts.iter().map(|(weight, bias)| (bias.clone(), weight.shape()[0])).collect();
        let layer = Linear::new(
            Weight::stack(&Vec::from_iter(parts.into_iter().map(|part| part.0)))?,
            None,
        );
        if biases.iter().all(|(bias, _)| bias.is_none()) {
            return Ok(layer);
        }
        let or_zeros = |(bias, rows): (Option<Tensor>, usize)| {
            bias.map_or_else(|| Tensor::zeros(rows, self.dtype, self.device), Ok)
        };
        let biases = biases.into_iter().map(or_zeros).collect::<Result<Vec<_>>>()?;
        Ok(layer.with_bias(Tensor::cat(&biases, 0)?))
    }

    pub fn check_all_used(mut self) -> Result<()> {
        self.unused.retain(|name| !NOT_PARAMETERS.iter().any(|end| name.ends_with(end)));
        match self.unused.first() {
            Some(name) => bail!(
                "the model's settings leave the tensor {name} unused ({} in all), so they don't describe these weights",
                self.unused.len()
            ),
            None => self.lacking.map_or(Ok(()), Err),
        }
    }
}

/// `None` for a whole matrix.
fn slice(name: &str, own: [&Own; 2]) -> Option<Slice> {
    let (shape, [rows, columns]) = (own.map(|own| own.all), own.map(|own| own.runs.clone()));
    own.iter().any(|own| !own.is_all()).then(|| Slice { name: name.into(), shape, rows, columns })
}
