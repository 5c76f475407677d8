//! The same bits for a request, whatever shares its steps.

use crate::engine::events;
use crate::support::weights::{self, Kind};
use crate::support::*;
use anyhow::Context;
use candle_fused::engine::{Engine, EngineConfig, Event, Model, ModelInfo, Request};
use candle_fused::experts::{Experts, Router};
use candle_fused::models::{Decoder, Pretrained};
use candle_fused::{
    AttentionOptions, CacheConfig, GatedLinear, Linear, PagedKvCache, Quantization, RmsNorm,
};
use candle_fused::{Sampling, Steering, Step, Weight, batch_invariant};
use rand::{Rng, seq::IndexedRandom};
use std::sync::Arc;

/// Dense, quantised, windowed, recurrent, routed and latent layers.
pub const MODELS: [(&str, DType); 10] = [
    ("tiny-llama3", DType::F32),
    ("tiny-gemma4", DType::BF16),
    ("tiny-qwen3.5", DType::F32),
    ("tiny-phi3-longrope", DType::F16),
    ("tiny-granite-dynamic", DType::F32),
    ("quantized/k-quants.gguf", DType::F32),
    ("quantized/gptq", DType::BF16),
    ("experts/gpt-oss", DType::F32),
    ("experts/deepseek-v3.gguf", DType::F32),
    ("experts/gemma4-moe.gguf", DType::F32),
];

/// On a GPU, f32 has kernels of its own, which the first model covers.
pub fn models(device: &Device) -> Vec<(&'static str, DType)> {
    let in_halves =
        MODELS.map(|(name, dtype)| (name, if dtype == DType::F32 { DType::BF16 } else { dtype }));
    if device.is_cpu() { MODELS.into() } else { [&MODELS[..1], &in_halves].concat() }
}

pub fn load((name, dtype): (&str, DType), device: &Device) -> Result<Arc<Decoder>> {
    Ok(Pretrained::open(format!("tests/data/{name}"))?.load(dtype, device)?.into())
}

/// Greedy, drawn and scored ones, half of which begin alike. The longest has more keys than a tile.
pub fn requests(max_tokens: usize) -> Vec<Request> {
    let mut random = Random::new(1).0;
    let shared: Vec<u32> = (0..80).map(|_| random.random_range(0..200)).collect();
    let request = |(i, len): (usize, usize)| {
        let own = |at: usize| if i % 2 == 0 { shared[at] } else { random.random_range(0..200) };
        let steering = Steering::new().top_logprobs(3).frequency_penalty(0.5 * (i % 2) as f32);
        Request::new((0..len).map(own).collect())
            .max_tokens(max_tokens)
            .sampling(Sampling::random((i % 3) as f32 * 0.5, i as u64))
            .steering(steering)
            .prompt_logprobs(i == 3)
    };
    [19, 1, 30, 9, 70, 4, 13].into_iter().enumerate().map(request).collect()
}

/// Of `mixes` random batches, the requests whose events are not those that they get alone.
fn mismatches(model: (&str, DType), policy: bool, mixes: usize, device: &Device) -> Result<usize> {
    let (model, requests, mut random) = (load(model, device)?, requests(5), Random::new(2).0);
    let config = EngineConfig::new().batch_invariant(policy).room_for(vec![75]);
    let alone = |request: &Request| {
        Ok(events(&Engine::new(model.clone(), config.clone().graphs(false))?, [request.clone()])?
            .remove(0))
    };
    let wanted = requests.iter().map(alone).collect::<Result<Vec<Vec<Event>>>>()?;
    let (mut differing, mut preemptions, mut hits) = (0, 0, 0);
    for _ in 0..mixes / 5 {
        let step_tokens = *[3, 7, 16, 33, 200].choose(&mut random).unwrap();
        let config =
            config.clone().block_size(random.random_range(2..9)).max_batch_tokens(step_tokens);
        let engine = Engine::new(
            model.clone(),
            config.room_for(vec![75, random.random_range(0..20), 0, 0, 0]),
        )?;
        for _ in 0..5 {
            let count = random.random_range(2..6);
            let chosen: Vec<_> =
                (0..count).map(|_| random.random_range(0..requests.len())).collect();
            let answers = events(&engine, chosen.iter().map(|&i| requests[i].clone()))?;
            differing += chosen.iter().zip(answers).filter(|(i, got)| *got != wanted[**i]).count();
        }
        let stats = engine.stats().scheduler;
        (preemptions, hits) = (preemptions + stats.preemptions, hits + stats.prefix_hit_tokens);
    }
    assert!(preemptions > 0 && hits > 0, "{preemptions} preemptions and {hits} hits");
    Ok(differing)
}

#[derive(Clone)]
struct EndsOften(Arc<Decoder>);

impl Model for EndsOften {
    fn info(&self) -> ModelInfo {
        self.0.info().end_tokens((0..200).step_by(11).collect())
    }

    fn forward(&self, step: &Step) -> candle_core::Result<Tensor> {
        self.0.forward(step)
    }
}

