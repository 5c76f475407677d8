//! The DeepSeek-V2 example's layer, against the expanded form in f64 and against `transformers`.

#[path = "../../examples/deepseek_mla/layer.rs"]
mod layer;

use crate::support::{paged_case::biased, *};
use candle_fused::{
    AttentionOptions, LatentAttention, PagedKvCache, RmsNorm, RopeConfig, RopeTable, reference,
};
use layer::{LATENT, Layer, PLAIN, ROPE, VALUE};
use std::collections::HashMap;

const HEADS: usize = 2;
const TOKENS: usize = 80;

fn fixture() -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load("tests/data/deepseek_layer.safetensors", CPU)?)
}

/// With K and V for every head, and no cache.
fn expanded(tensors: &HashMap<String, Tensor>) -> Result<Tensor> {
    let get = |name: &str| exact(&tensors[&format!("{name}.weight")]);
    let linear = |x: &Tensor, name| anyhow::Ok(x.matmul(&get(name)?.t()?)?);
    let by_head = |x: Tensor, heads| x.reshape((1, TOKENS, heads, ()))?.transpose(1, 2);
    let angles =
        (0..TOKENS * ROPE / 2).map(|i| (i / 32) as f64 * 1e4f64.powf(-((i % 32) as f64) / 32.));
    let angles = Tensor::from_iter(angles, CPU)?.reshape((TOKENS, ()))?;
    let rotate = |x: Tensor| reference::rope_i(&x, &angles.cos()?, &angles.sin()?);

    let x = exact(&tensors["input"])?;
    let (query, compressed) =
        (by_head(linear(&x, "q_proj")?, HEADS)?, linear(&x, "kv_a_proj_with_mqa")?);
    let latent =
        reference::rms_norm(&compressed.narrow(1, 0, LATENT)?, &get("kv_a_layernorm")?, 1e-6)?;
    let both = by_head(linear(&latent, "kv_b_proj")?, HEADS)?;
    let rope_key =
        rotate(by_head(compressed.narrow(1, LATENT, ROPE)?, 1)?)?.repeat((1, HEADS, 1, 1))?;
    let q = Tensor::cat(&[query.narrow(3, 0, PLAIN)?, rotate(query.narrow(3, PLAIN, ROPE)?)?], 3)?;
    let k = Tensor::cat(&[both.narrow(3, 0, PLAIN)?, rope_key], 3)?;
    let attended =
        reference::sdpa(&q, &k, &both.narrow(3, PLAIN, VALUE)?, None, true, 192f32.powf(-0.5), 1.)?;
    linear(&attended.transpose(1, 2)?.reshape((TOKENS, ()))?, "o_proj")
}

fn relative_error(got: &Tensor, want: &Tensor) -> Result<f64> {
    let (got, want) = (exact(got)?, exact(want)?);
    Ok(values(&((got - &want)?.abs()?.max_all()? / want.abs()?.max_all()?)?)?[0])
}

on_each_device! {
    fn sinks_alibi_and_a_window_hold_in_the_absorbed_form_too(device) {
        let (mut random, dtype) = (Random::new(3), DType::F16);
        let mut draw = |dims: &[usize], scale| anyhow::Ok(random.tensor(dims, scale, dtype)?.to_device(device)?);
        let (expand, query) = (draw(&[HEADS, PLAIN + VALUE, LATENT], 0.05)?, draw(&[TOKENS, HEADS, PLAIN + ROPE], 1.)?);
        let (compressed, norm) = (draw(&[TOKENS, LATENT + ROPE], 1.)?, RmsNorm::new(draw(&[LATENT], 1.)?, 1e-6));
        let plain = LatentAttention::new(&expand, PLAIN, norm, 0.1)?;
        let layer = plain.clone().with_options(biased(AttentionOptions::new(0.1).sliding_window(50), HEADS, [true; 2], device)?);
        let rope = RopeTable::new(&RopeConfig::new(ROPE, 1e4).trailing(), TOKENS, device)?;
        let run = |layer: &LatentAttention, counts: &[usize]| {
            let mut cache = PagedKvCache::new(Layer::cache().num_blocks(2), dtype, device)?;
            let (seq, mut outputs) = (cache.add_sequence(), Vec::new());
            for &count in counts {
                let first = cache.sequence_len(seq)?;
                let step = cache.begin_step(&[(seq, count)])?;
                outputs.push(layer.attend(&step, 0, &query.narrow(0, first, count)?, &compressed.narrow(0, first, count)?, &rope)?);
                step.commit();
            }
            anyhow::Ok(Tensor::cat(&outputs, 0)?)
        };
        // A whole prompt is expanded, and goes through dense attention.
        let want = run(&layer, &[TOKENS])?;
        assert!(relative_error(&run(&layer, &[1, 70, 8, 1])?, &want)? < 4e-3);
        assert!(relative_error(&run(&plain, &[TOKENS])?, &want)? > 0.1);
    }

    fn prefill_then_decode_equals_the_expanded_layer(device) {
        let tensors = fixture()?;
        let want = expanded(&tensors)?;
        for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 4e-3)] {
            let vb = candle_nn::VarBuilder::from_tensors(tensors.clone(), dtype, device);
            let (x, layer) = (vb.get((TOKENS, 64), "input")?, Layer::load(64, HEADS, TOKENS, vb)?);
            let mut cache = PagedKvCache::new(Layer::cache().num_blocks(2), dtype, device)?;
            let (seq, mut outputs) = (cache.add_sequence(), Vec::new());
            // A prefill, a chunk over that prefix, a few tokens at once, and single ones.
            for count in [35, 40, 3, 1, 1] {
                let first = cache.sequence_len(seq)?;
                let (step, x) = (cache.begin_step(&[(seq, count)])?, x.narrow(0, first, count)?);
                outputs.push(layer.forward(&x, &step)?);
                step.commit();
            }
            for want in [&want, &tensors["output"]] {
                let error = relative_error(&Tensor::cat(&outputs, 0)?, want)?;
                assert!(error < tolerance, "{dtype:?} is off by {error}");
            }
        }
    }
}
