//! Between text and tokens: tokenizers and chat templates.
//!
//! ```no_run
//! use candle_fused::text::{Message, Tokenizer};
//! let tokenizer = Tokenizer::open("model.gguf")?;
//! let prompt = tokenizer.encode_chat(&[Message::system("Be brief."), Message::user("Hello")])?;
//! # Ok::<(), candle_core::Error>(())
//! ```

mod folder;
mod gguf;
#[cfg(feature = "grammar")]
mod grammar;
mod markers;
mod pre_tokenizers;
mod sentencepiece;
mod template;
mod thinking;
mod tojson;
mod vocabulary;

#[cfg(feature = "grammar")]
pub use grammar::Grammar;
pub use thinking::{Parts, Thinking};

use crate::checkpoint::{GgufParts, Location};
use candle_core::{Result, bail};
use markers::Markers;
use std::{path::Path, sync::Arc};
use template::Template;
use vocabulary::Vocabulary;

/// A million tokens or so. Tokenizing takes up to 400 times a text's size in memory.
const MAX_TEXT_BYTES: usize = 4 << 20;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// A turn in any role that the model's template knows. One that it would leave out is an error.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions, which come first.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// A model's vocabulary and chat template. Clones share them.
#[derive(Clone)]
pub struct Tokenizer {
    vocabulary: Arc<Vocabulary>,
    template: Option<Arc<Template>>,
    markers: Arc<Markers>,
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
            inside if inside.exists() => folder::read(&inside),
            _ if path.is_file() && !crate::checkpoint::is_weights(path) => folder::read(path),
            _ => match Location::of(path)? {
                Location::Folder(folder) => Self::of_folder(&folder),
                Location::Gguf(file) => Self::of_gguf(&GgufParts::open(file)?),
            },
        }
    }

    pub(crate) fn of_folder(path: &Path) -> Result<Self> {
        folder::read(&path.join(folder::TOKENIZER_FILE))
    }

    pub(crate) fn of_gguf(file: &GgufParts) -> Result<Self> {
        gguf::read(file.metadata())
    }

    fn new(vocabulary: Arc<Vocabulary>, template: Option<Arc<Template>>) -> Result<Self> {
        let markers = Arc::new(Markers::new(&vocabulary, template.as_deref())?);
        Ok(Self { vocabulary, template, markers })
    }

    /// Takes `other`'s chat template, if this has none.
    pub fn or_template_of(self, other: &Self) -> Result<Self> {
        match self.template {
            Some(_) => Ok(self),
            None => Self::new(self.vocabulary, other.template.clone()),
        }
    }

    /// Tokenizes a prompt of up to 4 MiB as it stands, with the start token if the model has one.
    /// A special token that it spells out becomes that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        check_size(text.len())?;
        let Vocabulary { before, after, .. } = &*self.vocabulary;
        Ok([&before[..], &self.vocabulary.encode(text, None)?, after].concat())
    }

    /// Tokenizes a conversation of up to 4 MiB, up to where the assistant speaks next.
    ///
    /// A special token or a role's marker that a message spells out stays text, so that no message
    /// can end its own turn.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        check_size(messages.iter().map(|turn| turn.role.len() + turn.content.len()).sum())?;
        let (disguised, disguise) = self.markers.disguise(messages)?;
        let tokens = self.vocabulary.encode(&self.render_chat(&disguised)?, Some(&disguise))?;
        let Vocabulary { before, starts_chats, .. } = &*self.vocabulary;
        Ok(if *starts_chats && !tokens.starts_with(before) {
            [&before[..], &tokens].concat()
        } else {
            tokens
        })
    }

    /// The text that the chat template makes of a conversation. To prompt a model with it, use
    /// [`encode_chat`](Self::encode_chat), which keeps the messages apart from the template's markers.
    pub fn render_chat(&self, messages: &[Message]) -> Result<String> {
        let Some(template) = &self.template else { bail!("the model has no chat template") };
        template.render(messages)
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
        self.vocabulary.spell(token, first)
    }

    /// How many tokens there are.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.size
    }

    pub(crate) fn end_tokens(&self) -> &[u32] {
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
