//! Products that round their activations. `.ci/run` runs these with each instruction set. On a GPU they
//! round only in a build for a GeForce card, such as one with `CANDLE_FUSED_COMPUTE_CAP=89`.

use crate::support::layer_case::product;
use crate::support::weights::{Kind, every_kind};
use crate::support::*;
use anyhow::Context;
use candle_fused::experts::{Experts, Routing};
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

on_each_device! {
    fn many_tokens_in_16_bits_lose_nothing_else(device) {
        for (i, kind) in every_kind().into_iter().enumerate() {
            // The wide one's columns are shared among blocks.
            let (rows, columns, tokens) = [(136, 544usize, 130usize), (24, 2080, 65), (72, 256, 300)][i % 3];
            // An FP8 weight has no int8 kernel. Past 256 tokens it may go to cuBLAS, which initcheck and racecheck can't follow.
            let tokens = if matches!(kind, Kind::Checkpoint(format) if format.is_float()) { tokens.min(256) } else { tokens };
            let shape = [rows, columns.next_multiple_of(kind.width_unit().unwrap_or(8))];
            let stored = kind.store(&Random::new(1).tensor(&shape, 0.05, DType::F32)?, 2)?;
            let is_permuted = matches!(kind, Kind::Checkpoint(format) if format.act_order);
            let x = (whole_numbers(tokens, shape[1], is_permuted)? / 256.)?.to_dtype(DType::BF16)?;
            let got = Linear::new(stored.load(device)?.round_activations(), None).forward(&x.to_device(device)?)?;
            ensure_as_close(&got, &product(&x, &stored.values)?, &product(&exact(&x)?, &stored.values)?).with_context(|| format!("{kind:?}"))?;
        }
    }

    fn whole_layers_are_off_by_a_rounding_to_8_bits(device) {
        // Each rounding leaves about 0.5% of a normal distribution. A gate has two products, and an expert three.
        for (kinds, dtype) in [(["Q4_K", "Q6_K"], DType::BF16), (["Q8_0", "Q8_0"], DType::F16)] {
            let mut random = Random::new(3);
            let mut weight = |kind, seed| Kind::Gguf(kind).store(&random.tensor(&[768, 256], 0.06, DType::F32)?, seed)?.load(device).map_err(anyhow::Error::from);
            let [gate, up, down] = [weight(kinds[0], 1)?, weight(kinds[0], 2)?, weight(kinds[1], 3)?];
            let gain = values(&gate.dequantize(DType::F32)?.sqr()?.sum(1)?.mean_all()?.sqrt()?)?[0];
            let x = random.tensor(&[200, 256], 1. / gain as f32, dtype)?.to_device(device)?;
            let chosen = Tensor::from_iter((0..400u32).map(|pair| pair % 7 % 3), device)?.reshape((200, 2))?;
            let routing = Routing::new(chosen, filled(0.01, &[200, 2], DType::F32, device)?);
            let results = |of: fn(&Weight) -> Weight| {
                let stack = Linear::new(Weight::stack(&[of(&gate), of(&down)])?, None);
                let experts = Experts::new(3, of(&gate), of(&up), of(&down))?;
                anyhow::Ok([stack.forward(&x)?, GatedLinear::new(of(&gate), of(&up))?.forward(&x)?, experts.forward_routed(&x, &routing)?])
            };
            for (got, plain) in results(|weight| weight.clone().round_activations())?.iter().zip(results(Weight::clone)?) {
                let error = relative_error(got, &plain)?;
                assert!(error < 0.02, "{kinds:?}: {error}");
            }
        }
    }
}

#[cfg(all(feature = "cuda", feature = "models"))]
#[test]
fn cuda_leaves_the_heads_activations_unrounded() -> Result<()> {
    use candle_fused::engine::{Engine, EngineConfig, HiddenStates, Request};

    let (_gpu, device) = (share_gpu(), Device::new_cuda(0)?);
    // The first has a head of its own, and the second uses its embedding.
    for (name, head) in [
        ("quantized/k-quants.gguf", "output.weight"),
        ("gguf/qwen3-q2_0-g64.gguf", "token_embd.weight"),
    ] {
        let stored = goldens::Stored::named(name);
        let model = stored.open()?.round_activations(true).load(DType::F16, &device)?;
        let engine = Engine::new(model, EngineConfig::new().room_for(vec![101]))?;
        let request = Request::new(Vec::from_iter(1..=100)).max_tokens(1).prompt_logprobs(true);
        let event =
            &crate::engine::events(&engine, [request.hidden_states(HiddenStates::All)])?[0][0];

        let weight =
            candle_fused::gguf::Gguf::open(&stored.model)?.tensor(head, DType::F32, CPU)?;
        let logits = product(&Tensor::new(event.hidden_states[..99].to_vec(), CPU)?, &weight)?;
        let next = Tensor::arange(2u32, 101, CPU)?.unsqueeze(1)?;
        let wanted = candle_nn::ops::log_softmax(&logits, 1)?.gather(&next, 1)?.squeeze(1)?;
        let root_mean_square = |y: Tensor| anyhow::Ok(values(&y.sqr()?.mean_all()?.sqrt()?)?[0]);
        let error = root_mean_square((Tensor::new(&event.prompt_logprobs[..], CPU)? - wanted)?)?;
        // Rounding to int8 would leave about 0.5% of a logit, and f16 leaves a tenth of that.
        let share = error / root_mean_square(logits)?;
        assert!(share < 0.002, "{name}: {share}");
    }
    Ok(())
}
