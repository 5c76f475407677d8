//! QK-norm and RoPE from a table.

use crate::support::*;
use anyhow::Context;
use candle_fused::{RmsNorm, RopeConfig, RopeTable, ops, reference};
use proptest::{prelude::*, sample::select};
use rand::Rng;

const POSITIONS: usize = 300;

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    heads: (usize, usize),
    dims: (usize, usize),
    normed: bool,
    /// Zero for no RoPE.
    rotary: usize,
    interleaved: bool,
    trailing: bool,
}

const QWEN3: Case = Case {
    tokens: 5,
    heads: (8, 2),
    dims: (128, 128),
    normed: true,
    rotary: 128,
    interleaved: false,
    trailing: false,
};

macro_rules! run_with {
    ($module:ident, $case:expr) => {
        |x: &[Tensor]| {
            let norms = (
                &RmsNorm::new(x[2].clone(), 1e-6),
                &RmsNorm::new(x[3].clone(), 1e-5).with_unit_offset(),
            );
            let (q, k) = match ($case.normed, $case.table(x[0].device())?) {
                (true, Some(rope)) => $module::qk_norm_rope(&x[0], &x[1], norms, &rope, &x[4])?,
                (false, Some(rope)) => $module::qk_rope(&x[0], &x[1], &rope, &x[4])?,
                (_, None) => $module::qk_norm(&x[0], &x[1], norms)?,
            };
            Ok(vec![q, k])
        }
    };
}

impl Case {
    fn table(&self, device: &Device) -> candle_core::Result<Option<RopeTable>> {
        let mut config = RopeConfig::new(self.rotary, 1e4);
        config = if self.interleaved { config.interleaved() } else { config };
        config = if self.trailing { config.trailing() } else { config };
        (self.rotary > 0).then(|| RopeTable::new(&config, POSITIONS, device)).transpose()
    }

    fn inputs(&self, dtype: DType) -> Result<Vec<Tensor>> {
        let mut random = Random::new(self.tokens as u64);
        let positions: Vec<usize> =
            (0..self.tokens).map(|_| random.0.random_range(0..POSITIONS)).collect();
        Ok(vec![
            random.tensor(&[self.tokens, self.heads.0, self.dims.0], 2., dtype)?,
            random.tensor(&[self.tokens, self.heads.1, self.dims.1], 2., dtype)?,
            random.tensor(&[self.dims.0], 1., dtype)?,
            random.tensor(&[self.dims.1], 1., dtype)?,
            indices(&positions, INDEX_DTYPES[self.tokens % 3])?,
        ])
    }

    fn check(&self, device: &Device, dtype: DType, view: View) -> Result<()> {
        compare(
            device,
            view,
            &self.inputs(dtype)?,
            run_with!(ops, self),
            run_with!(reference, self),
        )
        .with_context(|| format!("{self:?} in {dtype:?}, {view:?}"))
    }
}

const FORMS: [Case; 3] = [QWEN3, Case { normed: false, ..QWEN3 }, Case { rotary: 0, ..QWEN3 }];

