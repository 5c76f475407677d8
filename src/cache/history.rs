//! What a sequence that takes part in prefix reuse knows of its contents.

use super::pool::{Content, Parent, Pool, PrefixId};
use smallvec::SmallVec;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct History {
    salt: Arc<[u8]>,
    block_size: usize,
    /// The tokens of the full blocks, and a prefix for each block.
    full: Vec<u32>,
    prefixes: Vec<PrefixId>,
    /// The tokens after those. In line, so that most decode steps follow no pointer.
    open: SmallVec<[u32; 16]>,
}

impl History {
    pub fn new(salt: &[u8], block_size: usize) -> Self {
        let (full, prefixes, open) = Default::default();
        Self { salt: salt.into(), block_size, full, prefixes, open }
    }

    pub fn len(&self) -> usize {
        self.full.len() + self.open.len()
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
            self.full.extend(tokens);
            Some(block)
        });
        found.collect()
    }

    /// Adds tokens, and offers those of the sequence's `blocks` that they fill.
    pub fn record(&mut self, mut tokens: &[u32], blocks: &[u32], pool: &mut Pool) {
        while let Some(filling) = tokens.split_off(..self.block_size - self.open.len()) {
            let start = self.full.len();
            self.full.extend(self.open.drain(..));
            self.full.extend(filling);
            let content = self.next_content(&self.full[start..]);
            self.prefixes.push(pool.publish(blocks[self.prefixes.len()], content));
        }
        self.open.extend_from_slice(tokens);
    }

    pub fn truncate(&mut self, len: usize) {
        match len.checked_sub(self.full.len()) {
            Some(open) => self.open.truncate(open),
            None => {
                self.prefixes.truncate(len / self.block_size);
                let start = self.prefixes.len() * self.block_size;
                self.open = self.full[start..len].into();
                self.full.truncate(start);
            }
        }
    }
}
