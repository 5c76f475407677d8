//! The scheduler, around a stand-in model whose next token is a function of the whole context.

use crate::support::*;
use candle_fused::scheduler::{Request, RequestId, Scheduler};
use candle_fused::{CacheConfig, CacheError, PagedKvCache};
use rand::Rng;
use std::collections::BTreeMap;

fn pool(blocks: usize) -> Result<PagedKvCache> {
    Ok(PagedKvCache::new(
        CacheConfig::gqa(1, 1, 1).block_size(4).num_blocks(blocks),
        DType::F32,
        CPU,
    )?)
}

/// Runs one step, and returns each entry's request and token count.
fn step(scheduler: &mut Scheduler, cache: &mut PagedKvCache) -> Result<Vec<(RequestId, usize)>> {
    let plan = scheduler.plan(cache)?;
    cache.begin_token_step(&plan.batch())?.commit();
    for entry in plan.entries().iter().filter(|entry| entry.wants_token) {
        scheduler.append(cache, entry.request, 0)?;
    }
    Ok(plan.entries().iter().map(|entry| (entry.request, entry.tokens)).collect())
}

#[test]
fn a_long_prompt_goes_in_chunks_beside_the_decodes() -> Result<()> {
    let (mut scheduler, mut cache) = (Scheduler::new(8), pool(20)?);
    let short = scheduler.submit(&cache, Request::new(vec![1; 3], 3))?;
    let long = scheduler.submit(&cache, Request::new(vec![2; 14], 2))?;
    for want in [
        vec![(short, 3), (long, 5)],
        vec![(short, 1), (long, 7)],
        vec![(short, 1), (long, 2)],
        vec![(long, 1)],
    ] {
        assert_eq!(step(&mut scheduler, &mut cache)?, want);
    }
    assert!(scheduler.is_idle() && scheduler.plan(&mut cache)?.entries().is_empty());
    Ok(())
}

#[test]
fn what_can_never_fit_is_refused_and_the_rest_goes_on() -> Result<()> {
    let (mut scheduler, mut cache) = (Scheduler::new(64), pool(2)?);
    for max_tokens in [5, usize::MAX] {
        let refusal = scheduler.submit(&cache, Request::new(vec![1; 5], max_tokens));
        assert!(matches!(refusal, Err(CacheError::OutOfBlocks { needed: 3.., free: 2 })));
    }
    assert_error(scheduler.submit(&cache, Request::new(vec![], 1)), &["needs a prompt"]);
    let fits = scheduler.submit(&cache, Request::new(vec![1; 5], 4))?;
    assert_error(scheduler.append(&mut cache, fits, 0), &["doesn't want a token"]);

    let outsider = cache.add_sequence();
    cache.begin_step(&[(outsider, 1)])?.commit();
    assert_error(scheduler.plan(&mut cache), &["out of blocks"]);
    cache.free(outsider)?;
    (0..4).try_for_each(|_| step(&mut scheduler, &mut cache).map(drop))?;
    assert!(scheduler.is_idle());
    Ok(())
}

#[test]
fn a_long_answer_is_planned_again_from_wherever_the_cache_is_cut() -> Result<()> {
    let (mut scheduler, mut cache) = (Scheduler::new(64), pool(16)?);
    let tokens: Vec<u32> = (100..150).collect();
    let id = scheduler.submit(&cache, Request::new(tokens[..3].to_vec(), 48))?;
    for len in 3..tokens.len() {
        let plan = scheduler.plan(&mut cache)?;
        let seq = plan.batch()[0].0;
        for kept in (0..=cache.sequence_len(seq)?).rev() {
            cache.truncate(seq, kept)?;
            assert_eq!(scheduler.plan(&mut cache)?.batch(), [(seq, &tokens[kept..len])]);
        }
        cache.begin_token_step(&[(seq, &tokens[..len])])?.commit();
        assert!(!scheduler.append(&mut cache, id, tokens[len])?);
    }
    Ok(())
}

#[test]
fn a_blocked_request_starts_as_soon_as_its_prefix_or_its_room_is_there() -> Result<()> {
    let (mut scheduler, mut cache) = (Scheduler::new(64), pool(7)?);
    let mut submit = |token, count| scheduler.submit(&cache, Request::new(vec![token; 17], count));
    let (first, twin, other) = (submit(1, 3)?, submit(1, 2)?, submit(2, 1)?);
    for want in [
        vec![(first, 17)],
        vec![(first, 1), (twin, 1)],
        vec![(first, 1), (twin, 1)],
        vec![(other, 17)],
    ] {
        assert_eq!(step(&mut scheduler, &mut cache)?, want);
    }
    Ok(())
}

