//! Serves one of the library's models over HTTP, with OpenAI's and Anthropic's APIs. Try `--help`.

#[path = "../common/mod.rs"]
mod common;
mod embedder;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::Device;
use candle_fused::engine::{Engine, EngineConfig};
use candle_fused::serve::{Listener, Server, ServerConfig};
use candle_fused::{embed::PretrainedEmbedder, models::SamplingDefaults};
use clap::Parser;
use common::flags::{ModelFlags, positive};
use common::ranks::{API_KEY_VARIABLE, Ranks};
use common::{hardware, hub, launch, messages::note};
use std::process::ExitCode;
use tokio::signal;

const DEFAULT_CONTEXT: usize = 32768;

/// Serves a model that chats, embeds or reranks, with OpenAI's and Anthropic's APIs.
#[derive(Parser)]
#[command(name = "llama_serve", version)]
struct Args {
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// What clients must send as their bearer token [default: LLAMA_SERVE_API_KEY, or none]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Without a key, a name besides localhost by which clients may reach it, as through a proxy
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// A site whose pages may use the server, such as https://example.com. Repeat it for several
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The model's name in replies [default: its id, or its file's name]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
    /// The most tokens in a prompt and its answer, or in a text to embed [default: the model's, up to 32768]
    #[arg(long, value_name = "N", value_parser = positive)]
    context: Option<usize>,
    /// Leave the model's vision tower out, which spares a GPU its memory
    #[arg(long, conflicts_with = "mmproj")]
    no_images: bool,
    /// The most answers that run or wait. Further requests get a 429
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    max_queue: u32,

    #[command(flatten)]
    model: ModelFlags,
}

fn start_engine(
    args: &Args,
    queue: usize,
    place: (&Device, &mut Ranks),
) -> Result<(Engine, SamplingDefaults)> {
    let mut pretrained = launch::open(&args.model)?;
    if !args.no_images {
        pretrained = launch::with_vision(&args.model, pretrained)?;
    }
    pretrained.tokenizer().map_err(|error| anyhow!("{error}. Name one with --tokenizer"))?;
    let (most, defaults) = (pretrained.context(), pretrained.sampling_defaults());
    let context = args.context.unwrap_or(most.min(DEFAULT_CONTEXT));
    ensure!(context <= most, "--context is {context}, and the model's is {most}");
    let sizing =
        (EngineConfig::new().capture_ahead(true), vec![context; launch::MAX_SEQUENCES.min(queue)]);
    Ok((launch::start(&args.model, pretrained, sizing, place)?, defaults))
}

fn run(args: &Args, ranks: &mut Ranks) -> Result<()> {
    let api_key = args.api_key.clone().or_else(|| std::env::var(API_KEY_VARIABLE).ok());
    // Before the weights load, which may take minutes.
    let listener = Listener::bind((&*args.host, args.port), args.max_queue as usize)
        .with_context(|| format!("cannot listen on {}:{}", args.host, args.port))?;

    let name = args.alias.clone().unwrap_or_else(|| public_name(&args.model.name));
    let config = ServerConfig::new(&name)
        .behind(&listener)
        .api_key(api_key)
        .log_refusals(log_in_background());
    let config = args.allow_host.iter().chain([&args.host]).fold(config, ServerConfig::allow_host);
    let config = args.allow_origin.iter().fold(config, ServerConfig::allow_origin);
    config.validate()?;

    let device = hardware::device(&args.model)?;
    let path = hub::locate_any_model(&args.model.name, args.model.revision.as_deref())?;
    let (server, engine) = match PretrainedEmbedder::recognizes(&path)? {
        true => (
            Server::for_embedder(
                embedder::load(&args.model, &path, args.context, &device)?,
                config,
            )?,
            None,
        ),
        false => {
            let (engine, defaults) = start_engine(args, listener.queue(), (&device, ranks))?;
            (Server::new(engine.clone(), config.sampling_defaults(defaults))?, Some(engine))
        }
    };

    let runtime = tokio::runtime::Runtime::new()?;
    let mut stop_signal = runtime.block_on(async { stop_signals() })?;
    note(format_args!("serving {name} on http://{}", listener.address()));
    if listener.queue() < args.max_queue as usize {
        note(format_args!(
            "warning: the limit on open files leaves room for a queue of only {}",
            listener.queue()
        ));
    }
    let mut first_note = Some("finishing the running answers. Another signal ends them");
    let served = runtime.block_on(server.serve(listener, async || {
        stop_signal().await;
        first_note.take().into_iter().for_each(note);
    }));
    runtime.shutdown_background();
    engine
        .iter()
        .flat_map(Engine::warning)
        .for_each(|warning| note(format_args!("warning: {warning}")));
    served?;
    Ok(server.failure().map_or(Ok(()), Err)?)
}

/// A stderr that nobody reads must not hold the server up, so lines are dropped once many are waiting.
fn log_in_background() -> impl Fn(&str) + Send + Sync {
    let (lines, waiting) = std::sync::mpsc::sync_channel::<String>(1024);
    std::thread::spawn(move || waiting.into_iter().for_each(note));
    move |line| drop(lines.try_send(line.into()))
}

/// Clients needn't know where a local model lies.
fn public_name(model: &str) -> String {
    let path = std::path::Path::new(model);
    let local_name = path.file_name().filter(|_| path.exists());
    local_name.map_or(model.into(), |name| name.to_string_lossy().into())
}

/// Each call of the result waits for SIGTERM or Ctrl-C.
#[cfg(unix)]
fn stop_signals() -> Result<impl AsyncFnMut()> {
    use signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () })
}

#[cfg(not(unix))]
fn stop_signals() -> Result<impl AsyncFnMut()> {
    Ok(async || drop(signal::ctrl_c().await))
}

/// systemd and Slurm signal every rank at once. Rank 0 then finishes its answers, for which it needs the
/// others, and ends them afterwards. So they end by themselves only on a second signal.
fn outlast_one_signal() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut stop_signal = runtime.block_on(async { stop_signals() })?;
    std::thread::spawn(move || {
        runtime.block_on(stop_signal());
        note("waiting for rank 0 to finish. Another signal ends this rank");
        runtime.block_on(stop_signal());
        std::process::exit(1);
    });
    Ok(())
}

fn main() -> ExitCode {
    let args = Args::parse();
    // SAFETY: no other thread has started yet.
    unsafe { launch::main(&args.model, outlast_one_signal, |ranks| run(&args, ranks)) }
}
