//! Our kernel for a product, and its grid.

use super::{Card, FEW_TOKENS, dense_batch, few, int8, packed_batch};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Codes, Encoding, TILE_ROWS};
use crate::kernel::abi::{MAX_CLUSTER, linear as abi};

const MAX_GENERAL_TOKENS: usize = 32;
/// Up to here, dense tiles of few tokens keep more multiprocessors busy than wide ones.
const MAX_NARROW_TOKENS: usize = 64;
const MAX_CHAINS: usize = 4;
/// The shared memory that the packed kernels declare for their barriers, with its alignment.
pub(super) const DECLARED_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub tokens: usize,
    pub rows: usize,
    pub columns: usize,
    /// Two if it is gated.
    pub matrices: usize,
    pub encoding: Option<Encoding>,
    /// Whether the activations are f16 or bf16, or may be rounded to that. A dense weight must have
    /// their dtype, in aligned rows.
    pub half: bool,
    pub normed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    /// For one token. Only this one takes an order of columns.
    Gemv,
    /// For up to eight tokens.
    Few,
    /// The same with the bits of `Batch`, for a packed weight under batch invariance.
    Chained,
    /// A split-K GEMM.
    Batch,
    /// The same on tokens that have been rounded to int8.
    Int8,
    /// The same on tokens that have been rounded to FP8.
    Fp8,
    /// In f32 arithmetic.
    General,
}

impl Kernel {
    /// Whether it applies a norm itself. Such kernels follow each other in a step of a few tokens, and
    /// have [paired](crate::kernel::cuda::launch::Grid::paired) grids.
    pub fn takes_norm(self) -> bool {
        matches!(self, Self::Gemv | Self::Few | Self::Chained)
    }
}

/// See `LinearParams` for the fields from `splits` on.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// The most blocks that a multiprocessor should hold, if that matters.
    pub resident: Option<usize>,
    pub splits: usize,
    pub block_rows: usize,
    pub block_tokens: usize,
    pub weight_stages: usize,
    pub token_stages: usize,
    pub teams: usize,
    pub tall_blocks: usize,
    pub sums_at: usize,
}

impl Plan {
    pub(super) fn new(kernel: Kernel, blocks: usize, threads: u32) -> Self {
        let (shared_bytes, block_rows, block_tokens, weight_stages, token_stages) =
            Default::default();
        Self {
            kernel,
            blocks,
            threads: threads as usize,
            shared_bytes,
            resident: None,
            splits: 1,
            block_rows,
            block_tokens,
            weight_stages,
            token_stages,
            teams: 1,
            tall_blocks: 0,
            sums_at: 0,
        }
    }

    /// Whether TMA brings a GEMM its tokens. It copies whole boxes, so it can't gather rows.
    pub fn has_tokens_by_tma(&self, is_packed: bool, card: &Card) -> bool {
        let is_wide = self.block_tokens == abi::WIDEST_BATCH as usize;
        self.kernel == Kernel::Batch && card.has_wgmma() && (is_packed || is_wide)
    }

    /// The floats in which a block of a batch kernel gathers its sums.
    pub fn sums_len(&self) -> usize {
        self.teams * self.block_tokens * (self.block_rows + abi::SUMS_PADDING as usize)
    }
}

/// `None` if no kernel of ours is as fast as cuBLAS.
pub fn choose(product: &Product, card: &Card) -> Option<Plan> {
    let tuned = product.suits_mma(card);
    match (product.encoding, product.tokens) {
        (None, _) if !tuned => None,
        (None, _) => (product.dense_vector(card))
            .or_else(|| few::choose(product, card))
            .or_else(|| product.dense_batch(card)),
        (Some(_), _) if !tuned => product.general(),
        (Some(_), _) if !product.is_countable() => None,
        (Some(encoding), 1) => product.packed_vector(encoding, card),
        (Some(_), ..=FEW_TOKENS) => few::choose(product, card),
        (Some(_), _) if !product.suits_batch(card) => product.general(),
        (Some(encoding), _) => packed_batch::choose(product, encoding, card),
    }
}

/// A plan whose order of sums depends on the weight and the card alone: an output is the sum of a few
/// [chains](Product::chains), in each of which tensor cores add 16 columns at a time. `mma.sync` and
/// `wgmma` round alike. `None` if no kernel reads the weight as it is packed.
pub fn choose_invariant(product: &Product, card: &Card) -> Option<Plan> {
    let chains = product.chains(card);
    let batch = match product.encoding {
        _ if !product.suits_batch(card) => None,
        None if product.tokens <= MAX_NARROW_TOKENS => dense_batch::narrow(product, chains, card),
        None => dense_batch::wide(product, chains, card),
        Some(encoding) => few::in_chains(product, encoding, chains, card)
            .or_else(|| packed_batch::in_chains(product, encoding, chains, card)),
    };
    let readable = product.encoding.is_none() || product.columns.is_multiple_of(2);
    batch.or_else(|| readable.then(|| product.in_f32()))
}

