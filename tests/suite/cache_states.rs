//! Recurrent states in the cache. The rule keeps a running mean of the ids, which every token moves.

use crate::support::*;
use candle_fused::recurrent::gated_delta_rule;
use candle_fused::scheduler::{Request, Scheduler};
use candle_fused::{CacheConfig, CacheError, CacheLayer, DecodeGraphs, PagedKvCache, SeqId, Step};
use rand::{Rng, seq::IndexedRandom};
use std::collections::HashMap;

const BETA: f64 = 1. / 64.;

fn layout(window: Option<usize>) -> Result<CacheConfig> {
    let layers = [CacheLayer::gqa(1, 8), CacheLayer::gqa(1, 8).window(window)];
    Ok(CacheConfig::new(&layers)?.block_size(4).states(vec![vec![1, 1, 1]]))
}

fn cache(
    window: Option<usize>,
    [blocks, states]: [usize; 2],
    device: &Device,
) -> Result<PagedKvCache> {
    Ok(PagedKvCache::new(
        layout(window)?.num_blocks(blocks).num_states(states),
        DType::F32,
        device,
    )?)
}

fn means(step: &Step) -> candle_core::Result<Tensor> {
    let ids = step.token_ids()?.to_dtype(DType::F32)?.reshape(((), 1, 1))?;
    let (key, no_decay) = (ids.affine(0., 64.)?, ids.affine(0., 0.)?.squeeze(2)?);
    let beta = (&no_decay + BETA)?;
    gated_delta_rule(
        [&key, &key, &ids],
        &no_decay,
        &beta,
        step.states(0)?,
        &step.recurrent_batch()?,
    )
}

#[track_caller]
fn assert_mean(got: f64, tokens: &[u32]) {
    let want = tokens.iter().fold(0., |mean, &id| mean + BETA * (f64::from(id) - mean));
    assert!((got - want).abs() < 1e-5, "{got}, not {want}, for {tokens:?}");
}

fn draw(rng: &mut impl Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| u32::from(rng.random_ratio(1, 16))).collect()
}

/// Answers each prompt with `count` tokens. Returns the conversations, and the number of steps.
fn serve(
    cache: &mut PagedKvCache,
    scheduler: &mut Scheduler,
    prompts: &[Vec<u32>],
    count: usize,
) -> Result<(Vec<Vec<u32>>, usize)> {
    let submit = |prompt: &Vec<u32>| scheduler.submit(cache, Request::new(prompt.clone(), count));
    let ids = prompts.iter().map(submit).collect::<Result<Vec<_>, _>>()?;
    let mut requests: HashMap<_, _> = ids.iter().zip(prompts.to_vec()).collect();
    let (mut graphs, mut steps) = (DecodeGraphs::new(|step| step.last_tokens(&means(step)?)), 0);
    while !scheduler.is_idle() {
        let plan = scheduler.plan(cache)?;
        let got = values(&graphs.step(cache, &plan.batch())?)?;
        for (entry, got) in plan.entries().iter().zip(got).filter(|(entry, _)| entry.wants_token) {
            let tokens = requests.get_mut(&entry.request).unwrap();
            assert_mean(got, tokens);
            tokens.push(tokens.len() as u32 % 7);
            scheduler.append(cache, entry.request, tokens[tokens.len() - 1])?;
        }
        steps += 1;
    }
    Ok((ids.iter().map(|id| requests[id].clone()).collect(), steps))
}

on_each_device! {
    own_gpu:

    fn random_use_loses_no_token_and_no_slot(device) {
        for window in [None, Some(6)] {
            let mut cache = cache(window, [200, 7], device)?;
            let (mut live, Random(mut rng)): (Vec<(SeqId, Vec<u32>)>, _) = (Vec::new(), Random::new(3));
            let (mut full, mut refused, mut rewound, mut reused) = (0, 0, 0, 0);
            for _ in 0..3000 {
                let (pick, before) = (rng.random_range(0..live.len().max(1)), cache.usage());
                match rng.random_range(0..14) {
                    action if live.is_empty() || action < 2 => {
                        let prompt = draw(&mut rng, 30);
                        let (seq, held) = cache.add_sequence_with_prefix(&prompt, b"");
                        live.push((seq, prompt[..held].to_vec()));
                        reused += usize::from(held > 0);
                    }
                    2 => live.push((cache.fork(live[pick].0)?, live[pick].1.clone())),
                    3 => {
                        let (seq, tokens) = &mut live[pick];
                        let mut len = tokens.len().saturating_sub(rng.random_range(0..5));
                        while let Err(error) = cache.truncate(*seq, len) {
                            assert!(cache.usage() == before && cache.sequence_len(*seq)? == tokens.len());
                            len = match error {
                                CacheError::NoSavedState { nearest, .. } if nearest < len => nearest,
                                CacheError::OutsideWindow { shortest, .. } => shortest,
                                other => return Err(other.into()),
                            };
                            refused += 1;
                        }
                        rewound += usize::from((1..tokens.len()).contains(&len));
                        tokens.truncate(len);
                    }
                    4..=6 => cache.free(live.swap_remove(pick).0)?,
                    action => {
                        let members = Vec::from_iter(Vec::from_iter(0..live.len()).choose_multiple(&mut rng, 3).copied());
                        let new = Vec::from_iter(members.iter().map(|_| { let count = rng.random_range(1..5); draw(&mut rng, count) }));
                        let batch = Vec::from_iter(members.iter().zip(&new).map(|(&m, tokens)| (live[m].0, &tokens[..])));
                        let commits = action != 7;
                        let outcome = cache.begin_token_step(&batch).map(|step| {
                            let got = values(&means(&step).unwrap()).unwrap();
                            for ((&member, tokens), (_, rows)) in members.iter().zip(&new).zip(step.sequences()) {
                                let all = [&live[member].1[..], tokens].concat();
                                assert_mean(got[rows.end - 1], &all);
                                if commits {
                                    live[member].1 = all;
                                }
                            }
                            if commits {
                                step.commit();
                            }
                        });
                        match outcome {
                            Err(CacheError::OutOfStates { needed, free, .. } | CacheError::OutOfBlocks { needed, free }) => {
                                assert!(needed > free && cache.usage() == before);
                                full += 1;
                            }
                            other => other?,
                        }
                        assert!(commits || cache.usage().used_states == before.used_states);
                    }
                }
                assert!(cache.usage().used_states <= live.iter().filter(|(_, tokens)| !tokens.is_empty()).count());
            }
            live.into_iter().try_for_each(|(seq, _)| cache.free(seq))?;
            assert_eq!([cache.usage().used_states, cache.usage().used_blocks], [0, 0]);
            assert!([full, refused, rewound, reused].iter().all(|&n| n > 3), "{full} full, {refused} refused, {rewound} rewound, {reused} reused");
        }
    }

    fn requests_are_served_from_few_slots_and_blocks(device) {
        for (window, states) in [(None, 2), (None, 7), (Some(6), 12)] {
            let (Random(mut rng), mut scheduler) = (Random::new(4), Scheduler::new(7));
            let mut cache = cache(window, [layout(window)?.blocks_for(49, 7), states], device)?;
            let prompts = [30, 1, 2, 3, 4, 5, 17, 9, 1].map(|len| draw(&mut rng, len));
            serve(&mut cache, &mut scheduler, &prompts, 20)?;
            assert_eq!((scheduler.stats().preemptions > 0, cache.usage().used_states), (states > 2, 0));
        }
    }
}

