//! Sequences and their block tables. Nothing here knows a tensor.

use super::CacheError;
use super::history::History;
use super::pool::Pool;
use std::hash::{BuildHasher, RandomState};

type Result<T> = std::result::Result<T, CacheError>;

/// A handle to one sequence of one [`PagedKvCache`](crate::PagedKvCache).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SeqId {
    index: usize,
    /// Counts up from a random start, so a handle matches no later sequence and no other cache.
    serial: u64,
}

impl std::fmt::Debug for SeqId {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "sequence {}", self.index)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Sequence {
    pub blocks: Vec<u32>,
    /// Committed tokens.
    pub len: usize,
    /// The token ids that prefix reuse matches on. Recording stops at the first step without ids.
    history: Option<History>,
    /// Set while its last block is known to be unshared and not on offer. That spares a decode step
    /// two cache misses for each sequence.
    owns_last_block: bool,
}

/// A sequence's new tokens.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Count(usize),
    Tokens(&'a [u32]),
}

impl<'a> Input<'a> {
    pub fn of_tokens(batch: &[(SeqId, &'a [u32])]) -> Vec<(SeqId, Self)> {
        batch.iter().map(|&(seq, tokens)| (seq, Self::Tokens(tokens))).collect()
    }

    fn len(self) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Tokens(tokens) => tokens.len(),
        }
    }
}

/// Room that has been made for a step, until it is committed or rolled back.
#[derive(Debug, Default)]
pub struct Growth {
    members: Vec<Member>,
    /// New tokens of each member.
    pub counts: Vec<usize>,
    pub token_ids: Option<Vec<u32>>,
}

#[derive(Debug)]
struct Member {
    index: usize,
    /// A shared last block, and the copy that has replaced it. The original stays held, so that no
    /// other member writes to it and a rollback finds it as it was.
    copied: Option<(u32, u32)>,
}

impl Growth {
    pub fn copies(&self) -> impl Iterator<Item = (u32, u32)> {
        self.members.iter().filter_map(|member| member.copied)
    }

    /// Each member, with its number of new tokens.
    pub fn sequences<'a>(
        &'a self,
        all: &'a Sequences,
    ) -> impl Iterator<Item = (&'a Sequence, usize)> {
        self.members
            .iter()
            .map(|member| &all.entries[member.index].sequence)
            .zip(self.counts.iter().copied())
    }
}

#[derive(Debug)]
struct Entry {
    /// `None` while the entry is vacant.
    serial: Option<u64>,
    sequence: Sequence,
}

#[derive(Debug)]
pub struct Sequences {
    pub pool: Pool,
    pub block_size: usize,
    entries: Vec<Entry>,
    vacant: Vec<usize>,
    /// Tells this cache from every other.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub id: u64,
    last_serial: u64,
}

impl Sequences {
    pub fn new(blocks: usize, block_size: usize) -> Self {
        let id = RandomState::new().hash_one(());
        Self {
            pool: Pool::new(blocks),
            block_size,
            entries: Vec::new(),
            vacant: Vec::new(),
            id,
            last_serial: id,
        }
    }

