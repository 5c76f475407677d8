//! The shapes in which the attention and linear kernels are compiled.

use super::params::{LATENT_TEAM_WARPS, QKV_DECODE_TILE_ROWS, RECORD_WORDS};

/// One compiled shape of an attention kernel. Narrower heads run in it, padded with zeros.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub key_dim: u32,
    /// Columns of V that one block produces.
    pub value_dim: u32,
    /// Query rows in a block.
    pub rows: u32,
    /// Keys that a block takes in one step.
    pub keys: u32,
    pub threads: u32,
    pub stages: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
}

/// Bytes of a half-precision tile, which shared memory holds in panels of 64 columns.
const fn tile_bytes(rows: u32, columns: u32) -> u32 {
    rows * columns.div_ceil(64) * 128
}

const fn decode(key_dim: u32, value_dim: u32, warps: u32, stages: u32) -> Tiling {
    let (rows, keys) = (16, 16 * warps);
    let stage = tile_bytes(keys, key_dim) + tile_bytes(keys, value_dim);
    let shared_bytes = tile_bytes(rows, key_dim) + stages * stage;
    Tiling { key_dim, value_dim, rows, keys, threads: 32 * warps, stages, shared_bytes }
}

const fn qkv_decode(dim: u32, warps: u32, stages: u32) -> Tiling {
    let tiling = decode(dim, dim, warps, stages);
    let new_rows = tile_bytes(QKV_DECODE_TILE_ROWS - tiling.rows, dim);
    Tiling { shared_bytes: tiling.shared_bytes + new_rows, ..tiling }
}

const fn latent(teams: u32, stages: u32) -> Tiling {
    let (rows, keys, warps) = (16, 16 * teams, LATENT_TEAM_WARPS * teams);
    // Beside the keys, each warp has two tiles of partial scores.
    let shared_bytes = stages * tile_bytes(keys, 576) + warps * 2 * rows * 16 * 4;
    Tiling { key_dim: 576, value_dim: 512, rows, keys, threads: 32 * warps, stages, shared_bytes }
}

const fn prefill(key_dim: u32, value_dim: u32, rows: u32) -> Tiling {
    let keys = 64;
    let shared_bytes = tile_bytes(rows + keys, key_dim) + tile_bytes(keys, value_dim);
    Tiling { key_dim, value_dim, rows, keys, threads: 128, stages: 1, shared_bytes }
}

/// Room for barriers and other bookkeeping beside a Hopper kernel's tiles.
const HOPPER_CONTROL_BYTES: u32 = 2048;

const fn hopper(key_dim: u32, value_dim: u32, consumers: u32, keys: u32, stages: u32) -> Tiling {
    let (rows, threads) = (64 * consumers, 128 * (consumers + 1));
    let stage = tile_bytes(keys, key_dim) + tile_bytes(keys, value_dim);
    let shared_bytes = tile_bytes(rows, key_dim) + stages * stage + HOPPER_CONTROL_BYTES;
    Tiling { key_dim, value_dim, rows, keys, threads, stages, shared_bytes }
}

const fn hopper_latent(rows: u32, keys: u32, stages: u32) -> Tiling {
    // Beside Q and K are the probabilities that one warpgroup hands to the other.
    let shared_bytes = tile_bytes(rows + stages * keys, 576) + 128 * keys + HOPPER_CONTROL_BYTES;
    Tiling { key_dim: 576, value_dim: 512, rows, keys, threads: 384, stages, shared_bytes }
}

