//! What a folder means to sentence-transformers: its modules, its prompts and its longest sequence.

use super::Cause;
use crate::checkpoint::Checkpoint;
use crate::files::{cannot, read_json, read_optional_json};
use crate::models::backbone::Head;
use crate::models::config::json::parse;
use crate::models::top::{Pooling, Stage};
use crate::text::Passages;
use crate::{Activation, LayerNorm, Linear, safetensors::Safetensors};
use candle_core::{DType, Device, Result, bail};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::path::{Component, Path};

pub const LIST: &str = "modules.json";
pub const MODEL_SETTINGS: &str = "config_sentence_transformers.json";
pub const TEXT_SETTINGS: &str = "sentence_bert_config.json";
const VECTOR: &str = "sentence_embedding";
/// The older keys for pooling, in the order in which their results stand.
const POOLING_KEYS: [(&str, Pooling); 6] = [
    ("pooling_mode_cls_token", Pooling::First),
    ("pooling_mode_max_tokens", Pooling::Max),
    ("pooling_mode_mean_tokens", Pooling::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Pooling::ScaledSum),
    ("pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
    ("pooling_mode_lasttoken", Pooling::Last),
];

/// All that a model has besides its backbone and its tokenizer.
pub struct Recipe {
    pub reranks: bool,
    pub head: Head,
    /// The pooling modes. There are none if the head brings its own.
    pub pooling: Vec<Pooling>,
    pub pools_prompt: bool,
    /// The layers that follow the pooling, and any layers of the head.
    pub stages: Vec<Stage>,
    pub prompts: Prompts,
    /// The longest sequence, unless the backbone's is shorter.
    pub context: usize,
    /// If texts go through the chat template: whether that opens a reply.
    pub template: Option<bool>,
}

impl Recipe {
    pub fn plain(head: Head) -> Self {
        let (pooling, stages, prompts, template) = Default::default();
        let reranks = head != Head::None;
        Self {
            reranks,
            head,
            pooling,
            pools_prompt: true,
            stages,
            prompts,
            context: usize::MAX,
            template,
        }
    }
}

#[derive(Default, Deserialize)]
pub struct Prompts {
    #[serde(default)]
    prompts: BTreeMap<String, Option<String>>,
    default_prompt_name: Option<String>,
}

impl Prompts {
    pub fn named(&self, name: &str) -> std::result::Result<&str, Cause> {
        match self.prompts.get(name) {
            Some(prompt) => Ok(prompt.as_deref().unwrap_or_default()),
            None if ["query", "document"].contains(&name) => Ok(""),
            None => Err(Cause::Invalid(format!(
                "the model has no prompt named {name:.40}, only {:?}",
                Vec::from_iter(self.prompts.keys())
            ))),
        }
    }

    pub fn usual(&self) -> &str {
        self.default_prompt_name.as_ref().and_then(|name| self.named(name).ok()).unwrap_or_default()
    }
}

/// An absent file counts as one with no keys.
fn settings<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let json = Some(read_optional_json(path)?).filter(|json| !json.is_null()).unwrap_or(json!({}));
    parse(&json).map_err(|error| cannot("use", path, error))
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Kind {
    Transformer,
    Pooling,
    Dense,
    LayerNorm,
    Normalize,
    Dropout,
    LogitScore,
}

pub struct Module {
    kind: Kind,
    folder: String,
}

impl Module {
    /// Those after the transformer, or `None` if the folder has no list.
    pub fn list(folder: &Path) -> Result<Option<Vec<Self>>> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
        }
        let module = |(index, Entry { r#type: name, path }): (usize, Entry)| {
            let class = name
                .strip_prefix("sentence_transformers.")
                .and_then(|rest| rest.rsplit('.').next());
            let Ok(kind) = Kind::deserialize(json!(class)) else {
                bail!(
                    "the module {name} is not supported, only sentence-transformers' Transformer, Pooling, Dense, \
                     LayerNorm, Normalize, Dropout and LogitScore"
                )
            };
            let is_inside =
                Path::new(&path).components().all(|part| matches!(part, Component::Normal(_)));
            match (kind, index) {
                (Kind::Transformer, 0) if path.is_empty() => Ok(None),
                (Kind::Transformer, _) | (_, 0) => {
                    bail!(
                        "the first module, and no other, must be a Transformer in the model's own folder"
                    )
                }
                _ if !is_inside || path.is_empty() => {
                    bail!("the module {name} is not in a folder inside the model's")
                }
                _ => Ok(Some(Self { kind, folder: path })),
            }
        };
        let path = folder.join(LIST);
        let read = |json: Value| {
            let all = parse::<Vec<Entry>>(&json)?.into_iter().enumerate().map(module);
            all.filter_map(Result::transpose).collect::<Result<_>>()
        };
        let json = path.exists().then(|| read_json(&path)).transpose()?;
        json.map(read).transpose().map_err(|error| cannot("use", &path, error))
    }

    pub fn files(&self) -> impl Iterator<Item = String> {
        let names: &[_] = match self.kind {
            Kind::Dense | Kind::LayerNorm => &["config.json", "model.safetensors"],
            Kind::Pooling | Kind::LogitScore => &["config.json"],
            _ => &[],
        };
        names.iter().map(|name| format!("{}/{name}", self.folder))
    }

    /// `hidden` is the width of the backbone's states.
    fn add_to(&self, recipe: &mut Recipe, model: &Path, hidden: usize) -> Result<()> {
        let folder = model.join(&self.folder);
        let has_vector = !recipe.pooling.is_empty() || recipe.head != Head::None;
        let config = match self.files().next() {
            Some(file) => read_json(&model.join(file))?,
            None => read_optional_json(&folder.join("config.json"))?,
        };
        let width = Stage::width_after(&recipe.stages, recipe.pooling.len() * hidden);
        let tensor = |name: &str, shape: &[usize]| {
            Safetensors::open(&folder)?.dense(name, shape, DType::F32, &Device::Cpu)
        };
        let mut add = || {
            if self.kind != Kind::LogitScore
                && config.get("module_input_name").is_some_and(|name| name != VECTOR)
            {
                bail!("a \"module_input_name\" other than {VECTOR} is not supported");
            }
            match self.kind {
                Kind::Dropout => {}
                Kind::Pooling if !has_vector => {
                    (recipe.pooling, recipe.pools_prompt) =
                        (pooling(&config)?, config["include_prompt"] != false);
                }
                Kind::LogitScore if !has_vector => {
                    #[derive(Deserialize)]
                    struct Tokens {
                        true_token_id: u32,
                        false_token_id: Option<u32>,
                    }
                    let Tokens { true_token_id, false_token_id } = parse(&config)?;
                    recipe.head = Head::Logits(true_token_id, false_token_id);
                }
                Kind::Normalize if width > 0 => recipe.stages.push(Stage::Normalize),
                Kind::LayerNorm if width > 0 => {
                    let [weight, bias] =
                        ["norm.weight", "norm.bias"].map(|name| tensor(name, &[width]));
                    recipe.stages.push(Stage::Norm(LayerNorm::new(weight?, bias?, 1e-5)));
                }
                Kind::Dense if width > 0 => {
                    #[derive(Deserialize)]
                    struct Dense {
                        out_features: std::num::NonZeroUsize,
                        activation_function: Option<String>,
                    }
                    let Dense { out_features: rows, activation_function: function } =
                        parse(&config)?;
                    if config["use_residual"] == true {
                        bail!("\"use_residual\" is not supported");
                    }
                    let bias =
                        (config["bias"] != false).then(|| tensor("linear.bias", &[rows.get()]));
                    let layer = Linear::new(
                        tensor("linear.weight", &[rows.get(), width])?,
                        bias.transpose()?,
                    );
                    recipe.stages.push(Stage::Dense(layer.into()));
                    recipe
                        .stages
                        .extend(activation(function.as_deref().unwrap_or("torch.nn.Tanh"))?);
                }
                _ => bail!("this module is not supported in this place of {LIST}"),
            }
            Ok(())
        };
        add().map_err(|error| cannot("use", &folder, error))
    }
}

