//! The linear kernels' constants and parameter structs. Strides are in bytes.

use super::header::CType;
use super::params::{Divisor, Gating, Indices, NormWeight, Ptr, Rows, TensorMap};

/// The most tokens in a block of `packed_batch.cuh`, in each shape that it is compiled in.
pub const BATCH_TOKENS: [usize; 5] = [8, 16, NARROW_BATCH as usize, 64, WIDEST_BATCH as usize];
/// The same with a [`RowMap`].
pub const MAPPED_TOKENS: [usize; 3] = [8, NARROW_BATCH as usize, WIDEST_BATCH as usize];

shared_constants! {
    /// See `encoding.rs`.
    TILE_ROWS = 16;
    RECORD_COLUMNS = 64;
    BLOCK_COLUMNS = 256;

    /// In `few.cuh`.
    FEW_THREADS = 256;
    /// A token's step in shared memory, with the padding that spreads tokens over the banks.
    STAGED_ROW_BYTES = 2 * BLOCK_COLUMNS + 16;

    /// In the GEMVs: a step's columns, and the most weight rows of a block.
    VECTOR_STEP = 256;
    VECTOR_ROWS = 256;
    VECTOR_THREADS = 512;
    /// For a dense weight: a warp's ring, and the most warps that share a row.
    VECTOR_RING_BYTES = 4608;
    VECTOR_TEAM_WARPS = 8;

    /// The widest row that `chained.cu` normalises.
    CHAINED_NORM_COLUMNS = 16384;

    /// In `batch.cu`.
    DENSE_BATCH_ROWS = 64;
    DENSE_BATCH_COLUMNS = 128;
    DENSE_BATCH_TOKENS = 32;
    DENSE_BATCH_STAGES = 4;
    /// Its shape for `WIDEST_BATCH` tokens, in stages of 64 columns.
    WIDE_BATCH_ROWS = 128;
    WIDE_BATCH_STAGES = 3;
    /// Tiles of `WIDEST_BATCH` tokens that pass all of a weight's rows before the next ones begin.
    BAND_TILES = 16;

    /// The most stages in a ring of packed weights or of tokens, and the most warps in a block.
    MAX_STAGES = 8;
    MAX_BATCH_WARPS = 16;
    /// The fewest tokens for `wgmma`, and the most warps with which two such blocks have the registers.
    NARROW_BATCH = 32;
    MAX_NARROW_WARPS = 12;
    WIDEST_BATCH = 128;
    WARPGROUP_ROWS = 64;
    /// Up to this many tokens `mma.sync` is faster than `wgmma`, and a block may have several teams.
    MAX_TEAM_TOKENS = 16;
    MAX_TEAMS = 8;
    /// A stage of tokens has as many panels of 64 columns as fit this, up to a block's.
    TOKEN_STAGE_BYTES = 16384;
    /// Stages of tokens where threads copy them.
    COPIED_TOKEN_STAGES = 3;
    /// Floats between one token's sums and the next's, which spreads them over the banks.
    SUMS_PADDING = 4;

    /// In `int8_batch.cu`: its ring of tokens.
    INT8_THREADS = 256;
    INT8_STAGES = 3;
    INT8_STAGE_BYTES = 20480;

    /// In `packed_general.cu`.
    GENERAL_THREADS = 256;
    GENERAL_TOKENS = 8;

    /// In `fp8_operands.cu`: the rows and the columns that share a scale.
    FP8_BLOCK = 128;
    /// The most threads that a token has there, and the packs that each holds.
    FP8_THREADS = 1024;
    FP8_PACKS = 2;
}

