//! Products in which each tile of tokens has its own expert's matrix.

use super::{aligned, int8, launch};
use crate::kernel::abi::Divisor;
use crate::kernel::abi::linear::{LinearParams, RowMap};
use crate::kernel::call::activation::Activation;
use crate::kernel::call::experts::{Bank, ExpertMatrices};
use crate::kernel::call::linear::{Part, Rounding};
use crate::kernel::cuda::experts::{describe_gating, gating_biases};
use crate::kernel::cuda::launch::Queue;
use crate::kernel::cuda::views::{activation_code, dtype_code};
use crate::kernel::dispatch::run_on_cuda;
use crate::kernel::plan::Card;
use crate::kernel::plan::linear::{Kernel, Plan, Product, choose_mapped};
use candle_core::{DType, Result, Tensor};

/// The words that a [`RowMap`] points to. No tile reaches past the sorted rows or names an expert that isn't there, and no
/// source of a row in a tile lies outside x.
#[derive(Clone, Copy)]
pub struct MapOfRows<'a> {
    /// Four for each tile.
    pub tiles: &'a Tensor,
    /// Two for each sorted row, unless x is sorted itself.
    pub sources: Option<&'a Tensor>,
}

pub struct MappedProduct<'a> {
    pub matrices: &'a ExpertMatrices,
    /// If `matrices` are its gate, and the product takes in its up and its gating too.
    gated: Option<&'a Bank>,
    plan: Plan,
    dtype: DType,
    /// Whether the kernel can find each token's row of x through the map. The general ones and those that use TMA can't.
    pub gathers: bool,
}

impl<'a> MappedProduct<'a> {
    /// For `rows` rows of `dtype` in all.
    pub fn new(
        matrices: &'a ExpertMatrices,
        gated: Option<&'a Bank>,
        (rows, dtype): (usize, DType),
        is_invariant: bool,
        card: &Card,
    ) -> Self {
        let (all, both) =
            (&matrices.all, [matrices].into_iter().chain(gated.map(|bank| &bank.matrices[1])));
        let readable = all.packed.is_some() || aligned(dtype, both.clone().map(|of| &of.all.data));
        let product = Product {
            tokens: rows.div_ceil(matrices.count),
            rows: all.rows,
            columns: all.columns,
            matrices: both.count(),
            encoding: all.packed,
            half: dtype != DType::F32 && readable,
            normed: false,
        };
        let may_round = all.rounding == Rounding::Coarse && !is_invariant;
        let plan = choose_mapped(&product, may_round, card);
        let gathers =
            plan.kernel != Kernel::General && !plan.has_tokens_by_tma(all.packed.is_some(), card);
        Self { matrices, gated, plan, dtype, gathers }
    }

    /// The most rows that a tile may have.
    pub fn tile_rows(&self) -> usize {
        self.plan.block_tokens
    }

    /// The kernel reads rows of this dtype, padded with zeros to whole packs.
    pub fn input_dtype(&self) -> DType {
        if self.plan.kernel == Kernel::General { DType::F32 } else { self.dtype }
    }

    /// The result is sorted. Rows in no tile are left unwritten.
    pub fn run(&self, x: &Tensor, map @ MapOfRows { tiles, sources }: MapOfRows) -> Result<Tensor> {
        let (matrix, up) = (&self.matrices.all, self.gated.map(|bank| &bank.matrices[1].all));
        let rounded_x =
            (self.plan.kernel == Kernel::Int8).then(|| int8::rounded(x, matrix.columns, Some(map)));
        let part = Part { matrix, up, x: x.clone(), rounded_x: rounded_x.transpose()? };
        let tokens = sources.map_or(part.tokens(), |sources| sources.elem_count() / 2);
        let own = part
            .matrices()
            .map(|matrix| &matrix.data)
            .chain([&part.x, tiles])
            .chain(sources)
            .chain(&part.rounded_x);
        let tensors = Vec::from_iter(own.chain(self.gated.into_iter().flat_map(gating_biases)));
        run_on_cuda(&tensors, (tokens, matrix.rows), |inputs| {
            let queue = Queue::new(inputs, tiles)?;
            let mut result = queue.allocate(self.dtype, tokens * matrix.rows)?;
            let mut launcher = queue.launcher(inputs);
            let (gating, activation) = match self.gated {
                Some(bank) => describe_gating(&mut launcher, bank)?,
                None => (Default::default(), activation_code(Activation::Sum)),
            };
            let common = LinearParams {
                out: launcher.output(&mut result)?,
                out_stride: (matrix.rows * self.dtype.size_in_bytes()) as u64,
                tokens: tokens as i32,
                activation,
                dtype: dtype_code(self.dtype),
                map: RowMap {
                    tiles: launcher.read(tiles)?,
                    sources: sources.map_or(Ok(0), |sources| launcher.read(sources))?,
                    blocks_per_tile: Divisor::new(self.plan.blocks),
                    pitch: self.matrices.pitch() as u32,
                    gating,
                },
                ..LinearParams::default()
            };
            let blocks = self.plan.blocks * tiles.elem_count() / 4;
            launch(&mut launcher, &part, &Plan { blocks, ..self.plan }, common)?;
            drop(launcher);
            Ok(result)
        })
    }
}
