//! Sequences and their block tables. Nothing here knows a tensor.

use super::CacheError;
use super::config::{CacheConfig, Capacity};
use super::history::History;
use super::input::StepInput;
use super::origin::Origin;
use super::parts::{Parts, Skipped};
use super::pool::Pool;
use super::source::Source;
use super::table::{Table, Tables, first_visible_page};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

type Result<T> = std::result::Result<T, CacheError>;

/// A handle to one sequence of one [`PagedKvCache`](crate::PagedKvCache).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SeqId {
    index: usize,
    /// Counts up from a random start, so a handle matches no later sequence and no other cache.
    serial: u64,
}

impl SeqId {
    /// The same in every cache that has had the same calls.
    pub(crate) fn number(self) -> usize {
        self.index
    }
}

impl std::fmt::Debug for SeqId {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "sequence {}", self.index)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Sequence {
    pub tables: Tables,
    /// Committed tokens.
    pub len: usize,
    /// The slot of its recurrent state, once it has tokens.
    pub state: Option<u32>,
    pub skipped: Option<Skipped>,
    pub origin: Origin,
    pub source: Option<Arc<Source>>,
    /// The token ids that prefix reuse matches on. Recording stops at the first step without ids.
    history: Option<History>,
    /// Set while its last blocks are known to be unshared and not on offer. That spares a decode step
    /// two cache misses for each sequence.
    owns_last_blocks: bool,
}

impl Sequence {
    /// The page that the next token lands in, if it holds tokens that others may be using.
    fn open_page(&self, block_size: usize) -> Option<usize> {
        (!self.owns_last_blocks && !self.len.is_multiple_of(block_size))
            .then_some(self.len / block_size)
    }

    /// A group's table. The source's groups follow the sequence's own.
    pub fn blocks_of(&self, group: usize) -> &[u32] {
        match (group.checked_sub(self.tables.len()), &self.source) {
            (None, _) => &self.tables[group].blocks,
            (Some(group), Some(source)) => &source.tables[group],
            (Some(_), None) => &[],
        }
    }

    pub fn source_len(&self) -> usize {
        self.source.as_ref().map_or(0, |source| source.len)
    }

    pub fn held_blocks(&self) -> usize {
        self.tables.iter().map(|table| table.held().len()).sum()
    }
}

/// Room that has been made for a step, until it is committed or rolled back.
#[derive(Debug, Default)]
pub struct Growth {
    pub input: StepInput,
    pub copies: Vec<BlockCopy>,
    /// The slot for each member's next recurrent state, in a cache that has them.
    pub states: Vec<u32>,
    /// And for the state after each of the input's inner tokens.
    pub inner_states: Vec<u32>,
}

/// A drafter's step that counts as committed until it is taken back. It has the states from before.
#[derive(Debug)]
pub struct Borrowed(Growth);

/// A shared last block, and the copy that has replaced it. The original stays held, so that no other
/// member writes to it and a rollback finds it as it was.
#[derive(Debug)]
pub struct BlockCopy {
    pub original: u32,
    pub copy: u32,
    index: usize,
    group: usize,
}

impl Growth {
    /// Each member, with its number of new tokens.
    pub fn sequences<'a>(
        &'a self,
        all: &'a Sequences,
    ) -> impl Iterator<Item = (&'a Sequence, usize)> {
        self.input.members().map(|(seq, count)| (&all.entries[seq.index].sequence, count))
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
    /// The slots for recurrent states.
    pub states: Option<Pool>,
    saves_states: bool,
    pub block_size: usize,
    /// Of each group.
    pub windows: Arc<[Option<usize>]>,
    pub source_groups: usize,
    entries: Vec<Entry>,
    vacant: Vec<usize>,
    /// Tells this cache from every other.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub id: u64,
    last_serial: u64,
}