    pub fn count(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub fn get(&self, seq: SeqId) -> Result<&Sequence> {
        let entry = self.entries.get(seq.index).filter(|entry| entry.serial == Some(seq.serial));
        entry.map(|entry| &entry.sequence).ok_or(CacheError::StaleSequence(seq))
    }

    /// Adds a sequence, and holds its blocks.
    fn insert(&mut self, sequence: Sequence) -> SeqId {
        sequence.blocks.iter().for_each(|&block| self.pool.hold(block));
        self.last_serial = self.last_serial.wrapping_add(1);
        let entry = Entry { serial: Some(self.last_serial), sequence };
        let index = self.vacant.pop().unwrap_or(self.entries.len());
        match self.entries.get_mut(index) {
            Some(vacant) => *vacant = entry,
            None => self.entries.push(entry),
        }
        SeqId { index, serial: self.last_serial }
    }

    pub fn add(&mut self) -> SeqId {
        self.insert(Sequence::default())
    }

    pub fn add_with_prefix(&mut self, prompt: &[u32], salt: &[u8]) -> (SeqId, usize) {
        let mut history = History::new(salt, self.block_size);
        let blocks = history.reuse(&prompt[..prompt.len().saturating_sub(1)], &self.pool);
        let len = history.len();
        (self.insert(Sequence { blocks, len, history: Some(history), owns_last_block: false }), len)
    }

    pub fn fork(&mut self, seq: SeqId) -> Result<SeqId> {
        let branch = Sequence { owns_last_block: false, ..self.get(seq)?.clone() };
        self.entries[seq.index].sequence.owns_last_block = false;
        Ok(self.insert(branch))
    }

    pub fn truncate(&mut self, seq: SeqId, len: usize) -> Result<()> {
        let held = self.get(seq)?.len;
        if len > held {
            return Err(CacheError::Invalid(format!(
                "cannot truncate {seq:?} to {len} tokens: it has {held}"
            )));
        }
        let sequence = &mut self.entries[seq.index].sequence;
        (sequence.len, sequence.owns_last_block) = (len, false);
        if let Some(history) = &mut sequence.history {
            history.truncate(len);
        }
        self.release_spare_blocks(seq.index);
        Ok(())
    }

    /// From the end, so that a prefix is evicted after its continuations.
    fn release_spare_blocks(&mut self, index: usize) {
        let sequence = &mut self.entries[index].sequence;
        let spare = sequence.blocks.drain(sequence.len.div_ceil(self.block_size)..);
        spare.rev().for_each(|block| self.pool.release(block));
    }

    pub fn free(&mut self, seq: SeqId) -> Result<()> {
        self.truncate(seq, 0)?;
        self.entries[seq.index] = Entry { serial: None, sequence: Sequence::default() };
        self.vacant.push(seq.index);
        Ok(())
    }

    /// The block that the next token lands in, if it holds tokens that others may be using.
    fn open_block(&self, sequence: &Sequence) -> Option<u32> {
        let page = sequence.len / self.block_size;
        (!sequence.owns_last_block && !sequence.len.is_multiple_of(self.block_size))
            .then(|| sequence.blocks[page])
    }

    /// Free blocks that `count` more tokens take.
    pub fn blocks_needed(&self, sequence: &Sequence, count: usize) -> usize {
        let pages = sequence.len.saturating_add(count).div_ceil(self.block_size);
        let copies = self.open_block(sequence).is_some_and(|block| self.pool.is_shared(block));
        pages.saturating_sub(sequence.blocks.len()).saturating_add(copies.into())
    }

    fn check_step(&self, batch: &[(SeqId, Input)]) -> Result<()> {
        let invalid = |problem| Err(CacheError::Invalid(format!("begin_step: {problem}")));
        let mut needed = 0usize;
        for &(seq, input) in batch {
            needed = needed.saturating_add(self.blocks_needed(self.get(seq)?, input.len()));
            if input.len() == 0 {
                return invalid(format!("{seq:?} has no new tokens"));
            }
        }
        let mut seqs: Vec<SeqId> = batch.iter().map(|&(seq, _)| seq).collect();
        seqs.sort_unstable_by_key(|seq| seq.index);
        match seqs.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => invalid(format!("{:?} is in the batch twice", pair[0])),
            None if batch.is_empty() => invalid("the batch is empty".into()),
            None if needed > self.pool.free() => {
                Err(CacheError::OutOfBlocks { needed, free: self.pool.free() })
            }
            None => Ok(()),
        }
    }

    /// Gives each sequence blocks of its own for its new tokens, or changes nothing.
    pub fn grow(&mut self, batch: &[(SeqId, Input)]) -> Result<Growth> {
        self.check_step(batch)?;
        let mut growth = Growth::default();
        for &(SeqId { index, .. }, input) in batch {
            let open = self.open_block(&self.entries[index].sequence);
            let (sequence, pool) = (&mut self.entries[index].sequence, &mut self.pool);
            let mut copied = None;
            match open {
                Some(block) if pool.is_shared(block) => {
                    copied = pool.take().map(|copy| (block, copy))
                }
                Some(block) => pool.withdraw(block),
                None => {}
            }
            if let Some((_, copy)) = copied {
                sequence.blocks[sequence.len / self.block_size] = copy;
            }
            let pages = (sequence.len + input.len()).div_ceil(self.block_size);
            sequence.blocks.extend((sequence.blocks.len()..pages).filter_map(|_| pool.take()));
            growth.members.push(Member { index, copied });
            growth.counts.push(input.len());
            if let Input::Tokens(tokens) = input {
                growth.token_ids.get_or_insert_default().extend(tokens);
            }
        }
        Ok(growth)
    }

    pub fn commit(&mut self, growth: Growth) {
        let mut first = 0;
        for (member, count) in growth.members.iter().zip(&growth.counts) {
            let sequence = &mut self.entries[member.index].sequence;
            let history = sequence.history.as_mut().filter(|history| history.len() == sequence.len);
            if let Some((history, ids)) = history.zip(growth.token_ids.as_ref()) {
                history.record(&ids[first..first + count], &sequence.blocks, &mut self.pool);
            }
            sequence.len += count;
            sequence.owns_last_block = !sequence.len.is_multiple_of(self.block_size);
            first += count;
        }
        growth.copies().for_each(|(original, _)| self.pool.release(original));
    }

    pub fn roll_back(&mut self, growth: Growth) {
        for member in growth.members.iter().rev() {
            self.release_spare_blocks(member.index);
            if let Some((original, copy)) = member.copied {
                let sequence = &mut self.entries[member.index].sequence;
                sequence.blocks[sequence.len / self.block_size] = original;
                self.pool.release(copy);
            }
        }
    }
}
