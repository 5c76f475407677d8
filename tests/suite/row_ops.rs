//! The ops that work along the last dimension, all put through the same cases.

use crate::support::*;
use anyhow::Context;
use candle_fused::{LayerNorm, RmsNorm, ops, reference, rotary_emb};
use proptest::{collection::vec, prelude::*, sample::select};

type Run = fn(&[Tensor]) -> candle_core::Result<Vec<Tensor>>;

#[derive(Clone, Copy, Debug)]
struct Op {
    name: &'static str,
    /// The inputs' shapes, for a size given as leading dimensions and a width.
    shapes: fn(&[usize]) -> Vec<Vec<usize>>,
    fused: Run,
    reference: Run,
}

macro_rules! op {
    ($module:ident::$name:ident, $shapes:expr, |$f:ident, $x:ident| $call:expr) => {
        Op {
            name: stringify!($name),
            shapes: $shapes,
            fused: |$x| {
                let $f = $module::$name;
                Ok(Vec::from($call))
            },
            reference: |$x| {
                let $f = reference::$name;
                Ok(Vec::from($call))
            },
        }
    };
}

fn weight(dims: &[usize]) -> Vec<usize> {
    dims[dims.len() - 1..].to_vec()
}

/// As `[batch, 1, width]` is for `[batch, tokens, width]`.
fn per_sample(dims: &[usize]) -> Vec<usize> {
    let kept = |(at, &size)| if at + 2 == dims.len() { 1 } else { size };
    dims.iter().enumerate().map(kept).collect()
}

fn doubled(dims: &[usize]) -> Vec<usize> {
    [&dims[..dims.len() - 1], &[2 * dims[dims.len() - 1]]].concat()
}

/// Tables are longer than the sequence, and per batch when the width is odd.
fn rope_shapes<const SEQ_AXIS: usize>(dims: &[usize]) -> Vec<Vec<usize>> {
    let x = doubled(&[&[1, 1, 1], dims].concat()[dims.len() - 1..]);
    let table = [x[0], x[SEQ_AXIS] + 2, x[3] / 2][1 - x[3] / 2 % 2..].to_vec();
    vec![x, table.clone(), table]
}

fn gemma(weight: &Tensor) -> RmsNorm {
    RmsNorm::new(weight.clone(), 1e-6).with_unit_offset()
}

