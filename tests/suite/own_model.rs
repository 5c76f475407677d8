//! A model from outside the crate that takes embeddings and positions with a request, and gives hidden
//! states back. Its answers are held against plain tensor math with no cache.

use crate::support::*;
use candle_fused::engine::*;
use candle_fused::{AttentionOptions, CacheConfig, Linear, RopeConfig, RopeTable, Step, Weight};
use candle_fused::{ops, reference};
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

const VOCAB: usize = 50;
const WIDTH: usize = 64;
const CONTEXT: usize = 200;

/// One head of attention between an embedding and a head.
struct OneLayer {
    /// The embedding, the joint Q, K and V, and the head.
    weights: [Tensor; 3],
    layers: (Weight, Linear, Linear),
    rope: RopeTable,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    passes: usize,
    requests: BTreeSet<(u64, Vec<u8>)>,
    ended: Vec<u64>,
}

impl OneLayer {
    fn new(device: &Device) -> Result<Arc<Self>> {
        // On a GPU, f16 takes the fused decode kernel.
        let (mut random, dtype) =
            (Random::new(1), if device.is_cuda() { DType::F16 } else { DType::F32 });
        let weights = [(VOCAB, 1.), (3 * WIDTH, 0.2), (VOCAB, 0.2)]
            .map(|(rows, deviation)| random.tensor(&[rows, WIDTH], deviation, dtype).unwrap());
        let weight = |index: usize| Weight::dense(weights[index].to_device(device)?);
        let layers = (weight(0)?, Linear::new(weight(1)?, None), Linear::new(weight(2)?, None));
        let rope = RopeTable::new(&RopeConfig::new(WIDTH, 100.), CONTEXT, device)?;
        Ok(Self { weights, layers, rope, seen: Mutex::default() }.into())
    }

    /// The hidden states of a whole sequence, from its embeddings.
    fn expected(&self, embedded: &Tensor, positions: &[u32]) -> Result<Tensor> {
        let (x, rope) = (
            embedded.to_dtype(DType::F32)?,
            RopeTable::new(&RopeConfig::new(WIDTH, 100.), CONTEXT, CPU)?,
        );
        let qkv = x.matmul(&self.weights[1].to_dtype(DType::F32)?.t()?)?.reshape(((), 3, WIDTH))?;
        let (q, k) = ops::qk_rope(
            &qkv.narrow(1, 0, 1)?,
            &qkv.narrow(1, 1, 1)?,
            &rope,
            &Tensor::new(positions, CPU)?,
        )?;
        let [q, k, v] = [q, k, qkv.narrow(1, 2, 1)?].map(|part| part.reshape((1, 1, (), WIDTH)));
        Ok((reference::sdpa(&q?, &k?, &v?, None, true, 0.125, 1.)?.reshape(x.shape())? + x)?)
    }

    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(self.weights[0].index_select(&Tensor::new(tokens, CPU)?, 0)?.to_dtype(DType::F32)?)
    }
}

impl Model for OneLayer {
    fn info(&self) -> ModelInfo {
        let (cache, dtype) = (CacheConfig::gqa(1, 1, WIDTH), self.weights[0].dtype());
        let device = self.layers.0.as_dense().unwrap().device();
        ModelInfo::new(cache, VOCAB, CONTEXT, dtype, device)
            .takes_embeddings(WIDTH)
            .reports_hidden_states()
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        let (mut seen, (embedding, qkv, head)) = (self.seen.lock().unwrap(), &self.layers);
        seen.passes += 1;
        let requests = step.sequences().filter_map(|(seq, _)| step.request(seq));
        seen.requests.extend(requests.map(|(id, salt)| (id, salt.to_vec())));

        let x =
            step.with_embeddings(&embedding.embed(step.token_ids()?, self.weights[0].dtype())?)?;
        let qkv = qkv.forward(&x)?.reshape(((), 3, WIDTH))?;
        let attended = step.attend_qkv(0, &qkv, None, &self.rope, &AttentionOptions::new(0.125))?;
        let hidden = (attended.flatten_from(1)? + x)?;
        step.report_hidden_states(|| Ok(hidden.clone()))?;
        if step.wants_logits() { head.forward(&step.last_tokens(&hidden)?) } else { Ok(hidden) }
    }

    fn forget(&self, request: u64) {
        self.seen.lock().unwrap().ended.push(request);
    }
}

