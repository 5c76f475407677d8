//! A tower's settings, and those of the preprocessing before it.

use crate::Activation;
use crate::checkpoint::GgufParts;
use crate::checkpoint::keys::{Keys, count, list, real};
use crate::files::{cannot, read_json, read_optional_json};
use crate::gguf::Value;
use crate::models::config::json::ConfigJson;
use crate::models::config::{MAX_LAYERS, check_factors, check_sizes};
use crate::models::encoders::activation;
use crate::text::{Fit, ImageLayout};
use candle_core::{DType, Result, bail};
use fast_image_resize::FilterType;
use serde::Deserialize;
use serde_json::json;
use std::path::Path;

/// Larger settings would take more memory than any image is worth.
const MAX_SIDE: usize = 1 << 13;
/// The tokens that llama.cpp gives an image for Qwen, where the file doesn't say.
const GGUF_TOKENS: [usize; 2] = [8, 4096];
const CLIP_MEAN: [f32; 3] = [0.48145466, 0.4578275, 0.40821073];
const CLIP_DEVIATION: [f32; 3] = [0.26862954, 0.2613026, 0.2757771];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Qwen,
    Gemma,
    SmolVlm,
}

#[derive(Clone, Debug)]
pub struct TowerConfig {
    pub family: Family,
    pub layout: ImageLayout,
    pub filter: FilterType,
    /// Each channel's level is multiplied by the first, and gets the second added.
    pub normalization: [[f32; 2]; 3],
    /// The side of a patch in pixels, and that of a token in patches.
    pub patch: usize,
    pub merged: usize,
    /// The side of the square of patches that it has learnt positions for.
    pub positions_side: usize,
    /// Qwen takes an image as a video of so many equal frames.
    pub frames: usize,
    pub rope_theta: f64,
    pub hidden: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
    pub eps: f64,
    pub activation: Activation,
    /// The width of the model's embeddings.
    pub output: usize,
}

#[derive(Deserialize)]
struct Outer {
    mm_tokens_per_image: usize,
    scale_factor: usize,
    vision_config: serde_json::Value,
}

#[derive(Deserialize)]
struct Network {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    image_size: usize,
    patch_size: usize,
    hidden_act: String,
    layer_norm_eps: f64,
}

#[derive(Deserialize)]
struct QwenNetwork {
    depth: usize,
    num_heads: usize,
    spatial_merge_size: usize,
    temporal_patch_size: usize,
    num_position_embeddings: usize,
    rope_parameters: QwenRope,
}

#[derive(Deserialize)]
struct QwenRope {
    rope_theta: Option<f64>,
}

#[derive(Deserialize)]
struct Preprocessing {
    do_resize: bool,
    do_rescale: bool,
    do_normalize: bool,
    do_image_splitting: bool,
    do_pan_and_scan: bool,
    rescale_factor: f32,
    image_mean: [f32; 3],
    image_std: [f32; 3],
    resample: u32,
    size: Edges,
    max_image_size: Edges,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
}

#[derive(Deserialize)]
struct Edges {
    #[serde(alias = "min_pixels")]
    shortest_edge: Option<usize>,
    #[serde(alias = "max_pixels")]
    longest_edge: Option<usize>,
    height: Option<usize>,
    width: Option<usize>,
}

fn normalization(scale: f32, mean: [f32; 3], deviation: [f32; 3]) -> [[f32; 2]; 3] {
    std::array::from_fn(|channel| [scale / deviation[channel], -mean[channel] / deviation[channel]])
}

impl Family {
    fn usual_filter(self) -> FilterType {
        match self {
            Self::Qwen => FilterType::CatmullRom,
            Self::Gemma => FilterType::Bilinear,
            Self::SmolVlm => FilterType::Lanczos3,
        }
    }
}

impl TowerConfig {
    pub fn of_folder(folder: &Path, output: usize) -> Result<Self> {
        let path = folder.join("config.json");
        let json = ConfigJson::new(read_json(&path)?)?;
        let family = match &*json.model_type()? {
            "qwen3_5" | "qwen3_5_moe" => Family::Qwen,
            "gemma3" => Family::Gemma,
            "idefics3" => Family::SmolVlm,
            other => bail!(
                "{other} has no vision tower that is supported, only those of Qwen3.5, Gemma 3 and SmolVLM"
            ),
        };
        let config =
            Self::of_json(family, json, output).map_err(|error| cannot("use", &path, error))?;
        // Newer versions of `transformers` save one file for all of a processor's parts.
        let path = folder.join("processor_config.json");
        let (settings, path) = match read_optional_json(&path)?["image_processor"].take() {
            serde_json::Value::Null => {
                let path = folder.join("preprocessor_config.json");
                (read_json(&path)?, path)
            }
            settings => (settings, path),
        };
        let config =
            ConfigJson::new(settings).and_then(|settings| config.preprocessed(settings)?.checked());
        config.map_err(|error| cannot("use", &path, error))
    }

