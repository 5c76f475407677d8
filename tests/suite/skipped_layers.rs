//! A step that leaves a layer out must not let its sequence read what another left in the block.

use crate::support::*;
use candle_fused::{AttentionOptions, CacheConfig, DecodeGraphs, PagedKvCache, Step};

/// Stores `value` as V, and returns the mean of the Vs that each token sees.
fn attend(step: &Step, layer: usize, value: f64) -> candle_core::Result<Tensor> {
    let (tokens, device) = (step.positions().elem_count(), step.positions().device());
    let zeros = Tensor::zeros((tokens, 1, 8), DType::F32, device)?;
    step.attend(layer, &zeros, &zeros, &(&zeros + value)?, &AttentionOptions::new(1.))
}

/// Two layers and one block, which a sequence has filled with 777 and given back.
fn used_cache(device: &Device) -> Result<PagedKvCache> {
    let mut cache = PagedKvCache::new(CacheConfig::gqa(2, 1, 8).num_blocks(1), DType::F32, device)?;
    let earlier = cache.add_sequence();
    let step = cache.begin_step(&[(earlier, 16)])?;
    (0..2).try_for_each(|layer| attend(&step, layer, 777.).map(drop))?;
    step.commit();
    cache.free(earlier)?;
    Ok(cache)
}

on_each_device! {
    own_gpu:

    fn a_layer_that_was_left_out_is_an_error_until_it_is_cut_off(device) {
        let mut cache = used_cache(device)?;
        let seq = cache.add_sequence();
        for layers in [2, 1] {
            let step = cache.begin_step(&[(seq, 2)])?;
            (0..layers).try_for_each(|layer| attend(&step, layer, 1.).map(drop))?;
            step.commit();
        }
        let fork = cache.fork(seq)?;
        cache.free(seq)?;
        for (len, is_whole) in [(4, false), (3, false), (2, true)] {
            cache.truncate(fork, len)?;
            let step = cache.begin_step(&[(fork, 1)])?;
            assert_eq!(values(&attend(&step, 0, 1.)?)?, [1.; 8]);
            match is_whole {
                true => assert_eq!(values(&attend(&step, 1, 1.)?)?, [1.; 8]),
                false => assert_error(attend(&step, 1, 1.), &["committed without layer 1"]),
            }
        }
    }

    fn so_it_is_in_a_graph(device) {
        let mut cache = used_cache(device)?;
        let mut graphs = DecodeGraphs::new(|step| attend(step, 0, 1.).and_then(|_| attend(step, 1, 1.)));
        let seq = cache.add_sequence();
        for _ in 0..2 {
            assert_eq!(values(&graphs.step(&mut cache, &[(seq, &[1])])?)?, [1.; 8]);
        }
        cache.begin_step(&[(seq, 1)])?.commit();
        assert_error(graphs.step(&mut cache, &[(seq, &[1])]), &["committed without layer 0"]);
    }

    fn and_in_a_prefix_that_another_sequence_offers(device) {
        let mut cache = PagedKvCache::new(CacheConfig::gqa(2, 1, 8).num_blocks(2), DType::F32, device)?;
        let (first, _) = cache.add_sequence_with_prefix(&[5; 17], b"");
        let step = cache.begin_token_step(&[(first, &[5; 16])])?;
        attend(&step, 0, 1.)?;
        step.commit();
        let (second, held) = cache.add_sequence_with_prefix(&[5; 17], b"");
        assert_eq!(held, 16);
        assert_error(attend(&cache.begin_token_step(&[(second, &[5])])?, 1, 1.), &["without layer 1"]);
    }

    fn a_layer_is_read_only_once_the_step_has_stored_in_it(device) {
        let (mut cache, options) = (used_cache(device)?, AttentionOptions::new(1.));
        let (seq, q) = (cache.add_sequence(), filled(0., &[1, 1, 8], DType::F32, device)?);
        assert_error(cache.begin_step(&[(seq, 1)])?.attend_stored(1, &q, &options), &["stored nothing in layer 1"]);

        let mut cache = PagedKvCache::new(CacheConfig::mla(1, 4, 4).num_blocks(1), DType::F32, device)?;
        let seq = cache.add_sequence();
        assert_error(cache.begin_step(&[(seq, 1)])?.attend_latent(0, &q, &options), &["stored nothing in layer 0"]);
    }

    fn a_recurrent_state_that_was_left_out_is_an_error(device) {
        let layout = CacheConfig::gqa(1, 1, 8).states(vec![vec![4]; 2]).num_blocks(4);
        let mut cache = PagedKvCache::new(layout, DType::F32, device)?;
        let seq = cache.add_sequence();
        let step = cache.begin_step(&[(seq, 1)])?;
        step.states(0)?;
        step.commit();
        let step = cache.begin_step(&[(seq, 1)])?;
        step.states(0)?;
        assert_error(step.states(1), &["without recurrent state 1"]);
    }
}
