//! Products on the CPU that round their activations. `.ci/run` runs these with each instruction set.

use crate::support::layer_case::product;
use crate::support::weights::{Kind, every_kind};
use crate::support::*;
use anyhow::Context;
use candle_fused::{GatedLinear, Linear, Weight};
use rand::Rng;

/// A weight of each kind, and its values.
fn weights(rows: usize, columns: usize) -> impl Iterator<Item = Result<(Kind, Weight, Tensor)>> {
    every_kind().into_iter().map(move |kind| {
        let shape = [rows, columns.next_multiple_of(kind.width_unit().unwrap_or(1))];
        let stored = kind.store(&Random::new(1).tensor(&shape, 1., DType::F32)?, 2)?;
        Ok((kind, stored.load(CPU)?.round_activations(), stored.values))
    })
}

/// Rounding to 8 bits or to bf16 leaves these as they are. Each 32 columns have their own scale, unless they
/// are to be permuted.
fn whole_numbers(tokens: usize, columns: usize, is_permuted: bool) -> Result<Tensor> {
    let mut random = Random::new(tokens as u64).0;
    let element = |i: usize| {
        let (token, column) = (i / columns, i % columns);
        if is_permuted {
            return random.random_range(-1..=1) as f32 * 127.;
        }
        let code = if column % 16 == 0 { -127 } else { random.random_range(-127..=127) };
        code as f32 / (16 << ((token + column / 32) % 4)) as f32
    };
    Ok(Tensor::from_iter((0..tokens * columns).map(element), CPU)?.reshape((tokens, columns))?)
}

fn ensure_exact(kind: Kind, stored: &Weight, weight: &Tensor, tokens: usize) -> Result<()> {
    let layer = Linear::new(stored.clone(), None);
    let is_permuted = matches!(kind, Kind::Checkpoint(format) if format.act_order);
    let x = whole_numbers(tokens, weight.dim(1)?, is_permuted)?;
    let error = (exact(&layer.forward(&x)?)? - product(&exact(&x)?, weight)?)?.abs()?;
    // Offsets are summed apart from the codes, so the bound is one of the largest weight.
    let largest = exact(weight)?.abs()?.max_keepdim(1)?.t()?;
    let terms = exact(&x)?.abs()?.sum_keepdim(1)?.matmul(&largest)?;
    let within = |(error, terms): (f64, f64)| error <= terms * f64::from(f32::EPSILON);
    anyhow::ensure!(
        values(&error)?.into_iter().zip(values(&terms)?).all(within),
        "{tokens} tokens"
    );
    Ok(())
}

#[test]
fn nothing_else_is_rounded() -> Result<()> {
    // 64 tokens share a record's decoding, and those take 2,048 columns at a time.
    let cases: [(_, _, &[_]); 3] =
        [(24, 1, &[1, 3]), (72, 577, &[1, 2, 63, 64, 65, 130]), (16, 2400, &[1, 64])];
    for (rows, columns, counts) in cases {
        for each in weights(rows, columns) {
            let (kind, packed, weight) = each?;
            for &tokens in counts {
                ensure_exact(kind, &packed, &weight, tokens)
                    .with_context(|| format!("{kind:?}, {:?}", weight.dims()))?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_weight_in_bf16_takes_any_number_of_tokens() -> Result<()> {
    // The GEMM starts at 10 or 40 tokens, takes 256 together, and sums runs of 2,048 steps.
    for (shape, tokens) in [[7, 2], [50, 131], [13, 4200]]
        .into_iter()
        .flat_map(|shape| [9, 10, 17, 39, 40, 113, 257].map(|n| (shape, n)))
    {
        let weight = Random::new(1).tensor(&shape, 1., DType::BF16)?;
        let dense = Weight::dense(weight.clone())?.round_activations();
        ensure_exact(Kind::Dense, &dense, &weight, tokens).with_context(|| format!("{shape:?}"))?;
    }
    Ok(())
}

#[test]
fn an_element_goes_to_the_nearest_of_255_steps() -> Result<()> {
    let identity = (Tensor::eye(64, DType::F32, CPU)? * 127.)?;
    let weight = candle_fused::Quantization::Q8_0.apply(&identity, CPU)?.round_activations();
    let x = Random::new(1).tensor(&[5, 64], 3., DType::F32)?;
    let got = values(&Linear::new(weight, None).forward(&x)?)?;
    for (got, x) in got.chunks(16).zip(values(&x)?.chunks(16)) {
        let step = x.iter().fold(0., |most, x| x.abs().max(most)) / 127.;
        for (got, x) in got.iter().zip(x) {
            assert!((got / 127. / step - (x / step).round()).abs() < 1e-3, "{got} for {x}");
        }
    }
    Ok(())
}

#[test]
fn a_token_has_the_same_bits_in_any_batch_and_on_any_threads() -> Result<()> {
    let pool = |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    let (one, five) = (pool(1)?, pool(5)?);
    for each in weights(504, 300) {
        let (kind, packed, weight) = each?;
        let layer = GatedLinear::new(packed.clone(), packed)?;
        let x = Random::new(2).tensor(&[70, weight.dim(1)?], 1., DType::F32)?;
        let run = |x: &Tensor| candle_fused::batch_invariant(|| layer.forward(x));
        let whole = one.install(|| run(&x))?;
        for (first, tokens) in [(0, 70), (0, 1), (69, 1), (60, 7)] {
            let part = five.install(|| run(&x.narrow(0, first, tokens)?))?;
            assert!(
                bits(&part)? == bits(&whole.narrow(0, first, tokens)?)?,
                "{kind:?}, {tokens} tokens"
            );
        }
    }
    Ok(())
}

#[test]
fn a_token_that_is_not_finite_spoils_only_itself() -> Result<()> {
    for each in weights(24, 64) {
        let (kind, packed, weight) = each?;
        let columns = weight.dim(1)?;
        let mut x = vec![0f32; 4 * columns];
        (x[3], x[columns + 40], x[2 * columns]) = (f32::NAN, f32::INFINITY, 1e-44);
        let y = values(&Linear::new(packed, None).forward(&Tensor::from_vec(
            x,
            (4, columns),
            CPU,
        )?)?)?;
        assert!(y[..48].iter().all(|y| !y.is_finite()), "{kind:?}");
        assert!(y[48..].iter().all(|y| y.abs() < 1e-30), "{kind:?}");
    }
    Ok(())
}
