//! A paged attention problem: shuffled pages in a pool of NaN, with poison in unused table entries.

use super::views::BAD_INDEX;
use super::*;
use anyhow::Context;
use candle_fused::paged::{self, PagedBatch};
use candle_fused::{AttentionOptions, KernelTier, reference};
use rand::seq::SliceRandom;

pub const FP8_SCALES: [f32; 2] = [0.7, 3.];

/// Sinks from far below the scores to far above them, and slopes of ALiBi's usual range.
pub fn biased(
    options: AttentionOptions,
    heads: usize,
    [sinks, alibi]: [bool; 2],
    device: &Device,
) -> candle_core::Result<AttentionOptions> {
    let scores = (0..heads).map(|head| [5f32, f32::NEG_INFINITY, 2., 12., -3.][head % 5]);
    let scores = Tensor::from_iter(scores.map(half::bf16::from_f32), device)?;
    let slopes = (1..=heads).map(|head| (-8. * head as f32 / heads as f32).exp2());
    let slopes = Tensor::from_iter(slopes, device)?;
    Ok(options.sinks(sinks.then_some(scores)).alibi(alibi.then_some(slopes)))
}

#[derive(Clone, Debug)]
pub struct PagedCase {
    /// Each sequence's queries and context length.
    pub lens: Vec<(usize, usize)>,
    pub heads: (usize, usize),
    pub dims: (usize, usize),
    /// Whether V is the leading columns of K.
    pub latent: bool,
    pub block_size: usize,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub sinks: bool,
    pub alibi: bool,
    pub dtype: DType,
    pub cache_dtype: Option<DType>,
    pub index_dtype: DType,
    pub view: View,
    /// What the pool holds where there is no token.
    pub unused: f32,
}

impl PagedCase {
    pub fn new(lens: &[(usize, usize)]) -> Self {
        Self {
            lens: lens.to_vec(),
            heads: (8, 2),
            dims: (128, 128),
            latent: false,
            block_size: 16,
            window: None,
            soft_cap: None,
            sinks: false,
            alibi: false,
            dtype: DType::BF16,
            cache_dtype: None,
            index_dtype: DType::U32,
            view: View::Fresh,
            unused: f32::NAN,
        }
    }

    pub fn latent(lens: &[(usize, usize)], heads: usize) -> Self {
        Self {
            heads: (heads, 1),
            dims: (576, 512),
            latent: true,
            block_size: 64,
            ..Self::new(lens)
        }
    }

    /// Query, keys, values, tables, lengths and query starts, on the CPU.
    pub fn inputs(&self) -> Result<Vec<Tensor>> {
        let (mut random, size) = (Random::new(self.lens.len() as u64), self.block_size);
        let pages: Vec<usize> = self.lens.iter().map(|(_, len)| len.div_ceil(size)).collect();
        let (blocks, width) =
            (pages.iter().sum::<usize>() + 2, pages.iter().max().map_or(1, |most| most + 1));
        let mut order: Vec<usize> = (0..blocks).collect();
        order.shuffle(&mut random.0);

        let mut tables = vec![BAD_INDEX; self.lens.len() * width];
        let mut in_use = vec![0u8; blocks * size];
        for (row, &(queries, len)) in tables.chunks_mut(width).zip(&self.lens) {
            // An engine may have freed the pages that have left the window.
            let first = self.window.map_or(0, |window| (len + 1).saturating_sub(queries + window));
            let own = order.split_off(order.len() - len.div_ceil(size));
            for key in first..len {
                row[key / size] = own[key / size] as i64;
                in_use[own[key / size] * size + key % size] = 1;
            }
        }
        let mut cache = |dim| -> Result<Tensor> {
            let shape = [blocks, size, self.heads.1, dim];
            let in_use =
                Tensor::from_slice(&in_use, (blocks, size, 1, 1), CPU)?.broadcast_as(&shape)?;
            let unused = Tensor::full(self.unused, &shape, CPU)?;
            let pool = in_use.where_cond(&random.tensor(&shape, 1., DType::F32)?, &unused)?;
            Ok(pool.to_dtype(self.cache_dtype.unwrap_or(self.dtype))?)
        };
        let (keys, values) =
            (cache(self.dims.0)?, cache(if self.latent { 1 } else { self.dims.1 })?);

        let ends = self
            .lens
            .iter()
            .scan(0, |end, (queries, _)| Some(std::mem::replace(end, *end + queries) + queries));
        let starts: Vec<usize> = [0].into_iter().chain(ends).collect();
        let lens: Vec<usize> = self.lens.iter().map(|&(_, len)| len).collect();
        Ok(vec![
            random.tensor(&[starts[lens.len()], self.heads.0, self.dims.0], 2., self.dtype)?,
            keys,
            values,
            indices(&tables, self.index_dtype)?.reshape((lens.len(), width))?,
            indices(&lens, self.index_dtype)?,
            indices(&starts, self.index_dtype)?,
        ])
    }

    pub fn placed(&self, inputs: &[Tensor], device: &Device) -> Result<Vec<Tensor>> {
        inputs.iter().map(|input| self.view.place(input, device)).collect()
    }

    /// Without a tier, runs the reference.
    pub fn run(&self, inputs: &[Tensor], tier: Option<KernelTier>) -> candle_core::Result<Tensor> {
        let [query, keys, values, tables, lens, starts] = inputs else { panic!("six inputs") };
        let values = if self.latent { keys.narrow(3, 0, self.dims.1)? } else { values.clone() };
        let mut batch = PagedBatch::new(tables, lens);
        // The f64 run has no FP8 cache to scale, and so scales what it has in its place.
        let (mut keys, mut values) = (keys.clone(), values);
        match (self.cache_dtype, keys.dtype()) {
            (_, DType::F8E4M3) => batch = batch.cache_scales(FP8_SCALES),
            (Some(DType::F8E4M3), _) => {
                (keys, values) =
                    ((keys * f64::from(FP8_SCALES[0]))?, (values * f64::from(FP8_SCALES[1]))?)
            }
            _ => {}
        }
        if self.lens.iter().any(|&(queries, _)| queries != 1) {
            batch = batch.query_starts(starts);
        }
        let options = AttentionOptions::new((self.dims.0 as f32).powf(-0.5));
        let options = options.sliding_window(self.window).soft_cap(self.soft_cap);
        let options = biased(options, self.heads.0, [self.sinks, self.alibi], query.device())?;
        match tier {
            Some(tier) => {
                paged::paged_attention_with(query, &keys, &values, &batch, &options.max_tier(tier))
            }
            None => reference::paged_attention_with(query, &keys, &values, &batch, &options),
        }
    }

    /// Checks every family of kernels against f64.
    pub fn check(&self, device: &Device) -> Result<()> {
        let inputs = self.inputs()?;
        let plain = self.run(&inputs, None)?;
        let exact = self.run(&inputs.iter().map(exact).collect::<Result<Vec<_>>>()?, None)?;
        let placed = self.placed(&inputs, device)?;
        for &tier in tiers(device) {
            poison(device)?;
            let got = self.run(&placed, Some(tier))?;
            ensure_close(&got, &plain, &exact).with_context(|| format!("{tier:?}: {self:?}"))?;
        }
        Ok(())
    }
}

pub fn tiers(device: &Device) -> &'static [KernelTier] {
    let all = &[KernelTier::General, KernelTier::Mma, KernelTier::Hopper];
    if device.is_cuda() { all } else { &all[..1] }
}
