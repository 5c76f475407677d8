//! Paged, dense and latent attention, on the shapes that `peers.py` times too.

use crate::bench::{Bench, OURS, Work};
use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_fused::paged::{PagedBatch, paged_attention_with};
use candle_fused::{AttentionOptions, KernelTier, Workspace, ops};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

const DTYPE: DType = DType::BF16;

#[derive(Clone, Copy)]
struct Paged {
    heads: usize,
    kv_heads: usize,
    key_dim: usize,
    /// Present if V is this many leading columns of K.
    latent_dim: Option<usize>,
    block_size: usize,
    prefill: bool,
    cache: DType,
    tier: KernelTier,
}

const DECODE: Paged = Paged {
    heads: 32,
    kv_heads: 8,
    key_dim: 128,
    latent_dim: None,
    block_size: 16,
    prefill: false,
    cache: DTYPE,
    tier: KernelTier::Hopper,
};
const PREFILL: Paged = Paged { prefill: true, ..DECODE };
const MLA: Paged =
    Paged { heads: 16, kv_heads: 1, key_dim: 576, latent_dim: Some(512), block_size: 64, ..DECODE };

impl Paged {
    fn time(&self, bench: &Bench, name: &str, lens: &[u32]) -> Result<()> {
        let name = format!("attention {name}");
        if !bench.wants(&name) {
            return Ok(());
        }
        let (device, keys) = (&bench.device, lens.iter().sum::<u32>() as usize);
        let (blocks, width) =
            (keys / self.block_size, *lens.iter().max().unwrap_or(&0) as usize / self.block_size);
        let mut order: Vec<u32> = (0..blocks as u32).collect();
        order.shuffle(&mut StdRng::seed_from_u64(0));
        let mut tables = vec![0; lens.len() * width];
        for (row, &len) in tables.chunks_mut(width).zip(lens) {
            row.iter_mut()
                .zip(order.drain(..len as usize / self.block_size))
                .for_each(|(entry, block)| *entry = block);
        }
        let (tables, context_lens) =
            (Tensor::from_vec(tables, (lens.len(), width), device)?, Tensor::new(lens, device)?);
        let starts =
            Tensor::from_iter((0..=lens.len()).map(|seq| lens[..seq].iter().sum::<u32>()), device)?;
        let workspace = Workspace::new();
        let batch = PagedBatch::new(&tables, &context_lens).workspace(&workspace);
        let batch = if self.prefill { batch.query_starts(&starts) } else { batch };

        let halves = if self.latent_dim.is_some() { 1 } else { 2 };
        let bytes = keys * halves * self.kv_heads * self.key_dim * self.cache.size_in_bytes();
        let pool = |_| -> Result<(Tensor, Tensor)> {
            let pool = bench.random(
                (blocks, halves, self.block_size, self.kv_heads, self.key_dim),
                self.cache,
            )?;
            let values = pool.get_on_dim(1, halves - 1)?.narrow(
                3,
                0,
                self.latent_dim.unwrap_or(self.key_dim),
            )?;
            Ok((pool.get_on_dim(1, 0)?, values))
        };
        let pools = (0..if self.prefill { 1 } else { bench.copies(bytes) })
            .map(pool)
            .collect::<Result<Vec<_>>>()?;
        let query = bench.random(
            (if self.prefill { keys } else { lens.len() }, self.heads, self.key_dim),
            DTYPE,
        )?;

        let work = match self.latent_dim {
            _ if self.prefill => Work::Flops(2 * query.elem_count() * lens[0] as usize),
            Some(value_dim) if self.heads > 64 => {
                Work::Flops(2 * keys * self.heads * (self.key_dim + value_dim))
            }
            _ => Work::Read(bytes),
        };
        let options = AttentionOptions::new((self.key_dim as f32).powf(-0.5)).max_tier(self.tier);
        bench.time(&name, OURS, work, |i| {
            let (keys, values) = &pools[i % pools.len()];
            paged_attention_with(&query, keys, values, &batch, &options)
        })?;
        Ok(())
    }
}

fn sdpa(
    bench: &Bench,
    name: &str,
    [batch, heads, kv_heads, len, key_dim, value_dim]: [usize; 6],
) -> Result<()> {
    let name = format!("attention {name}");
    if bench.wants(&name) {
        let random = |heads, dim| bench.random((batch, heads, len, dim), DTYPE);
        let (q, k, v) =
            (random(heads, key_dim)?, random(kv_heads, key_dim)?, random(kv_heads, value_dim)?);
        let work = Work::Flops(batch * heads * len * len * (key_dim + value_dim));
        bench.time(&name, OURS, work, |_| {
            ops::sdpa(&q, &k, &v, None, true, (key_dim as f32).powf(-0.5), 1.)
        })?;
    }
    Ok(())
}