impl Sequences {
    pub(super) fn new(config: &CacheConfig, Capacity { blocks, states, .. }: Capacity) -> Self {
        let id = RandomState::new().hash_one(());
        Self {
            pool: Pool::new(blocks),
            states: (states > 0).then(|| Pool::new(states)),
            saves_states: states > 0 && config.saves_states,
            block_size: config.block_size,
            windows: config.windows.clone(),
            source_groups: config.source_groups,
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

    /// The handle with this [number](SeqId::number). It is stale if there is no such sequence.
    pub fn numbered(&self, index: usize) -> SeqId {
        let serial = self.entries.get(index).and_then(|entry| entry.serial);
        SeqId { index, serial: serial.unwrap_or(self.id) }
    }

    /// Adds a sequence, and holds its blocks and its state.
    fn insert(&mut self, sequence: Sequence) -> SeqId {
        sequence.tables.iter().flat_map(Table::held).for_each(|&block| self.pool.hold(block));
        sequence
            .source
            .iter()
            .flat_map(|source| source.blocks())
            .for_each(|block| self.pool.hold(block));
        self.states.iter_mut().zip(sequence.state).for_each(|(slots, slot)| slots.hold(slot));
        self.last_serial = self.last_serial.wrapping_add(1);
        let entry = Entry { serial: Some(self.last_serial), sequence };
        let index = self.vacant.pop().unwrap_or(self.entries.len());
        match self.entries.get_mut(index) {
            Some(vacant) => *vacant = entry,
            None => self.entries.push(entry),
        }
        SeqId { index, serial: self.last_serial }
    }

    pub fn add(&mut self, origin: Origin) -> SeqId {
        let tables = self.windows.iter().map(|_| Table::default()).collect();
        self.insert(Sequence { tables, origin, ..Sequence::default() })
    }

    pub fn add_with_prefix(&mut self, prompt: &[u32], origin: Origin) -> (SeqId, usize) {
        let mut history = History::new(origin.clone(), self.block_size);
        let prompt = &prompt[..prompt.len().saturating_sub(1)];
        let slots = self.states.as_ref().filter(|_| self.saves_states);
        let tables = history.reuse(prompt, &self.windows, &self.pool, slots);
        let (len, state) =
            (history.len(), slots.and_then(|slots| history.saved_state(usize::MAX, slots).1));
        let mut skipped = None;
        for table in &tables {
            for (page, &block) in (table.first..).zip(table.held()) {
                let parts = self.pool.skipped(block);
                parts.inspect(|parts| Skipped::add(&mut skipped, parts, page * self.block_size));
            }
        }
        let of_state = slots.zip(state).and_then(|(slots, slot)| slots.skipped(slot));
        of_state.inspect(|parts| Skipped::add(&mut skipped, parts, len - 1));
        let (history, owns_last_blocks) = (Some(history), false);
        (
            self.insert(Sequence {
                tables,
                len,
                state,
                skipped,
                origin,
                source: None,
                history,
                owns_last_blocks,
            }),
            len,
        )
    }

    /// Its own keys and values now depend on more than its tokens, so it leaves prefix reuse.
    pub fn set_source(&mut self, seq: SeqId, source: Source) {
        let sequence = &mut self.entries[seq.index].sequence;
        (sequence.source, sequence.history) = (Some(Arc::new(source)), None);
    }

    pub fn fork(&mut self, seq: SeqId) -> Result<SeqId> {
        let branch = Sequence { owns_last_blocks: false, ..self.get(seq)?.clone() };
        self.entries[seq.index].sequence.owns_last_blocks = false;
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
        let slid = sequence.tables.iter().zip(&*self.windows).filter(|(table, _)| table.first > 0);
        let needs =
            slid.filter_map(|(table, window)| Some(table.first * self.block_size + (*window)? - 1));
        let shortest = needs.max().unwrap_or(0);
        if (1..shortest).contains(&len) {
            return Err(CacheError::OutsideWindow { len, shortest });
        }
        if let Some(slots) = self.states.as_mut().filter(|_| len < held) {
            let saved =
                sequence.history.as_ref().map(|h| h.saved_state(len / self.block_size, slots));
            let (pages, state) = saved.unwrap_or_default();
            let nearest = Some(pages * self.block_size).filter(|&at| at >= shortest).unwrap_or(0);
            if nearest != len && self.saves_states {
                return Err(CacheError::NoSavedState { len, nearest });
            }
            state.inspect(|&slot| slots.hold(slot));
            let of_state = state.and_then(|slot| slots.skipped(slot));
            of_state.inspect(|parts| Skipped::add(&mut sequence.skipped, parts, len - 1));
            std::mem::replace(&mut sequence.state, state).inspect(|&slot| slots.release(slot));
        }
        (sequence.len, sequence.owns_last_blocks) = (len, false);
        sequence.skipped.take_if(|skipped| skipped.from >= len);
        if let Some(history) = &mut sequence.history {
            history.truncate(len);
        }
        self.release_spare_blocks(seq.index);
        Ok(())
    }

    fn release_spare_blocks(&mut self, index: usize) {
        let Sequence { tables, len, .. } = &mut self.entries[index].sequence;
        // The first group's go last, as the others' can't be found without them.
        for table in tables.iter_mut().rev() {
            table.release_from(len.div_ceil(self.block_size), &mut self.pool);
        }
    }

    pub fn free(&mut self, seq: SeqId) -> Result<()> {
        self.truncate(seq, 0)?;
        if let Some(source) = &self.entries[seq.index].sequence.source {
            source.release(&mut self.pool);
        }
        self.entries[seq.index] = Entry { serial: None, sequence: Sequence::default() };
        self.vacant.push(seq.index);
        Ok(())
    }

    /// Free blocks that `count` more tokens take.
    pub fn blocks_needed(&self, sequence: &Sequence, count: usize) -> usize {
        let pages = sequence.len.saturating_add(count).div_ceil(self.block_size);
        let new_pages = pages - sequence.len.div_ceil(self.block_size);
        let copies = sequence.open_page(self.block_size).map_or(0, |page| {
            sequence.tables.iter().filter(|table| self.pool.is_shared(table.blocks[page])).count()
        });
        new_pages.saturating_mul(sequence.tables.len()).saturating_add(copies)
    }

    /// How many of its `pending` tokens a sequence should step, if it may step `most`.
    pub fn chunk(&self, sequence: &Sequence, pending: usize, most: usize) -> usize {
        let history = sequence.history.as_ref().filter(|_| pending > 1 && self.saves_states);
        let lens = [0, most, pending].map(|count| sequence.len + count);
        history.map_or(most, |history| history.saves.step_end(lens, self.block_size) - sequence.len)
    }

    /// That a step of this many sequences finds a slot for each one's next state.
    pub fn check_states(&self, needed: usize) -> Result<()> {
        match self.states.as_ref().map(Pool::free).filter(|&free| needed > free) {
            Some(free) => Err(CacheError::OutOfStates { needed, free }),
            None => Ok(()),
        }
    }

    fn check_step(&self, input: &StepInput) -> Result<()> {
        let invalid = |problem| Err(CacheError::Invalid(format!("begin_step: {problem}")));
        let mut needed = 0usize;
        for (seq, count) in input.members() {
            let own = self.blocks_needed(self.get(seq)?, count);
            needed = needed.saturating_add(if input.stores() { own } else { 0 });
            if count == 0 {
                return invalid(format!("{seq:?} has no new tokens"));
            }
            if self.source_groups > 0 && self.get(seq)?.source.is_none() {
                return invalid(format!(
                    "{seq:?} has nothing for cross-attention. Call store_source first"
                ));
            }
        }
        let mut seqs = input.sequences.clone();
        seqs.sort_unstable_by_key(|seq| seq.index);
        match seqs.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => invalid(format!("{:?} is in the batch twice", pair[0])),
            None if seqs.is_empty() => invalid("the batch is empty".into()),
            None if needed > self.pool.free() => {
                Err(CacheError::OutOfBlocks { needed, free: self.pool.free() })
            }
            None => self.check_states(seqs.len() + input.inner_tokens()),
        }
    }

    /// Gives each sequence blocks of its own for its new tokens, or changes nothing.
    pub fn grow(&mut self, input: StepInput) -> Result<Growth> {
        self.check_step(&input)?;
        let mut growth = Growth { input, ..Growth::default() };
        for (SeqId { index, .. }, count) in growth.input.members() {
            let (sequence, pool) = (&mut self.entries[index].sequence, &mut self.pool);
            let open = sequence.open_page(self.block_size);
            let pages = (sequence.len + count).div_ceil(self.block_size);
            let growing = sequence.tables.iter_mut().filter(|_| growth.input.stores());
            for (group, Table { blocks, .. }) in growing.enumerate() {
                match open.map(|page| &mut blocks[page]) {
                    Some(block) if pool.is_shared(*block) => {
                        growth.copies.extend(pool.take().map(|copy| BlockCopy {
                            original: std::mem::replace(block, copy),
                            copy,
                            index,
                            group,
                        }))
                    }
                    Some(block) => pool.withdraw(*block),
                    None => {}
                }
                blocks.extend((blocks.len()..pages).filter_map(|_| pool.take()));
            }
            growth.states.extend(self.states.as_mut().and_then(Pool::take));
        }
        if let Some(slots) = &mut self.states {
            growth
                .inner_states
                .extend((0..growth.input.inner_tokens()).filter_map(|_| slots.take()));
        }
        Ok(growth)
    }

    /// Keeps all but the last `dropped` of each member's tokens, and at least one. Only proposals can be dropped.
    /// The step has not written the parts in `skipped`. If another `is_built_on` it, no block is spare.
    pub fn commit(
        &mut self,
        growth: Growth,
        dropped: &[usize],
        skipped: &Parts,
        is_built_on: bool,
    ) {
        let (mut first, mut inner_states) = (0, &growth.inner_states[..]);
        for (at, (member, count)) in growth.input.members().enumerate() {
            let Entry { serial, sequence } = &mut self.entries[member.index];
            let kept = count - dropped.get(at).unwrap_or(&0);
            // Each slot, with the number of the step's tokens that its state has seen.
            let inner = inner_states.split_off(..count - 1).unwrap_or_default();
            let states = inner.iter().zip(1..).chain(growth.states.get(at).zip(Some(count)));
            let kept_states = states.clone().take_while(|&(_, seen)| seen <= kept);
            first += count;
            // It has been freed since the step was launched.
            if *serial != Some(member.serial) {
                if let Some(slots) = &mut self.states {
                    states.for_each(|(&slot, _)| slots.release(slot));
                }
                continue;
            }

            Skipped::add(&mut sequence.skipped, skipped, sequence.len);
            let skipped = sequence.skipped.as_ref().map(|skipped| &skipped.parts);
            let history = sequence.history.as_mut().filter(|history| history.len() == sequence.len);
            if let Some((history, ids)) = history.zip(growth.input.token_ids.as_ref()) {
                let (ids, tables, mut recorded) = (&ids[first - count..], &sequence.tables, 0);
                if let Some(slots) = self.states.as_mut().filter(|_| self.saves_states) {
                    for (&slot, seen) in kept_states {
                        history.record(&ids[recorded..seen], tables, skipped, &mut self.pool);
                        history.save_state(slot, seen - recorded, skipped, slots);
                        recorded = seen;
                    }
                }
                history.record(&ids[recorded..kept], tables, skipped, &mut self.pool);
            }
            if let Some(slots) = &mut self.states {
                for (&slot, seen) in states {
                    let spent =
                        if seen == kept { sequence.state.replace(slot) } else { Some(slot) };
                    spent.inspect(|&spent| slots.release(spent));
                }
            }
            sequence.len += kept;
            sequence.owns_last_blocks = !sequence.len.is_multiple_of(self.block_size);
            for (table, &window) in sequence.tables.iter_mut().zip(&*self.windows) {
                table.release_before(
                    first_visible_page(sequence.len, window, self.block_size),
                    &mut self.pool,
                );
            }
            if !is_built_on && sequence.blocks_of(0).len() > sequence.len.div_ceil(self.block_size)
            {
                self.release_spare_blocks(member.index);
            }
        }
        growth.copies.iter().for_each(|copy| self.pool.release(copy.original));
    }

    /// Lets a drafter's next step build on this one. Nothing is offered as a prefix, and nothing is given back.
    pub fn borrow(&mut self, mut growth: Growth) -> Borrowed {
        self.exchange(&mut growth, 1);
        Borrowed(growth)
    }

    /// The latest goes first.
    pub fn take_back(&mut self, Borrowed(mut growth): Borrowed) {
        self.exchange(&mut growth, -1);
        self.roll_back(growth);
    }

    /// Moves a step's sequences to its end with a `sign` of 1, and back with -1. They have tokens, and so a state.
    pub fn exchange(&mut self, growth: &mut Growth, sign: isize) {
        let sign = if growth.input.stores() { sign } else { 0 };
        for (at, (member, count)) in growth.input.members().enumerate() {
            let Entry { serial, sequence } = &mut self.entries[member.index];
            if *serial != Some(member.serial) {
                continue;
            }
            sequence.len = sequence.len.saturating_add_signed(sign * count as isize);
            if let Some((own, other)) = sequence.state.as_mut().zip(growth.states.get_mut(at)) {
                std::mem::swap(own, other);
            }
        }
    }

    pub fn roll_back(&mut self, growth: Growth) {
        if let Some(slots) = &mut self.states {
            growth
                .states
                .iter()
                .chain(&growth.inner_states)
                .rev()
                .for_each(|&slot| slots.release(slot));
        }
        growth
            .input
            .sequences
            .iter()
            .rev()
            .for_each(|member| self.release_spare_blocks(member.index));
        for BlockCopy { original, copy, index, group } in growth.copies.into_iter().rev() {
            let sequence = &mut self.entries[index].sequence;
            sequence.tables[group].blocks[sequence.len / self.block_size] = original;
            self.pool.release(copy);
        }
    }
}
