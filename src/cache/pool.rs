//! Which blocks are free, who shares the others, and which hold a prefix that can be found again.

use super::parts::Parts;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU32;
use std::sync::Arc;

/// Names one published prefix, for ever. Unlike a block's number, it is never used again, so a block
/// whose parent has been evicted can't be found under that block's next contents.
pub type PrefixId = u64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Parent {
    Salt(Arc<[u8]>),
    Prefix(PrefixId),
    /// The last page of a prefix, in a later group than the first. Such a block lists no tokens.
    Group(usize, PrefixId),
}

/// Everything that a full block's keys and values depend on. Lookups compare all of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Content {
    pub parent: Parent,
    /// The block's token ids, and then any [further keys](super::origin::Origin::block_keys).
    pub tokens: Arc<[u32]>,
}

impl Content {
    pub fn of_group(group: usize, prefix: PrefixId) -> Self {
        Self { parent: Parent::Group(group, prefix), tokens: Arc::default() }
    }
}

/// A block's record. It is kept small, as ending a sequence visits the record of each of its
/// blocks.
#[derive(Clone, Debug, Default)]
struct Block {
    holders: u32,
    published: bool,
    /// Its neighbours in the eviction queue, while it is published and has no holder.
    older: Link,
    newer: Link,
}

/// An `Option` of a block, in half the room. No pool is so large as to have a block `u32::MAX`.
#[derive(Clone, Copy, Debug, Default)]
struct Link(Option<NonZeroU32>);

impl Link {
    fn to(block: Option<u32>) -> Self {
        Self(block.and_then(|block| NonZeroU32::new(!block)))
    }

    fn block(self) -> Option<u32> {
        self.0.map(|inverted| !inverted.get())
    }
}

/// Every operation takes constant time.
#[derive(Debug)]
pub struct Pool<H = RandomState> {
    total: usize,
    /// The blocks that have ever been used. The rest need no record.
    blocks: Vec<Block>,
    /// What each of those is published as.
    contents: Vec<Option<Content>>,
    empty: Vec<u32>,
    oldest: Link,
    newest: Link,
    cached: usize,
    peak: usize,
    prefixes: HashMap<Content, (u32, PrefixId), H>,
    next_prefix: PrefixId,
    /// For each published block whose sequence had skipped some layers or states: those parts.
    skipped: HashMap<u32, Parts>,
}

impl<H: BuildHasher + Default> Pool<H> {
    pub fn new(total: usize) -> Self {
        let (blocks, contents, empty, oldest, newest, prefixes) = Default::default();
        Self {
            total,
            blocks,
            contents,
            empty,
            oldest,
            newest,
            cached: 0,
            peak: 0,
            prefixes,
            next_prefix: 0,
            skipped: HashMap::new(),
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn free(&self) -> usize {
        self.total - self.blocks.len() + self.empty.len() + self.cached
    }

    pub fn cached(&self) -> usize {
        self.cached
    }

    pub fn peak(&self) -> usize {
        self.peak
    }

    pub fn is_shared(&self, block: u32) -> bool {
        self.blocks[block as usize].holders > 1
    }

    /// Takes an empty block or, failing that, the published one that has gone unused for longest.
    pub fn take(&mut self) -> Option<u32> {
        let block = match self.empty.pop() {
            Some(block) => block,
            None if self.blocks.len() < self.total => {
                self.blocks.push(Block::default());
                self.contents.push(None);
                self.blocks.len() as u32 - 1
            }
            None => self.oldest.block()?,
        };
        self.hold(block);
        self.withdraw(block);
        Some(block)
    }

    /// Adds a holder to a block that is held or published.
    pub fn hold(&mut self, block: u32) {
        let record = &mut self.blocks[block as usize];
        record.holders += 1;
        if record.holders == 1 && record.published {
            let (older, newer) = (record.older.block(), record.newer.block());
            self.link(older, newer);
            self.cached -= 1;
        }
        self.peak = self.peak.max(self.total - self.free());
    }

    pub fn release(&mut self, block: u32) {
        let record = &mut self.blocks[block as usize];
        record.holders -= 1;
        match (record.holders, record.published) {
            (0, false) => self.empty.push(block),
            (0, true) => {
                self.link(self.newest.block(), Some(block));
                self.link(Some(block), None);
                self.cached += 1;
            }
            _ => {}
        }
    }

    /// Makes two blocks neighbours in the eviction queue. `None` is its end.
    fn link(&mut self, older: Option<u32>, newer: Option<u32>) {
        *older.map_or(&mut self.oldest, |block| &mut self.blocks[block as usize].newer) =
            Link::to(newer);
        *newer.map_or(&mut self.newest, |block| &mut self.blocks[block as usize].older) =
            Link::to(older);
    }

    /// Offers a held block for reuse, unless another with the same content is on offer already.
    pub fn publish(&mut self, block: u32, content: Content, skipped: Option<&Parts>) -> PrefixId {
        if let Some((_, prefix)) = self.find(&content) {
            return prefix;
        }
        self.withdraw(block);
        self.next_prefix += 1;
        self.skipped.extend(skipped.map(|parts| (block, parts.clone())));
        self.blocks[block as usize].published = true;
        self.contents[block as usize] = Some(content.clone());
        self.prefixes.insert(content, (block, self.next_prefix));
        self.next_prefix
    }

    /// Stops offering a held block, which is about to change.
    pub fn withdraw(&mut self, block: u32) {
        if std::mem::take(&mut self.blocks[block as usize].published)
            && let Some(content) = self.contents[block as usize].take()
        {
            self.prefixes.remove(&content);
            if !self.skipped.is_empty() {
                self.skipped.remove(&block);
            }
        }
    }

    /// The parts of a published block that may never have been written.
    pub fn skipped(&self, block: u32) -> Option<&Parts> {
        self.skipped.get(&block)
    }

    pub fn find(&self, content: &Content) -> Option<(u32, PrefixId)> {
        self.prefixes.get(content).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::hash::{BuildHasherDefault, Hasher};

    #[derive(Default)]
    struct AlwaysCollides;

    impl Hasher for AlwaysCollides {
        fn finish(&self) -> u64 {
            0
        }
        fn write(&mut self, _: &[u8]) {}
    }

    fn content(parent: PrefixId, token: u32) -> Content {
        Content { parent: Parent::Prefix(parent), tokens: [token].into() }
    }

    #[test]
    fn a_colliding_hash_is_a_miss() {
        let mut pool = Pool::<BuildHasherDefault<AlwaysCollides>>::new(2);
        let block = pool.take().unwrap();
        let prefix = pool.publish(block, content(7, 1), None);
        assert_eq!(pool.find(&content(7, 1)), Some((block, prefix)));
        assert_eq!(pool.find(&content(7, 2)), None);
        assert_eq!(pool.find(&content(8, 1)), None);
    }

    #[test]
    fn empty_blocks_go_first_and_then_the_least_recently_used() {
        let mut pool = Pool::<RandomState>::new(4);
        for token in 0..3 {
            let block = pool.take().unwrap();
            pool.publish(block, content(0, token), None);
            pool.release(block);
        }
        pool.hold(0);
        pool.release(0);
        assert_eq!([(); 5].map(|()| pool.take()), [Some(3), Some(1), Some(2), Some(0), None]);
        assert_eq!((pool.find(&content(0, 1)), pool.cached()), (None, 0));
    }
}
