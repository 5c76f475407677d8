//! Our own product of FP8 weights and FP8 tokens, and the gating that is part of rounding those. `linear` has cuBLAS's.

use crate::support::checkpoints::{ALL, Checkpoint, FP8_BLOCKS, fp8_value};
use crate::support::layer_case::*;
use crate::support::weights::Kind;
use crate::support::*;
use candle_fused::safetensors::Safetensors;
use candle_fused::{Activation, GatedLinear, Linear, RmsNorm};

const BY_TENSOR: Checkpoint = ALL[ALL.len() - 2];

/// Each run of 128 holds the largest code, and a token has one scale, so rounding it changes nothing.
fn exact_tokens([tokens, columns]: [usize; 2], dtype: DType) -> Result<Tensor> {
    let elements = (0..tokens * columns).map(|i| {
        let code = if i % 128 == 5 { 126 } else { i * 7919 % 251 % 126 + i % 3 % 2 * 128 };
        fp8_value(code as u8) / (16 << (i / columns % 3)) as f32
    });
    Ok(Tensor::from_iter(elements, CPU)?.reshape((tokens, columns))?.to_dtype(dtype)?)
}

/// The largest of any token.
fn error(got: &Tensor, wanted: &Tensor) -> Result<f64> {
    let squares = (exact(got)? - wanted)?.sqr()?.sum(1)?;
    let of_tokens = values(&(squares / wanted.sqr()?.sum(1)?)?.sqrt()?)?;
    anyhow::ensure!(!of_tokens.iter().any(|error| error.is_nan()));
    Ok(of_tokens.into_iter().fold(0., f64::max))
}

