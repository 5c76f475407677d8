//! Steps in which every sequence has up to eight new tokens. On CUDA those are a kernel of their own.

use crate::support::paged_case::{FP8_SCALES, biased};
use crate::support::*;
use anyhow::Context;
use candle_fused::{
    AttentionOptions, CacheConfig, PagedKvCache, RmsNorm, RopeConfig, RopeTable, SeqId, Step,
    reference,
};
use proptest::{prelude::*, sample::select};

/// Later steps read what earlier ones stored.
const STEPS: usize = 3;

#[derive(Clone, Debug)]
struct Case {
    /// The tokens that each sequence holds before the first step.
    lens: Vec<usize>,
    /// What each adds in a step. The last number holds for the other sequences too.
    counts: Vec<usize>,
    heads: (usize, usize),
    dim: usize,
    /// Without one, the steps go through `attend`.
    rope: Option<RopeConfig>,
    /// If there are norms, whether they scale by one plus their weights.
    norm_offset: Option<bool>,
    window: Option<usize>,
    soft_cap: Option<f32>,
    biased: bool,
    fp8: bool,
    block_size: usize,
    dtype: DType,
    view: View,
}

impl Case {
    fn new(lens: &[usize], heads: (usize, usize), dim: usize) -> Self {
        Self {
            lens: lens.to_vec(),
            counts: vec![1],
            heads,
            dim,
            rope: Some(RopeConfig::new(dim, 1e4)),
            norm_offset: Some(false),
            window: None,
            soft_cap: None,
            biased: false,
            fp8: false,
            block_size: 16,
            dtype: DType::BF16,
            view: View::Fresh,
        }
    }

    fn counts(&self) -> impl Iterator<Item = usize> {
        (0..self.lens.len()).map(|seq| self.counts[seq.min(self.counts.len() - 1)])
    }

    fn options(&self) -> AttentionOptions {
        let options = AttentionOptions::new((self.dim as f32).powf(-0.5));
        options.sliding_window(self.window).soft_cap(self.soft_cap)
    }

    fn split(&self, qkv: &Tensor) -> candle_core::Result<[Tensor; 3]> {
        let (heads, kv_heads) = self.heads;
        let part = |start, len| qkv.narrow(1, start, len);
        Ok([part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?])
    }

    fn norms(&self, inputs: &[Tensor]) -> Option<[RmsNorm; 2]> {
        self.norm_offset.map(|offset| {
            [&inputs[0], &inputs[1]].map(|weight| {
                let norm = RmsNorm::new(weight.clone(), 1e-6);
                if offset { norm.with_unit_offset() } else { norm }
            })
        })
    }

    fn table(&self, device: &Device) -> candle_core::Result<Option<RopeTable>> {
        let positions =
            self.lens.iter().max().unwrap_or(&0) + self.counts().max().unwrap_or(0) * STEPS;
        self.rope.as_ref().map(|rope| RopeTable::new(rope, positions, device)).transpose()
    }

    /// The two norms' weights, each step's packed heads, and the keys and values that are held.
    fn inputs(&self) -> Result<Vec<Tensor>> {
        let (mut random, (heads, kv_heads)) = (Random::new(self.dim as u64), self.heads);
        let step = [self.counts().sum(), heads + 2 * kv_heads, self.dim];
        let held = [self.lens.iter().sum::<usize>() + 1, kv_heads, self.dim];
        let shapes = [&[&step[2..]; 2][..], &[&step[..]; STEPS], &[&held[..]; 2]].concat();
        shapes.into_iter().map(|shape| random.tensor(shape, 1., self.dtype)).collect()
    }

    fn held(&self, inputs: &[Tensor], seq: usize) -> candle_core::Result<[Tensor; 2]> {
        let of = |all: &Tensor| all.narrow(0, self.lens[..seq].iter().sum(), self.lens[seq]);
        Ok([of(&inputs[2 + STEPS])?, of(&inputs[3 + STEPS])?])
    }

