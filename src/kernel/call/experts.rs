//! A mixture of experts, with its tokens' choices or their logits.

use super::linear::{ColumnOrder, Matrix};
use super::{
    Check,
    activation::Activation,
    norm::RmsNorm,
    router::{Router, Routing},
};
use crate::kernel::abi::encoding::TILE_ROWS;
use candle_core::{Result, Tensor, bail};
use std::sync::Arc;

/// One matrix for each expert.
#[derive(Clone, Debug)]
pub struct ExpertMatrices {
    /// The rows, or whole tiles, of all of them. Its `rows` are one expert's, and it has no order.
    pub all: Matrix,
    /// Each expert's order of columns, if any expert has one.
    pub orders: Option<Orders>,
    pub count: usize,
    /// If any is a variable, a view of each expert's rows. `all` may be a copy, which misses updates.
    variables: Option<Vec<Tensor>>,
}

#[derive(Clone, Debug)]
pub struct Orders {
    pub each: Vec<Option<Arc<ColumnOrder>>>,
    /// `[experts, columns]`.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub table: Tensor,
}

impl ExpertMatrices {
    /// `matrices` have `count` experts between them, one below the other.
    pub fn new(check: Check, name: &str, matrices: &[Matrix], count: usize) -> Result<Self> {
        let (first, all_rows) =
            (&matrices[0], matrices.iter().map(|matrix| matrix.rows).sum::<usize>());
        let expected = format_args!("a multiple of the {count} experts");
        check.that(
            all_rows.is_multiple_of(count),
            &format!("{name}'s number of rows"),
            all_rows,
            expected,
        )?;
        let (rows, mut orders) = (all_rows / count, Vec::new());
        for matrix in matrices {
            if (matrix.packed, matrix.data.dtype()) != (first.packed, first.data.dtype())
                || !matrix.rows.is_multiple_of(rows)
            {
                return Err(check.error(format_args!(
                    "the experts' {name} matrices differ in type or in size"
                )));
            }
            let apart =
                matrix.packed.is_none() || matrix.rows == rows || rows.is_multiple_of(TILE_ROWS);
            let expected =
                format_args!("a multiple of {TILE_ROWS}, where they were packed together");
            check.that(apart, &format!("each expert's rows of {name}"), rows, expected)?;
            orders.extend(std::iter::repeat_n(matrix.order.clone(), matrix.rows / rows));
        }
        let data = Tensor::cat(&matrices.iter().map(|matrix| &matrix.data).collect::<Vec<_>>(), 0)?
            .contiguous()?;
        let orders = orders.iter().any(Option::is_some).then(|| {
            let columns = |order: &Option<Arc<ColumnOrder>>| match order {
                Some(order) => order.columns.clone(),
                None => (0..first.columns as u32).collect(),
            };
            let table = Tensor::from_iter(orders.iter().flat_map(columns), data.device())?;
            Result::Ok(Orders { table: table.reshape((count, first.columns))?, each: orders })
        });
        let orders = orders.transpose()?;
        let variables = data.track_op().then(|| {
            let each = matrices.iter().map(|matrix| matrix.data.chunk(matrix.rows / rows, 0));
            Result::Ok(each.collect::<Result<Vec<_>>>()?.concat())
        });
        let variables = variables.transpose()?;
        Ok(Self {
            all: Matrix { order: None, ..first.with_rows(data, rows) },
            orders,
            count,
            variables,
        })
    }

    /// From one expert to the next, in `all.data`'s first dimension.
    pub fn pitch(&self) -> usize {
        self.all.data.dims()[0] / self.count
    }

    /// A view of one expert's.
    pub fn of(&self, expert: usize) -> Result<Matrix> {
        let data = match &self.variables {
            Some(each) => each[expert].clone(),
            None => self.all.data.narrow(0, expert * self.pitch(), self.pitch())?,
        };
        let order = self.orders.as_ref().and_then(|orders| orders.each[expert].clone());
        Ok(Matrix { order, ..self.all.with_rows(data, self.all.rows) })
    }

    /// Whether one launch can read both.
    pub fn is_like(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|of| of.orders.as_ref().map(|orders| &orders.each));
        self.all.is_like(&other.all) && own == others
    }
}

/// What an expert does between its products.
#[derive(Clone, Copy, Debug)]
pub enum Gating {
    Plain(Activation),
    Clamped { alpha: f32, limit: f32 },
}

/// The experts' own parameters. Each triple is the gate's, up's and down's.
#[derive(Clone, Debug)]
pub struct Bank {
    pub matrices: [ExpertMatrices; 3],
    /// `[experts, rows]`.
    pub biases: Option<[Tensor; 3]>,
    pub gating: Gating,
    /// Whether one launch can read the gate and up.
    pub alike: bool,
}

impl Bank {
    /// The activation, if a `GatedLinear` can do all of the gating.
    pub fn fused_activation(&self) -> Option<Activation> {
        match self.gating {
            Gating::Plain(activation) if self.alike && self.biases.is_none() => Some(activation),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Choices<'a> {
    Made(&'a Routing),
    /// A router and its logits.
    Open(&'a Router, &'a Tensor),
}

#[cfg(feature = "cuda")]
impl<'a> Choices<'a> {
    pub fn tensors(self) -> Vec<&'a Tensor> {
        match self {
            Self::Made(routing) => vec![&routing.weights, &routing.experts],
            Self::Open(router, logits) => {
                [logits].into_iter().chain(&router.expert_scales).collect()
            }
        }
    }
}

pub struct ExpertsCall<'a> {
    pub check: Check,
    pub bank: &'a Bank,
    /// `[tokens, hidden]`, as are `shared` and `residual`.
    pub x: &'a Tensor,
    /// Whether the kernels for a few tokens apply.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub is_unsorted: bool,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub invariant: bool,
    /// The norm that is still to be applied to `x`. Only the kernels for a few tokens take it.
    pub norm: Option<&'a RmsNorm>,
    pub choices: Choices<'a>,
    /// The shared expert's result, and the `[tokens, 1]` whose sigmoid multiplies it.
    pub shared: Option<Tensor>,
    pub shared_gate: Option<Tensor>,
    pub residual: Option<Tensor>,
}

impl ExpertsCall<'_> {
    /// `[tokens, choices]`.
    pub fn pairs(&self) -> [usize; 2] {
        match self.choices {
            Choices::Made(routing) => [0, 1].map(|dim| routing.experts.dims()[dim]),
            Choices::Open(router, logits) => [logits.dims()[0], router.choices],
        }
    }

    pub fn routing(&self) -> Result<&Routing> {
        match self.choices {
            Choices::Made(routing) => Ok(routing),
            Choices::Open(..) => bail!("internal error: no experts have been chosen"),
        }
    }

    #[cfg(feature = "cuda")]
    pub fn tensors(&self) -> Vec<&Tensor> {
        let matrices = self.bank.matrices.iter().map(|of| &of.all.data);
        let addends = [&self.shared, &self.shared_gate, &self.residual].into_iter().flatten();
        matrices
            .chain(self.bank.biases.iter().flatten())
            .chain(addends)
            .chain(self.norm.map(RmsNorm::weight))
            .chain(self.choices.tensors())
            .chain([self.x])
            .collect()
    }
}
