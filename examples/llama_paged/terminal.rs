//! What the user sees. A model's or a file's control characters never reach a terminal raw.

use crate::common::messages::{escaped, note};
use anyhow::Result;
use candle_fused::engine::{Engine, Finish, Generation, Throughput};
use candle_fused::text::{Delta, Message, ReplyReader};
use std::io::{IsTerminal, Write, stderr, stdout};
use std::time::{Duration, Instant};

/// To stdout. A pipe or a file gets the text as it is.
pub fn show(text: &str) -> std::io::Result<()> {
    match stdout().is_terminal() {
        true => stdout().write_all(escaped(text).as_bytes())?,
        false => stdout().write_all(text.as_bytes())?,
    }
    stdout().flush()
}

/// Thinking goes to stderr, and is faint in a terminal. A call is a line of JSON, once it is whole.
pub fn show_delta(delta: &Delta, said: &Message) -> std::io::Result<()> {
    match delta {
        Delta::Thinking(text) => {
            let [faint, plain] =
                if stderr().is_terminal() { ["\x1b[2m", "\x1b[0m"] } else { [""; 2] };
            write!(stderr(), "{faint}{}{plain}", escaped(text)).ok();
            Ok(())
        }
        Delta::Text(text) => show(text),
        Delta::Call(call) => {
            let lead = if said.text().is_empty() && said.calls().is_empty() { "" } else { "\n" };
            show(&format!(
                "{lead}{{\"name\": \"{}\", \"arguments\": {}}}",
                call.name(),
                call.arguments()
            ))
        }
        _ => Ok(()),
    }
}

/// Without a reader, all of it is text.
pub fn deltas(reader: &mut Option<ReplyReader>, piece: &str, last: bool) -> Vec<Delta> {
    reader
        .as_mut()
        .map_or_else(|| vec![Delta::Text(piece.into())], |reader| reader.push(piece, last))
}

/// Shows an answer as it comes, until it ends or is `interrupted`. Returns all of it, and how
/// long its first token took.
pub fn stream(
    generation: Generation,
    mut reader: Option<ReplyReader>,
    max_tokens: usize,
    interrupted: impl Fn() -> bool,
) -> Result<(Message, Option<Duration>)> {
    let (start, mut first_token, mut said) = (Instant::now(), None, Message::assistant(""));
    let (mut tokens, mut finish) = (0, None);
    let mut show_piece = |piece: &str, last| {
        deltas(&mut reader, piece, last)
            .iter()
            .try_for_each(|delta| show_delta(delta, &said).map(|()| said.push(delta)))
    };
    for event in generation.take_while(|_| !interrupted()) {
        let event = event?;
        first_token.get_or_insert_with(|| start.elapsed());
        show_piece(&event.text, false)?;
        (tokens, finish) = (tokens + 1, event.finish);
    }
    show_piece("", true)?;
    show("\n")?;
    let has_cut_call = reader.is_some_and(|reader| reader.has_cut_call());
    if has_cut_call && finish == Some(Finish::StopString) {
        note("warning: a stop string cut a call short");
    } else if finish == Some(Finish::Length) {
        let when = match () {
            () if has_cut_call => ", within a call",
            () if !said.thinking().is_empty()
                && said.text().is_empty()
                && said.calls().is_empty() =>
            {
                ", while the model was still thinking"
            }
            () => "",
        };
        let why = if tokens < max_tokens {
            "The context or the cache is full"
        } else {
            "Raise --max-tokens"
        };
        note(format_args!("warning: the answer was cut at {tokens} tokens{when}. {why}"));
    }
    Ok((said, first_token))
}

pub fn report(engine: &Engine, first_token: Option<Duration>) {
    let Some(first_token) = first_token else { return };
    let rate = |Throughput { tokens, time, .. }| {
        format!("{tokens} tokens at {:.1} tokens/s", tokens as f64 / time.as_secs_f64().max(1e-9))
    };
    let stats = engine.stats();
    let (usage, scheduler) = (stats.cache, stats.scheduler);
    let mib = (usage.total_blocks * usage.block_bytes) as f64 / f64::from(1 << 20);
    note(format_args!("\nfirst token: {:.1} ms", first_token.as_secs_f64() * 1e3));
    note(format_args!("prefill:     {}\ndecode:      {}", rate(stats.prefill), rate(stats.decode)));
    note(format_args!(
        "cache:       peak {} of {} blocks ({mib:.1} MiB), {} tokens of prefix hits, {} preemptions",
        usage.peak_blocks, usage.total_blocks, scheduler.prefix_hit_tokens, scheduler.preemptions
    ));
    if stats.proposed_tokens > 0 {
        note(format_args!(
            "drafts:      {} of {} tokens accepted",
            stats.accepted_tokens, stats.proposed_tokens
        ));
    }
    if usage.total_states > 0 {
        let mib = (usage.total_states * usage.state_bytes) as f64 / f64::from(1 << 20);
        note(format_args!("states:      {} slots ({mib:.1} MiB)", usage.total_states));
    }
}
