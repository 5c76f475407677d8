//! The blocks of `int8_batch.cu`.

use super::Card;
use super::linear::{DECLARED_BYTES, Kernel, Plan, Product};
use crate::kernel::abi::MAX_CLUSTER;
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Codes, TILE_ROWS};
use crate::kernel::abi::linear as abi;

/// Up to here a product in 16 bits takes about as long as reading its weight.
const MAX_HALF_TOKENS: usize = 64;
const TOKENS: usize = abi::WIDEST_BATCH as usize;
const WARPS: usize = abi::INT8_THREADS as usize / 32;
/// The same plan serves every card that has the kernel, so it keeps within the least of them.
const SHARED_BYTES: usize = (99 << 10) - DECLARED_BYTES;

/// For a product whose activations may be rounded to 8 bits, if that is faster.
pub fn choose(product: &Product, card: &Card) -> Option<Plan> {
    let plan = one_tile(product, card).filter(|_| product.tokens > MAX_HALF_TOKENS)?;
    let blocks = plan.blocks * product.tokens.div_ceil(TOKENS);
    let most = (product.columns.div_ceil(BLOCK_COLUMNS) / 2).min(MAX_CLUSTER as usize);
    let splits = (card.multiprocessors / blocks).min(most).max(1);
    Some(Plan { blocks: blocks * splits, splits, ..plan })
}

/// For one tile of tokens.
pub fn one_tile(product: &Product, card: &Card) -> Option<Plan> {
    let applies = card.has_int8_products() && product.suits_mma(card) && product.is_countable();
    let encoding = product.encoding.filter(|of| applies && of.codes != Codes::Fp8)?;
    let fixed =
        (abi::INT8_STAGES * abi::INT8_STAGE_BYTES) as usize + encoding.lookup.codebook().len();
    let stage = WARPS * encoding.block_bytes();
    // A block's codes wait in registers, so two stages reach far enough ahead.
    let weight_stages = ((SHARED_BYTES - fixed) / stage).min(2);
    let block_rows = WARPS * TILE_ROWS;
    let plan = Plan {
        block_rows,
        block_tokens: TOKENS,
        weight_stages,
        resident: Some(1),
        ..Plan::new(Kernel::Int8, product.blocks_of(block_rows), abi::INT8_THREADS)
    };
    let shared_bytes = (fixed + weight_stages * stage).max(4 * plan.sums_len());
    (weight_stages > 0).then_some(Plan { shared_bytes, ..plan })
}
