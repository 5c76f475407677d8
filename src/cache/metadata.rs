//! A step's tokens, positions, slots and tables, as one buffer of `u32` and views of it.
//!
//! The block tables come last, page by page and within that by group. So a buffer with room for long contexts is refreshed
//! by writing only as much of its start as the step needs.

use super::sequences::{Growth, Sequence, Sequences};
use candle_core::{Result, Tensor};
use smallvec::SmallVec;

const LINE_WORDS: usize = 16;

#[derive(Clone, Debug)]
pub struct Metadata {
    pub token_ids: Tensor,
    pub positions: Tensor,
    pub last_tokens: Tensor,
    pub context_lens: Tensor,
    /// Present in a cache with cross-attention layers.
    pub source_lens: Option<Tensor>,
    /// Absent when every sequence has one token.
    pub query_starts: Option<Tensor>,
    pub groups: SmallVec<[GroupMetadata; 1]>,
    /// The slots that recurrent states are read from, and written to.
    pub state_slots: Option<[Tensor; 2]>,
    /// For the state after each token, in a step that may have proposals.
    pub token_slots: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub struct GroupMetadata {
    pub slots: Tensor,
    pub block_tables: Tensor,
}

/// The size that a step is padded to, so that one graph serves many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Padding {
    pub tokens: usize,
    /// The number of sequences, counting those that hold the padding.
    pub seqs: usize,
    /// The most tokens of one sequence. If that is more than one, any token may get a row of the result.
    pub longest: usize,
}

#[derive(Clone, Copy)]
pub struct MetadataShape {
    /// The most tokens in a sequence of padding.
    longest: usize,
    pub tokens: usize,
    pub seqs: usize,
    /// The tokens that get a row of logits.
    rows: usize,
    pub pages: usize,
    pub groups: usize,
    pub has_states: bool,
    has_token_slots: bool,
    has_sources: bool,
}

/// Where the parts begin that a [`Feed`](super::Feed) amends.
pub struct Sections {
    pub token_ids: usize,
    pub positions: usize,
    pub slots: usize,
    pub context_lens: usize,
    pub states: usize,
}

impl MetadataShape {
    pub fn new(growth: &Growth, all: &Sequences, padding: Option<Padding>) -> Self {
        let pages = growth.sequences(all).map(|(sequence, _)| {
            sequence.blocks_of(0).len().max(sequence.blocks_of(all.windows.len()).len())
        });
        let (pages, tokens) = (pages.max().unwrap_or(0), growth.input.counts.iter().sum());
        match padding {
            Some(padding) => Self::padded(padding, pages, all),
            None => Self {
                seqs: growth.input.counts.len(),
                rows: growth.input.rows.as_ref().map_or(growth.input.counts.len(), Vec::len),
                has_token_slots: !growth.inner_states.is_empty(),
                ..Self::padded(Padding { tokens, seqs: tokens, longest: 1 }, pages, all)
            },
        }
    }

    pub fn padded(
        Padding { tokens, seqs, longest }: Padding,
        pages: usize,
        all: &Sequences,
    ) -> Self {
        Self {
            longest,
            tokens,
            seqs,
            rows: tokens,
            pages,
            groups: all.windows.len() + all.source_groups,
            has_sources: all.source_groups > 0,
            has_states: all.states.is_some(),
            has_token_slots: all.states.is_some() && longest > 1,
        }
    }

    fn section_lens(self) -> [usize; 8] {
        let Self { tokens, seqs, rows, pages, groups, has_states, .. } = self;
        let states =
            if has_states { 2 * seqs + usize::from(self.has_token_slots) * tokens } else { 0 };
        let lens = if self.has_sources { 2 * seqs } else { seqs };
        [tokens, tokens, groups * tokens, rows, lens, seqs + 1, states, pages * groups * seqs]
    }

    pub fn sections(self) -> Sections {
        let lens = self.section_lens();
        let [token_ids, positions, slots, _, context_lens, _, states, _] =
            std::array::from_fn(|section| lens[..section].iter().sum());
        Sections { token_ids, positions, slots, context_lens, states }
    }

    pub fn words(self) -> usize {
        self.section_lens().iter().sum()
    }