/// Some tokens in the middle of `x`, by themselves, against all of it.
fn ensure_invariant(layer: &impl Module, x: &Tensor, counts: &[usize]) -> Result<()> {
    let together = batch_invariant(|| layer.forward(x))?;
    for &tokens in counts {
        let few = batch_invariant(|| layer.forward(&x.narrow(0, 11, tokens)?))?;
        anyhow::ensure!(bits(&few)? == bits(&together.narrow(0, 11, tokens)?)?, "{tokens} tokens");
    }
    // The policy has its own choice of kernels, which must be right too.
    let (plain, squares) =
        (exact(&layer.forward(x)?)?, |y: Tensor| anyhow::Ok(values(&y.sqr()?.sum_all()?)?[0]));
    let error = (squares((exact(&together)? - &plain)?)? / squares(plain)?).sqrt();
    anyhow::ensure!(
        error < if x.dtype() == DType::F32 { 1e-5 } else { 1e-2 },
        "an error of {error}"
    );
    Ok(())
}

/// Each of `chunkings` is a list of sizes, which repeats.
fn ensure_chunks_change_no_bit(chunkings: &[&[usize]], device: &Device) -> Result<()> {
    let (mut random, len) = (Random::new(5), if device.is_cpu() { 150 } else { 2300 });
    let plain = AttentionOptions::new(0.4);
    let sinks = random.tensor(&[4], 2., DType::F32)?.to_device(device)?;
    // What comes before attention has a say in its kernel.
    let x = random.tensor(&[1, 64], 1., DType::BF16)?.to_device(device)?;
    let before = Linear::new(x.clone(), None);
    // On a GPU the keys have three segments, and a window may lie in two.
    for (dim, dtype, options) in [
        (128, DType::BF16, plain.clone()),
        (32, DType::BF16, plain.clone().sinks(sinks)),
        (128, DType::F16, plain.clone().sliding_window(1100)),
        (64, DType::F16, plain.clone().sliding_window(70)),
        (256, DType::BF16, plain.clone().sliding_window(140).soft_cap(30.)),
        (40, DType::F32, plain.sliding_window(45)),
    ] {
        let [q, k, v] = [4, 2, 2].map(|heads| {
            random.tensor(&[len, heads, dim], 2., dtype).unwrap().to_device(device).unwrap()
        });
        let in_chunks = |sizes: &[usize]| {
            let mut cache =
                PagedKvCache::new(CacheConfig::gqa(1, 2, dim).num_blocks(150), dtype, device)?;
            let (seq, mut results, mut first) = (cache.add_sequence(), Vec::new(), 0);
            for &size in sizes.iter().cycle() {
                let count = size.min(len - first);
                if count == 0 {
                    break;
                }
                let ([q, k, v], step) = (
                    [&q, &k, &v].map(|all| all.narrow(0, first, count).unwrap()),
                    cache.begin_step(&[(seq, count)])?,
                );
                (first % 3 > 0).then(|| before.forward(&x)).transpose()?;
                results.extend(bits(&batch_invariant(|| step.attend(0, &q, &k, &v, &options))?)?);
                step.commit();
                first += count;
            }
            anyhow::Ok(results)
        };
        let whole = in_chunks(&[len])?;
        for sizes in chunkings {
            assert!(in_chunks(sizes)? == whole, "heads of {dim} in chunks of {sizes:?}");
        }
    }
    Ok(())
}