    fn fused(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let device = inputs[0].device();
        let blocks = self
            .lens
            .iter()
            .zip(self.counts())
            .map(|(len, count)| (len + count * STEPS).div_ceil(self.block_size))
            .sum();
        let config = CacheConfig::gqa(1, self.heads.1, self.dim).block_size(self.block_size);
        let layout = config.num_blocks(blocks).fp8_scales(vec![FP8_SCALES]);
        let mut cache =
            PagedKvCache::new(layout, if self.fp8 { DType::F8E4M3 } else { self.dtype }, device)?;
        let options = biased(self.options(), self.heads.0, [self.biased; 2], device)?;
        let fill = |cache: &mut PagedKvCache, seq: SeqId, [k, v]: [Tensor; 2]| {
            let step = cache.begin_step(&[(seq, k.dim(0)?)])?;
            step.attend(0, &k, &k, &v, &self.options().sliding_window(1))?;
            step.commit();
            anyhow::Ok(())
        };
        // Every slot holds NaN until it is written.
        let (spoiler, all) =
            (cache.add_sequence(), [blocks * self.block_size, self.heads.1, self.dim]);
        let nan = filled(f64::NAN, &all, self.dtype, device)?;
        fill(&mut cache, spoiler, [nan.clone(), nan])?;
        cache.free(spoiler)?;

        let batch: Vec<_> = self.counts().map(|count| (cache.add_sequence(), count)).collect();
        for (index, &(seq, _)) in batch.iter().enumerate().filter(|(i, _)| self.lens[*i] > 0) {
            fill(&mut cache, seq, self.held(inputs, index)?)?;
        }
        let (norms, table) = (self.norms(inputs), self.table(device)?);
        let attend = |step: &Step, qkv| match (&table, self.split(qkv)?) {
            (Some(table), _) => {
                step.attend_qkv(0, qkv, norms.as_ref().map(|[q, k]| (q, k)), table, &options)
            }
            (None, [q, k, v]) => step.attend(0, &q, &k, &v, &options),
        };
        let run = |qkv| {
            let step = cache.begin_step(&batch)?;
            let (result, again) = (attend(&step, qkv)?, attend(&step, qkv)?);
            anyhow::ensure!(bits(&result)? == bits(&again)?, "a second run differs");
            step.commit();
            Ok(result)
        };
        inputs[2..2 + STEPS].iter().map(run).collect()
    }

    /// What the cache gives back of keys (0) or values (1), as one block.
    fn stored(&self, heads: &Tensor, which: usize) -> candle_core::Result<Tensor> {
        if !self.fp8 {
            return heads.unsqueeze(0);
        }
        let (wide, scale) = (heads.to_dtype(self.dtype)?.to_dtype(DType::F32)?, FP8_SCALES[which]);
        let codes = (wide * f64::from(scale.recip()))?.to_dtype(DType::F8E4M3)?;
        (codes.to_dtype(DType::F32)?.to_dtype(DType::F64)? * f64::from(scale))?.unsqueeze(0)
    }

    fn plain(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (norms, table) = (self.norms(inputs), self.table(CPU)?);
        let mut contexts = (0..self.lens.len())
            .map(|seq| self.held(inputs, seq))
            .collect::<Result<Vec<_>, _>>()?;
        let run = |qkv| {
            let [q, k, v] = self.split(qkv)?;
            let lens = contexts.iter().map(|[keys, _]| keys.dims()[0]).zip(self.counts());
            let tokens = Vec::from_iter(lens.enumerate().flat_map(|(seq, (len, count))| {
                (len..len + count).map(move |at| (seq, at as u32))
            }));
            let positions = Tensor::from_iter(tokens.iter().map(|&(_, at)| at), CPU)?;
            let (q, k) = match (&table, &norms) {
                (Some(table), Some([a, b])) => {
                    reference::qk_norm_rope(&q, &k, (a, b), table, &positions)?
                }
                (Some(table), None) => reference::qk_rope(&q, &k, table, &positions)?,
                (None, _) => (q, k),
            };
            let one = |(token, (seq, _)): (usize, (usize, u32))| {
                let context: &mut [Tensor; 2] = &mut contexts[seq];
                for (held, new) in context.iter_mut().zip([&k, &v]) {
                    *held = Tensor::cat(&[&*held, &new.narrow(0, token, 1)?], 0)?;
                }
                let (table, len) =
                    (Tensor::new(&[[0u32]], CPU)?, Tensor::new(&[context[0].dim(0)? as u32], CPU)?);
                let (keys, values) = (self.stored(&context[0], 0)?, self.stored(&context[1], 1)?);
                let options = biased(self.options(), self.heads.0, [self.biased; 2], CPU)?;
                let batch = candle_fused::paged::PagedBatch::new(&table, &len);
                reference::paged_attention_with(
                    &q.narrow(0, token, 1)?,
                    &keys,
                    &values,
                    &batch,
                    &options,
                )
            };
            Ok(Tensor::cat(
                &tokens.into_iter().enumerate().map(one).collect::<Result<Vec<_>, _>>()?,
                0,
            )?)
        };
        inputs[2..2 + STEPS].iter().map(run).collect()
    }

