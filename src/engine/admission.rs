//! The checks that keep a bad request out of everyone's step. They run on the caller's thread.

use super::active::Active;
use super::generation::Outcome;
#[cfg(feature = "models")]
use super::images::{Gallery, Placed};
use super::text_stream::{Tokenizer, text_stream};
use super::{EngineError, ModelInfo, Request, draft};
use crate::cache::origin::{Arrangement, Embeddings, Overrides};
use crate::kernel::call::{Check, without_backtrace};
use crate::{CacheConfig, PagedKvCache};
use candle_core::{DType, Device, Tensor, bail};
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;

type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Debug)]
pub(super) struct Admission {
    pub model: ModelInfo,
    pub tokenizer: Option<Tokenizer>,
    #[cfg(feature = "models")]
    gallery: Option<Gallery>,
    cache: CacheConfig,
    blocks: usize,
    step_tokens: usize,
    /// Nobody who lacks these can make two embeddings have the same digest.
    secrets: [RandomState; 2],
}

fn invalid(error: candle_core::Error) -> EngineError {
    EngineError::Invalid(without_backtrace(error))
}

impl Admission {
    pub fn new(
        model: &ModelInfo,
        tokenizer: Option<Tokenizer>,
        cache: &PagedKvCache,
        step_tokens: usize,
    ) -> Self {
        let (model, blocks, secrets) =
            (model.clone(), cache.usage().total_blocks, Default::default());
        Self {
            #[cfg(feature = "models")]
            gallery: model.vision.clone().ok().map(|vision| Gallery::new(vision, model.context)),
            model,
            tokenizer,
            cache: cache.config.clone(),
            blocks,
            step_tokens,
            secrets,
        }
    }

    pub fn encoded_images(&self) -> usize {
        #[cfg(feature = "models")]
        if let Some(gallery) = &self.gallery {
            return gallery.encoded.load(std::sync::atomic::Ordering::Relaxed);
        }
        0
    }

    fn digest(&self, of: impl Hash + Copy) -> [u32; 4] {
        bytemuck::cast(self.secrets.each_ref().map(|secret| secret.hash_one(of)))
    }

    /// With `generates` false, the request ends with its prompt.
    pub fn admit(
        &self,
        mut request: Request,
        generates: bool,
        events: async_channel::Sender<Outcome>,
    ) -> Result<Box<Active>, EngineError> {
        let never = self.model.suppressed.iter().map(|&token| (token, f32::NEG_INFINITY));
        request.steering = request.steering.logit_bias(never);
        let asked_len = request.prompt.len();
        #[cfg(feature = "grammar")]
        if let Some(grammar) = request.grammar.as_ref().filter(|_| generates) {
            request.prompt.extend(grammar.way_to_answer(&request.prompt).map_err(invalid)?);
        }
        let (tokens, context) = (request.prompt.len(), self.model.context);
        if tokens > context {
            return Err(EngineError::TooLong { tokens, context });
        }
        self.check_settings(&request, generates).map_err(invalid)?;
        #[cfg(feature = "models")]
        let images = std::mem::take(&mut request.images);
        #[cfg(feature = "models")]
        let placed = self.place(&images, &mut request, asked_len).map_err(invalid)?;
        let overrides = self.overrides(&mut request, asked_len).map_err(invalid)?;
        // Positions of its own may bring a request to the context's end before its length does.
        let ahead = overrides
            .jumps
            .last()
            .map_or(0, |&(at, position)| (position as usize).saturating_sub(at));
        let room = context
            .checked_sub(tokens + ahead)
            .ok_or(EngineError::TooLong { tokens: tokens + ahead, context })?;
        let max_tokens = self
            .fitting_answer(tokens, request.max_tokens.unwrap_or(usize::MAX).clamp(1, room + 1))?;
        // This takes the longest, so it follows the checks.
        #[cfg(feature = "models")]
        let overrides = self.with_images(overrides, &placed, &request.salt)?;

        request.steering.record_prompt(&request.prompt);
        let has_overrides = !overrides.embeddings.is_empty() || !overrides.jumps.is_empty();
        Ok(Box::new(Active {
            events,
            generated: 0,
            max_tokens: if generates { max_tokens } else { 0 },
            overrides: has_overrides.then(|| Arc::new(overrides)),
            asked_len,
            cached_tokens: Arc::default(),
            prompt_logprobs: Vec::new(),
            prompt_top: Vec::new(),
            hidden_states: Vec::new(),
            text: self.tokenizer.as_ref().map(|tokenizer| text_stream(&request, tokenizer)),
            #[cfg(feature = "grammar")]
            guide: (request.grammar.as_ref())
                .map(|grammar| {
                    super::guide::Guide::new(grammar, &mut request.steering, &self.model)
                })
                .transpose()?,
            most_proposals: draft::FIRST_PROPOSALS,
            record: draft::Record::default(),
            request,
        }))
    }

    /// The longest answer, of at most `most` tokens, that the whole cache could hold.
    fn fitting_answer(&self, prompt_len: usize, mut most: usize) -> Result<usize, EngineError> {
        // The last token is never stored.
        let needed =
            |answer: usize| self.cache.blocks_for(prompt_len + (answer - 1), self.step_tokens);
        let (mut least, total) = (1, self.blocks);
        while least < most {
            let middle = most - (most - least) / 2;
            (least, most) =
                if needed(middle) <= total { (middle, most) } else { (least, middle - 1) };
        }
        match needed(most) {
            needed if needed > total => Err(EngineError::OutOfBlocks { needed, total }),
            _ => Ok(most),
        }
    }

