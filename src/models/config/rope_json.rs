//! RoPE in a `config.json`, in its old and new spellings.

use super::json::parse;
use crate::models::blocks::rope::{Beyond, RopeSettings};
use crate::{RopeConfig, Yarn};
use candle_core::{Error, Result, bail};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

/// More than any head has, and few enough pairs to make a list of.
const MAX_DIM: usize = 1 << 16;

/// Whether a family can rotate a part of each head.
#[derive(Clone, Copy, PartialEq)]
pub enum Partial {
    No,
    Yes,
    /// As Phi-3 does, whose `su` and `yarn` are older names of LongRoPE.
    Phi3,
}

#[derive(Deserialize)]
pub struct RopeJson {
    max_position_embeddings: usize,
    original_max_position_embeddings: Option<usize>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    #[serde(default)]
    rope_scaling: Map<String, Value>,
    #[serde(default)]
    rope_parameters: Map<String, Value>,
}

#[derive(Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    factor: Option<f64>,
    attention_factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
    short_factor: Option<Vec<f64>>,
    long_factor: Option<Vec<f64>>,
}

fn need<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| Error::Msg(format!("RoPE's \"{key}\" is missing")))
}

impl RopeJson {
    /// The older key, unless it is empty, replaces the whole of the newer.
    fn given(&self) -> &Map<String, Value> {
        if self.rope_scaling.is_empty() { &self.rope_parameters } else { &self.rope_scaling }
    }

    /// Reads a family's own keys among RoPE's parameters.
    pub fn parameters<T: DeserializeOwned>(&self) -> Result<T> {
        parse(&self.given().clone().into())
    }

    /// The length that the model was trained for before its RoPE was scaled.
    pub fn original_context(&self) -> Result<usize> {
        let inner = self.parameters::<Parameters>()?.original_max_position_embeddings;
        Ok(self.original_max_position_embeddings.or(inner).unwrap_or(self.max_position_embeddings))
    }

    /// Also returns the context's length, which a scaling may stretch.
    pub fn settings(self, head_dim: usize, partial: Partial) -> Result<(RopeSettings, usize)> {
        if let Some((key, _)) = self.given().iter().find(|(_, value)| value.is_object()) {
            bail!("RoPE parameters for each kind of layer, such as \"{key}\", are not supported");
        }
        let own: Parameters = self.parameters()?;
        let kind = match own.rope_type.as_deref().or(own.r#type.as_deref()).unwrap_or("default") {
            "su" | "yarn" if partial == Partial::Phi3 => "longrope",
            kind => kind,
        };
        let share = own.partial_rotary_factor.or(self.partial_rotary_factor);
        let dim = match share.filter(|_| kind != "proportional") {
            Some(share) if partial != Partial::No => (head_dim as f64 * share) as usize,
            // `transformers` fails on these, and pays it no heed in plain RoPE.
            Some(share) if share != 1. && kind != "default" => {
                bail!("this family has no \"partial_rotary_factor\" with the RoPE type {kind}")
            }
            _ => head_dim,
        };
        let theta = own.rope_theta.or(self.rope_theta).unwrap_or(10_000.);
        let (plain, context) = (RopeConfig::new(dim, theta), self.max_position_embeddings);
        let original = self.original_context()?;
        let stretched = |len: usize, factor: f64| context.max((len as f64 * factor) as usize);
        let implied_factor = own.factor.unwrap_or(context as f64 / original as f64);

        Ok(match kind {
            "default" => (plain.into(), context),
            "linear" => {
                let factor = need(own.factor, "factor")?;
                (plain.linear(factor).into(), stretched(original, factor))
            }
            "proportional" => {
                // The slowest pairs stand still.
                let turning = (share.unwrap_or(1.) * dim as f64 / 2.) as usize;
                let divisor =
                    |pair| if pair < turning { own.factor.unwrap_or(1.) } else { f64::MAX };
                (plain.divisors((0..dim.min(MAX_DIM) / 2).map(divisor).collect()).into(), context)
            }
            "dynamic" => {
                let factor = need(own.factor, "factor")?;
                let beyond = Some((context, Beyond::Dynamic { theta, factor }));
                (RopeSettings { base: plain, beyond }, stretched(context, factor))
            }
            "llama3" => {
                let low = need(own.low_freq_factor, "low_freq_factor")?;
                let high = need(own.high_freq_factor, "high_freq_factor")?;
                (plain.llama3(need(own.factor, "factor")?, low, high, original).into(), context)
            }
            "yarn" => (
                plain.yarn(own.yarn(implied_factor, original)).into(),
                stretched(original, implied_factor),
            ),
            "longrope" => {
                let implied = (1. + implied_factor.max(1.).ln() / (original as f64).ln()).sqrt();
                let plain = plain.times(own.attention_factor.unwrap_or(implied));
                let long = plain.clone().divisors(need(own.long_factor, "long_factor")?);
                let base = plain.divisors(need(own.short_factor, "short_factor")?);
                let beyond = Some((original, Beyond::Long(long)));
                (RopeSettings { base, beyond }, stretched(original, implied_factor))
            }
            other => bail!(
                "the RoPE type {other} is not supported, only default, linear, proportional, dynamic, llama3, yarn and longrope"
            ),
        })
    }
}

impl Parameters {
    fn yarn(&self, factor: f64, original: usize) -> Yarn {
        let set = |value: Option<f64>| value.filter(|&value| value != 0.);
        let magnitude = |mscale: f64| 1. + 0.1 * mscale * factor.max(1.).ln();
        let implied = match (set(self.mscale), set(self.mscale_all_dim)) {
            (Some(own), Some(all)) => magnitude(own) / magnitude(all),
            _ => magnitude(1.),
        };
        Yarn::new(factor, original)
            .betas(set(self.beta_fast).unwrap_or(32.), set(self.beta_slow).unwrap_or(1.))
            .truncate(self.truncate.unwrap_or(true))
            .attention_factor(self.attention_factor.unwrap_or(implied))
    }
}
