//! Answers prompts, or holds a chat, with one of the library's models. Try `--help`.

mod answers;
mod args;
mod chat;
#[path = "../common/mod.rs"]
mod common;
mod input;
mod line;
mod prompts;
mod record;
mod spool;
mod terminal;
#[path = "../common/text.rs"]
mod text;

use anyhow::{Result, anyhow};
use args::Args;
use candle_fused::{
    engine::{Engine, EngineConfig},
    text::Tokenizer,
};
use clap::Parser;
use common::launch::{self, start};
use common::{hardware, hub, messages::note, ranks::Ranks};
use std::process::ExitCode;

/// How long a conversation may grow, unless `--num-blocks` says otherwise.
const CHAT_TOKENS: usize = 8192;

fn serve(engine: Engine, work: impl FnOnce(&Engine) -> Result<()>) -> Result<()> {
    let outcome = work(&engine);
    engine.warning().into_iter().for_each(|warning| note(format_args!("warning: {warning}")));
    outcome
}

fn tokenize(args: &Args) -> Result<()> {
    let prompts = prompts::gather(args)?;
    // How many tokens an image has is among the model's settings.
    if prompts.has_images {
        let model = launch::with_vision(&args.model, launch::open(&args.model)?)?;
        return answers::print_tokens(args, prompts.all, &model.tokenizer()?);
    }
    let own = || {
        anyhow::Ok(Tokenizer::open(hub::locate_tokenizer(
            &args.model.name,
            args.model.revision.as_deref(),
        )?)?)
    };
    let tokenizer = match launch::chosen_tokenizer(&args.model)? {
        Some(chosen) if args.raw => chosen,
        Some(chosen) => own().map_or(Ok(chosen.clone()), |own| chosen.or_template_of(&own))?,
        None => own()?,
    };
    answers::print_tokens(args, prompts.all, &launch::with_chosen_template(&args.model, tokenizer)?)
}

fn run(args: &Args, ranks: &mut Ranks) -> Result<()> {
    args.validate()?;
    if args.tokenize {
        return tokenize(args);
    }
    let prompts = prompts::gather(args)?;
    let flags = &args.model;
    let device = &hardware::device(flags)?;
    let mut pretrained = launch::open(flags)?;
    if prompts.has_images {
        pretrained = launch::with_vision(flags, pretrained)?;
    }
    let context = pretrained.context();
    let tokenizer =
        pretrained.tokenizer().map_err(|error| anyhow!("{error}. Name one with --tokenizer"));
    if args.chat {
        let chat = chat::Chat::new(args, tokenizer?)?;
        let pool_tokens = flags.num_blocks.map(|blocks| blocks.saturating_mul(flags.block_size));
        let len = pool_tokens
            .unwrap_or(args.max_tokens.saturating_add(chat.opening_tokens + CHAT_TOKENS));
        return serve(
            start(
                flags,
                pretrained,
                (EngineConfig::new(), vec![len.min(context)]),
                (device, ranks),
            )?,
            |engine| chat.run(engine),
        );
    }
    let batch = answers::Batch::new(args, prompts.all, tokenizer, context)?;
    serve(
        start(flags, pretrained, (EngineConfig::new(), batch.lengths()), (device, ranks))?,
        |engine| batch.run(engine),
    )
}

fn main() -> ExitCode {
    let args = Args::parse();
    // SAFETY: no other thread has started yet.
    unsafe { launch::main(&args.model, || Ok(()), |ranks| run(&args, ranks)) }
}
