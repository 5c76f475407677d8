//! Ready-made model families, from a `transformers` folder or a GGUF file: Llama, Mistral, Qwen2,
//! Qwen3, Phi-3 and Granite.
//!
//! A folder means what `transformers` takes it to mean, and a GGUF file what llama.cpp does. A
//! setting or a tensor that would change the result is used, or refused by name.

mod blocks;
mod config_json;
mod decoder;
mod gguf_config;
mod granite;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod rope;
mod rope_json;
mod tensors;

pub use decoder::Decoder;

use crate::checkpoint::{Checkpoint, Contents, GgufParts, Location};
use crate::files::{cannot, read_json, read_optional_json};
use crate::text::{Tokenizer, gguf_end_tokens};
use crate::{Quantization, lowbit::Format, safetensors::Safetensors};
use candle_core::{DType, Device, Error, Result, bail};
use config_json::ConfigJson;
use decoder::Config;
use gguf_config::GgufConfig;
use std::path::Path;
use tensors::{Naming, Tensors};

type FromJson = fn(ConfigJson) -> Result<Config>;
type FromGguf = fn(&mut GgufConfig) -> Result<Config>;

/// By `model_type`.
const FOLDER_FAMILIES: [(&str, FromJson); 7] = [
    ("llama", llama::from_json),
    ("mistral", mistral::from_json),
    ("ministral", mistral::from_json),
    ("qwen2", qwen::qwen2_from_json),
    ("qwen3", qwen::qwen3_from_json),
    ("phi3", phi3::from_json),
    ("granite", granite::from_json),
];
/// By `general.architecture`. Mistral's files say `llama`.
const GGUF_FAMILIES: [(&str, FromGguf); 5] = [
    ("llama", llama::from_gguf),
    ("qwen2", qwen::qwen2_from_gguf),
    ("qwen3", qwen::qwen3_from_gguf),
    ("phi3", phi3::from_gguf),
    ("granite", granite::from_gguf),
];

fn family<F: Copy>(families: &[(&str, F)], name: &str) -> Result<F> {
    let Some(&(_, found)) = families.iter().find(|(known, _)| *known == name) else {
        let supported: Vec<_> = families.iter().map(|(known, _)| known).collect();
        bail!("the architecture {name} is not supported, only {supported:?}")
    };
    Ok(found)
}

fn from_json(json: serde_json::Value) -> Result<Config> {
    let json = ConfigJson::new(json)?;
    family(&FOLDER_FAMILIES, &json.model_type()?)?(json)?.checked()
}

enum Weights {
    Gguf(GgufParts),
    Named(Box<dyn Checkpoint + Send>),
}

/// A model whose settings and tokenizer have been read, and whose weights have not.
///
/// ```no_run
/// # use candle_core::{DType, Device};
/// use candle_fused::{Quantization, models::Pretrained};
/// let pretrained = Pretrained::open("Qwen3-8B")?.quantize(Quantization::Q4K).max_context(8192);
/// let tokenizer = pretrained.tokenizer()?;
/// let model = pretrained.load(DType::F32, &Device::Cpu)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Pretrained {
    config: Config,
    weights: Weights,
    contents: Contents,
    end_tokens: Vec<u32>,
    /// Prompts that are tokens already need none, so its absence is an error only later.
    tokenizer: std::result::Result<Tokenizer, String>,
    quantization: Option<Quantization>,
}

impl std::fmt::Debug for Pretrained {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Pretrained").field("config", &self.config).finish_non_exhaustive()
    }
}

