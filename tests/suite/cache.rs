//! `PagedKvCache`. Most tests store a token's id as its value and read it back through attention.

use crate::support::*;
use candle_fused::{
    AttentionOptions, CacheConfig, CacheError, PagedKvCache, SeqId, Step, reference,
};
use rand::{Rng, seq::IndexedRandom};

fn small_cache(blocks: usize, device: &Device) -> Result<PagedKvCache> {
    Ok(PagedKvCache::new(
        CacheConfig::gqa(2, 1, 8).block_size(4).num_blocks(blocks),
        DType::F32,
        device,
    )?)
}

/// Stores the step's tokens, and returns for each the mean of all that its sequence holds up to it.
fn running_means(step: &Step, tokens: &[u32]) -> Result<Vec<f64>> {
    let ids = Tensor::new(tokens, step.positions().device())?.to_dtype(DType::F32)?;
    let v = ids.reshape(((), 1, 1))?.repeat((1, 1, 8))?;
    let zeros = v.zeros_like()?;
    let layer = |index, v: &Tensor| {
        values(&step.attend(index, &zeros, &zeros, v, &AttentionOptions::new(1.))?.narrow(2, 0, 1)?)
    };
    let (first, second) = (layer(0, &v)?, layer(1, &v.neg()?)?);
    assert!(first.iter().zip(second).all(|(a, b)| *a == -b));
    Ok(first)
}

fn mean(tokens: &[u32]) -> f64 {
    tokens.iter().sum::<u32>() as f64 / tokens.len() as f64
}

fn append(cache: &mut PagedKvCache, seq: SeqId, tokens: &[u32]) -> Result<f64> {
    let step = cache.begin_token_step(&[(seq, tokens)])?;
    let means = running_means(&step, tokens)?;
    step.commit();
    Ok(means[tokens.len() - 1])
}

/// Attends over `qkv`, `[tokens, heads + 2 kv_heads, 64]`, in steps of the given sizes.
fn in_chunks(qkv: &Tensor, kv_heads: usize, chunks: &[usize]) -> Result<Tensor> {
    let config = CacheConfig::gqa(1, kv_heads, 64).num_blocks(8);
    let mut cache = PagedKvCache::new(config, qkv.dtype(), qkv.device())?;
    let (seq, heads, mut results) = (cache.add_sequence(), qkv.dim(1)? - 2 * kv_heads, Vec::new());
    for &chunk in chunks {
        let rows = qkv.narrow(0, cache.sequence_len(seq)?, chunk)?;
        let step = cache.begin_step(&[(seq, chunk)])?;
        let (q, k, v) = (
            rows.narrow(1, 0, heads)?,
            rows.narrow(1, heads, kv_heads)?,
            rows.narrow(1, heads + kv_heads, kv_heads)?,
        );
        results.push(step.attend(0, &q, &k, &v, &AttentionOptions::new(0.125))?);
        step.commit();
    }
    Ok(Tensor::cat(&results, 0)?)
}