const OPS: [Op; 25] = [
    op!(ops::rms_norm, |d| vec![d.into(), weight(d)], |f, x| [f(&x[0], &x[1], 1e-5)?]),
    op!(ops::add_rms_norm, |d| vec![d.into(), d.into(), weight(d)], |f, x| {
        <[Tensor; 2]>::from(f(&x[0], &x[1], &RmsNorm::new(x[2].clone(), 1e-5))?)
    }),
    op!(ops::add_rms_norm, |d| vec![d.into(), d.into(), weight(d)], |f, x| [f(
        &x[0],
        &x[1],
        &gemma(&x[2])
    )?
    .0]),
    op!(ops::softmax_last_dim, |d| vec![d.into()], |f, x| [f(&x[0])?]),
    op!(ops::silu, |d| vec![d.into()], |f, x| [f(&x[0])?]),
    op!(ops::swiglu, |d| vec![doubled(d)], |f, x| [f(&x[0])?]),
    op!(ops::silu_mul, |d| vec![d.into(); 2], |f, x| [f(&x[0], &x[1])?]),
    op!(ops::gelu_mul, |d| vec![d.into(); 2], |f, x| [f(&x[0], &x[1])?]),
    op!(ops::gelu_erf_mul, |d| vec![d.into(); 2], |f, x| [f(&x[0], &x[1])?]),
    op!(ops::sigmoid_mul, |d| vec![d.into(); 2], |f, x| [f(&x[0], &x[1])?]),
    op!(rotary_emb::rope, rope_shapes::<2>, |f, x| [f(&x[0], &x[1], &x[2])?]),
    op!(rotary_emb::rope_i, rope_shapes::<2>, |f, x| [f(&x[0], &x[1], &x[2])?]),
    op!(rotary_emb::rope_thd, rope_shapes::<1>, |f, x| [f(&x[0], &x[1], &x[2])?]),
    op!(ops::gelu, |d| vec![d.into()], |f, x| [f(&x[0])?]),
    op!(ops::gelu_erf, |d| vec![d.into()], |f, x| [f(&x[0])?]),
    op!(ops::layer_norm, |d| vec![d.into(), weight(d), weight(d)], |f, x| [f(
        &x[0], &x[1], &x[2], 1e-5
    )?]),
    op!(ops::add_layer_norm, |d| vec![d.into(), d.into(), weight(d)], |f, x| {
        <[Tensor; 2]>::from(f(&x[0], &x[1], &LayerNorm::new_no_bias(x[2].clone(), 1e-5))?)
    }),
    op!(ops::add_layer_norm, |d| vec![d.into(), d.into(), weight(d), weight(d)], |f, x| {
        let tensors = [("weight".into(), x[2].clone()), ("bias".into(), x[3].clone())];
        let vb = candle_nn::VarBuilder::from_tensors(tensors.into(), x[0].dtype(), x[0].device());
        let config = candle_nn::LayerNormConfig { remove_mean: false, ..Default::default() };
        [f(&x[0], &x[1], &candle_fused::layer_norm(x[2].elem_count(), config, vb)?)?.0]
    }),
    op!(ops::rms_norm_add, |d| vec![d.into(), d.into(), weight(d)], |f, x| [f(
        &x[0],
        &x[1],
        &gemma(&x[2])
    )?]),
    op!(ops::rms_norm_no_weight, |d| vec![d.into()], |f, x| [f(&x[0], 1e-6)?]),
    op!(ops::soft_cap, |d| vec![d.into()], |f, x| [f(&x[0], 3.)?]),
    op!(ops::sigmoid, |d| vec![d.into()], |f, x| [f(&x[0])?]),
    op!(ops::quick_gelu, |d| vec![d.into()], |f, x| [f(&x[0])?]),
    op!(ops::ada_layer_norm, |d| vec![d.into(), per_sample(d), per_sample(d)], |f, x| [f(
        &x[0], &x[1], &x[2], 1e-6
    )?]),
    op!(ops::ada_layer_norm, |d| vec![d.into(), d.into(), weight(d)], |f, x| [f(
        &x[0], &x[1], &x[2], 1e-6
    )?]),
];
const REDUCTIONS: [&str; 5] =
    ["rms_norm", "add_rms_norm", "softmax_last_dim", "layer_norm", "ada_layer_norm"];

/// The first op of this name.
fn named(name: &str) -> Op {
    OPS.into_iter().find(|op| op.name.rsplit([':', ' ']).next() == Some(name)).unwrap()
}

impl Op {
    fn inputs(&self, dims: &[usize], dtype: DType) -> Result<Vec<Tensor>> {
        let mut random = Random::new(dims.iter().sum::<usize>() as u64);
        (self.shapes)(dims).iter().map(|shape| random.tensor(shape, 2., dtype)).collect()
    }

    fn check(&self, device: &Device, dims: &[usize], dtype: DType, view: View) -> Result<()> {
        compare(device, view, &self.inputs(dims, dtype)?, self.fused, self.reference)
            .with_context(|| format!("{} of {dims:?} in {dtype:?}, {view:?}", self.name))
    }
}

