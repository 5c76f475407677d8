//! Reads a request in the form of OpenAI's chat completions. The server and `llama_paged`'s batches both do so
//! with this, so a field means the same to each.
//!
//! ```
//! use candle_fused::openai::Fields;
//! let body = r#"{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "id": 7}"#;
//! let mut fields = Fields::new(serde_json::from_str(body)?)?;
//! let (conversation, settings) = (fields.conversation()?, fields.settings()?);
//! assert_eq!((conversation.messages()[0].text(), settings.max_tokens), ("Hi", Some(9)));
//! assert_eq!(fields.into_rest()["id"], 7);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod conversation;
mod fields;
mod images;
mod messages;
mod settings;
pub(crate) mod values;

#[cfg(feature = "serve")]
pub(crate) use conversation::with_tools;
pub use fields::{FieldError, Fields};
pub use settings::Settings;

pub(crate) type Result<T> = std::result::Result<T, FieldError>;
