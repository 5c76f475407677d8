//! Opening a model's files, and loading its weights.

mod companions;

use super::config::Config;
use super::config::gguf::GgufConfig;
use super::config::json as config_json;
use super::drafters::DrafterFiles;
use super::shard::{self, Shard};
use super::tensors::Tensors;
#[cfg(feature = "vision")]
use super::vision::{Place, Sight};
use super::{
    Decoder, SamplingDefaults,
    families::{from_gguf, from_json},
};
use crate::Quantization;
use crate::checkpoint::keys::{Keys, count, list};
use crate::checkpoint::{Checkpoint, Contents, GgufParts, Location, Source};
use crate::files::{cannot, read_json, read_optional_json};
use crate::nn::lowbit::Format;
use crate::nn::weight::slice::STRIP;
use crate::parallel::{Group, MAX_RANKS};
use crate::safetensors::Safetensors;
use crate::text::{Tokenizer, gguf_end_tokens};
use candle_core::{DType, Device, Error, Result, bail};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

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
    context: usize,
    weights: Source,
    drafter: DrafterFiles,
    /// A head's file beside the model's. It is opened only if it is wanted.
    head_beside: Option<PathBuf>,
    #[cfg(feature = "vision")]
    sight: Sight,
    end_tokens: Vec<u32>,
    /// Tokens that are never to be generated.
    suppressed: Vec<usize>,
    sampling: SamplingDefaults,
    /// Of the settings as the file has them, for the ranks to compare.
    settings_checksum: u32,
    /// Prompts that are tokens already need none, so its absence is an error only later.
    tokenizer: std::result::Result<Tokenizer, String>,
    quantization: Option<Quantization>,
    rounds_activations: bool,
    group: Option<Group>,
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
        let location = Location::of(path.as_ref())?;
        let model = match &location {
            Location::Folder(folder) => Self::from_folder(folder)?,
            Location::Gguf(file) => Self::from_gguf(file)?,
        };
        #[cfg(feature = "vision")]
        let model = Self { sight: Sight::at(location), ..model };
        Ok(model)
    }

    /// Checks a `config.json` alone, so that a model whose family or quantisation we lack needn't be
    /// downloaded.
    pub fn check_config(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let json = read_json(path)?;
        let checked = Safetensors::check_config(&json).and_then(|()| from_json(json));
        checked.map(drop).map_err(|error| cannot("use", path, error))
    }

    /// A model from the text of a `config.json`, and tensors that are named as in `transformers`.
    /// It has no tokenizer.
    pub fn from_checkpoint(
        config_json: &str,
        checkpoint: impl Checkpoint + Send + 'static,
    ) -> Result<Self> {
        let json = serde_json::from_str(config_json).map_err(Error::wrap)?;
        let end_tokens = config_json::end_tokens(&json)?;
        Ok(Self::new(from_json(json)?, Source::Other(Box::new(checkpoint)), end_tokens))
    }

    fn new(config: Config, weights: Source, end_tokens: Vec<u32>) -> Self {
        let tokenizer = Err("none was given".into());
        let context = config.context;
        Self {
            config,
            context,
            suppressed: Vec::new(),
            sampling: SamplingDefaults::default(),
            settings_checksum: 0,
            weights,
            drafter: DrafterFiles::Own,
            head_beside: None,
            #[cfg(feature = "vision")]
            sight: Sight::default(),
            end_tokens,
            tokenizer,
            quantization: None,
            rounds_activations: false,
            group: None,
        }
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let [path, generation] =
            ["config.json", "generation_config.json"].map(|name| folder.join(name));
        let (json, sampling) = (read_json(&path)?, read_optional_json(&generation)?);
        let suppressed =
            config_json::suppressed_tokens(&sampling).map_err(|e| cannot("use", &generation, e))?;
        let mut end_tokens = Vec::new();
        for (path, json) in [(&path, &json), (&generation, &sampling)] {
            end_tokens.extend(config_json::end_tokens(json).map_err(|e| cannot("use", path, e))?);
        }
        let settings_checksum = crc32fast::hash(json.to_string().as_bytes());
        let config = from_json(json).map_err(|error| cannot("use", &path, error))?;
        let model = Self::new(config, Source::Folder(Safetensors::open(folder)?), end_tokens);
        let sampling = SamplingDefaults::of_json(&sampling);
        Ok(Self {
            suppressed,
            sampling,
            settings_checksum,
            ..model.with_own(Tokenizer::of_folder(folder))
        })
    }

    fn from_gguf(path: &Path) -> Result<Self> {
        let mut file = GgufParts::open(path)?;
        let mut describe = || {
            if GgufConfig::new(&mut file)?.is_only_head()? {
                bail!("it has only a head that drafts for another model, and cannot run alone");
            }
            let end_tokens = gguf_end_tokens(file.metadata())?;
            Result::Ok((from_gguf(GgufConfig::new(&mut file)?)?, end_tokens))
        };
        let (config, end_tokens) = describe().map_err(|error| cannot("use", path, error))?;
        let keys = Keys::new(file.metadata(), "tokenizer.ggml");
        let suppressed = keys.get("suppress_tokens", list(count))?.unwrap_or_default();
        let tokenizer = Tokenizer::of_gguf(&file);
        let is_setting =
            |key: &&String| !key.starts_with("general.") && !key.starts_with("tokenizer.");
        let settings =
            BTreeMap::from_iter(file.metadata().iter().filter(|(key, _)| is_setting(key)));
        Ok(Self {
            suppressed,
            head_beside: config
                .prediction_attention
                .as_ref()
                .and_then(|_| Location::companion(path, "mtp-")),
            sampling: SamplingDefaults::of_gguf(file.metadata()),
            settings_checksum: crc32fast::hash(format!("{settings:?}").as_bytes()),
            ..Self::new(config, Source::Gguf(file), end_tokens).with_own(tokenizer)
        })
    }

    fn with_own(self, tokenizer: Result<Tokenizer>) -> Self {
        let tokenizer = tokenizer.and_then(|own| self.check_size(&own).map(|()| own));
        Self { tokenizer: tokenizer.map_err(|error| error.to_string()), ..self }
    }

    /// Vocabularies are padded, and a tokenizer may list tokens for images, but never by much.
    fn check_size(&self, tokenizer: &Tokenizer) -> Result<()> {
        let (tokens, vocab) = (tokenizer.vocab_size(), self.config.vocab);
        if tokens.abs_diff(vocab) > (tokens.min(vocab) / 3).max(256) {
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
        if let Source::Gguf(file) = &mut self.weights {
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
        self.context = self.context.min(tokens.max(1));
        self
    }

    /// Says why the model cannot be [split](Self::split) among so many ranks, and which numbers would do.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let obstacle = |ranks| shard::obstacle(&self.config, self.column_unit(), ranks);
        match (ranks, &self.weights) {
            (1, _) => Ok(()),
            (2..=MAX_RANKS, Source::Other(_)) => bail!("only a model that was opened from its files can be split"),
            (2..=MAX_RANKS, _) => obstacle(ranks).map_or(Ok(()), |cause| {
                let possible = Vec::from_iter((1..=MAX_RANKS).filter(|&ranks| obstacle(ranks).is_none()));
                bail!("the model cannot be split among {ranks} ranks, as it has {cause}. These numbers of ranks would do: {possible:?}")
            }),
            _ => bail!("there may be 1 to {MAX_RANKS} ranks, and not {ranks}"),
        }
    }

    /// Has [`load`](Self::load) read only this rank's share of each layer. Every rank of the group must
    /// load the same model in the same way, and all get the context of rank 0.
    pub fn split(self, group: &Group) -> Result<Self> {
        self.check_ranks(group.ranks()).map(|()| Self { group: Some(group.clone()), ..self })
    }

    fn column_unit(&self) -> usize {
        let rounded = self.quantization.map(|to| if to == Quantization::Q4K { 256 } else { 32 });
        self.weights.widest_group().or(rounded).unwrap_or(STRIP).next_multiple_of(STRIP)
    }

    /// The model's tokenizer, or why there is none.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = self.tokenizer.clone();
        #[cfg(feature = "vision")]
        let tokenizer = tokenizer.map(|own| own.with_images(self.sight.layout()));
        tokenizer.map_err(|error| Error::Msg(format!("there is no tokenizer: {error}")))
    }

    /// Whether products may [round their activations](crate::Weight::round_activations), which makes
    /// them several times as fast. By default they don't. On a GPU only a GGUF file's products do so,
    /// and never the head's.
    #[must_use]
    pub fn round_activations(self, rounds_activations: bool) -> Self {
        Self { rounds_activations, ..self }
    }

    /// How its publisher would have it sampled. The engine doesn't apply these by itself.
    pub fn sampling_defaults(&self) -> SamplingDefaults {
        self.sampling
    }

    /// How many tokens the model knows, padding included.
    pub fn vocab_size(&self) -> usize {
        self.config.vocab
    }

    pub(super) fn hidden_size(&self) -> usize {
        self.config.hidden
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Whether its activations outgrow f16, as Gemma's do. Without bf16, it then needs f32.
    pub fn overflows_f16(&self) -> bool {
        self.config.overflows_f16
    }

    /// About how much of a GPU's memory the weights of an [opened](Self::open) model will take. Of
    /// a [split](Self::split) one, it is an equal share, which leaves out what each rank holds whole.
    pub fn weight_bytes(&self, dtype: DType) -> usize {
        let bits_for_two = match self.quantization {
            None => 16 * dtype.size_in_bytes(),
            Some(Quantization::Q4K) => 9,
            Some(Quantization::Q8_0) => 17,
            Some(Quantization::Fp8) => 16,
        };
        let sources = self.drafter.weights().into_iter().chain([&self.weights]);
        #[cfg(feature = "vision")]
        let sources = sources.chain(self.sight.own_weights());
        let bytes = |Contents { dense_elements, packed_bytes }| {
            dense_elements * bits_for_two / 16 + packed_bytes
        };
        sources.map(Source::contents).map(bytes).sum::<usize>()
            / self.group.as_ref().map_or(1, Group::ranks)
    }

    /// Reads the weights. `dtype` is that of the activations and the cache: f32 is fastest on the
    /// CPU, and bf16 on a GPU that has it.
    pub fn load(self, dtype: DType, device: &Device) -> Result<Decoder> {
        let load = |model: Self| Ok(model.load_shard(dtype, device, |_| Ok(()))?.0);
        let Some(group) = self.group.clone() else { return load(self) };
        group.all_or_none(|| {
            self.check_ranks(group.ranks())?;
            self.check_same_model(dtype, &group)?;
            load(Self { context: group.share(self.context)?, ..self })
        })
    }

    /// Loads a decoder that is read only for its hidden states. `first` runs before the layers load, and must mark the
    /// head as skipped. The embedding is then tied in as the head, which takes no memory.
    pub(super) fn load_without_head<T>(
        mut self,
        dtype: DType,
        device: &Device,
        first: impl FnOnce(&mut Tensors) -> Result<T>,
    ) -> Result<(Decoder, T)> {
        self.config.tied_head = true;
        self.load_shard(dtype, device, first)
    }

    /// The sum of two different models' shares would be nonsense, and no error.
    fn check_same_model(&self, dtype: DType, group: &Group) -> Result<()> {
        let (Contents { dense_elements, packed_bytes }, quantization) =
            (self.weights.contents(), self.quantization);
        let kind = format!(
            "{dense_elements} dense weights and {packed_bytes} bytes of others, with {dtype:?} and the quantisation {quantization:?}"
        );
        let checksums = self.weights.checksums()?;
        let (first_kind, first_settings, first_checksums) =
            group.share((kind.clone(), self.settings_checksum, checksums.clone()))?;
        if first_kind != kind {
            bail!("its model has {kind}, and that of rank 0 has {first_kind}");
        }
        if let Some((name, _)) =
            checksums.iter().find(|(name, sum)| first_checksums.get(*name) != Some(sum))
        {
            bail!("its model has other weights than that of rank 0: the tensor {name} differs");
        }
        if first_settings != self.settings_checksum {
            bail!("its model has other settings than that of rank 0");
        }
        Ok(())
    }

    fn load_shard<T>(
        mut self,
        dtype: DType,
        device: &Device,
        first: impl FnOnce(&mut Tensors) -> Result<T>,
    ) -> Result<(Decoder, T)> {
        self.end_tokens.extend(self.tokenizer.iter().flat_map(Tokenizer::end_tokens));
        let group = self.group.clone().filter(|group| group.ranks() > 1);
        let drafter = self.take_drafter(group.is_some())?;
        let shard = Shard { group, unit: self.column_unit() };
        let mut tensors = Tensors::new(&mut self.weights, shard, self.quantization, dtype, device);
        tensors.rounds_activations = self.rounds_activations;
        let taken = first(&mut tensors)?;
        let mut decoder = Decoder::load(&self.config, self.context, drafter, &mut tensors)?;
        tensors.check_all_used()?;
        let (info, vocab) = (&mut decoder.info, self.config.vocab);
        #[cfg(feature = "vision")]
        {
            let place = Place {
                dtype,
                device: device.clone(),
                rounds_activations: self.rounds_activations,
            };
            info.vision = self.sight.load(self.tokenizer.as_ref().ok(), self.context, place)?;
        }
        (info.group, info.tokenizer, info.end_tokens) =
            (self.group, self.tokenizer.ok(), self.end_tokens);
        let known = self.suppressed.iter().filter(|&&token| token < vocab);
        info.suppressed = known.map(|&token| token as u32).collect();
        Ok((decoder, taken))
    }
}
