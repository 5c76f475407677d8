//! The constants and parameter structs of routing, and of what surrounds the experts' products.
//!
//! A *pair* is one of a token's choices. Sorting gives each pair a *row*, so that an expert's rows lie
//! together, and cuts those into *tiles*.

use super::header::CType;
use super::linear::LinearParams;
use super::params::{Divisor, Gating, Indices, Numbers, Ptr};

shared_constants! {
    MAX_EXPERTS = 512;
    MAX_CHOICES = 16;
    MAX_EXPERT_GROUPS = 32;
    ROUTE_THREADS = 128;
    SORT_THREADS = 1024;
}

shared_structs! {
    RouteParams {
        logits: Numbers,
        /// Each is one row, and may be absent.
        selection_bias: Numbers,
        expert_scales: Numbers,
        /// u32 and f32, both `[tokens, choices]`.
        chosen: Ptr,
        weights: Ptr,
        tokens: i32,
        experts: i32,
        choices: i32,
        groups: i32,
        chosen_groups: i32,
        sigmoid: u32,
        renormalized: u32,
        scale: f32,
    }

    /// A few tokens' product with the experts that they chose, whose matrices count as one: for each token if they
    /// are packed, and otherwise for all tokens together. Those of the
    /// gate and of up lie one below the other. Those of down lie side by side, each with its own rows of x,
    /// and so the product is the weighted sum too. Of the `RowMap`, only `pitch` and `gating` are used.
    ChosenParams {
        linear: LinearParams,
        chosen: Indices,
        chosen_row_stride: u64,
        weights: Numbers,
        /// With logits here, the GEMV makes the choices itself, and reads none of the three above.
        router: RouteParams,
        /// An expert's tiles of rows, or with `sums`, its steps of columns.
        each: Divisor,
        choices: i32,
        experts: u32,
        /// How long the rings wait to fill, if they may before the previous kernel has ended.
        yield_ns: u32,
        /// Whether this is down's product. Only that takes the rest, which are as in `CombineParams`.
        sums: u32,
        bias: Numbers,
        shared: Numbers,
        shared_gate: Numbers,
        residual: Numbers,
    }

    /// What sorting makes.
    Sorted {
        /// An expert, a first row, a number of rows and a spare word for each. The last are empty.
        tiles: Ptr,
        /// A token and an expert for each row. Rows that no pair has come last, and have all bits set.
        sources: Ptr,
        /// Each pair's row, or all bits set if its expert is out of range.
        rows: Ptr,
    }

    SortParams {
        sorted: Sorted,
        chosen: Indices,
        chosen_row_stride: u64,
        choices: Divisor,
        pairs: i32,
        experts: i32,
        tiles: i32,
        tile_rows: i32,
    }

    /// A thread for each pack of a result.
    PackGrid {
        packs: u64,
        packs_per_row: Divisor,
    }

    GatherRowsParams {
        grid: PackGrid,
        sorted: Sorted,
        x: Numbers,
        /// If present, u32 `[experts, columns]`: the column of x that each of an expert's takes.
        orders: Ptr,
        out: Ptr,
        columns: i32,
        choices: i32,
        /// Whether x has a row for each token. If not, it is sorted already.
        by_token: u32,
    }

    ExpertGateParams {
        grid: PackGrid,
        sorted: Sorted,
        /// The gate's and up's.
        products: [Numbers; 2],
        gating: Gating,
        out: Ptr,
        activation: u32,
    }

    CombineParams {
        grid: PackGrid,
        sorted: Sorted,
        products: Numbers,
        weights: Numbers,
        /// These may be absent.
        bias: Numbers,
        shared: Numbers,
        shared_gate: Numbers,
        residual: Numbers,
        out: Ptr,
        choices: i32,
    }
}