    /// Its preprocessing is still to be set.
    fn of_json(family: Family, json: ConfigJson, output: usize) -> Result<Self> {
        let outer: Outer = json
            .or(json!({ "mm_tokens_per_image": 256, "scale_factor": 2, "vision_config": {} }))
            .read()?;
        let json = ConfigJson::new(outer.vision_config)?.or(match family {
            Family::Qwen => json!({ "hidden_size": 1152, "intermediate_size": 4304 }),
            Family::Gemma => json!({ "hidden_size": 768, "num_attention_heads": 12 }),
            Family::SmolVlm => json!({ "hidden_size": 1152, "patch_size": 32 }),
        });
        let json = json.or(json!({
            "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16, "image_size": 224, "patch_size": 16,
            "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "depth": 27, "num_heads": 16, "spatial_merge_size": 2,
            "temporal_patch_size": 2, "num_position_embeddings": 2304, "rope_parameters": {},
        }));
        let (own, qwen): (Network, QwenNetwork) = (json.read()?, json.read()?);
        let side = own.image_size / own.patch_size.max(1);
        let (merged, positions_side, layers, heads) = match family {
            Family::Qwen => (
                qwen.spatial_merge_size,
                qwen.num_position_embeddings.isqrt(),
                qwen.depth,
                qwen.num_heads,
            ),
            Family::Gemma => (
                side / outer.mm_tokens_per_image.isqrt().max(1),
                side,
                own.num_hidden_layers,
                own.num_attention_heads,
            ),
            Family::SmolVlm => {
                (outer.scale_factor, side, own.num_hidden_layers, own.num_attention_heads)
            }
        };
        Ok(Self {
            family,
            layout: ImageLayout {
                fit: Fit::Square(own.image_size),
                token_side: own.patch_size.saturating_mul(merged),
            },
            filter: family.usual_filter(),
            normalization: Default::default(),
            patch: own.patch_size,
            merged,
            positions_side,
            frames: qwen.temporal_patch_size,
            rope_theta: qwen.rope_parameters.rope_theta.unwrap_or(1e4),
            hidden: own.hidden_size,
            width: own.intermediate_size,
            heads,
            layers,
            eps: own.layer_norm_eps,
            activation: activation(&own.hidden_act)?,
            output,
        })
    }

    fn preprocessed(mut self, json: ConfigJson) -> Result<Self> {
        let json = json.or(match self.family {
            Family::Qwen => {
                json!({ "resample": 3, "image_mean": CLIP_MEAN, "image_std": CLIP_DEVIATION })
            }
            Family::Gemma => json!({ "resample": 2 }),
            Family::SmolVlm => json!({ "resample": 1 }),
        });
        let defaults = json!({
            "do_resize": true, "do_rescale": true, "do_normalize": true, "do_image_splitting": true, "rescale_factor": 1. / 255.,
            "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5], "size": {}, "max_image_size": {}, "do_pan_and_scan": false,
        });
        let own: Preprocessing = json.without_nulls().or(defaults).read()?;
        if !own.do_resize || own.do_pan_and_scan {
            bail!("\"do_resize\" must be true and \"do_pan_and_scan\" false");
        }
        self.filter = match own.resample {
            1 => FilterType::Lanczos3,
            2 => FilterType::Bilinear,
            3 => FilterType::CatmullRom,
            other => bail!("\"resample\" is {other}, and only 1, 2 and 3 are supported"),
        };
        let (mean, deviation) =
            if own.do_normalize { (own.image_mean, own.image_std) } else { ([0.; 3], [1.; 3]) };
        self.normalization =
            normalization(if own.do_rescale { own.rescale_factor } else { 1. }, mean, deviation);
        let Edges { shortest_edge, longest_edge, height, width } = own.size;
        self.layout.fit = match self.family {
            Family::Qwen => Fit::Area([
                own.min_pixels.or(shortest_edge).unwrap_or(56 * 56),
                own.max_pixels.or(longest_edge).unwrap_or(28 * 28 * 1280),
            ]),
            Family::Gemma if height == width => Fit::Square(height.unwrap_or(224)),
            Family::Gemma => bail!("\"size\" is not a square"),
            Family::SmolVlm => Fit::Tiles {
                side: own.max_image_size.longest_edge.unwrap_or(364),
                longest: longest_edge.unwrap_or(4 * 364),
                splits: own.do_image_splitting,
            },
        };
        Ok(self)
    }

