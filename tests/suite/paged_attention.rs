//! Paged attention. On CUDA each case runs on every family of kernels.

use crate::support::paged_case::{PagedCase, biased, tiers};
use crate::support::*;
use candle_fused::paged::{PagedBatch, paged_attention, paged_attention_with};
use candle_fused::{AttentionOptions, KernelTier, Workspace};
use proptest::{collection::vec, option, prelude::*, sample::select};

const DECODE: &[(usize, usize)] = &[(1, 1), (1, 17), (1, 300), (1, 64)];
const MIXED: &[(usize, usize)] = &[(1, 130), (70, 70), (0, 9), (3, 200), (45, 301), (1, 1)];

/// With zero queries and `V[j] = j`, a query's result is the mean position that it sees.
fn mean_positions(
    device: &Device,
    queries: usize,
    keys: usize,
    window: Option<usize>,
) -> Result<Vec<f64>> {
    let cache = Tensor::arange(0f32, 128., CPU)?.reshape((8, 16, 1, 1))?.repeat((1, 1, 1, 64))?;
    let cache = cache.to_dtype(DType::F16)?.to_device(device)?;
    let query = Tensor::zeros((queries, 1, 64), DType::F16, device)?;
    let tables = Tensor::arange(0u32, 8, device)?.unsqueeze(0)?;
    let (lens, starts) =
        (Tensor::new(&[keys as u32], device)?, Tensor::new(&[0, queries as u32], device)?);
    let batch = PagedBatch::new(&tables, &lens).query_starts(&starts);
    let run = |&tier| {
        let options = AttentionOptions::new(1.).sliding_window(window).max_tier(tier);
        values(&paged_attention_with(&query, &cache, &cache, &batch, &options)?.narrow(2, 63, 1)?)
    };
    let results = tiers(device).iter().map(run).collect::<Result<Vec<_>>>()?;
    assert!(results.iter().all(|result| *result == results[0]));
    Ok(results[0].clone())
}

