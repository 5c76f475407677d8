//! Each model with a job for it, small or in a published shape.

use super::{HAS_FLASH_ATTN, published};
use crate::setting::{Load, Run, Setting, quantized};
use anyhow::Result;
use candle::quantized::gguf_file::{self, Value};
use candle::{Device, Tensor};
use published::stable_diffusion::unet_2d;
use published::{bert, clip, flux, modernbert, paligemma, quantized_llama, qwen3, t5, whisper};
use serde_json::{from_value, json};

pub const JOBS: [(&str, Load); 11] = [
    ("Qwen3 0.6B, prefill of 2048", |s| decoder(s, s.pick(70, 2048), 0)),
    ("Qwen3 0.6B, 32 tokens after 128", |s| decoder(s, s.pick(9, 128), s.pick(3, 32))),
    ("Llama 1B in Q4_K, 32 tokens after 128", quantized_decoder),
    ("BERT base, 32 x 128", bert),
    ("ModernBERT base, 8 x 512", modern_bert),
    ("T5 base, 16 tokens after 512", t5),
    ("Whisper small, 30 s and 32 tokens", whisper),
    ("CLIP ViT-B/32, 32 images and texts", clip),
    ("PaliGemma 3B, an image and 16 tokens", vision_language),
    ("Stable Diffusion 1.5 UNet, 2 x 64 x 64", unet),
    ("Flux schnell, 1024 + 256 tokens", flux),
];

/// The logits after a prompt and after each of `steps` tokens. `forward` takes ids and their offset.
fn generate(
    prompt: &Tensor,
    steps: usize,
    mut forward: impl FnMut(&Tensor, usize) -> candle::Result<Tensor>,
) -> candle::Result<Tensor> {
    let mut logits = vec![forward(prompt, 0)?.flatten_all()?];
    for step in 0..steps {
        logits.push(forward(&prompt.narrow(1, step, 1)?, prompt.dim(1)? + step)?.flatten_all()?);
    }
    Tensor::cat(&logits, 0)
}

fn decoder(s: &Setting, len: usize, steps: usize) -> Result<Run> {
    let [vocab, hidden, layers, heads] = s.pick([100, 64, 2, 4], [151_936, 1024, 28, 16]);
    let config = from_value(json!({
        "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": heads / 2, "head_dim": 128, "attention_bias": false,
        "max_position_embeddings": 2048, "max_window_layers": layers, "tie_word_embeddings": true,
        "rope_theta": 1e6, "rms_norm_eps": 1e-6, "use_sliding_window": false, "hidden_act": "silu",
    }))?;
    let (mut model, prompt) = (qwen3::ModelForCausalLM::new(&config, s.weights())?, s.ids(1, len)?);
    Ok(Box::new(move || {
        model.clear_kv_cache();
        generate(&prompt, steps, |ids, offset| model.forward(ids, offset))
    }))
}

fn quantized_decoder(s: &Setting) -> Result<Run> {
    let [vocab, hidden, layers] = s.pick([100, 256, 2], [128_256, 2048, 16]);
    let (heads, ffn, kv) = (hidden / 64, 4 * hidden, hidden / 4);
    let mut shapes =
        vec![("token_embd".to_owned(), vec![vocab, hidden]), ("output_norm".into(), vec![hidden])];
    let parts: [(_, &[usize]); 9] = [
        ("attn_norm", &[hidden]),
        ("attn_q", &[hidden, hidden]),
        ("attn_k", &[kv, hidden]),
        ("attn_v", &[kv, hidden]),
        ("attn_output", &[hidden, hidden]),
        ("ffn_norm", &[hidden]),
        ("ffn_gate", &[ffn, hidden]),
        ("ffn_up", &[ffn, hidden]),
        ("ffn_down", &[hidden, ffn]),
    ];
    shapes.extend((0..layers).flat_map(|layer| {
        parts.map(|(part, shape)| (format!("blk.{layer}.{part}"), shape.into()))
    }));
    let tensors =
        shapes.iter().map(|(name, shape)| Ok((format!("{name}.weight"), quantized(name, shape)?)));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let count = |n: usize| Value::U32(n as u32);
    let keys = [
        ("llama.attention.head_count", &count(heads)),
        ("llama.attention.head_count_kv", &count(heads / 4)),
        ("llama.block_count", &count(layers)),
        ("llama.embedding_length", &count(hidden)),
        ("llama.rope.dimension_count", &count(64)),
        ("llama.attention.layer_norm_rms_epsilon", &Value::F32(1e-5)),
    ];
    let mut file = std::io::Cursor::new(Vec::new());
    gguf_file::write(
        &mut file,
        &keys,
        &Vec::from_iter(tensors.iter().map(|(name, tensor)| (&**name, tensor))),
    )?;
    file.set_position(0);
    let mut model = quantized_llama::ModelWeights::from_gguf(
        gguf_file::Content::read(&mut file)?,
        &mut file,
        &s.device,
    )?;
    let (prompt, steps) = (s.ids(1, s.pick(9, 128))?, s.pick(3, 32));
    Ok(Box::new(move || generate(&prompt, steps, |ids, offset| model.forward(ids, offset))))
}