on_each_device! {
    fn every_view_in_every_dtype(device) {
        for (case, dtype) in FORMS.iter().flat_map(|case| DTYPES.map(|dtype| (case, dtype))) {
            for view in VIEWS {
                case.check(device, dtype, view)?;
                Case { tokens: 1, ..*case }.check(device, dtype, view)?;
            }
        }
        QWEN3.check(device, DType::F64, View::Padded)?;
    }

    fn head_counts_and_sizes(device) {
        // A lane's units run out at 512 columns in half precision, and at 256 in f32.
        for dim in [32, 80, 96, 192, 256, 264, 512, 528] {
            for (heads, dtype) in [(28, 4), (40, 8), (9, 3)].into_iter().zip(DTYPES) {
                Case { heads, dims: (dim, dim), rotary: dim, ..QWEN3 }.check(device, dtype, View::Fresh)?;
            }
        }
    }

    fn partial_rope_on_either_side(device) {
        for (interleaved, trailing) in [(false, false), (false, true), (true, false), (true, true)] {
            for view in [View::Fresh, View::Misaligned] {
                let case = Case { rotary: 64, interleaved, trailing, ..QWEN3 };
                case.check(device, DType::BF16, view)?;
                Case { dims: (192, 64), normed: false, ..case }.check(device, DType::F16, view)?;
            }
        }
    }

    fn drawn_shapes_views_and_dtypes(device) {
        let sizes = (prop_oneof![1..6usize, Just(200)], (1..10usize, 1..5usize), select(&[1usize, 8][..]), 0..6usize, (1..9usize, 1..9usize));
        let cases = (sizes, any::<[bool; 3]>(), select(&DTYPES[..]), select(&VIEWS[..]));
        for_all(150, cases, |((tokens, heads, unit, pairs, spare), [normed, interleaved, trailing], dtype, view)| {
            let rotary = 2 * unit * pairs;
            let dims = (rotary + unit * spare.0, rotary + unit * spare.1);
            Case { tokens, heads, dims, normed, rotary, interleaved, trailing }.check(device, dtype, view)
        })?;
    }

    fn no_tokens_and_very_many(device) {
        for case in FORMS {
            Case { tokens: 0, ..case }.check(device, DType::BF16, View::Fresh)?;
            let many = Case { tokens: 65_537, heads: (2, 1), dims: (16, 16), rotary: case.rotary / 8, ..case };
            many.check(device, DType::BF16, View::Fresh)?;
        }
    }

    fn gradients_flow(device) {
        let case = Case { dims: (12, 12), rotary: 8, ..QWEN3 };
        ensure_gradients(device, &case.inputs(DType::F32)?, run_with!(ops, case))?;
    }

    fn only_the_result_is_rounded_at_far_positions(device) {
        let rope = RopeTable::new(&RopeConfig::new(128, 1e4), 16_000, device)?;
        let unit = Tensor::cat(&[1., 0.].map(|x| filled(x, &[1, 1, 64], DType::BF16, device).unwrap()), 2)?;
        for position in [257u32, 15_962] {
            let (q, _) = ops::qk_rope(&unit, &unit, &rope, &Tensor::new(&[position], device)?)?;
            let angles = (0..64).map(|pair| f64::from(position) * 1e4f64.powf(-f64::from(pair) / 64.));
            let want = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
            assert_eq!(values(&q)?, want.map(|x| half::bf16::from_f32(x as f32).to_f64()).collect::<Vec<_>>());
        }
    }

    fn a_position_out_of_range_spoils_its_own_token(device) {
        let rope = RopeTable::new(&RopeConfig::new(16, 1e4), 10, device)?;
        let x = filled(1., &[2, 1, 16], DType::F16, device)?;
        for bad in [10, -1, 1 << 32] {
            let result = ops::qk_rope(&x, &x, &rope, &Tensor::new(&[0i64, bad], device)?);
            if device.is_cpu() {
                assert_error(result, &["qk_rope", "positions[1]", &bad.to_string(), "0..10"]);
            } else {
                let k = values(&result?.1)?;
                assert!(k[..16] == [1.; 16] && k[16..].iter().all(|x| x.is_nan()));
            }
        }
    }

    fn bad_arguments_are_named(device) {
        let rope = RopeTable::new(&RopeConfig::new(16, 1e4), 10, device)?;
        let of = |dims: &[usize], dtype| filled(1., dims, dtype, device).unwrap();
        let (x, positions) = (of(&[2, 1, 16], DType::F32), of(&[2], DType::U32));
        assert_error(ops::qk_rope(&x, &of(&[3, 1, 16], DType::F32), &rope, &positions), &["k has shape [3, 1, 16]"]);
        assert_error(ops::qk_rope(&x, &of(&[2, 1, 8], DType::F32), &rope, &positions), &["16 columns"]);
        assert_error(ops::qk_rope(&x, &x, &rope, &of(&[2], DType::F32)), &["positions", "u32, i32 or i64"]);
        assert_error(ops::qk_rope(&x, &x, &rope, &of(&[1], DType::U32)), &["positions has shape [1]"]);
        let norms = [16, 8].map(|dim| RmsNorm::new(of(&[dim], DType::F32), 1e-6));
        assert_error(ops::qk_norm(&x, &x, (&norms[0], &norms[1])), &["qk_norm", "k_norm's weight"]);
    }
}

