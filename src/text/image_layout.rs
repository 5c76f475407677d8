//! How a family fits an image to its tower, and writes it into a prompt. All of it follows from the image's size.

use super::{Image, Tokenizer};
use candle_core::{Result, bail};
use std::fmt::Write;

/// In one conversation.
const MAX_IMAGES: usize = 100;
/// Qwen's own limit on the ratio of an image's sides.
const MAX_ASPECT: f64 = 200.;
/// SmolVLM's own limit on the longer side, after the first resizing.
const MAX_EDGE: usize = 4096;

/// A width and a height.
pub type Size = [usize; 2];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageLayout {
    pub fit: Fit,
    /// The side of the square of pixels that makes one token.
    pub token_side: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "vision"), allow(dead_code))]
pub enum Fit {
    /// Qwen3.5 keeps the shape, in whole tokens, with so many pixels at least and at most.
    Area([usize; 2]),
    /// Gemma 3 makes a square with this side.
    Square(usize),
    /// SmolVLM scales the longer side to `longest`. If it `splits`, it cuts that into squares, and adds one of the whole.
    Tiles { side: usize, longest: usize, splits: bool },
}

/// What a tower is shown of an image.
#[derive(Clone, Debug)]
pub struct Views {
    /// The sizes that the image is resized to, in turn.
    #[cfg_attr(not(feature = "vision"), allow(dead_code))]
    pub resizes: Vec<Size>,
    /// The columns and rows of the tiles that the last is cut into, if it is cut. A view of the whole follows them.
    pub tiles: Option<Size>,
    /// The columns and rows of each view's tokens.
    pub grid: Size,
}

impl Views {
    pub fn count(&self) -> usize {
        self.tiles.map_or(1, |[columns, rows]| columns * rows + 1)
    }

