//! The same bits for a request, whatever shares its steps.

use crate::engine::events;
use crate::support::weights::{self, Kind};
use crate::support::*;
use candle_fused::engine::{Engine, EngineConfig, Event, Request};
use candle_fused::models::{Decoder, Pretrained};
use candle_fused::{Linear, Sampling, Steering, Weight, batch_invariant};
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
fn mismatches(model: (&str, DType), policy: bool, mixes: usize) -> Result<usize> {
    let (model, requests, mut random) = (load(model, CPU)?, requests(5), Random::new(2).0);
    let config = EngineConfig::new().batch_invariant(policy).room_for(vec![75]);
    let alone = |request: &Request| {
        Ok(events(&Engine::new(model.clone(), config.clone())?, [request.clone()])?.remove(0))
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

#[test]
fn a_thousand_mixes_of_neighbours_change_no_bit() -> Result<()> {
    for model in MODELS {
        assert_eq!(mismatches(model, true, 100)?, 0, "{model:?}");
    }
    Ok(())
}

#[test]
fn every_kind_of_weight_gives_a_token_the_same_bits() -> Result<()> {
    let mut random = Random::new(3);
    for kind in [Kind::Dense].into_iter().chain(weights::every_kind()) {
        // Rows are summed in several runs, and where the format allows, the last is short.
        let columns = 2101usize.next_multiple_of(kind.width_unit().unwrap_or(1));
        let like = random.tensor(&[24, columns], 0.04, DType::BF16)?;
        let layer = Linear::new(match kind {
            Kind::Dense => Weight::dense(like)?,
            _ => kind.store(&like.to_dtype(DType::F32)?, 1)?.load(CPU)?,
        });
        let x = random.tensor(&[100, columns], 1., DType::F32)?;
        let together = batch_invariant(|| layer.forward(&x))?;
        for tokens in 1..=7 {
            let few = batch_invariant(|| layer.forward(&x.narrow(0, 11, tokens)?))?;
            assert_eq!(bits(&few)?, bits(&together.narrow(0, 11, tokens)?)?, "{kind:?}, {tokens}");
        }
    }
    Ok(())
}

#[test]
fn without_the_policy_they_do() -> Result<()> {
    for model in [MODELS[0], MODELS[5], MODELS[7]] {
        assert!(mismatches(model, false, 50)? > 0, "{model:?}");
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_refuses_the_policy() -> Result<()> {
    let _gpu = share_gpu();
    let device = Device::new_cuda(0)?;
    let engine = Engine::new(load(MODELS[0], &device)?, EngineConfig::new().batch_invariant(true));
    assert_error(engine, &["only on the CPU"]);
    let x = Tensor::new(&[1f32], &device)?;
    assert_error(batch_invariant(|| candle_fused::ops::silu(&x)), &["only on the CPU"]);
    Ok(candle_fused::ops::silu(&x).map(drop)?)
}
