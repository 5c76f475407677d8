//! Drafters change how many steps an answer takes, and nothing else.

use crate::engine::events;
use crate::invariance::{MODELS, load, models, requests};
use crate::support::*;
use candle_fused::engine::*;
use rand::{Rng, rngs::StdRng};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// Knows the answers of a batch, and spoils some of its proposals.
pub struct Oracle {
    answers: Vec<Vec<u32>>,
    prompt_lens: Vec<usize>,
    error_rate: f64,
    random: StdRng,
    forgotten: Arc<Mutex<Vec<u64>>>,
}

pub const PROMPT_LENS: [usize; 7] = [19, 1, 30, 9, 70, 4, 13];

impl Oracle {
    pub fn new(answers: &[Vec<Event>], prompt_lens: &[usize], error_rate: f64) -> Self {
        let answers =
            answers.iter().map(|events| events.iter().map(|e| e.token).collect()).collect();
        let (prompt_lens, random) = (prompt_lens.to_vec(), Random::new(3).0);
        Self { answers, prompt_lens, error_rate, random, forgotten: Arc::default() }
    }
}

impl Drafter for Oracle {
    fn propose(&mut self, requests: &[Draft]) -> candle_core::Result<Vec<Vec<u32>>> {
        let rest = |request: &Draft| {
            let which = request.id as usize % self.answers.len();
            let rest = &self.answers[which][request.tokens.len() - self.prompt_lens[which]..];
            // Too many, and the wrong ones are often past the vocabulary.
            let spoil = |&token| match self.random.random_bool(self.error_rate) {
                true => self.random.random_range(0..400),
                false => token,
            };
            rest.iter().map(spoil).collect()
        };
        Ok(requests.iter().map(rest).collect())
    }

    fn forget(&mut self, id: u64) {
        self.forgotten.lock().unwrap().push(id);
    }
}

pub fn exact() -> EngineConfig {
    EngineConfig::new().batch_invariant(true).always_draft(true).num_blocks(300)
}

#[test]
fn a_recurrent_answer_is_still_a_prefix_for_the_next_turn() -> Result<()> {
    let (model, first) = (load(MODELS[2], CPU)?, Request::new(vec![5; 3]).max_tokens(60));
    let wanted = events(&Engine::new(model.clone(), exact())?, [first.clone()])?;
    let oracle = Oracle::new(&wanted, &[3], 0.2);
    let next_turn = [&[5; 3], &oracle.answers[0][..], &[7]].concat();
    let engine = Engine::with_drafter(model, oracle, exact())?;
    events(&engine, [first])?;
    events(&engine, [Request::new(next_turn).max_tokens(1)])?;
    assert_eq!(engine.stats().scheduler.prefix_hit_tokens, 48);
    Ok(())
}

#[test]
fn a_draft_model_of_any_kind_and_with_any_room() -> Result<()> {
    let model = load(MODELS[0], CPU)?;
    let wanted = events(&Engine::new(model.clone(), exact())?, requests(20))?;
    for (draft, lengths) in [0, 1, 2].into_iter().flat_map(|i| [(i, &[90; 7][..]), (i, &[12])]) {
        let drafter = DraftModel::new(load(MODELS[draft], CPU)?, lengths)?;
        let engine = Engine::with_drafter(model.clone(), drafter, exact())?;
        for _ in 0..2 {
            let before = engine.stats().proposed_tokens;
            assert!(events(&engine, requests(20))? == wanted, "{draft} {lengths:?}");
            assert!(engine.stats().proposed_tokens > before, "{draft} {lengths:?} after {before}");
        }
    }
    Ok(())
}

#[test]
fn another_vocabulary_is_refused() -> Result<()> {
    struct Other;
    impl Model for Other {
        fn info(&self) -> ModelInfo {
            ModelInfo::new(candle_fused::CacheConfig::gqa(1, 1, 8), 77, 9, DType::F32, CPU)
        }

        fn forward(&self, step: &candle_fused::Step) -> candle_core::Result<Tensor> {
            step.token_ids().cloned()
        }
    }
    let engine =
        Engine::with_drafter(load(MODELS[0], CPU)?, DraftModel::new(Other, &[9])?, exact());
    assert_error(engine, &["vocabulary has 77 tokens"]);
    Ok(())
}

#[test]
fn a_drafter_that_loses_a_request_is_named() -> Result<()> {
    struct Silent;
    impl Drafter for Silent {
        fn propose(&mut self, _: &[Draft]) -> candle_core::Result<Vec<Vec<u32>>> {
            Ok(Vec::new())
        }
    }
    let engine = Engine::with_drafter(load(MODELS[0], CPU)?, Silent, exact())?;
    assert_error(events(&engine, requests(9)), &["0 lists of proposals for 7 requests"]);
    Ok(())
}

/// A model that counts its forward passes. A replay is none.
struct Counted<M>(M, AtomicUsize);

impl<M: Model> Model for Counted<M> {
    fn info(&self) -> ModelInfo {
        self.0.info()
    }

    fn forward(&self, step: &candle_fused::Step) -> candle_core::Result<Tensor> {
        self.1.fetch_add(1, Relaxed);
        self.0.forward(step)
    }
}

