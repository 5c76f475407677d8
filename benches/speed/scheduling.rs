//! What the host spends on a decode step's bookkeeping, and how that grows.

use crate::bench::{Bench, OURS, Work, median};
use anyhow::Result;
use candle_core::{DType, Device};
use candle_fused::scheduler::{Request, Scheduler};
use candle_fused::{CacheConfig, PagedKvCache};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use std::time::Instant;

const STEPS: usize = 64;

fn cache(blocks: usize) -> Result<PagedKvCache> {
    Ok(PagedKvCache::new(CacheConfig::gqa(1, 1, 1).num_blocks(blocks), DType::F32, &Device::Cpu)?)
}

/// Half of the requests are running, and all are cancelled in random order.
fn cancel(bench: &Bench, requests: usize) -> Result<()> {
    let name = format!("scheduling: cancelling {requests}");
    if !bench.wants(&name) {
        return Ok(());
    }
    let (mut cache, mut scheduler) =
        (cache(requests)?, Scheduler::new(usize::MAX).max_sequences(requests / 2));
    let submit = |_| scheduler.submit(&cache, Request::new(vec![1], 1));
    let mut ids = (0..requests).map(submit).collect::<Result<Vec<_>, _>>()?;
    ids.shuffle(&mut StdRng::seed_from_u64(0));
    scheduler.plan(&mut cache)?;
    let start = Instant::now();
    ids.into_iter().try_for_each(|id| scheduler.remove(&mut cache, id).map(drop))?;
    bench.report(&name, OURS, Work::Tokens(requests), start.elapsed().as_secs_f64() * 1e6);
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    [20_000, 200_000].into_iter().try_for_each(|requests| cancel(bench, requests))?;
    // The usual sizes, and then ten times the pool, the batch and the context.
    for (seqs, context, blocks) in
        [(256, 512, 12_000), (256, 512, 120_000), (2560, 512, 120_000), (256, 5120, 120_000)]
    {
        let name = format!("scheduling {seqs}x{context}, {blocks} blocks");
        if !bench.wants(&name) {
            continue;
        }
        let mut cache = cache(blocks)?;
        let mut scheduler = Scheduler::new(usize::MAX).max_sequences(seqs);
        for seq in 0..seqs {
            scheduler.submit(&cache, Request::new(vec![seq as u32; context], STEPS))?;
        }
        let mut times = Vec::new();
        while !scheduler.is_idle() {
            let start = Instant::now();
            let plan = scheduler.plan(&mut cache)?;
            cache.begin_token_step(&plan.batch())?.commit();
            for entry in plan.entries() {
                scheduler.append(&mut cache, entry.request, 1)?;
            }
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        // Every request ends in the last step, which the median would hide.
        let last = times[times.len() - 1];
        bench.report(&name, OURS, Work::Tokens(seqs), median(times));
        bench.report(&format!("{name}, all ending"), OURS, Work::Tokens(seqs), last);
    }
    Ok(())
}
