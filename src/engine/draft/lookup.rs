//! Drafts by copying what followed the latest tokens when they came up before.

use super::{Draft, Drafter};
use candle_core::Result;
use std::collections::HashMap;

/// Fewer equal tokens are too often a coincidence.
const MIN_MATCH: usize = 3;
/// These bound the search in a text that repeats itself.
const MAX_MATCH: usize = 32;
const MAX_CANDIDATES: usize = 16;

/// A [`Drafter`] that looks a request's latest tokens up in its own prompt and answer. It needs no
/// model, and pays where an answer quotes or edits its prompt.
#[derive(Debug, Default)]
pub struct Lookup {
    indexes: HashMap<u64, Index>,
}

impl Lookup {
    /// One that has seen no request.
    pub fn new() -> Self {
        Self::default()
    }
}

/// Chains the positions that follow the same tokens, as LZ77 does. 0 ends a chain.
#[derive(Debug, Default)]
struct Index {
    latest: HashMap<[u32; MIN_MATCH], u32>,
    earlier: Vec<u32>,
}

impl Index {
    fn extend(&mut self, tokens: &[u32]) {
        for position in self.earlier.len()..=tokens.len() {
            let before = tokens[..position].last_chunk();
            let earlier = before.and_then(|&key| self.latest.insert(key, position as u32));
            self.earlier.push(earlier.unwrap_or(0));
        }
    }

    fn propose(&self, tokens: &[u32], most: usize) -> Vec<u32> {
        let earlier =
            |&position: &usize| Some(self.earlier[position] as usize).filter(|&at| at > 0);
        let matched = |position: usize| {
            let backwards = tokens[..position].iter().rev().zip(tokens.iter().rev());
            backwards.take(MAX_MATCH).take_while(|(a, b)| a == b).count()
        };
        let candidates =
            std::iter::successors(earlier(&tokens.len()), earlier).take(MAX_CANDIDATES);
        let Some((len, position)) = candidates.map(|at| (matched(at), at)).max() else {
            return Vec::new();
        };
        // A longer match is likelier to go on. If the copy reaches the text's end, the text is
        // periodic, so the copy repeats.
        tokens[position..].iter().cycle().take(most.min(len - 1)).copied().collect()
    }
}

impl Drafter for Lookup {
    fn catch_up(&mut self, requests: &[Draft]) -> Result<()> {
        for Draft { id, tokens, .. } in requests {
            self.indexes.entry(*id).or_default().extend(tokens);
        }
        Ok(())
    }

    fn propose(&mut self, requests: &[Draft]) -> Result<Vec<Vec<u32>>> {
        self.catch_up(requests)?;
        Ok(requests.iter().map(|of| self.indexes[&of.id].propose(of.tokens, of.most)).collect())
    }

    fn forget(&mut self, id: u64) {
        self.indexes.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_from_the_longest_and_then_the_latest_match() {
        for (text, wanted) in [
            ("", ""),
            ("abxyzab", ""),
            ("abcxyzabc", "xy"),
            ("abc12-abc34+abc", "34"),
            ("0abc123-abc456+0abc", "123"),
            ("abcdefgh12345678abcdefgh", "12345"),
            ("ababababab", "ababa"),
        ] {
            let (tokens, mut index) =
                (Vec::from_iter(text.bytes().map(u32::from)), Index::default());
            index.extend(&tokens[..tokens.len() / 2]);
            index.extend(&tokens);
            assert_eq!(
                index.propose(&tokens, 5),
                Vec::from_iter(wanted.bytes().map(u32::from)),
                "{text}"
            );
        }
    }
}
