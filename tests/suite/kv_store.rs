//! Writing the cache.

use crate::support::*;
use candle_fused::paged::{reshape_and_cache, rope_and_cache};
use candle_fused::{RmsNorm, RopeConfig, RopeTable, ops, reference};
use proptest::{prelude::*, sample::select};
use rand::seq::SliceRandom;

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    heads: usize,
    dims: (usize, usize),
    block_size: usize,
    dtypes: (DType, DType),
    view: View,
}

const PLAIN: Case = Case {
    tokens: 7,
    heads: 3,
    dims: (64, 64),
    block_size: 4,
    dtypes: (DType::BF16, DType::BF16),
    view: View::Fresh,
};

impl Case {
    /// Two caches of noise, and shuffled slots.
    fn pool(&self, random: &mut Random) -> Result<[Tensor; 3]> {
        let blocks = self.tokens / self.block_size + 2;
        let mut slots: Vec<usize> = (0..blocks * self.block_size).collect();
        slots.shuffle(&mut random.0);
        let mut cache =
            |dim| random.tensor(&[blocks, self.block_size, self.heads, dim], 1., self.dtypes.1);
        Ok([
            cache(self.dims.0)?,
            cache(self.dims.1)?,
            indices(&slots[..self.tokens], INDEX_DTYPES[self.tokens % 3])?,
        ])
    }

    fn check_store(&self, device: &Device) -> Result<()> {
        let mut random = Random::new(3);
        let [keys, values, slots] = self.pool(&mut random)?;
        let mut new = |dim| random.tensor(&[self.tokens, self.heads, dim], 1., self.dtypes.0);
        let host = [new(self.dims.0)?, new(self.dims.1)?, keys, values, slots];
        let x = host
            .iter()
            .map(|tensor| self.view.place(tensor, device))
            .collect::<Result<Vec<_>>>()?;
        reshape_and_cache(&x[0], &x[1], &x[2], &x[3], &x[4])?;
        reference::reshape_and_cache(&host[0], &host[1], &host[2], &host[3], &host[4])?;
        anyhow::ensure!(
            bits(&x[2])? == bits(&host[2])? && bits(&x[3])? == bits(&host[3])?,
            "{self:?}"
        );
        Ok(())
    }

    /// The one launch must give the very bits of the two that it replaces, which have their own tests.
    fn check_packed(&self, device: &Device, normed: bool) -> Result<()> {
        let (mut random, dim, kv_heads) = (Random::new(4), self.dims.0, self.heads);
        let pool = Case { dims: (dim, dim), ..*self }.pool(&mut random)?;
        let place = |tensor: &Tensor| self.view.place(tensor, device);
        let qkv = place(&random.tensor(&[self.tokens, 5 * kv_heads, dim], 1., self.dtypes.0)?)?;
        let norm = RmsNorm::new(place(&random.tensor(&[dim], 1., self.dtypes.0)?)?, 1e-6);
        let norms = normed.then_some((&norm, &norm));
        let rope = RopeTable::new(&RopeConfig::new(dim / 2 * 2, 1e4), self.tokens + 1, device)?;
        let positions = place(&Tensor::arange(0, self.tokens as u32, CPU)?)?;
        let (fused, apart) = (
            pool.each_ref().map(|t| place(t).unwrap()),
            pool.each_ref().map(|t| place(t).unwrap()),
        );
        let fused_q =
            rope_and_cache(&qkv, norms, &rope, &positions, &fused[0], &fused[1], &fused[2])?;

        let part = |start, len| qkv.narrow(1, start * kv_heads, len * kv_heads);
        let (q, k) = match norms {
            Some(norms) => ops::qk_norm_rope(&part(0, 3)?, &part(3, 1)?, norms, &rope, &positions)?,
            None => ops::qk_rope(&part(0, 3)?, &part(3, 1)?, &rope, &positions)?,
        };
        reshape_and_cache(&k, &part(4, 1)?, &apart[0], &apart[1], &apart[2])?;
        for (got, want) in [(&fused_q, &q), (&fused[0], &apart[0]), (&fused[1], &apart[1])] {
            anyhow::ensure!(got.dims() == want.dims() && bits(got)? == bits(want)?, "{self:?}");
        }
        Ok(())
    }
}

/// Two zeroed caches of 8 slots with one head of 8, in one storage.
fn small_pool(dtype: DType, device: &Device) -> Result<(Tensor, Tensor)> {
    let pool = Tensor::zeros((2, 2, 4, 1, 8), dtype, device)?;
    Ok((pool.get(0)?, pool.get(1)?))
}

fn first_column(cache: &Tensor) -> Result<Vec<f64>> {
    Ok(values(cache)?.into_iter().step_by(8).collect())
}