fn pooling(config: &Value) -> Result<Vec<Pooling>> {
    let modes: Vec<_> = match &config["pooling_mode"] {
        Value::Null => POOLING_KEYS
            .iter()
            .filter(|(key, _)| config[key] == true)
            .map(|&(_, mode)| mode)
            .collect(),
        list @ Value::Array(_) => parse(list)?,
        one => vec![parse(one)?],
    };
    Ok(if modes.is_empty() { vec![Pooling::Mean] } else { modes })
}

/// By the path of its class in PyTorch.
fn activation(class: &str) -> Result<Option<Stage>> {
    Ok(Some(match class.strip_prefix("torch.").and_then(|rest| rest.rsplit('.').next()) {
        Some("Identity") => return Ok(None),
        Some("Tanh") => Stage::Tanh,
        Some("Sigmoid") => Stage::Activation(Activation::Sigmoid),
        Some("GELU") => Stage::Activation(Activation::Gelu),
        Some("ReLU") => Stage::Activation(Activation::Relu),
        Some("SiLU") => Stage::Activation(Activation::Silu),
        _ => bail!(
            "the activation {class} is not supported, only Identity, Tanh, Sigmoid, GELU, ReLU and SiLU"
        ),
    }))
}

/// The transformer's own settings.
#[derive(Deserialize)]
pub struct TextSettings {
    max_seq_length: Option<usize>,
    #[serde(default)]
    pub do_lower_case: bool,
    transformer_task: Option<String>,
    #[serde(default)]
    modality_config: Value,
    #[serde(default)]
    processing_kwargs: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl TextSettings {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(TEXT_SETTINGS);
        let own: Self = settings(&path)?;
        let is_set = |value: &Value| !value.is_null() && *value != json!({});
        let is_known = |key: &str| ["module_output_name", "unpad_inputs"].contains(&key);
        let only_opening =
            json!({ "chat_template": { "add_generation_prompt": own.opens_reply() } });
        let lacked = match own.others.iter().find(|(key, value)| is_set(value) && !is_known(key)) {
            Some((key, _)) => key,
            None if is_set(&own.processing_kwargs) && own.processing_kwargs != only_opening => {
                "processing_kwargs"
            }
            None if own.modality_config["message"]["format"] == "structured" => "structured",
            None => return Ok(own),
        };
        Err(cannot("use", &path, format_args!("\"{lacked}\" is not supported")))
    }