#[test]
fn a_removed_request_is_gone_at_once_and_leaves_its_place() -> Result<()> {
    let (mut scheduler, mut cache) = (Scheduler::new(64).max_sequences(2), pool(9)?);
    let mut submit = |token| scheduler.submit(&cache, Request::new(vec![token], 9));
    let ids = [submit(1)?, submit(2)?, submit(3)?, submit(4)?];
    step(&mut scheduler, &mut cache)?;
    for id in [ids[0], ids[2]] {
        assert!(scheduler.remove(&mut cache, id)? && !scheduler.remove(&mut cache, id)?);
        assert_error(scheduler.append(&mut cache, id, 0), &["not running"]);
    }
    assert_eq!(step(&mut scheduler, &mut cache)?, [(ids[1], 1), (ids[3], 1)]);
    assert!(scheduler.remove(&mut cache, ids[3])? && !scheduler.is_idle());
    assert!(scheduler.remove(&mut cache, ids[1])? && scheduler.is_idle());
    assert_eq!(cache.usage().free_blocks, 9);
    Ok(())
}

#[test]
fn salts_keep_prefixes_apart() -> Result<()> {
    let (mut scheduler, mut cache) = (Scheduler::new(64), pool(20)?);
    for (salt, computed) in [("a", 9), ("b", 9), ("a", 1)] {
        let id = scheduler.submit(&cache, Request::new(vec![1; 9], 1).salt(salt))?;
        assert_eq!(step(&mut scheduler, &mut cache)?, [(id, computed)]);
    }
    assert_eq!(scheduler.stats().prefix_hit_tokens, 8);
    Ok(())
}

#[test]
fn under_pressure_every_request_sees_its_own_tokens_and_the_oldest_always_runs() -> Result<()> {
    for prefix_reuse in [false, true] {
        let (mut scheduler, mut cache) =
            (Scheduler::new(12).max_sequences(6).prefix_reuse(prefix_reuse), pool(14)?);
        let Random(mut rng) = Random::new(1);
        let mut live: BTreeMap<RequestId, (Vec<u32>, usize)> = BTreeMap::new();
        for round in 0.. {
            if round < 3000 && rng.random_ratio(1, 6) {
                let prompt: Vec<u32> = (0..rng.random_range(1..25))
                    .map(|i| if i < 8 { 1 } else { rng.random() })
                    .collect();
                let max_tokens = rng.random_range(1..20);
                live.insert(
                    scheduler.submit(&cache, Request::new(prompt.clone(), max_tokens))?,
                    (prompt, max_tokens),
                );
            }
            if let Some(&id) = live.keys().nth(rng.random_range(0..100)) {
                assert!(scheduler.remove(&mut cache, id)? && !scheduler.remove(&mut cache, id)?);
                live.remove(&id);
            }
            let plan = scheduler.plan(&mut cache)?;
            assert_eq!(plan.entries().first().map(|entry| &entry.request), live.keys().next());
            assert!(
                plan.entries().len() <= 6
                    && plan.entries().iter().map(|entry| entry.tokens).sum::<usize>() <= 12
            );
            match (live.is_empty(), rng.random_ratio(1, 20)) {
                (true, _) if round > 3000 => break,
                (true, _) | (_, true) => continue,
                _ => cache.begin_token_step(&plan.batch())?.commit(),
            }
            for (entry, (seq, tokens)) in plan.entries().iter().zip(plan.batch()) {
                let ((context, left), len) =
                    (live.get_mut(&entry.request).unwrap(), cache.sequence_len(seq)?);
                assert!(
                    context[..len].ends_with(tokens) && entry.wants_token == (len == context.len())
                );
                if entry.wants_token {
                    context.push(rng.random());
                    *left -= 1;
                    assert_eq!(
                        scheduler.append(&mut cache, entry.request, context[len])?,
                        *left == 0
                    );
                }
            }
            live.retain(|_, (_, left)| *left > 0);
        }
        let stats = scheduler.stats();
        assert!(
            stats.preemptions > 20 && (stats.prefix_hit_tokens > 0) == prefix_reuse,
            "{stats:?}"
        );
        assert_eq!(cache.usage().free_blocks, 14);
    }
    Ok(())
}
