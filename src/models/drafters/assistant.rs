//! Gemma 4's assistant: a few narrow layers with no keys or values of their own. They read the model's last sliding
//! layer and its last full one, from a position that stays fixed while they draft.

use super::{Target, layer_weights};
use crate::models::blocks::Hidden;
use crate::models::blocks::attention::Keeps;
use crate::models::blocks::cache_plan::CachePlan;
use crate::models::blocks::rope::{Rope, RopeSettings};
use crate::models::config::{Config, LayerConfig};
use crate::models::layer::{Inputs, Layer};
use crate::models::tensors::{Bias, Naming, Tensors};
use crate::ops::activation::copy;
use crate::{Linear, RmsNorm, Step, Weight};
use candle_core::{DType, Module, Result, Tensor, bail};

#[derive(Debug)]
pub struct AssistantConfig {
    pub decoder: Config,
    /// How many clusters its head has, and how many of them are scored.
    pub clusters: Option<[usize; 2]>,
}

impl AssistantConfig {
    /// The window that the model's cache must keep. In `transformers` the assistant sees one key more than its window,
    /// and its own token is not among them.
    pub fn kept_window(&self) -> usize {
        let windows = self.decoder.layers.iter().filter_map(|layer| layer.attention()?.window);
        windows.max().unwrap_or(0).saturating_add(2)
    }

    /// Points each layer at the model's last one of its kind that stores.
    fn share(&mut self, model: &Config) -> Result<()> {
        let storing =
            model.layers.iter().filter_map(LayerConfig::attention).filter(|own| own.stores());
        let storing = Vec::from_iter(storing);
        for (index, own) in self.decoder.attention().enumerate() {
            let source =
                storing.iter().rposition(|other| other.window.is_some() == own.window.is_some());
            let fits = |&source: &usize| {
                storing[source].head_dim == own.head_dim
                    && own.heads.is_multiple_of(storing[source].kv_heads)
            };
            let Some(source) = source.filter(fits) else {
                bail!(
                    "the tensor q_proj of layer {index} has {} heads of {}, which fit no keys that the model stores",
                    own.heads,
                    own.head_dim
                );
            };
            (own.keeps, own.window) =
                (Keeps::SharedWith(source), own.window.map(|keys| keys.saturating_add(1)));
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Assistant {
    input: Linear,
    layers: Vec<Layer>,
    /// The global one, and the local one.
    ropes: [Rope; 2],
    norm: RmsNorm,
    output: Linear,
    head: Head,
    /// About how many a proposal meets.
    pub weights: usize,
}

impl Assistant {
    pub fn load(
        mut config: AssistantConfig,
        (model, context, target): (&Config, usize, Target),
        from: &mut Tensors,
    ) -> Result<Self> {
        config.share(model)?;
        let (own, hidden) = (&config.decoder, config.decoder.hidden);
        own.spell_names(from);
        if from.naming == Naming::Gguf {
            from.rename_first(&[
                ("pre_projection", "nextn.pre_projection"),
                ("post_projection", "nextn.post_projection"),
            ]);
            from.skip(|name| name.starts_with("masked_embd"));
        }
        let input =
            from.linear(&[("pre_projection".into(), hidden.into())], 2 * model.hidden, Bias::No)?;
        let output =
            from.linear(&[("post_projection".into(), model.hidden.into())], hidden, Bias::No)?;
        let layers = own.layers.iter().enumerate().map(|(index, layer)| {
            Layer::load(
                own,
                layer,
                &format!("model.layers.{index}"),
                &mut CachePlan::default(),
                from,
            )
        });
        let layers = layers.collect::<Result<Vec<_>>>()?;
        // A table for a long context is large, and the model's is usually the same.
        let rope = |settings: &RopeSettings, other: Option<&Rope>| match other
            .filter(|rope| rope.settings() == settings)
        {
            Some(same) => Ok(same.clone()),
            None => Rope::new(settings, context, from.device),
        };
        let local = own.local_rope.as_ref().unwrap_or(&own.rope);
        let ropes = [rope(&own.rope, Some(target.rope))?, rope(local, target.local_rope)?];
        let scored =
            config.clusters.map_or(model.vocab, |[all, chosen]| all + model.vocab / all * chosen);
        Ok(Self {
            weights: layers.len() * layer_weights(own) + (3 * model.hidden + scored) * hidden,
            norm: from.norm("model.norm", hidden, own.norm)?,
            head: Head::load(config.clusters, [model.vocab, hidden], from)?,
            input,
            layers,
            ropes,
            output,
        })
    }

    /// The hidden state for the next proposal, and the logits of this one.
    pub fn draft(&self, step: &Step, inputs: [&Tensor; 2]) -> Result<(Tensor, Tensor)> {
        let rotations = [self.ropes[0].for_step(step)?, self.ropes[1].for_step(step)?];
        let mut hidden = Hidden::from(self.input.forward(&Tensor::cat(&inputs, 1)?)?);
        for layer in &self.layers {
            let rotation = &rotations[usize::from(layer.is_local)];
            hidden = layer.add_to(hidden, Inputs::plain(step, rotation))?;
        }
        let hidden = self.norm.forward(&hidden.settled()?)?;
        Ok((self.output.forward(&hidden)?, self.head.logits(&hidden)?))
    }
}

#[derive(Debug)]
enum Head {
    Whole(Box<Linear>),
    Clustered(Box<Clusters>),
}

/// Only the tokens of the likeliest clusters are scored.
#[derive(Debug)]
struct Clusters {
    weight: Weight,
    centroids: Linear,
    /// `[clusters, tokens in each]`.
    tokens: Tensor,
    chosen: usize,
    /// The logits of a row in which no token is scored.
    floor: Tensor,
}

impl Head {
    fn load(
        clusters: Option<[usize; 2]>,
        [vocab, hidden]: [usize; 2],
        from: &mut Tensors,
    ) -> Result<Self> {
        let module = if from.has("lm_head") { "lm_head" } else { "model.embed_tokens" };
        let weight = from.matrix(module, [vocab, hidden])?;
        from.skip_module("model.embed_tokens");
        let Some([all, chosen]) = clusters else {
            return Ok(Self::Whole(Linear::new(weight, None).into()));
        };
        let tokens = from.permutation("masked_embedding.token_ordering", vocab)?;
        Ok(Self::Clustered(Box::new(Clusters {
            weight,
            centroids: from.linear(
                &[("masked_embedding.centroids".into(), all.into())],
                hidden,
                Bias::No,
            )?,
            tokens: Tensor::from_vec(tokens, (all, ()), from.device)?,
            chosen,
            floor: Tensor::from_vec(vec![f32::NEG_INFINITY; vocab], vocab, from.device)?,
        })))
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let Clusters { weight, centroids, tokens, chosen, floor } = match self {
            Self::Whole(head) => return head.forward(hidden),
            Self::Clustered(clusters) => &**clusters,
        };
        let rows = hidden.dim(0)?;
        let best = centroids.forward(hidden)?.arg_sort_last_dim(false)?.narrow(1, 0, *chosen)?;
        let ids =
            tokens.index_select(&best.contiguous()?.flatten_all()?, 0)?.reshape((rows, ()))?;
        let scores = weight
            .embed(&ids, DType::F32)?
            .broadcast_mul(&hidden.to_dtype(DType::F32)?.unsqueeze(1)?)?
            .sum(2)?;
        // In a graph, the result of one of our ops lies in the arena. One of candle's would be memory that the graph
        // allocates at each launch and never frees, which memcheck loses track of.
        copy(&floor.broadcast_left(rows)?.contiguous()?.scatter(&ids, &scores, 1)?)
    }
}
