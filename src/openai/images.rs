//! Images within a request. They come as base64, as no URL is ever fetched and no path is read.

use super::{Fields, Result};
use crate::kernel::call::without_backtrace;
use crate::text::{Image, Part, check_image_count};
use serde_json::Value;

fn count_images(items: &Value) -> usize {
    let within = |item: &Value| {
        let is_image = matches!(item["type"].as_str(), Some("image_url" | "input_image" | "image"));
        usize::from(is_image) + count_images(&item["content"]) + count_images(&item["output"])
    };
    items.as_array().into_iter().flatten().map(within).sum()
}

impl Fields {
    /// Refuses a list of turns with too many images, before any header is read.
    pub(crate) fn limit_images(&self, key: &str) -> Result<()> {
        check_image_count(count_images(self.get(key)))
            .map_err(|error| self.error(key, without_backtrace(error)))
    }

    /// Reads a field that is a data URL.
    pub(crate) fn image_url(&mut self, key: &str) -> Result<Part> {
        let url = self.need::<String>(key)?;
        match url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
            Some((_, data)) => self.image_of(key, data),
            None => Err(self.refuses_url(key)),
        }
    }

    pub(crate) fn refuses_url(&self, key: &str) -> super::FieldError {
        self.lacks(key, "no URL is fetched and no file is read. Send the image itself in base64, as in data:image/png;base64,...")
    }

    /// `data` is the field's base64.
    pub(crate) fn image_of(&self, key: &str, data: &str) -> Result<Part> {
        let bytes = decode(data)
            .map_err(|error| self.error(key, format_args!("it is not base64: {error}")))?;
        Image::new(bytes)
            .map(Part::Image)
            .map_err(|error| self.error(key, without_backtrace(error)))
    }
}

/// Command-line tools break their output into lines.
#[cfg(feature = "vision")]
fn decode(data: &str) -> std::result::Result<Vec<u8>, base64::DecodeError> {
    use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
    STANDARD_PAD_INDIFFERENT.decode(String::from_iter(data.split_ascii_whitespace()))
}

/// Making the image then says that the feature is missing.
#[cfg(not(feature = "vision"))]
fn decode(_: &str) -> std::result::Result<Vec<u8>, std::convert::Infallible> {
    Ok(Vec::new())
}
