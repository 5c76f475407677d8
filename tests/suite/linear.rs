//! Fused linear layers and embeddings, on every kind of weight.

use crate::support::*;
use anyhow::Context;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_fused::{GatedLinear, Linear, RmsNorm, Weight, lowbit::Format, reference};
use proptest::{prelude::*, sample::select};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    Residual,
    Gated,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    format: Option<Format>,
    form: Form,
    normed: bool,
    tokens: usize,
    shape: [usize; 2],
    dtype: DType,
    view: View,
}

const FORMATS: [Option<Format>; 3] = [None, Some(Format::Q1_0), Some(Format::Q2_0)];
const FORMS: [Form; 3] = [Form::Plain, Form::Residual, Form::Gated];
const PLAIN: Case = Case {
    format: None,
    form: Form::Plain,
    normed: true,
    tokens: 1,
    shape: [75, 384],
    dtype: DType::BF16,
    view: View::Fresh,
};

/// `x Wᵀ`, summed in at least f32 and rounded to `x`'s dtype.
fn product(x: &Tensor, weight: &Tensor) -> candle_core::Result<Tensor> {
    let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let weight = weight.to_dtype(x.dtype())?.to_dtype(wide)?;
    x.to_dtype(wide)?.matmul(&weight.t()?)?.to_dtype(x.dtype())
}

impl Case {
    /// The inputs are x, the norm's weight, bias, residual, and the two weights if they are dense.
    fn fused(&self, x: &[Tensor], blocks: &[Vec<u8>]) -> candle_core::Result<Vec<Tensor>> {
        let weight = |i: usize| match self.format {
            Some(format) => format.load(&blocks[i], self.shape, x[0].device()),
            None => Weight::dense(x[4 + i].clone()),
        };
        let norm = RmsNorm::new(x[1].clone(), 1e-5);
        let (mut linear, mut gated) = (
            Linear::new(weight(0)?).with_bias(x[2].clone()),
            GatedLinear::new(weight(0)?, weight(1)?)?,
        );
        if self.normed {
            (linear, gated) = (linear.with_norm(norm.clone()), gated.with_norm(norm));
        }
        // A weight's first use waits for it, and later ones read it early.
        let run = |_| match self.form {
            Form::Plain => linear.forward(&x[0]),
            Form::Residual => linear.forward_residual(&x[0], &x[3]),
            Form::Gated => gated.forward(&x[0]),
        };
        (0..2).map(run).collect()
    }

    fn plain(
        &self,
        x: &[Tensor],
        weights: &[Tensor],
        device: &Device,
    ) -> candle_core::Result<Vec<Tensor>> {
        let input =
            if self.normed { reference::rms_norm(&x[0], &x[1], 1e-5)? } else { x[0].clone() };
        // On a GPU, the plain math in half precision is cuBLAS's, which may round partial sums.
        let product = |x: &Tensor, weight: &Tensor| match x.dtype() {
            DType::F16 | DType::BF16 if device.is_cuda() => {
                let weight = weight.to_dtype(x.dtype())?.to_device(device)?;
                x.to_device(device)?.matmul(&weight.t()?)?.to_device(CPU)
            }
            _ => product(x, weight),
        };
        let y = product(&input, &weights[0])?;
        Ok(vec![
            match self.form {
                Form::Plain => y.broadcast_add(&x[2])?,
                Form::Residual => (y.broadcast_add(&x[2])? + &x[3])?,
                // cuBLAS splits its sums by the shape, and a layer stacks only dense weights.
                Form::Gated if self.format.is_some() =>
                    reference::silu_mul(&y, &product(&input, &weights[1])?)?,
                Form::Gated => reference::swiglu(&product(&input, &Tensor::cat(weights, 0)?)?)?,
            };
            2
        ])
    }

    fn inputs(&self) -> Result<Vec<Tensor>> {
        let (mut random, [rows, columns]) = (Random::new(self.tokens as u64), self.shape);
        let shapes: [&[usize]; 6] = [
            &[self.tokens, columns],
            &[columns],
            &[rows],
            &[self.tokens, rows],
            &self.shape,
            &self.shape,
        ];
        let deviation = |i| if i < 4 { 1. } else { (columns as f32).powf(-0.5) };
        shapes
            .into_iter()
            .enumerate()
            .map(|(i, shape)| random.tensor(shape, deviation(i), self.dtype))
            .collect()
    }

