//! Sources in the paged cache, against dense attention over the same keys and values.

use crate::support::*;
use candle_fused::{
    AttentionOptions, CacheConfig, CacheError, CacheLayer, DecodeGraphs, PagedKvCache, SeqId, Step,
    Weight, reference,
};
use rand::Rng;

const DIM: usize = 64;
const HEADS: usize = 4;
const SCALE: f32 = 0.125;
/// Each cross-attention layer's number in the cache, and its KV heads.
const CROSS: [(usize, usize); 3] = [(1, 2), (2, 1), (4, 2)];

type Source = Vec<(Tensor, Tensor)>;

fn config() -> Result<CacheConfig> {
    let (own, cross) = (CacheLayer::gqa(2, DIM), |at: usize| CacheLayer::cross(CROSS[at].1, DIM));
    Ok(CacheConfig::new(&[own, cross(0), cross(1), own.window(5), cross(2)])?)
}

fn source(random: &mut Random, len: usize, dtype: DType, device: &Device) -> Result<Source> {
    let mut draw =
        |heads| anyhow::Ok(random.tensor(&[len, heads, DIM], 1., dtype)?.to_device(device)?);
    CROSS.iter().map(|&(_, heads)| Ok((draw(heads)?, draw(heads)?))).collect()
}

/// The results of the cross-attention layers side by side. The others write too, to show that they don't
/// touch a source.
fn forward(step: &Step, queries: &Weight, dtype: DType) -> candle_core::Result<Tensor> {
    let (q, options) = (
        queries.embed(step.token_ids()?, dtype)?.reshape(((), HEADS, DIM))?,
        AttentionOptions::new(SCALE),
    );
    let kv = q.narrow(1, 0, 2)?;
    [0, 3].iter().try_for_each(|&layer| step.attend(layer, &q, &kv, &kv, &options).map(drop))?;
    let [a, b, c] = CROSS.map(|(layer, _)| step.attend_cross(layer, &q, &options));
    Tensor::cat(&[a?, b?, c?], 1)
}

fn dense(
    q: &Tensor,
    source: &Source,
    convert: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let by_head = |x: &Tensor| anyhow::Ok(convert(x)?.transpose(0, 1)?.unsqueeze(0)?);
    let of_layer = |(k, v): &(Tensor, Tensor)| {
        let y = reference::sdpa(&by_head(q)?, &by_head(k)?, &by_head(v)?, None, false, SCALE, 1.)?;
        Ok(y.get(0)?.transpose(0, 1)?)
    };
    Ok(Tensor::cat(&source.iter().map(of_layer).collect::<Result<Vec<_>>>()?, 1)?)
}

on_each_device! {
    own_gpu:
    fn random_use_reads_each_sequences_own_source(device) {
        for (seed, (dtype, block_size)) in (0..).zip([(DType::BF16, 16), (DType::F32, 5)]) {
            let (mut random, mut live) = (Random::new(seed), Vec::<(SeqId, Source)>::new());
            let mut cache = PagedKvCache::new(config()?.block_size(block_size).num_blocks(4000), dtype, device)?;
            let queries = Weight::dense(random.tensor(&[50, HEADS * DIM], 2., dtype)?.to_device(device)?)?;
            let mut graphs = DecodeGraphs::new(|step| forward(step, &queries, dtype)).max_context(256);
            for round in 0..40 {
                let at = random.0.random_range(0..live.len().max(1));
                match (round % 8, live.get(at).cloned()) {
                    (1, Some((seq, source))) => live.push((cache.fork(seq)?, source)),
                    (3, Some(_)) => cache.free(live.swap_remove(at).0)?,
                    (5, Some((seq, _))) => cache.truncate(seq, 0)?,
                    _ => {
                        // From the thirtieth round on, a source may be too long for a graph.
                        let len = [0, 1, 15, 16, 17, 200, 300][random.0.random_range(0..6 + round / 30)];
                        live.push((cache.add_sequence(), source(&mut random, len, dtype, device)?));
                        live.last().map(|(seq, source)| cache.store_source(*seq, source)).transpose()?;
                    }
                }
                let most = [1, 1, 3, 70][round % 4];
                let tokens = Vec::from_iter(live.iter().map(|_| Vec::from_iter((0..random.0.random_range(1..=most)).map(|_| random.0.random_range(0..50u32)))));
                let batch = Vec::from_iter(live.iter().zip(&tokens).map(|((seq, _), tokens)| (*seq, &tokens[..])));
                let (got, mut first) = (graphs.step(&mut cache, &batch)?, 0);
                for ((_, source), tokens) in live.iter().zip(&tokens) {
                    let q = queries.embed(&Tensor::new(&tokens[..], device)?, dtype)?.reshape(((), HEADS, DIM))?;
                    let (plain, exact) = (dense(&q, source, |x| Ok(x.to_device(CPU)?))?, dense(&q, source, exact)?);
                    ensure_close(&got.narrow(0, first, tokens.len())?, &plain, &exact)?;
                    first += tokens.len();
                }
            }
            assert!(live.len() > 16 && (graphs.captures() > 0) == device.is_cuda());
            live.into_iter().try_for_each(|(seq, _)| cache.free(seq))?;
            assert_eq!(cache.usage().used_blocks, 0);
        }
    }
}