on_each_device! {
    fn a_prompt_whole_in_chunks_and_token_by_token(device) {
        let qkv = Random::new(1).tensor(&[40, 12, 64], 1.5, DType::BF16)?;
        let dense = |x: &Tensor| {
            let part = |start, len| x.narrow(1, start, len)?.transpose(0, 1)?.unsqueeze(0);
            reference::sdpa(&part(0, 8)?, &part(8, 2)?, &part(10, 2)?, None, true, 0.125, 1.)?.get(0)?.transpose(0, 1)
        };
        let (plain, exact) = (dense(&qkv)?, dense(&exact(&qkv)?)?);
        let then_decode = |prompt: usize| [vec![prompt], vec![1; 40 - prompt]].concat();
        for chunks in [vec![40], vec![7, 20, 13], then_decode(1), then_decode(15), then_decode(16), then_decode(17)] {
            ensure_close(&in_chunks(&qkv.to_device(device)?, 2, &chunks)?, &plain, &exact)?;
        }
    }

    fn two_caches_with_half_the_heads_equal_one(device) {
        let qkv = Random::new(2).tensor(&[40, 16, 64], 1.5, DType::BF16)?.to_device(device)?;
        let half = |rank: usize| {
            let parts = [(4 * rank, 4), (8 + 2 * rank, 2), (12 + 2 * rank, 2)].map(|(at, n)| qkv.narrow(1, at, n).unwrap());
            in_chunks(&Tensor::cat(&parts, 1)?.contiguous()?, 2, &[38, 1, 1])
        };
        assert_eq!(bits(&Tensor::cat(&[half(0)?, half(1)?], 1)?)?, bits(&in_chunks(&qkv, 4, &[38, 1, 1])?)?);
    }

    fn a_step_describes_its_tokens(device) {
        let mut cache = small_cache(8, device)?;
        let (a, b) = (cache.add_sequence(), cache.add_sequence());
        append(&mut cache, b, &[1; 5])?;
        let step = cache.begin_token_step(&[(a, &[7, 8, 9]), (b, &[4])])?;
        assert_eq!(values(step.token_ids()?)?, [7., 8., 9., 4.]);
        assert_eq!(values(step.positions())?, [0., 1., 2., 5.]);
        assert_eq!(values(step.last_token_indices())?, [2., 3.]);
        assert_eq!(values(&step.last_tokens(step.token_ids()?)?)?, [9., 4.]);
    }

    fn a_fork_copies_only_the_block_that_it_writes(device) {
        for first in [0, 1] {
            let mut cache = small_cache(8, device)?;
            let parent = cache.add_sequence();
            append(&mut cache, parent, &[2; 7])?;
            let both = [parent, cache.fork(parent)?];
            assert_eq!(cache.usage().used_blocks, 2);
            assert_eq!((append(&mut cache, both[first], &[10])?, cache.usage().used_blocks), (3., 3));
            assert_eq!((append(&mut cache, both[1 - first], &[18])?, cache.usage().used_blocks), (4., 3));
        }
    }

    fn random_use_loses_no_token_and_no_block(device) {
        let (mut cache, Random(mut rng)) = (small_cache(12, device)?, Random::new(3));
        let mut live: Vec<(SeqId, Vec<u32>)> = Vec::new();
        let (mut refusals, mut reused) = (0, 0);
        for _ in 0..1500 {
            let pick = rng.random_range(0..live.len().max(1));
            match rng.random_range(0..10) {
                action if live.is_empty() || action == 0 => {
                    let prompt: Vec<u32> = (0..10).map(|_| u32::from(rng.random_ratio(1, 8))).collect();
                    let (seq, held) = cache.add_sequence_with_prefix(&prompt, b"");
                    live.push((seq, prompt[..held].to_vec()));
                    reused += held;
                }
                1 => live.push((cache.fork(live[pick].0)?, live[pick].1.clone())),
                2 => {
                    let len = rng.random_range(0..=live[pick].1.len());
                    cache.truncate(live[pick].0, len)?;
                    live[pick].1.truncate(len);
                }
                3 | 4 => cache.free(live.swap_remove(pick).0)?,
                action => {
                    let members: Vec<usize> = (0..live.len()).collect::<Vec<_>>().choose_multiple(&mut rng, 3).copied().collect();
                    let mut draw = |_| (0..rng.random_range(1..7)).map(|_| u32::from(rng.random_ratio(1, 8))).collect();
                    let new: Vec<Vec<u32>> = members.iter().map(&mut draw).collect();
                    let batch: Vec<_> = members.iter().zip(&new).map(|(&m, tokens)| (live[m].0, &tokens[..])).collect();
                    let before = cache.usage();
                    let outcome = cache.begin_token_step(&batch).map(|step| {
                        let mut means = running_means(&step, &new.concat()).unwrap().into_iter();
                        for (&member, tokens) in members.iter().zip(&new) {
                            let all = [&live[member].1[..], tokens].concat();
                            let got = means.nth(tokens.len() - 1).unwrap();
                            assert!((got - mean(&all)).abs() < 1e-6, "{got} for {all:?}");
                            live[member].1 = if action == 5 { live[member].1.clone() } else { all };
                        }
                        if action != 5 {
                            step.commit();
                        }
                    });
                    match outcome {
                        Err(CacheError::OutOfBlocks { needed, free }) => {
                            assert!(needed > free && free == before.free_blocks && cache.usage() == before);
                            refusals += 1;
                        }
                        other => other?,
                    }
                    assert!(action != 5 || cache.usage().used_blocks == before.used_blocks);
                }
            }
            let pages = live.iter().map(|(_, tokens)| tokens.len().div_ceil(4));
            let used = cache.usage().used_blocks;
            assert!((pages.clone().max().unwrap_or(0)..=pages.sum()).contains(&used));
            assert!(live.iter().all(|(seq, tokens)| cache.sequence_len(*seq).unwrap() == tokens.len()));
        }
        live.into_iter().try_for_each(|(seq, _)| cache.free(seq))?;
        assert_eq!((cache.usage().free_blocks, cache.usage().sequences), (12, 0));
        assert!(refusals > 20 && reused > 20, "{refusals} refusals, {reused} tokens reused");
    }

    fn a_repeated_prompt_of_whole_pages_still_computes_a_token(device) {
        let (mut cache, prompt) = (small_cache(8, device)?, [1, 2, 3, 4, 5, 6, 7, 8]);
        for expected_reuse in [0, 4] {
            let (seq, held) = cache.add_sequence_with_prefix(&prompt, b"");
            assert_eq!((held, append(&mut cache, seq, &prompt[held..])?), (expected_reuse, 4.5));
            cache.free(seq)?;
        }
    }

    fn a_latent_cache_forks_and_truncates(device) {
        let mut cache = PagedKvCache::new(CacheConfig::mla(1, 512, 64).num_blocks(4), DType::F16, device)?;
        assert_eq!(cache.usage().block_bytes, 64 * 576 * 2);
        let append = |cache: &mut PagedKvCache, seq, count, value| -> Result<f64> {
            let step = cache.begin_step(&[(seq, count)])?;
            let of = |value, dims: &[usize]| filled(value, dims, DType::F16, device);
            step.store_latent(0, &of(value, &[count, 512])?, &of(9., &[count, 64])?)?;
            let result = step.attend_latent(0, &of(0., &[count, 2, 576])?, &AttentionOptions::new(1.))?;
            step.commit();
            Ok(values(&result)?[count * 1024 - 1])
        };
        let parent = cache.add_sequence();
        append(&mut cache, parent, 7, 2.)?;
        let child = cache.fork(parent)?;
        cache.truncate(child, 3)?;
        assert_eq!([append(&mut cache, child, 1, 6.)?, append(&mut cache, parent, 1, 18.)?], [3., 4.]);
    }

    fn a_pool_larger_than_memory_is_refused(device) {
        let config = CacheConfig::gqa(2, 64, 128).memory_budget(1 << 44);
        assert_error(PagedKvCache::new(config, DType::BF16, device), &["cannot allocate", "fewer blocks"]);
        small_cache(1, device)?;
    }
}