#[test]
fn a_chats_next_turn_computes_few_old_tokens() -> Result<()> {
    // Some templates leave out the answer's thinking, and the tokens that opened it.
    for (keeps_answer, most_again) in [(true, 4), (false, 256 + 20)] {
        let (mut cache, mut scheduler) = (cache(None, [4000, 4], CPU)?, Scheduler::new(512));
        let (mut chat, Random(mut rng)) = (Vec::new(), Random::new(1));
        for new in [700, 30, 5, 100, 90, 80, 1200, 3, 259, 17] {
            let (old, hits) = (chat.len(), scheduler.stats().prefix_hit_tokens);
            chat.extend((0..new).map(|_| rng.random_range(0..9)));
            let prompt = [&chat[..], &[9; 4]].concat();
            let answered = serve(&mut cache, &mut scheduler, &[prompt], 300)?.0.remove(0);
            let again = old - (scheduler.stats().prefix_hit_tokens - hits).min(old);
            assert!(again <= most_again, "{again} of {old} tokens again");
            chat = if keeps_answer { answered } else { chat };
        }
    }
    Ok(())
}

#[test]
fn a_shared_opening_gets_a_state_and_a_short_prompt_no_further_step() -> Result<()> {
    let (mut cache, mut scheduler) = (cache(None, [4000, 8], CPU)?, Scheduler::new(4096));
    let mut ask = |len, question| {
        let (prompt, hits) =
            ([vec![1; len], vec![question; 40]].concat(), scheduler.stats().prefix_hit_tokens);
        let (_, steps) = serve(&mut cache, &mut scheduler, &[prompt], 1).unwrap();
        (scheduler.stats().prefix_hit_tokens - hits, steps)
    };
    assert_eq!(
        [ask(201, 2), ask(402, 2), ask(402, 3), ask(402, 4)],
        [(0, 1), (0, 2), (0, 2), (400, 1)]
    );
    Ok(())
}

#[test]
fn states_and_blocks_share_a_budget() -> Result<()> {
    let sized = |layout: CacheConfig| PagedKvCache::new(layout, DType::F32, CPU);
    let layout = layout(None)?.states(vec![vec![100, 2], vec![50]]).memory_budget(20_000);
    for (layout, states) in [(layout.clone(), 10), (layout.clone().num_states(3), 3)] {
        let usage = sized(layout)?.usage();
        assert_eq!(
            [usage.total_states, usage.state_bytes, usage.total_blocks],
            [states, 1000, (20_000 - states * 1000) / 512]
        );
    }
    assert_error(
        sized(layout.clone().num_states(20)),
        &["20 states of 1000 bytes", "none of the budget"],
    );
    assert_error(sized(layout.clone().num_states(1)), &["fewer than 2"]);
    assert_error(
        sized(layout.clone().num_blocks(1).states(vec![vec![1 << 50]])),
        &["cannot allocate", "2 states"],
    );
    for shape in [vec![4, 0], vec![usize::MAX, 2]] {
        assert_error(sized(layout.clone().states(vec![vec![1], shape])), &["state 1 has shape"]);
    }

    let mut plain = sized(layout.clone().states(Vec::new()))?;
    let seq = plain.add_sequence();
    assert_error(plain.begin_step(&[(seq, 1)])?.recurrent_batch(), &["CacheConfig::states"]);
    let (mut cache, mut scheduler) = (sized(layout.num_states(2))?, Scheduler::new(8));
    let seq = cache.add_sequence();
    assert_error(cache.begin_step(&[(seq, 1)])?.states(2), &["index is 2", "less than 2"]);
    // Another user of the cache leaves the scheduler one slot.
    cache.begin_step(&[(seq, 1)])?.commit();
    scheduler.submit(&cache, Request::new(vec![1], 1))?;
    assert_error(scheduler.plan(&mut cache), &["recurrent states", "2 needed, 1 free"]);
    Ok(())
}
