//! Where a model's drafter is stored.

use super::AssistantConfig;
use crate::checkpoint::{GgufParts, Location, Source};
use crate::files::{cannot, read_json};
use crate::models::config::{Config, gguf::GgufConfig, json::ConfigJson};
use crate::models::families::gemma4;
use crate::safetensors::Safetensors;
use candle_core::Result;
use std::path::Path;

const ASSISTANT_TYPES: [&str; 2] = ["gemma4_assistant", "gemma4_unified_assistant"];

pub enum DrafterFiles {
    None,
    /// Among the model's own tensors, if it has one at all.
    Own,
    /// A GGUF file with only a head for multi-token prediction, which is this layer.
    Head {
        weights: Source,
        layer: usize,
    },
    Assistant {
        weights: Source,
        config: Box<AssistantConfig>,
    },
}

fn is_assistant(json: &serde_json::Value) -> bool {
    ASSISTANT_TYPES.iter().any(|name| json["model_type"] == *name)
}

impl DrafterFiles {
    /// `None` for a model that can run alone.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match Location::of(path)? {
            Location::Folder(folder) => {
                let path = folder.join("config.json");
                let Some(config) = Self::assistant_config(&path)? else { return Ok(None) };
                Ok(Some(Self::Assistant {
                    weights: Source::Folder(Safetensors::open(folder)?),
                    config: config.into(),
                }))
            }
            Location::Gguf(path) => {
                Self::of_gguf(GgufParts::open(&path)?).map_err(|error| cannot("use", &path, error))
            }
        }
    }

    /// `None` for the `config.json` of any other model.
    pub fn assistant_config(path: &Path) -> Result<Option<AssistantConfig>> {
        let json = Some(read_json(path)?).filter(is_assistant);
        let config = json.map(|json| gemma4::assistant_from_json(ConfigJson::new(json)?));
        config.transpose().map_err(|error| cannot("use", path, error))
    }

    fn of_gguf(mut parts: GgufParts) -> Result<Option<Self>> {
        let mut file = GgufConfig::new(&mut parts)?;
        if file.is_assistant() {
            let config = gemma4::assistant_from_gguf(&mut file)?.into();
            return Ok(Some(Self::Assistant { weights: Source::Gguf(parts), config }));
        }
        let layer = file.is_only_head()?.then(|| file.drafting_layers()).transpose()?;
        Ok(layer.map(|layers| Self::Head { weights: Source::Gguf(parts), layer: layers.start }))
    }

    /// Why it is no drafter for this kind of model, if it is none.
    pub fn obstacle(&self, model: &Config) -> Option<&'static str> {
        match self {
            Self::Head { .. } if model.prediction_attention.is_none() => {
                Some("it is a head for multi-token prediction, and only Qwen3.5's is supported")
            }
            Self::Assistant { .. } if !model.takes_assistant => {
                Some("it is an assistant for Gemma 4, and the model is of another family")
            }
            _ => None,
        }
    }

    pub fn weights(&self) -> Option<&Source> {
        match self {
            Self::Head { weights, .. } | Self::Assistant { weights, .. } => Some(weights),
            _ => None,
        }
    }
}