fn assert_rows(got: &[Vec<f32>], want: &Tensor, device: &Device) -> Result<()> {
    let (got, want) = (got.concat(), values(want)?);
    let error = got
        .iter()
        .zip(&want)
        .fold(0f64, |most, (&got, want)| most.max((f64::from(got) - want).abs()));
    assert!(
        got.len() == want.len() && error < if device.is_cuda() { 0.03 } else { 1e-4 },
        "off by {error}"
    );
    Ok(())
}

fn prompt(len: u32) -> Vec<u32> {
    (0..len).map(|index| index * 7 % VOCAB as u32).collect()
}

on_each_device! {
    own_gpu:

    fn embeddings_and_positions_go_in_and_hidden_states_come_out(device) {
        let (model, mut random) = (OneLayer::new(device)?, Random::new(2));
        // Chunks of one token would be replayed from a graph, and the smallest cache preempts.
        for (step_tokens, blocks) in [(100, 40), (7, 40), (1, 40), (100, 7)] {
            let engine = Engine::new(model.clone(), EngineConfig::new().max_batch_tokens(step_tokens).num_blocks(blocks))?;
            let cases = [(0, 40, HiddenStates::All), (10, 21, HiddenStates::Last), (39, 1, HiddenStates::All)].map(|(start, count, which)| {
                // The embeddings' tokens share one position, as an image's might.
                let positions = Vec::from_iter((0..40usize).map(|index| (3 + index.min(start) + index.saturating_sub(start + count - 1)) as u32));
                (start, random.tensor(&[count, WIDTH], 1., DType::F32).unwrap(), positions, which)
            });
            let requests = cases.iter().map(|(start, rows, positions, which)| {
                let request = Request::new(prompt(40)).embeddings(*start, rows.to_device(device).unwrap());
                request.positions(positions.clone()).hidden_states(*which).max_tokens(30)
            });
            for ((start, rows, positions, which), generation) in cases.iter().zip(engine.submit_all(requests)) {
                let events = generation?.collect::<Result<Vec<_>, _>>()?;
                let answer = Vec::from_iter(events[..29].iter().map(|event| event.token));
                let embedded = model.embed(&[prompt(40), answer].concat())?;
                embedded.slice_set(rows, 0, *start)?;
                let want = model.expected(&embedded, &Vec::from_iter(positions.iter().copied().chain(positions[39] + 1..).take(69)))?;
                let first = if *which == HiddenStates::All { 0 } else { 39 };
                assert_rows(&Vec::from_iter(events.into_iter().flat_map(|event| event.hidden_states)), &want.narrow(0, first, 69 - first)?, device)?;
            }
            assert_eq!(engine.stats().scheduler.preemptions > 0, blocks == 7);
        }
    }

    fn its_decode_steps_are_replayed_with_their_hidden_states(device) {
        let model = OneLayer::new(device)?;
        let engine = Engine::new(model.clone(), EngineConfig::new().num_blocks(9))?;
        let events = engine.submit(Request::new(prompt(3)).hidden_states(HiddenStates::Last).max_tokens(50))?;
        assert!(events.map(Result::unwrap).all(|event| event.hidden_states.len() == 1));
        // The prompt, and then a graph's first run and its capture.
        assert_eq!(model.seen.lock().unwrap().passes, if device.is_cuda() { 3 } else { 50 });
    }

    fn only_equal_embeddings_and_positions_share_blocks(device) {
        let (model, mut random) = (OneLayer::new(device)?, Random::new(3));
        let engine = Engine::new(model.clone(), EngineConfig::new().num_blocks(60))?;
        let [first, second] = [(); 2].map(|()| random.tensor(&[4, WIDTH], 1., DType::F32).unwrap());
        let later = Vec::from_iter((0..50).map(|index| index + u32::from(index >= 40)));
        for (given, positions, hits) in [
            (Some((2, &first)), None, 0),
            (Some((2, &second)), None, 0),
            (Some((3, &first)), None, 0),
            (None, None, 0),
            (Some((2, &first)), None, 48),
            // The blocks before the first difference hold the same keys and values.
            (Some((20, &first)), None, 16),
            (None, Some(&later), 32),
            (None, Some(&later), 48),
        ] {
            let (before, embedded) = (engine.stats().scheduler.prefix_hit_tokens, model.embed(&prompt(50))?);
            let positions = positions.cloned().unwrap_or(Vec::from_iter(0..50));
            let mut request = Request::new(prompt(50)).positions(positions.clone()).hidden_states(HiddenStates::Last);
            if let Some((start, rows)) = given {
                embedded.slice_set(rows, 0, start)?;
                request = request.embeddings(start, rows.clone());
            }
            let got = engine.prefill(request)?.wait()?.hidden_states;
            assert_rows(&got, &model.expected(&embedded, &positions)?.get(49)?, device)?;
            assert_eq!(engine.stats().scheduler.prefix_hit_tokens - before, hits);
        }
        assert_eq!(engine.stats().generated_tokens, 0);
    }

    fn a_prefill_scores_its_prompt_as_an_answer_does(device) {
        let engine = Engine::new(OneLayer::new(device)?, EngineConfig::new().num_blocks(9).max_batch_tokens(16))?;
        let request = || Request::new(prompt(40)).prompt_logprobs(true);
        let first = engine.submit(request())?.next().unwrap()?;
        let alone = engine.prefill(request().max_tokens(0))?.wait()?;
        assert!(alone.prompt_logprobs.len() == 39 && alone.hidden_states.is_empty());
        assert_rows(&[alone.prompt_logprobs], &Tensor::new(first.prompt_logprobs, CPU)?, device)?;
    }
}

