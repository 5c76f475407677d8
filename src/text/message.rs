//! The turns of a conversation.

use super::{Delta, Image};
use candle_core::{Result, bail};
use serde_json::{Value, json};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) role: String,
    pub(super) content: String,
    /// Each with the number of the content's characters that come before it. Disguising a text keeps that number.
    pub(super) images: Vec<(usize, Image)>,
    /// Whether no text has been added since the last image. Counting the content's characters for each part would be quadratic.
    ends_with_image: bool,
    pub(super) thinking: String,
    pub(super) calls: Vec<ToolCall>,
    /// The id of the call whose result this is.
    pub(super) answers: Option<String>,
}

/// Something that a [`Message`] holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// What is said. A text that follows another begins a new line.
    Text(String),
    /// What is shown, for a model that has a vision tower.
    Image(Image),
    /// What the assistant thought first. The model sees it again where its template keeps it.
    Thinking(String),
    /// A call that the assistant made.
    Call(ToolCall),
}

impl Message {
    /// A turn in any role that the model's template knows. A message that it would leave out is an error.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let (images, ends_with_image, thinking, calls, answers) = Default::default();
        Self {
            role: role.into(),
            content: content.into(),
            images,
            ends_with_image,
            thinking,
            calls,
            answers,
        }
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

    /// What came of the call with this [id](ToolCall::id).
    pub fn tool_result(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { answers: Some(call_id.into()), ..Self::new("tool", content) }
    }

    /// Adds a part.
    #[must_use]
    pub fn with(mut self, part: Part) -> Self {
        let append = |all: &mut String, more: String| {
            all.extend((!all.is_empty()).then_some('\n'));
            all.push_str(&more);
        };
        match part {
            Part::Text(text) if std::mem::take(&mut self.ends_with_image) => self.content += &text,
            Part::Image(image) => {
                self.images.push((self.content.chars().count(), image));
                self.ends_with_image = true;
            }
            Part::Text(text) => append(&mut self.content, text),
            Part::Thinking(text) => append(&mut self.thinking, text),
            Part::Call(call) => self.calls.push(call),
        }
        self
    }

    /// The texts and images of several messages, with an empty line between any two.
    pub(super) fn joined<'a>(role: &str, messages: impl IntoIterator<Item = &'a Self>) -> Self {
        const GAP: &str = "\n\n";
        let (mut texts, mut images, mut start) = (Vec::new(), Vec::new(), 0);
        for message in messages {
            images.extend(message.images.iter().map(|(at, image)| (start + at, image.clone())));
            start += message.content.chars().count() + GAP.len();
            texts.push(&*message.content);
        }
        Self { images, ..Self::new(role, texts.join(GAP)) }
    }

    /// Adds the next piece of a reply. A call is added only once it is whole.
    pub fn push(&mut self, delta: &Delta) {
        match delta {
            Delta::Thinking(text) => self.thinking += text,
            Delta::Text(text) => self.content += text,
            Delta::Call(call) => self.calls.push(call.clone()),
            Delta::CallStart { .. } | Delta::Arguments(_) => {}
        }
    }

    /// Who speaks.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// What is said.
    pub fn text(&self) -> &str {
        &self.content
    }

    /// What is shown.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.images.iter().map(|(_, image)| image)
    }

    /// Shows an image before all else.
    pub fn put_in_front(&mut self, image: Image) {
        self.images.insert(0, (0, image));
    }

    /// Its text and its images in turn, as templates take them.
    pub(super) fn parts(&self) -> Value {
        let (mut parts, mut letters, mut written) = (Vec::new(), self.content.chars(), 0);
        for at in self.images.iter().map(|image| image.0).chain([usize::MAX]) {
            let text = String::from_iter(letters.by_ref().take(at - written));
            parts.extend((!text.is_empty()).then(|| json!({ "type": "text", "text": text })));
            parts.extend((at < usize::MAX).then(|| json!({ "type": "image" })));
            written = at;
        }
        parts.into()
    }

    /// What was thought.
    pub fn thinking(&self) -> &str {
        &self.thinking
    }

    /// The calls that it makes.
    pub fn calls(&self) -> &[ToolCall] {
        &self.calls
    }
}

/// A model's request that a tool be run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) arguments: String,
}

impl ToolCall {
    /// `arguments` is the text of a JSON object. An empty one counts as `{}`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: &str) -> Result<Self> {
        let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
        match serde_json::from_str(arguments) {
            Ok(Value::Object(_)) => {
                Ok(Self { id: id.into(), name: name.into(), arguments: arguments.into() })
            }
            Ok(_) => bail!("the call's arguments are not a JSON object"),
            Err(error) => bail!("the call's arguments are not JSON: {error}"),
        }
    }

    /// What its [result](Message::tool_result) refers to.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The tool's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text of a JSON object.
    pub fn arguments(&self) -> &str {
        &self.arguments
    }

    pub(super) fn parsed_arguments(&self) -> Value {
        serde_json::from_str(&self.arguments).unwrap_or_default()
    }
}
