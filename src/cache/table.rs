//! The blocks that hold one sequence in one group of layers.

use super::pool::Pool;

#[derive(Clone, Debug, Default)]
pub struct Table {
    /// One for each page. Those before `first` have been given back, and no query reads them.
    pub blocks: Vec<u32>,
    pub first: usize,
}

/// One for each group. A single table is stored inline, which spares a decode step a pointer.
pub type Tables = smallvec::SmallVec<[Table; 1]>;

/// The first page that the token after `len` others sees.
pub fn first_visible_page(len: usize, window: Option<usize>, block_size: usize) -> usize {
    window.map_or(0, |keys| (len + 1).saturating_sub(keys) / block_size)
}

impl Table {
    /// Where the token at this index is stored.
    pub fn slot(&self, index: usize, block_size: usize) -> usize {
        self.blocks[index / block_size] as usize * block_size + index % block_size
    }

    pub fn held(&self) -> &[u32] {
        &self.blocks[self.first..]
    }

    /// From the end, so that a prefix is evicted after its continuations.
    pub fn release_from(&mut self, page: usize, pool: &mut Pool) {
        self.blocks.drain(page.max(self.first)..).rev().for_each(|block| pool.release(block));
        self.blocks.truncate(page);
        self.first = self.first.min(page);
    }

    pub fn release_before(&mut self, page: usize, pool: &mut Pool) {
        while self.first < page {
            pool.release(std::mem::take(&mut self.blocks[self.first]));
            self.first += 1;
        }
    }
}
