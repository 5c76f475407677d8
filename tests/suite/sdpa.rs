//! Dense attention. It shares its kernels with paged attention, whose tests cover their tilings.

use crate::support::{paged_case::biased, *};
use anyhow::Context;
use candle_fused::{ops, reference};
use proptest::{prelude::*, sample::select};

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    heads: (usize, usize),
    lens: (usize, usize),
    dims: (usize, usize),
    causal: bool,
    soft_cap: f32,
    /// Which of the mask's four dimensions are not broadcast.
    mask: Option<[bool; 4]>,
    dtype: DType,
    view: View,
}

const PLAIN: Case = Case {
    batch: 2,
    heads: (4, 2),
    lens: (70, 150),
    dims: (64, 64),
    causal: true,
    soft_cap: 1.,
    mask: None,
    dtype: DType::BF16,
    view: View::Fresh,
};

impl Case {
    fn inputs(&self) -> Result<Vec<Tensor>> {
        let (mut random, Self { batch, heads, lens, dims, dtype, .. }) = (Random::new(5), *self);
        let mut inputs = vec![
            random.tensor(&[batch, heads.0, lens.0, dims.0], 2., dtype)?,
            random.tensor(&[batch, heads.1, lens.1, dims.0], 1., dtype)?,
            random.tensor(&[batch, heads.1, lens.1, dims.1], 1., dtype)?,
        ];
        if let Some(kept) = self.mask {
            let sizes = [batch, heads.0, lens.0, lens.1].into_iter().zip(kept);
            let shape: Vec<usize> = sizes
                .skip_while(|&(_, kept)| !kept)
                .map(|(n, kept)| if kept { n } else { 1 })
                .collect();
            // The logarithm hides about half of the keys outright.
            let mask = random.tensor(&shape, 1., DType::F32)?.relu()?.log()?;
            inputs.push(if batch == 2 { mask.to_dtype(dtype)? } else { mask });
        }
        Ok(inputs)
    }

    fn fused(&self, x: &[Tensor]) -> candle_core::Result<Vec<Tensor>> {
        Ok(vec![ops::sdpa(
            &x[0],
            &x[1],
            &x[2],
            x.get(3),
            self.causal,
            self.scale(),
            self.soft_cap,
        )?])
    }

    fn scale(&self) -> f32 {
        (self.dims.0 as f32).powf(-0.5)
    }

    fn check(&self, device: &Device) -> Result<()> {
        self.check_on(&self.inputs()?, device)
    }

    fn check_on(&self, inputs: &[Tensor], device: &Device) -> Result<()> {
        let plain = |x: &[Tensor]| {
            Ok(vec![reference::sdpa(
                &x[0],
                &x[1],
                &x[2],
                x.get(3),
                self.causal,
                self.scale(),
                self.soft_cap,
            )?])
        };
        compare(device, self.view, inputs, |x| self.fused(x), plain)
            .with_context(|| format!("{self:?}"))
    }
}

