//! Runs Llama, Mistral, Qwen, Phi-3, Granite and Gemma models on the library's engine. Try `--help`.

mod answers;
mod args;
mod chat;
mod hardware;
mod hub;
mod input;
mod prompts;
mod terminal;

use anyhow::{Context, Result, anyhow};
use args::Args;
use candle_core::Device;
use candle_fused::engine::{Engine, EngineConfig};
use candle_fused::{models::Pretrained, text::Tokenizer};
use clap::Parser;
use std::process::ExitCode;
use terminal::note;

/// How long a conversation may grow, unless `--num-blocks` says otherwise.
const CHAT_TOKENS: usize = 8192;
const MAX_SEQUENCES: usize = 256;

fn chosen_tokenizer(args: &Args) -> Result<Option<Tokenizer>> {
    let open = |name: &String| Ok(Tokenizer::open(hub::locate_tokenizer(name, None)?)?);
    args.tokenizer.as_ref().map(open).transpose()
}

fn open(args: &Args) -> Result<Pretrained> {
    let path = hub::locate_model(&args.model, args.revision.as_deref())?;
    let mut pretrained = Pretrained::open(path)?.quantize(args.quantize.map(Into::into));
    if let Some(layout) = args.type_42 {
        pretrained = pretrained.with_type_42(layout.into())?;
    }
    Ok(match chosen_tokenizer(args)? {
        Some(tokenizer) => pretrained.with_tokenizer(tokenizer)?,
        None => pretrained,
    })
}

/// Loads the weights, with a cache for sequences of up to these lengths.
fn start(args: &Args, pretrained: Pretrained, lens: Vec<usize>, device: Device) -> Result<Engine> {
    let dtype = hardware::dtype(args, &device, pretrained.overflows_f16())?;
    hardware::check_fit(pretrained.weight_bytes(dtype), hardware::free_memory(&device)?)?;
    let mut config = EngineConfig::new()
        .cache_dtype(args.kv_dtype.map(Into::into))
        .block_size(args.block_size)
        .num_blocks(args.num_blocks)
        .max_batch_tokens(args.max_batch_tokens)
        .max_sequences(lens.len().min(MAX_SEQUENCES))
        .graphs(!args.no_graphs);
    if let Ok(tokenizer) = pretrained.tokenizer() {
        config = config.tokenizer(&tokenizer);
    }
    let model =
        pretrained.max_context(lens.iter().copied().max().unwrap_or(1)).load(dtype, &device);
    let model = match args.quantize {
        Some(_) => model.context("cannot load the model with --quantize")?,
        None => model?,
    };
    Ok(Engine::new(model, config.room_for(lens))?)
}

fn serve(engine: Engine, work: impl FnOnce(&Engine) -> Result<()>) -> Result<()> {
    let outcome = work(&engine);
    engine.warning().into_iter().for_each(|warning| note(format_args!("warning: {warning}")));
    outcome
}

fn tokenize(args: &Args) -> Result<()> {
    let prompts = prompts::gather(args)?;
    let own = || {
        anyhow::Ok(Tokenizer::open(hub::locate_tokenizer(&args.model, args.revision.as_deref())?)?)
    };
    let tokenizer = match chosen_tokenizer(args)? {
        Some(chosen) if args.raw => chosen,
        Some(chosen) => own().map_or(Ok(chosen.clone()), |own| chosen.or_template_of(&own))?,
        None => own()?,
    };
    answers::print_tokens(args, &prompts, &tokenizer)
}

fn run(args: &Args) -> Result<()> {
    args.settings().validate()?;
    if args.tokenize {
        return tokenize(args);
    }
    let prompts = prompts::gather(args)?;
    let device = hardware::device(args)?;
    let pretrained = open(args)?;
    let context = pretrained.context();
    let tokenizer =
        pretrained.tokenizer().map_err(|error| anyhow!("{error}. Name one with --tokenizer"));
    if args.chat {
        let chat = chat::Chat::new(args, tokenizer?)?;
        let pool_tokens = args.num_blocks.map(|blocks| blocks.saturating_mul(args.block_size));
        let len = pool_tokens.unwrap_or(args.max_tokens.saturating_add(CHAT_TOKENS));
        return serve(start(args, pretrained, vec![len.min(context)], device)?, |engine| {
            chat.run(engine)
        });
    }
    let batch = answers::Batch::new(args, prompts, tokenizer, context)?;
    serve(start(args, pretrained, batch.lengths(), device)?, |engine| batch.run(engine))
}

fn main() -> ExitCode {
    let args = Args::parse();
    // SAFETY: no other thread has started yet.
    unsafe {
        // RUST_BACKTRACE would also have candle add a backtrace to the text of an ordinary error.
        if std::env::var_os("RUST_LIB_BACKTRACE").is_none() {
            std::env::set_var("RUST_LIB_BACKTRACE", "0");
        }
        // candle reads this as well as rayon.
        if let Some(threads) = args.threads {
            std::env::set_var("RAYON_NUM_THREADS", threads.to_string());
        }
    }
    let Err(error) = run(&args) else { return ExitCode::SUCCESS };
    // Whoever was reading has had enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let message = format!("{error:#}");
    note(format_args!("error: {}", terminal::with_remedy(&message)));
    hardware::advice(&message).into_iter().for_each(note);
    ExitCode::FAILURE
}
