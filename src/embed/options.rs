//! What a caller asks of an embedder.

/// What is to be embedded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// It gets the prompt, and the tokens that the model has around a text.
    Text(String),
    /// They reach the model as they are.
    Tokens(Vec<u32>),
}

impl From<String> for Input {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Input {
    fn from(text: &T) -> Self {
        Self::Text(text.as_ref().into())
    }
}

impl Input {
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(tokens) => size_of_val(&tokens[..]),
        }
    }
}

/// By default a text gets the model's default prompt, if it has one, and is refused if it is too long.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(super) prompt: Option<Prompt>,
    pub(super) truncates_to: Option<usize>,
    pub(super) dimensions: Option<usize>,
    pub(super) salt: Vec<u8>,
}

#[derive(Clone, Debug)]
pub(super) enum Prompt {
    Named(String),
    Own(String),
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes one of the model's own prompts. `query` and `document` are always known, and may be empty.
    #[must_use]
    pub fn prompt_name(self, name: impl Into<String>) -> Self {
        Self { prompt: Some(Prompt::Named(name.into())), ..self }
    }

    /// Takes this prompt, such as E5's `query: `. It goes in front of each text, or of a reranker's query.
    #[must_use]
    pub fn prompt(self, text: impl Into<String>) -> Self {
        Self { prompt: Some(Prompt::Own(text.into())), ..self }
    }

    /// Whether a text that is too long loses its end. Of a pair, the longer one does.
    #[must_use]
    pub fn truncate(self, wanted: bool) -> Self {
        Self { truncates_to: wanted.then_some(usize::MAX), ..self }
    }

    /// Truncates to at most so many tokens.
    #[must_use]
    pub fn truncate_to(self, tokens: usize) -> Self {
        Self { truncates_to: Some(tokens), ..self }
    }

    /// Keeps only the first so many numbers of a vector. If the model normalises, they are normalised again.
    #[must_use]
    pub fn dimensions(self, count: impl Into<Option<usize>>) -> Self {
        Self { dimensions: count.into(), ..self }
    }

    /// A decoder shares cached prefixes only among texts of the same salt. Give each tenant its own.
    #[must_use]
    pub fn salt(self, salt: impl Into<Vec<u8>>) -> Self {
        Self { salt: salt.into(), ..self }
    }
}
