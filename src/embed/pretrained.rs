//! Opening an embedder's files, and loading its weights.

use super::modules::{self, Module, Recipe, TextSettings};
use super::{Embedder, Shared, batcher::Batcher, framing::Framing, gguf, model::Model};
use crate::Quantization;
use crate::checkpoint::{GgufParts, Location};
use crate::files::{cannot, read_json};
use crate::models::backbone::{Rounding, Unloaded};
use crate::models::{Pretrained, encoders::EncoderConfig, top::Stage};
use crate::text::{Passages, Tokenizer};
use candle_core::{DType, Device, Result, bail};
use std::{path::Path, sync::Arc};

/// A decoder may claim far more, which its cache would have to hold.
const LONGEST_USUAL_CONTEXT: usize = 32768;
/// On the CPU a batch's activations should stay in its caches, and a GPU wants enough to fill it.
const CPU_BATCH_TOKENS: usize = 2048;
const GPU_BATCH_TOKENS: usize = 16384;

/// A model that embeds or reranks, whose settings and tokenizer have been read, and whose weights have not.
pub struct PretrainedEmbedder {
    backbone: Unloaded,
    passages: Passages,
    recipe: Recipe,
    rounding: Rounding,
    batch_tokens: Option<usize>,
    is_invariant: bool,
}

impl std::fmt::Debug for PretrainedEmbedder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("PretrainedEmbedder")
            .field("reranks", &self.recipe.reranks)
            .finish_non_exhaustive()
    }
}

impl PretrainedEmbedder {
    /// Opens a folder or a GGUF file, as [`Pretrained::open`] does.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (backbone, passages, mut recipe) = match Location::of(path.as_ref())? {
            Location::Folder(folder) => {
                let (config, text) =
                    (read_json(&folder.join("config.json"))?, TextSettings::read(&folder)?);
                let listed = Module::list(&folder)?;
                let (backbone, own) = Unloaded::of_folder(&folder, &config)?;
                let passages = Passages::new(if text.do_lower_case {
                    Tokenizer::lowercasing(&folder)?
                } else {
                    own
                });
                let recipe = modules::recipe(
                    &folder,
                    listed,
                    (&config, backbone.sizes()[1]),
                    &text,
                    &passages,
                )?;
                (backbone, passages, recipe)
            }
            Location::Gguf(path) => {
                let file = GgufParts::open(&path)?;
                let (recipe, template) =
                    gguf::recipe(&file).map_err(|error| cannot("use", &path, error))?;
                let (backbone, own) = Unloaded::of_gguf(&path, file)?;
                let tokenizer =
                    template.iter().try_fold(own, |own, source| own.with_template(source))?;
                (backbone, Passages::new(tokenizer), recipe)
            }
        };
        recipe.context = recipe.context.min(backbone.sizes()[2]).min(LONGEST_USUAL_CONTEXT);
        let (rounding, batch_tokens, is_invariant) = Default::default();
        Ok(Self { backbone, passages, recipe, rounding, batch_tokens, is_invariant })
    }

    /// Whether a model's files say that it embeds or reranks, and doesn't generate text.
    pub fn recognizes(path: impl AsRef<Path>) -> Result<bool> {
        match Location::of(path.as_ref())? {
            Location::Gguf(file) => gguf::is_embedder(&GgufParts::open(file)?),
            Location::Folder(folder) => {
                let config = read_json(&folder.join("config.json"))?;
                Ok(config["model_type"].as_str().is_some_and(EncoderConfig::has_family)
                    || modules::is_for(&config, "ForSequenceClassification")
                    || folder.join(modules::LIST).exists())
            }
        }
    }

    /// Checks a `config.json` alone, so that a model whose family we lack needn't be downloaded.
    pub fn check_config(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        match Unloaded::encoder_config(&read_json(path)?)
            .map_err(|error| cannot("use", path, error))?
        {
            Some(_) => Ok(()),
            None => Pretrained::check_config(path),
        }
    }

    /// The files to download beside the model's own, by the `modules.json` in this folder. Some may not exist.
    pub fn module_files(folder: impl AsRef<Path>) -> Result<Vec<String>> {
        let Some(modules) = Module::list(folder.as_ref())? else { return Ok(Vec::new()) };
        let settings = [modules::MODEL_SETTINGS, modules::TEXT_SETTINGS].map(String::from);
        Ok(settings.into_iter().chain(modules.iter().flat_map(Module::files)).collect())
    }

    /// Sets the most tokens in a text, up to what the model has positions for. The default is its
    /// `max_seq_length`, up to 32,768.
    pub fn with_context(mut self, tokens: usize) -> Result<Self> {
        let [.., most] = self.backbone.sizes();
        if !(1..=most).contains(&tokens) {
            bail!("the context may have 1 to {most} tokens, and not {tokens}");
        }
        self.recipe.context = tokens;
        Ok(self)
    }

    /// Rounds a dense model's matrices as they load.
    #[must_use]
    pub fn quantize(mut self, quantization: impl Into<Option<Quantization>>) -> Self {
        self.rounding.quantization = quantization.into();
        self
    }

    /// See [`Pretrained::round_activations`].
    #[must_use]
    pub fn round_activations(mut self, allowed: bool) -> Self {
        self.rounding.rounds_activations = allowed;
        self
    }

    /// The most tokens in a batch. A longer text goes alone. The default is 2,048 on the CPU, and else 16,384.
    #[must_use]
    pub fn max_batch_tokens(self, tokens: impl Into<Option<usize>>) -> Self {
        Self { batch_tokens: tokens.into(), ..self }
    }

    /// Runs the model [batch-invariantly](crate::batch_invariant), so that a text has the same bits in any batch.
    #[must_use]
    pub fn batch_invariant(self, is_invariant: bool) -> Self {
        Self { is_invariant, ..self }
    }

    /// Reads the weights, and starts the thread. `dtype` is that of the activations.
    pub fn load(self, dtype: DType, device: &Device) -> Result<Embedder> {
        let Recipe {
            reranks,
            head,
            mut pooling,
            pools_prompt,
            mut stages,
            prompts,
            context,
            template,
        } = self.recipe;
        let [vocab, hidden, _] = self.backbone.sizes();
        let (backbone, top) = self.backbone.load((head, context), self.rounding, dtype, device)?;
        if let Some((own_pooling, own_stages)) = top {
            pooling = vec![own_pooling];
            stages.splice(..0, own_stages);
        }
        let width = Stage::width_after(&stages, pooling.len() * hidden);
        if reranks && width != 1 {
            bail!("the model gives a pair {width} scores, and a reranker gives one");
        }
        let mut unshortened = stages.iter().filter(|stage| !matches!(stage, Stage::Shorten(_)));
        let is_normalized = matches!(unshortened.next_back(), Some(Stage::Normalize));

        let usual = if device.is_cpu() { CPU_BATCH_TOKENS } else { GPU_BATCH_TOKENS };
        let budget = self.batch_tokens.unwrap_or(usual).max(1);
        let model = Model::new(backbone, (pooling, stages), budget, self.is_invariant)?;
        Ok(Embedder(Arc::new(Shared {
            framing: Framing {
                passages: self.passages,
                prompts,
                context,
                vocab,
                pools_prompt,
                template,
            },
            batcher: Batcher::start(move |batch| model.run(batch), budget, device)?,
            dimensions: (!reranks).then_some(width),
            is_normalized,
        })))
    }
}
