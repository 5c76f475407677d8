//! The engine, over a model whose next token is a rule and over real ones.

use crate::support::*;
use candle_fused::engine::*;
use candle_fused::models::{Decoder, Pretrained};
use candle_fused::{CacheConfig, Sampling, Steering, Step, Weight};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};

const VOCAB: usize = 100;
/// What a `Counter` does on seeing each of these.
const GIVES_NAN: u32 = 90;
const FAILS: u32 = 91;
const PANICS: u32 = 92;

/// Counts up to 49, and round again. Each step waits for a permit, for as long as there is a sender.
struct Counter {
    next: Weight,
    permits: Mutex<mpsc::Receiver<()>>,
}

impl Counter {
    fn gated() -> Result<(Self, mpsc::Sender<()>)> {
        let logit = |at: usize| match (at / VOCAB, at % VOCAB) {
            (token, _) if token == GIVES_NAN as usize => f32::NAN,
            (token, next) => f32::from(next == (token + 1) % 50),
        };
        let table =
            Tensor::from_iter((0..VOCAB * VOCAB).map(logit), CPU)?.reshape((VOCAB, VOCAB))?;
        let (gate, permits) = mpsc::channel();
        Ok((Self { next: Weight::dense(table)?, permits: permits.into() }, gate))
    }

    fn engine(blocks: usize) -> Result<Engine> {
        Ok(Engine::new(Self::gated()?.0, EngineConfig::new().num_blocks(blocks))?)
    }
}

impl Model for Counter {
    fn info(&self) -> ModelInfo {
        ModelInfo::new(CacheConfig::gqa(1, 1, 8), VOCAB, 200, DType::F32, CPU)
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        self.permits.lock().unwrap().recv().ok();
        let tokens = step.token_ids()?.to_vec1::<u32>()?;
        assert!(!tokens.contains(&PANICS), "a bug in the model");
        if tokens.contains(&FAILS) {
            candle_core::bail!("the device is lost");
        }
        step.last_tokens(&self.next.embed(step.token_ids()?, DType::F32)?)
    }
}

fn tokens(generation: Result<Generation, EngineError>) -> Result<Vec<u32>, EngineError> {
    generation?.map(|event| Ok(event?.token)).collect()
}

fn counting(from: u32, count: usize) -> Request {
    Request::new(vec![from]).max_tokens(count)
}

#[test]
fn a_model_may_be_chosen_at_run_time() -> Result<()> {
    let boxed: Box<dyn Model> = Box::new(Counter::gated()?.0);
    let shared: Arc<dyn Model + Sync> = Arc::new(Counter::gated()?.0);
    let info = boxed.info().end_tokens(vec![7]);
    assert_eq!((info.vocab, info.context, info.dtype), (VOCAB, 200, DType::F32));
    assert!(info.device.is_cpu() && info.end_tokens == [7]);
    let config = || EngineConfig::new().num_blocks(4);
    for engine in [Engine::new(boxed, config())?, Engine::new(shared, config())?] {
        assert_eq!(tokens(engine.submit(counting(3, 2)))?, [4, 5]);
    }
    Ok(())
}

#[test]
fn threads_share_an_engine() -> Result<()> {
    let engine = Counter::engine(5)?;
    std::thread::scope(|scope| {
        for first in 0..8 {
            let (shared, own) = (&engine, engine.clone());
            scope.spawn(move || {
                for engine in [shared, &own].repeat(10) {
                    assert_eq!(
                        tokens(engine.submit(counting(first, 40))),
                        Ok(Vec::from_iter(first + 1..first + 41))
                    );
                }
            });
        }
    });
    let stats = engine.stats();
    assert_eq!(
        (stats.ended_requests, stats.generated_tokens, stats.cache.used_blocks),
        (160, 6400, 0)
    );
    Ok(())
}

#[test]
fn async_code_is_woken_for_each_event() -> Result<()> {
    struct Woken(mpsc::Sender<()>);
    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let ((model, gate), (sender, woken)) = (Counter::gated()?, mpsc::channel());
    let mut generation = Engine::new(model, EngineConfig::new())?.submit(counting(0, 2))?;
    let waker = Waker::from(Arc::new(Woken(sender)));
    for (token, finish) in [(1, None), (2, Some(Finish::Length))] {
        let mut next: std::pin::Pin<Box<dyn Future<Output = _> + Send>> =
            Box::pin(generation.recv());
        let mut poll = || next.as_mut().poll(&mut Context::from_waker(&waker));
        assert!(poll().is_pending());
        gate.send(())?;
        woken.recv()?;
        let Poll::Ready(Some(Ok(event))) = poll() else { panic!("no event") };
        assert_eq!((event.token, event.finish), (token, finish));
    }
    assert!(generation.next().is_none());
    Ok(())
}