// Each list is ordered by width, and the first tiling that fits the heads and the GPU is taken. Up
// to 256 columns there is always one within the 99 KiB of shared memory that sm_86 gives a block.
pub const DECODE: &[Tiling] = &[
    decode(64, 64, 8, 5),
    decode(64, 64, 4, 6),
    decode(96, 96, 4, 3),
    decode(128, 128, 8, 3),
    decode(128, 128, 4, 3),
    decode(128, 128, 4, 2),
    decode(192, 128, 4, 2),
    decode(256, 256, 2, 2),
];
/// Each fits a multiprocessor beside a block of the linear kernel before it.
pub const QKV_DECODE: &[Tiling] = &[
    qkv_decode(64, 8, 3),
    qkv_decode(96, 4, 3),
    qkv_decode(128, 4, 3),
    qkv_decode(128, 4, 2),
    qkv_decode(256, 2, 2),
];
pub const LATENT: &[Tiling] = &[latent(2, 3), latent(1, 5)];
pub const PREFILL: &[Tiling] = &[
    prefill(64, 64, 128),
    prefill(96, 96, 128),
    prefill(128, 128, 128),
    prefill(192, 128, 128),
    prefill(256, 256, 64),
];
pub const HOPPER_PREFILL: &[Tiling] =
    &[hopper(64, 64, 3, 128, 3), hopper(128, 128, 2, 128, 3), hopper(192, 128, 2, 128, 2)];
pub const HOPPER_LATENT: &[Tiling] = &[hopper_latent(64, 64, 2)];
/// Here `key_dim` is how many columns are staged at a time: the kernel takes any head size.
pub const GENERAL: &[Tiling] = &[Tiling {
    key_dim: 128,
    value_dim: 256,
    rows: 16,
    keys: 32,
    threads: 128,
    stages: 1,
    shared_bytes: 0,
}];

/// One compiled shape of the linear kernel.
#[derive(Clone, Copy, Debug)]
pub struct ProductTiling {
    /// The weight format's name in `formats.cuh`.
    pub format: &'static str,
    /// Tiles of weight rows in a block.
    pub tiles: usize,
    /// The most tokens in a block.
    pub tokens: usize,
    /// Records of each tile that a warp has in flight.
    pub depth: usize,
    /// Blocks that must fit on a multiprocessor, which caps their registers.
    pub resident: usize,
}

const fn product(
    format: &'static str,
    [tiles, tokens, depth, resident]: [usize; 4],
) -> ProductTiling {
    ProductTiling { format, tiles, tokens, depth, resident }
}

/// Within a format, ordered by tokens and then by tiles.
pub const PRODUCT: &[ProductTiling] = &[
    product("Dense", [1, 8, 2, 3]),
    product("Binary", [2, 8, 2, 3]),
    product("Binary", [2, 16, 2, 2]),
    product("Binary", [2, 32, 2, 1]),
    product("Binary", [4, 32, 2, 1]),
    product("Ternary", [2, 8, 4, 3]),
    product("Ternary", [2, 16, 4, 2]),
    product("Ternary", [2, 32, 2, 2]),
    product("Ternary", [4, 32, 2, 1]),
];

/// One compiled shape of the linear kernel for a batch of tokens.
#[derive(Clone, Copy, Debug)]
pub struct BatchTiling {
    pub format: &'static str,
    pub rows: usize,
    /// Columns in a stage.
    pub columns: usize,
    /// The most tokens.
    pub tokens: usize,
    pub stages: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A format's name, and its bytes for 16 rows of 128 columns.
type Format = (&'static str, usize);
const DENSE: Format = ("Dense", 16 * 128 * 2);
const BINARY: Format = ("Binary", 4 * RECORD_WORDS as usize);
const TERNARY: Format = ("Ternary", 2 * BINARY.1);

const fn batch(
    (format, bytes): Format,
    [rows, columns, tokens, stages, threads]: [usize; 5],
) -> BatchTiling {
    let shared_bytes = stages * (rows / 16 * columns * bytes / 128 + 2 * tokens * columns);
    BatchTiling { format, rows, columns, tokens, stages, threads, shared_bytes }
}

/// Within a format, ordered by tokens. At least two blocks fit a multiprocessor, so that the next
/// layer's can start early.
pub const BATCH: &[BatchTiling] = &[
    batch(DENSE, [64, 128, 32, 4, 128]),
    batch(BINARY, [128, 128, 16, 4, 128]),
    batch(BINARY, [128, 128, 32, 4, 128]),
    batch(BINARY, [128, 128, 64, 3, 128]),
    batch(TERNARY, [128, 128, 16, 4, 128]),
    batch(TERNARY, [128, 128, 32, 4, 128]),
    batch(TERNARY, [128, 128, 64, 3, 128]),
];