#[test]
fn a_prefix_needs_the_same_tokens_parent_and_salt() -> Result<()> {
    let mut cache = small_cache(16, CPU)?;
    let (seq, _) = cache.add_sequence_with_prefix(&[], b"alice");
    append(&mut cache, seq, &[1, 1, 1, 1, 2, 2, 2, 2, 3])?;
    let mut reuse = |prompt: &[u32], salt: &[u8]| cache.add_sequence_with_prefix(prompt, salt).1;
    assert_eq!(reuse(&[1, 1, 1, 1, 2, 2, 2, 2, 9], b"alice"), 8);
    assert_eq!(reuse(&[1, 1, 1, 1, 2, 2, 2, 9, 9], b"alice"), 4);
    assert_eq!(reuse(&[2, 2, 2, 2, 9], b"alice"), 0);
    assert_eq!(reuse(&[1, 1, 1, 1, 9], b"bob"), 0);
    Ok(())
}

#[test]
fn a_truncated_sequence_offers_what_it_writes_next() -> Result<()> {
    // Within the open block, at its edge, within a full one, and at the start.
    for kept in [9, 8, 6, 0] {
        let (mut cache, old) = (small_cache(16, CPU)?, [1; 10]);
        let (seq, _) = cache.add_sequence_with_prefix(&[], b"");
        append(&mut cache, seq, &old)?;
        cache.truncate(seq, kept)?;
        let new = [&old[..kept], &[2; 13][kept..]].concat();
        append(&mut cache, seq, &new[kept..kept + 1])?;
        if kept == 6 {
            assert_eq!(cache.add_sequence_with_prefix(&old, b"").1, 4, "its second block changed");
        }
        append(&mut cache, seq, &new[kept + 1..])?;
        let (again, held) = cache.add_sequence_with_prefix(&new, b"");
        assert_eq!(held, 12);
        assert!((append(&mut cache, again, &new[12..])? - mean(&new)).abs() < 1e-6);
    }
    Ok(())
}

