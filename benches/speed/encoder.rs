//! The examples' encoders: BERT on packed sentences, beside candle-transformers' on padded ones, and
//! Whisper's, whose peer is in `peers.py`.

#[path = "../../examples/embed/bert.rs"]
mod bert;
#[allow(dead_code, reason = "only the encoder is timed")]
#[path = "../../examples/transcribe/whisper.rs"]
mod whisper;

use crate::bench::{Bench, OURS, Work};
use crate::stock::RandomBackend;
use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_fused::PackedSequences;
use candle_nn::VarBuilder;
use candle_transformers::models::bert::BertModel;
use rand::{Rng, SeedableRng, rngs::StdRng};

const SENTENCES: usize = 256;

pub fn run(bench: &Bench) -> Result<()> {
    mini_lm(bench)?;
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

fn mini_lm(bench: &Bench) -> Result<()> {
    let name = "model all-MiniLM-L6-v2 256 sentences";
    if !bench.wants(name) || bench.device.is_cpu() {
        return Ok(());
    }
    let json = serde_json::json!({
        "model_type": "bert", "hidden_act": "gelu", "vocab_size": 30522, "type_vocab_size": 2,
        "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12,
        "max_position_embeddings": 512, "layer_norm_eps": 1e-12, "hidden_dropout_prob": 0.,
        "initializer_range": 0.02, "pad_token_id": 0,
    });
    let (device, mut rng) = (&bench.device, StdRng::seed_from_u64(0));
    let weights = || VarBuilder::from_backend(Box::new(RandomBackend), DType::F32, device.clone());
    let config: bert::Config = serde_json::from_value(json.clone())?;
    let longest = config.max_position_embeddings / 4;
    let lens: Vec<usize> = (0..SENTENCES).map(|_| rng.random_range(8..=longest)).collect();
    let tokens = lens.iter().sum();
    let ids: Vec<u32> = (0..SENTENCES * longest).map(|_| rng.random_range(0..30522)).collect();

    let ours = bert::Bert::load(&config, weights())?;
    let micros = bench.eagerly(|| {
        let sequences = PackedSequences::new(&lens, device)?;
        ours.embed(&Tensor::new(&ids[..tokens], device)?, &sequences).map(drop)
    })?;
    bench.report(name, OURS, Work::Tokens(tokens), micros);

    let stock = BertModel::load(weights(), &serde_json::from_value(json)?)?;
    let micros = bench.eagerly(|| {
        let kept = lens.iter().flat_map(|&len| (0..longest).map(move |at| u32::from(at < len)));
        let mask = Tensor::from_iter(kept, device)?.reshape((SENTENCES, longest))?;
        let ids = Tensor::from_slice(&ids, mask.shape(), device)?;
        let hidden = stock.forward(&ids, &ids.zeros_like()?, Some(&mask))?;
        hidden.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1).map(drop)
    })?;
    bench.report(name, "stock candle", Work::Tokens(tokens), micros);
    Ok(())
}