on_each_device! {
    // They are around the tiles of tokens, with a short last block of columns, columns in clusters, and blocks of two heights.
    // The last two have tokens that are too wide for the rounding to hold.
    fn tokens_that_need_no_rounding_keep_their_product(device) {
        let sizes = [(33, [256, 640]), (64, [144, 128]), (65, [256, 4224]), (130, [28_672, 128]), (257, [384, 1024]), (1024, [128, 384]), (34, [128, 16_512]), (1025, [128, 16_512])];
        for (i, (tokens, shape)) in sizes.into_iter().enumerate() {
            for (j, checkpoint) in [FP8_BLOCKS, BY_TENSOR].into_iter().enumerate() {
                let stored = Kind::Checkpoint(checkpoint).store(&filled(0., &shape, DType::F32, CPU)?, 1)?;
                let x = exact_tokens([tokens, shape[1]], [DType::BF16, DType::F16][(i + j) % 2])?;
                let layer = Linear::new(stored.load(device)?, None);
                let wanted = exact(&product(&x.to_dtype(DType::F32)?, &stored.values)?)?;
                // A weight's first use waits for it, and later ones read it early.
                for view in [View::Transposed, View::Fresh] {
                    let error = error(&layer.forward(&view.place(&x, device)?)?, &wanted)?;
                    assert!(error < 1. / 256., "{tokens} tokens, {shape:?}, {checkpoint:?}: {error}");
                }
            }
        }
    }

    // Up to 32 tokens stay in 16 bits on every GPU. The scale lies halfway between two numbers of bf16, so rounding it would cost 0.4%.
    fn a_tensors_one_scale_biases_no_result(device) {
        let (mut files, _) = BY_TENSOR.draw([256, 512], &mut Random::new(1))?;
        files.put("w.weight_scale", &Tensor::new((1. + 1f32 / 256.) / 1024., CPU)?)?;
        let folder = files.write()?;
        let weight = Safetensors::open(&folder)?.weight("w.weight", DType::F32, device)?;
        let (dequantized, layer) = (exact(&weight.dequantize(DType::F32)?)?, Linear::new(weight, None));
        for tokens in [1, 8, 9, 32] {
            let x = Random::new(2).tensor(&[tokens, 512], 1., DType::BF16)?;
            let (wanted, x) = (product(&exact(&x)?, &dequantized)?, x.to_device(device)?);
            for got in [layer.forward(&x)?, candle_fused::batch_invariant(|| layer.forward(&x))?] {
                let gain = values(&((exact(&got)? * &wanted)?.sum_all()? / wanted.sqr()?.sum_all()?)?)?[0];
                assert!((gain - 1.).abs() < 1. / 512., "{tokens} tokens: {gain}");
            }
        }
    }

    fn blocks_may_have_scales_of_any_size(device) {
        let (mut files, _) = FP8_BLOCKS.draw([128, 1024], &mut Random::new(1))?;
        for scales in [[0., 1e-3, 0., 0., -2e-3, 1e-30, 0., 1e-3], [1e-20, 1e8, 1e-3, 1e8, 0., 0., 0., 0.]] {
            files.put("w.weight_scale_inv", &Tensor::from_iter(scales.map(|scale: f32| scale), CPU)?.reshape((1, 8))?)?;
            let folder = files.write()?;
            let weight = Safetensors::open(&folder)?.weight("w.weight", DType::F32, device)?;
            // Hopper multiplies 20 tokens in 16 bits, and 70 in FP8.
            for tokens in [20, 70] {
                let x = exact_tokens([tokens, 1024], DType::BF16)?;
                let wanted = product(&exact(&x)?, &exact(&weight.dequantize(DType::F32)?)?)?;
                let error = error(&Linear::new(weight.clone(), None).forward(&x.to_device(device)?)?, &wanted)?;
                assert!(error < 1. / 256., "{tokens} tokens, {scales:?}: {error}");
            }
        }
    }

    fn every_form_of_layer_has_its_norm_and_its_epilogue(device) {
        for (i, form) in FORMS.into_iter().enumerate() {
            for (checkpoint, tokens, dtype) in [(FP8_BLOCKS, 40 + i, DType::BF16), (BY_TENSOR, 200 + i, DType::F16)] {
                let case = Case { kind: Kind::Checkpoint(checkpoint), form, tokens, shape: [256, 384], dtype, ..PLAIN };
                let inputs = case.inputs()?;
                let stored = inputs[4..].iter().zip(1..).map(|(like, seed)| case.kind.store(like, seed)).collect::<Result<Vec<_>>>()?;
                let on = |device, view: View| {
                    let placed = inputs.iter().map(|input| view.place(input, device)).collect::<Result<Vec<_>>>()?;
                    exact(&case.fused(&placed[..4], &stored)?[1])
                };
                // The CPU doesn't round to FP8. Half of a code's last place is at most a sixteenth of it.
                let error = relative_error(&on(device, VIEWS[i % VIEWS.len()])?, &on(CPU, View::Fresh)?)?;
                assert!(error < 1. / 16., "{form:?}, {tokens} tokens: {error}");
            }
        }
    }

    fn a_whole_block_of_fp8_activations_has_the_bits_of_its_two_layers(device) {
        for (checkpoint, tokens, activation) in [(FP8_BLOCKS, 1028, Activation::Silu), (BY_TENSOR, 1027, Activation::NewGelu), (BY_TENSOR, 1028, Activation::Silu), (FP8_BLOCKS, 3, Activation::Silu)] {
            let weight = |shape: [usize; 2], seed| Kind::Checkpoint(checkpoint).store(&filled(0., &shape, DType::F32, CPU)?, seed)?.load(device).map_err(anyhow::Error::from);
            let x = Random::new(1).tensor(&[tokens, 128], 1., DType::BF16)?.to_device(device)?;
            let norm = RmsNorm::new(x.get(0)?, 1e-5);
            let gated = GatedLinear::new(weight([2176, 128], 1)?, weight([2176, 128], 2)?)?.with_activation(activation).with_norm(norm);
            let down = Linear::new(weight([128, 2176], 3)?, None);
            assert!(bits(&gated.forward_through(&x, &down, Some(&x))?)? == bits(&down.forward_residual(&gated.forward(&x)?, &x)?)?);
            assert_error(gated.forward_through(&x, &Linear::new(weight([128, 128], 3)?, None), None), &["[.., 128]"]);
        }
    }
}