/// For the matrices of the experts that a few tokens chose, as one. Packed ones get a GEMV for each token.
pub fn choose_chosen(product: &Product, card: &Card) -> Option<Plan> {
    match product.encoding {
        _ if !product.suits_mma(card) || !product.is_countable() => None,
        Some(encoding) => product.packed_vector(encoding, card),
        None => few::for_experts(product, card),
    }
}

/// The same with a row map, where `product` has an average expert's tokens. The plan's blocks are
/// those of one tile, of up to `block_tokens`. Each output is one chain, so this is invariant too,
/// unless it `may_round` the tokens to int8.
pub fn choose_mapped(product: &Product, may_round: bool, card: &Card) -> Plan {
    // Experts differ in their share, and an empty column costs less than reading a matrix again.
    let holds = |tokens: usize| 3 * product.tokens <= 2 * tokens;
    let tile = &Product { tokens: 1, ..*product };
    let batch = match product.encoding {
        _ if !product.suits_batch(card) => None,
        None if holds(abi::DENSE_BATCH_TOKENS as usize) => dense_batch::narrow(tile, 1, card),
        None => dense_batch::wide(tile, 1, card),
        Some(encoding) => {
            let [few, some, many] = abi::MAPPED_TOKENS;
            let tokens = [few, some].into_iter().find(|&tokens| holds(tokens)).unwrap_or(many);
            let rounded = int8::one_tile(tile, card).filter(|_| may_round && tokens == many);
            rounded.or_else(|| {
                packed_batch::choose_mapped(tile, encoding, [tokens, product.tokens], card)
            })
        }
    };
    batch.unwrap_or_else(|| tile.in_f32())
}

impl Product {
    /// Blocks of this many weight rows. Gated, half of a block's rows are up's.
    pub(super) fn blocks_of(&self, block_rows: usize) -> usize {
        self.rows.div_ceil(block_rows / self.matrices)
    }

    pub(super) fn suits_mma(&self, card: &Card) -> bool {
        self.half && card.has_mma() && self.columns.is_multiple_of(8)
    }

    /// Kernels count within a tile in 32 bits.
    pub(super) fn is_countable(&self) -> bool {
        self.encoding.is_none_or(|of| of.tile_bytes(self.columns) >> 31 == 0)
    }

    fn suits_batch(&self, card: &Card) -> bool {
        // That build's modules run on Hopper alone.
        let loadable = card.built_for != 90 || card.has_wgmma();
        self.suits_mma(card) && self.is_countable() && loadable
    }

    /// As many runs of columns as a few tokens need to fill the card. Without clusters, a prefill's
    /// partial sums would go through memory, and one run keeps such a card's slower memory busy.
    fn chains(&self, card: &Card) -> usize {
        let groups = self.blocks_of(abi::WARPGROUP_ROWS as usize);
        // The fastest on an H200. A prefill pays for adding up chains, so they aren't short.
        let (blocks, shortest) = match self.encoding {
            None => (card.multiprocessors * 3 / 2, 1024),
            Some(_) => (card.multiprocessors * 2, 2048),
        };
        let most = if card.has_clusters() { self.columns / shortest } else { 1 };
        (blocks / groups).min(most).clamp(1, MAX_CHAINS)
    }

    /// A GEMV has as many blocks on each multiprocessor: see `Grid::paired`.
    fn vector(&self, card: &Card) -> Plan {
        let blocks = self.tokens * self.blocks_of(abi::VECTOR_ROWS as usize);
        let blocks = blocks.next_multiple_of(card.multiprocessors);
        Plan::new(Kernel::Gemv, blocks, abi::VECTOR_THREADS)
    }

    fn dense_vector(&self, card: &Card) -> Option<Plan> {
        let declared = (4 * abi::VECTOR_TEAM_WARPS * abi::VECTOR_ROWS) as usize + 128;
        let rings = (abi::VECTOR_THREADS / 32 * abi::VECTOR_RING_BYTES) as usize;
        let padded = self.columns.next_multiple_of(abi::VECTOR_STEP as usize);
        let shared_bytes = rings + 2 * padded * (1 + usize::from(self.normed));
        // A warp's share of a row should fit its ring, where that leaves warps for other rows.
        let splits = self.columns.div_ceil(abi::VECTOR_RING_BYTES as usize / 4).next_power_of_two();
        let splits = splits.min(abi::VECTOR_TEAM_WARPS as usize);
        let fits = self.tokens == 1 && declared + shared_bytes <= card.max_shared_bytes;
        fits.then(|| Plan { shared_bytes, splits, ..self.vector(card) })
    }