fn bert(s: &Setting) -> Result<Run> {
    let [hidden, layers, batch, len] = s.pick([128, 2, 3, 20], [768, 12, 32, 128]);
    let config = bert::Config {
        vocab_size: s.pick(100, 30_522),
        hidden_size: hidden,
        intermediate_size: 4 * hidden,
        num_hidden_layers: layers,
        num_attention_heads: hidden / 64,
        ..Default::default()
    };
    let (model, ids, mask) = (
        bert::BertModel::load(s.weights(), &config)?,
        s.ids(batch, len)?,
        s.padding_mask(batch, len)?,
    );
    Ok(Box::new(move || model.forward(&ids, &ids.zeros_like()?, Some(&mask))))
}

fn modern_bert(s: &Setting) -> Result<Run> {
    let [hidden, layers, batch, len] = s.pick([128, 3, 2, 40], [768, 22, 8, 512]);
    let config = from_value(json!({
        "vocab_size": s.pick(100, 50_368), "hidden_size": hidden, "num_hidden_layers": layers, "pad_token_id": 0,
        "num_attention_heads": hidden / 64, "intermediate_size": hidden * 3 / 2, "max_position_embeddings": 512,
        "layer_norm_eps": 1e-5, "global_attn_every_n_layers": 3, "global_rope_theta": 160_000.,
        "local_attention": len / 4, "local_rope_theta": 10_000.,
    }))?;
    let (model, ids) = (modernbert::ModernBert::load(s.weights(), &config)?, s.ids(batch, len)?);
    let mask = s.padding_mask(batch, len)?;
    Ok(Box::new(move || model.forward(&ids, &mask)))
}

fn t5(s: &Setting) -> Result<Run> {
    let [hidden, layers, len, steps] = s.pick([128, 2, 30, 3], [768, 12, 512, 16]);
    let config = t5::Config {
        vocab_size: s.pick(100, 32_128),
        d_model: hidden,
        d_ff: 4 * hidden,
        num_layers: layers,
        num_heads: hidden / 64,
        ..Default::default()
    };
    let (mut model, ids) =
        (t5::T5ForConditionalGeneration::load(s.weights(), &config)?, s.ids(1, len)?);
    Ok(Box::new(move || {
        model.clear_kv_cache();
        let encoded = model.encode(&ids)?;
        let logits = (0..steps).map(|step| model.decode(&ids.narrow(1, step, 1)?, &encoded));
        Tensor::cat(&logits.collect::<candle::Result<Vec<_>>>()?, 0)
    }))
}

fn whisper(s: &Setting) -> Result<Run> {
    let [hidden, layers, frames] = s.pick([128, 2, 60], [768, 12, 3000]);
    let config = from_value(json!({
        "num_mel_bins": 80, "max_source_positions": frames / 2, "d_model": hidden, "vocab_size": s.pick(100, 51_865),
        "encoder_attention_heads": hidden / 64, "encoder_layers": layers, "max_target_positions": 448,
        "decoder_attention_heads": hidden / 64, "decoder_layers": layers,
    }))?;
    let (mut model, mel, ids) = (
        whisper::model::Whisper::load(&s.weights(), config)?,
        s.input(&[1, 80, frames])?,
        s.ids(1, 32)?,
    );
    Ok(Box::new(move || {
        let encoded = model.encoder.forward(&mel, true)?;
        let hidden = model.decoder.forward(&ids, &encoded, true)?;
        model.decoder.final_linear(&hidden)
    }))
}

