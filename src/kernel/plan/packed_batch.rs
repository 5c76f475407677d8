//! The shape of `packed_batch.cuh`'s blocks. They come within a few percent of
//! the fastest shapes on an H200.

use super::Card;
use super::linear::{DECLARED_BYTES, Kernel, Plan, Product};
use crate::kernel::abi::MAX_CLUSTER;
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Codes, Encoding, TILE_ROWS};
use crate::kernel::abi::linear::{self as abi, BATCH_TOKENS, MAPPED_TOKENS};

/// Past this many tokens, cuBLAS is faster, even with the weight to unpack first.
const MAX_WGMMA_TOKENS: usize = 2048;
const MAX_MMA_TOKENS: usize = 256;
const MAX_WARPS: usize = abi::MAX_BATCH_WARPS as usize;
const GROUP_ROWS: usize = abi::WARPGROUP_ROWS as usize;
/// Warpgroups that keep a multiprocessor busy.
const MAX_GROUPS: usize = MAX_WARPS / 4;
const MAX_STAGES: usize = abi::MAX_STAGES as usize;

#[derive(Clone, Copy)]
struct Shape {
    /// Of weight rows: a team has a warp for each.
    tiles: usize,
    teams: usize,
    splits: usize,
    /// The blocks that share a multiprocessor's memory.
    resident: usize,
}

#[derive(Clone, Copy)]
struct Problem<'a> {
    product: &'a Product,
    encoding: Encoding,
    card: &'a Card,
    block_tokens: usize,
    /// Blocks of columns.
    steps: usize,
    /// The number of teams or of splits, if that is fixed.
    chains: Option<usize>,
}

pub fn choose(product: &Product, encoding: Encoding, card: &Card) -> Option<Plan> {
    if product.tokens > if card.has_wgmma() { MAX_WGMMA_TOKENS } else { MAX_MMA_TOKENS } {
        return None;
    }
    Problem::new(product, encoding, card).solve()
}

/// For any number of tokens, with the columns shared out among just so many teams or blocks.
pub fn in_chains(
    product: &Product,
    encoding: Encoding,
    chains: usize,
    card: &Card,
) -> Option<Plan> {
    let problem = Problem { chains: Some(chains), ..Problem::new(product, encoding, card) };
    problem.solve().or_else(|| {
        // Where one block has no room for so many teams, a wider tile gives each chain a block.
        let block_tokens = BATCH_TOKENS.into_iter().find(|&n| n > abi::MAX_TEAM_TOKENS as usize)?;
        Problem { block_tokens, ..problem }.solve()
    })
}

/// For one tile of `block_tokens` that has its own matrix. An expert has `expert_tokens` on average.
pub fn choose_mapped(
    product: &Product,
    encoding: Encoding,
    [block_tokens, expert_tokens]: [usize; 2],
    card: &Card,
) -> Option<Plan> {
    let problem = Problem { block_tokens, ..Problem::new(product, encoding, card) };
    let [few, some, _] = MAPPED_TOKENS;
    // Tiles of weight rows, and resident blocks. Many warps hide more than deep rings do.
    let shapes: &[_] = match block_tokens {
        n if n == few => &[(4, 8), (8, 4), (8, 3), (8, 2), (4, 2), (4, 1)],
        n if n == some => &[(8, 3), (8, 2), (8, 1), (4, 1)],
        // Where most tiles are full, a taller block gains more by reading them less often.
        n if expert_tokens >= n && card.has_wgmma() => &[(16, 1), (8, 1), (4, 1)],
        _ => &[(8, 2), (16, 1), (8, 1), (4, 1)],
    };
    shapes
        .iter()
        .find_map(|&(tiles, resident)| problem.plan(Shape { tiles, teams: 1, splits: 1, resident }))
}

impl<'a> Problem<'a> {
    fn new(product: &'a Product, encoding: Encoding, card: &'a Card) -> Self {
        let widest = BATCH_TOKENS[BATCH_TOKENS.len() - 1];
        let block_tokens =
            BATCH_TOKENS.into_iter().find(|&n| n >= product.tokens).unwrap_or(widest);
        let steps = product.columns.div_ceil(BLOCK_COLUMNS);
        Self { product, encoding, card, block_tokens, steps, chains: None }
    }

    fn solve(&self) -> Option<Plan> {
        if self.block_tokens <= abi::MAX_TEAM_TOKENS as usize {
            self.in_teams()
        } else {
            self.in_warpgroups()
        }
    }

    /// With few tokens a block may have any height, so every multiprocessor gets an even share of the
    /// rows, and teams make up the warps.
    fn in_teams(&self) -> Option<Plan> {
        let (Product { rows, matrices, .. }, card) = (*self.product, self.card);
        let each = rows.div_ceil(TILE_ROWS).div_ceil(card.multiprocessors);
        // Where launches overlap, a block takes half of a multiprocessor. The other half is for the
        // next launch, unless this one has the rows to fill both.
        let (tallest, residents): (_, &[_]) = match card.has_clusters() {
            true if each * matrices > MAX_WARPS / 2 => (each.div_ceil(2).min(12 / matrices), &[2]),
            true => (each, &[2, 1]),
            false => (each.min(MAX_WARPS / matrices), &[1]),
        };
        // If the rings don't fit, teams go first, and then rows.
        (1..=tallest).rev().map(|tiles| tiles * matrices).find_map(|tiles| {
            let most_teams = (MAX_WARPS / tiles).min(abi::MAX_TEAMS as usize);
            (1..=most_teams).rev().find_map(|teams| {
                let teams = match self.chains {
                    Some(chains) => (teams == chains).then_some(teams)?,
                    None => self.steps.div_ceil(self.steps.div_ceil(teams)),
                };
                residents
                    .iter()
                    .find_map(|&resident| self.plan(Shape { tiles, teams, splits: 1, resident }))
            })
        })
    }

