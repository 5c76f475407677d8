//! Gathers the prompts from the flags, a file or a pipe.

use crate::common::messages::note;
use crate::{args::Args, spool::Spool};
use crate::{input, text::Text};
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use std::io::{BufRead, IsTerminal, stdin};
use std::{path::Path, sync::mpsc, time::Duration};

const DEMONSTRATION: &str = "Explain in a few sentences why the sky is blue.";
/// With `--prompt`, stdin may be a pipe that the caller has only left open.
const PIPE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Prompt {
    /// Where it came from, for messages.
    pub origin: String,
    /// As a line of a JSON batch has it.
    pub line: Value,
}

impl Prompt {
    fn text(origin: String, text: &str) -> Self {
        Self { origin, line: json!({ "prompt": text }) }
    }
}

pub struct Prompts {
    pub all: Spool<Prompt>,
    /// Only then is the model's vision tower loaded.
    pub has_images: bool,
}

impl Prompts {
    fn push(&mut self, prompt: &Prompt) -> Result<()> {
        let turns = prompt.line["messages"].as_array().into_iter().flatten();
        let mut parts = turns.flat_map(|turn| turn["content"].as_array()).flatten();
        self.has_images |= parts.any(|part| part["type"] == "image_url");
        self.all.push(prompt)
    }
}

/// Those of `--prompt`, then those of `--prompts`. Without `--prompts`, what is piped in goes in front of
/// each `--prompt`, or is the prompt.
pub fn gather(args: &Args) -> Result<Prompts> {
    let mut prompts = Prompts { all: Spool::new(), has_images: !args.image.is_empty() };
    let is_piped = !stdin().is_terminal() && args.prompts.is_none() && !args.chat;
    let mut piped = String::new();
    if is_piped && (args.prompt.is_empty() || stdin_speaks()) {
        let mut text = Text::new(stdin(), "stdin");
        if args.prompt.is_empty() && input::has_json_prompts(text.head()?) {
            return text
                .each_value(|origin, line| prompts.push(&Prompt { origin, line }))
                .map(|()| prompts);
        }
        piped = text.whole()?.trim_end_matches('\n').into();
    }
    for (number, own) in (1..).zip(&args.prompt) {
        let text = if piped.is_empty() { own.clone() } else { format!("{piped}\n\n{own}") };
        prompts.push(&Prompt::text(format!("prompt {number}"), &text))?;
    }
    match &args.prompts {
        Some(path) => read_batch(path, &mut prompts)?,
        None if prompts.all.len() > 0 || args.chat => {}
        None if !piped.is_empty() => prompts.push(&Prompt::text("stdin".into(), &piped))?,
        None if is_piped && args.system.is_some() => {
            bail!("nothing was piped in, so there is no prompt")
        }
        None if prompts.has_images => {
            prompts.push(&Prompt::text("prompt 1".into(), "Describe this."))?
        }
        None => {
            note(format_args!(
                "There is no --prompt and no piped text, so here is an example: {DEMONSTRATION}"
            ));
            prompts.push(&Prompt::text("prompt 1".into(), DEMONSTRATION))?;
        }
    }
    Ok(prompts)
}

/// Waits for stdin's first byte or its end.
fn stdin_speaks() -> bool {
    let (sender, woken) = mpsc::channel();
    std::thread::spawn(move || sender.send(stdin().lock().fill_buf().is_ok()));
    let speaks = woken.recv_timeout(PIPE_PATIENCE).is_ok();
    if !speaks {
        note(format_args!(
            "warning: stdin has been silent for {PIPE_PATIENCE:?}, so it is left out. To skip this wait, add \
             </dev/null. To wait longer, give the question as --system"
        ));
    }
    speaks
}

fn read_batch(path: &Path, prompts: &mut Prompts) -> Result<()> {
    let mut text = Text::open(path)?;
    let name = text.name.clone();
    let (head, earlier) = (text.head()?, prompts.all.len());
    let is_json = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("json" | "jsonl" | "ndjson") => true,
        Some("") => input::has_json_prompts(head) || input::is_json(head),
        _ => input::has_json_prompts(head),
    };
    match is_json {
        true => text.each_value(|origin, line| prompts.push(&Prompt { origin, line }))?,
        false => text.filled_lines().try_for_each(|line| {
            line.and_then(|(origin, line)| prompts.push(&Prompt::text(origin, &line)))
        })?,
    }
    ensure!(prompts.all.len() > earlier, "{name} holds no prompt");
    Ok(())
}