    pub fn of_gguf(file: &GgufParts, output: usize) -> Result<Self> {
        let (clip, keys) =
            (Keys::new(file.metadata(), "clip"), Keys::new(file.metadata(), "clip.vision"));
        let kind = clip
            .get("projector_type", Value::to_string)?
            .or(keys.get("projector_type", Value::to_string)?);
        let family = match kind.map(String::as_str) {
            Some("qwen3vl_merger") => Family::Qwen,
            Some("gemma3") => Family::Gemma,
            Some("idefics3") => Family::SmolVlm,
            Some(other) => bail!(
                "the projector {other} is not supported, only those of Qwen3.5, Gemma 3 and SmolVLM"
            ),
            None => bail!("it is no mmproj file, as it lacks the key clip.projector_type"),
        };
        let (side, patch) = (keys.need("image_size", count)?, keys.need("patch_size", count)?);
        let merged = match family {
            Family::Qwen => keys.get("spatial_merge_size", count)?.unwrap_or(2),
            _ => keys.get("projector.scale_factor", count)?.unwrap_or(4),
        };
        let token_side = patch.saturating_mul(merged);
        let pixels = |key, tokens: usize| {
            Result::Ok(
                keys.get(key, count)?
                    .unwrap_or(token_side.saturating_pow(2).saturating_mul(tokens)),
            )
        };
        let fit = match family {
            Family::Qwen => Fit::Area([
                pixels("image_min_pixels", GGUF_TOKENS[0])?,
                pixels("image_max_pixels", GGUF_TOKENS[1])?,
            ]),
            Family::Gemma => Fit::Square(side),
            Family::SmolVlm => Fit::Tiles {
                side,
                longest: keys.get("preproc_image_size", count)?.unwrap_or(side),
                splits: true,
            },
        };
        let channels = |key| match keys.need(key, list(real))?[..] {
            [red, green, blue] => Ok([red, green, blue].map(|level| level as f32)),
            _ => bail!("clip.vision.{key} doesn't have three numbers"),
        };
        let config = Self {
            family,
            layout: ImageLayout { fit, token_side },
            filter: family.usual_filter(),
            normalization: normalization(
                1. / 255.,
                channels("image_mean")?,
                channels("image_std")?,
            ),
            patch,
            merged,
            positions_side: side / patch.max(1),
            frames: 2,
            rope_theta: 1e4,
            hidden: keys.need("embedding_length", count)?,
            width: keys.need("feed_forward_length", count)?,
            heads: keys.need("attention.head_count", count)?,
            layers: keys.need("block_count", count)?,
            eps: keys.need("attention.layer_norm_epsilon", real)?,
            activation: Activation::GeluPytorchTanh,
            output,
        };
        config.checked()
    }

    fn checked(self) -> Result<Self> {
        check_sizes([
            (self.hidden, "tower's hidden size"),
            (self.width, "tower's intermediate size"),
            (self.heads, "tower's number of heads"),
            (self.frames, "tower's number of frames"),
        ])?;
        check_factors([(self.eps, "tower's epsilon")])?;
        let (token_side, learnt_side) =
            (self.layout.token_side, self.positions_side.saturating_mul(self.patch));
        let is_side = |side: usize| (1..=MAX_SIDE).contains(&side);
        let fits = match self.layout.fit {
            Fit::Area([least, most]) => least <= most && is_side(most.isqrt()),
            Fit::Tiles { longest: 0, .. } => false,
            Fit::Square(side) | Fit::Tiles { side, .. } => {
                side == learnt_side && side.is_multiple_of(token_side)
            }
        };
        if !(fits && is_side(token_side) && is_side(learnt_side)) {
            bail!(
                "{:?} doesn't suit a tower with positions for {learnt_side} pixels, in tokens of {token_side}",
                self.layout.fit
            );
        }
        if !(1..=MAX_LAYERS).contains(&self.layers) || !self.hidden.is_multiple_of(self.heads) {
            bail!(
                "the tower has {} layers, and {} heads in a width of {}",
                self.layers,
                self.heads,
                self.hidden
            );
        }
        if !self.normalization.as_flattened().iter().all(|number| number.is_finite()) {
            bail!("the pixels' mean and deviation are not finite, or a deviation is zero");
        }
        Ok(self)
    }

    /// An upper bound on what one view takes: the hidden state twice, Q, K and V with the rotated two, attention's result,
    /// and the MLP's inner rows twice. The learnt positions, in f32, take less.
    pub fn working_bytes(&self, context: usize, dtype: DType) -> usize {
        let patches = self.layout.most_tokens_each().min(context) * self.merged.pow(2);
        patches
            .saturating_mul(8 * self.hidden + 2 * self.width)
            .saturating_mul(dtype.size_in_bytes())
    }
}
