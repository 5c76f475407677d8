//! The drafters that come with a model. They are part of its decoder, and keep what they need in its cache. So prefix
//! reuse and preemption serve them as they do any layer.

mod assistant;
mod files;
mod prediction;

pub use files::DrafterFiles;
pub use {assistant::AssistantConfig, prediction::skip_prediction_head};

use super::blocks::cache_plan::CachePlan;
use super::blocks::ends::Ends;
use super::blocks::rope::{Rope, Rotation};
use super::config::Config;
use super::tensors::Tensors;
use crate::cache::DraftPass;
use crate::engine::BuiltIn;
use crate::kernel::call::{Check, recurrent::ConvCall};
use crate::{Step, ops::recurrent::convolve};
use assistant::Assistant;
use candle_core::{Device, Result, Tensor};
use prediction::PredictionHead;

/// What a step's second token adds to its time, and what each further one does, for a dense model and for a mixture of
/// experts. They are rounded from the figures in docs/benchmarks.md.
const CPU_TOKEN_TIMES: [[f64; 2]; 2] = [[0.35, 0.35], [0.6, 0.6]];
const GPU_TOKEN_TIMES: [[f64; 2]; 2] = [[0.16, 0.045], [0.3, 0.2]];
/// What the launches of one proposal take on a GPU, in plain steps.
const GPU_LAUNCH_TIME: f64 = 0.02;
/// What a step with proposals takes there over one of as many sequences.
const GPU_CHECKING_TIME: f64 = 0.07;

/// The parts of a decoder that its drafter uses too.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub ends: &'a Ends,
    pub rope: &'a Rope,
    pub local_rope: Option<&'a Rope>,
}

#[derive(Debug)]
pub struct Drafter {
    kind: Kind,
    carry: Carry,
}

#[derive(Debug)]
enum Kind {
    Prediction(Box<PredictionHead>),
    Assistant(Box<Assistant>),
}

impl Drafter {
    /// `from` has the model's own tensors, whose layers have been loaded.
    pub fn load(
        files: DrafterFiles,
        (model, context, target): (&Config, usize, Target),
        cache: &mut CachePlan,
        from: &mut Tensors,
    ) -> Result<Option<Self>> {
        let mut head = |number, from: &mut Tensors| {
            let head = PredictionHead::load(model, number, target.ends, cache, from)?;
            Result::Ok(head.map(|head| Kind::Prediction(head.into())))
        };
        let kind = match files {
            DrafterFiles::None => None,
            DrafterFiles::Own => head(model.layers.len(), from)?,
            DrafterFiles::Head { mut weights, layer } => {
                let mut own = from.of_other(&mut weights);
                model.spell_names(&mut own);
                // The converter repeats these in the head's file.
                ["model.embed_tokens", "model.norm", "lm_head"]
                    .into_iter()
                    .for_each(|end| own.skip_module(end));
                let head = head(layer, &mut own)?;
                skip_prediction_head(layer, &mut own);
                own.check_all_used().map(|()| head)?
            }
            DrafterFiles::Assistant { mut weights, config } => {
                let mut own = from.of_other(&mut weights);
                let assistant = Assistant::load(*config, (model, context, target), &mut own)?;
                own.check_all_used()?;
                Some(Kind::Assistant(assistant.into()))
            }
        };
        let with_carry =
            |kind| Ok(Self { kind, carry: Carry::new(model.hidden, cache, from.device)? });
        kind.map(with_carry).transpose()
    }

    /// The costs are estimated from the sizes alone, so they are the same in every run.
    pub fn describe(&self, model: &Config, device: &Device) -> BuiltIn {
        let (stores, common_tokens) = match &self.kind {
            Kind::Prediction(head) => (true, head.common_tokens()),
            Kind::Assistant(_) => (false, None),
        };
        let (token_times, launches, checking_time) = match device.is_cpu() {
            true => (CPU_TOKEN_TIMES, 0., 0.),
            false => (GPU_TOKEN_TIMES, GPU_LAUNCH_TIME, GPU_CHECKING_TIME),
        };
        let has_experts = model.layers.iter().any(|layer| layer.mlps().1.is_some());
        let all = model.layers.len() * layer_weights(model) + model.vocab * model.hidden;
        let time_to_score = |tokens: usize| {
            let weights = match &self.kind {
                Kind::Prediction(_) => {
                    layer_weights(model) + (2 * model.hidden + tokens) * model.hidden
                }
                Kind::Assistant(assistant) => assistant.weights,
            };
            weights as f64 / all as f64 + launches
        };
        BuiltIn {
            stores,
            common_tokens,
            draft_time: time_to_score(model.vocab),
            narrow_draft_time: time_to_score(common_tokens.unwrap_or(model.vocab)),
            checking_time,
            token_times: token_times[usize::from(has_experts)],
            is_padded: device.is_cuda(),
        }
    }

    /// Keeps up with a step of the model. `hidden` has passed the final norm.
    pub fn follow(
        &self,
        step: &Step,
        [embedded, hidden]: [&Tensor; 2],
        rotation: &Rotation,
    ) -> Result<()> {
        let before = self.carry.shift(step, hidden)?;
        match &self.kind {
            Kind::Prediction(head) => head.store(step, [embedded, &before], rotation),
            Kind::Assistant(_) => Ok(()),
        }
    }

