//! How attention is divided into passes, how their contexts are split, and their grids. Only shapes
//! decide: no length is read from the device.

use super::attention::{Attention, Family, Queries, Variant};
use super::{Card, FEW_TOKENS};
use crate::kernel::abi::{self, Tiling};
use crate::kernel::call::attention::AttentionSizes;
use candle_core::Result;

/// Rows for each KV head up to which a sequence's context is split, not its queries tiled.
const SHORT_ROWS: usize = 64;
/// Every block reads every length to find its part, so a larger batch is not split.
const MAX_SPLIT_SEQS: usize = 1024;
/// A part with fewer keys costs more to merge than it saves.
const MIN_SPLIT_KEYS: usize = 64;
/// The same for `qkv_decode.cu`, whose blocks have their first keys at hand when they start.
const MIN_QKV_DECODE_KEYS: usize = 192;
/// The most parts, over all KV heads, that a launch can merge by itself.
pub const ARRIVAL_COUNTERS: usize = 1024;
/// Up to this context, a few tokens' attention needs few of the multiprocessors.
pub const SHORT_CONTEXT: usize = 2048;
/// The most segments of invariant contexts, times their queries, that are kept to be folded.
const MAX_SEGMENT_ROWS: usize = 1024;

/// A kernel that has been loaded, and how many of its blocks the card holds at once.
pub type Loaded<K> = (K, usize);

/// One launch. The fields from `schedule` on are those of `AttentionParams`.
pub struct Pass<K> {
    pub kernel: K,
    pub tiling: Tiling,
    pub blocks: usize,
    pub schedule: u32,
    pub row_tiles: usize,
    pub value_slices: usize,
    pub split_slots: usize,
    pub slots_cover_all: bool,
    pub min_split_keys: usize,
    pub section_heads: usize,
    pub items: usize,
    /// Whether blocks take further items from a counter, which must be zeroed first.
    pub draws: bool,
    /// See `Grid::paired`.
    pub is_paired: bool,
}

pub struct Plan<K> {
    /// The most queries of a sequence on the short schedule.
    pub short_len: usize,
    pub short: Option<Pass<K>>,
    pub long: Option<Pass<K>>,
}

