//! Which attention kernels run, and over what grids. Only shapes decide: no length is read.

use crate::abi::{self, Tiling};
use crate::cuda::launch::Grid;
use crate::cuda::modules::{Gpu, Kernel};
use crate::cuda::views::Packing;
use crate::spec::attention::{AttentionCall, AttentionSizes, KernelTier};
use candle_core::{DType, Result};
use std::sync::Arc;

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

/// A kernel, before it is given its share of the work.
struct Variant {
    kernel: Arc<Kernel>,
    tiling: Tiling,
    module: &'static str,
}

/// One launch. The fields are those of `AttentionParams`.
pub struct Pass {
    pub kernel: Arc<Kernel>,
    pub grid: Grid,
    /// For a kernel that takes `HopperParams`, the keys of a tile that each of its copying warps has.
    pub hopper_warp_keys: Option<u32>,
    pub schedule: u32,
    pub row_tiles: usize,
    pub value_slices: usize,
    pub split_slots: usize,
    pub min_split_keys: usize,
    pub section_heads: usize,
    pub items: usize,
}

pub struct Plan {
    pub short_len: usize,
    pub short: Option<Pass>,
    pub long: Option<Pass>,
}

struct Planner<'a> {
    gpu: &'a Gpu,
    call: &'a AttentionCall<'a>,
    sizes: AttentionSizes,
    tier: KernelTier,
    /// Whether V is the leading columns of K.
    latent: bool,
}

impl Plan {
    pub fn new(gpu: &Gpu, call: &AttentionCall, same_storage: bool) -> Result<Self> {
        let (keys, values) = (call.keys.layout(), call.values.layout());
        let latent = same_storage
            && (keys.start_offset(), keys.stride()) == (values.start_offset(), values.stride())
            && call.sizes.value_dim <= call.sizes.key_dim;
        let planner = Planner { gpu, call, sizes: call.sizes, tier: best_tier(gpu, call), latent };
        let (short_len, any_long) = planner.divide_batch();
        let short = || -> Result<Pass> {
            let variant = planner.variant(Some(short_len * call.sizes.group()))?;
            Ok(planner.short_pass(variant, short_len, MIN_SPLIT_KEYS, usize::MAX))
        };
        Ok(Self {
            short_len,
            short: (short_len > 0).then(short).transpose()?,
            long: any_long.then(|| planner.long_pass()).transpose()?,
        })
    }

    /// One pass of `qkv_decode.cu`, if it takes these shapes.
    pub fn qkv_decode(gpu: &Gpu, call: &AttentionCall) -> Result<Option<Self>> {
        let (sizes, tier) = (call.sizes, best_tier(gpu, call));
        let planner = Planner { gpu, call, sizes, tier, latent: false };
        let one_query = call.batch.is_some_and(|batch| batch.query_starts.is_none());
        let fits = |(_, tiling): &(usize, Tiling)| {
            planner.fits(tiling) && (1..=tiling.rows as usize).contains(&sizes.group())
        };
        let found = abi::QKV_DECODE.iter().copied().enumerate().find(fits);
        let Some((index, tiling)) = found.filter(|_| one_query && tier >= KernelTier::Mma) else {
            return Ok(None);
        };
        let variant = planner.load_tuned("qkv_decode", index, tiling)?;
        let alone = sizes.seqs == 1;
        let max_blocks = ARRIVAL_COUNTERS.min(if alone { gpu.multiprocessors } else { usize::MAX });
        let mut pass = planner.short_pass(variant, 1, MIN_QKV_DECODE_KEYS, max_blocks);
        if alone {
            pass.grid = pass.grid.paired(gpu, &pass.kernel);
        }
        Ok(Some(Self { short_len: 1, short: Some(pass), long: None }))
    }
}

