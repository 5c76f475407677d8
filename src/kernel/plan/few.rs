//! The blocks of `few.cuh` and `chained.cu`, which take up to eight tokens and their norm.

use super::linear::{Kernel, Plan, Product};
use super::{Card, FEW_TOKENS};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Encoding, TILE_ROWS};
use crate::kernel::abi::linear as abi;

const WARPS: usize = abi::FEW_THREADS as usize / 32;
/// For barriers and sums of squares.
pub(super) const DECLARED_BYTES: usize = 2688;
/// The most tiles in a block, up's among them.
const MAX_UNITS: usize = 16;
/// A block takes long to find its experts, so there one wave of blocks pays for its larger sums.
const MAX_EXPERT_UNITS: usize = 64;
const MIN_MEMBERS: usize = 4;
const MAX_STAGES: usize = abi::MAX_STAGES as usize;
/// A deeper ring for a warp only takes bandwidth from the kernel before, which is needed first.
const RING_BYTES: usize = 7 << 10;

/// What a block may have. Where launches overlap, it first tries to leave room for the next one's.
fn budgets(card: &Card) -> impl Iterator<Item = usize> {
    let residents = if card.has_clusters() { 1..=2 } else { 1..=1 };
    residents.rev().map(|blocks| card.shared_bytes_each(blocks) - DECLARED_BYTES)
}

/// The blocks that share out `product`'s tiles with at most so many units each, and the units of one.
fn share_out(product: &Product, most_units: usize, card: &Card) -> [usize; 2] {
    let tiles = product.rows.div_ceil(TILE_ROWS);
    let blocks =
        tiles.div_ceil(most_units / product.matrices).next_multiple_of(card.multiprocessors);
    [blocks, tiles.div_ceil(blocks) * product.matrices]
}

pub fn choose(product: &Product, card: &Card) -> Option<Plan> {
    // A ring of one stage runs dry while its warp works.
    [2, 1].into_iter().find_map(|fewest_stages| plan(product, MAX_UNITS, fewest_stages, card))
}

pub fn for_experts(product: &Product, card: &Card) -> Option<Plan> {
    plan(product, MAX_EXPERT_UNITS, 2, card).or_else(|| choose(product, card))
}

fn plan(product: &Product, most_units: usize, fewest_stages: usize, card: &Card) -> Option<Plan> {
    (product.tokens <= FEW_TOKENS).then_some(())?;
    let [blocks, units] = share_out(product, most_units, card);
    let (steps, block_tokens) =
        (product.columns.div_ceil(BLOCK_COLUMNS), product.tokens.next_power_of_two().max(2));
    let staged_rows = WARPS * (product.tokens + usize::from(product.normed));
    // A dense weight's one stage is refilled in quarters, and its x is not staged.
    let (stage, most_stages, fixed) = match product.encoding {
        None => (WARPS * TILE_ROWS * BLOCK_COLUMNS * 2, 1, 0),
        Some(of) => {
            let staged = staged_rows * abi::STAGED_ROW_BYTES as usize;
            let most_stages = (RING_BYTES / of.block_bytes()).clamp(3, MAX_STAGES);
            (WARPS * of.block_bytes(), most_stages, of.lookup.codebook().len() + staged)
        }
    };
    let plan = |budget: usize, members: usize| {
        let sums = 4 * units * members * TILE_ROWS * block_tokens;
        let weight_stages = (budget.checked_sub(fixed + sums)? / stage).min(most_stages);
        let sums_at = fixed + weight_stages * stage;
        (weight_stages >= fewest_stages.min(most_stages)).then_some(Plan {
            shared_bytes: sums_at + sums,
            splits: members,
            block_tokens,
            weight_stages,
            sums_at,
            ..Plan::new(Kernel::Few, blocks, abi::FEW_THREADS)
        })
    };
    // Each team reads all of x, so there are as few as leave room for their sums.
    let members = (0..=steps.next_power_of_two().min(WARPS).ilog2()).rev().map(|log| 1 << log);
    let within = |budget, fewest| {
        members
            .clone()
            .take_while(|&members| members >= steps.min(fewest))
            .find_map(|members| plan(budget, members))
    };
    // Room for the next launch is not worth smaller teams than these.
    budgets(card)
        .find_map(|budget| within(budget, MIN_MEMBERS))
        .or_else(|| within(budgets(card).last()?, 1))
}

/// With the columns summed in so many chains, if x fits beside the rings.
pub fn in_chains(
    product: &Product,
    encoding: Encoding,
    chains: usize,
    card: &Card,
) -> Option<Plan> {
    let &Product { tokens, columns, normed, .. } = product;
    let is_too_wide = normed && columns > abi::CHAINED_NORM_COLUMNS as usize;
    if tokens > FEW_TOKENS || is_too_wide {
        return None;
    }
    let warps = abi::VECTOR_THREADS as usize / 32;
    let [blocks, units] = share_out(product, warps / chains, card);
    let sums = 4 * warps * TILE_ROWS * FEW_TOKENS;
    let x = sums.max(tokens * (2 * columns.next_multiple_of(BLOCK_COLUMNS) + 16));
    let (codebook, stage) =
        (encoding.lookup.codebook().len(), units * chains * encoding.block_bytes());
    let weight_stages = (budgets(card).next()?.checked_sub(codebook + x)? / stage).min(MAX_STAGES);
    let sums_at = codebook + weight_stages * stage;
    (weight_stages >= 2).then_some(Plan {
        shared_bytes: sums_at + x,
        weight_stages,
        teams: chains,
        sums_at,
        ..Plan::new(Kernel::Chained, blocks, abi::VECTOR_THREADS)
    })
}