#[test]
fn dropping_cancels_and_frees() -> Result<()> {
    let (model, gate) = Counter::gated()?;
    let model = Arc::new(model);
    let engine = Engine::new(model.clone(), EngineConfig::new().max_sequences(1))?;
    let mut running = engine.submit(counting(0, 150))?;
    let waiting = engine.submit(counting(0, 150))?;
    gate.send(())?;
    running.next().unwrap()?;
    drop((waiting, running, gate));
    let last = engine.submit(counting(5, 2));
    assert_eq!(tokens(last)?, [6, 7]);
    let stats = engine.stats();
    // A second step may have begun before the drop.
    assert!(
        stats.generated_tokens <= 4 && stats.ended_requests == 3 && stats.cache.used_blocks == 0,
        "{stats:?}"
    );
    drop(engine);
    assert_eq!(Arc::strong_count(&model), 1);
    Ok(())
}

#[test]
fn a_bad_request_fails_alone() -> Result<()> {
    let steered = |steering| counting(0, 3).steering(steering);
    let bad = [
        (Request::new(vec![]), "empty"),
        (Request::new(vec![1, 99_999]), "token 99999 is past the model's vocabulary of 100"),
        (Request::new(vec![1; 201]), "201 tokens, more than the model's context of 200"),
        (Request::new(vec![1; 33]), "3 blocks and the cache has 2"),
        (counting(0, 0), "max_tokens is 0"),
        (counting(0, 3).sampling(Sampling::random(f32::NAN, 0)), "temperature"),
        (counting(0, 3).stop("a"), "need a tokenizer"),
        (steered(Steering::new().logit_bias([(100, 1.)])), "token is 100"),
        (steered(Steering::new().allowed_tokens(vec![])), "leave no token"),
        (counting(GIVES_NAN, 3), "not finite"),
    ];
    let engine = Counter::engine(2)?;
    let requests = bad.iter().flat_map(|(request, _)| [request.clone(), counting(3, 2)]);
    let mut results = engine.submit_all(requests).into_iter();
    for (_, cause) in bad {
        let result = results.next().unwrap();
        assert_eq!(result.is_ok(), cause == "not finite");
        assert_error(tokens(result), &[cause]);
        assert_eq!(tokens(results.next().unwrap())?, [4, 5]);
    }
    Ok(())
}

#[test]
fn a_length_that_no_memory_holds_is_refused_alone() -> Result<()> {
    struct Wide(Counter);
    impl Model for Wide {
        fn info(&self) -> ModelInfo {
            ModelInfo::new(CacheConfig::gqa(64, 64, 128), VOCAB, 1 << 28, DType::F32, CPU)
        }

        fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
            self.0.forward(step)
        }
    }
    let engine =
        Engine::new(Wide(Counter::gated()?.0), EngineConfig::new().room_for(vec![2, 1 << 28]))?;
    assert_error(engine.submit(Request::new(vec![1; 1 << 20])), &["blocks and the cache has"]);
    assert_eq!(tokens(engine.submit(counting(0, 2)))?, [1, 2]);
    Ok(())
}

#[test]
fn an_answer_ends_with_the_cache_or_the_context() -> Result<()> {
    for request in [Request::new(vec![1; 10]), Request::new(vec![1; 10]).max_tokens(32_000)] {
        let answer = events(&Counter::engine(2)?, [request])?.remove(0);
        assert_eq!((answer.len(), answer[22].finish), (23, Some(Finish::Length)));
    }
    assert_eq!(
        tokens(Counter::engine(99)?.submit(Request::new(vec![1; 10]).max_tokens(usize::MAX)))?
            .len(),
        191
    );
    Ok(())
}

#[test]
fn a_failure_or_a_panic_reaches_every_caller() -> Result<()> {
    for (token, cause) in [(FAILS, "the device is lost"), (PANICS, "a bug in the model")] {
        let (model, gate) = Counter::gated()?;
        let engine = Engine::new(model, EngineConfig::new().max_sequences(2))?;
        let mut generations = engine.submit_all([0, token, 0].map(|first| counting(first, 5)));
        generations.push(engine.submit(counting(0, 5)));
        drop(gate);
        generations
            .into_iter()
            .for_each(|generation| assert_error(tokens(generation), &["stopped", cause]));
        assert_error(engine.submit(counting(0, 5)), &["stopped", cause]);
    }
    Ok(())
}

#[test]
fn logits_of_the_wrong_shape_are_named() -> Result<()> {
    let model = Counter {
        next: Weight::dense(Tensor::zeros((VOCAB, 7), DType::F32, CPU)?)?,
        ..Counter::gated()?.0
    };
    let engine = Engine::new(model, EngineConfig::new())?;
    assert_error(tokens(engine.submit(counting(0, 5))), &["[1, 7], expected [1, 100]"]);
    Ok(())
}

fn load(name: &str, device: &Device) -> Result<Arc<Decoder>> {
    Ok(Pretrained::open(format!("tests/data/{name}"))?.load(DType::F32, device)?.into())
}