    fn check(&self, device: &Device) -> Result<()> {
        self.check_against(device, device)
    }

    fn check_against(&self, device: &Device, plain_device: &Device) -> Result<()> {
        let mut inputs = self.inputs()?;
        let (mut weights, mut blocks) = (inputs[4..].to_vec(), Vec::new());
        if let Some(format) = self.format {
            inputs.truncate(4);
            for weight in &mut weights {
                blocks.push(format.encode(weight)?);
                *weight = format.quantize(weight)?.dequantize(DType::F32)?;
            }
        }
        compare(
            device,
            self.view,
            &inputs,
            |x| self.fused(x, &blocks),
            |x| self.plain(x, &weights, plain_device),
        )
        .with_context(|| format!("{self:?}"))
    }
}

on_each_device! {
    fn every_form_around_every_change_of_kernel(device) {
        for (i, tokens) in [1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97].into_iter().enumerate() {
            for (format, form) in FORMATS.iter().flat_map(|&format| FORMS.map(|form| (format, form))) {
                Case { format, form, tokens, dtype: [DType::BF16, DType::F16][i % 2], ..PLAIN }.check(device)?;
            }
        }
    }

    fn every_view_in_every_dtype(device) {
        for (dtype, view) in DTYPES.iter().flat_map(|&dtype| VIEWS.map(|view| (dtype, view))) {
            for (format, tokens) in FORMATS.iter().flat_map(|&format| [1, 3, 40].map(|tokens| (format, tokens))) {
                Case { format, form: Form::Residual, tokens, dtype, view, normed: tokens == 1, ..PLAIN }.check(device)?;
            }
        }
    }

    fn tall_and_wide_weights(device) {
        // Tall ones take taller tiles, and wide ones are shared out by their columns. On Hopper, past
        // 37,376 and 75,008 columns one token is no longer staged for a dense weight.
        let one = [[8453, 128], [40_001, 128], [300, 1280], [300, 4352], [17, 37_376], [17, 37_504], [17, 75_136]].map(|shape| (shape, 1));
        let shapes = [&one[..], &[([8453, 128], 20), ([4096, 512], 3), ([4095, 512], 8), ([8453, 128], 70), ([33, 4224], 12), ([300, 1664], 50)]].concat();
        for ((shape, tokens), format) in shapes.iter().flat_map(|&size| FORMATS.map(|format| (size, format))) {
            Case { format, shape, tokens, form: Form::Gated, ..PLAIN }.check(device)?;
            Case { format, shape, tokens, form: Form::Residual, normed: false, ..PLAIN }.check(device)?;
        }
    }

    fn columns_shared_among_warps_and_blocks(device) {
        // On Hopper none of this reaches cuBLAS, so every sanitizer can follow it.
        let one = [384, 1280, 2560, 4864].map(|columns| ([75, columns], 1));
        let shapes = [&one[..], &[([75, 1280], 5), ([75, 384], 12), ([33, 2176], 20)]].concat();
        for ((shape, tokens), format) in shapes.iter().flat_map(|&size| FORMATS.map(|format| (size, format))) {
            Case { format, shape, tokens, form: Form::Gated, ..PLAIN }.check_against(device, CPU)?;
            Case { format, shape, tokens, form: Form::Residual, normed: false, ..PLAIN }.check_against(device, CPU)?;
        }
    }

    fn drawn_layers(device) {
        let formats = select(vec![None, None, Some(Format::Q1_0), Some(Format::Q2_0), Some(Format::TQ2_0), Some(Format::TQ2_0_G128)]);
        let sizes = (prop_oneof![Just(1usize), 1..40usize], 16..100usize, 2..9usize, select(&[8usize, 13, 72][..]));
        let cases = (formats, select(&FORMS[..]), any::<bool>(), sizes, select(&DTYPES[..]), select(&VIEWS[..]));
        for_all(80, cases, |(format, form, normed, (tokens, rows, blocks, unit), dtype, view)| {
            let shape = [rows, blocks * format.map_or(unit, Format::block_weights)];
            Case { format, form, normed, tokens, shape, dtype, view }.check(device)
        })?;
    }

    fn a_vocabulary_is_unpacked_in_slabs(device) {
        let (format, rows) = (Format::Q1_0, 151_669);
        let few = Random::new(1).tensor(&[7, 512], 0.05, DType::F32)?;
        let blocks = format.encode(&few)?.repeat(rows / 7);
        let layer = Linear::new(format.load(&blocks, [rows, 512], device)?);
        for tokens in [1, if device.is_cuda() { 130 } else { 5 }] {
            let x = Random::new(2).tensor(&[tokens, 512], 1., DType::F16)?;
            let weight = format.quantize(&few)?.dequantize(DType::F32)?;
            let last = layer.forward(&x.to_device(device)?)?.narrow(1, rows - 7, 7)?.contiguous()?;
            ensure_close(&last, &product(&x, &weight)?, &product(&exact(&x)?, &weight)?)?;
        }
    }

    fn a_fused_norm_does_not_overflow_f16(device) {
        let ones = |dims: &[usize]| filled(1., dims, DType::F16, device);
        let layer = Linear::new(Weight::dense(ones(&[3, 64])?)?).with_norm(RmsNorm::new((ones(&[64])? * 2.)?, 1e-6));
        assert_eq!(values(&layer.forward(&filled(60_000., &[1, 1, 64], DType::F16, device)?)?)?, [128.; 3]);
        assert_eq!(layer.forward(&ones(&[2, 0, 64])?)?.dims(), [2, 0, 3]);
    }

    fn one_token_keeps_its_small_elements_at_any_size(device) {
        // The weights of the large elements are zero, so the result rests on those a 500th their size.
        let (mut random, format) = (Random::new(3), Format::Q2_0);
        let large = Tensor::from_iter((0..512).map(|i| f32::from(i % 50 == 7)), CPU)?;
        let weight = random.tensor(&[48, 512], 0.05, DType::F32)?.broadcast_mul(&(1. - &large)?)?;
        let (layer, weight) = (Linear::new(format.quantize(&weight.to_device(device)?)?), format.quantize(&weight)?.dequantize(DType::F32)?);
        let x = random.tensor(&[1, 512], 1., DType::F32)?.broadcast_add(&(large * 500.)?)?;
        for (dtype, size) in [(DType::F16, 1e-3), (DType::F16, 100.), (DType::BF16, 1e-25), (DType::BF16, 1e30), (DType::BF16, 0.)] {
            let x = (&x * size)?.to_dtype(dtype)?;
            ensure_close(&layer.forward(&x.to_device(device)?)?, &product(&x, &weight)?, &product(&exact(&x)?, &weight)?)?;
        }
        for spoilt in [f64::NAN, f64::INFINITY] {
            let y = layer.forward(&filled(spoilt, &[1, 512], DType::BF16, device)?)?;
            assert!(values(&y)?.iter().all(|y| y.is_nan()));
        }
    }

    fn gradients_flow(device) {
        for (format, form) in [(None, Form::Residual), (Some(Format::Q2_0), Form::Residual)] {
            let case = Case { format, form, tokens: 2, shape: [5, 64], dtype: DType::F32, ..PLAIN };
            let inputs = case.inputs()?;
            let blocks = [Format::Q2_0.encode(&inputs[4])?, Format::Q2_0.encode(&inputs[5])?];
            let (free, fixed) = inputs.split_at(if format.is_some() { 4 } else { 5 });
            let fixed = fixed.iter().map(|t| View::Fresh.place(t, device)).collect::<Result<Vec<_>>>()?;
            ensure_gradients(device, free, |x| case.fused(&[x, &fixed].concat(), &blocks))?;
        }
    }

    fn embeddings_and_stacks_of_every_kind(device) {
        let dense = Random::new(1).tensor(&[48, 256], 1., DType::F16)?.to_device(device)?;
        let kinds = [
            Weight::dense(View::Transposed.place(&dense.to_device(CPU)?, device)?)?,
            Format::Q1_0.quantize(&dense)?,
            Format::TQ2_0.quantize(&dense)?,
            Weight::quantized(QTensor::quantize(&dense, GgmlDType::Q8_0)?)?,
        ];
        let x = dense.narrow(0, 0, 2)?;
        for (weight, (dtype, index_dtype)) in kinds.iter().flat_map(|w| DTYPES.into_iter().zip([DType::U32, DType::I64, DType::U32]).map(move |d| (w, d))) {
            let ids = indices(&[47, 0, 9, 47], index_dtype)?;
            let want = weight.dequantize(dtype)?.to_device(CPU)?.contiguous()?.index_select(&ids.to_dtype(DType::U32)?, 0)?;
            assert_eq!(bits(&weight.embed(&View::Transposed.place(&ids, device)?, dtype)?)?, bits(&want)?);
            let result = weight.embed(&indices(&[1, 48], index_dtype)?.to_device(device)?, dtype);
            match device {
                Device::Cpu => assert_error(result, &["embed", "ids[1] is 48"]),
                _ => assert!(values(&result?.get(1)?)?.iter().all(|x| x.is_nan() || *x == 0.)),
            }
        }
        for (a, b) in kinds.iter().flat_map(|a| kinds.iter().map(move |b| (a, b))) {
            let apply = |weight: &Weight| Linear::new(weight.clone()).forward(&x);
            let (apart, stacked) = (Tensor::cat(&[apply(a)?, apply(b)?], 1)?, Weight::stack(&[a.clone(), b.clone()])?);
            let exact = product(&exact(&x)?, &exact(&stacked.dequantize(DType::F32)?)?.contiguous()?)?;
            ensure_close(&apply(&stacked)?, &apart, &exact)?;
        }
    }

    fn candles_types_round_activations_once(device) {
        let dense = Random::new(1).tensor(&[64, 256], 0.06, DType::F32)?;
        for (kind, tokens) in [GgmlDType::Q4_0, GgmlDType::Q5_0].into_iter().flat_map(|kind| [1, 8, 9, 33].map(|tokens| (kind, tokens))) {
            let x = Random::new(2).tensor(&[tokens, 256], 1., DType::F32)?;
            let weight = QTensor::quantize(&dense, kind)?.dequantize(CPU)?;
            let rounded = QTensor::quantize(&x, GgmlDType::Q8_0)?.dequantize(CPU)?;
            let layer = Linear::new(Weight::quantized(QTensor::quantize_onto(&dense, kind, device)?)?);
            let got = layer.forward(&View::Transposed.place(&x, device)?)?.to_device(CPU)?;
            let error = |y: &Tensor| anyhow::Ok(values(&(y - product(&x, &weight)?)?.sqr()?.mean_all()?)?[0].sqrt());
            assert!(error(&got)? < 1.2 * error(&product(&rounded, &weight)?)?, "{kind:?}, {tokens} tokens");
        }
    }

    fn bad_arguments_are_named(device) {
        let of = |dims: &[usize], dtype| filled(1., dims, dtype, device).unwrap();
        let (weight, x) = (Weight::dense(of(&[4, 8], DType::F32))?, of(&[2, 8], DType::F32));
        let layer = Linear::new(weight.clone());
        assert_error(layer.forward(&of(&[2, 7], DType::F32)), &["linear", "x has shape [2, 7]", "8]"]);
        assert_error(layer.forward(&of(&[2, 8], DType::F16)), &["the weight has dtype f32, expected f16"]);
        assert_error(layer.forward_residual(&x, &x), &["residual has shape [2, 8], expected [2, 4]"]);
        assert_error(layer.with_bias(of(&[3], DType::F32)).forward(&x), &["bias has shape [3]"]);
        let other = Weight::dense(of(&[4, 9], DType::F32))?;
        assert_error(GatedLinear::new(weight.clone(), other.clone()), &["GatedLinear", "up's shape"]);
        assert_error(Weight::stack(&[weight, other]), &["9 columns"]);
        assert_error(Weight::dense(of(&[4], DType::F32)), &["[rows, columns]"]);
    }
}
