//! Offsets past 32 bits. These take up to 18 GB of GPU memory.

use crate::support::paged_case::tiers;
use crate::support::*;
use candle_fused::paged::{PagedBatch, paged_attention_with, reshape_and_cache};
use candle_fused::{AttentionOptions, RmsNorm, ops};

#[test]
fn cuda_reaches_the_far_end_of_a_pool() -> Result<()> {
    let _gpu = share_gpu();
    let device = &Device::new_cuda(0)?;
    let [keys, cached_values] =
        [(); 2].map(|()| Tensor::zeros((262_145, 16, 8, 128), DType::BF16, device));
    let (keys, cached_values) = (keys?, cached_values?);
    for (block, queries) in [(131_072u32, 1), (262_144, 1), (262_144, 80)] {
        let token =
            Random::new(block.into()).tensor(&[1, 8, 128], 1., DType::BF16)?.to_device(device)?;
        let (page, slots) = (token.broadcast_as((16, 8, 128))?, 16 * block..16 * (block + 1));
        let slots = Tensor::from_iter(slots, device)?;
        reshape_and_cache(&page, &page, &keys, &cached_values, &slots)?;
        // Hopper fetches the first 32 keys in boxes, and the last by itself.
        let (table, len) = (Tensor::new(&[[block; 3]], device)?, Tensor::new(&[33u32], device)?);
        let starts = Tensor::new(&[0, queries as u32], device)?;
        let batch = PagedBatch::new(&table, &len).query_starts(&starts);
        for &tier in tiers(device) {
            let options = AttentionOptions::new(0.1).max_tier(tier);
            let query = token.broadcast_as((queries, 8, 128))?;
            let result = paged_attention_with(&query, &keys, &cached_values, &batch, &options)?;
            assert_eq!(values(&result.get(queries - 1)?)?, values(&token)?, "{tier:?}");
        }
    }
    Ok(())
}

#[test]
fn cuda_reaches_the_last_row_past_two_billion_elements() -> Result<()> {
    let _gpu = share_gpu();
    let device = &Device::new_cuda(0)?;
    let (rows, width) = (131_073, 16_384);
    let row = Random::new(1).tensor(&[1, width], 1., DType::BF16)?.to_device(device)?;
    // candle's own kernels index in 32 bits, so ours makes the input, and copies read the output.
    let x = ops::silu(&row.broadcast_as((rows, width))?)?;
    let last = |all: &Tensor| values(&all.narrow(0, all.dim(0)? - 1, 1)?.force_contiguous()?);
    let norm = RmsNorm::new(row.get(0)?, 1e-5);
    let angles = row.narrow(1, 0, width / 2)?;
    let checks: [Op; 6] = [
        &ops::softmax_last_dim,
        &|x| norm.forward(x),
        &|x| Ok(ops::add_rms_norm(x, x, &norm)?.1),
        &|x| ops::silu_mul(x, x),
        &|x| candle_fused::rotary_emb::rope(&x.reshape(((), 1, 1, width))?, &angles, &angles),
        &|x| Ok(ops::qk_norm(&x.unsqueeze(1)?, &x.unsqueeze(1)?, (&norm, &norm))?.1),
    ];
    for op in checks {
        assert_eq!(last(&op(&x)?)?, last(&op(&ops::silu(&row)?)?)?);
    }
    assert!((last(&ops::softmax_last_dim(&x)?)?.iter().sum::<f64>() - 1.).abs() < 1e-3);
    Ok(())
}