on_each_device! {
    fn decode_and_mixed_batches_in_every_dtype(device) {
        for (dtype, index_dtype) in DTYPES.into_iter().zip(INDEX_DTYPES) {
            for lens in [DECODE, MIXED] {
                PagedCase { dtype, index_dtype, ..PagedCase::new(lens) }.check(device)?;
            }
        }
    }

    fn a_cache_of_another_dtype(device) {
        for (dtype, cache) in [(DType::F32, DType::F16), (DType::BF16, DType::F16), (DType::F16, DType::F32)] {
            PagedCase { dtype, cache_dtype: Some(cache), ..PagedCase::new(MIXED) }.check(device)?;
        }
    }

    fn an_fp8_cache(device) {
        let fp8 = |case| PagedCase { cache_dtype: Some(DType::F8E4M3), ..case };
        for (i, dim) in [8, 32, 64, 96, 128, 192, 256, 512].into_iter().enumerate() {
            let (dtype, heads) = ([DType::BF16, DType::F16][i % 2], (4, 2));
            fp8(PagedCase { dims: (dim, dim), dtype, heads, ..PagedCase::new(&[(1, 1500), (70, 280), (3, 17)]) }).check(device)?;
        }
        fp8(PagedCase { dims: (192, 128), window: Some(100), soft_cap: Some(3.), sinks: true, ..PagedCase::new(MIXED) }).check(device)?;
        fp8(PagedCase { heads: (32, 8), ..PagedCase::new(&[(1, 500); 20]) }).check(device)?;
        fp8(PagedCase { heads: (32, 8), ..PagedCase::new(&[(600, 640)]) }).check(device)?;
        fp8(PagedCase { dtype: DType::F32, ..PagedCase::new(MIXED) }).check(device)?;
        VIEWS.into_iter().try_for_each(|view| fp8(PagedCase { view, dims: (64, 64), ..PagedCase::new(MIXED) }).check(device))?;
        for (heads, dtype) in [(16, DType::BF16), (128, DType::F16)] {
            fp8(PagedCase { dtype, ..PagedCase::latent(&[(1, 700), (1, 0), (1, 65)], heads) }).check(device)?;
            fp8(PagedCase { dtype, ..PagedCase::latent(&[(12, 200)], heads) }).check(device)?;
        }
    }

    fn sinks_and_alibi(device) {
        for (sinks, alibi) in [(true, false), (false, true), (true, true)] {
            let cases = [PagedCase::new(MIXED), PagedCase::new(&[(1, 3000), (1, 0), (2, 900)]), PagedCase::latent(&[(1, 700)], 16), PagedCase::latent(&[(1, 700)], 40)];
            cases.into_iter().try_for_each(|case| PagedCase { sinks, alibi, ..case }.check(device))?;
            PagedCase { sinks, alibi, window: Some(50), soft_cap: Some(4.), dims: (64, 64), dtype: DType::F16, ..PagedCase::new(MIXED) }.check(device)?;
            PagedCase { sinks, alibi, dims: (512, 512), heads: (2, 1), ..PagedCase::new(&[(1, 900), (40, 90)]) }.check(device)?;
        }
    }

    fn every_view(device) {
        for view in VIEWS {
            PagedCase { view, dims: (64, 64), ..PagedCase::new(MIXED) }.check(device)?;
            PagedCase { view, dims: (64, 64), ..PagedCase::new(&[(1, 40)]) }.check(device)?;
        }
    }

    fn head_ratios(device) {
        for heads in [(28, 4), (40, 8), (9, 3), (2, 2), (16, 1), (17, 1), (71, 1)] {
            PagedCase { heads, dims: (64, 64), ..PagedCase::new(&[(1, 200), (33, 90)]) }.check(device)?;
        }
    }

    fn head_sizes_around_every_kernel(device) {
        let square = [1, 7, 32, 64, 72, 80, 96, 104, 128, 136, 192, 256, 264, 392, 512, 520].map(|dim| (dim, dim));
        for (i, dims) in square.into_iter().chain([(192, 128), (144, 64), (200, 128), (64, 256), (512, 64), (576, 512)]).enumerate() {
            for soft_cap in [None, Some(3.)] {
                let dtype = [DType::F16, DType::BF16][(i + usize::from(soft_cap.is_some())) % 2];
                PagedCase { dims, dtype, soft_cap, heads: (4, 2), ..PagedCase::new(&[(1, 150), (70, 280)]) }.check(device)?;
            }
        }
    }

    fn block_sizes(device) {
        for block_size in [1, 3, 16, 17, 32, 48, 64, 1000] {
            PagedCase { block_size, ..PagedCase::new(MIXED) }.check(device)?;
        }
    }

    fn query_lengths_around_every_tile(device) {
        // With groups of 4, a sequence is short up to 16 queries, and tiles end at 4, 32 and 48.
        for (queries, dim) in [4, 5, 16, 17, 32, 33, 48, 49].into_iter().flat_map(|n| [(n, 64), (n, 128)]) {
            PagedCase { dims: (dim, dim), ..PagedCase::new(&[(queries, 129), (queries, queries)]) }.check(device)?;
        }
    }

    fn context_lengths_around_every_tile(device) {
        let lens = [15, 16, 17, 63, 64, 65, 127, 128, 129, 383, 384, 385, 513];
        PagedCase::new(&lens.map(|len| (1, len))).check(device)?;
        PagedCase::new(&lens.map(|len| (len.min(20), len))).check(device)?;
        lens.iter().try_for_each(|&len| PagedCase::new(&[(1, len)]).check(device))?;
    }

    fn more_tiles_than_the_gpu_holds_at_once(device) {
        let case = PagedCase { heads: (32, 8), ..PagedCase::new(&[(600, 640), (1, 50), (330, 330)]) };
        case.check(device)?;
        PagedCase { dims: (64, 64), window: Some(200), ..case }.check(device)?;
        // A persistent block goes through enough of these to use each of its buffers again.
        PagedCase { heads: (16, 16), dims: (64, 64), ..PagedCase::new(&[(65, 65); 36]) }.check(device)?;
    }

    fn empty_and_long_contexts_share_a_split_batch(device) {
        let case = PagedCase::new(&[(1, 0), (1, 1), (1, 8192)]);
        case.check(device)?;
        let result = case.run(&case.placed(&case.inputs()?, device)?, Some(KernelTier::Hopper))?;
        assert!(values(&result.get(0)?)?.iter().all(|&x| x == 0.));
        PagedCase::new(&[(40, 0), (40, 7), (3, 2)]).check(device)?;
    }

    fn split_contexts_anywhere_in_a_wide_batch(device) {
        for seqs in [70, 1024, 1025] {
            let lens: Vec<_> = (0..seqs).map(|i| (1, if i % (seqs / 2 - 1) == 3 { 6000 } else { 1 + i % 5 })).collect();
            PagedCase { heads: (2, 1), dims: (32, 32), ..PagedCase::new(&lens) }.check(device)?;
        }
    }

    fn many_short_sequences_beside_a_prompt(device) {
        let lens = Vec::from_iter((0..70).map(|i| match i { 9 => (1, 2600), 30 => (200, 260), _ => (1, i * 37 % 150) }));
        for dim in [64, 128] {
            PagedCase { heads: (16, 8), dims: (dim, dim), ..PagedCase::new(&lens) }.check(device)?;
        }
    }

    fn a_context_of_131072_tokens(device) {
        PagedCase { heads: (2, 1), dims: (32, 32), ..PagedCase::new(&[(1, 131_072)]) }.check(device)?;
        PagedCase { heads: (2, 1), dims: (16, 16), ..PagedCase::new(&[(33, 131_072)]) }.check(device)?;
    }

    fn more_rows_than_a_grid_has_in_y(device) {
        PagedCase { heads: (64, 64), dims: (8, 8), block_size: 2, ..PagedCase::new(&[(1, 3); 1024]) }.check(device)?;
        PagedCase { heads: (1, 1), dims: (8, 8), ..PagedCase::new(&[(64, 64), (65, 65)].repeat(520)) }.check(device)?;
    }

    fn sliding_windows(device) {
        for window in [1, 4, 100, 256] {
            let decode = [255, 256, 257, 258, 2000].map(|len| (1, len));
            PagedCase { window: Some(window), ..PagedCase::new(&decode) }.check(device)?;
            let prefill = [(255, 255), (256, 256), (257, 257), (258, 258), (40, 700)];
            PagedCase { window: Some(window), heads: (2, 1), ..PagedCase::new(&prefill) }.check(device)?;
        }
        // These start at keys 16, 17 and 32, so that runs of keys do and don't cross a page's edge.
        for block_size in [16, 48, 64] {
            let lens = [(40, 355), (40, 356), (40, 371)];
            PagedCase { window: Some(300), block_size, ..PagedCase::new(&lens) }.check(device)?;
        }
    }

    fn latent_attention(device) {
        for (heads, dtype) in [(1, DType::F32), (16, DType::F16), (20, DType::BF16), (128, DType::BF16)] {
            PagedCase { dtype, ..PagedCase::latent(&[(1, 700), (1, 65), (1, 0)], heads) }.check(device)?;
            PagedCase { dtype, ..PagedCase::latent(&[(2, 300), (3, 64), (1, 5)], heads) }.check(device)?;
        }
        let chunked = PagedCase::latent(&[(40, 200), (1, 90)], 16);
        chunked.check(device)?;
        PagedCase { block_size: 7, window: Some(70), soft_cap: Some(4.), ..chunked.clone() }.check(device)?;
        PagedCase { dims: (320, 256), ..chunked.clone() }.check(device)?;
        PagedCase { dims: (512, 448), view: View::Padded, ..chunked }.check(device)?;
    }

    fn latent_contexts_around_every_tile(device) {
        let lens = [1, 16, 17, 32, 33, 63, 161, 400].map(|len| (1, len));
        for (heads, soft_cap) in [(16, None), (5, Some(4.)), (17, None)] {
            PagedCase { soft_cap, block_size: 16, ..PagedCase::latent(&lens, heads) }.check(device)?;
        }
        // Many sequences are cut into few parts each, which merge in whole rows.
        let few_parts = PagedCase::latent(&[(1, 130), (1, 1), (1, 200)].repeat(12), 3);
        few_parts.check(device)?;
        PagedCase { dims: (320, 264), dtype: DType::F32, ..few_parts }.check(device)?;
    }

    fn drawn_batches(device) {
        let lens = vec((prop_oneof![Just(1usize), 0..60usize], 0..300usize), 1..5);
        let shape = (1..6usize, 1..4usize, select(&[8usize, 20, 64, 96, 128][..]), 1..40usize);
        let options = (option::of(1..200usize), option::of(Just(5f32)), select(&DTYPES[..]), select(&VIEWS[..]));
        for_all(60, (lens, shape, options), |(lens, (group, kv_heads, dim, block_size), (window, soft_cap, dtype, view))| {
            let lens: Vec<_> = lens.into_iter().map(|(queries, past)| (queries, queries + past)).collect();
            let heads = (group * kv_heads, kv_heads);
            PagedCase { heads, dims: (dim, dim), block_size, window, soft_cap, dtype, view, ..PagedCase::new(&lens) }.check(device)
        })?;
    }

    fn queries_are_aligned_to_the_end(device) {
        assert_eq!(mean_positions(device, 2, 5, None)?, [1.5, 2.]);
        assert_eq!(mean_positions(device, 1, 10, Some(4))?, [7.5]);
        assert_eq!(mean_positions(device, 100, 110, Some(4))?[..2], [8.5, 9.5]);
    }

    fn unused_memory_changes_no_bit(device) {
        for case in [PagedCase::new(&[(1, 17)]), PagedCase::new(&[(17, 17)]), PagedCase::latent(&[(1, 17)], 16)] {
            let zeroed = PagedCase { unused: 0., ..case.clone() };
            for &tier in tiers(device) {
                let run = |case: &PagedCase| bits(&case.run(&case.placed(&case.inputs()?, device)?, Some(tier))?);
                assert_eq!(run(&case)?, run(&zeroed)?);
            }
        }
    }

    fn an_index_out_of_range_spoils_its_own_sequence(device) {
        let cases = [1, 40].map(|n| PagedCase::new(&[(n, 50), (n, 400), (n, 60)]));
        let fp8 = cases.clone().map(|case| PagedCase { cache_dtype: Some(DType::F8E4M3), ..case });
        for case in cases.into_iter().chain(fp8).chain([16, 20].map(|heads| PagedCase::latent(&[(1, 50), (1, 400), (1, 60)], heads))) {
            let good = PagedCase { index_dtype: DType::I64, ..case.clone() }.inputs()?;
            let width = good[3].dim(1)?;
            for (input, at, bad) in [(3, width + 1, 9999), (3, width, -1), (4, 1, 9999), (4, 1, -5), (4, 1, 1 << 32)] {
                let (mut inputs, mut entries) = (good.clone(), good[input].flatten_all()?.to_vec1::<i64>()?);
                entries[at] = bad;
                inputs[input] = Tensor::from_vec(entries, good[input].shape(), CPU)?;
                for &tier in tiers(device) {
                    let result = case.run(&case.placed(&inputs, device)?, Some(tier));
                    if device.is_cpu() {
                        assert_error(result, &[["block_tables[1, ", "context_lens[1]"][input - 3], &bad.to_string()]);
                        continue;
                    }
                    let result = values(&result?)?;
                    let mut thirds = result.chunks(result.len() / 3).zip([false, true, false]);
                    assert!(thirds.all(|(rows, spoilt)| rows.iter().all(|x| x.is_nan() == spoilt)), "{tier:?}");
                }
            }
        }
    }

    fn bad_query_starts_stay_in_bounds(device) {
        let case = PagedCase::new(&[(30, 50), (30, 50), (30, 50)]);
        for starts in [[0, 60, 30, 90], [5, 30, 60, 90], [0, 30, 60, 80], [0, -4, 1 << 30, 1000]] {
            let mut inputs = case.inputs()?;
            inputs[5] = indices(&starts, DType::I32)?;
            for &tier in tiers(device) {
                let result = case.run(&case.placed(&inputs, device)?, Some(tier));
                match device {
                    Device::Cpu => assert_error(result, &["query_starts", "a rise from 0 to 90"]),
                    _ => assert_eq!((result?.dims3()?, device.synchronize()?), ((90, 8, 128), ())),
                }
            }
        }
    }

    fn any_finite_scale(device) {
        let case = PagedCase::new(DECODE);
        for scale in [0., -0.1, 3.] {
            let fused = |x: &[Tensor]| Ok(vec![paged_attention(&x[0], &x[1], &x[2], &x[3], &x[4], scale)?]);
            let plain = |x: &[Tensor]| Ok(vec![candle_fused::reference::paged_attention(&x[0], &x[1], &x[2], &x[3], &x[4], scale)?]);
            compare(device, View::Fresh, &case.inputs()?, fused, plain)?;
        }
    }

    fn gradients_flow(device) {
        let case = PagedCase { dims: (4, 6), dtype: DType::F32, unused: 0., block_size: 4, ..PagedCase::new(&[(3, 9), (1, 5)]) };
        ensure_gradients(device, &case.inputs()?, |x| Ok(vec![case.run(x, Some(KernelTier::Hopper))?]))?;
    }

    fn a_workspace_is_reused(device) {
        let workspace = Workspace::new();
        let mut sizes = Vec::new();
        for len in [300, 4000, 300, 2000] {
            let case = PagedCase::new(&[(1, len)]);
            let x = case.placed(&case.inputs()?, device)?;
            let batch = PagedBatch::new(&x[3], &x[4]).workspace(&workspace);
            let got = paged_attention_with(&x[0], &x[1], &x[2], &batch, &AttentionOptions::new(0.1))?;
            assert_eq!(bits(&got)?, bits(&paged_attention(&x[0], &x[1], &x[2], &x[3], &x[4], 0.1)?)?);
            sizes.push(workspace.bytes());
        }
        assert!(sizes[1..] == [sizes[1]; 3] && (sizes[0] < sizes[1]) == device.is_cuda(), "{sizes:?}");
    }

    fn bad_arguments_are_named(device) {
        let case = PagedCase::new(DECODE);
        let x = case.placed(&case.inputs()?, device)?;
        let with = |which: usize, tensor: Tensor| case.run(&[&x[..which], &[tensor], &x[which + 1..]].concat(), Some(KernelTier::Mma));
        assert_error(with(0, x[0].narrow(1, 0, 3)?), &["paged_attention", "heads is 3", "2 KV heads"]);
        assert_error(with(0, x[0].narrow(2, 0, 64)?), &["key_cache has shape", "64]"]);
        assert_error(with(2, x[2].to_dtype(DType::F32)?), &["value_cache has dtype f32"]);
        assert_error(with(3, x[3].narrow(0, 0, 2)?), &["block_tables has shape [2,"]);
        assert_error(with(4, x[4].to_dtype(DType::F32)?), &["context_lens", "u32, i32 or i64"]);
        assert_error(PagedCase { window: Some(0), ..case.clone() }.run(&x, None), &["sliding window is 0"]);
        assert_error(PagedCase { soft_cap: Some(-1.), ..case.clone() }.run(&x, None), &["soft cap is -1"]);
        assert_error(paged_attention(&x[0], &x[1], &x[2], &x[3], &x[4], f32::NAN), &["scale is NaN"]);
        let attend = |batch: PagedBatch| paged_attention_with(&x[0], &x[1], &x[2], &batch, &AttentionOptions::new(1.));
        let batch = PagedBatch::new(&x[3], &x[4]);
        assert_error(attend(batch.cache_scales([0., 1.])), &["the cache's scale is [0.0, 1.0]"]);
        assert_error(attend(batch.cache_scales([2., 1.])), &["not FP8"]);
        let of_three = |which| paged_attention_with(&x[0], &x[1], &x[2], &batch, &biased(AttentionOptions::new(1.), 3, which, device)?);
        assert_error(of_three([true, false]), &["sinks has shape [3], expected [8]"]);
        assert_error(of_three([false, true]), &["ALiBi slopes has shape [3]"]);
        let none = |tensor: &Tensor| tensor.narrow(0, 0, 0);
        assert_eq!(paged_attention(&none(&x[0])?, &x[1], &x[2], &none(&x[3])?, &none(&x[4])?, 1.)?.dims(), [0, 8, 128]);
    }
}
