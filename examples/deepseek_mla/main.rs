//! Multi-head latent attention on random weights: prefill through `sdpa`, then decode through the
//! latent cache.

mod layer;

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::PagedKvCache;
use layer::{LATENT, Layer, PLAIN, ROPE, VALUE};

const HIDDEN: usize = 2048;
const HEADS: usize = 16;
const PROMPT: usize = 100;
const TOKENS: usize = 108;

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let dtype = if device.is_cuda() { DType::F16 } else { DType::F32 };
    let random = |name: &str, rows, columns: usize| {
        Tensor::randn(0f32, (columns as f32).powf(-0.5), (rows, columns), &device)
            .map(|w| (format!("{name}.weight"), w))
    };
    let weights = [
        random("q_proj", HEADS * (PLAIN + ROPE), HIDDEN)?,
        random("kv_a_proj_with_mqa", LATENT + ROPE, HIDDEN)?,
        random("kv_b_proj", HEADS * (PLAIN + VALUE), LATENT)?,
        random("o_proj", HIDDEN, HEADS * VALUE)?,
        ("kv_a_layernorm.weight".into(), Tensor::ones(LATENT, DType::F32, &device)?),
    ];
    let vb = candle_nn::VarBuilder::from_tensors(weights.into(), dtype, &device);
    let layer = Layer::load(HIDDEN, HEADS, TOKENS, vb)?;
    let mut cache = PagedKvCache::new(Layer::cache().num_blocks(2), dtype, &device)?;
    let (seq, x) = (
        cache.add_sequence(),
        Tensor::randn(0f32, 1., (TOKENS, HIDDEN), &device)?.to_dtype(dtype)?,
    );

    let step = cache.begin_step(&[(seq, PROMPT)])?;
    println!("prefill: {:?}", layer.forward(&x.narrow(0, 0, PROMPT)?, &step)?);
    step.commit();
    for position in PROMPT..TOKENS {
        let step = cache.begin_step(&[(seq, 1)])?;
        println!("position {position}: {:?}", layer.forward(&x.narrow(0, position, 1)?, &step)?);
        step.commit();
    }
    let (cached, expanded) = (LATENT + ROPE, HEADS * (PLAIN + ROPE + VALUE));
    println!("The cache holds {cached} values a token, where K and V would take {expanded}.");
    Ok(())
}
