//! Caches whose layers differ. A token's id is stored as its value, and read back through attention.

use crate::support::*;
use candle_fused::scheduler::{Request, Scheduler};
use candle_fused::{
    AttentionOptions, CacheConfig, CacheError, CacheLayer, DecodeGraphs, PagedKvCache, SeqId, Step,
};
use rand::{Rng, seq::IndexedRandom};

/// KV heads, their size, and a window.
type Shape = (usize, usize, Option<usize>);

const MIXES: [&[Shape]; 4] = [
    &[(1, 8, Some(6)), (1, 8, Some(6)), (1, 8, None)],
    &[
        (2, 8, Some(1)),
        (1, 24, None),
        (1, 8, Some(9)),
        (1, 16, Some(9)),
        (1, 8, None),
        (3, 16, Some(4)),
    ],
    &[(1, 8, Some(5))],
    &[(1, 8, Some(3)), (2, 8, Some(8))],
];

fn layout(shapes: &[Shape]) -> Result<CacheConfig> {
    let layers = Vec::from_iter(
        shapes.iter().map(|&(heads, dim, window)| CacheLayer::gqa(heads, dim).window(window)),
    );
    Ok(CacheConfig::new(&layers)?.block_size(4))
}

/// For each token and layer, the mean of the ids that it sees. Layer `n` stores `n + 1` times the id.
fn means(step: &Step, shapes: &[Shape]) -> candle_core::Result<Tensor> {
    let (ids, options) =
        (step.token_ids()?.to_dtype(DType::F32)?.reshape(((), 1, 1))?, AttentionOptions::new(1.));
    let mut stored = Vec::new();
    for (layer, &(heads, dim, _)) in shapes.iter().enumerate() {
        let v =
            (&ids * (layer + 1) as f64)?.broadcast_as((ids.dim(0)?, heads, dim))?.contiguous()?;
        let zeros = v.zeros_like()?;
        stored.push((step.attend(layer, &zeros, &zeros, &v, &options)?, zeros));
    }
    // Read again once every layer has written, which shows if two overlap.
    let again = |(layer, (first, zeros)): (usize, &(Tensor, Tensor))| {
        let both = (first + step.attend_stored(layer, zeros, &options)?)?;
        both.flatten_from(1)?.mean(1)? / (2 * (layer + 1)) as f64
    };
    Tensor::stack(&stored.iter().enumerate().map(again).collect::<Result<Vec<_>, _>>()?, 1)
}

fn assert_means(got: &[f64], tokens: &[u32], shapes: &[Shape]) {
    for (got, (_, _, window)) in got.iter().zip(shapes) {
        let seen = &tokens[tokens.len().saturating_sub(window.unwrap_or(usize::MAX))..];
        let want = f64::from(seen.iter().sum::<u32>()) / seen.len() as f64;
        assert!((got - want).abs() < 1e-4, "{got} for {tokens:?} in a window of {window:?}");
    }
}

fn draw(rng: &mut impl Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| u32::from(rng.random_ratio(1, 16))).collect()
}

on_each_device! {
    own_gpu:

    fn random_use_loses_no_token_and_no_block(device) {
        for shapes in MIXES {
            let blocks = 4 * layout(shapes)?.blocks_for(24, 6);
            let mut cache = PagedKvCache::new(layout(shapes)?.num_blocks(blocks), DType::F32, device)?;
            let (mut live, Random(mut rng)): (Vec<(SeqId, Vec<u32>)>, _) = (Vec::new(), Random::new(3));
            let (mut full, mut slid, mut reused) = (0, 0, 0);
            for _ in 0..3000 {
                let (pick, before) = (rng.random_range(0..live.len().max(1)), cache.usage());
                match rng.random_range(0..12) {
                    action if live.is_empty() || action == 0 => {
                        let prompt = draw(&mut rng, 30);
                        let (seq, held) = cache.add_sequence_with_prefix(&prompt, b"");
                        live.push((seq, prompt[..held].to_vec()));
                        reused += usize::from(held > 8);
                    }
                    1 => live.push((cache.fork(live[pick].0)?, live[pick].1.clone())),
                    2 => {
                        let (seq, tokens) = &mut live[pick];
                        let mut len = rng.random_range(0..=tokens.len());
                        if let Err(CacheError::OutsideWindow { shortest, .. }) = cache.truncate(*seq, len) {
                            assert!(shortest > len && cache.usage() == before && cache.truncate(*seq, shortest - 1).is_err());
                            (len, slid) = (shortest, slid + 1);
                            cache.truncate(*seq, len)?;
                        }
                        tokens.truncate(len);
                    }
                    3 | 4 => cache.free(live.swap_remove(pick).0)?,
                    action => {
                        let members = Vec::from_iter(Vec::from_iter(0..live.len()).choose_multiple(&mut rng, 3).copied());
                        let new = Vec::from_iter(members.iter().map(|_| { let count = rng.random_range(1..7); draw(&mut rng, count) }));
                        let batch = Vec::from_iter(members.iter().zip(&new).map(|(&m, tokens)| (live[m].0, &tokens[..])));
                        let outcome = cache.begin_token_step(&batch).map(|step| {
                            let got = values(&means(&step, shapes).unwrap()).unwrap();
                            for ((&member, tokens), (seq, rows)) in members.iter().zip(&new).zip(step.sequences()) {
                                assert_eq!((seq, rows.len()), (live[member].0, tokens.len()));
                                let mut all = live[member].1.clone();
                                for (&token, row) in tokens.iter().zip(rows) {
                                    all.push(token);
                                    assert_means(&got[row * shapes.len()..], &all, shapes);
                                }
                                if action != 5 {
                                    live[member].1 = all;
                                }
                            }
                            if action != 5 {
                                step.commit();
                            }
                        });
                        match outcome {
                            Err(CacheError::OutOfBlocks { needed, free }) => {
                                assert!(needed > free && cache.usage() == before);
                                full += 1;
                            }
                            other => other?,
                        }
                        assert!(action != 5 || cache.usage().used_blocks == before.used_blocks);
                    }
                }
                let layout = layout(shapes)?;
                assert!(cache.usage().used_blocks <= live.iter().map(|(_, tokens)| layout.blocks_for(tokens.len(), 1)).sum());
                assert!(live.iter().all(|(seq, tokens)| cache.sequence_len(*seq).unwrap() == tokens.len()));
            }
            live.into_iter().try_for_each(|(seq, _)| cache.free(seq))?;
            assert_eq!(cache.usage().free_blocks, blocks);
            assert!(full > 5 && slid > 5 && reused > 5, "{shapes:?}: {full} full, {slid} slid, {reused} reused");
        }
    }

    fn requests_are_served_from_the_smallest_pool(device) {
        for shapes in MIXES {
            let (layout, Random(mut rng)) = (layout(shapes)?, Random::new(4));
            let blocks = layout.blocks_for(59, 7);
            let mut cache = PagedKvCache::new(layout.num_blocks(blocks), DType::F32, device)?;
            let (mut scheduler, mut requests) = (Scheduler::new(7), std::collections::HashMap::new());
            let mut graphs = DecodeGraphs::new(|step| step.last_tokens(&means(step, shapes)?));
            for len in (1..=40).rev().chain([1, 2, 3, 4, 1, 2]) {
                let prompt = draw(&mut rng, len);
                requests.insert(scheduler.submit(&cache, Request::new(prompt.clone(), 20))?, prompt);
            }
            while !scheduler.is_idle() {
                let plan = scheduler.plan(&mut cache)?;
                let got = values(&graphs.step(&mut cache, &plan.batch())?)?;
                for (entry, got) in plan.entries().iter().zip(got.chunks(shapes.len())).filter(|(entry, _)| entry.wants_token) {
                    let tokens = requests.get_mut(&entry.request).unwrap();
                    assert_means(got, tokens, shapes);
                    tokens.push(rng.random_range(0..9));
                    scheduler.append(&mut cache, entry.request, tokens[tokens.len() - 1])?;
                }
            }
            assert!(scheduler.stats().preemptions > 0 && cache.usage().used_blocks == 0, "{shapes:?}");
        }
    }
}

