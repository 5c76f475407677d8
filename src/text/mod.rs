//! Between text and tokens: tokenizers, conversations with their tools, and chat templates.
//!
//! ```no_run
//! use candle_fused::text::{Message, Tokenizer};
//! let tokenizer = Tokenizer::open("model.gguf")?;
//! let prompt = tokenizer.encode_chat(&[Message::system("Be brief."), Message::user("Hello")])?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod calls;
mod conversation;
mod folder;
mod gguf;
mod gguf_words;
#[cfg(feature = "grammar")]
mod grammar;
mod habits;
mod image;
mod image_layout;
mod markers;
mod message;
mod passages;
mod pre_tokenizers;
mod reply;
mod schema;
mod sentencepiece;
mod stream;
mod template;
mod thinking;
mod tojson;
mod turns;
mod vocabulary;

pub use self::image::Image;
pub use conversation::{Conversation, Effort, Tool, ToolChoice};
#[cfg(feature = "grammar")]
pub(crate) use grammar::Follower;
#[cfg(feature = "grammar")]
pub use grammar::Grammar;
pub(crate) use image_layout::{Fit, ImageLayout, Views, check_image_count};
pub use message::{Message, Part, ToolCall};
pub(crate) use passages::Passages;
pub use reply::{Delta, ReplyReader, ReplyRules};
pub(crate) use stream::TextStream;
pub use thinking::{Parts, Thinking};

use crate::checkpoint::{GgufParts, Location};
use candle_core::bail;
use markers::Markers;
use std::{path::Path, sync::Arc};
use template::{ChatSettings, Template};
use vocabulary::Vocabulary;

/// A million tokens or so. Tokenizing takes up to 400 times a text's size in memory.
const MAX_TEXT_BYTES: usize = 4 << 20;
/// This leaves room for what a template adds.
const MAX_RENDERED_BYTES: usize = 2 * MAX_TEXT_BYTES;
/// A long text is measured in pieces of this size.
const PIECE_BYTES: usize = 16 << 10;
/// Cutting a text changes only the word at the cut, and so adds no more tokens than this.
const TOKENS_PER_CUT: usize = 16;
/// So many of the last characters of a reply's opening identify it, and lie within so many tokens.
const OPENING_CHARS: usize = 24;
const OPENING_TOKENS: usize = 48;

/// Why a model that was given none takes no images.
pub(crate) const NO_TOWER: &str = "it was loaded without a vision tower";

/// Why a prompt could not be tokenized. `?` converts this to candle's error, which keeps only the text.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PromptError {
    /// It is sure to have more than the [most tokens](Tokenizer::max_tokens).
    #[error("the prompt has more tokens than the model's context of {context}")]
    #[non_exhaustive]
    TooLong {
        /// That limit.
        context: usize,
    },
    /// Only a plain text can be tokenized for this model.
    #[error("the model has no chat template")]
    NoTemplate,
    /// The tools are over their limits, or the model cannot be given any.
    #[error(transparent)]
    Tools(candle_core::Error),
    /// The prompt is over the limit in bytes, or the template or the tokenizer has failed on it.
    #[error(transparent)]
    Other(#[from] candle_core::Error),
}

impl From<PromptError> for candle_core::Error {
    fn from(error: PromptError) -> Self {
        match error {
            PromptError::Other(error) | PromptError::Tools(error) => error,
            other => Self::wrap(other),
        }
    }
}

type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