on_each_device! {
    fn every_view_in_every_dtype(device) {
        for (dtype, view) in DTYPES.iter().flat_map(|&dtype| VIEWS.map(|view| (dtype, view))) {
            Case { dtype, view, ..PLAIN }.check(device)?;
            Case { dtype, view, lens: (1, 700), mask: Some([true; 4]), ..PLAIN }.check(device)?;
        }
    }

    fn keys_and_values_that_are_broadcast(device) {
        let x = PLAIN.inputs()?.iter().map(|x| View::Fresh.place(x, device)).collect::<Result<Vec<_>>>()?;
        for (which, dim) in [1, 2].into_iter().flat_map(|which| [0, 1, 2].map(|dim| (which, dim))) {
            let (mut view, mut copy) = (x.clone(), x.clone());
            view[which] = x[which].narrow(dim, 1, 1)?.broadcast_as(x[which].shape())?;
            copy[which] = view[which].force_contiguous()?;
            assert_eq!(bits(&PLAIN.fused(&view)?[0])?, bits(&PLAIN.fused(&copy)?[0])?);
        }
    }

    fn keys_and_values_of_different_sizes(device) {
        for (dims, queries) in [(128, 128), (192, 128), (576, 512), (256, 256), (512, 512)].into_iter().flat_map(|d| [(d, 1), (d, 140)]) {
            for (causal, mask) in [(true, None), (false, None), (false, Some([false, false, true, true]))] {
                Case { dims, lens: (queries, 300), heads: (2, 2), causal, mask, ..PLAIN }.check(device)?;
            }
        }
    }

    fn scores_that_drift_far_from_zero(device) {
        // From one tile of keys to the next they rise or fall, slowly or by more than f32's exponent holds.
        for (dim, (first, last)) in [64, 128].into_iter().flat_map(|dim| [(-40., 40.), (40., -40.), (-900., -600.), (0., 900.)].map(|ends| (dim, ends))) {
            let case = Case { batch: 1, heads: (1, 1), lens: (70, 700), dims: (dim, dim), dtype: DType::F16, ..PLAIN };
            let mut x = case.inputs()?;
            let ramp = Tensor::arange(0f32, 700., CPU)?.affine((last - first) / 700., first)?.reshape((1, 1, 700, 1))?;
            x[0] = x[0].slice_scatter(&filled(1. / f64::from(case.scale()), &[1, 1, 70, 1], case.dtype, CPU)?, 3, 0)?;
            x[1] = x[1].slice_scatter(&ramp.to_dtype(case.dtype)?, 3, 0)?;
            case.check_on(&x, device)?;
        }
    }

    fn drawn_problems(device) {
        let shape = (1..4usize, 1..5usize, 1..3usize, (1..90usize, 1..200usize), select(&[5usize, 32, 128][..]));
        let options = (any::<(bool, Option<[bool; 4]>)>(), select(&[1f32, 4.][..]), select(&DTYPES[..]), select(&VIEWS[..]));
        for_all(70, (shape, options), |((batch, group, kv_heads, lens, dim), ((causal, mask), soft_cap, dtype, view))| {
            let heads = (group * kv_heads, kv_heads);
            Case { batch, heads, lens, dims: (dim, dim), causal, soft_cap, mask, dtype, view }.check(device)
        })?;
    }

    fn padding_masks(device) {
        for (i, (dim, queries)) in [64, 128, 256, 512].into_iter().flat_map(|dim| [(dim, 1), (dim, 200)]).enumerate() {
            let case = Case { batch: 4, heads: (2, 1), lens: (queries, 400), dims: (dim, dim), causal: false, ..PLAIN };
            let hidden = [f32::NEG_INFINITY, f32::MIN, -1e4][i % 3];
            let rows = [0..400, 0..128, 0..301, 270..400].map(|kept| (0..400).map(move |key| if kept.contains(&key) { 0. } else { hidden }));
            let mask = Tensor::from_iter(rows.into_iter().flatten(), CPU)?.reshape((4, 1, 1, 400))?;
            case.check_on(&[case.inputs()?, vec![mask]].concat(), device)?;
            Case { mask: Some([true, false, false, true]), soft_cap: 4., causal: true, ..case }.check(device)?;
        }
    }

    fn a_u8_mask_hides_the_keys_at_its_zeros(device) {
        let masks = [[true, false, false, true], [false, false, true, true], [true; 4]];
        for ((mask, queries), dtype) in masks.into_iter().flat_map(|mask| [(mask, 1), (mask, 140)]).flat_map(|both| DTYPES.map(|dtype| (both, dtype))) {
            let case = Case { mask: Some(mask), lens: (queries, 300), causal: false, dtype, ..PLAIN };
            let x = case.inputs()?.iter().map(|x| View::Fresh.place(x, device)).collect::<Result<Vec<_>>>()?;
            let visible = x[3].gt(f64::NEG_INFINITY)?;
            let with = |mask: Tensor| [&x[..3], &[mask]].concat();
            let (boolean, additive) = (with((&visible * 200.)?), with(visible.to_dtype(DType::F32)?.log()?));
            assert_eq!(bits(&case.fused(&boolean)?[0])?, bits(&case.fused(&additive)?[0])?);
            let [boolean, additive] = [boolean, additive].map(|x| reference::sdpa(&x[0], &x[1], &x[2], x.get(3), false, 0.1, 1.));
            assert_eq!(bits(&boolean?)?, bits(&additive?)?);
        }
    }

    fn windows_sinks_and_alibi_on_both_sides(device) {
        for (causal, lens, window) in [(false, (300, 300), Some(70)), (false, (2, 900), Some(400)), (false, (90, 40), Some(9)), (false, (70, 150), None), (true, (70, 400), Some(70))] {
            let case = Case { lens, mask: Some([false, false, true, true]), ..PLAIN };
            let options = &candle_fused::AttentionOptions::new(0.1).sliding_window(window);
            for operands in [3, 4] {
                let [fused, plain] = [ops::sdpa_with, reference::sdpa_with].map(|sdpa| move |x: &[Tensor]| {
                    let options = biased(options.clone(), 4, [true; 2], x[0].device())?;
                    Ok(vec![sdpa(&x[0], &x[1], &x[2], x.get(3), causal, &options)?])
                });
                compare(device, View::Fresh, &case.inputs()?[..operands], fused, plain).with_context(|| format!("{lens:?}"))?;
            }
        }
    }

    fn nothing_to_attend_from_or_to(device) {
        for case in [Case { batch: 0, ..PLAIN }, Case { lens: (0, 5), ..PLAIN }, Case { lens: (70, 0), ..PLAIN }, Case { lens: (1, 0), ..PLAIN }] {
            case.check(device)?;
        }
    }

    fn rows_that_are_wholly_masked(device) {
        for (dtype, queries) in DTYPES.iter().flat_map(|&dtype| [(dtype, 1), (dtype, 70)]) {
            let case = Case { dtype, lens: (queries, 512), causal: false, ..PLAIN };
            let mut x = case.inputs()?.iter().map(|x| View::Fresh.place(x, device)).collect::<Result<Vec<_>>>()?;
            x.push(filled(f64::NEG_INFINITY, &[1], dtype, device)?);
            assert!(values(&case.fused(&x)?[0])?.iter().all(|&y| y == 0.));
            // The lowest finite number, which transformers masks with, leaves every key equal.
            (x[2], x[3]) = (x[2].ones_like()?, filled(f32::MIN.into(), &[1], DType::F32, device)?);
            assert!(values(&case.fused(&x)?[0])?.iter().all(|&y| (y - 1.).abs() < 1e-6));
        }
    }

    fn a_slice_of_candles_kv_cache(device) {
        let case = Case { lens: (1, 150), ..PLAIN };
        let x = case.inputs()?.iter().map(|x| View::Fresh.place(x, device)).collect::<Result<Vec<_>>>()?;
        let (k, v) = candle_nn::kv_cache::KvCache::new(2, 512).append(&x[1], &x[2])?;
        assert!(!k.is_contiguous());
        assert_eq!(bits(&case.fused(&[x[0].clone(), k, v])?[0])?, bits(&case.fused(&x)?[0])?);
    }

    fn gradients_flow(device) {
        let case = Case { lens: (3, 5), dims: (4, 6), soft_cap: 3., dtype: DType::F32, ..PLAIN };
        let inputs = [case.inputs()?, vec![Random::new(1).tensor(&[3, 5], 1., DType::F32)?]].concat();
        ensure_gradients(device, &inputs, |x| case.fused(x))?;
    }

    fn bad_arguments_are_named(device) {
        let of = |dims: &[usize]| filled(1., dims, DType::F32, device).unwrap();
        let (q, k) = (of(&[1, 4, 3, 8]), of(&[1, 2, 5, 8]));
        assert_error(ops::sdpa(&q, &k, &of(&[1, 2, 6, 8]), None, true, 1., 1.), &["sdpa", "v has shape [1, 2, 6, 8]"]);
        assert_error(ops::sdpa(&q, &k, &k, Some(&of(&[3, 4])), true, 1., 1.), &["mask", "[1, 4, 3, 5]"]);
        assert_error(ops::sdpa(&q, &k, &k, None, true, 1., 0.), &["soft cap is 0"]);
        assert_error(ops::sdpa(&q.get(0)?, &k, &k, None, true, 1., 1.), &["[batch, heads, seq, dim]"]);
    }
}