    fn opens_reply(&self) -> bool {
        self.processing_kwargs["chat_template"]["add_generation_prompt"] == true
    }
}

/// Whether the class in a `config.json` has a name that ends so.
pub fn is_for(config: &Value, task: &str) -> bool {
    config["architectures"][0].as_str().is_some_and(|class| class.ends_with(task))
}

/// `config` is the folder's `config.json`, and `hidden` the width of its states.
pub fn recipe(
    folder: &Path,
    modules: Option<Vec<Module>>,
    (config, hidden): (&Value, usize),
    text: &TextSettings,
    passages: &Passages,
) -> Result<Recipe> {
    #[derive(Deserialize)]
    struct Model {
        model_type: Option<String>,
        activation_fn: Option<String>,
        truncate_dim: Option<std::num::NonZeroUsize>,
        #[serde(flatten)]
        prompts: Prompts,
    }
    let model: Model = settings(&folder.join(MODEL_SETTINGS))?;
    let classifies = match &modules {
        Some(_) => text.transformer_task.as_deref() == Some("sequence-classification"),
        None => is_for(config, "ForSequenceClassification"),
    };
    let mut recipe = Recipe::plain(if classifies { Head::Classifier } else { Head::None });
    match &modules {
        Some(modules) => {
            modules.iter().try_for_each(|module| module.add_to(&mut recipe, folder, hidden))?;
            recipe.template = text.modality_config.get("message").map(|_| text.opens_reply());
            recipe.prompts = model.prompts;
        }
        None => {
            let pooling = if is_for(config, "ForCausalLM") { Pooling::Last } else { Pooling::Mean };
            recipe.pooling.extend((!classifies).then_some(pooling));
            recipe.template = passages.has_template().then_some(false);
        }
    }
    recipe.reranks = match model.model_type.as_deref() {
        Some("CrossEncoder") if modules.is_some() => true,
        None | Some("SentenceTransformer" | "CrossEncoder") => recipe.head != Head::None,
        Some(other) => bail!(
            "the kind of model {other} is not supported, only SentenceTransformer and CrossEncoder"
        ),
    };
    if recipe.pooling.is_empty() && recipe.head == Head::None {
        return Err(cannot(
            "use",
            &folder.join(LIST),
            "it has no Pooling, so a text would have no vector",
        ));
    }
    if let Some(labels @ 2..) = config["id2label"].as_object().map(Map::len).filter(|_| classifies)
    {
        bail!("the model is a classifier with {labels} labels, and a reranker has one");
    }
    if recipe.reranks {
        let older = [
            &config["sentence_transformers"]["activation_fn"],
            &config["sbert_ce_default_activation_function"],
        ];
        let named = model.activation_fn.as_deref().or(older.into_iter().find_map(Value::as_str));
        recipe.stages.extend(activation(named.unwrap_or("torch.nn.Sigmoid"))?);
    }
    recipe.stages.extend(model.truncate_dim.map(|count| Stage::Shorten(count.get())));

    let tokenizer = read_optional_json(&folder.join("tokenizer_config.json"))?;
    if tokenizer["truncation_side"] == "left" {
        bail!("a tokenizer whose \"truncation_side\" is left is not supported");
    }
    let tokenizers_own = tokenizer["model_max_length"].as_f64().map(|tokens| tokens as usize);
    Ok(Recipe { context: text.max_seq_length.or(tokenizers_own).unwrap_or(usize::MAX), ..recipe })
}
