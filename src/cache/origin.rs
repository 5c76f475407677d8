//! What a sequence has beside its token ids: whose it is, and what else its keys and values depend on.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The id of the engine's request.
    pub request: Option<u64>,
    /// Only sequences with the same salt share prefixes.
    pub salt: Arc<[u8]>,
    pub prompt_len: Option<usize>,
    /// The length for which RoPE was rescaled, or 0.
    pub rescaled_for: usize,
    /// Most sequences have none, and a decode step then follows no pointer.
    pub overrides: Option<Arc<Overrides>>,
}

/// What a prompt has in place of its tokens' own embeddings and positions. Both lists are in order.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Overrides {
    pub embeddings: Vec<Embeddings>,
    /// Each token whose RoPE position doesn't follow the previous token's, and that position.
    pub jumps: Vec<(usize, u32)>,
}

/// The embeddings of some consecutive tokens.
#[derive(Debug, Serialize, Deserialize)]
pub struct Embeddings {
    pub tokens: Range<usize>,
    /// A row for each token.
    pub values: Arc<Vec<f32>>,
    /// A hash of the values, or of the image that they are of, under a secret key. Prefix blocks can't afford to keep the values.
    pub digest: [u32; 4],
    pub arrangement: Arrangement,
}

/// How some tokens stand to each other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Arrangement {
    /// As those of a text.
    InOrder,
    /// Row by row. Each one's row and column are added to its position on RoPE's second and third axes.
    Grid { columns: usize },
    /// Each sees all the others, so one step must compute them all.
    Together,
}

impl Origin {
    pub fn salted(salt: &[u8]) -> Self {
        Self { salt: salt.into(), ..Self::default() }
    }

    /// The RoPE position of the token at `index`.
    pub fn position(&self, index: usize) -> u32 {
        let jumps = self.overrides.as_ref().map_or(&[][..], |overrides| &overrides.jumps);
        let latest = jumps[..jumps.partition_point(|&(at, _)| at <= index)].last();
        latest.map_or(index as u32, |&(at, position)| position + (index - at) as u32)
    }

    /// The embeddings that overlap these tokens.
    pub fn embeddings_in(&self, tokens: &Range<usize>) -> &[Embeddings] {
        let all = self.overrides.as_ref().map_or(&[][..], |overrides| &overrides.embeddings);
        let first = all.partition_point(|run| run.tokens.end <= tokens.start);
        &all[first..all.partition_point(|run| run.tokens.start < tokens.end)]
    }

    /// The tokens that see each other, if a step that ended at `end` would have only some of them.
    pub fn cut_by(&self, end: usize) -> Option<&Range<usize>> {
        let runs = self.embeddings_in(&(end..end + 1)).iter();
        runs.filter(|run| run.arrangement == Arrangement::Together)
            .map(|run| &run.tokens)
            .find(|run| run.start < end)
    }

    /// What a prefix block of these tokens must match beside their ids. Each key begins with its kind.
    /// Later blocks depend on it too, as a block is found through its parent.
    pub fn block_keys(&self, tokens: Range<usize>) -> Vec<u32> {
        let mut keys = Vec::new();
        if tokens.start == 0 && self.rescaled_for > 0 {
            keys.extend([0, self.rescaled_for as u32]);
        }
        for run in self.embeddings_in(&tokens) {
            keys.extend([1, run.tokens.start as u32, run.tokens.end as u32]);
            keys.extend(run.digest);
        }
        if let Some(Overrides { jumps, .. }) = self.overrides.as_deref() {
            let later = &jumps[jumps.partition_point(|&(at, _)| at < tokens.start)..];
            let within = later.iter().take_while(|(at, _)| *at < tokens.end);
            keys.extend(within.flat_map(|&(at, position)| [2, at as u32, position]));
        }
        keys
    }
}
