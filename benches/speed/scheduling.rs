//! What the host spends on a decode step's bookkeeping, and how that grows.

use crate::bench::{Bench, OURS, Work, median};
use anyhow::Result;
use candle_core::{DType, Device};
use candle_fused::scheduler::{Request, Scheduler};
use candle_fused::{CacheConfig, PagedKvCache};
use std::time::Instant;

const STEPS: usize = 64;

pub fn run(bench: &Bench) -> Result<()> {
    // The usual sizes, and then ten times the pool, the batch and the context.
    for (seqs, context, blocks) in
        [(256, 512, 12_000), (256, 512, 120_000), (2560, 512, 120_000), (256, 5120, 120_000)]
    {
        let name = format!("scheduling {seqs}x{context}, {blocks} blocks");
        if !bench.wants(&name) {
            continue;
        }
        let mut cache = PagedKvCache::new(
            CacheConfig::gqa(1, 1, 1).num_blocks(blocks),
            DType::F32,
            &Device::Cpu,
        )?;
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