#[test]
fn gemma_3_12b_keeps_under_a_quarter_at_32768_tokens() -> Result<()> {
    let layers = |heads, dim| {
        Vec::from_iter(
            (1..=48).map(|n| CacheLayer::gqa(heads, dim).window((n % 6 > 0).then_some(1024))),
        )
    };
    // The tables are the same for narrow heads, which the test can afford.
    let narrow = CacheConfig::new(&layers(1, 1))?;
    let mut cache = PagedKvCache::new(
        narrow.clone().num_blocks(narrow.blocks_for(32_768, 512)),
        DType::F32,
        CPU,
    )?;
    let seq = cache.add_sequence();
    (0..64).try_for_each(|_| cache.begin_step(&[(seq, 512)]).map(Step::commit))?;
    let held =
        cache.usage().peak_blocks * CacheConfig::new(&layers(8, 256))?.block_bytes(DType::BF16)?;
    assert!(4 * held <= 32_768 * 48 * 2 * 8 * 256 * 2, "{held}");
    Ok(())
}

#[test]
fn a_prefix_is_reused_though_its_early_windowed_blocks_are_gone() -> Result<()> {
    let layout = layout(MIXES[0])?;
    let mut cache =
        PagedKvCache::new(layout.clone().num_blocks(layout.blocks_for(100, 4)), DType::F32, CPU)?;
    let (prompt, (seq, _)) = (Vec::from_iter(0..101), cache.add_sequence_with_prefix(&[], b""));
    prompt[..100]
        .chunks(4)
        .try_for_each(|tokens| cache.begin_token_step(&[(seq, tokens)]).map(Step::commit))?;
    cache.free(seq)?;
    assert_eq!(
        [101, 50].map(|len| cache.add_sequence_with_prefix(&prompt[..len], b"").1),
        [100, 0]
    );
    Ok(())
}

#[test]
fn what_makes_no_sense_is_named_and_changes_nothing() -> Result<()> {
    assert_error(layout(&[]), &["0 layers"]);
    assert_error(layout(&[(1, 8, None), (1, 8, Some(0))]), &["layer 1", "zero"]);
    assert_error(layout(&[(usize::MAX, 2, None)]), &["layer 0", "too large"]);
    assert_error(layout(&[(1, 65_521, None), (1, 65_519, None)]), &["layer 1", "head size"]);
    let mut cache = PagedKvCache::new(layout(MIXES[0])?.num_blocks(9), DType::F32, CPU)?;
    let (seq, x) = (cache.add_sequence(), filled(1., &[1, 1, 8], DType::F32, CPU)?);
    let (step, options) = (cache.begin_step(&[(seq, 1)])?, AttentionOptions::new(1.));
    assert_error(
        step.attend(0, &x, &x, &x, &options.clone().sliding_window(7)),
        &["window is 7", "the layer's 6"],
    );
    assert_error(step.attend_stored(3, &x, &options), &["layer is 3"]);
    assert_error(step.attend_stored(0, &x, &options), &["stored nothing"]);
    assert_eq!(values(&step.attend(0, &x, &x, &x, &options.sliding_window(2))?)?, [1.; 8]);
    Ok(())
}
