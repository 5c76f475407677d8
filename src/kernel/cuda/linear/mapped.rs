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

pub struct MappedProduct<'a> {
    pub matrices: &'a ExpertMatrices,
    /// If `matrices` are its gate, and the product takes in its up and its gating too.
    gated: Option<&'a Bank>,
    plan: Plan,
    dtype: DType,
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
        Self { matrices, gated, plan: choose_mapped(&product, may_round, card), dtype }
    }

    /// The most rows that a tile may have.
    pub fn tile_rows(&self) -> usize {
        self.plan.block_tokens
    }

    /// The kernel reads rows of this dtype, padded with zeros to whole packs.
    pub fn input_dtype(&self) -> DType {
        if self.plan.kernel == Kernel::General { DType::F32 } else { self.dtype }
    }

    /// `tiles` has four words for each, and none reaches outside `x` or names an expert that isn't
    /// there. Rows in no tile are left unwritten.
    pub fn run(&self, x: &Tensor, tiles: &Tensor) -> Result<Tensor> {
        let (matrix, up) = (&self.matrices.all, self.gated.map(|bank| &bank.matrices[1].all));
        let rounded_x = (self.plan.kernel == Kernel::Int8)
            .then(|| int8::rounded(x, matrix.columns, Some(tiles)));
        let (part, tokens) =
            (Part { matrix, up, x: x.clone(), rounded_x: rounded_x.transpose()? }, x.dim(0)?);
        let own = part
            .matrices()
            .map(|matrix| &matrix.data)
            .chain([&part.x, tiles])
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