on_each_device! {
    fn equal_prompts_with_other_sources_share_nothing(device) {
        let (mut random, prompt) = (Random::new(1), [7; 40]);
        let mut cache = PagedKvCache::new(config()?.num_blocks(100), DType::F32, device)?;
        let queries = Weight::dense(filled(1., &[8, HEADS * DIM], DType::F32, device)?)?;
        for _ in 0..2 {
            let (seq, reused) = cache.add_sequence_with_prefix(&prompt, b"");
            cache.store_source(seq, &source(&mut random, 3, DType::F32, device)?)?;
            let step = cache.begin_token_step(&[(seq, &prompt)])?;
            forward(&step, &queries, DType::F32)?;
            step.commit();
            assert_eq!(reused, 0);
        }
    }

    fn misuse_is_named_and_changes_nothing(device) {
        let (mut random, config) = (Random::new(1), config()?);
        let blocks = config.source_blocks_for(20) + config.blocks_for(1, 1);
        let mut cache = PagedKvCache::new(config.num_blocks(blocks), DType::F32, device)?;
        let (seq, good) = (cache.add_sequence(), source(&mut random, 20, DType::F32, device)?);
        assert_error(cache.begin_step(&[(seq, 1)]), &["store_source"]);
        assert_error(cache.store_source(seq, &good[..2]), &["2 layers were given", "has 3"]);
        assert_error(cache.store_source(seq, &[good[0].clone(), good[0].clone(), good[2].clone()]), &["layers[1].0", "[20, 1, 64]"]);
        assert_error(cache.store_source(seq, &source(&mut random, 20, DType::U32, device)?), &["u32"]);
        let too_long = cache.store_source(seq, &source(&mut random, 900, DType::F32, device)?);
        assert!(matches!(too_long, Err(CacheError::OutOfBlocks { .. })) && cache.usage().used_blocks == 0);
        cache.store_source(seq, &good)?;
        assert_error(cache.store_source(seq, &good), &["has a source already"]);

        let (step, q, options) = (cache.begin_step(&[(seq, 1)])?, good[0].0.narrow(0, 0, 1)?, AttentionOptions::new(1.));
        assert_error(step.attend(1, &q, &q, &q, &options), &["layer 1", "attend_cross"]);
        assert_error(step.attend_cross(0, &q, &options), &["layer 0", "CacheLayer::cross"]);
        assert_error(step.attend_cross(1, &q, &options.sliding_window(4)), &["window"]);
        assert_error(CacheConfig::new(&[CacheLayer::cross(1, 8)]), &["own tokens"]);
        assert_error(CacheConfig::new(&[CacheLayer::cross(1, 8).window(3)]), &["takes no window"]);
    }
}