    pub fn tokens_each(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

pub fn check_image_count(count: usize) -> Result<()> {
    if count > MAX_IMAGES {
        bail!("there are {count} images, over the limit of {MAX_IMAGES}");
    }
    Ok(())
}

/// The size of the same shape with this longer side. The shorter is cut to whole pixels, as in `transformers`, and then rounded.
fn by_longer_side([width, height]: Size, longer: usize, round: impl Fn(usize) -> usize) -> Size {
    let aspect = width as f64 / height as f64;
    match width >= height {
        true => [longer, round((longer as f64 / aspect) as usize).max(1)],
        false => [round((longer as f64 * aspect) as usize).max(1), longer],
    }
}

fn longer_side([width, height]: Size) -> usize {
    width.max(height)
}

impl ImageLayout {
    pub fn views(&self, size: Size) -> Result<Views> {
        let (resizes, tiles, view) = match self.fit {
            Fit::Area(bounds) => {
                self.within_area(size, bounds).map(|size| (vec![size], None, size))?
            }
            Fit::Square(side) => (vec![[side; 2]], None, [side; 2]),
            Fit::Tiles { side, longest, splits } => {
                let mut scaled = by_longer_side(size, longest, |len| len.next_multiple_of(2));
                if longer_side(scaled) > MAX_EDGE {
                    scaled = by_longer_side(scaled, MAX_EDGE, |len| len);
                }
                let whole_tiles = |len: usize| len.max(1).next_multiple_of(side);
                let tiled = by_longer_side(scaled, whole_tiles(longer_side(scaled)), whole_tiles);
                let tiled = if splits { tiled } else { [side; 2] };
                (
                    vec![scaled, tiled],
                    (tiled != [side; 2]).then(|| tiled.map(|len| len / side)),
                    [side; 2],
                )
            }
        };
        Ok(Views { resizes, tiles, grid: view.map(|len| len / self.token_side) })
    }

    fn within_area(&self, size: Size, [least, most]: [usize; 2]) -> Result<Size> {
        let ([width, height], unit) = (size.map(|len| len as f64), self.token_side as f64);
        if width.max(height) / width.min(height) > MAX_ASPECT {
            bail!(
                "the image has {width} x {height} pixels, and one side may be at most {MAX_ASPECT} times the other"
            );
        }
        let in_tokens = |round: &dyn Fn(f64) -> f64| {
            [width, height].map(|len| round(len) as usize * self.token_side)
        };
        let nearest = in_tokens(&|len| (len / unit).round_ties_even());
        Ok(match nearest[0] * nearest[1] {
            area if area > most => in_tokens(&|len| {
                (len / (width * height / most as f64).sqrt() / unit).floor().max(1.)
            }),
            area if area < least.max(1) => in_tokens(&|len| {
                (len * (least.max(1) as f64 / (width * height)).sqrt() / unit).ceil()
            }),
            _ => nearest,
        })
    }

    /// The most tokens of one view.
    #[cfg(feature = "vision")]
    pub fn most_tokens_each(&self) -> usize {
        match self.fit {
            Fit::Area([_, most]) => (most / self.token_side.pow(2)).max(MAX_ASPECT as usize),
            Fit::Square(side) | Fit::Tiles { side, .. } => (side / self.token_side).pow(2),
        }
    }

    /// What a chat template writes for an image.
    pub fn marker(&self) -> &'static str {
        match self.fit {
            Fit::Area(_) => "<|image_pad|>",
            Fit::Square(_) => "<start_of_image>",
            Fit::Tiles { .. } => "<image>",
        }
    }

    /// The token whose places the image's embeddings take. Some of Gemma's GGUF files lack its own.
    pub fn placeholder(&self, tokenizer: &Tokenizer) -> Result<(&'static str, u32)> {
        let known = |text: &'static str| Some((text, tokenizer.marker_id(text)?));
        let found = known(self.marker()).and_then(|marker| match self.fit {
            Fit::Square(_) => known("<image_soft_token>").or_else(|| known("<pad>")),
            _ => Some(marker),
        });
        let Some(found) = found else {
            bail!("the tokenizer lacks the special token {}, for images", self.marker())
        };
        Ok(found)
    }

    /// What takes the marker's place.
    fn text(&self, views: &Views, placeholder: &str) -> String {
        let run = placeholder.repeat(views.tokens_each());
        let (edge, mut text) = ("<fake_token_around_image>", String::new());
        match self.fit {
            Fit::Area(_) => return run,
            Fit::Square(_) => return format!("\n\n<start_of_image>{run}<end_of_image>\n\n"),
            Fit::Tiles { .. } => {}
        }
        if let Some([columns, rows]) = views.tiles {
            for row in 1..=rows {
                (1..=columns).for_each(|column| {
                    write!(text, "{edge}<row_{row}_col_{column}>{run}").unwrap_or_default()
                });
                text.push('\n');
            }
            text.push('\n');
        }
        text + &format!("{edge}<global-img>{run}{edge}")
    }

    pub fn views_of_all<'a>(
        &self,
        images: impl IntoIterator<Item = &'a Image>,
    ) -> Result<Vec<Views>> {
        let views =
            images.into_iter().map(|image| self.views(image.size())).collect::<Result<Vec<_>>>()?;
        check_image_count(views.len())?;
        Ok(views)
    }

    /// Writes each image into a rendered conversation, in which no message can spell the marker.
    pub fn expand(&self, rendered: &str, all: &[Views], tokenizer: &Tokenizer) -> Result<String> {
        let ((placeholder, _), written) =
            (self.placeholder(tokenizer)?, rendered.matches(self.marker()).count());
        if written != all.len() {
            bail!(
                "the chat template writes {written} of the {} images, so the model would not see them as they are given",
                all.len()
            );
        }
        let texts = all.iter().map(|views| self.text(views, placeholder)).chain([String::new()]);
        Ok(rendered
            .split(self.marker())
            .zip(texts)
            .flat_map(|(before, image)| [before.into(), image])
            .collect())
    }
}
