//! Fused linear layers and embeddings, on every kind of weight.

use crate::support::layer_case::*;
use crate::support::weights::{self, Kind};
use crate::support::*;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_fused::{Activation, GatedLinear, Linear, RmsNorm, Weight, lowbit::Format};
use proptest::{prelude::*, sample::select};

/// One for each way in which kernels treat a weight.
const KINDS: [Kind; 4] =
    [Kind::Dense, Kind::LowBit(Format::Q1_0), Kind::LowBit(Format::Q2_0), Kind::Gguf("Q4_1")];
/// Those with kernels, and one without.
const ACTIVATIONS: [Option<Activation>; 7] = {
    use Activation::*;
    [None, Some(Silu), Some(NewGelu), Some(Gelu), Some(Relu), Some(Sigmoid), Some(Relu2)]
};

on_each_device! {
    fn every_form_around_every_change_of_kernel(device) {
        for (i, tokens) in [1, 2, 4, 5, 8, 9, 12, 13, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 256, 257].into_iter().enumerate() {
            for (kind, form) in KINDS.iter().flat_map(|&kind| FORMS.map(|form| (kind, form))) {
                Case { kind, form, tokens, dtype: [DType::BF16, DType::F16][i % 2], ..PLAIN }.check(device)?;
            }
        }
    }

    fn every_view_in_every_dtype(device) {
        for (dtype, view) in DTYPES.iter().flat_map(|&dtype| VIEWS.map(|view| (dtype, view))) {
            for (kind, tokens) in KINDS.iter().flat_map(|&kind| [1, 3, 40, 100].map(|tokens| (kind, tokens))) {
                Case { kind, form: Form::Residual, tokens, dtype, view, normed: tokens == 1, ..PLAIN }.check(device)?;
            }
        }
    }

    fn tall_and_wide_weights(device) {
        // Tall ones take taller tiles, and wide ones are shared out by their columns. On Hopper, past
        // 37,376 and 75,008 columns one token is no longer staged for a dense weight.
        let one = [[8453, 128], [40_001, 128], [300, 1280], [300, 4352], [17, 37_376], [17, 37_504], [17, 75_136]].map(|shape| (shape, 1));
        let shapes = [&one[..], &[([8453, 128], 20), ([40_001, 128], 2), ([20_001, 2304], 8), ([17, 37_504], 6), ([4096, 512], 3), ([4095, 512], 8), ([8453, 128], 70), ([33, 4224], 12), ([300, 1664], 50)]].concat();
        for ((shape, tokens), kind) in shapes.iter().flat_map(|&size| KINDS.map(|kind| (size, kind))) {
            Case { kind, shape, tokens, form: Form::Gated, ..PLAIN }.check(device)?;
            Case { kind, shape, tokens, form: Form::Residual, normed: false, ..PLAIN }.check(device)?;
        }
    }

    fn blocks_of_two_heights_fill_the_last_wave(device) {
        for (rows, form) in [(28_667, Form::Residual), (14_331, Form::Gated)] {
            Case { kind: KINDS[3], shape: [rows, 64], tokens: 130, form, ..PLAIN }.check_against(device, CPU)?;
        }
    }

    fn columns_shared_among_warps_and_blocks(device) {
        // On Hopper none of this reaches cuBLAS, so every sanitizer can follow it.
        let one = [384, 1280, 2560, 4864].map(|columns| ([75, columns], 1));
        let shapes = [&one[..], &[([75, 1280], 5), ([75, 384], 12), ([33, 2176], 20)]].concat();
        for ((shape, tokens), kind) in shapes.iter().flat_map(|&size| KINDS.map(|kind| (size, kind))) {
            Case { kind, shape, tokens, form: Form::Gated, ..PLAIN }.check_against(device, CPU)?;
            Case { kind, shape, tokens, form: Form::Residual, normed: false, ..PLAIN }.check_against(device, CPU)?;
        }
    }

    fn drawn_layers(device) {
        let kinds = prop_oneof![Just(Kind::Dense), select(weights::every_kind()), select(weights::every_kind())];
        let sizes = (prop_oneof![Just(1usize), 1..40usize], 2..13usize, 2..9usize, select(&[8usize, 13, 72][..]));
        let cases = (kinds, select(&FORMS[..]), select(&ACTIVATIONS[..]), any::<bool>(), sizes, select(&DTYPES[..]), select(&VIEWS[..]));
        for_all(160, cases, |(kind, form, activation, normed, (tokens, eighths, blocks, unit), dtype, view)| {
            let rows = 8 * eighths + if matches!(kind, Kind::Checkpoint(_)) { 0 } else { blocks };
            let shape = [rows, blocks * kind.width_unit().unwrap_or(unit)];
            Case { kind, form, activation, normed, tokens, shape, dtype, view }.check(device)
        })?;
    }

    fn each_packed_kind_on_each_kernel(device) {
        for (kind, dtype) in weights::every_kind().into_iter().flat_map(|kind| DTYPES.map(|dtype| (kind, dtype))) {
            // Where the format allows, the last block is short, and so is its last record.
            let shape = [72, 544usize.next_multiple_of(kind.width_unit().unwrap_or(8))];
            let counts: &[usize] = if dtype == DType::F32 { &[1, 7] } else { &[1, 3, 20, 40, 70] };
            for (&tokens, form) in counts.iter().zip(FORMS.into_iter().cycle().skip(dtype as usize)) {
                Case { kind, form, tokens, shape, dtype, ..PLAIN }.check_against(device, CPU)?;
            }
        }
    }

    fn every_activation_on_each_kernel(device) {
        // On Hopper, it takes this many to reach cuBLAS.
        let many = if device.is_cuda() { 2049 } else { 1025 };
        for (activation, kind) in ACTIVATIONS.into_iter().flat_map(|a| [KINDS[0], KINDS[3]].map(|kind| (a, kind))) {
            for (tokens, form) in [1, 3, 20, 130, many].into_iter().flat_map(|tokens| [Form::Residual, Form::Gated].map(|form| (tokens, form))) {
                // Squaring magnifies a norm's rounding, which plain math's second rounding may happen to cancel.
                let normed = activation != Some(Activation::Relu2);
                Case { kind, activation, form, normed, tokens, shape: [40, 128], ..PLAIN }.check(device)?;
            }
        }
    }

    fn every_kernel_takes_a_layer_norm_and_quick_gelu(device) {
        for (tokens, dtype) in [1, 3, 20, 300].into_iter().flat_map(|tokens| DTYPES.map(|dtype| (tokens, dtype))) {
            let inputs = Case { tokens, dtype, shape: [128, 128], ..PLAIN }.inputs()?;
            let fused = |x: &[Tensor]| {
                let norm = candle_fused::LayerNorm::new(x[1].clone(), x[2].clone(), 1e-5);
                let layer = Linear::new(x[4].clone(), Some(x[2].clone())).with_norm(norm.clone()).with_quick_gelu();
                let gated = GatedLinear::new(x[4].clone(), x[5].clone())?.with_norm(norm);
                let (added, _) = layer.forward_norm_add(&x[0], &x[3], &RmsNorm::new(x[1].clone(), 1e-5))?;
                Ok(vec![layer.forward_residual(&x[0], &x[3])?, gated.forward(&x[0])?, added])
            };
            let plain = |x: &[Tensor]| {
                use candle_fused::reference::{layer_norm, quick_gelu, rms_norm_add, silu_mul};
                let times = |input: &Tensor, weight| product(&layer_norm(input, &x[1], &x[2], 1e-5)?, weight);
                let layer = |input: &Tensor| quick_gelu(&times(input, &x[4])?.broadcast_add(&x[2])?);
                let sum = rms_norm_add(&x[0], &x[3], &RmsNorm::new(x[1].clone(), 1e-5))?;
                Ok(vec![(layer(&x[0])? + &x[3])?, silu_mul(&times(&x[0], &x[4])?, &times(&x[0], &x[5])?)?, layer(&sum)?])
            };
            compare_by(ensure_as_close, device, View::Fresh, &inputs, fused, plain)?;
        }
    }

    fn every_slab_gets_its_own_bias_and_residual(device) {
        // A GPU takes the last rows apart if they would misalign the others. The CPU has slabs of 2²⁰ weights.
        for (view, activation) in [View::Fresh, View::Transposed].into_iter().flat_map(|view| [None, Some(Activation::Relu)].map(|a| (view, a))) {
            Case { shape: [4099, 264], tokens: 100, form: Form::Residual, activation, view, ..PLAIN }.check(device)?;
        }
    }

    // A GEMM's thread takes four or eight rows at once, unless they are the last or lie apart.
    fn a_batch_reads_its_addends_in_packs_or_one_by_one(device) {
        for (rows, view) in [72, 76, 77].into_iter().flat_map(|rows| VIEWS.map(|view| (rows, view))) {
            for tokens in [40, 140] {
                Case { kind: KINDS[3], shape: [rows, 1024], tokens, form: Form::Residual, view, ..PLAIN }.check(device)?;
            }
        }
    }

    fn transposed_weights_across_their_strips(device) {
        for (shape, tokens) in [[512, 13], [513, 64], [1100, 7]].into_iter().flat_map(|shape| [1, 8, 9].map(|tokens| (shape, tokens))) {
            Case { shape, tokens, form: Form::Residual, view: View::Transposed, ..PLAIN }.check(device)?;
        }
    }

    fn mixed_stacks_keep_their_norm_bias_and_residual(device) {
        let (kinds, mut random) = ([Kind::Gguf("Q4_K"), Kind::Gguf("Q4_K"), Kind::Gguf("Q6_K"), Kind::Checkpoint(checkpoints::GPTQ), KINDS[1]], Random::new(1));
        let stored = kinds.iter().zip([32, 19, 35, 24, 7]).map(|(kind, rows)| kind.store(&random.tensor(&[rows, 512], 0.04, DType::F32)?, rows as u64));
        let stored = stored.collect::<Result<Vec<_>>>()?;
        let whole = Tensor::cat(&stored.iter().map(|stored| &stored.values).collect::<Vec<_>>(), 0)?;
        let weight = Weight::stack(&stored.iter().map(|stored| stored.load(device)).collect::<candle_core::Result<Vec<_>>>()?)?;
        assert_eq!(bits(&weight.dequantize(DType::F32)?)?, bits(&whole)?);
        for (tokens, dtype) in [1, 5, 40].into_iter().flat_map(|tokens| DTYPES.map(|dtype| (tokens, dtype))) {
            let case = Case { tokens, dtype, shape: whole.dims2()?.into(), form: Form::Residual, ..PLAIN };
            let fused = |x: &[Tensor]| {
                let layer = Linear::new(weight.clone(), Some(x[2].clone())).with_norm(RmsNorm::new(x[1].clone(), 1e-5));
                Ok(vec![layer.forward_residual(&x[0], &x[3])?; 2])
            };
            compare_by(ensure_as_close, device, View::Fresh, &case.inputs()?[..4], fused, |x| case.plain(x, std::slice::from_ref(&whole), device))?;
        }
    }

    fn a_vocabulary_is_unpacked_in_slabs(device) {
        let (format, rows) = (Format::Q1_0, 151_669);
        let few = Random::new(1).tensor(&[7, 1024], 0.05, DType::F32)?;
        let blocks = format.encode(&few)?.repeat(rows / 7);
        let layer = Linear::new(format.load(&blocks, [rows, 1024], device)?, None);
        for tokens in [1, if device.is_cuda() { 2049 } else { 5 }] {
            let x = Random::new(2).tensor(&[tokens, 1024], 1., DType::F16)?;
            let weight = format.quantize(&few)?.dequantize(DType::F32)?;
            let last = layer.forward(&x.to_device(device)?)?.narrow(1, rows - 7, 7)?.contiguous()?;
            ensure_close(&last, &product(&x, &weight)?, &product(&exact(&x)?, &weight)?)?;
        }
    }

    fn a_fused_norm_does_not_overflow_f16(device) {
        let ones = |dims: &[usize]| filled(1., dims, DType::F16, device);
        let layer = Linear::new(Weight::dense(ones(&[3, 64])?)?, None).with_norm(RmsNorm::new((ones(&[64])? * 2.)?, 1e-6));
        assert_eq!(values(&layer.forward(&filled(60_000., &[1, 1, 64], DType::F16, device)?)?)?, [128.; 3]);
        let packed = Linear::new(Weight::quantized(QTensor::quantize_onto(&filled(127., &[3, 64], DType::F32, CPU)?, GgmlDType::Q8_0, device)?)?, None);
        let packed = packed.with_norm(RmsNorm::new((ones(&[64])? * 2.)?, 1e-6));
        assert_eq!(values(&packed.forward(&filled(60_000., &[1, 64], DType::F16, device)?)?)?, [127. * 128.; 3]);
        // Without its factor, the norm would take the first token past f16's range, and the second below it.
        let x = Tensor::new(&[[60_000f32], [1. / 1024.], [0.]], CPU)?.repeat((1, 64))?.to_dtype(DType::F16)?.to_device(device)?;
        for weight in [2., 1. / 16_384.] {
            let norm = RmsNorm::new((ones(&[64])? * weight)?, 1e-12);
            for (layer, each) in [(&layer, 1.), (&packed, 127.)] {
                let sum = 64. * weight * each;
                assert_eq!(values(&layer.clone().with_norm(norm.clone()).forward(&x)?)?, [[sum; 3], [sum; 3], [0.; 3]].concat());
            }
        }
        assert_eq!(layer.forward(&ones(&[2, 0, 64])?)?.dims(), [2, 0, 3]);
    }

    fn one_token_keeps_its_small_elements_at_any_size(device) {
        // The weights of the large elements are zero, so the result rests on those a 500th their size.
        let (mut random, format) = (Random::new(3), Format::Q2_0);
        let large = Tensor::from_iter((0..512).map(|i| f32::from(i % 50 == 7)), CPU)?;
        let weight = random.tensor(&[48, 512], 0.05, DType::F32)?.broadcast_mul(&(1. - &large)?)?;
        let (layer, weight) = (Linear::new(format.quantize(&weight.to_device(device)?)?, None), format.quantize(&weight)?.dequantize(DType::F32)?);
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

    fn a_few_tokens_far_from_zero_lose_nothing_to_the_codes_offset(device) {
        for (kind, dtype) in [Kind::Gguf("Q4_0"), Kind::Gguf("Q6_K"), KINDS[2]].into_iter().flat_map(|kind| [(kind, DType::BF16), (kind, DType::F16)]) {
            let stored = kind.store(&Random::new(1).tensor(&[128, 14_336], 0.01, DType::F32)?, 1)?;
            let x = (Random::new(2).tensor(&[4, 14_336], 0.002, DType::F32)? + 0.01)?.to_dtype(dtype)?;
            let got = Linear::new(stored.load(device)?, None).forward(&x.to_device(device)?)?;
            ensure_as_close(&got, &product(&x, &stored.values)?, &product(&exact(&x)?, &stored.values)?)?;
        }
    }

    fn one_token_has_any_size_for_any_kind(device) {
        for kind in [KINDS[3], Kind::Gguf("Q6_K"), Kind::Gguf("IQ4_XS"), Kind::Gguf("IQ2_S"), Kind::Checkpoint(checkpoints::FP8_BLOCKS)] {
            let stored = kind.store(&filled(0., &[512, 512], DType::F32, CPU)?, 1)?;
            let layer = Linear::new(stored.load(device)?, None);
            // Many elements are the largest number under a power of two, which may round up to it.
            let x = Random::new(3).tensor(&[1, 512], 1., DType::F32)?.clamp(-1.999, 1.999)?;
            for (dtype, size) in [(DType::F16, 1.), (DType::F16, 1. / 1024.), (DType::BF16, 1e-25), (DType::BF16, 1e30)] {
                let x = (&x * size)?.to_dtype(dtype)?;
                ensure_as_close(&layer.forward(&x.to_device(device)?)?, &product(&x, &stored.values)?, &product(&exact(&x)?, &stored.values)?)?;
            }
            let with_one = |element: f64| {
                let x = Tensor::from_iter((0..512).map(|i| if i == 77 { element } else { 0. }), CPU)?;
                values(&layer.forward(&x.to_dtype(DType::BF16)?.to_device(device)?)?)
            };
            assert_eq!(with_one(0.)?, [0.; 512]);
            assert!(with_one(f64::NAN)?.iter().all(|y| y.is_nan()));
            assert!(with_one(f64::INFINITY)?.iter().all(|y| !y.is_finite()));
        }
    }

    fn fp8_activations_are_rounded_once_and_only_if_asked_for(device) {
        use checkpoints::{ALL, FP8_BLOCKS, fp8_value};
        let ([.., by_tensor, unasked], [tokens, rows, columns]) = (ALL, [1026, 256, 640]);
        for (checkpoint, dtype) in [FP8_BLOCKS, by_tensor, unasked].into_iter().flat_map(|c| [(c, DType::BF16), (c, DType::F16)]) {
            let stored = Kind::Checkpoint(checkpoint).store(&filled(0., &[rows, columns], DType::F32, CPU)?, 1)?;
            let layer = Linear::new(stored.load(device)?, None);
            let error = |x: Tensor, view: View| {
                let x = x.to_dtype(dtype)?;
                let (got, want) = (exact(&layer.forward(&view.place(&x, device)?)?)?, product(&exact(&x)?, &stored.values)?);
                let of_tokens = ((got - &want)?.sqr()?.sum(1)? / want.sqr()?.sum(1)?)?.sqrt()?;
                anyhow::Ok(values(&of_tokens)?.into_iter().max_by(f64::total_cmp).unwrap())
            };
            // Each run that shares a scale holds the largest code, so rounding this changes nothing.
            let whole = (0..tokens * columns).map(|i| {
                let run = i / if checkpoint == FP8_BLOCKS { 128 } else { columns };
                let code = if i % 128 == 5 { 126 } else { i * 7919 % 251 % 126 + i % 3 % 2 * 128 };
                fp8_value(code as u8) / (16 << (run % 3)) as f32
            });
            assert!(error(Tensor::from_iter(whole, CPU)?.reshape((tokens, columns))?, View::Transposed)? < 1. / 256.);
            // Half of a code's last place is at most a sixteenth of it.
            let limit = if checkpoint == unasked || device.is_cpu() { 1. / 256. } else { 1. / 16. };
            assert!(error(Random::new(1).tensor(&[tokens, columns], 1., dtype)?, View::Fresh)? < limit);
        }
    }

    fn fp8_activations_take_every_form_of_layer(device) {
        let [.., by_tensor, _] = checkpoints::ALL;
        for (i, form) in FORMS.into_iter().enumerate() {
            // cuBLAS adds the residual itself only to a multiple of four tokens.
            for (checkpoint, tokens, dtype) in [(checkpoints::FP8_BLOCKS, 1028 + i % 2, DType::BF16), (by_tensor, 1029 - i % 2, DType::F16), (checkpoints::FP8_BLOCKS, 1029 - i % 2, DType::F16)] {
                let case = Case { kind: Kind::Checkpoint(checkpoint), form, tokens, shape: [256, 384], dtype, ..PLAIN };
                let inputs = case.inputs()?;
                let stored = inputs[4..].iter().zip(1..).map(|(like, seed)| case.kind.store(like, seed)).collect::<Result<Vec<_>>>()?;
                let on = |device, view: View| {
                    let placed = inputs.iter().map(|input| view.place(input, device)).collect::<Result<Vec<_>>>()?;
                    exact(&case.fused(&placed[..4], &stored)?[1])
                };
                // The CPU doesn't round to FP8. Half of a code's last place is at most a sixteenth of it.
                let wanted = on(CPU, View::Fresh)?;
                for view in [View::Fresh, VIEWS[i % VIEWS.len()]] {
                    let error = relative_error(&on(device, view)?, &wanted)?;
                    assert!(error < 1. / 16., "{form:?} {view:?}, {tokens} tokens of {dtype:?}: {error}");
                }
            }
        }
    }

    fn gradients_flow(device) {
        for kind in [Kind::Dense, KINDS[2], Kind::Checkpoint(checkpoints::GPTQ)] {
            let case = Case { kind, form: Form::Residual, tokens: 2, shape: [8, 256], dtype: DType::F32, ..PLAIN };
            let inputs = case.inputs()?;
            let stored = inputs[4..].iter().filter(|_| kind != Kind::Dense).map(|like| kind.store(like, 1)).collect::<Result<Vec<_>>>()?;
            let (free, fixed) = inputs.split_at(if kind == Kind::Dense { 5 } else { 4 });
            let fixed = fixed.iter().map(|t| View::Fresh.place(t, device)).collect::<Result<Vec<_>>>()?;
            ensure_gradients(device, free, |x| case.fused(&[x, &fixed].concat(), &stored))?;
        }
    }

    fn embeddings_and_stacks_of_every_kind(device) {
        let dense = Random::new(1).tensor(&[48, 256], 1., DType::F16)?.to_device(device)?;
        let kinds = [
            Weight::dense(View::Transposed.place(&dense.to_device(CPU)?, device)?)?,
            Format::Q1_0.quantize(&dense)?,
            Format::TQ2_0.quantize(&dense)?,
            Weight::quantized(QTensor::quantize(&dense, GgmlDType::Q8_0)?)?,
            Kind::Checkpoint(checkpoints::GPTQ).store(&dense, 1)?.load(device)?,
        ];
        let x = dense.narrow(0, 0, 2)?;
        for (weight, (dtype, index_dtype)) in kinds.iter().flat_map(|w| DTYPES.into_iter().zip(INDEX_DTYPES).map(move |d| (w, d))) {
            let ids = indices(&[47, 0, 9, 47], index_dtype)?;
            let want = weight.dequantize(dtype)?.to_device(CPU)?.contiguous()?.index_select(&ids.to_dtype(DType::U32)?, 0)?;
            assert_eq!(bits(&weight.embed(&View::Transposed.place(&ids, device)?, dtype)?)?, bits(&want)?);
            let result = weight.embed(&indices(&[1, 48], index_dtype)?.to_device(device)?, dtype);
            match device {
                Device::Cpu => assert_error(result, &["embed", "ids[1] is 48"]),
                _ => assert!(values(&result?.get(1)?)?.iter().all(|x| x.is_nan())),
            }
        }
        for (a, b) in kinds.iter().flat_map(|a| kinds.iter().map(move |b| (a, b))) {
            let apply = |weight: &Weight| Linear::new(weight.clone(), None).forward(&x);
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
            let layer = Linear::new(Weight::quantized(QTensor::quantize_onto(&dense, kind, device)?)?, None);
            let got = layer.forward(&View::Transposed.place(&x, device)?)?.to_device(CPU)?;
            let error = |y: &Tensor| anyhow::Ok(values(&(y - product(&x, &weight)?)?.sqr()?.mean_all()?)?[0].sqrt());
            assert!(error(&got)? < 1.2 * error(&product(&rounded, &weight)?)?, "{kind:?}, {tokens} tokens");
        }
    }

    fn f32_takes_16_bit_weights_on_the_cpu_alone(device) {
        for (dtype, tokens) in [DType::F16, DType::BF16].into_iter().flat_map(|dtype| [1, 2, 3, 12, 13].map(|tokens| (dtype, tokens))) {
            let (weight, x) = (Random::new(1).tensor(&[37, 2061], 0.02, dtype)?, Random::new(2).tensor(&[tokens, 2061], 1., DType::F32)?);
            let got = Linear::new(Weight::dense(weight.to_device(device)?)?, None).forward(&x.to_device(device)?);
            match device {
                Device::Cpu => ensure_close(&got?, &product(&x, &weight)?, &product(&exact(&x)?, &weight)?)?,
                _ => assert_error(got, &["the weight has dtype", "expected f32"]),
            }
        }
    }

    fn bad_arguments_are_named(device) {
        let of = |dims: &[usize], dtype| filled(1., dims, dtype, device).unwrap();
        let (weight, x) = (Weight::dense(of(&[4, 8], DType::F32))?, of(&[2, 8], DType::F32));
        let layer = Linear::new(weight.clone(), None);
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

on_each_device! {
    fn a_norm_and_a_residual_may_come_first(device) {
        use candle_fused::{GatedLinear, Linear, Quantization, RmsNorm, Weight, lowbit::Format, ops, reference};
        // Fewer steps than warps, as many, and more; and rows whose end is not aligned.
        for (i, (rows, columns, tokens)) in [(48, 256, 1), (4000, 1280, 1), (32, 3840, 1), (32, 4096, 1), (32, 4352, 1), (20, 512, 1), (32, 512, 3), (48, 256, 1)].into_iter().enumerate() {
            let (mut random, dtype) = (Random::new(i as u64), if i < 7 { DType::BF16 } else { DType::F16 });
            let mut make = |shape: &[usize], deviation| anyhow::Ok(random.tensor(shape, deviation, dtype)?.to_device(device)?);
            let (x, residual, dense) = (make(&[1, tokens, columns], 9.)?, make(&[1, tokens, columns], 1.)?, make(&[rows, columns], 0.03)?);
            let [first, own] = [make(&[columns], 1.)?, make(&[columns], 1.)?].map(|weight| RmsNorm::new(weight, 1e-6).with_unit_offset());
            let (q4, q1) = (Quantization::Q4K.apply(&dense, device)?, Format::Q1_0.quantize(&dense)?);
            let stack = Linear::new(Weight::stack(&[q4.clone(), q1])?, Some(make(&[2 * rows], 1.)?));
            let gated = GatedLinear::new(q4.clone(), q4)?.with_norm(own);
            let results = [stack.forward_norm_add(&x, &residual, &first)?, gated.forward_norm_add(&x, &residual, &first)?];
            let wide = RmsNorm::new(exact(first.weight())?, 1e-6).with_unit_offset();
            let exact = reference::rms_norm_add(&exact(&x)?, &exact(&residual)?, &wide)?;
            for ((y, sum), layer) in results.iter().zip([&stack as &dyn Module, &gated]) {
                ensure_close(sum, &ops::rms_norm_add(&x, &residual, &first)?, &exact)?;
                assert_eq!((y.dims(), bits(y)?), (layer.forward(sum)?.dims(), bits(&layer.forward(sum)?)?), "{rows} x {columns}");
            }
            assert_error(stack.forward_norm_add(&x, &dense, &first), &["residual has shape"]);
        }
    }
}

/// With so many tokens the CPU transposes the weight, and a task takes 96 of them by up to 384 rows.
#[test]
fn drawn_crowds_of_tokens() -> Result<()> {
    let sizes = (
        select(&[40, 95, 96, 97, 200][..]),
        select(&[1, 17, 47, 64, 113, 385, 1000][..]),
        select(&[1, 13, 97, 385, 800][..]),
    );
    let cases = (
        select(&FORMS[..]),
        select(&ACTIVATIONS[..]),
        sizes,
        select(&DTYPES[..]),
        select(&VIEWS[..]),
    );
    for_all(60, cases, |(form, activation, (tokens, rows, columns), dtype, view)| {
        Case {
            kind: Kind::Dense,
            form,
            activation,
            normed: false,
            tokens,
            shape: [rows, columns],
            dtype,
            view,
        }
        .check(CPU)
    })
}
