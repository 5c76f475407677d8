//! Whisper's encoder, whose peer is in `peers.py`.

#[allow(dead_code, reason = "only the encoder is timed")]
#[path = "../../examples/transcribe/whisper.rs"]
mod whisper;

use crate::bench::{Bench, OURS, Work};
use crate::stock::RandomBackend;
use anyhow::Result;
use candle_core::DType;
use candle_nn::VarBuilder;

pub fn run(bench: &Bench) -> Result<()> {
    [1, 16].into_iter().try_for_each(|clips| whisper_large(bench, clips))
}

fn whisper_large(bench: &Bench, clips: usize) -> Result<()> {
    let name = format!("encoder Whisper large-v3, batch of {clips}");
    if !bench.wants(&name) || bench.device.is_cpu() {
        return Ok(());
    }
    let config = serde_json::from_value(serde_json::json!({
        "num_mel_bins": 128, "max_source_positions": 1500, "max_target_positions": 448, "vocab_size": 51866,
        "d_model": 1280, "encoder_layers": 32, "decoder_layers": 32,
    }))?;
    let weights =
        VarBuilder::from_backend(Box::new(RandomBackend), DType::BF16, bench.device.clone());
    let (encoder, mel) =
        (whisper::Encoder::load(&config, weights)?, bench.random((clips, 3000, 128), DType::BF16)?);
    let micros = bench.eagerly(|| encoder.forward(&mel).map(drop))?;
    bench.report(&name, OURS, Work::Tokens(1500 * clips), micros);
    Ok(())
}