pub fn events(
    engine: &Engine,
    requests: impl IntoIterator<Item = Request>,
) -> Result<Vec<Vec<Event>>> {
    Ok(engine
        .submit_all(requests)
        .into_iter()
        .map(|generation| generation?.collect())
        .collect::<Result<_, _>>()?)
}

fn assert_near(got: &[f32], want: &[f32]) {
    assert_eq!(got.len(), want.len());
    assert!(
        got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-3),
        "{got:?}, not {want:?}"
    );
}

fn logprobs(events: &[Event]) -> Vec<f32> {
    events.iter().map(|event| event.logprob).collect()
}

on_each_device! {
    own_gpu:

    // With so many sequences, a GPU's steps are long enough for a prompt's to be launched behind them.
    fn steps_are_launched_ahead_while_requests_come_and_go(device) {
        let model = load("tiny-qwen3.5", device)?;
        let requests = Vec::from_iter((0..200).map(|i| Request::new(vec![i; 1 + i as usize % 7]).max_tokens(1 + i as usize % 20)));
        let config = EngineConfig::new().batch_invariant(true).max_sequences(150).room_for(vec![27; 150]).capture_ahead(true);
        let [ahead, waiting] = [true, false].map(|wanted| Engine::new(model.clone(), config.clone().launch_ahead(wanted)));
        let (ahead, waiting) = (ahead?, waiting?);
        assert!(events(&ahead, requests.clone())? == events(&waiting, requests)?);
        // A request ends in each of the first 20 steps.
        let launched = [ahead, waiting].map(|engine| engine.stats().steps_launched_ahead);
        assert!(launched[0] >= 20 && launched[1] == 0, "{launched:?}");
    }

    // Engines hand their threads on, so each must let go of its model without its thread ending.
    fn engines_may_stop_at_one_instant(device) {
        let (model, all) = (load("tiny-llama3", device)?, &std::sync::Barrier::new(6));
        let config = EngineConfig::new().num_blocks(4).graphs(false);
        let mut first = None;
        for _ in 0..20 {
            let engines = (0..6).map(|_| Engine::new(model.clone(), config.clone())).collect::<Result<Vec<_>, _>>()?;
            for engine in &engines {
                let answer = tokens(engine.submit(counting(7, 2)))?;
                assert_eq!(first.get_or_insert_with(|| answer.clone()), &answer);
            }
            std::thread::scope(|scope| {
                for engine in engines {
                    scope.spawn(move || { all.wait(); drop(engine) });
                }
            });
            assert_eq!(Arc::strong_count(&model), 1);
        }
    }

    fn a_prompt_scores_as_it_would_have_been_generated(device) {
        let model = load("tiny-llama3", device)?;
        let roomy = Engine::new(model.clone(), EngineConfig::new())?;
        let drawn = events(&roomy, [counting(7, 300).sampling(Sampling::random(1., 3))])?.remove(0);
        let prompt = Vec::from_iter([7].into_iter().chain(drawn.iter().map(|event| event.token)));
        let tight = Engine::new(model.clone(), EngineConfig::new().num_blocks(20).max_batch_tokens(7))?;
        let singly = Engine::new(model, EngineConfig::new().max_batch_tokens(1))?;
        // The first has the prompt in its cache, and in the second a neighbour takes the blocks away.
        for engine in [&roomy, &tight, &singly] {
            let scored = |len: usize| Request::new(prompt[..len].to_vec()).max_tokens(2).prompt_logprobs(true);
            let answers = events(engine, [counting(1, 60), scored(301), scored(1), scored(40)])?;
            for (answer, len) in answers.iter().zip([1, 301, 1, 40]) {
                assert_near(&answer[0].prompt_logprobs, &logprobs(&drawn[..len - 1]));
                assert!(answer[1].prompt_logprobs.is_empty());
            }
        }
        assert!(tight.stats().scheduler.preemptions > 0);
    }

    fn rescaled_rope_gives_each_request_its_own_answer(device) {
        for name in ["tiny-phi3-longrope", "tiny-granite-dynamic"] {
            let model = load(name, device)?;
            // They share a prefix, and lie on both sides of the 32 tokens at which RoPE changes.
            let requests = [20, 70, 30, 32, 33, 50, 25].map(|len| Request::new((0..len).collect()).max_tokens(12));
            let crowded = EngineConfig::new().block_size(4).num_blocks(22).max_batch_tokens(9);
            let crowded = Engine::new(model.clone(), crowded)?;
            for (request, got) in requests.iter().zip(events(&crowded, requests.clone())?) {
                let alone = Engine::new(model.clone(), EngineConfig::new().num_blocks(8))?;
                assert_near(&logprobs(&got), &logprobs(&events(&alone, [request.clone()])?[0]));
            }
            let stats = crowded.stats().scheduler;
            assert!(stats.preemptions > 0 && stats.prefix_hit_tokens > 0, "{stats:?}");
        }
    }
}