    fn check(&self, device: &Device) -> Result<()> {
        let failed = candle_core::Error::msg;
        compare(
            device,
            self.view,
            &self.inputs()?,
            |x| self.fused(x).map_err(failed),
            |x| self.plain(x).map_err(failed),
        )
        .with_context(|| format!("{self:?}"))
    }
}

on_each_device! {
    fn the_new_key_at_every_place_in_its_tile_and_ring(device) {
        let lens: Vec<usize> = (0..18).chain([62, 126, 190, 254, 382]).collect();
        for dim in [64, 128] {
            Case::new(&lens, (4, 1), dim).check(device)?;
        }
    }

    fn several_new_keys_across_tiles_pages_and_parts(device) {
        for (lens, counts, heads, dim) in [
            (&[0, 9, 13, 60, 125][..], &[8, 8, 5, 7, 4][..], (4, 1), 128),
            (&[381], &[8], (8, 2), 128),
            (&[2300, 0], &[5, 3], (6, 2), 64),
            (&[11, 900, 30], &[2, 1, 3], (16, 1), 256),
            (&[700, 3, 1500, 0], &[1], (8, 2), 96),
        ] {
            let case = Case { counts: counts.into(), ..Case::new(lens, heads, dim) };
            case.check(device)?;
            Case { fp8: true, biased: true, rope: None, window: Some(500), ..case }.check(device)?;
        }
    }

    fn split_contexts_merge_themselves(device) {
        for (lens, heads, dim) in [(&[382][..], (8, 2), 128), (&[7000], (2, 1), 64), (&[900, 0, 2500, 30], (14, 2), 96), (&[800], (16, 1), 256)] {
            Case::new(lens, heads, dim).check(device)?;
        }
        Case { window: Some(500), soft_cap: Some(3.), ..Case::new(&[1300, 498], (6, 3), 64) }.check(device)?;
    }

    fn many_sequences_take_small_blocks(device) {
        let lens = Vec::from_iter((0..70).map(|i| if i == 9 { 2600 } else { i * 37 % 150 }));
        for (dim, counts, fp8) in [(128, vec![1], false), (64, vec![1, 8, 3], false), (128, vec![2, 1], true), (64, vec![1], true)] {
            Case { counts, fp8, ..Case::new(&lens, (16, 8), dim) }.check(device)?;
        }
    }

    fn fp8_caches_sinks_and_alibi(device) {
        for (i, dim) in [16, 40, 64, 96, 128, 256, 512].into_iter().enumerate() {
            let case = Case { dtype: [DType::BF16, DType::F16][i % 2], ..Case::new(&[0, 15, 16, 1100], (6, 2), dim) };
            Case { fp8: true, ..case.clone() }.check(device)?;
            Case { fp8: true, biased: true, rope: None, lens: vec![900], ..case.clone() }.check(device)?;
            Case { biased: true, ..case }.check(device)?;
        }
    }

    fn long_prefills_into_an_fp8_cache_beside_short_ones(device) {
        let among_many = [vec![1; 33], vec![256, 3, 40, 1]].concat();
        for (lens, counts, dim, block_size, dtype) in [
            (vec![0], vec![257], 128, 16, DType::BF16),
            (vec![5; 37], among_many, 64, 16, DType::F16),
            (vec![70, 0, 300], vec![17, 260, 2], 48, 7, DType::BF16),
        ] {
            Case { counts, block_size, dtype, fp8: true, biased: dim == 48, ..Case::new(&lens, (8, 2), dim) }.check(device)?;
        }
    }

    fn an_fp8_cache_holds_twice_the_tokens_and_forks(device) {
        let config = CacheConfig::gqa(1, 1, 64).memory_budget(1 << 16);
        let [half, mut cache] = [DType::F16, DType::F8E4M3].map(|dtype| PagedKvCache::new(config.clone(), dtype, device).unwrap());
        assert_eq!(cache.usage().total_blocks, 2 * half.usage().total_blocks);
        let mean_with = |cache: &mut PagedKvCache, seq, value| {
            let (step, v) = (cache.begin_step(&[(seq, 1)])?, filled(value, &[1, 1, 64], DType::F16, device)?);
            let y = step.attend(0, &v.zeros_like()?, &v, &v, &AttentionOptions::new(1.))?;
            step.commit();
            anyhow::Ok(values(&y)?[0])
        };
        let seq = cache.add_sequence();
        assert_eq!(mean_with(&mut cache, seq, 1e4)?, 448.);
        let branch = cache.fork(seq)?;
        assert_eq!([mean_with(&mut cache, branch, 2.1)?, mean_with(&mut cache, seq, -448.)?], [225., 0.]);
        for (scales, cause) in [(vec![], "FP8 scales is 0"), (vec![[1., f32::NAN]], "NaN")] {
            assert_error(PagedKvCache::new(config.clone().fp8_scales(scales), DType::F8E4M3, device), &[cause]);
        }
    }

    fn drawn_steps(device) {
        let shapes = (prop::collection::vec(prop_oneof![0..40usize, 0..500usize], 1..4), select(&[1usize, 2, 3, 7, 14, 15, 16, 17][..]), 1..3usize, select(&[16usize, 40, 64, 80, 96, 128, 160, 256][..]));
        let rotation = (0..5usize, any::<bool>(), prop::option::of(any::<bool>()));
        let options = (prop::option::of(select(&[1usize, 16, 70][..])), prop::option::weighted(0.2, Just(2f32)), select(&[1usize, 5, 16, 64][..]));
        let storage = (select(&[DType::F16, DType::BF16][..]), prop_oneof![3 => Just(View::Fresh), 1 => select(&VIEWS[..])]);
        let counts = prop_oneof![Just(vec![1]), prop::collection::vec(1..9usize, 3)];
        for_all(60, (counts, shapes, rotation, options, storage), |(counts, (lens, group, kv_heads, dim), (span, interleaved, norm_offset), (window, soft_cap, block_size), (dtype, view))| {
            let (whole, part) = (RopeConfig::new(dim, 1e4), RopeConfig::new(16, 1e4));
            let rope = [None, Some(whole.clone()), Some(whole), Some(part.clone()), Some(part.trailing())][span].clone();
            let rope = rope.map(|rope| if interleaved { rope.interleaved() } else { rope });
            Case { lens, counts, heads: (group * kv_heads, kv_heads), dim, rope, norm_offset, window, soft_cap, biased: false, fp8: false, block_size, dtype, view }.check(device)
        })?;
    }

    fn a_position_past_the_table_spoils_its_own_sequence(device) {
        let mut cache = PagedKvCache::new(CacheConfig::gqa(1, 1, 64).num_blocks(2), DType::F16, device)?;
        let (old, new) = (cache.add_sequence(), cache.add_sequence());
        let (rope, options) = (RopeTable::new(&RopeConfig::new(64, 1e4), 1, device)?, AttentionOptions::new(1.));
        let qkv = filled(1., &[2, 3, 64], DType::F16, device)?;
        let step = cache.begin_step(&[(old, 1)])?;
        step.attend_qkv(0, &qkv.narrow(0, 0, 1)?, None, &rope, &options)?;
        step.commit();
        let result = cache.begin_step(&[(old, 1), (new, 1)])?.attend_qkv(0, &qkv, None, &rope, &options);
        if device.is_cpu() {
            assert_error(result, &["positions[0] is 1"]);
        } else {
            let result = values(&result?)?;
            assert!(result[..64].iter().all(|x| x.is_nan()) && result[64..] == [1.; 64]);
        }
    }
}