on_each_device! {
    fn each_pair_turns_by_its_own_axis(device) {
        // Flux's axes, each with its own frequencies, then M-RoPE's sections and their interleaved form.
        let flux = Vec::from_iter([8, 28, 28].into_iter().zip(0..).flat_map(|(pairs, axis)| (0..pairs).map(move |i| (axis, f64::from(i) / f64::from(pairs)))));
        let shared = |axis_of: fn(usize) -> usize| Vec::from_iter((0..64).map(|pair| (axis_of(pair), pair as f64 / 64.)));
        for (which, pairs) in [flux, shared(|pair| pair / 22), shared(|pair| pair % 2)].into_iter().enumerate() {
            let (of_pairs, interleaved) = (Vec::from_iter(pairs.iter().map(|pair| pair.0)), which == 0);
            let table = |device| match interleaved {
                true => RopeTable::new(&RopeConfig::axes(&[16, 56, 56], 1e4).interleaved(), POSITIONS, device),
                false => RopeTable::new(&RopeConfig::new(128, 1e4), POSITIONS, device)?.with_axes(&of_pairs),
            };
            for (tokens, (dtype, view)) in [3, 200, 7].into_iter().cycle().zip(DTYPES.into_iter().cycle().zip(VIEWS)) {
                let (mut random, axes) = (Random::new(tokens as u64), of_pairs[63] + 1);
                let positions = Vec::from_iter((0..axes * tokens).map(|_| random.0.random_range(0..POSITIONS)));
                let angle = |at: usize| positions[pairs[at % 64].0 * tokens + at / 64] as f64 * 1e4f64.powf(-pairs[at % 64].1);
                let angles = Tensor::from_iter((0..tokens * 64).map(angle), CPU)?.reshape((tokens, 64))?;
                let inputs = [random.tensor(&[tokens, 5, 128], 1., dtype)?, indices(&positions, INDEX_DTYPES[which])?.reshape((axes, tokens))?];
                let by_hand = |x: &[Tensor]| {
                    let rope = if interleaved { candle_nn::rotary_emb::rope_i } else { candle_nn::rotary_emb::rope };
                    let by_head = x[0].to_dtype(DType::F64)?.transpose(0, 1)?.unsqueeze(0)?.contiguous()?;
                    Ok(vec![rope(&by_head, &angles.cos()?, &angles.sin()?)?.get(0)?.transpose(0, 1)?.to_dtype(x[0].dtype())?; 3])
                };
                let ours = |x: &[Tensor]| {
                    let (axial, own) = (table(device)?, RopeTable::from_angles(&angles.to_device(device)?, interleaved)?);
                    Ok(vec![
                        ops::qk_rope(&x[0], &x[0], &axial, &x[1])?.1,
                        reference::qk_rope(&x[0], &x[0], &axial, &x[1])?.0,
                        ops::qk_rope(&x[0], &x[0], &own, &Tensor::arange(0, tokens as u32, device)?)?.0,
                    ])
                };
                compare(device, view, &inputs, ours, by_hand).with_context(|| format!("table {which}, {dtype:?}, {view:?}"))?;
            }
        }
    }

    fn positions_on_axes_are_checked(device) {
        let plain = RopeTable::new(&RopeConfig::new(4, 10.), 8, device)?;
        let (rope, x) = (plain.clone().with_axes(&[1, 0])?, filled(1., &[2, 1, 4], DType::F32, device)?);
        let turn = |rope, positions: &Tensor| ops::qk_rope(&x, &x, rope, positions).map(|both| both.0);
        let (text, beyond) = (Tensor::new(&[3u32, 5], device)?, Tensor::new(&[[3u32, 5], [3, 8]], device)?);
        assert_eq!(bits(&turn(&rope, &text)?)?, bits(&turn(&plain, &text)?)?);
        match device.is_cpu() {
            true => assert_error(turn(&rope, &beyond), &["positions", "is 8"]),
            false => assert!(values(&turn(&rope, &beyond)?)?.iter().map(|y| y.is_nan()).eq([0, 0, 0, 0, 1, 0, 1, 0].map(|n| n == 1))),
        }
        assert_error(turn(&plain, &beyond), &["positions has shape [2, 2], expected [2]"]);
        assert_error(turn(&rope, &text.unsqueeze(0)?), &["expected [2, 2]"]);
        assert_error(plain.clone().with_axes(&[0]), &["the number of pairs is 1, expected 2"]);
        assert_error(RopeTable::new(&RopeConfig::axes(&[3, 5], 10.), 8, device), &["[3, 5]", "even"]);
        assert_error(RopeTable::from_angles(&x, false), &["[positions, dim / 2]"]);
    }
}
