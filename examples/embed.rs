//! Embeds texts, or scores them for a query, with one of sentence-transformers' models. Try `--help`.
//!
//! ```sh
//! cargo run --example embed -- "A cat sat." "Markets fell today."
//! ```

#[allow(dead_code, reason = "the other programs use the rest")]
mod common;
#[allow(dead_code, reason = "llama_paged uses the rest")]
#[path = "common/text.rs"]
mod text;

use anyhow::{Context, Result, anyhow};
use candle_core::Device;
use candle_fused::embed::{Cause, EmbedError, Options, PretrainedEmbedder};
use clap::Parser;
use common::flags::{Precision, positive};
use common::{hardware, hub, launch};
use std::io::{BufWriter, Write};
use std::{cell::RefCell, collections::VecDeque, path::PathBuf, process::ExitCode};

/// Prints a JSON list for each text, or with --query a score.
#[derive(Parser)]
#[command(name = "embed", version)]
struct Args {
    #[arg(required_unless_present = "file")]
    texts: Vec<String>,
    /// Take a text from each line of this file that is not blank, or with - of stdin
    #[arg(short, long, conflicts_with = "texts")]
    file: Option<PathBuf>,
    /// Score each text for this query, with a cross-encoder
    #[arg(short, long, conflicts_with = "dimensions")]
    query: Option<String>,
    /// One of the model's own prompts, such as query or document [default: the model's default]
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// What goes in front of each text, such as "query: "
    #[arg(long, conflicts_with = "prompt_name")]
    prompt: Option<String>,
    /// Cut a text that is too long, and don't refuse it
    #[arg(long)]
    truncate: bool,
    /// Keep only the first so many numbers of each vector
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,

    /// A folder, a .gguf file, or a model on the Hub
    #[arg(short, long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// The most tokens in a text [default: the model's max_seq_length]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Of the activations [default: f32 on the CPU; bf16 on a GPU that has it, else f16]
    #[arg(long)]
    dtype: Option<Precision>,
    /// The most tokens in a batch [default: 2048 on the CPU, else 16384]
    #[arg(long, value_name = "N", value_parser = positive)]
    max_batch_tokens: Option<usize>,
    /// Give each text the same bits in any batch
    #[arg(long)]
    batch_invariant: bool,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

/// Each text, after where it is.
type Texts = Box<dyn Iterator<Item = Result<(String, String)>>>;

fn texts(args: &Args) -> Result<Texts> {
    Ok(match &args.file {
        Some(path) => Box::new(text::Text::open(path)?.filled_lines()),
        None => {
            Box::new((1..).zip(args.texts.clone()).map(|(n, text)| Ok((format!("text {n}"), text))))
        }
    })
}

fn run(args: &Args) -> Result<()> {
    let texts = texts(args)?;
    let device = if args.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    candle_fused::keep_freed_memory(&device)?;
    let model = PretrainedEmbedder::open(hub::locate_embedder(&args.model)?)?
        .round_activations(args.dtype.is_none())
        .max_batch_tokens(args.max_batch_tokens)
        .batch_invariant(args.batch_invariant);
    let model = args.context.into_iter().try_fold(model, PretrainedEmbedder::with_context);
    let embedder = model
        .context("cannot use --context")?
        .load(hardware::dtype(args.dtype, &device, false)?, &device)?;
    let options = Options::new().truncate(args.truncate).dimensions(args.dimensions);
    let options = args.prompt_name.iter().fold(options, Options::prompt_name);
    let options = args.prompt.iter().fold(options, Options::prompt);

    // Texts are read ahead of their results, so their places, and any failure to read, wait here.
    let (places, mut unreadable) = (RefCell::new(VecDeque::new()), Ok(()));
    let texts = texts.map_while(|text| text.map_err(|error| unreadable = Err(error)).ok());
    let texts = texts.map(|(place, text)| (places.borrow_mut().push_back(place), text).1);
    let lines: Box<dyn Iterator<Item = _>> = match &args.query {
        Some(query) => Box::new(embedder.rerank(query, texts, &options)?.map(json)),
        None => Box::new(embedder.embed(texts, &options)?.map(json)),
    };
    let mut out = BufWriter::new(std::io::stdout().lock());
    for line in lines {
        let place = places.borrow_mut().pop_front().unwrap_or_default();
        writeln!(
            out,
            "{}",
            line.map_err(|error| anyhow!("{place}: {}", with_remedy(error.cause)))?
        )?;
    }
    out.flush()?;
    unreadable
}

/// Numbers always serialize.
fn json(result: Result<impl serde::Serialize, EmbedError>) -> Result<String, EmbedError> {
    Ok(serde_json::to_string(&result?).unwrap_or_default())
}

fn with_remedy(cause: Cause) -> String {
    match cause {
        Cause::TooLong { .. } => format!("{cause}. Pass --truncate"),
        Cause::NotFinite => format!("{cause}. Try --dtype bf16 or f32"),
        _ => cause.to_string(),
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    // SAFETY: no other thread has started yet.
    unsafe { launch::leave_out_backtraces() };
    launch::report(run(&args))
}