    /// With more, blocks are made of warpgroups. If there are too few of those for the card, several
    /// blocks share out the columns.
    fn in_warpgroups(&self) -> Option<Plan> {
        let (card, steps) = (self.card, self.steps);
        let groups =
            self.product.blocks_of(GROUP_ROWS) * self.product.tokens.div_ceil(self.block_tokens);
        // A cluster stays within one part of the GPU, and large ones leave gaps there.
        let in_large_clusters = |splits| splits > 2 && card.has_clusters();
        let groups_each = |splits: usize| {
            let eighths = if in_large_clusters(splits) { 7 } else { 8 };
            (groups * splits).div_ceil((card.multiprocessors * eighths).div_ceil(8))
        };
        // More would put two tall blocks on a multiprocessor, whose rings are too short for FP8 products.
        let is_fp8 =
            self.encoding.codes == Codes::Fp8 && self.block_tokens > abi::NARROW_BATCH as usize;
        let most_splits = if is_fp8 { 4 } else { MAX_CLUSTER as usize };
        let choices = (2..=(steps / 2).min(most_splits))
            .rev()
            .filter(|&splits| groups_each(splits) <= MAX_GROUPS);
        // One warpgroup alone takes as long as two. Of equals, the most even share wins.
        let splits = choices.chain([1]).min_by_key(|&splits| {
            (groups_each(splits).max(2) * steps.div_ceil(splits), steps.next_multiple_of(splits))
        })?;
        let splits = self.chains.unwrap_or(splits);

        let waves = groups_each(splits).div_ceil(MAX_GROUPS);
        let each = groups_each(splits).div_ceil(waves);
        let shape = |groups: usize, resident| Shape {
            tiles: groups * GROUP_ROWS / TILE_ROWS,
            teams: 1,
            splits,
            resident,
        };
        // A tall block reads x less often. But small ones fill those gaps, and where x is narrow they
        // hide each other's waits. None has room to spare, or blocks that start early would crowd it.
        let narrow = self.block_tokens <= abi::NARROW_BATCH as usize;
        let small = match each {
            _ if waves > 1 => shape(2, 3),
            MAX_GROUPS => shape(2, 2),
            _ => shape(1, each),
        };
        let small = (card.has_wgmma() && (narrow || in_large_clusters(splits) && waves == 1))
            .then_some(small);
        let tallest = if narrow { each.min(abi::MAX_NARROW_WARPS as usize / 4) } else { each };
        let tall = (1..=tallest).rev().map(|groups| shape(groups, 1));
        small
            .into_iter()
            .chain(tall)
            .find_map(|shape| self.plan(shape))
            .map(|plan| self.evened(plan))
    }

    /// Fills the idle part of the last wave, by taking a warpgroup from some of the blocks.
    fn evened(&self, plan: Plan) -> Plan {
        let multiprocessors = self.card.multiprocessors;
        let token_tiles = self.product.tokens.div_ceil(self.block_tokens);
        let row_blocks = plan.blocks.next_multiple_of(multiprocessors) / token_tiles;
        let in_short_blocks = row_blocks * (plan.block_rows / GROUP_ROWS - 1);
        let tall_blocks = self.product.blocks_of(GROUP_ROWS).saturating_sub(in_short_blocks);
        let applies = self.block_tokens == abi::WIDEST_BATCH as usize
            && plan.splits == 1
            && token_tiles <= abi::BAND_TILES as usize
            && plan.block_rows > GROUP_ROWS;
        match applies && plan.blocks > multiprocessors && tall_blocks > 0 {
            true => Plan { blocks: row_blocks * token_tiles, tall_blocks, ..plan },
            false => plan,
        }
    }

    /// Blocks of this shape with the deepest rings that fit, if any do.
    fn plan(&self, Shape { tiles, teams, splits, resident }: Shape) -> Option<Plan> {
        let (Self { product, encoding, card, block_tokens, .. }, warps) = (*self, tiles * teams);
        let step_of_tokens = 2 * block_tokens * BLOCK_COLUMNS;
        let token_stage = teams * step_of_tokens.min(abi::TOKEN_STAGE_BYTES as usize);
        let (weight_stage, codebook) =
            (warps * encoding.block_bytes(), encoding.lookup.codebook().len());
        let budget = card.shared_bytes_each(resident) - DECLARED_BYTES;
        let room = budget.checked_sub(codebook)?;
        let fewest = if card.has_wgmma() { 2 } else { abi::COPIED_TOKEN_STAGES as usize };
        // Both rings should reach about as far ahead.
        let depth = (room / (weight_stage + teams * step_of_tokens)).clamp(2, MAX_STAGES);
        let weight_stages = (room.checked_sub(fewest * token_stage)? / weight_stage).min(depth);
        let token_stages = match card.has_wgmma() {
            true => ((room - weight_stages * weight_stage) / token_stage).min(MAX_STAGES),
            false => fewest,
        };
        let block_rows = tiles * TILE_ROWS;
        let blocks = product.blocks_of(block_rows) * product.tokens.div_ceil(block_tokens) * splits;
        let plan = Plan {
            resident: Some(resident),
            splits,
            block_rows,
            block_tokens,
            weight_stages,
            token_stages,
            teams,
            ..Plan::new(Kernel::Batch, blocks, 32 * warps as u32)
        };
        let rings = codebook + weight_stages * weight_stage + token_stages * token_stage;
        let shared_bytes = rings.max(4 * plan.sums_len());
        (weight_stages > 0 && shared_bytes <= budget).then_some(Plan { shared_bytes, ..plan })
    }
}