impl Attention<'_> {
    pub fn plan<K>(
        &self,
        card: &Card,
        load: impl Fn(Family, Variant) -> Result<Loaded<K>>,
    ) -> Result<Plan<K>> {
        let ordered =
            self.ordered(card).filter(|_| self.invariant && self.gains_from_ordered(card));
        let (short_len, any_long) = match ordered {
            None if self.invariant => (0, true),
            _ => self.divide_batch(),
        };
        let short = || {
            if let Some(variant) = ordered {
                let loaded = load(Family::Ordered, variant)?;
                return Ok(self.ordered_pass(loaded, variant.tiling, short_len, card));
            }
            let (family, variant) = self.choose(Some(short_len * self.sizes.group()), card);
            let (kernel, resident) = load(family, variant)?;
            let pass = self.short_pass(kernel, variant.tiling, short_len);
            Result::Ok(self.split(pass, short_len, MIN_SPLIT_KEYS, resident))
        };
        let long = || {
            let (family, variant) = self.choose(None, card);
            Result::Ok(self.long_pass(load(family, variant)?, variant.tiling, family, card))
        };
        Ok(Plan {
            short_len,
            short: (short_len > 0).then(short).transpose()?,
            long: any_long.then(long).transpose()?,
        })
    }

    /// One pass of `qkv_decode.cu`, if it applies.
    pub fn plan_qkv_decode<K>(
        &self,
        card: &Card,
        load: impl Fn(Variant) -> Result<Loaded<K>>,
    ) -> Result<Option<Plan<K>>> {
        let short_len = match self.queries {
            Queries::OneEach => 1,
            Queries::Ragged(Some(lens)) => lens.iter().copied().max().unwrap_or(0),
            _ => 0,
        };
        let applies = (1..=FEW_TOKENS).contains(&short_len) && !self.invariant;
        let Some(variant) = self.qkv_decode(card).filter(|_| applies) else { return Ok(None) };
        let (kernel, resident) = load(variant)?;
        let pass = self.short_pass(kernel, variant.tiling, short_len);
        // A paired grid has one block on each multiprocessor. Every sequence takes a piece of that,
        // and where contexts may be long, most must be left for their parts.
        let (seqs, pieces) = (self.sizes.seqs, card.multiprocessors / pass.items);
        let most_seqs = match self.longest_context(0) <= SHORT_CONTEXT {
            true => pieces,
            false => (pieces / 4).max(2).min(pieces / 2),
        };
        let is_paired = seqs == 1 || self.may_pair(card) && seqs <= most_seqs;
        let most_blocks = if is_paired { card.multiprocessors } else { resident };
        let pass = Pass { is_paired, slots_cover_all: is_paired, ..pass };
        let pass =
            self.split(pass, short_len, MIN_QKV_DECODE_KEYS, most_blocks.min(ARRIVAL_COUNTERS));
        Ok(Some(Plan { short_len, short: Some(pass), long: None }))
    }

    /// `ordered.cu` takes longer to start than a prefill kernel. It makes that up if it can start early, or if
    /// long contexts would leave multiprocessors idle.
    fn gains_from_ordered(&self, card: &Card) -> bool {
        let leaves_idle = self.sizes.seqs * self.sizes.kv_heads <= card.multiprocessors;
        self.follows_paired || leaves_idle && self.longest_context(0) > SHORT_CONTEXT
    }

    /// Whether the kernels around it are those for a few tokens, and can overlap with it.
    fn may_pair(&self, card: &Card) -> bool {
        let AttentionSizes { seqs, tokens, .. } = self.sizes;
        let is_each = matches!(self.queries, Queries::Dense | Queries::OneEach);
        card.has_clusters() && tokens * if is_each { seqs } else { 1 } <= FEW_TOKENS
    }

    fn longest_context(&self, short_len: usize) -> usize {
        let capacity = self.sizes.capacity;
        self.window.map_or(capacity, |keys| capacity.min(keys.saturating_add(short_len)))
    }

    /// The most queries of a short sequence (zero if there is none), and whether any may be long.
    fn divide_batch(&self) -> (usize, bool) {
        let AttentionSizes { seqs, tokens, .. } = self.sizes;
        // A few tokens of a latent model are many rows, but their kernel takes any number.
        let limit = (SHORT_ROWS / self.sizes.group()).max(if self.latent { 8 } else { 1 });
        match self.queries {
            // Packed contexts are about as long as their queries, and so not worth splitting.
            Queries::Packed => (0, true),
            Queries::Dense | Queries::OneEach if tokens <= limit => (tokens, false),
            Queries::Dense | Queries::OneEach => (0, true),
            Queries::Ragged(Some(lens)) => {
                let longest_short = lens.iter().copied().filter(|&len| len <= limit).max();
                (longest_short.unwrap_or(0), lens.iter().any(|&len| len > limit))
            }
            Queries::Ragged(None) if seqs == 1 && tokens > limit => (0, true),
            Queries::Ragged(None) => {
                let mean = tokens.div_ceil(seqs);
                let short_len = if mean <= limit { mean } else { 1 };
                (short_len, tokens > short_len)
            }
        }
    }

    /// With a block for each work item.
    fn pass<K>(&self, kernel: K, tiling: Tiling, schedule: u32, row_tiles: usize) -> Pass<K> {
        let value_slices = self.sizes.value_dim.div_ceil(tiling.value_dim as usize);
        let items = self.sizes.kv_heads.saturating_mul(row_tiles).saturating_mul(value_slices);
        Pass {
            kernel,
            tiling,
            blocks: items,
            schedule,
            row_tiles,
            value_slices,
            split_slots: 0,
            slots_cover_all: false,
            min_split_keys: tiling.keys as usize,
            section_heads: 1,
            items,
            draws: false,
            is_paired: false,
        }
    }

    /// Its items are those of one sequence, or of one part.
    fn short_pass<K>(&self, kernel: K, tiling: Tiling, short_len: usize) -> Pass<K> {
        let row_tiles = (short_len * self.sizes.group()).div_ceil(tiling.rows as usize);
        self.pass(kernel, tiling, abi::SCHEDULE_SHORT, row_tiles)
    }

    /// A part has at least `min_keys` keys, and at most `max_blocks` blocks work on parts.
    fn split<K>(
        &self,
        mut pass: Pass<K>,
        short_len: usize,
        min_keys: usize,
        max_blocks: usize,
    ) -> Pass<K> {
        let seqs = self.sizes.seqs;
        pass.min_split_keys = pass.min_split_keys.max(min_keys);
        let (most_parts, slots) =
            (self.longest_context(short_len) / pass.min_split_keys, max_blocks / pass.items);
        // Dense contexts are all alike, so the host can tell that none would be split.
        let fewest_slots = if matches!(self.queries, Queries::Dense) { 2 * seqs } else { 2 };
        if most_parts > 1 && slots >= fewest_slots && seqs <= MAX_SPLIT_SEQS {
            pass.split_slots = slots.min(most_parts * seqs);
        }
        // A lone context is either split or whole.
        let slots_cover_all = pass.split_slots > 0 && (pass.slots_cover_all || seqs == 1);
        let pieces = pass.split_slots + if slots_cover_all { 0 } else { seqs };
        let items = pass.items.saturating_mul(pieces);
        Pass { items, blocks: items, slots_cover_all, ..pass }
    }

    /// Its blocks are persistent, as the host cannot tell how many segments there are.
    fn ordered_pass<K>(
        &self,
        (kernel, resident): Loaded<K>,
        tiling: Tiling,
        short_len: usize,
        card: &Card,
    ) -> Pass<K> {
        let (seqs, mut pass) = (self.sizes.seqs, self.short_pass(kernel, tiling, short_len));
        let segments = self.longest_context(short_len).div_ceil(abi::SEGMENT_KEYS as usize);
        if self.has_counters && segments > 1 && seqs * pass.items <= ARRIVAL_COUNTERS {
            // Slots are shared out by keys, and a context's first and last segments may have few.
            pass.split_slots = (2 * seqs * (segments + 1)).min(MAX_SEGMENT_ROWS / short_len);
        }
        let items = pass.items.saturating_mul(seqs + pass.split_slots);
        let is_paired =
            self.follows_paired && self.may_pair(card) && self.longest_context(0) <= SHORT_CONTEXT;
        let blocks = items.min(if is_paired { card.multiprocessors } else { resident });
        Pass { items, blocks, is_paired, ..pass }
    }

    fn long_pass<K>(
        &self,
        (kernel, resident): Loaded<K>,
        tiling: Tiling,
        family: Family,
        card: &Card,
    ) -> Pass<K> {
        let AttentionSizes { seqs, tokens, kv_heads, key_dim, value_dim, capacity, .. } =
            self.sizes;
        let (rows, tile_rows) = (tokens * self.sizes.group(), tiling.rows as usize);
        let row_tiles = match self.queries {
            Queries::Packed | Queries::Ragged(_) => rows / tile_rows + seqs,
            Queries::Dense | Queries::OneEach => rows.div_ceil(tile_rows) * seqs,
        };
        let head_bytes = capacity.saturating_mul((key_dim + value_dim) * self.element_bytes);
        let fitting = (card.l2_bytes / 3 / head_bytes.max(1)).min(kv_heads);
        let section_heads = (1..=fitting).rfind(|heads| kv_heads % heads == 0).unwrap_or(1);
        let pass = self.pass(kernel, tiling, abi::SCHEDULE_LONG, row_tiles);
        // That kernel's blocks are persistent. They draw items from a counter if items differ in size,
        // except in a decode step, where zeroing the counter would cost more than it gains.
        let blocks =
            if family == Family::HopperPrefill { pass.items.min(resident) } else { pass.items };
        let is_uneven = match self.queries {
            Queries::Dense => self.causal,
            Queries::OneEach => false,
            Queries::Packed | Queries::Ragged(_) => true,
        };
        Pass { section_heads, blocks, draws: pass.items > blocks && is_uneven, ..pass }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::plan::{attention::tests::calls, tests::cards};

    #[test]
    fn splits_fit_the_card_and_their_counters() -> Result<()> {
        for (call, card) in calls([128; 2], false).flat_map(|call| cards().map(|card| (call, card)))
        {
            let resident = 2 * card.multiprocessors;
            let plan = |call: Attention| call.plan(&card, |_, _| Ok(((), resident)));
            let Plan { short: Some(short), long: None, .. } = plan(call)? else {
                panic!("{call:?}")
            };
            let fused =
                call.plan_qkv_decode(&card, |_| Ok(((), resident)))?.and_then(|plan| plan.short);
            assert!(short.split_slots * call.sizes.kv_heads <= resident, "{call:?} on {card:?}");
            assert!(short.split_slots > 0 || call.sizes.seqs > 1, "{call:?} on {card:?}");
            assert!(
                fused.is_none_or(|pass| pass.split_slots * call.sizes.kv_heads <= ARRIVAL_COUNTERS)
            );

            let invariant = Attention { invariant: true, ..call };
            let Plan { short: Some(ordered), long: None, .. } = plan(invariant)? else {
                assert_eq!(card.arch, 75, "{call:?}");
                continue;
            };
            assert_eq!(ordered.tiling.keys, call.choose(None, &card).1.tiling.keys);
            assert!(ordered.blocks <= resident, "{call:?} on {card:?}");
            assert!(invariant.plan_qkv_decode(&card, |_| Ok(((), resident)))?.is_none());
        }
        Ok(())
    }
}
