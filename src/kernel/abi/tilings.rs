//! The shapes in which the attention kernels are compiled.

use super::params::{FEW_TOKENS, LATENT_TEAM_WARPS, TWO_QUERY_TILES_DIM};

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

impl Tiling {
    /// The widest V that it takes. Past 256 columns the result outgrows the registers, so each block
    /// makes a slice of it.
    pub const fn widest_values(&self) -> u32 {
        if self.key_dim == 512 { 512 } else { self.value_dim }
    }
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
    let new_rows = tile_bytes(2 * FEW_TOKENS, dim);
    Tiling { shared_bytes: tiling.shared_bytes + new_rows, ..tiling }
}

const fn ordered(dim: u32, keys: u32, stages: u32) -> Tiling {
    // Beside Q and the ring are a tile's scores.
    let shared_bytes = tile_bytes(16 + stages * keys, dim) + 16 * keys * 4;
    Tiling { key_dim: dim, value_dim: dim, rows: 16, keys, threads: 128, stages, shared_bytes }
}

const fn latent(teams: u32, stages: u32) -> Tiling {
    let (rows, keys, warps) = (16, 16 * teams, LATENT_TEAM_WARPS * teams);
    // Beside the keys, each warp has two tiles of partial scores.
    let shared_bytes = stages * tile_bytes(keys, 576) + warps * 2 * rows * 16 * 4;
    Tiling { key_dim: 576, value_dim: 512, rows, keys, threads: 32 * warps, stages, shared_bytes }
}

const fn prefill(key_dim: u32, value_dim: u32, rows: u32, keys: u32) -> Tiling {
    let shared_bytes = tile_bytes(rows + keys, key_dim) + tile_bytes(keys, value_dim);
    Tiling { key_dim, value_dim, rows, keys, threads: 128, stages: 1, shared_bytes }
}

/// Room for barriers and other bookkeeping beside a Hopper kernel's tiles.
const HOPPER_CONTROL_BYTES: u32 = 2048;

const fn hopper(key_dim: u32, value_dim: u32, consumers: u32, keys: u32, stages: u32) -> Tiling {
    let (rows, threads) = (64 * consumers, 128 * (consumers + 1));
    let stage = tile_bytes(keys, key_dim) + tile_bytes(keys, value_dim);
    let query_stages = if key_dim <= TWO_QUERY_TILES_DIM { 2 } else { 1 };
    let shared_bytes =
        query_stages * tile_bytes(rows, key_dim) + stages * stage + HOPPER_CONTROL_BYTES;
    Tiling { key_dim, value_dim, rows, keys, threads, stages, shared_bytes }
}

const fn hopper_latent(rows: u32, keys: u32, stages: u32) -> Tiling {
    // Beside Q and K are the probabilities that one warpgroup hands to the other.
    let shared_bytes = tile_bytes(rows + stages * keys, 576) + 128 * keys + HOPPER_CONTROL_BYTES;
    Tiling { key_dim: 576, value_dim: 512, rows, keys, threads: 384, stages, shared_bytes }
}

// Each list is ordered by width, and the first tiling that fits the heads and the GPU is taken. Up
// to 512 columns there is always one within the 99 KiB of shared memory that sm_86 gives a block.
pub const DECODE: &[Tiling] = &[
    decode(64, 64, 8, 5),
    decode(64, 64, 4, 6),
    decode(64, 64, 2, 4),
    decode(96, 96, 4, 3),
    decode(128, 128, 8, 3),
    decode(128, 128, 4, 3),
    decode(128, 128, 4, 2),
    decode(128, 128, 2, 2),
    decode(192, 128, 4, 2),
    decode(256, 256, 2, 2),
    decode(512, 256, 4, 2),
    decode(512, 256, 3, 1),
];
/// On Hopper, each fits a multiprocessor beside a block of the linear kernel before it.
pub const QKV_DECODE: &[Tiling] = &[
    qkv_decode(64, 8, 3),
    qkv_decode(64, 8, 2),
    qkv_decode(64, 2, 4),
    qkv_decode(96, 4, 3),
    qkv_decode(128, 4, 3),
    qkv_decode(128, 4, 2),
    qkv_decode(128, 2, 2),
    qkv_decode(256, 3, 2),
    qkv_decode(256, 2, 2),
];
/// A build has one of these two lists, whose keys are those of its prefill kernel.
pub const ORDERED: &[Tiling] = &[ordered(64, 64, 6), ordered(128, 64, 5), ordered(256, 64, 2)];
pub const HOPPER_ORDERED: &[Tiling] =
    &[ordered(64, 128, 6), ordered(128, 128, 3), ordered(256, 64, 3)];
pub const LATENT: &[Tiling] = &[latent(2, 3), latent(1, 5)];
pub const PREFILL: &[Tiling] = &[
    prefill(32, 32, 128, 64),
    prefill(64, 64, 128, 64),
    prefill(96, 96, 128, 64),
    prefill(128, 128, 128, 64),
    prefill(192, 128, 128, 64),
    prefill(256, 256, 64, 64),
    prefill(512, 256, 64, 16),
];
pub const HOPPER_PREFILL: &[Tiling] = &[
    hopper(32, 32, 3, 128, 4),
    hopper(64, 64, 3, 128, 4),
    hopper(128, 128, 2, 128, 3),
    hopper(192, 128, 2, 128, 2),
    hopper(256, 256, 2, 64, 2),
    hopper(512, 256, 2, 32, 2),
];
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