on_each_device! {
    fn every_view_in_every_dtype(device) {
        for (op, dtype) in OPS.iter().flat_map(|op| DTYPES.map(|dtype| (op, dtype))) {
            for view in VIEWS {
                op.check(device, &[2, 3, 5, 64], dtype, view)?;
                op.check(device, &[1, 72], dtype, view)?;
            }
        }
    }

    fn drawn_shapes_views_and_dtypes(device) {
        let width = prop_oneof![1..40usize, (1..80usize).prop_map(|packs| 8 * packs)];
        let cases = (select(&OPS[..]), vec(1..5usize, 0..7), width, select(&DTYPES[..]), select(&VIEWS[..]));
        for_all(250, cases, |(op, leading, width, dtype, view)| {
            op.check(device, &[&leading[..], &[width]].concat(), dtype, view)
        })?;
    }

    fn widths_that_have_broken_other_kernels(device) {
        for (op, width) in OPS.iter().flat_map(|op| [1, 2, 769, 3420, 3584].map(|width| (op, width))) {
            op.check(device, &[3, width], DType::BF16, View::Fresh)?;
            op.check(device, &[3, width], DType::F16, View::Misaligned)?;
        }
    }

    fn widths_around_every_change_of_tiling(device) {
        // In packs: each doubling of a row's threads, then of its blocks, then two launches.
        for packs in (0..=16).map(|power| 1usize << power).flat_map(|packs| [packs, packs + 1]) {
            for op in REDUCTIONS.map(named) {
                op.check(device, &[2, 8 * packs], DType::BF16, View::Fresh)?;
                op.check(device, &[2, 4 * packs], DType::F32, View::Fresh)?;
                op.check(device, &[2, packs], DType::F16, View::Misaligned)?;
            }
        }
        // adaLN's threads have six packs each.
        for packs in [6, 192, 768, 6144, 49152].into_iter().flat_map(|packs| [packs, packs + 1]) {
            named("ada_layer_norm").check(device, &[3, 8 * packs], DType::BF16, View::Fresh)?;
        }
        // More rows than multiprocessors take another tiling.
        for (op, packs) in REDUCTIONS.map(named).iter().flat_map(|op| [4, 5, 16, 17, 33, 65, 129, 257].map(|n| (op, n))) {
            op.check(device, &[200, 8 * packs], DType::BF16, View::Fresh)?;
        }
        for op in OPS {
            op.check(device, &[1, 300_001], DType::F16, View::Fresh)?;
        }
    }

    fn more_rows_than_a_grid_has_in_y(device) {
        for op in OPS {
            op.check(device, &[65_537, 8], DType::BF16, View::Fresh)?;
        }
    }

    fn empty_tensors_come_back_empty(device) {
        for (op, dims) in OPS.iter().flat_map(|op| [(op, [0, 128]), (op, [2, 0])]) {
            op.check(device, &dims, DType::F16, View::Fresh)?;
        }
    }

    fn broadcast_inputs_are_read_in_place(device) {
        for op in OPS {
            let small = op.inputs(&[1, 64], DType::BF16)?;
            let shapes = (op.shapes)(&[5, 64]);
            let spread = |run: Run, x: &[Tensor]| {
                let one = |(x, shape): (&Tensor, &Vec<usize>)| {
                    let x = if x.rank() > 1 { x.narrow(x.rank() - 2, 0, 1)? } else { x.clone() };
                    x.broadcast_as(&shape[..])
                };
                run(&x.iter().zip(&shapes).map(one).collect::<candle_core::Result<Vec<_>>>()?)
            };
            compare(device, View::Fresh, &small, |x| spread(op.fused, x), |x| spread(op.reference, x))?;
        }
    }

    fn f64_is_accepted(device) {
        for op in OPS {
            op.check(device, &[3, 40], DType::F64, View::Transposed)?;
        }
    }

    fn gradients_flow(device) {
        for op in OPS {
            ensure_gradients(device, &op.inputs(&[2, 3, 6], DType::F32)?, op.fused).context(op.name)?;
        }
    }

    fn the_same_inputs_give_the_same_bits(device) {
        for (op, width) in REDUCTIONS.map(named).iter().flat_map(|op| [4096, 128_256, 600_000].map(|w| (op, w))) {
            let inputs = op.inputs(&[2, width], DType::F32)?;
            let inputs = inputs.iter().map(|x| View::Fresh.place(x, device)).collect::<Result<Vec<_>>>()?;
            let first = bits(&(op.fused)(&inputs)?[0])?;
            assert!((0..3).all(|_| bits(&(op.fused)(&inputs).unwrap()[0]).unwrap() == first));
        }
    }

    fn f16_norms_do_not_overflow(device) {
        let weight = Random::new(1).tensor(&[4096], 1., DType::F16)?.to_device(device)?;
        let norm = RmsNorm::new(weight.clone(), 1e-6);
        for value in [300., 60_000.] {
            let x = filled(value, &[4096], DType::F16, device)?;
            assert_eq!(values(&norm.forward(&x)?)?, values(&weight)?);
            assert_eq!(values(&ops::add_rms_norm(&x, &x.zeros_like()?, &norm)?.0)?, values(&weight)?);
            let heads = x.reshape((1, 1, 4096))?;
            assert_eq!(values(&ops::qk_norm(&heads, &heads, (&norm, &norm))?.1)?, values(&weight)?);
        }
    }

    fn a_large_mean_leaves_layer_norm_its_variance(device) {
        let norm = LayerNorm::new_no_bias(filled(1., &[4], DType::F32, device)?, 0.);
        let x = Tensor::new(&[1e6f32 - 2., 1e6 + 2., 1e6 + 2., 1e6 - 2.], device)?;
        assert_eq!(values(&norm.forward(&x)?)?, [-1., 1., 1., -1.]);
        assert_eq!(values(&LayerNorm::rms_norm(norm.weight().clone(), 0.).forward(&(x.ones_like()? * 4.)?)?)?, [1.; 4]);
        assert_error(ops::layer_norm(&x, &x, &x.narrow(0, 0, 3)?, 0.), &["layer_norm", "bias", "[3]"]);
    }

    fn the_unit_offset_is_added_before_rounding(device) {
        // In bf16, 1 + 2^-8 rounds to 1.
        let x = Tensor::new(&[3f32, 4.], CPU)?.to_dtype(DType::BF16)?.to_device(device)?;
        let weight = filled(2f64.powi(-8), &[2], DType::BF16, device)?;
        let want = [3., 4.].map(|x: f64| half::bf16::from_f64(x / 12.5f64.sqrt() * (1. + 2f64.powi(-8))).to_f64());
        assert_eq!(values(&gemma(&weight).forward(&x)?)?, want);
    }

    fn softmax_over_each_dimension(device) {
        for (dim, (dtype, view)) in (0..4).flat_map(|dim| DTYPES.into_iter().zip(VIEWS.into_iter().skip(dim)).map(move |both| (dim, both))) {
            let x = [Random::new(1).tensor(&[3, 1, 70, 16], 2., dtype)?];
            let ours = |x: &[Tensor]| ops::softmax(&x[0], dim).inspect(|y| assert!(y.is_contiguous())).map(|y| vec![y]);
            compare(device, view, &x, ours, |x| Ok(vec![candle_nn::ops::softmax(&x[0], dim)?]))?;
        }
        ensure_gradients(device, &[Random::new(1).tensor(&[3, 4], 1., DType::F32)?], |x| Ok(vec![ops::softmax(&x[0], 0)?]))?;
        assert_error(ops::softmax(&filled(1., &[2], DType::F32, device)?, 1), &["softmax", "out of range"]);
    }

    fn softmax_of_extreme_rows(device) {
        for (dtype, width) in DTYPES.iter().flat_map(|&d| [5, 4096, 131_072, 600_000].map(|w| (d, w))) {
            let hidden = filled(f64::NEG_INFINITY, &[1, width], dtype, device)?;
            assert!(values(&ops::softmax_last_dim(&hidden)?)?.iter().all(|&p| p == 0.));
            let with_last = |value| -> Result<Vec<f64>> {
                let row = Tensor::cat(&[hidden.narrow(1, 1, width - 1)?, filled(value, &[1, 1], dtype, device)?], 1)?;
                values(&ops::softmax_last_dim(&row)?)
            };
            for value in [-60_000., 60_000.] {
                let row = with_last(value)?;
                assert_eq!((row[width - 1], row.iter().sum::<f64>()), (1., 1.));
            }
            assert!(with_last(f64::NAN)?.iter().all(|p| p.is_nan()));
        }
    }

    fn activations_of_extreme_values(device) {
        let x = Tensor::new(&[-1e30f32, -200., 0., 200., 1e30], device)?;
        let want = values(&x.relu()?)?;
        for gated in [ops::silu_mul, ops::gelu_mul, ops::gelu_erf_mul] {
            assert_eq!(values(&gated(&x, &x.ones_like()?)?)?, want);
        }
        assert_eq!(values(&ops::silu(&Tensor::new(200f32, device)?)?)?, [200.]);
    }

    fn bad_arguments_are_named(device) {
        let of = |dims: &[usize], dtype| filled(1., dims, dtype, device).unwrap();
        let x = of(&[2, 8], DType::F16);
        assert_error(ops::rms_norm(&x, &of(&[7], DType::F16), 1e-5), &["rms_norm", "weight", "[7]", "[8]"]);
        assert_error(ops::rms_norm(&x, &of(&[8], DType::F32), 1e-5), &["weight has dtype f32, expected f16"]);
        assert_error(ops::rms_norm(&x, &of(&[8], DType::F16), f32::NAN), &["eps is NaN"]);
        let norm = RmsNorm::new(of(&[8], DType::F16), 1e-5);
        assert_error(ops::add_rms_norm(&x, &of(&[8], DType::F16), &norm), &["add_rms_norm", "residual"]);
        assert_error(ops::ada_layer_norm(&x, &x, &x.t()?, 0.), &["ada_layer_norm", "shift", "broadcasts to [2, 8]"]);
        assert_error(ops::softmax_last_dim(&of(&[], DType::F32)), &["at least one dimension"]);
        assert_error(ops::silu(&of(&[3], DType::U32)), &["silu", "u32", "floating-point"]);
        assert_error(ops::swiglu(&of(&[2, 7], DType::F32)), &["swiglu", "even"]);
        assert_error(ops::silu_mul(&x, &x.t()?), &["silu_mul", "up", "[8, 2]"]);
        let (heads, table) = (of(&[1, 2, 5, 8], DType::F32), of(&[4, 4], DType::F32));
        assert_error(rotary_emb::rope(&heads, &table, &table), &["rope", "cos", "5 or more"]);
        assert_error(rotary_emb::rope_i(&x, &table, &table), &["rope_i", "[batch, heads, seq, dim]"]);
        if device.is_cuda() {
            assert_error(ops::silu_mul(&x, &x.to_device(CPU)?), &["up is on Cpu"]);
        }
    }
}