#[test]
fn the_model_knows_whose_a_sequence_is_and_when_it_has_ended() -> Result<()> {
    let model = OneLayer::new(CPU)?;
    let engine = Engine::new(model.clone(), EngineConfig::new())?;
    let [mut left, whole] =
        ["a", "b"].map(|salt| engine.submit(Request::new(prompt(3)).salt(salt)).unwrap());
    let ids = [left.id(), whole.id()];
    left.next();
    drop(left);
    assert_eq!(whole.count(), CONTEXT - 2);
    drop(engine);
    let mut seen = model.seen.lock().unwrap();
    seen.ended.sort_unstable();
    assert_eq!(seen.requests, [(ids[0], b"a".to_vec()), (ids[1], b"b".to_vec())].into());
    assert_eq!(seen.ended, ids);
    Ok(())
}

#[test]
fn bad_embeddings_and_positions_are_refused_by_name() -> Result<()> {
    let engine = Engine::new(OneLayer::new(CPU)?, EngineConfig::new())?;
    let rows = |dims: &[usize], value| filled(value, dims, DType::F32, CPU).unwrap();
    let (request, good) = (|| Request::new(prompt(5)), rows(&[2, WIDTH], 1.));
    for (request, cause) in [
        (request().embeddings(0, rows(&[2, 3], 1.)), "shape [2, 3], expected [2, 64]"),
        (request().embeddings(0, rows(&[0, WIDTH], 1.)), "shape [0, 64]"),
        (request().embeddings(0, rows(&[WIDTH], 1.)), "[tokens, width]"),
        (request().embeddings(0, good.to_dtype(DType::U8)?), "u8"),
        (request().embeddings(0, rows(&[1, WIDTH], f64::NAN)), "not all finite"),
        (request().embeddings(4, good.clone()), "past the prompt's 5 tokens"),
        (request().embeddings(usize::MAX, good.clone()), "past the prompt's"),
        (request().embeddings(2, good.clone()).embeddings(1, good.clone()), "overlap"),
        (request().positions(vec![0; 4]), "4 positions for a prompt of 5"),
        (request().positions(vec![u32::MAX; 5]), "past the model's context of 200"),
    ] {
        assert_error(engine.submit(request), &[cause]);
    }
    assert_eq!(engine.submit(request().positions(vec![0, 1, 197, 2, 3]))?.count(), 3);
    Ok(())
}

#[test]
fn a_model_must_do_what_its_info_says() -> Result<()> {
    struct Forgetful(ModelInfo);
    impl Model for Forgetful {
        fn info(&self) -> ModelInfo {
            self.0.clone()
        }

        fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
            Tensor::zeros((step.last_token_indices().elem_count(), VOCAB), DType::F32, CPU)
        }
    }
    let plain = ModelInfo::new(CacheConfig::gqa(1, 1, 8), VOCAB, CONTEXT, DType::F32, CPU);
    let with_embeddings =
        Request::new(prompt(2)).embeddings(0, filled(1., &[1, 4], DType::F32, CPU)?);
    let with_states = Request::new(prompt(2)).hidden_states(HiddenStates::Last);
    for (info, request, cause) in [
        (plain.clone(), &with_embeddings, "takes no embeddings"),
        (plain.clone(), &with_states, "reports no hidden states"),
        (plain.clone().takes_embeddings(4), &with_embeddings, "did not call Step::with_embeddings"),
        (plain.reports_hidden_states(), &with_states, "did not call Step::report_hidden_states"),
    ] {
        let engine = Engine::new(Forgetful(info), EngineConfig::new())?;
        assert_error(engine.prefill(request.clone()).and_then(Prefill::wait), &[cause]);
    }
    Ok(())
}
