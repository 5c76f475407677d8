//! A file for each family, which reads its settings, and the names by which files ask for one.

mod deepseek;
mod gemma3;
pub(super) mod gemma4;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod llama;
mod ministral3;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;

use super::config::{Config, gguf::GgufConfig, json::ConfigJson};
use super::encoders::EncoderConfig;
use candle_core::{Result, bail};

pub fn from_json(json: serde_json::Value) -> Result<Config> {
    let json = ConfigJson::new(json)?;
    let config = match &*json.model_type()? {
        "llama" => llama::from_json(json),
        "idefics3" => llama::from_multimodal_json(json),
        "mistral" | "ministral" => mistral::from_json(json),
        "ministral3" => ministral3::from_json(json),
        "mistral3" => mistral::from_multimodal_json(json),
        "mixtral" => mistral::mixtral_from_json(json),
        "qwen2" => qwen::qwen2_from_json(json),
        "qwen3" => qwen::qwen3_from_json(json),
        "qwen3_moe" => qwen::qwen3_mixture_from_json(json),
        "qwen3_5_text" => qwen3_5::from_json(json),
        "qwen3_5" => qwen3_5::from_json(json.text_config_with_outer_tie()?),
        "qwen3_5_moe_text" => qwen3_5::mixture_from_json(json),
        "qwen3_5_moe" => qwen3_5::mixture_from_json(json.text_config_with_outer_tie()?),
        "phi3" => phi3::from_json(json),
        "granite" => granite::from_json(json),
        "granitemoe" => granite::mixture_from_json(json),
        "gpt_oss" => gpt_oss::from_json(json),
        "deepseek_v3" => deepseek::from_json(json),
        "glm4_moe_lite" => glm4_moe_lite::from_json(json),
        "gemma3_text" => gemma3::from_json(json),
        "gemma3" => gemma3::from_multimodal_json(json),
        "gemma4_text" => gemma4::from_json(json),
        "gemma4" => gemma4::from_multimodal_json(json),
        "gemma4_unified_text" => gemma4::unified_from_json(json),
        "gemma4_unified" => gemma4::unified_from_json(json.text_config()?),
        other => unsupported(other),
    };
    config?.checked()
}

pub fn from_gguf(mut file: GgufConfig) -> Result<Config> {
    let config = match &*file.architecture {
        "llama" => llama::from_gguf(&mut file),
        "mistral3" => ministral3::from_gguf(&mut file),
        "qwen2" => qwen::qwen2_from_gguf(&mut file),
        "qwen3" | "qwen3moe" => qwen::qwen3_from_gguf(&mut file),
        "qwen35" | "qwen35moe" => qwen3_5::from_gguf(&mut file),
        "phi3" => phi3::from_gguf(&mut file),
        "granite" | "granitemoe" => granite::from_gguf(&mut file),
        "gpt-oss" => gpt_oss::from_gguf(&mut file),
        "deepseek2" => deepseek::from_gguf(&mut file),
        "gemma3" => gemma3::from_gguf(&mut file),
        "gemma4" => gemma4::from_gguf(&mut file),
        other => unsupported(other),
    };
    config?.checked()
}

fn unsupported<T>(name: &str) -> Result<T> {
    if EncoderConfig::has_family(name) {
        bail!(
            "the architecture {name} is an encoder, which embeds or reranks, and cannot generate text"
        );
    }
    if name.starts_with("gemma4") && name.ends_with("assistant") {
        bail!("the architecture {name} only drafts for a Gemma 4 model, and cannot run alone");
    }
    bail!(
        "the architecture {name} is not supported, only Llama, Mistral, Ministral 3, Mixtral, Qwen2, \
         Qwen3, Qwen3.5, Phi-3, Granite, Gemma 3, Gemma 4, gpt-oss, DeepSeek-V3, GLM-4.7-Flash and SmolVLM"
    )
}
