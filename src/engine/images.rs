//! From a request's images to the embeddings and positions of its prompt.
//!
//! A tower runs while the thread that submits waits, one image at a time, so the engine's steps go on beside it.

use super::lasting;
use crate::cache::origin::{Arrangement, Embeddings};
use crate::text::{Fit, Image, ImageLayout, Views};
use candle_core::{Result, bail};
use std::collections::VecDeque;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The embeddings of the latest images are kept, up to a context's tokens and no more than these.
const MAX_KEPT_TOKENS: usize = 1 << 16;

/// The most tokens of other sequences for which a step keeps room beside an image that cannot be cut.
const MAX_TOKENS_BESIDE: usize = 256;

/// A row for each token of each of an image's views.
pub type Encoded = Vec<Arc<Vec<f32>>>;

pub trait Tower: Send + Sync + std::fmt::Debug {
    fn encode(&self, image: &Image, views: &Views) -> Result<Encoded>;
}

/// What a model needs to take images.
#[derive(Clone, Debug)]
pub struct Vision {
    pub tower: Arc<dyn Tower>,
    pub layout: ImageLayout,
    pub placeholder: u32,
    /// What the largest image takes on the device while it is encoded.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub working_bytes: usize,
}

/// An image, and the index of each of its views' first token.
pub struct Placed<'a> {
    image: &'a Image,
    views: Views,
    starts: Vec<usize>,
}

impl Vision {
    fn arrangement(&self, views: &Views) -> Arrangement {
        match self.layout.fit {
            Fit::Area(_) => Arrangement::Grid { columns: views.grid[0] },
            Fit::Square(_) => Arrangement::Together,
            Fit::Tiles { .. } => Arrangement::InOrder,
        }
    }

    /// Tokens that see each other must fit into one step, beside a token of each other sequence. Else they would wait
    /// for those answers to end.
    pub fn least_step_tokens(&self, max_sequences: usize) -> usize {
        match self.layout.fit {
            Fit::Square(side) => {
                (side / self.layout.token_side).pow(2) + max_sequences.min(MAX_TOKENS_BESIDE)
            }
            _ => 1,
        }
    }

    /// Finds each image's placeholders.
    pub fn place<'a>(&self, images: &'a [Image], prompt: &[u32]) -> Result<Vec<Placed<'a>>> {
        let views = self.layout.views_of_all(images)?;
        let places = Vec::from_iter((0..prompt.len()).filter(|&at| prompt[at] == self.placeholder));
        let wanted: usize = views.iter().map(|own| own.count() * own.tokens_each()).sum();
        if places.len() != wanted {
            bail!(
                "the prompt has {} placeholders for images, and its {} images have {wanted} tokens",
                places.len(),
                images.len()
            );
        }
        let mut rest = &places[..];
        let place = |(image, views): (&'a Image, Views)| {
            let runs = rest
                .split_off(..views.count() * views.tokens_each())
                .unwrap_or_default()
                .chunks(views.tokens_each());
            if runs.clone().any(|run| run[run.len() - 1] - run[0] >= run.len()) {
                bail!("an image's placeholders in the prompt are not in one run");
            }
            Ok(Placed { image, starts: runs.map(|run| run[0]).collect(), views })
        };
        images.iter().zip(views).map(place).collect()
    }

    /// Each token's position on RoPE's first axis, if that is not its index. A grid has one, and the text after it goes on
    /// from its last row or column.
    pub fn positions(&self, placed: &[Placed], len: usize) -> Option<Vec<u32>> {
        matches!((self.layout.fit, placed), (Fit::Area(_), [_, ..])).then(|| {
            let (mut positions, mut next) = (Vec::with_capacity(len), 0);
            for Placed { views, starts, .. } in placed {
                let text = starts[0] - positions.len();
                positions.extend((next..).take(text));
                next += text as u32;
                positions.resize(positions.len() + views.tokens_each(), next);
                next += views.grid[0].max(views.grid[1]) as u32;
            }
            positions.extend((next..).take(len - positions.len()));
            positions
        })
    }
}

/// An engine's tower, with what it has made of the latest images.
#[derive(Debug)]
pub struct Gallery {
    pub vision: Vision,
    /// By their digests, the most recently used last.
    kept: Mutex<VecDeque<([u32; 4], Encoded, usize)>>,
    most_tokens: usize,
    /// Held while an image is decoded and encoded, which bounds the memory for both.
    turn: Mutex<()>,
    pub encoded: AtomicUsize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gallery {
    pub fn new(vision: Vision, context: usize) -> Self {
        let (kept, turn, encoded) = Default::default();
        Self { vision, kept, most_tokens: context.min(MAX_KEPT_TOKENS), turn, encoded }
    }

    fn find(&self, digest: [u32; 4]) -> Option<Encoded> {
        let mut kept = lock(&self.kept);
        let found =
            kept.iter().position(|entry| entry.0 == digest).and_then(|at| kept.remove(at))?;
        kept.push_back(found.clone());
        Some(found.1)
    }

    fn encode(&self, Placed { image, views, .. }: &Placed, digest: [u32; 4]) -> Result<Encoded> {
        let _turn = lock(&self.turn);
        // The request that had its turn before may have had the same image.
        if let Some(encoded) = self.find(digest) {
            return Ok(encoded);
        }
        // The caller's thread may soon end, as tokio's blocking ones do, and the driver can deadlock when a thread that
        // has used CUDA ends.
        let (tower, image, own_views) =
            (self.vision.tower.clone(), (*image).clone(), views.clone());
        let encoding = lasting::spawn("tower", move || tower.encode(&image, &own_views))?;
        let encoded = encoding.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        self.encoded.fetch_add(1, Ordering::Relaxed);
        let mut kept = lock(&self.kept);
        kept.push_back((digest, encoded.clone(), views.count() * views.tokens_each()));
        while kept.iter().map(|entry| entry.2).sum::<usize>() > self.most_tokens {
            kept.pop_front();
        }
        Ok(encoded)
    }

    /// `digest` stands for the image's bytes and the request's salt, so no tenant learns of another's images.
    pub fn embeddings(
        &self,
        placed: &Placed,
        digest: impl Fn(&[u8]) -> [u32; 4],
    ) -> Result<Vec<Embeddings>> {
        let (digest, arrangement) =
            (digest(&placed.image.bytes), self.vision.arrangement(&placed.views));
        let encoded = self.find(digest).map_or_else(|| self.encode(placed, digest), Ok)?;
        let run = |(&start, values): (&usize, Arc<Vec<f32>>)| Embeddings {
            tokens: start..start + placed.views.tokens_each(),
            values,
            digest,
            arrangement,
        };
        Ok(placed.starts.iter().zip(encoded).map(run).collect())
    }
}