    fn check_settings(&self, request: &Request, generates: bool) -> Result<()> {
        let (Request { prompt, stops, .. }, vocab) = (request, self.model.vocab);
        let that = |holds: bool, problem: &str| if holds { Ok(()) } else { bail!("{problem}") };
        that(!prompt.is_empty(), "the prompt is empty")?;
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocab) {
            bail!("token {token} is past the model's vocabulary of {vocab}");
        }
        that(!generates || request.max_tokens != Some(0), "max_tokens is 0, expected at least 1")?;
        that(
            request.hidden_states.is_none() || self.model.has_hidden_states,
            "this model reports no hidden states",
        )?;
        that(stops.is_empty() || self.tokenizer.is_some(), "stop strings need a tokenizer")?;
        that(!stops.iter().any(String::is_empty), "a stop string is empty")?;
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            bail!("there may be {MAX_STOPS} stop strings, of up to {MAX_STOP_BYTES} bytes");
        }
        crate::Steering::new().top_logprobs(request.prompt_top).validate(vocab)?;
        request.sampling.validate().and(request.steering.validate(vocab))
    }

    /// Takes the request's embeddings and positions, which are those of its first `len` tokens.
    fn overrides(&self, request: &mut Request, len: usize) -> Result<Overrides> {
        let (mut overrides, mut given) =
            (Overrides::default(), std::mem::take(&mut request.embeddings));
        given.sort_by_key(|&(start, _)| start);
        for (start, rows) in given {
            let free_from = overrides.embeddings.last().map_or(0, |last| last.tokens.end);
            overrides.embeddings.push(self.embeddings(start, &rows, free_from..len)?);
        }
        let Some(positions) = request.positions.take() else { return Ok(overrides) };
        if positions.len() != len {
            bail!("there are {} positions for a prompt of {len} tokens", positions.len());
        }
        if self.model.rescaling.is_some() {
            bail!(
                "this model's RoPE changes with a sequence's length, so a request cannot have positions of its own"
            );
        }
        if let Some(position) =
            positions.iter().find(|&&position| position as usize >= self.model.context)
        {
            bail!("position {position} is past the model's context of {}", self.model.context);
        }
        let (answer, mut expected) = (positions.iter().max().map(|largest| largest + 1), 0);
        for (index, position) in positions.into_iter().chain(answer).enumerate() {
            overrides.jumps.extend((position != expected).then_some((index, position)));
            expected = position + 1;
        }
        Ok(overrides)
    }

    fn embeddings(
        &self,
        start: usize,
        rows: &Tensor,
        free: std::ops::Range<usize>,
    ) -> Result<Embeddings> {
        let (check, Some(width)) = (Check("Request"), self.model.embedding_width) else {
            bail!("this model takes no embeddings")
        };
        let [count, _] = check.dims("embeddings", rows, "[tokens, width]")?;
        check.shape("embeddings", rows, &[count.max(1), width])?;
        check.float("embeddings", rows)?;
        let tokens = start..start.saturating_add(count);
        if start < free.start || tokens.end > free.end {
            bail!(
                "the embeddings for tokens {tokens:?} overlap others, or reach past the prompt's {} tokens",
                free.end
            );
        }
        let values =
            rows.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        if values.iter().any(|value| !value.is_finite()) {
            bail!("the embeddings for tokens {tokens:?} are not all finite");
        }
        let digest = self.digest(bytemuck::cast_slice::<_, u8>(&values));
        Ok(Embeddings { tokens, values: values.into(), digest, arrangement: Arrangement::InOrder })
    }
}

#[cfg(feature = "models")]
impl Admission {
    /// Finds the images among the request's first `len` tokens, and gives it the positions that they call for.
    fn place<'a>(
        &self,
        images: &'a [crate::text::Image],
        request: &mut Request,
        len: usize,
    ) -> Result<Vec<Placed<'a>>> {
        let has_own_inputs = !request.embeddings.is_empty() || request.positions.is_some();
        let vision = match &self.model.vision {
            Err(cause) if !images.is_empty() => bail!("this model takes no images: {cause}"),
            _ if has_own_inputs && !images.is_empty() => {
                bail!("a request with images cannot have embeddings or positions of its own")
            }
            Ok(vision) if !has_own_inputs => vision,
            _ => return Ok(Vec::new()),
        };
        let placed = vision.place(images, &request.prompt[..len])?;
        request.positions = vision.positions(&placed, len);
        Ok(placed)
    }

    fn with_images(
        &self,
        mut overrides: Overrides,
        placed: &[Placed],
        salt: &[u8],
    ) -> Result<Overrides, EngineError> {
        let Some(gallery) = &self.gallery else { return Ok(overrides) };
        for (number, image) in (1..).zip(placed) {
            let failure =
                |error| match super::shortage::is_out_of_memory(&error, &self.model.device) {
                    true => EngineError::OutOfMemory,
                    false => EngineError::Invalid(format!(
                        "image {number}: {}",
                        without_backtrace(error)
                    )),
                };
            overrides.embeddings.extend(
                gallery.embeddings(image, |bytes| self.digest((salt, bytes))).map_err(failure)?,
            );
        }
        Ok(overrides)
    }
}
