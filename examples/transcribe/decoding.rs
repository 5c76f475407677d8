//! Greedy decoding of a batch of 30-second windows, each a sequence with its own source.

use crate::whisper::{Config, Decoder};
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_fused::{CacheConfig, DecodeGraphs, PagedKvCache, Sampling, SeqId, sample};
use std::collections::BTreeMap;

/// From `generation_config.json`. A model that knows only English has no languages and no tasks.
#[derive(serde::Deserialize)]
pub struct Tokens {
    decoder_start_token_id: u32,
    no_timestamps_token_id: u32,
    eos_token_id: u32,
    suppress_tokens: Vec<u32>,
    #[serde(default)]
    lang_to_id: BTreeMap<String, u32>,
    #[serde(default)]
    task_to_id: BTreeMap<String, u32>,
}

impl Tokens {
    pub fn language(&self, code: &str) -> Result<u32> {
        let known = self.lang_to_id.get(&format!("<|{code}|>"));
        known.copied().with_context(|| {
            format!("the model has no language {code:?} to choose. Codes are like \"en\"")
        })
    }
}

/// `encoded` is `[windows, frames, width]`. Without a `language`, each window's own is detected.
pub fn decode(
    decoder: &Decoder,
    (config, special): (&Config, &Tokens),
    language: Option<u32>,
    encoded: &Tensor,
) -> Result<Vec<Vec<u32>>> {
    let ((windows, frames, _), longest) = (encoded.dims3()?, config.max_target_positions);
    ensure!(longest > 8, "max_target_positions is {longest}, which leaves no room for text");
    let shape = CacheConfig::new(&decoder.cache_layers())?;
    let blocks = windows * (shape.blocks_for(longest, 4) + shape.source_blocks_for(frames));
    let mut cache = PagedKvCache::new(shape.num_blocks(blocks), encoded.dtype(), encoded.device())?;
    let mut running: Vec<(usize, SeqId)> =
        (0..windows).map(|at| (at, cache.add_sequence())).collect();
    for &(at, seq) in &running {
        cache.store_source(seq, &decoder.source(&encoded.get(at)?)?)?;
    }

    let mut graphs = DecodeGraphs::new(|step| decoder.forward(step));
    let mut choose = |batch: &[(SeqId, &[u32])], allowed: &Tensor| {
        let logits =
            graphs.step(&mut cache, batch)?.to_dtype(DType::F32)?.broadcast_add(allowed)?;
        anyhow::Ok(
            sample(&logits, &vec![Sampling::greedy(); batch.len()])?
                .into_iter()
                .map(|chosen| chosen.token),
        )
    };
    let only = |is_allowed: &dyn Fn(u32) -> bool| {
        let addend = |token| if is_allowed(token) { 0. } else { f32::NEG_INFINITY };
        Tensor::from_iter((0..config.vocab_size as u32).map(addend), encoded.device())
    };
    let start = [special.decoder_start_token_id];
    let mut pending = vec![vec![start[0], special.no_timestamps_token_id]; windows];
    if let Some(&task) = special.task_to_id.get("transcribe") {
        let known = Vec::from_iter(special.lang_to_id.values().copied());
        let allowed =
            only(&|token| language.map_or(known.contains(&token), |given| token == given))?;
        let heard =
            choose(&Vec::from_iter(running.iter().map(|&(_, seq)| (seq, &start[..]))), &allowed)?;
        pending =
            heard.map(|language| vec![language, task, special.no_timestamps_token_id]).collect();
    }

    let (mut texts, allowed) =
        (vec![Vec::new(); windows], only(&|token| !special.suppress_tokens.contains(&token))?);
    while !running.is_empty() {
        let batch = Vec::from_iter(running.iter().map(|&(at, seq)| (seq, &pending[at][..])));
        let mut chosen = choose(&batch, &allowed)?;
        running.retain(|&(at, _)| {
            let token = chosen.next().filter(|&token| token != special.eos_token_id);
            pending[at] = Vec::from_iter(token);
            texts[at].extend(token);
            token.is_some() && texts[at].len() < longest / 2
        });
    }
    Ok(texts)
}