shared_structs! {
    /// An `Encoding`, with offsets from the start of a block.
    BlockLayout {
        bytes: u32,
        codes_at: [u32; 4],
        scales_at: [u32; 4],
        offsets_after: u32,
        /// For each run of 16 columns of a record, from its first pair of scales, or of offsets, to
        /// that of the run's group.
        scale_steps: [u32; 4],
        offset_steps: [u32; 4],
        /// Of a pair of scales, and of offsets.
        pair_bytes: [u32; 2],
        /// Each is a `Number`.
        scale: u32,
        offset: u32,
        unit: f32,
        /// The magnitudes of the table's entries.
        table: [u32; 4],
        codebook_at: u32,
        codebook_bytes: u32,
        high_bits: u32,
    }

    /// `norm(x) + residual`, which then takes the place of x.
    NormAdd {
        norm: NormWeight,
        residual: Ptr,
        /// Where it is written too, if anywhere.
        out: Ptr,
    }

    /// Gives each tile of tokens a matrix of its own: its expert's. The weights hold those one below
    /// the other. There is no norm, plain bias or residual then, and `splits` is 1.
    RowMap {
        /// As `Sorted` has them.
        tiles: Ptr,
        /// As `Sorted` has them, if x has a row for each token and not for each pair.
        sources: Ptr,
        /// Blocks that share a tile's weight rows.
        blocks_per_tile: Divisor,
        /// From one expert to the next, in rows of a dense weight or tiles of a packed one.
        pitch: u32,
        gating: Gating,
    }

    LinearParams {
        /// The second, if there is one, is the `up` to the first's gate.
        weights: [Ptr; 2],
        /// From row to row of a dense weight, or from tile to tile of a packed one.
        weight_strides: [u64; 2],
        x: Ptr,
        x_stride: u64,
        out: Ptr,
        out_stride: u64,
        tokens: i32,
        rows: i32,
        columns: i32,
        activation: u32,
        /// Blocks that share the same weight rows by columns. In `vector.cu` and `few.cuh`, warps that
        /// do: a power of two.
        splits: u32,
        /// Whether no kernel that may still run writes the weights, so they may be read early.
        weights_settled: u32,
        /// A stack of mixed types takes several launches, which read the same x and write different
        /// rows. This says that an earlier launch of the stack has already waited for the previous
        /// kernel.
        follows_in_stack: u32,
        /// For packed weights: the most rows of a block, and the stages of its rings.
        block_rows: i32,
        weight_stages: i32,
        /// Unless it is 0, only this many blocks of rows have `block_rows`: see `TileShare::shorten`.
        tall_blocks: i32,
        /// Teams of warps in a block, which share out its columns.
        teams: u32,
        token_stages: i32,
        /// In `few.cuh` and `chained.cu`: where the sums begin in shared memory.
        sums_at: u32,
        /// Tokens in a block, and the output's dtype, where the kernel isn't compiled for them.
        block_tokens: i32,
        dtype: u32,
        layout: BlockLayout,
        norm: NormWeight,
        /// If there is one, the weight's column `i` multiplies x's column `column_order[i]`.
        column_order: Ptr,
        /// Without clusters, where blocks that share rows leave their sums for `join.cu`.
        partial_sums: Ptr,
        /// Both are `[tokens, rows]`, and the bias is the same for every token.
        bias: Rows,
        residual: Rows,
        /// For `packed_vector.cuh`, with up to a step of columns for each warp.
        norm_add: NormAdd,
        map: RowMap,
    }

    BatchParams {
        /// On Hopper: x, in boxes of a block's tokens by 64 columns.
        x_map: TensorMap,
        linear: LinearParams,
    }

    HopperBatchParams {
        /// In boxes of 64 columns, by a block's tokens and by half of its weight rows. Unless the layer
        /// is gated, both halves have the same map.
        x_map: TensorMap,
        weight_maps: [TensorMap; 2],
        linear: LinearParams,
    }

    UnpackParams {
        weight: Ptr,
        weight_stride: u64,
        column_stride: u64,
        /// If absent, the rows from `first_row` on.
        ids: Indices,
        /// The id that gives a row of zeros: the largest of its dtype. If that is 255, the ids are bytes.
        padding_id: u64,
        out: Ptr,
        /// A piece is an element of a dense weight, or a block of a packed one.
        pieces: u64,
        pieces_per_row: Divisor,
        first_row: u32,
        out_rows: u32,
        rows: u32,
        columns: u32,
        weight_dtype: u32,
        dtype: u32,
        layout: BlockLayout,
    }

    /// For the weight, or for x.
    Fp8Params {
        from: Ptr,
        from_stride: u64,
        /// If it is there, x is `activation(from) * up`. It has the same stride.
        up: Ptr,
        codes: Ptr,
        /// From one token's to the next's.
        codes_stride: u64,
        scales: Ptr,
        /// In floats: from one block of the weight's rows to the next, or of x's columns, or else from token to token.
        scale_stride: u64,
        rows: i32,
        columns: i32,
        in_blocks: u32,
        /// Whether x's codes are ordered as a packed weight's are, for `hopper_fp8.cu`.
        in_weights_order: u32,
        activation: u32,
        norm: NormWeight,
        layout: BlockLayout,
    }

    Int8TokensParams {
        x: Ptr,
        x_stride: u64,
        /// Those of a `RowMap`, if there is one.
        tiles: Ptr,
        sources: Ptr,
        out: Ptr,
        /// Of columns.
        blocks: Divisor,
        tokens: i32,
        columns: i32,
    }

    GatherParams {
        x: Rows,
        order: Ptr,
        out: Ptr,
        count: u64,
        width: Divisor,
        dtype: u32,
    }
}
