//! A running job as one stream of updates, in no API's terms.

use super::failure::{Failure, Result};
use super::{Shared, job::Job};
use crate::Sample;
use crate::engine::{EngineError, Event, Finish, Generation, Request};
use crate::text::{Parts, Thinking, Tokenizer};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use std::{sync::Arc, time::Instant};
use tokio::sync::OwnedSemaphorePermit;

/// Some of a choice, or all of it.
#[derive(Default)]
pub struct Update {
    pub thinking: String,
    pub text: String,
    /// If log-probabilities are wanted.
    pub tokens: Vec<Scored>,
    pub finish: Option<Finish>,
}

/// Dropping it, as the server does when a client goes, cancels its generations.
pub struct Updates {
    pub server: Arc<Shared>,
    events: SelectAll<BoxStream<'static, (usize, std::result::Result<Event, EngineError>)>>,
    /// Of each choice.
    readers: Vec<(Option<Thinking>, Option<Scorer>)>,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    arrived: Instant,
    /// Its places in the queue.
    pub places: OwnedSemaphorePermit,
}

impl Updates {
    /// Compiles the job's schema, and submits its choices.
    pub fn start(
        server: Arc<Shared>,
        job: &Job,
        places: OwnedSemaphorePermit,
        arrived: Instant,
    ) -> Result<Self> {
        let grammar = job.schema.as_ref().map(|schema| server.tokenizer.json_grammar(schema));
        let grammar =
            grammar.transpose().map_err(|error| Failure::of_field("response_format", error))?;
        let may_think = job.is_chat && grammar.is_none();
        let thinking =
            may_think.then(|| Thinking::after(&job.prompts[0].tokens, &server.tokenizer));
        let (mut events, mut readers) = (SelectAll::new(), Vec::new());
        for index in 0..job.choices() {
            let prompt = &job.prompts[index / job.n];
            let request =
                job.settings.request(&prompt.tokens, index % job.n, &server.config.defaults);
            let request = grammar.iter().cloned().fold(request.chat(job.is_chat), Request::grammar);
            let next = move |mut generation: Generation| async move {
                Some(((index, generation.recv().await?), generation))
            };
            events.push(stream::unfold(server.engine.submit(request)?, next).boxed());
            server.metrics.answers.inc();
            readers.push((
                thinking.clone(),
                job.settings.top_logprobs.map(|_| Scorer::after(prompt.chars)),
            ));
        }
        let prompt_tokens = job.prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        Ok(Self { server, events, readers, prompt_tokens, generated_tokens: 0, arrived, places })
    }

    /// The next token of any choice, and which choice that is.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>> {
        let Some((index, event)) = self.events.next().await else { return Ok(None) };
        let (mut event, (thinking, scorer)) = (event?, &mut self.readers[index]);
        if self.generated_tokens == 0 {
            self.server.metrics.count_first_token(self.arrived.elapsed());
        }
        self.generated_tokens += 1;

        let (text, finish) = (std::mem::take(&mut event.text), event.finish);
        let (thinking, text) =
            match thinking.as_mut().map(|thinking| thinking.push(&text, finish.is_some())) {
                Some(Parts { thinking, answer }) => (thinking, answer),
                None => (String::new(), text),
            };
        let scorer = scorer.as_mut().filter(|_| finish != Some(Finish::EndToken));
        let tokens =
            Vec::from_iter(scorer.map(|scorer| scorer.score(event, &self.server.tokenizer)));
        Ok(Some((index, Update { thinking, text, tokens, finish })))
    }

    /// Waits for all of every choice.
    pub async fn collect(&mut self) -> Result<Vec<Update>> {
        let mut choices = Vec::from_iter(self.readers.iter().map(|_| Update::default()));
        while let Some((index, update)) = self.next().await? {
            let whole = &mut choices[index];
            whole.thinking += &update.thinking;
            whole.text += &update.text;
            whole.tokens.extend(update.tokens);
            whole.finish = update.finish;
        }
        Ok(choices)
    }
}

/// A token as it is kept until it is sent. As JSON it would take a hundred times the memory.
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    pub top: Box<[Sample]>,
    /// Where it begins in the prompt's and the answer's text together, in characters.
    pub offset: usize,
}

/// Follows one choice's tokens. An event's own text won't do, as it lags behind for stop strings.
struct Scorer {
    decoder: encoding_rs::Decoder,
    chars: usize,
}

impl Scorer {
    fn after(prompt_chars: usize) -> Self {
        Self { decoder: encoding_rs::UTF_8.new_decoder_without_bom_handling(), chars: prompt_chars }
    }

    fn score(&mut self, event: Event, tokenizer: &Tokenizer) -> Scored {
        let bytes = tokenizer.token_bytes(event.token);
        let mut text =
            String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(&bytes, &mut text, false);
        let before = self.chars;
        self.chars += text.chars().count();
        // A part of a character points to that character.
        let offset = str::from_utf8(&bytes).map_or(before, |own| self.chars - own.chars().count());
        Scored { token: event.token, logprob: event.logprob, top: event.top.into(), offset }
    }
}
