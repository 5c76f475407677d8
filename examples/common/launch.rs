//! From the flags to a running engine.

use super::messages::{note, with_remedy};
use super::ranks::{self, Ranks};
use super::{flags::ModelFlags, hardware, hub};
use anyhow::{Context, Result};
use candle_core::Device;
use candle_fused::engine::{DraftModel, Engine, EngineConfig, Lookup, follow};
use candle_fused::models::{Decoder, Pretrained};
use candle_fused::text::Tokenizer;
use std::process::ExitCode;

pub const MAX_SEQUENCES: usize = 256;
/// A draft model has a cache for this many. Drafts seldom pay in a larger batch.
const DRAFTED_SEQUENCES: usize = 4;

/// Runs a program, and reports its error. A rank other than 0 only follows that one, and calls
/// `before_following` once its weights are loaded.
///
/// # Safety
///
/// No other thread may have started, as this sets environment variables.
pub unsafe fn main(
    flags: &ModelFlags,
    before_following: fn() -> Result<()>,
    run: impl FnOnce(&mut Ranks) -> Result<()>,
) -> ExitCode {
    // SAFETY: the caller's promise.
    unsafe {
        leave_out_backtraces();
        // candle reads this as well as rayon.
        if let Some(threads) = flags.threads {
            std::env::set_var("RAYON_NUM_THREADS", threads.to_string());
        }
    }
    let mut ranks = Ranks::default();
    let outcome =
        ranks::check(&flags.split, cfg!(feature = "cuda") && !flags.cpu).and_then(|()| match flags
            .split
            .own_rank()
        {
            0 => run(&mut ranks),
            _ => follow_first(flags, before_following, &mut ranks),
        });
    ranks.end(&outcome);
    report(outcome)
}

/// RUST_BACKTRACE would also have candle add a backtrace to the text of an ordinary error.
///
/// # Safety
///
/// No other thread may have started.
pub unsafe fn leave_out_backtraces() {
    if std::env::var_os("RUST_LIB_BACKTRACE").is_none() {
        // SAFETY: the caller's promise.
        unsafe { std::env::set_var("RUST_LIB_BACKTRACE", "0") };
    }
}

pub fn report(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever was reading has had enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let message = with_remedy(&error);
    note(format_args!("error: {message}"));
    hardware::advice(&message).into_iter().for_each(note);
    ExitCode::FAILURE
}

fn follow_first(
    flags: &ModelFlags,
    before_following: fn() -> Result<()>,
    ranks: &mut Ranks,
) -> Result<()> {
    // First of all, so that rank 0 hears of whatever goes wrong.
    let group = ranks.meet(&flags.split)?;
    let device = &hardware::device(flags)?;
    let pretrained = open(flags)?.split(&ranks::summing_on(group, device)?)?;
    let model = load(flags, pretrained, usize::MAX, device)?;
    before_following()?;
    Ok(follow(model)?)
}

pub fn chosen_tokenizer(flags: &ModelFlags) -> Result<Option<Tokenizer>> {
    let open = |name: &String| Ok(Tokenizer::open(hub::locate_tokenizer(name, None)?)?);
    flags.tokenizer.as_ref().map(open).transpose()
}

pub fn open(flags: &ModelFlags) -> Result<Pretrained> {
    let path = hub::locate_model(&flags.name, flags.revision.as_deref())?;
    let mut pretrained = Pretrained::open(path)?.quantize(flags.quantize.map(Into::into));
    if let Some(layout) = flags.type_42 {
        pretrained = pretrained.with_type_42(layout.into())?;
    }
    if let Some(tokenizer) = chosen_tokenizer(flags)? {
        pretrained = pretrained.with_tokenizer(tokenizer)?;
    }
    if flags.chat_template.is_some() {
        let tokenizer = with_chosen_template(flags, pretrained.tokenizer()?)?;
        pretrained = pretrained.with_tokenizer(tokenizer)?;
    }
    Ok(pretrained)
}