    fn dense_batch(&self, card: &Card) -> Option<Plan> {
        let applies = card.has_clusters() && self.tokens <= abi::DENSE_BATCH_TOKENS as usize;
        // The fastest on an H200.
        let (tiles, wanted_blocks) =
            (self.blocks_of(abi::DENSE_BATCH_ROWS as usize), card.multiprocessors * 3 / 2);
        let most =
            self.columns.div_ceil(2 * abi::DENSE_BATCH_COLUMNS as usize).min(MAX_CLUSTER as usize);
        dense_batch::narrow(self, (wanted_blocks / tiles).clamp(1, most), card).filter(|_| applies)
    }

    fn general(&self) -> Option<Plan> {
        (self.tokens <= MAX_GENERAL_TOKENS && self.columns.is_multiple_of(2)).then(|| self.in_f32())
    }

    fn in_f32(&self) -> Plan {
        let outputs = self.encoding.map_or(abi::GENERAL_THREADS as usize / 32, |_| TILE_ROWS);
        let block_tokens = abi::GENERAL_TOKENS as usize;
        let blocks = self.rows.div_ceil(outputs) * self.tokens.div_ceil(block_tokens);
        Plan { block_tokens, ..Plan::new(Kernel::General, blocks, abi::GENERAL_THREADS) }
    }

