//! Runs Llama, Mistral, Qwen2 and Qwen3 models through the paged KV cache. Try `--help`.
//!
//! `model.rs` is the file to copy, and `engine.rs` is the loop around it.

mod args;
mod engine;
mod files;
mod hardware;
mod model;
mod prompts;
mod session;
mod source;
mod text;

use anyhow::Result;
use args::Args;
use candle_fused::{PagedKvCache, scheduler::Scheduler};
use clap::Parser;
use session::{Session, note};
use std::process::ExitCode;

const MAX_SEQUENCES: usize = 256;
/// How long a conversation may grow, unless `--num-blocks` says otherwise.
const CHAT_TOKENS: usize = 8192;

/// Enough for the longest sequences to run together, as far as `budget` allows.
fn pool_size(lens: &[usize], block_size: usize, budget: usize) -> usize {
    let mut needs: Vec<usize> = lens.iter().map(|len| len.div_ceil(block_size)).collect();
    needs.sort_unstable_by(|a, b| b.cmp(a));
    needs.iter().take(MAX_SEQUENCES).sum::<usize>().min(budget).max(needs[0])
}

fn run(args: &Args) -> Result<()> {
    args.sampling(0).validate()?;
    let prompts = prompts::gather(args)?;
    let (device, dtype) = hardware::choose(args)?;
    let (source, mut checkpoint) = source::Source::open(args, dtype, &device)?;
    let tokens = prompts
        .iter()
        .map(|prompt| prompt.tokens(&source, args.raw))
        .collect::<Result<Vec<_>>>()?;

    // The most tokens that each sequence can come to hold.
    let pool_tokens = args.num_blocks.map(|blocks| blocks.saturating_mul(args.block_size));
    let lens: Vec<usize> = match args.chat {
        true => vec![
            source.context.min(pool_tokens.unwrap_or(args.max_tokens.saturating_add(CHAT_TOKENS))),
        ],
        false => tokens
            .iter()
            .map(|t| t.len() + source.room_after(t.len(), args.max_tokens) - 1)
            .collect(),
    };
    let positions = lens.iter().fold(1, |most, len| {
        len.div_ceil(args.block_size).saturating_mul(args.block_size).max(most)
    });
    let model =
        model::Model::load(&source.config, positions.min(source.context), &mut *checkpoint)?;
    drop(checkpoint);

    let config = source.config.cache().block_size(args.block_size);
    let budget = hardware::cache_budget(&device)? / config.block_bytes(dtype)?;
    let blocks = args.num_blocks.unwrap_or_else(|| pool_size(&lens, args.block_size, budget));
    let cache = PagedKvCache::new(config.num_blocks(blocks), dtype, &device)?;
    let batch_tokens = args.max_batch_tokens.unwrap_or(if device.is_cpu() { 512 } else { 4096 });
    let scheduler = Scheduler::new(batch_tokens).max_sequences(MAX_SEQUENCES);
    let engine =
        engine::Engine::new(&model, cache, scheduler, !args.no_graphs, source.end_tokens.clone());

    let mut session = Session { args, source: &source, engine, first_token: None };
    match args.chat {
        true => session.chat()?,
        false => session.answer(&prompts, tokens)?,
    }
    session.report();
    Ok(())
}

fn main() -> ExitCode {
    // RUST_BACKTRACE would also have candle add a backtrace to the text of an ordinary error.
    if std::env::var_os("RUST_LIB_BACKTRACE").is_none() {
        // SAFETY: no other thread has started yet.
        unsafe { std::env::set_var("RUST_LIB_BACKTRACE", "0") };
    }
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    // Whoever was reading has had enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let message = format!("{error:#}");
    note(format_args!("error: {message}"));
    hardware::advice(&message).into_iter().for_each(note);
    ExitCode::FAILURE
}