/// Lets the model take images, if it has a tower.
#[cfg(feature = "vision")]
pub fn with_vision(flags: &ModelFlags, pretrained: Pretrained) -> Result<Pretrained> {
    if let Some(name) = &flags.mmproj {
        return pretrained
            .with_tower(hub::locate_model(name, None)?)
            .context("cannot use --mmproj");
    }
    hub::fetch_tower(&flags.name, flags.revision.as_deref());
    Ok(pretrained.with_vision())
}

#[cfg(not(feature = "vision"))]
pub fn with_vision(_: &ModelFlags, _: Pretrained) -> Result<Pretrained> {
    anyhow::bail!("images need a build with --features vision")
}

pub fn with_chosen_template(flags: &ModelFlags, tokenizer: Tokenizer) -> Result<Tokenizer> {
    let Some(path) = &flags.chat_template else { return Ok(tokenizer) };
    tokenizer.with_template_file(path).context("cannot use --chat-template")
}

fn load(
    flags: &ModelFlags,
    pretrained: Pretrained,
    context: usize,
    device: &Device,
) -> Result<Decoder> {
    let dtype = hardware::dtype(flags.dtype, device, pretrained.overflows_f16())?;
    hardware::check_fit(pretrained.weight_bytes(dtype), candle_fused::free_memory(device)?)?;
    Ok(pretrained
        .max_context(context)
        .round_activations(flags.dtype.is_none())
        .load(dtype, device)?)
}

/// A drafter that belongs to the model loads with it. Any other is a model of its own, for sequences of these lengths.
fn choose_drafter(
    flags: &ModelFlags,
    pretrained: Pretrained,
    lens: &[usize],
    device: &Device,
) -> Result<(Pretrained, Option<DraftModel>)> {
    let path = match flags.draft.as_deref() {
        None => return Ok((pretrained, None)),
        Some("none" | "lookup") => return Ok((pretrained.without_drafter(), None)),
        Some(name) => hub::locate_drafter(name)?,
    };
    if Pretrained::is_drafter(&path)? {
        return Ok((pretrained.with_drafter(path)?, None));
    }
    let draft = load(flags, Pretrained::open(path)?.without_drafter(), lens[0], device)?;
    Ok((pretrained.without_drafter(), Some(DraftModel::new(draft, lens)?)))
}

/// Loads the weights, with a cache for sequences of up to these lengths. The flags add to `config`.
pub fn start(
    flags: &ModelFlags,
    mut pretrained: Pretrained,
    (config, mut lens): (EngineConfig, Vec<usize>),
    (device, ranks): (&Device, &mut Ranks),
) -> Result<Engine> {
    if let count @ 2.. = flags.split.all_ranks() {
        pretrained.check_ranks(count)?;
        pretrained = pretrained.split(&ranks::summing_on(ranks.meet(&flags.split)?, device)?)?;
    }
    let mut config = config
        .cache_dtype(flags.kv_dtype.map(Into::into))
        .block_size(flags.block_size)
        .num_blocks(flags.num_blocks)
        .max_batch_tokens(flags.max_batch_tokens)
        .max_sequences(lens.len().min(MAX_SEQUENCES))
        .room_for(lens.clone())
        .graphs(!flags.no_graphs)
        .batch_invariant(flags.batch_invariant);
    if let Ok(tokenizer) = pretrained.tokenizer() {
        config = config.tokenizer(&tokenizer);
    }
    lens.push(1);
    lens.sort_unstable_by(|a, b| b.cmp(a));
    lens.truncate(DRAFTED_SEQUENCES);

    let (pretrained, drafter) = choose_drafter(flags, pretrained, &lens, device)
        .context("cannot use the model of --draft")?;
    let model = match (load(flags, pretrained, lens[0], device), flags.quantize) {
        (model, Some(_)) => model.context("cannot load the model with --quantize")?,
        (model, None) => model?,
    };
    Ok(match (drafter, flags.draft.as_deref()) {
        (Some(drafter), _) => Engine::with_drafter(model, drafter, config),
        (None, Some("lookup")) => Engine::with_drafter(model, Lookup::new(), config),
        (None, _) => Engine::new(model, config),
    }?)
}
