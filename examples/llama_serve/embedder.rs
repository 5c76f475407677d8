//! From the flags to a model that embeds or reranks.

use crate::common::{flags::ModelFlags, hardware};
use anyhow::{Context, Result, bail};
use candle_core::Device;
use candle_fused::embed::{Embedder, PretrainedEmbedder};
use std::path::Path;

pub fn load(
    flags: &ModelFlags,
    path: &Path,
    context: Option<usize>,
    device: &Device,
) -> Result<Embedder> {
    let for_generating = [
        ("--tokenizer", flags.tokenizer.is_some()),
        ("--chat-template", flags.chat_template.is_some()),
        ("--type-42", flags.type_42.is_some()),
        ("--draft", flags.draft.is_some()),
        ("--kv-dtype", flags.kv_dtype.is_some()),
        ("--num-blocks", flags.num_blocks.is_some()),
        ("more than one rank", flags.split.all_ranks() > 1),
    ];
    if let Some((flag, _)) = for_generating.iter().find(|(_, is_given)| *is_given) {
        bail!("{flag} is for a model that generates text, and this one embeds or reranks");
    }
    let model = PretrainedEmbedder::open(path)?
        .quantize(flags.quantize.map(Into::into))
        .round_activations(flags.dtype.is_none())
        .max_batch_tokens(flags.max_batch_tokens)
        .batch_invariant(flags.batch_invariant);
    let model = context.into_iter().try_fold(model, PretrainedEmbedder::with_context);
    Ok(model
        .context("cannot use --context")?
        .load(hardware::dtype(flags.dtype, device, false)?, device)?)
}