#[test]
fn a_step_that_is_rolled_back_offers_no_prefix() -> Result<()> {
    let mut cache = small_cache(4, CPU)?;
    let (seq, _) = cache.add_sequence_with_prefix(&[], b"");
    drop(cache.begin_token_step(&[(seq, &[1; 8])])?);
    assert_eq!(cache.add_sequence_with_prefix(&[1; 8], b"").1, 0);
    Ok(())
}

#[test]
fn stale_and_foreign_handles_are_errors() -> Result<()> {
    let (mut cache, mut other) = (small_cache(4, CPU)?, small_cache(4, CPU)?);
    let (freed, foreign) = (cache.add_sequence(), other.add_sequence());
    cache.free(freed)?;
    cache.add_sequence();
    for seq in [freed, foreign] {
        let stale = |error| matches!(error, Some(CacheError::StaleSequence(id)) if id == seq);
        assert!(stale(cache.begin_step(&[(seq, 1)]).err()) && stale(cache.fork(seq).err()));
        assert!(
            stale(cache.truncate(seq, 0).err())
                && stale(cache.free(seq).err())
                && stale(cache.sequence_len(seq).err())
        );
    }
    Ok(())
}

#[test]
fn misuse_is_named() -> Result<()> {
    let mut cache = small_cache(4, CPU)?;
    let seq = cache.add_sequence();
    assert_error(cache.begin_step(&[]), &["empty"]);
    assert_error(cache.begin_step(&[(seq, 0)]), &["no new tokens"]);
    assert_error(cache.begin_step(&[(seq, 1), (seq, 1)]), &["twice"]);
    assert_error(cache.begin_step(&[(seq, usize::MAX)]), &["out of blocks"]);
    assert_error(cache.truncate(seq, 1), &["it has 0"]);
    let (step, options) = (cache.begin_step(&[(seq, 2)])?, AttentionOptions::new(1.));
    let x = filled(1., &[2, 1, 8], DType::F32, CPU)?;
    assert_error(step.attend(2, &x, &x, &x, &options), &["layer is 2"]);
    assert_error(step.attend(0, &x.narrow(0, 0, 1)?, &x, &x, &options), &["q has shape [1, 1, 8]"]);
    assert_error(step.attend_latent(0, &x, &options), &["CacheConfig::mla"]);
    assert_error(step.token_ids(), &["begin_token_step"]);
    Ok(())
}

#[test]
fn sizes_are_worked_out_or_refused() -> Result<()> {
    let new = |config| PagedKvCache::new(config, DType::F16, CPU);
    let config = CacheConfig::gqa(2, 4, 64);
    let usage = new(config.clone().memory_budget(100_000))?.usage();
    assert_eq!((usage.total_blocks, usage.block_bytes), (3, 32_768));
    assert_error(new(config.clone()), &["num_blocks or memory_budget"]);
    assert_error(new(config.clone().memory_budget(100)), &["32768 bytes"]);
    assert_error(new(config.clone().block_size(0).num_blocks(1)), &["zero"]);
    assert_error(new(config.clone().num_blocks(usize::MAX)), &["too large"]);
    assert_error(new(CacheConfig::gqa(usize::MAX, 2, 2).num_blocks(1)), &["overflows"]);
    assert_error(PagedKvCache::new(config.num_blocks(1), DType::U8, CPU), &["dtype is u8"]);
    Ok(())
}