/// A model's vocabulary and chat template. Clones share them.
#[derive(Clone)]
pub struct Tokenizer {
    vocabulary: Arc<Vocabulary>,
    template: Option<Arc<Template>>,
    settings: Arc<ChatSettings>,
    markers: Arc<Markers>,
    /// Special tokens that have text all the same, as they mark the calls in a reply.
    spoken: Arc<[u32]>,
    #[cfg(feature = "grammar")]
    grammars: Arc<grammar::Factories>,
    /// The end of the template's opening of a reply, without white space.
    reply_opening: Arc<str>,
    max_tokens: usize,
    /// Or why its model takes no images.
    images: Result<ImageLayout, Arc<str>>,
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

impl Tokenizer {
    /// Opens a `tokenizer.json` with the files beside it, or a model's folder or GGUF file. No
    /// weights are read, and none need be there.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        match path.join(folder::TOKENIZER_FILE) {
            inside if inside.exists() => folder::read(&inside, false),
            _ if path.is_file() && !crate::checkpoint::is_weights(path) => {
                folder::read(path, false)
            }
            _ => match Location::of(path)? {
                Location::Folder(folder) => Self::of_folder(&folder),
                Location::Gguf(file) => Self::of_gguf(&GgufParts::open(file)?),
            },
        }
    }

    pub(crate) fn of_folder(path: &Path) -> Result<Self> {
        folder::read(&path.join(folder::TOKENIZER_FILE), false)
    }

    /// The same, and it puts every text in lower case first.
    pub(crate) fn lowercasing(path: &Path) -> Result<Self> {
        folder::read(&path.join(folder::TOKENIZER_FILE), true)
    }

    pub(crate) fn of_gguf(file: &GgufParts) -> Result<Self> {
        gguf::read(file.metadata())
    }

    fn new(
        vocabulary: Arc<Vocabulary>,
        source: Option<&str>,
        settings: Arc<ChatSettings>,
    ) -> Result<Self> {
        let template = source.map(|source| Arc::new(Template::new(source, &settings)));
        let markers = Arc::new(Markers::new(&vocabulary, template.as_deref())?);
        let opening = template.as_ref().and_then(|template| template.reply_opening());
        let opening =
            Vec::from_iter(opening.unwrap_or_default().split_whitespace().flat_map(str::chars));
        let reply_opening =
            String::from_iter(&opening[opening.len().saturating_sub(OPENING_CHARS)..]).into();
        Ok(Self {
            vocabulary,
            template,
            settings,
            markers,
            spoken: Arc::default(),
            #[cfg(feature = "grammar")]
            grammars: Arc::default(),
            reply_opening,
            max_tokens: usize::MAX,
            images: Err(NO_TOWER.into()),
        })
    }

    pub(crate) fn with_images(self, images: Result<ImageLayout, Arc<str>>) -> Self {
        Self { images, ..self }
    }

    /// What the model's tower is shown of each of a conversation's images.
    fn views(&self, conversation: &Conversation) -> Result<Vec<Views>> {
        let mut images = conversation.images().peekable();
        match (&self.images, images.peek()) {
            (_, None) => Ok(Vec::new()),
            (Ok(layout), _) => layout.views_of_all(images),
            (Err(cause), _) => bail!("this model takes no images: {cause}"),
        }
    }

    /// How many of a conversation's tokens are its images' own.
    pub(crate) fn image_tokens(&self, conversation: &Conversation) -> Result<usize> {
        Ok(self.views(conversation)?.iter().map(|views| views.count() * views.tokens_each()).sum())
    }

    /// The token that this text is, if no message can spell it.
    pub(crate) fn marker_id(&self, text: &str) -> Option<u32> {
        self.vocabulary.pipeline.token_to_id(text).filter(|&token| self.markers.contains(token))
    }

    /// Takes `other`'s chat template, if this has none.
    pub fn or_template_of(self, other: &Self) -> Result<Self> {
        match self.template {
            Some(_) => Ok(self),
            None => Self::new(
                self.vocabulary,
                other.template.as_ref().map(|own| &*own.source),
                other.settings.clone(),
            ),
        }
    }

    /// Takes another chat template, as Jinja's source.
    pub fn with_template(self, source: &str) -> Result<Self> {
        let tokenizer = Self::new(self.vocabulary, Some(source), self.settings)?
            .max_tokens(self.max_tokens)
            .with_images(self.images);
        tokenizer.render_chat(&[Message::user("Hello")])?;
        Ok(tokenizer)
    }

    /// The same, from a file.
    pub fn with_template_file(self, path: impl AsRef<Path>) -> Result<Self> {
        self.with_template(&crate::files::read_text(path.as_ref())?)
    }

    /// Tokenizes a prompt of up to 4 MiB as it stands, with the start token if the model has one.
    /// A special token that it spells out becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, PromptError> {
        let Vocabulary { before, after, .. } = &*self.vocabulary;
        Ok([&before[..], &self.encode_alone(text)?, after].concat())
    }

    /// The same, with nothing around it.
    pub(crate) fn encode_alone(&self, text: &str) -> Result<Vec<u32>, PromptError> {
        check_size(text.len())?;
        self.check_length(text)?;
        Ok(self.vocabulary.encode(text, None)?)
    }

    /// Tokenizes a conversation of up to 4 MiB, up to where the assistant speaks next.
    ///
    /// A special token or a role's marker that a message spells out stays text, so that no message
    /// can end its own turn. No message is left out: if the template takes only one system message, at
    /// the start, all instructions are joined into that, and any other loss is an error.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, PromptError> {
        self.encode_conversation(&Conversation::new(messages.to_vec()).continue_last(false))
    }

    /// The same with tools and variables, which stay text as a message does. An image becomes placeholders, and goes to the
    /// engine with the [reply's rules](Self::reply_rules).
    pub fn encode_conversation(
        &self,
        conversation: &Conversation,
    ) -> Result<Vec<u32>, PromptError> {
        let (mut conversation, mut bytes) = (conversation.clone(), 0);
        conversation.each_text(&mut |text, _| bytes += text.len());
        check_size(bytes)?;
        if self.image_tokens(&conversation)? > self.max_tokens {
            return Err(PromptError::TooLong { context: self.max_tokens });
        }
        let template = self.template_for(&mut conversation)?;
        // A disguise takes more tokens than what it stands for, so the plain text is measured. JSON may be far
        // longer than its texts.
        let has_json = !conversation.tools.is_empty()
            || conversation.messages.iter().any(|turn| !turn.calls.is_empty());
        if bytes > PIECE_BYTES || has_json || !conversation.variables.is_empty() {
            let text = template.render(&conversation)?;
            if text.len() > MAX_RENDERED_BYTES {
                check_size(text.len())?;
            }
            self.check_length(&text)?;
        }
        let (mut text, disguise) = self.markers.render(template, &mut conversation)?;
        if let (Ok(layout), views @ [_, ..]) = (&self.images, &self.views(&conversation)?[..]) {
            text = layout.expand(&text, views, self)?;
        }
        let mut tokens = self.vocabulary.encode(&text, Some(&disguise))?;
        let Vocabulary { before, starts_chats, .. } = &*self.vocabulary;
        if *starts_chats && !tokens.starts_with(before) {
            tokens.splice(..0, before.iter().copied());
        }
        // Some templates open the thinking whatever they are told.
        let thinking = Thinking::after(&tokens, self);
        if conversation.wants_no_thinking() && thinking.closing().is_some() {
            tokens.extend(self.vocabulary.encode(&thinking.way_to_answer(), None)?);
        }
        Ok(tokens)
    }

    /// The text that the chat template makes of a conversation. To prompt a model with it, use
    /// [`encode_chat`](Self::encode_chat), which keeps the messages apart from the template's markers.
    pub fn render_chat(&self, messages: &[Message]) -> Result<String, PromptError> {
        self.render_conversation(&Conversation::new(messages.to_vec()).continue_last(false))
    }

    /// The same with tools and variables.
    pub fn render_conversation(&self, conversation: &Conversation) -> Result<String, PromptError> {
        let mut conversation = conversation.clone();
        Ok(self.template_for(&mut conversation)?.render(&conversation)?)
    }

    /// Also gives the conversation a form that the template writes whole.
    fn template_for(&self, conversation: &mut Conversation) -> Result<&Template, PromptError> {
        let template = self.template()?;
        conversation.check_tools().and(conversation.check_choice()).map_err(PromptError::Tools)?;
        if !conversation.shown_tools().is_empty() {
            template.call_format().map_err(PromptError::Tools)?;
        }
        template.prevent_loss(conversation)?;
        Ok(template)
    }

    fn template(&self) -> Result<&Template, PromptError> {
        self.template.as_deref().ok_or(PromptError::NoTemplate)
    }

    /// Refuses a prompt as soon as it is sure to have more than so many tokens, which spares the time and
    /// memory of tokenizing the rest. One that is only a little longer may still pass.
    #[must_use]
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: tokens, ..self }
    }

    fn check_length(&self, mut text: &str) -> Result<(), PromptError> {
        let mut counted = 0;
        // No text has many more tokens than bytes.
        while text.len() > PIECE_BYTES && counted + text.len() > self.max_tokens {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            counted += self.vocabulary.encode(piece, None)?.len().saturating_sub(TOKENS_PER_CUT);
            if counted > self.max_tokens {
                return Err(PromptError::TooLong { context: self.max_tokens });
            }
            text = rest;
        }
        Ok(())
    }

    /// Whether a prompt ends as the chat template's do.
    pub(crate) fn opens_reply(&self, prompt: &[u32]) -> bool {
        let spelled =
            |&token| self.marker_text(token).map_or_else(|| self.token_bytes(token), Vec::from);
        let tail = prompt[prompt.len().saturating_sub(OPENING_TOKENS)..].iter().flat_map(spelled);
        let tail =
            String::from_iter(String::from_utf8_lossy(&Vec::from_iter(tail)).split_whitespace());
        !self.reply_opening.is_empty() && tail.ends_with(&*self.reply_opening)
    }

    /// How a special token or a tag of thinking is written, such as `<|im_start|>`. Any other token has
    /// only its [bytes](Self::token_bytes).
    pub(crate) fn marker_text(&self, token: u32) -> Option<String> {
        let text = self.vocabulary.pipeline.id_to_token(token)?;
        (self.vocabulary.silent.contains(&token) || thinking::is_tag(&text)).then_some(text)
    }

    /// The text of these tokens, without the special ones. A broken character becomes U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut pieces = Vec::new();
        tokens.iter().for_each(|&token| pieces.extend(self.spell(token, pieces.is_empty())));
        String::from_utf8_lossy(&pieces.concat()).into_owned()
    }

    /// What a token adds in the middle of a text, which may be part of a character. A special token
    /// adds nothing.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        self.spell(token, false).unwrap_or_default()
    }

    /// A token's bytes, unless it is special. SentencePiece drops the space in front of a text's `first` one.
    pub(crate) fn spell(&self, token: u32, first: bool) -> Option<Vec<u8>> {
        match self.spoken.contains(&token) {
            true => self.vocabulary.pipeline.id_to_token(token).map(Vec::from),
            false => self.vocabulary.spell(token, first),
        }
    }

    /// How many tokens there are.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.size
    }

    /// The tokens that its files name as the end of a text or a turn, for
    /// [`ModelInfo::end_tokens`](crate::engine::ModelInfo::end_tokens()).
    pub fn end_tokens(&self) -> &[u32] {
        &self.vocabulary.end_tokens
    }
}

pub(crate) use gguf::end_tokens as gguf_end_tokens;

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_TEXT_BYTES {
        bail!("the prompt has {bytes} bytes, over the limit of {} MiB", MAX_TEXT_BYTES >> 20);
    }
    Ok(())
}