    fn packed_vector(&self, encoding: Encoding, card: &Card) -> Option<Plan> {
        let plan = self.vector(card);
        let (warps, tiles) =
            (plan.threads / 32, self.rows.div_ceil(TILE_ROWS).div_ceil(plan.blocks / self.tokens));
        let block_rows = tiles * self.matrices * TILE_ROWS;
        let fixed = encoding.lookup.codebook().len() + 4 * warps * block_rows;
        let stage = warps * encoding.block_bytes();
        let stages_within =
            |blocks| card.shared_bytes_each(blocks).saturating_sub(DECLARED_BYTES + fixed) / stage;
        // Where launches overlap, leave room for the next one's block. But a ring of one stage runs
        // dry while its warp works, so it suits only a few turns, or blocks that take turns.
        let turns = tiles * self.matrices * self.columns.div_ceil(BLOCK_COLUMNS) / warps;
        let fewest = if turns > 4 && plan.blocks == card.multiprocessors { 2 } else { 1 };
        let weight_stages = match encoding.codes {
            Codes::Binary | Codes::Ternary => {
                abi::VECTOR_RING_BYTES as usize / encoding.block_bytes()
            }
            _ if card.has_clusters() && stages_within(2) >= fewest => stages_within(2),
            _ => stages_within(1),
        };
        let weight_stages = weight_stages.min(abi::MAX_STAGES as usize);
        let shared_bytes = fixed + weight_stages * stage;
        (weight_stages > 0).then_some(Plan { shared_bytes, block_rows, weight_stages, ..plan })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::abi::encoding::Number;
    use crate::kernel::plan::tests::cards;
    use crate::nn::lowbit::Format;
    use crate::nn::weight::formats::{ggml, ggml_iq};

    const SHAPES: [[usize; 2]; 8] = [
        [1, 64],
        [576, 1536],
        [1024, 4096],
        [4096, 4096],
        [14336, 4096],
        [4096, 14336],
        [2880, 2880],
        [262_144, 3840],
    ];

    /// The smallest and largest blocks, and the largest codebook.
    fn products(tokens: usize) -> impl Iterator<Item = Product> {
        let formats = [
            Format::Q1_0.blocks(),
            Format::Q2_0.blocks(),
            ggml::Q4_K,
            ggml::Q6_K,
            ggml::Q8_K,
            ggml_iq::IQ1_M,
        ];
        let widest = Encoding::new(Codes::Int8, 32, Number::F32).with_offset(Number::Zero);
        let encodings =
            formats.map(|format| Some(format.encoding)).into_iter().chain([Some(widest), None]);
        encodings.flat_map(move |encoding| {
            let both = move |[rows, columns]: [usize; 2]| {
                [1, 2].map(|matrices| Product {
                    tokens,
                    rows,
                    columns,
                    matrices,
                    encoding,
                    half: true,
                    normed: true,
                })
            };
            SHAPES.into_iter().flat_map(both)
        })
    }

    #[test]
    fn every_plan_fits_its_card() {
        for (card, tokens) in cards()
            .into_iter()
            .flat_map(|card| [1, 2, 3, 8, 9, 17, 33, 65, 256, 1024, 2048].map(|n| (card, n)))
        {
            for product in products(tokens) {
                let Some(plan) = choose(&product, &card) else { continue };
                let context = format!("{plan:?} for {product:?} on {card:?}");
                if plan.kernel == Kernel::Few {
                    let room = card.max_shared_bytes - few::DECLARED_BYTES;
                    assert!(plan.shared_bytes <= room && plan.weight_stages > 0, "{context}");
                    continue;
                }
                let Some(encoding) = product.encoding.filter(|_| plan.kernel != Kernel::General)
                else {
                    assert!(plan.shared_bytes <= card.max_shared_bytes, "{context}");
                    continue;
                };
                let bit_step =
                    tokens == 1 && matches!(encoding.codes, Codes::Binary | Codes::Ternary);
                let declared = if bit_step { 16 * plan.threads + 128 } else { DECLARED_BYTES };
                assert!(
                    declared + plan.shared_bytes
                        <= card.shared_bytes_each(plan.resident.unwrap_or(1)),
                    "{context}"
                );
                let most_warps = if plan.block_tokens == abi::NARROW_BATCH as usize {
                    abi::MAX_NARROW_WARPS
                } else {
                    16
                };
                assert!(
                    plan.threads <= 32 * most_warps as usize
                        && (1..=8).contains(&plan.weight_stages),
                    "{context}"
                );
                assert!(
                    plan.splits * plan.teams <= product.columns.div_ceil(BLOCK_COLUMNS),
                    "{context}"
                );
                assert!(card.has_clusters() || plan.splits == 1 || plan.teams == 1, "{context}");
                let row_blocks =
                    plan.blocks / plan.splits / tokens.div_ceil(plan.block_tokens.max(1));
                let short = if plan.tall_blocks > 0 { row_blocks - plan.tall_blocks } else { 0 };
                let outputs = row_blocks * plan.block_rows - short * abi::WARPGROUP_ROWS as usize;
                assert!(plan.block_rows.is_multiple_of(product.matrices * TILE_ROWS), "{context}");
                assert!(outputs >= product.matrices * product.rows, "{context}");
            }
        }
    }

    #[test]
    fn a_decode_step_never_unpacks_a_weight() {
        for (card, tokens) in
            cards().into_iter().flat_map(|card| [1, 2, 8, 16, 32].map(|n| (card, n)))
        {
            let wanted = match (card.arch, tokens) {
                (75, _) => Kernel::General,
                (_, 1) => Kernel::Gemv,
                (_, 2 | 8) => Kernel::Few,
                _ => Kernel::Batch,
            };
            for product in products(tokens).filter(|product| product.encoding.is_some()) {
                assert_eq!(
                    choose(&product, &card).map(|plan| plan.kernel),
                    Some(wanted),
                    "{product:?} on {card:?}"
                );
            }
        }
    }

    #[test]
    fn experts_get_tensor_cores_wherever_there_are_any() {
        for (card, tokens) in
            cards().into_iter().flat_map(|card| [1, 5, 6, 21, 22, 4096].map(|n| (card, n)))
        {
            for product in products(tokens) {
                let plan = choose_mapped(&product, false, &card);
                let context = format!("{plan:?} for {product:?} on {card:?}");
                assert_eq!(plan.kernel == Kernel::General, card.arch == 75, "{context}");
                let room = product.encoding.map_or(card.max_shared_bytes, |_| {
                    card.shared_bytes_each(plan.resident.unwrap_or(1)) - DECLARED_BYTES
                });
                assert!(plan.shared_bytes <= room && plan.splits == 1, "{context}");
                let covered = plan.blocks * plan.block_rows >= product.matrices * product.rows;
                assert!(covered || plan.kernel == Kernel::General, "{context}");
            }
        }
    }

    #[test]
    fn many_tokens_take_int8_on_geforce_cards_alone() {
        for (card, tokens) in cards().into_iter().flat_map(|card| [64, 65, 4096].map(|n| (card, n)))
        {
            for product in products(tokens).filter(|product| product.encoding.is_some()) {
                let (plan, wanted) = (
                    int8::choose(&product, &card),
                    card.max_shared_bytes == 99 << 10 && tokens > 64,
                );
                let fits = |plan: Plan| plan.shared_bytes + DECLARED_BYTES <= card.max_shared_bytes;
                assert_eq!(plan.map(fits), wanted.then_some(true), "{product:?} on {card:?}");
            }
        }
    }

    #[test]
    fn an_invariant_plan_has_the_same_chains_for_any_tokens() {
        for card in cards() {
            for product in products(1) {
                let order = |tokens| {
                    let product = Product { tokens, ..product };
                    let plan = choose_invariant(&product, &card).unwrap();
                    assert!(plan.shared_bytes <= card.max_shared_bytes, "{plan:?} on {card:?}");
                    let mapped = choose_mapped(&product, false, &card);
                    [plan, mapped]
                        .map(|plan| (plan.kernel == Kernel::General, plan.splits * plan.teams))
                };
                for tokens in [2, 9, 17, 33, 65, 256, 5000] {
                    assert_eq!(order(tokens), order(1), "{tokens} of {product:?} on {card:?}");
                }
                assert_eq!(order(1)[0].0, card.arch == 75);
            }
        }
    }
}