impl Pretrained {
    /// Opens a folder, one of its safetensors files, a GGUF file, any part of a split one, or a
    /// folder that holds one GGUF model.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        match Location::of(path.as_ref())? {
            Location::Folder(folder) => Self::from_folder(&folder),
            Location::Gguf(file) => Self::from_gguf(&file),
        }
    }

    /// Checks a `config.json` alone, so that an unsupported model needn't be downloaded.
    pub fn check_config(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        from_json(read_json(path)?).map(drop).map_err(|error| cannot("use", path, error))
    }

    /// A model from the text of a `config.json`, and tensors that are named as in `transformers`.
    /// It has no tokenizer.
    pub fn from_checkpoint(
        config_json: &str,
        checkpoint: impl Checkpoint + Send + 'static,
    ) -> Result<Self> {
        let json = serde_json::from_str(config_json).map_err(Error::wrap)?;
        let end_tokens = config_json::end_tokens(&json)?;
        Ok(Self::new(from_json(json)?, Weights::Named(Box::new(checkpoint)), end_tokens))
    }

    fn new(config: Config, weights: Weights, end_tokens: Vec<u32>) -> Self {
        let (contents, tokenizer) = (Contents::default(), Err("none was given".into()));
        Self { config, weights, contents, end_tokens, tokenizer, quantization: None }
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let [path, generation] =
            ["config.json", "generation_config.json"].map(|name| folder.join(name));
        let (json, mut end_tokens) = (read_json(&path)?, Vec::new());
        for (path, json) in [(&path, &json), (&generation, &read_optional_json(&generation)?)] {
            end_tokens.extend(config_json::end_tokens(json).map_err(|e| cannot("use", path, e))?);
        }
        let config = from_json(json).map_err(|error| cannot("use", &path, error))?;
        let tensors = Safetensors::open(folder)?;
        let contents = tensors.contents();
        let model = Self::new(config, Weights::Named(Box::new(tensors)), end_tokens);
        Ok(Self { contents, ..model.with_own(Tokenizer::of_folder(folder)) })
    }

    fn from_gguf(path: &Path) -> Result<Self> {
        let mut file = GgufParts::open(path)?;
        let mut describe = || {
            let end_tokens = gguf_end_tokens(file.metadata())?;
            let mut keys = GgufConfig::new(&mut file)?;
            Result::Ok((
                family(&GGUF_FAMILIES, &keys.architecture)?(&mut keys)?.checked()?,
                end_tokens,
            ))
        };
        let (config, end_tokens) = describe().map_err(|error| cannot("use", path, error))?;
        let (contents, tokenizer) = (file.contents(), Tokenizer::of_gguf(&file));
        Ok(Self {
            contents,
            ..Self::new(config, Weights::Gguf(file), end_tokens).with_own(tokenizer)
        })
    }

    fn with_own(self, tokenizer: Result<Tokenizer>) -> Self {
        let tokenizer = tokenizer.and_then(|own| self.check_size(&own).map(|()| own));
        Self { tokenizer: tokenizer.map_err(|error| error.to_string()), ..self }
    }

    /// Vocabularies are padded, and a tokenizer may list tokens for images, but never by much.
    fn check_size(&self, tokenizer: &Tokenizer) -> Result<()> {
        let (tokens, vocab) = (tokenizer.vocab_size(), self.config.vocab);
        if 3 * tokens.max(vocab) > 4 * tokens.min(vocab) {
            bail!(
                "the tokenizer has {tokens} tokens and the model has {vocab}, so it is another model's"
            );
        }
        Ok(())
    }

    /// Uses another tokenizer. If that has no chat template, the model's own stays.
    pub fn with_tokenizer(self, tokenizer: Tokenizer) -> Result<Self> {
        self.check_size(&tokenizer)?;
        let tokenizer = match &self.tokenizer {
            Ok(own) => tokenizer.or_template_of(own)?,
            Err(_) => tokenizer,
        };
        Ok(Self { tokenizer: Ok(tokenizer), ..self })
    }

    /// Decides the layout of GGUF type 42, for a file whose content doesn't tell.
    pub fn with_type_42(mut self, format: Format) -> Result<Self> {
        if let Weights::Gguf(file) = &mut self.weights {
            file.set_type_42(format)?;
        }
        Ok(self)
    }

    /// Rounds a dense model's matrices as they load.
    #[must_use]
    pub fn quantize(self, quantization: impl Into<Option<Quantization>>) -> Self {
        Self { quantization: quantization.into(), ..self }
    }

    /// Shortens the context, which saves `4 * head_dim` bytes of RoPE table for each token. No
    /// result changes.
    #[must_use]
    pub fn max_context(mut self, tokens: usize) -> Self {
        self.config.context = self.config.context.min(tokens.max(1));
        self
    }

    /// The model's tokenizer, or why there is none.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.tokenizer
            .clone()
            .map_err(|error| Error::Msg(format!("there is no tokenizer: {error}")))
    }

    /// How many tokens the model knows, padding included.
    pub fn vocab_size(&self) -> usize {
        self.config.vocab
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// About how much of a GPU's memory the weights of an [opened](Self::open) model will take.
    pub fn weight_bytes(&self, dtype: DType) -> usize {
        let bits_for_two = match self.quantization {
            None => 16 * dtype.size_in_bytes(),
            Some(Quantization::Q4K) => 9,
            Some(Quantization::Q8_0) => 17,
            Some(Quantization::Fp8) => 16,
        };
        self.contents.dense_elements * bits_for_two / 16 + self.contents.packed_bytes
    }

    /// Reads the weights. `dtype` is that of the activations and the cache: f32 is fastest on the
    /// CPU, and bf16 on a GPU that has it.
    pub fn load(mut self, dtype: DType, device: &Device) -> Result<Decoder> {
        self.end_tokens.extend(self.tokenizer.iter().flat_map(Tokenizer::end_tokens));
        let (checkpoint, naming): (&mut dyn Checkpoint, _) = match &mut self.weights {
            Weights::Gguf(file) => (file, Naming::Gguf),
            Weights::Named(tensors) => (&mut **tensors, Naming::Transformers),
        };
        let mut tensors = Tensors::new(checkpoint, naming, self.quantization, dtype, device);
        let model = Decoder::load(&self.config, self.end_tokens, &mut tensors)?;
        tensors.check_all_used().map(|()| model)
    }
}