on_each_device! {
    fn every_view_and_pair_of_dtypes(device) {
        for dtypes in DTYPES.iter().flat_map(|&from| DTYPES.map(|to| (from, to))) {
            for (view, tokens) in VIEWS.into_iter().flat_map(|view| [(view, 7), (view, 1)]) {
                let case = Case { tokens, dtypes, view, ..PLAIN };
                case.check_store(device)?;
                case.check_packed(device, tokens > 1)?;
            }
        }
    }

    fn drawn_shapes_views_and_dtypes(device) {
        let dim = || prop_oneof![2..40usize, select(&[32usize, 80, 96, 192, 256, 576][..])];
        let dtypes = (select(&DTYPES[..]), select(&DTYPES[..]));
        let cases = (prop_oneof![0..20usize, Just(200)], 1..6usize, (dim(), dim()), 1..20usize, dtypes, select(&VIEWS[..]));
        for_all(80, cases, |(tokens, heads, dims, block_size, dtypes, view)| {
            let case = Case { tokens, heads, dims, block_size, dtypes, view };
            case.check_store(device)?;
            case.check_packed(device, heads % 2 == 0)
        })?;
    }

    fn more_tokens_than_a_grid_has_in_y(device) {
        let case = Case { tokens: 65_537, heads: 1, dims: (16, 8), ..PLAIN };
        case.check_store(device)?;
        case.check_packed(device, true)?;
    }

    fn padding_is_skipped(device) {
        let new = filled(1., &[3, 1, 8], DType::F16, device)?;
        for dtype in INDEX_DTYPES {
            let (keys, values) = small_pool(DType::F16, device)?;
            reshape_and_cache(&new, &new, &keys, &values, &indices(&[5, -1, -1], dtype)?.to_device(device)?)?;
            assert_eq!([first_column(&keys)?, first_column(&values)?], [[0., 0., 0., 0., 0., 1., 0., 0.]; 2]);
        }
    }

    fn a_slot_out_of_range_is_never_written(device) {
        let new = filled(1., &[2, 1, 8], DType::F16, device)?;
        for bad in [8, 2_147_480_000, (1 << 32) + 1] {
            let (keys, values) = small_pool(DType::F16, device)?;
            let result = reshape_and_cache(&new, &new, &keys, &values, &Tensor::new(&[0i64, bad], device)?);
            let mut want = [0.; 8];
            match device {
                Device::Cpu => assert_error(result, &["slot_mapping[1]", "0..8"]),
                _ => want[0] = result.map(|()| 1.)?,
            }
            assert_eq!([first_column(&keys)?, first_column(&values)?], [want; 2]);
        }
    }

    fn an_f16_cache_saturates(device) {
        for dtype in [DType::BF16, DType::F32] {
            let (keys, values) = small_pool(DType::F16, device)?;
            let column = Tensor::new(&[1e5, -1e5, f32::INFINITY, f32::NAN], CPU)?.to_dtype(dtype)?;
            let new = column.reshape((4, 1, 1))?.repeat((1, 1, 8))?.to_device(device)?;
            reshape_and_cache(&new, &new, &keys, &values, &Tensor::arange(0u32, 4, device)?)?;
            let stored = first_column(&values)?;
            assert!(stored[..3] == [65504., -65504., f64::INFINITY] && stored[3].is_nan(), "{stored:?}");
        }
    }

    fn bad_arguments_are_named(device) {
        let (keys, values) = small_pool(DType::F32, device)?;
        let (new, slot) = (filled(1., &[1, 1, 8], DType::F32, device)?, Tensor::new(&[1u32], device)?);
        let aliased = values.get(0)?.narrow(0, 0, 1)?;
        assert_error(reshape_and_cache(&new, &aliased, &keys, &values, &slot), &["shares its storage"]);
        let broadcast = keys.narrow(0, 0, 1)?.broadcast_as(keys.shape())?;
        assert_error(reshape_and_cache(&new, &new, &broadcast, &values, &slot), &["broadcast"]);
        let narrow = values.narrow(3, 0, 4)?;
        assert_error(reshape_and_cache(&new, &new, &keys, &narrow, &slot), &["value_cache", "[2, 4, 1, 8]"]);
        let variable = candle_core::Var::from_tensor(&new)?;
        assert_error(reshape_and_cache(&variable, &new, &keys, &values, &slot), &["gradients", "detach"]);
        let rope = RopeTable::new(&RopeConfig::new(8, 1e4), 4, device)?;
        assert_error(rope_and_cache(&new, None, &rope, &slot, &keys, &values, &slot), &["qkv has shape"]);
    }

    fn threads_that_share_a_pool_do_not_hang(device) {
        let caches = [(); 2].map(|()| Tensor::zeros((2, 4, 1, 8), DType::F32, device).unwrap());
        let (new, zero) = (filled(1., &[1, 1, 8], DType::F32, device)?, Tensor::new(&[0u32], device)?);
        let (table, len) = (zero.unsqueeze(0)?, zero.ones_like()?);
        device.synchronize()?;
        std::thread::scope(|scope| {
            for (keys, values) in [(0, 1), (1, 0), (0, 0)].map(|(k, v)| (&caches[k], &caches[v])) {
                scope.spawn(|| {
                    for _ in 0..200 {
                        reshape_and_cache(&new, &new, keys, values, &zero).unwrap();
                        candle_fused::paged::paged_attention(&new, keys, values, &table, &len, 1.).unwrap();
                    }
                    device.synchronize().unwrap();
                });
            }
        });
        assert_eq!(first_column(&caches[1])?[0], 1.);
    }
}

on_each_device! {
    fn fp8_rounds_to_nearest_even_and_saturates(device) {
        use candle_fused::paged::reshape_and_cache_scaled;
        for (view, dtype) in VIEWS.into_iter().zip(DTYPES.into_iter().cycle()) {
            let case = Case { view, dtypes: (dtype, DType::F8E4M3), ..PLAIN };
            case.check_store(device)?;
            Case { dims: (7, 40), ..case }.check_store(device)?;
            case.check_packed(device, true)?;
        }
        let x = [34f32, 38., 900., -1e9, f32::INFINITY, 0.001953125, 0.006, f32::NAN];
        let x = Tensor::new(&[[x]], device)?;
        let pool = Tensor::zeros((2, 1, 1, 1, 8), DType::F8E4M3, device)?;
        reshape_and_cache_scaled(&x, &x, &pool.get(0)?, &pool.get(1)?, &Tensor::new(&[0u32], device)?, [2., 0.5])?;
        let stored = values(&pool)?;
        assert_eq!(stored[..7], [16., 20., 448., -448., 448., 0., 0.00390625]);
        assert!(stored[8..10] == [64., 80.] && stored[7].is_nan());
    }
}