/// The reference is the other tests' oracle, so it is checked against the textbook form.
#[test]
fn the_reference_is_the_textbook_formula() -> Result<()> {
    let case = Case { lens: (5, 7), causal: false, soft_cap: 2., dtype: DType::F64, ..PLAIN };
    let (x, mask) = (case.inputs()?, Random::new(1).tensor(&[4, 5, 7], 1., DType::F64)?);
    let repeated = |kv: &Tensor| Tensor::stack(&[kv, kv], 2)?.flatten(1, 2)?.contiguous();
    let scores =
        ((x[0].matmul(&repeated(&x[1])?.t()?)? / 16.)?.tanh()? * 2.)?.broadcast_add(&mask)?;
    let want = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&repeated(&x[2])?)?;
    ensure_close(
        &reference::sdpa(&x[0], &x[1], &x[2], Some(&mask), false, 0.125, 2.)?,
        &want,
        &want,
    )
}

#[test]
fn sinks_and_alibi_are_the_textbook_formulas() -> Result<()> {
    let (zeros, v) = (
        Tensor::zeros((1, 1, 3, 1), DType::F64, CPU)?,
        Tensor::new(&[[[[7f64], [14.], [28.]]]], CPU)?,
    );
    let options = candle_fused::AttentionOptions::new(1.)
        .sinks(Tensor::new(&[0f64], CPU)?)
        .alibi(Tensor::new(&[2f64.ln()], CPU)?);
    let got = reference::sdpa_with(&zeros, &zeros, &v, None, false, &options)?;
    // Each step away halves a key's weight, and the sink weighs 1.
    let want = Tensor::new(&[[[[21f64 / 2.75], [31.5 / 3.], [36.75 / 2.75]]]], CPU)?;
    ensure_close(&got, &want, &want)
}

