//! What a sequence that takes part in prefix reuse knows of its contents.

use super::origin::Origin;
use super::parts::Parts;
use super::pool::{Content, Parent, Pool, PrefixId};
use super::states::{Saves, find_saved};
use super::table::{Table, Tables, first_visible_page};
use smallvec::SmallVec;

#[derive(Clone, Debug)]
pub struct History {
    origin: Origin,
    block_size: usize,
    /// The tokens of the full blocks, and a prefix for each block.
    full: Vec<u32>,
    prefixes: Vec<PrefixId>,
    /// The tokens after those. They are stored inline, so that most decode steps follow no pointer.
    open: SmallVec<[u32; 16]>,
    pub saves: Saves,
}

impl History {
    pub fn new(origin: Origin, block_size: usize) -> Self {
        let (full, prefixes, open, saves) = Default::default();
        Self { origin, block_size, full, prefixes, open, saves }
    }

    pub fn len(&self) -> usize {
        self.full.len() + self.open.len()
    }

    /// What the next block holds, if these are its tokens.
    fn next_content(&self, tokens: &[u32]) -> Content {
        let parent = self
            .prefixes
            .last()
            .map_or_else(|| Parent::Salt(self.origin.salt.clone()), |&id| Parent::Prefix(id));
        let start = self.prefixes.len() * self.block_size;
        let keys = self.origin.block_keys(start..start + self.block_size);
        Content { parent, tokens: tokens.iter().copied().chain(keys).collect() }
    }

    /// Starts with as much of `prompt` as the pool has on offer, and returns the tables that hold it.
    ///
    /// The first group's blocks name the prefixes, so all of those must be on offer. Of a later
    /// group, only those in its window need be. With `states`, one must be saved at the end.
    pub fn reuse(
        &mut self,
        prompt: &[u32],
        windows: &[Option<usize>],
        pool: &Pool,
        states: Option<&Pool>,
    ) -> Tables {
        let found = prompt.chunks_exact(self.block_size).map_while(|tokens| {
            let (block, prefix) = pool.find(&self.next_content(tokens))?;
            self.prefixes.push(prefix);
            self.full.extend(tokens);
            Some(block)
        });
        let mut offered: Vec<Vec<Option<u32>>> = vec![found.map(Some).collect()];
        offered.extend((1..windows.len()).map(|group| {
            let find = |&prefix| Some(pool.find(&Content::of_group(group, prefix))?.0);
            self.prefixes.iter().map(find).collect()
        }));

        let first =
            |pages, window| first_visible_page(pages * self.block_size, window, self.block_size);
        let resumable = |pages| states.map_or(pages, |slots| self.saved_state(pages, slots).0);
        let (shared, mut pages) = (self.full.len(), resumable(self.prefixes.len()));
        // A prefix is usable only if every block in its window is still cached. When one is missing,
        // each shorter prefix that reaches past it needs it too, so the search goes on before it.
        while let Some(gap) = offered.iter().zip(windows).find_map(|(blocks, &window)| {
            (first(pages, window)..pages).find(|&page| blocks[page].is_none())
        }) {
            pages = resumable(gap);
        }
        let table = |(blocks, &window): (&Vec<Option<u32>>, _)| {
            let first = first(pages, window);
            let held = blocks[first..pages].iter().flatten().copied();
            Table { blocks: std::iter::repeat_n(0, first).chain(held).collect(), first }
        };
        let tables = offered.iter().zip(windows).map(table).collect();
        self.truncate(pages * self.block_size);
        self.saves = Saves::new(self.len(), shared);
        tables
    }

    /// The most of its first `pages` that end with a saved state, and that state's slot.
    pub fn saved_state(&self, pages: usize, slots: &Pool) -> (usize, Option<u32>) {
        let mut prefixes = self.prefixes.iter().enumerate().take(pages).rev();
        let saved =
            prefixes.find_map(|(page, &prefix)| Some((page + 1, find_saved(slots, prefix)?)));
        saved.map_or((0, None), |(pages, slot)| (pages, Some(slot)))
    }

    /// Offers the state after the `count` tokens just recorded, if they end a block.
    pub fn save_state(
        &mut self,
        slot: u32,
        count: usize,
        skipped: Option<&Parts>,
        slots: &mut Pool,
    ) {
        if let Some(&prefix) = self.prefixes.last().filter(|_| self.open.is_empty()) {
            self.saves.save(slot, prefix, [self.full.len(), count], skipped, slots);
        }
    }

    /// Adds tokens, and offers those of the sequence's blocks that they fill.
    pub fn record(
        &mut self,
        mut tokens: &[u32],
        tables: &[Table],
        skipped: Option<&Parts>,
        pool: &mut Pool,
    ) {
        while let Some(filling) = tokens.split_off(..self.block_size - self.open.len()) {
            let start = self.full.len();
            self.full.extend(self.open.drain(..));
            self.full.extend(filling);
            let content = self.next_content(&self.full[start..]);
            let page = self.prefixes.len();
            let prefix = pool.publish(tables[0].blocks[page], content, skipped);
            for (group, table) in tables.iter().enumerate().skip(1) {
                pool.publish(table.blocks[page], Content::of_group(group, prefix), skipped);
            }
            self.prefixes.push(prefix);
        }
        self.open.extend_from_slice(tokens);
    }

    pub fn truncate(&mut self, len: usize) {
        self.saves.truncate(len);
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