on_each_device! {
    fn every_kind_of_weight_gives_a_token_the_same_bits(device) {
        let (mut random, dtype) = (Random::new(3), if device.is_cpu() { DType::F32 } else { DType::BF16 });
        for kind in [Kind::Dense].into_iter().chain(weights::every_kind()) {
            // Rows are summed in several runs, and where the format allows, the last is short.
            let least: usize = if device.is_cpu() { 2101 } else { 6152 };
            let columns = least.next_multiple_of(kind.width_unit().unwrap_or(1));
            let like = random.tensor(&[24, columns], 0.04, DType::BF16)?;
            let layer = Linear::new(match kind {
                Kind::Dense => Weight::dense(like.to_device(device)?)?,
                _ => kind.store(&like.to_dtype(DType::F32)?, 1)?.load(device)?,
            }, None);
            let x = random.tensor(&[100, columns], 1., dtype)?.to_device(device)?;
            ensure_invariant(&layer, &x, &[1, 2, 3, 4, 5, 6, 7, 9, 17, 33]).with_context(|| format!("{kind:?}"))?;
        }
    }

    fn so_do_layers_with_all_their_parts(device) {
        let mut random = Random::new(4);
        let tokens = if device.is_cpu() { 200 } else { 2200 };
        for (dtype, columns, packed) in [(DType::BF16, 4128, false), (DType::F16, 4128, true), (DType::F16, 99, false), (DType::F32, 96, true)] {
            let mut draw = |dims: &[usize], deviation| anyhow::Ok(random.tensor(dims, deviation, dtype)?.to_device(device)?);
            let mut weight = |rows, columns| {
                let dense = draw(&[rows, columns], 0.03)?;
                anyhow::Ok(if packed { Quantization::Q8_0.apply(&dense, device)? } else { Weight::dense(dense)? })
            };
            let [gate, up, router] = [weight(192, columns)?, weight(192, columns)?, weight(3, columns)?];
            let experts = Experts::new(3, gate.clone(), up.clone(), weight(3 * columns, 64)?)?;
            let experts = experts.with_router(Linear::new(router, None), Router::softmax(3));
            let (norm, x) = (RmsNorm::new(draw(&[columns], 1.)?, 1e-6), draw(&[tokens, columns], 1.)?);
            let linear = Linear::new(gate.clone(), Some(draw(&[192], 1.)?)).with_norm(norm.clone());
            let (counts, context) = ([1, 4, 16, 20, 64, 129], format!("{dtype:?} {columns} {packed}"));
            ensure_invariant(&linear, &x, &counts).context(context.clone())?;
            ensure_invariant(&GatedLinear::new(gate, up)?, &x, &counts).context(context.clone())?;
            ensure_invariant(&experts.with_norm(norm), &x, &counts).context(context)?;
        }
    }

    fn attention_is_still_right_over_many_segments(device) {
        use candle_fused::{ops::sdpa, reference};
        for dim in [64, 96, 128] {
            let inputs = [(4, 90), (2, 3100), (2, 3100)].map(|(heads, len)| Random::new(len as u64 + heads as u64).tensor(&[1, heads, len, dim], 1., DType::BF16).unwrap());
            let fused = |x: &[Tensor]| Ok(vec![batch_invariant(|| sdpa(&x[0], &x[1], &x[2], None, true, 0.3, 1.))?]);
            compare(device, View::Fresh, &inputs, fused, |x| Ok(vec![reference::sdpa(&x[0], &x[1], &x[2], None, true, 0.3, 1.)?]))?;
        }
    }

    fn a_norm_gives_the_same_bits_inside_a_product(device) {
        for (i, columns) in [32, 96, 576, 1056, 4096, 5152, 16_384, 16_416].into_iter().enumerate() {
            let (mut random, dtype) = (Random::new(6), [DType::BF16, DType::F16][i % 2]);
            let mut draw = |dims: &[usize], deviation| anyhow::Ok(random.tensor(dims, deviation, dtype)?.to_device(device)?);
            let (weight, norm) = (Quantization::Q8_0.apply(&draw(&[40, columns], 0.03)?, device)?, RmsNorm::new(draw(&[columns], 1.)?, 1e-6));
            let layer = GatedLinear::new(weight.clone(), weight)?.with_norm(if i % 3 == 0 { norm.with_unit_offset() } else { norm });
            ensure_invariant(&layer, &draw(&[30, columns], 3.)?, &[1, 2, 5, 8]).with_context(|| format!("{columns} columns"))?;
        }
    }

    fn attention_gives_a_token_the_same_bits_in_any_chunks(device) {
        ensure_chunks_change_no_bit(&[&[1], &[7], &[20], &[100]], device)?;
    }

    // The test above, in few enough launches for racecheck. Single tokens cross positions 1024 and 2048, where a GPU's segments of keys end.
    fn a_few_tokens_keep_their_bits_at_each_segments_edge(device) {
        ensure_chunks_change_no_bit(&[&[1, 7, 20, 990, 1, 1, 1, 1, 1, 1, 1, 1]], device)?;
    }
}

on_each_device! {
    own_gpu:

    fn a_thousand_mixes_of_neighbours_change_no_bit(device) {
        let all = models(device).into_iter().map(|model| Ok((model, mismatches(model, true, 100, device)?)));
        let all = all.collect::<Result<Vec<_>>>()?;
        assert!(all.iter().all(|(_, differing)| *differing == 0), "{all:?}");
    }

    fn an_answer_may_end_or_be_dropped_while_its_next_step_runs(device) {
        let model = EndsOften(load(MODELS[1], device)?);
        let config = EngineConfig::new().batch_invariant(true).block_size(4).num_blocks(900);
        let wanted = events(&Engine::new(model.clone(), config.clone().graphs(false))?, requests(40))?;
        assert!(wanted.iter().any(|events| (3..40).contains(&events.len())));
        let engine = Engine::new(model, config)?;
        // Each round finds the blocks of the last, of which none may hold a wrong token.
        for round in 1..4 {
            for generation in engine.submit_all(requests(40)) {
                generation?.take(round).try_for_each(|event| event.map(drop))?;
            }
            assert!(events(&engine, requests(40))? == wanted);
            assert_eq!(engine.stats().cache.used_blocks, 0);
        }
    }

    fn without_the_policy_they_do(device) {
        for model in [MODELS[0], MODELS[5], MODELS[7]] {
            assert!(mismatches(model, false, 50, device)? > 0, "{model:?}");
        }
    }
}