on_each_device! {
    own_gpu:

    fn proposals_change_no_bit(device) {
        let mut preemptions = 0;
        for name in models(device) {
            let model = load(name, device)?;
            let wanted = events(&Engine::new(model.clone(), exact())?, requests(30))?;
            let tight =
                exact().num_blocks(None).block_size(4).room_for(vec![99, 9, 0, 0]).max_batch_tokens(21);
            for (config, error_rate) in [(exact(), 0.), (exact(), 0.9), (tight, 0.25)] {
                let oracle = Oracle::new(&wanted, &PROMPT_LENS, error_rate);
                let forgotten = oracle.forgotten.clone();
                let engine = Engine::with_drafter(model.clone(), oracle, config)?;
                // The second time finds the first's blocks, of which none may hold a wrong token.
                for _ in 0..2 {
                    assert!(events(&engine, requests(30))? == wanted, "{name:?} at {error_rate}");
                }
                let Stats { proposed_tokens, accepted_tokens, cache, scheduler, .. } = engine.stats();
                assert_eq!(
                    (cache.used_blocks, cache.used_states, forgotten.lock().unwrap().len()),
                    (0, 0, 14)
                );
                assert!(
                    accepted_tokens > if error_rate == 0. { 250 } else { 0 },
                    "{name:?}: {accepted_tokens}"
                );
                assert!(error_rate == 0. || accepted_tokens < proposed_tokens);
                preemptions += scheduler.preemptions;
            }
        }
        assert!(preemptions > 0);
    }

    fn proposals_change_no_bit_after_a_long_silence(device) {
        struct Late(Oracle);
        impl Drafter for Late {
            fn propose(&mut self, requests: &[Draft]) -> candle_core::Result<Vec<Vec<u32>>> {
                let mut proposals = self.0.propose(requests)?;
                proposals.iter_mut().zip(requests).filter(|(_, of)| of.tokens.len() < 30).for_each(|(own, _)| own.clear());
                Ok(proposals)
            }
        }
        let (model, request) = (load(("tiny-llama3", DType::F16), device)?, Request::new(vec![5; 3]).max_tokens(60));
        let wanted = events(&Engine::new(model.clone(), exact())?, [request.clone()])?;
        let engine = Engine::with_drafter(model, Late(Oracle::new(&wanted, &[3], 0.)), exact().always_draft(false))?;
        // A hiccup on the host can make it back off for many answers.
        for _ in (0..5000).take_while(|_| engine.stats().accepted_tokens == 0) {
            assert!(events(&engine, [request.clone()])? == wanted);
        }
        assert!(engine.stats().accepted_tokens > 0);
    }

    fn a_model_that_drafts_for_itself_is_right(device) {
        for name in ["tiny-llama3", "tiny-gemma3", "tiny-qwen3.5"] {
            let model = load((name, DType::F32), device)?;
            let greedy = || PROMPT_LENS.map(|len| Request::new((0..len as u32).collect()).max_tokens(24));
            let tokens = |engine: &Engine| {
                anyhow::Ok(Vec::from_iter(events(engine, greedy())?.iter().flatten().map(|e| e.token)))
            };
            let (config, drafter) = (exact().batch_invariant(false), DraftModel::new(model.clone(), &[94; 7])?);
            let engine = Engine::with_drafter(model.clone(), drafter, config.clone())?;
            assert_eq!(tokens(&engine)?, tokens(&Engine::new(model, config)?)?);
            let stats = engine.stats();
            assert!(stats.accepted_tokens == stats.proposed_tokens && stats.accepted_tokens > 70, "{name}: {stats:?}");
        }
    }

    fn graphs_stand_in_for_forward_passes(device) {
        let model = load(("tiny-llama3", DType::F16), device)?;
        let passes = |config: EngineConfig, drafts: bool, earlier_answers: u32| {
            let (counted, config) = (Arc::new(Counted(model.clone(), 0.into())), config.max_sequences(3));
            let engine = match drafts {
                true => Engine::with_drafter(model.clone(), DraftModel::new(counted.clone(), &[60])?, config)?,
                false => Engine::new(counted.clone(), config)?,
            };
            let answer = |token| events(&engine, [Request::new(vec![token; 3]).max_tokens(20)]);
            (0..earlier_answers).try_for_each(|token| answer(token).map(drop))?;
            let before = counted.1.load(Relaxed);
            let events = answer(9)?;
            anyhow::Ok((counted.1.load(Relaxed) - before, events))
        };
        let (eager, wanted) = passes(exact().graphs(false), false, 0)?;
        assert_eq!(eager, 20);
        assert!(passes(exact().capture_ahead(true), false, 0)? == (if device.is_cuda() { 1 } else { 20 }, wanted.clone()));
        let (counted, config) = (Arc::new(Counted(model.clone(), 0.into())), exact().max_sequences(3).capture_ahead(true));
        let engine = Engine::with_drafter(counted.clone(), Oracle::new(&wanted, &[3], 0.), config)?;
        let before = counted.1.load(Relaxed);
        assert!(events(&engine, vec![Request::new(vec![9; 3]).max_tokens(20); 3])? == [&wanted[..]; 3].concat());
        // These prompts are so short that they fit the graphs for proposals too.
        assert_eq!(counted.1.load(Relaxed) == before, device.is_cuda());
        for graphs in [false, true] {
            let (count, events) = passes(exact().graphs(graphs), true, 3)?;
            // The size for one token may still be new, and its capture takes two passes.
            assert!(events == wanted && (count <= 2) == (graphs && device.is_cuda()), "{count} passes");
        }
    }
}
