//! What a sequence that takes part in prefix reuse knows of its contents.

use super::pool::{Content, Parent, Pool, PrefixId};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct History {
    salt: Arc<[u8]>,
    block_size: usize,
    tokens: Vec<u32>,
    /// One for each full block of `tokens`.
    prefixes: Vec<PrefixId>,
}

impl History {
    pub fn new(salt: &[u8], block_size: usize) -> Self {
        Self { salt: salt.into(), block_size, tokens: Vec::new(), prefixes: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// What the next block holds, if these are its tokens.
    fn next_content(&self, tokens: &[u32]) -> Content {
        let parent = self
            .prefixes
            .last()
            .map_or_else(|| Parent::Salt(self.salt.clone()), |&id| Parent::Prefix(id));
        Content { parent, tokens: tokens.into() }
    }

    /// Starts with as much of `prompt` as the pool has on offer, and returns the blocks that hold it.
    pub fn reuse(&mut self, prompt: &[u32], pool: &Pool) -> Vec<u32> {
        let found = prompt.chunks_exact(self.block_size).map_while(|tokens| {
            let (block, prefix) = pool.find(&self.next_content(tokens))?;
            self.prefixes.push(prefix);
            self.tokens.extend(tokens);
            Some(block)
        });
        found.collect()
    }

    /// Adds tokens, and offers those of the sequence's `blocks` that they fill.
    pub fn record(&mut self, tokens: &[u32], blocks: &[u32], pool: &mut Pool) {
        self.tokens.extend(tokens);
        let first = self.prefixes.len();
        let filled = self.tokens[first * self.block_size..].chunks_exact(self.block_size);
        for (tokens, &block) in filled.zip(&blocks[first..]) {
            self.prefixes.push(pool.publish(block, self.next_content(tokens)));
        }
    }

    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.prefixes.truncate(len / self.block_size);
    }
}