fn clip(s: &Setting) -> Result<Run> {
    let (mut config, batch) = (clip::ClipConfig::vit_base_patch32(), s.pick(3, 32));
    let (text, vision) = (&mut config.text_config, &mut config.vision_config);
    if s.size == crate::Size::Small {
        (text.vocab_size, text.embed_dim, text.intermediate_size, text.num_hidden_layers) =
            (100, 64, 96, 2);
        (vision.image_size, vision.embed_dim, vision.intermediate_size, vision.num_hidden_layers) =
            (64, 96, 128, 2);
    }
    let (pixels, ids) =
        (s.input(&[batch, 3, vision.image_size, vision.image_size])?, s.ids(batch, 77)?);
    let model = clip::ClipModel::new(s.weights(), &config)?;
    Ok(Box::new(move || {
        Tensor::cat(&[model.get_image_features(&pixels)?, model.get_text_features(&ids)?], 0)
    }))
}

fn vision_language(s: &Setting) -> Result<Run> {
    let mut config = paligemma::Config::paligemma_3b_224();
    let (text, vision) = (&mut config.text_config, &mut config.vision_config);
    if s.size == crate::Size::Small {
        (text.vocab_size, text.hidden_size, text.intermediate_size, text.num_hidden_layers) =
            (100, 64, 96, 2);
        (
            vision.image_size,
            vision.hidden_size,
            vision.intermediate_size,
            vision.num_hidden_layers,
        ) = (56, 64, 96, 2);
        (text.head_dim, text.max_position_embeddings, config.projection_dim) = (16, 64, 64);
    }
    let (pixels, prompt) = (s.input(&[1, 3, vision.image_size, vision.image_size])?, s.ids(1, 20)?);
    let (mut model, steps) = (paligemma::Model::new(&config, s.weights())?, s.pick(3, 16));
    Ok(Box::new(move || {
        generate(&prompt, steps, |ids, offset| {
            if offset == 0 { model.setup(&pixels, ids) } else { model.forward(ids) }
        })
    }))
}

fn unet(s: &Setting) -> Result<Run> {
    let (widths, side): (&[usize], _) = s.pick((&[32, 64], 8), (&[320, 640, 1280, 1280], 64));
    let block = |(at, &out_channels)| unet_2d::BlockConfig {
        out_channels,
        use_cross_attn: (at + 1 < widths.len()).then_some(1),
        attention_head_dim: s.pick(2, 8),
    };
    let config = unet_2d::UNet2DConditionModelConfig {
        blocks: widths.iter().enumerate().map(block).collect(),
        layers_per_block: s.pick(1, 2),
        norm_num_groups: s.pick(8, 32),
        cross_attention_dim: 768,
        ..Default::default()
    };
    let model = unet_2d::UNet2DConditionModel::new(s.weights(), 4, 4, HAS_FLASH_ATTN, config)?;
    let (latents, text) = (s.input(&[2, 4, side, side])?, s.input(&[2, 77, 768])?);
    Ok(Box::new(move || model.forward(&latents, 500., &text)))
}

fn flux(s: &Setting) -> Result<Run> {
    use flux::{WithForward, model::Config};
    let small = Config {
        hidden_size: 256,
        num_heads: 2,
        depth: 1,
        depth_single_blocks: 2,
        ..Config::schnell()
    };
    let (model, [side, words]) = (
        flux::model::Flux::new(&s.pick(small, Config::schnell()), s.weights())?,
        s.pick([4, 7], [32, 256]),
    );
    let places = (0..side * side).flat_map(|at| [0, at / side, at % side].map(|n| n as f32));
    let places = Tensor::from_iter(places, &Device::Cpu)?
        .to_dtype(s.dtype)?
        .to_device(&s.device)?
        .reshape((1, (), 3))?;
    let (image, text, pooled) =
        (s.input(&[1, side * side, 64])?, s.input(&[1, words, 4096])?, s.input(&[1, 768])?);
    let (unplaced, time) = (s.input(&[1, words, 3])?.zeros_like()?, s.input(&[1])?.ones_like()?);
    Ok(Box::new(move || model.forward(&image, &places, &text, &unplaced, &time, &pooled, None)))
}
