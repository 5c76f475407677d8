//! A conversation. Every turn submits the whole of it, and the cache recognises what it has seen.

use crate::args::Args;
use crate::{common::messages::note, terminal};
use anyhow::Result;
use candle_fused::engine::{Engine, EngineError};
use candle_fused::openai::Fields;
use candle_fused::text::{Conversation, Message, Tokenizer};
use std::io::{BufRead, Write, stderr, stdin};
use std::sync::atomic::{AtomicBool, Ordering};

/// Ctrl-C clears this, and ends the program if it was clear already.
static ANSWERING: AtomicBool = AtomicBool::new(false);

pub struct Chat<'a> {
    args: &'a Args,
    tokenizer: Tokenizer,
    opening: Conversation,
    /// About how many tokens come with the first message.
    pub opening_tokens: usize,
}

impl<'a> Chat<'a> {
    /// Tries the template, so that a fault shows before the weights load.
    pub fn new(args: &'a Args, tokenizer: Tokenizer) -> Result<Self> {
        let mut flags = serde_json::Map::new();
        args.add_chat_defaults(&mut flags);
        let opening = Fields::new(flags.into())?
            .conversation_of(Vec::from_iter(args.system.iter().map(Message::system)))?;
        let mut trial = opening.clone();
        trial.push(Message::user("Hello"));
        args.add_images(trial.messages_mut())?;
        let prompt = tokenizer.encode_conversation(&trial)?;
        tokenizer.reply_rules(&trial, &prompt)?;
        Ok(Self { args, tokenizer, opening, opening_tokens: prompt.len() })
    }

    pub fn run(&self, engine: &Engine) -> Result<()> {
        ctrlc::set_handler(|| {
            if !ANSWERING.swap(false, Ordering::Relaxed) {
                std::process::exit(130);
            }
        })?;
        note("Type a message. /clear starts over, Ctrl-C stops an answer, and Ctrl-D ends.");
        let (mut turns, mut first_token) = (Vec::new(), None);
        while let Some(line) = read_line()? {
            match line.trim() {
                "" => continue,
                "/clear" => {
                    turns.clear();
                    continue;
                }
                line => turns.push(Message::user(line)),
            }
            let submit = || {
                let mut conversation = self.opening.clone();
                conversation.messages_mut().extend(turns.iter().cloned());
                self.args.add_images(conversation.messages_mut())?;
                let prompt = self.tokenizer.encode_conversation(&conversation)?;
                let rules = self.tokenizer.reply_rules(&conversation, &prompt)?;
                let request = self.args.request(
                    &self.args.complete(Default::default()),
                    prompt,
                    turns.len() / 2,
                );
                anyhow::Ok((engine.submit(request.reply(&rules))?, rules.reader()))
            };
            let (generation, reader) = match submit() {
                Ok(submitted) => submitted,
                Err(error) => {
                    match error.downcast_ref() {
                        Some(EngineError::TooLong { .. } | EngineError::OutOfBlocks { .. }) => {
                            note(format_args!(
                                "The conversation is too long, so /clear it: {error}"
                            ))
                        }
                        _ => note(format_args!("That message is refused: {error}")),
                    }
                    turns.pop();
                    continue;
                }
            };
            ANSWERING.store(true, Ordering::Relaxed);
            let (answer, waited) =
                terminal::stream(generation, Some(reader), self.args.max_tokens, || {
                    !ANSWERING.load(Ordering::Relaxed)
                })?;
            ANSWERING.store(false, Ordering::Relaxed);
            turns.push(answer);
            first_token = first_token.or(waited);
        }
        terminal::report(engine, first_token);
        Ok(())
    }
}

/// `None` at the end of the input.
fn read_line() -> Result<Option<String>> {
    loop {
        write!(stderr(), "> ").ok();
        match stdin().lock().split(b'\n').next().transpose()?.map(String::from_utf8).transpose() {
            Ok(line) => return Ok(line),
            // Some terminals leave part of a character behind when it is erased.
            Err(_) => note("That line is not UTF-8 text. Type it again."),
        }
    }
}