/// With padding, the sequences have 16, 32, and so on up to all 512 tokens.
fn encoder_batch(bench: &Bench, padded: bool) -> Result<()> {
    let name = format!("attention encoder 32x512{}", if padded { " padded" } else { "" });
    if bench.wants(&name) {
        let shape @ (batch, heads, len, dim) = (32, 12, 512, 64);
        let (count, random) = (batch * heads * len * dim, || bench.random(shape, DTYPE));
        let copy = |_| Ok([random()?, random()?, random()?]);
        let inputs = (0..bench.copies(6 * count)).map(copy).collect::<Result<Vec<_>>>()?;
        let mask = (0..batch * len)
            .map(|at| if at % len < 16 * (at / len + 1) { 0. } else { f32::NEG_INFINITY });
        let mask =
            Tensor::from_iter(mask, &bench.device)?.to_dtype(DTYPE)?.reshape((batch, 1, 1, len))?;
        bench.time(&name, OURS, Work::Flops(4 * count * len), |i| {
            let [q, k, v] = &inputs[i % inputs.len()];
            ops::sdpa(q, k, v, padded.then_some(&mask), false, 0.125, 1.)
        })?;
    }
    Ok(())
}

/// An encoder's attention in f32, beside what a candle model would do without us.
fn encoder(bench: &Bench, shape @ [heads, len, dim]: [usize; 3]) -> Result<()> {
    let name = format!("attention sdpa {heads}x{len}x{dim}");
    if bench.wants(&name) {
        let random = || anyhow::Ok(bench.random(&shape, DType::F32)?.unsqueeze(0)?);
        let (q, k, v, scale) = (random()?, random()?, random()?, (dim as f32).powf(-0.5));
        let work = Work::Flops(4 * heads * len * len * dim);
        bench.time(&name, OURS, work, |_| ops::sdpa(&q, &k, &v, None, false, scale, 1.))?;
        bench.time(&name, "matmul and softmax", work, |_| {
            candle_nn::ops::softmax_last_dim(&(&q * f64::from(scale))?.matmul(&k.t()?)?)?.matmul(&v)
        })?;
    }
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    if bench.device.is_cpu() {
        [[12, 64, 32], [6, 1500, 64]].into_iter().try_for_each(|shape| encoder(bench, shape))?;
        DECODE.time(bench, "decode 4x1024", &[1024; 4])?;
        return PREFILL.time(bench, "prefill 1x256", &[256]);
    }
    for (batch, len) in [(64, 4096), (256, 1024), (8, 2048), (1, 32768), (1, 1024)] {
        DECODE.time(bench, &format!("decode {batch}x{len}"), &vec![len; batch])?;
    }
    DECODE.time(
        bench,
        "decode ragged 32768+63x512",
        &[&[512; 31][..], &[32768], &[512; 32]].concat(),
    )?;
    for key_dim in [64, 96, 256] {
        Paged { key_dim, ..DECODE }.time(
            bench,
            &format!("decode 64x4096 head {key_dim}"),
            &[4096; 64],
        )?;
    }
    let (wide, cache) = (Paged { heads: 16, kv_heads: 2, key_dim: 512, ..DECODE }, DType::F8E4M3);
    wide.time(bench, "decode 64x4096 head 512", &[4096; 64])?;
    Paged { cache, ..DECODE }.time(bench, "decode 64x4096 FP8", &[4096; 64])?;
    PREFILL.time(bench, "prefill 4x4096", &[4096; 4])?;
    Paged { cache, ..PREFILL }.time(bench, "prefill 4x4096 FP8", &[4096; 4])?;
    Paged { tier: KernelTier::Mma, ..PREFILL }.time(
        bench,
        "prefill 4x4096 mma.sync",
        &[4096; 4],
    )?;
    for key_dim in [64, 96, 256] {
        Paged { key_dim, ..PREFILL }.time(
            bench,
            &format!("prefill 4x4096 head {key_dim}"),
            &[4096; 4],
        )?;
    }
    Paged { prefill: true, ..wide }.time(bench, "prefill 4x4096 head 512", &[4096; 4])?;
    sdpa(bench, "sdpa 4x4096 head 256", [4, 16, 8, 4096, 256, 256])?;
    [false, true].into_iter().try_for_each(|padded| encoder_batch(bench, padded))?;
    sdpa(bench, "sdpa 4x4096", [4, 32, 8, 4096, 128, 128])?;
    sdpa(bench, "sdpa 1x4096 192/128", [1, 128, 128, 4096, 192, 128])?;
    MLA.time(bench, "mla 64x4096 16 heads", &[4096; 64])?;
    Paged { cache, ..MLA }.time(bench, "mla 64x4096 16 heads FP8", &[4096; 64])?;
    Paged { heads: 128, ..MLA }.time(bench, "mla 64x4096 128 heads", &[4096; 64])
}