on_each_device! {
    fn packed_sequences_are_one_masked_sequence(device) {
        use candle_fused::{AttentionOptions, PackedSequences};
        let lens = [3, 0, 1, 70, 17, 130, 0, 411];
        let owners = Vec::from_iter(lens.iter().enumerate().flat_map(|(seq, &len)| vec![seq; len]));
        let cases = [(None, DType::BF16, View::Fresh), (Some(40), DType::F16, View::Padded), (Some(1), DType::F16, View::Misaligned), (Some(20), DType::F32, View::Transposed)];
        for ((window, dtype, view), causal) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
            let (mut random, tokens) = (Random::new(1), owners.len());
            let inputs = [(4, 64), (2, 64), (2, 56)].map(|(heads, dim)| random.tensor(&[tokens, heads, dim], 1.5, dtype).unwrap());
            let sees = |a: usize, b: usize| owners[a] == owners[b] && a.abs_diff(b) < window.unwrap_or(tokens) && (b <= a || !causal);
            let masked = |x: &[Tensor]| {
                let mask = (0..tokens * tokens).map(|at| if sees(at / tokens, at % tokens) { 0. } else { f32::NEG_INFINITY });
                let mask = Tensor::from_iter(mask, x[0].device())?.reshape((tokens, tokens))?;
                let [q, k, v] = [0, 1, 2].map(|i| x[i].transpose(0, 1)?.unsqueeze(0));
                Ok(vec![reference::sdpa(&q?, &k?, &v?, Some(&mask), false, 0.2, 1.)?.get(0)?.transpose(0, 1)?])
            };
            let (sequences, options) = (PackedSequences::new(&lens, device)?, AttentionOptions::new(0.2).sliding_window(window));
            let options = if causal { options.causal(true) } else { options };
            for packed in [ops::sdpa_packed, reference::sdpa_packed] {
                compare(device, view, &inputs, |x| Ok(vec![packed(&x[0], &x[1], &x[2], &sequences, &options)?]), masked).with_context(|| format!("{window:?}"))?;
            }
        }
        let (x, options) = (filled(1., &[3, 2, 8], DType::F32, device)?, AttentionOptions::new(1.));
        let attend = |x: &Tensor, lens: &[usize]| ops::sdpa_packed(x, x, x, &PackedSequences::new(lens, device)?, &options);
        assert_eq!(attend(&x.narrow(0, 0, 0)?, &[0])?.dims(), [0, 2, 8]);
        assert_error(attend(&x, &[2, 2]), &["sdpa_packed", "[3, 2, 8]", "[4, 2, 8]"]);
        assert_error(attend(&x, &[2, usize::MAX]), &["the number of tokens"]);
        assert_eq!(values(PackedSequences::new(&[2, 0, 3], device)?.positions())?, [0., 1., 0., 1., 2.]);
    }
}