    /// Padding has token 0 at position 0, no slot, no state and an empty context.
    pub fn fill(self, growth: &Growth, all: &Sequences) -> Vec<u32> {
        let mut words = vec![0; self.words()];
        let mut rest = &mut words[..];
        let sections = self.section_lens().map(|len| rest.split_off_mut(..len).unwrap_or_default());
        let [token_ids, positions, slots, last_tokens, context_lens, query_starts, states, tables] =
            sections;
        token_ids[..growth.input.ids().len()].copy_from_slice(growth.input.ids());
        slots.fill(u32::MAX);
        let (mut token, block_size) = (0, all.block_size);
        let rows: Vec<_> = growth.sequences(all).collect();
        states.fill(u32::MAX);
        for (row, (&next, (sequence, _))) in growth.states.iter().zip(&rows).enumerate() {
            (states[row], states[self.seqs + row]) = (sequence.state.unwrap_or(u32::MAX), next);
        }
        let ends = growth.input.counts.iter().scan(0, |end, &count| {
            *end += count;
            Some(*end - count..*end - 1)
        });
        for (&slot, token) in growth.inner_states.iter().zip(ends.flatten()) {
            states[2 * self.seqs + token] = slot;
        }
        // A cache line of the tables at a time. One row alone would touch a line for each of its pages.
        for (rows, first) in rows.chunks(LINE_WORDS).zip((0..).step_by(LINE_WORDS)) {
            (0..self.groups).for_each(|group| self.transpose(rows, group, first, tables));
            for (&(sequence, count), row) in rows.iter().zip(first..) {
                for position in sequence.len..sequence.len + count {
                    let stored = sequence.tables.iter().filter(|_| growth.input.stores());
                    for (group, table) in stored.enumerate() {
                        slots[group * self.tokens + token] =
                            table.slot(position, block_size) as u32;
                    }
                    positions[token] = sequence.origin.position(position);
                    token += 1;
                }
                (last_tokens[row], query_starts[row + 1]) = (token as u32 - 1, token as u32);
                context_lens[row] =
                    (sequence.len + if growth.input.stores() { count } else { 0 }) as u32;
                if self.has_sources {
                    context_lens[self.seqs + row] = sequence.source_len() as u32;
                }
            }
        }
        if self.longest > 1 {
            for start in &mut query_starts[rows.len() + 1..] {
                token = self.tokens.min(token + self.longest);
                *start = token as u32;
            }
        }
        if let Some(chosen) = &growth.input.rows {
            last_tokens[..chosen.len()].copy_from_slice(chosen);
        }
        words
    }

    fn transpose(
        self,
        rows: &[(&Sequence, usize)],
        group: usize,
        first: usize,
        tables: &mut [u32],
    ) {
        let blocks: [&[u32]; LINE_WORDS] =
            std::array::from_fn(|row| rows.get(row).map_or(&[][..], |row| row.0.blocks_of(group)));
        let pages = blocks.iter().map(|blocks| blocks.len()).max().unwrap_or(0);
        for (page, entries) in
            tables.chunks_exact_mut(self.groups * self.seqs).take(pages).enumerate()
        {
            // The last chunk may be short, and the next group's table lies right behind it.
            let entries = &mut entries[group * self.seqs + first..][..rows.len()];
            for (entry, blocks) in entries.iter_mut().zip(&blocks) {
                *entry = blocks.get(page).copied().unwrap_or(0);
            }
        }
    }

    pub fn views(self, buffer: &Tensor) -> Result<Metadata> {
        let mut end = 0;
        let sections = self.section_lens().map(|len| {
            end += len;
            buffer.narrow(0, end - len, len)
        });
        let [token_ids, positions, slots, last_tokens, context_lens, query_starts, states, tables] =
            sections;
        let halves = |both: Tensor| {
            Result::Ok([both.narrow(0, 0, self.seqs)?, both.narrow(0, self.seqs, self.seqs)?])
        };
        let (slots, tables) =
            (slots?, tables?.reshape((self.pages, self.groups * self.seqs))?.t()?);
        let of_group = |group| {
            let slots = slots.narrow(0, group * self.tokens, self.tokens)?;
            Ok(GroupMetadata {
                slots,
                block_tables: tables.narrow(0, group * self.seqs, self.seqs)?,
            })
        };
        let (lens, states) = (context_lens?, states?);
        Ok(Metadata {
            token_ids: token_ids?,
            positions: positions?,
            last_tokens: last_tokens?,
            context_lens: lens.narrow(0, 0, self.seqs)?,
            source_lens: self
                .has_sources
                .then(|| lens.narrow(0, self.seqs, self.seqs))
                .transpose()?,
            query_starts: (self.tokens != self.seqs).then_some(query_starts?),
            groups: (0..self.groups).map(of_group).collect::<Result<_>>()?,
            token_slots: (self.has_token_slots)
                .then(|| states.narrow(0, 2 * self.seqs, self.tokens))
                .transpose()?,
            state_slots: self.has_states.then(|| halves(states)).transpose()?,
        })
    }
}