fn best_tier(gpu: &Gpu, call: &AttentionCall) -> KernelTier {
    let dtype = call.query.dtype();
    let mut packing = Packing::new(dtype);
    packing.tensors([&call.query, &call.keys, &call.values]);
    let tuned = packing.wide
        && dtype != DType::F32
        && dtype == call.keys.dtype()
        && call.options.scale >= 1e-20;
    let tier = match tuned && gpu.has_mma() {
        true if gpu.has_wgmma() && call.mask.is_none() => KernelTier::Hopper,
        true => KernelTier::Mma,
        false => KernelTier::General,
    };
    tier.min(call.options.max_tier.unwrap_or(tier))
}

impl Planner<'_> {
    /// The most queries of a short sequence (zero if there is none), and whether any may be long.
    fn divide_batch(&self) -> (usize, bool) {
        let AttentionSizes { seqs, tokens, .. } = self.sizes;
        // A few tokens of a latent model are many rows, but their kernel takes any number.
        let limit = (SHORT_ROWS / self.sizes.group()).max(if self.latent { 8 } else { 1 });
        let batch = self.call.batch.filter(|batch| batch.query_starts.is_some());
        match batch.map(|batch| batch.known_query_lens) {
            None if tokens <= limit => (tokens, false),
            None => (0, true),
            Some(Some(lens)) => {
                let longest_short = lens.iter().copied().filter(|&len| len <= limit).max();
                (longest_short.unwrap_or(0), lens.iter().any(|&len| len > limit))
            }
            Some(None) if seqs == 1 && tokens > limit => (0, true),
            Some(None) => {
                let mean = tokens.div_ceil(seqs);
                let short_len = if mean <= limit { mean } else { 1 };
                (short_len, tokens > short_len)
            }
        }
    }

    /// `short_rows` is the most that a sequence has on the short schedule, and `None` on the long one.
    fn variant(&self, short_rows: Option<usize>) -> Result<Variant> {
        use KernelTier::{Hopper, Mma};
        let long = short_rows.is_none();
        let key_dim = self.sizes.key_dim;
        let few_blocks = self.sizes.seqs * self.sizes.kv_heads <= self.gpu.multiprocessors;
        // A kernel for much wider heads would spend most of its time on padding.
        let snug =
            |tiling: &Tiling| 3 * tiling.key_dim as usize <= 4 * key_dim || tiling.key_dim == 64;
        // A Hopper tile is 64 rows, and would be mostly idle on what fits one of `latent`'s.
        let one_tile = short_rows.is_some_and(|rows| rows <= abi::LATENT[0].rows as usize);
        let families: [(bool, KernelTier, &'static str, &[Tiling]); 5] = [
            (long, Hopper, "hopper_prefill", abi::HOPPER_PREFILL),
            (long, Mma, "prefill", abi::PREFILL),
            (!long, Mma, "decode", abi::DECODE),
            (self.latent && !one_tile, Hopper, "hopper_latent", abi::HOPPER_LATENT),
            (self.latent, Mma, "latent", abi::LATENT),
        ];
        let usable =
            families.into_iter().filter(|&(applies, tier, ..)| applies && tier <= self.tier);
        for (_, tier, module, tilings) in usable {
            let fits = |(_, t): &(usize, &Tiling)| {
                // Decode blocks of eight warps fill a multiprocessor, and pay only when blocks are few.
                let idle_warps = module == "decode" && t.threads > 128 && !few_blocks;
                self.fits(t) && !idle_warps
            };
            let found = tilings.iter().enumerate().find(fits);
            let Some((index, &tiling)) = found.filter(|(_, t)| tier < Hopper || snug(t)) else {
                continue;
            };
            return self.load_tuned(module, index, tiling);
        }
        self.load(
            "general",
            &format!("general_{}", self.call.keys.dtype().as_str()),
            abi::GENERAL[0],
        )
    }

    fn fits(&self, tiling: &Tiling) -> bool {
        self.sizes.key_dim <= tiling.key_dim as usize
            && self.sizes.value_dim <= tiling.value_dim as usize
            && tiling.shared_bytes as usize <= self.gpu.max_shared_bytes
    }

    fn load_tuned(&self, module: &'static str, index: usize, tiling: Tiling) -> Result<Variant> {
        let adjusted = self.call.mask.is_some() || self.call.options.soft_cap.is_some();
        let (dtype, scores) =
            (self.call.query.dtype().as_str(), if adjusted { "adjusted" } else { "plain" });
        self.load(module, &format!("{module}_{dtype}_{index}_{scores}"), tiling)
    }

    fn load(&self, module: &'static str, name: &str, tiling: Tiling) -> Result<Variant> {
        let kernel = self.gpu.kernel(module, name, tiling.threads, tiling.shared_bytes)?;
        Ok(Variant { kernel, tiling, module })
    }

    fn pass(&self, variant: Variant, schedule: u32, row_tiles: usize) -> Pass {
        let Tiling { threads, shared_bytes, keys, value_dim, .. } = variant.tiling;
        let value_slices = self.sizes.value_dim.div_ceil(value_dim as usize);
        let items = self.sizes.kv_heads.saturating_mul(row_tiles).saturating_mul(value_slices);
        // Its blocks stay and draw further items.
        let persistent = variant.module == "hopper_prefill";
        let blocks = if persistent { items.min(variant.kernel.resident_blocks) } else { items };
        Pass {
            kernel: variant.kernel,
            grid: Grid::new(blocks, threads).shared(shared_bytes),
            hopper_warp_keys: variant.module.starts_with("hopper_").then_some(keys / 4),
            schedule,
            row_tiles,
            value_slices,
            split_slots: 0,
            min_split_keys: keys as usize,
            section_heads: 1,
            items,
        }
    }

    /// A part has at least `min_keys` keys, and at most `max_blocks` blocks work on parts.
    fn short_pass(
        &self,
        variant: Variant,
        short_len: usize,
        min_keys: usize,
        max_blocks: usize,
    ) -> Pass {
        let AttentionSizes { seqs, capacity, .. } = self.sizes;
        let row_tiles = (short_len * self.sizes.group()).div_ceil(variant.tiling.rows as usize);
        let mut pass = self.pass(variant, abi::SCHEDULE_SHORT, row_tiles);
        pass.min_split_keys = pass.min_split_keys.max(min_keys);

        let longest = self
            .call
            .options
            .window
            .map_or(capacity, |w| capacity.min(w.saturating_add(short_len)));
        let (most_parts, slots) = (
            longest / pass.min_split_keys,
            pass.kernel.resident_blocks.min(max_blocks) / pass.items,
        );
        // Dense contexts are all alike, so the host can tell that none would be split.
        let fewest_slots = if self.call.batch.is_some() { 2 } else { 2 * seqs };
        if most_parts > 1 && slots >= fewest_slots && seqs <= MAX_SPLIT_SEQS {
            pass.split_slots = slots.min(most_parts * seqs);
        }
        // A lone context is either split or whole.
        let pieces = if seqs == 1 { pass.split_slots.max(1) } else { seqs + pass.split_slots };
        pass.items = pass.items.saturating_mul(pieces);
        pass.grid.blocks = pass.items;
        pass
    }

    fn long_pass(&self) -> Result<Pass> {
        let variant = self.variant(None)?;
        let AttentionSizes { seqs, tokens, kv_heads, key_dim, value_dim, capacity, .. } =
            self.sizes;
        let (rows, tile_rows) = (tokens * self.sizes.group(), variant.tiling.rows as usize);
        let row_tiles = match self.call.batch {
            Some(_) => rows / tile_rows + seqs,
            None => rows.div_ceil(tile_rows) * seqs,
        };
        let head_bytes =
            capacity.saturating_mul((key_dim + value_dim) * self.call.keys.dtype().size_in_bytes());
        let fitting = (self.gpu.l2_bytes / 3 / head_bytes.max(1)).min(kv_heads);
        let section_heads = (1..=fitting).rfind(|heads| kv_heads % heads == 0).unwrap_or(1);
        Ok(Pass { section_heads, ..self.pass(variant, abi::SCHEDULE_LONG, row_tiles) })
    }
}