/// The reference is the other tests' oracle, so it is checked against code that isn't ours.
#[test]
fn the_reference_agrees_with_candle_nn() -> Result<()> {
    use candle_nn::{ops as nn, rotary_emb as rotary};
    let theirs: [(&str, Run); 13] = [
        ("rms_norm", |x| Ok(vec![nn::rms_norm(&x[0], &x[1], 1e-5)?])),
        ("softmax_last_dim", |x| Ok(vec![nn::softmax_last_dim(&x[0])?])),
        ("silu", |x| Ok(vec![nn::silu(&x[0])?])),
        ("swiglu", |x| Ok(vec![nn::swiglu(&x[0])?])),
        ("rope", |x| Ok(vec![rotary::rope(&x[0], &x[1], &x[2])?])),
        ("rope_i", |x| Ok(vec![rotary::rope_i(&x[0], &x[1], &x[2])?])),
        ("rope_thd", |x| Ok(vec![rotary::rope_thd(&x[0], &x[1], &x[2])?])),
        ("sigmoid", |x| Ok(vec![nn::sigmoid(&x[0])?])),
        ("quick_gelu", |x| Ok(vec![(nn::sigmoid(&(&x[0] * 1.702)?)? * &x[0])?])),
        ("ada_layer_norm", |x| {
            let plain =
                candle_nn::LayerNorm::new_no_bias(x[0].get(0)?.get(0)?.get(0)?.ones_like()?, 1e-6);
            Ok(vec![x[0].apply(&plain)?.broadcast_mul(&(&x[1] + 1.)?)?.broadcast_add(&x[2])?])
        }),
        ("gelu", |x| Ok(vec![x[0].gelu()?])),
        ("gelu_erf", |x| Ok(vec![x[0].gelu_erf()?])),
        ("layer_norm", |x| Ok(vec![nn::layer_norm_slow(&x[0], &x[1], &x[2], 1e-5)?])),
    ];
    for ((name, theirs), dims) in
        theirs.into_iter().flat_map(|op| [(op, [2, 3, 5, 16]), (op, [1, 3, 5, 7])])
    {
        let inputs = named(name).inputs(&dims, DType::F32)?;
        compare(CPU, View::Fresh, &inputs, theirs, named(name).reference).context(name)?;
    }
    Ok(())
}

#[test]
fn each_sequence_takes_its_own_rope_table() -> Result<()> {
    let inputs = named("rope").inputs(&[3, 2, 5, 7], DType::F32)?;
    let whole = rotary_emb::rope(&inputs[0], &inputs[1], &inputs[2])?;
    let last =
        rotary_emb::rope(&inputs[0].narrow(0, 2, 1)?, &inputs[1].get(2)?, &inputs[2].get(2)?)?;
    assert_eq!(values(&whole.get(2)?)?, values(&last)?);
    Ok(())
}