    /// The logits of each sequence's next proposal. The step has its latest token, or its latest proposal.
    pub fn draft(&self, step: &Step, pass: DraftPass, target: Target) -> Result<Tensor> {
        let embedded = target.ends.embed(step)?;
        // Only the rows that come out count here. The second shift overwrites what goes in.
        let before = self.carry.shift(step, &embedded)?;
        let (hidden, logits) = match &self.kind {
            Kind::Prediction(head) => head.draft(step, [&embedded, &before], pass, target.rope)?,
            Kind::Assistant(assistant) => assistant.draft(step, [&embedded, &before])?,
        };
        self.carry.shift(step, &hidden).map(|_| logits)
    }
}

/// About how many weights a token meets in one layer.
fn layer_weights(model: &Config) -> usize {
    12 * model.hidden * model.hidden
}

/// Each sequence's latest hidden state, kept as a recurrent state.
#[derive(Debug)]
struct Carry {
    state: usize,
    /// A convolution that gives the token before.
    weight: Tensor,
}

impl Carry {
    fn new(hidden: usize, cache: &mut CachePlan, device: &Device) -> Result<Self> {
        let weight = Tensor::from_vec([1f32, 0.].repeat(hidden), (hidden, 2), device)?;
        Ok(Self { state: cache.add_carry(hidden), weight })
    }

    /// For each token, the row of the token before it, or zeros for a sequence's first.
    fn shift(&self, step: &Step, rows: &Tensor) -> Result<Tensor> {
        let (states, batch) = (step.states(self.state)?, step.recurrent_batch()?);
        let call = ConvCall::new(Check("the drafter"), rows, &self.weight, states, &batch)?;
        convolve(&ConvCall { has_silu: false, ..call })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{PagedKvCache, StepInput};
    use crate::engine::Model;
    use crate::models::Pretrained;
    use crate::{Sampling, sample};
    use candle_core::DType;

    #[derive(serde::Deserialize)]
    struct Line {
        prompt_tokens: Vec<u32>,
        tokens: Vec<u32>,
        /// After each token of the answer, with their log-probabilities.
        proposals: Vec<Vec<(u32, f32)>>,
    }

    /// A wrong drafter changes no answer, so its own logits are checked.
    fn check_proposals(model: Pretrained, drafter: &str, device: &Device) -> anyhow::Result<()> {
        let model = model.load(DType::F32, device)?;
        let info = model.info();
        let config = info.cache.block_size(3).num_blocks(200).num_states(8);
        let mut cache = PagedKvCache::new(config, DType::F32, device)?;
        let draft = info.drafter.map(|drafter| drafter.pass(false));
        for line in std::fs::read_to_string(format!("{drafter}/expected.jsonl"))?.lines() {
            let (line, seq): (Line, _) = (serde_json::from_str(line)?, cache.add_sequence());
            let steps = [&line.prompt_tokens[..]].into_iter().chain(line.tokens.chunks(1));
            for ((known, &latest), wanted) in steps.zip(&line.tokens).zip(&line.proposals) {
                for chunk in known.chunks(11) {
                    let step = cache.begin_token_step(&[(seq, chunk)])?;
                    model.forward(&step)?;
                    step.commit();
                }
                let (before, mut latest, mut borrowed) = (cache.usage(), latest, Vec::new());
                for &(token, logprob) in wanted {
                    let input = StepInput { draft, ..StepInput::of_tokens(&[(seq, &[latest])]) };
                    let step = cache.begin(input)?;
                    let got = sample(&model.forward(&step)?, &[Sampling::greedy()])?[0];
                    assert!(
                        got.token == token && (got.logprob - logprob).abs() < 0.005,
                        "{got:?} in {wanted:?}"
                    );
                    borrowed.push(step.into_borrowed());
                    latest = token;
                }
                borrowed.into_iter().rev().for_each(|step| cache.sequences.take_back(step));
                let after = cache.usage();
                assert_eq!(
                    (after.used_blocks, after.used_states),
                    (before.used_blocks, before.used_states)
                );
            }
            cache.free(seq)?;
        }
        Ok(())
    }

    fn check_all(device: &Device) -> anyhow::Result<()> {
        let head = "tests/data/drafters/qwen3.5";
        check_proposals(Pretrained::open(head)?, head, device)?;
        ["tests/data/drafters/assistant", "tests/data/drafters/assistant-clusters"]
            .into_iter()
            .try_for_each(|own| {
                check_proposals(
                    Pretrained::open("tests/data/tiny-gemma4")?.with_drafter(own)?,
                    own,
                    device,
                )
            })
    }

    #[test]
    fn proposals_are_those_of_pytorch() -> anyhow::Result<()> {
        check_all(&Device::Cpu)
    }

    #[cfg(feature = "cuda")]
    #[test]
    fn cuda_proposals_are_those_of_pytorch() -> anyhow::Result<()> {
        check_all(&Device::new_cuda(0)?)
    }
}
