//! How a token's logits choose its experts.

use super::Check;
use crate::kernel::abi::experts::{MAX_CHOICES, MAX_EXPERT_GROUPS, MAX_EXPERTS};
use candle_core::{Result, Tensor};

const CHECK: Check = Check("route");
/// What is added to the sum of a token's scores, before it divides them.
pub const SUM_FLOOR: f64 = 1e-20;

/// Turns a token's logits into its experts and their weights, for up to 512 experts and 16 choices.
///
/// The experts with the highest scores are chosen, best first, and ties go to the lower index. A
/// weight is its expert's score. NaN in a token's logits makes all of its weights NaN.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_fused::experts::Router;
/// let logits = Tensor::new(&[[0f32, 2., -1., 2.]], &Device::Cpu)?;
/// let routing = Router::softmax(2).renormalized(true).route(&logits)?;
/// assert_eq!(routing.experts.to_vec2::<u32>()?, [[1, 3]]);
/// assert_eq!(routing.weights.to_vec2::<f32>()?, [[0.5, 0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Router {
    pub(crate) choices: usize,
    pub(crate) sigmoid: bool,
    pub(crate) renormalized: bool,
    pub(crate) selection_bias: Option<Tensor>,
    /// The number of groups, and how many of the best are chosen from.
    pub(crate) groups: [usize; 2],
    pub(crate) scale: f32,
    pub(crate) expert_scales: Option<Tensor>,
}

/// Each token's experts, and what their results are multiplied by. Both are `[tokens, choices]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routing {
    /// `u32` from a [`Router`]. Your own may also be `i32` or `i64`.
    pub experts: Tensor,
    /// f32 from a [`Router`], or f64 for such logits. Your own may have the activations' dtype.
    pub weights: Tensor,
}

impl Routing {
    /// Your own choices.
    pub fn new(experts: Tensor, weights: Tensor) -> Self {
        Self { experts, weights }
    }
}

impl Router {
    /// Scores are the softmax over all experts. With [`renormalized`](Self::renormalized), the weights
    /// are the softmax over the chosen ones.
    pub fn softmax(choices: usize) -> Self {
        let (selection_bias, expert_scales) = (None, None);
        Self {
            choices,
            sigmoid: false,
            renormalized: false,
            selection_bias,
            groups: [1, 1],
            scale: 1.,
            expert_scales,
        }
    }

    /// Scores are each logit's sigmoid.
    pub fn sigmoid(choices: usize) -> Self {
        Self { sigmoid: true, ..Self::softmax(choices) }
    }

    /// Whether a token's weights are divided by their sum. By default they are not.
    #[must_use]
    pub fn renormalized(self, divides: bool) -> Self {
        Self { renormalized: divides, ..self }
    }

    /// Adds an `[experts]` tensor to the scores for choosing, and not for the weights.
    #[must_use]
    pub fn selection_bias(self, bias: impl Into<Option<Tensor>>) -> Self {
        Self { selection_bias: bias.into(), ..self }
    }

    /// Cuts the experts into up to 32 equal `groups`, and chooses only from the `best` of those, by the
    /// sum of each one's two highest scores.
    #[must_use]
    pub fn groups(self, groups: usize, best: usize) -> Self {
        Self { groups: [groups, best], ..self }
    }

    /// Multiplies the weights, last of all.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The same with a number for each expert, as an `[experts]` tensor.
    #[must_use]
    pub fn expert_scales(self, scales: impl Into<Option<Tensor>>) -> Self {
        Self { expert_scales: scales.into(), ..self }
    }

    pub(crate) fn check(&self, check: Check, experts: usize) -> Result<()> {
        let within = |name, value, most: usize| {
            check.that((1..=most).contains(&value), name, value, format_args!("1 to {most}"))
        };
        let [groups, best] = self.groups;
        within("the number of experts", experts, MAX_EXPERTS as usize)?;
        within("the number of groups", groups, MAX_EXPERT_GROUPS as usize)?;
        let divisor = format_args!("one that divides the {experts} experts");
        check.that(experts.is_multiple_of(groups), "the number of groups", groups, divisor)?;
        within("the number of groups to choose from", best, groups)?;
        within(
            "the number of choices",
            self.choices,
            (experts / groups * best).min(MAX_CHOICES as usize),
        )?;
        check.that(self.scale.is_finite(), "the scale", self.scale, "a finite number")
    }

    /// Without a bias or groups, the logits themselves choose: scores can round to one value.
    pub(crate) fn chooses_by_logit(&self) -> bool {
        self.selection_bias.is_none() && self.groups[0] == 1
    }

    /// The experts with the highest keys, on the host. NaN counts as the lowest.
    pub(crate) fn choose(&self, keys: &[f64]) -> Vec<u32> {
        let best_first = |keys: &[f64], mut indices: Vec<usize>| {
            // Adding zero turns -0 into +0, so that the two compare as equal.
            let key = |&index: &usize| keys[index].max(f64::NEG_INFINITY) + 0.;
            indices.sort_by(|a, b| key(b).total_cmp(&key(a)));
            indices
        };
        let ([groups, best], size) = (self.groups, keys.len() / self.groups[0]);
        let mut open = vec![0];
        if groups > 1 {
            let merit = |group: &[f64]| {
                best_first(group, (0..size).collect()).iter().take(2).map(|&i| group[i]).sum()
            };
            open = best_first(
                &keys.chunks(size).map(merit).collect::<Vec<f64>>(),
                (0..groups).collect(),
            );
            open.truncate(best);
            open.sort_unstable();
        }
        let candidates = open.into_iter().flat_map(|group| group * size..(group + 1) * size);
        best_first(keys, candidates.collect())
            .into_iter()
            .take(self.choices)
            .map(|e| e as u32)
            .collect()
    }
}

pub struct RouteCall<'a> {
    pub router: &'a Router,
    pub logits: &'a Tensor,
    pub tokens: usize,
}

impl<'a> RouteCall<'a> {
    pub fn new(router: &'a Router, logits: &'a Tensor) -> Result<Self> {
        let [tokens, experts] = CHECK.dims("the logits", logits, "[tokens, experts]")?;
        CHECK.float("the logits", logits)?;
        router.check(CHECK, experts)?;
        CHECK.countable("the number of tokens' choices", &[tokens, router.choices])?;
        for (name, tensor) in [
            ("the selection bias", &router.selection_bias),
            ("the experts' scales", &router.expert_scales),
        ] {
            let Some(tensor) = tensor else { continue };
            CHECK.shape(name, tensor, &[experts])?;
            CHECK.parameter(name, tensor, logits)?;
        }
        Ok(Self { router, logits, tokens })
    }

    #[cfg(feature = "cuda")]
    pub fn tensors(&self) -> Vec<&Tensor> {
        [self.logits]
            .into_iter()
            .chain(&self.router.selection_bias)
            .chain(&self.router.expert_scales)
            .collect()
    }
}
