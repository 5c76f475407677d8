use super::quantized;
use crate::spec::Check;
use crate::spec::linear::{Matrix, Selection, UnpackCall};
use crate::spec::tiles::TILE_ROWS;
use crate::{dispatch, ops::kernel};
use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Result, Tensor};
use std::sync::Arc;

kernel!(UnpackCall<'_>, linear::unpack, |call| [&call.matrix.data].into_iter().chain(call.ids()));

/// A `[rows, columns]` matrix for a linear layer or an embedding: dense,
/// [1-bit or ternary](crate::lowbit), or in one of candle's quantised types. Clones share its memory.
#[derive(Clone, Debug)]
pub struct Weight(pub(super) Kind);

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Matrix(Matrix),
    Quantized(Arc<QTensor>),
    /// Weights of different kinds, one below the other.
    Stacked(Vec<Weight>),
}

const CHECK: Check = Check("Weight");

fn check_size(rows: usize, columns: usize) -> Result<()> {
    CHECK.that(
        rows > 0 && columns > 0,
        "the shape",
        [rows, columns],
        "at least one row and column",
    )?;
    CHECK.countable("a dimension", &[rows.max(columns)]).map(drop)
}

impl Weight {
    /// A dense weight, which must have the dtype of the activations that it multiplies. Don't change
    /// the tensor in place afterwards.
    pub fn dense(tensor: Tensor) -> Result<Self> {
        let [rows, columns] = CHECK.dims("the tensor", &tensor, "[rows, columns]")?;
        CHECK.float("the tensor", &tensor)?;
        Self::from_matrix(Matrix::new(tensor, None, [rows, columns]))
    }

    /// A weight that candle's own quantised kernels multiply. Nothing is fused with those.
    pub fn quantized(tensor: QTensor) -> Result<Self> {
        let (rows, columns) = tensor.shape().dims2()?;
        check_size(rows, columns)?;
        quantized::prepare(&tensor)?;
        Ok(Self(Kind::Quantized(Arc::new(tensor))))
    }

    pub(crate) fn from_matrix(matrix: Matrix) -> Result<Self> {
        check_size(matrix.rows, matrix.columns)?;
        Ok(Self(Kind::Matrix(matrix)))
    }

    /// Puts weights one below the other, so that one product gives Q, K and V. Those of one dense
    /// dtype or one packed kind are copied into one matrix; others stay apart and run in turn.
    pub fn stack(weights: &[Self]) -> Result<Self> {
        let Some((last, above)) = weights.split_last() else {
            return Err(CHECK.error("nothing to stack"));
        };
        let columns = last.shape()[1];
        for weight in above {
            CHECK.that(
                weight.shape()[1] == columns,
                "a shape",
                weight.shape(),
                format_args!("{columns} columns"),
            )?;
            CHECK.that(
                weight.device().same_device(&last.device()),
                "a device",
                weight.device(),
                "one for all",
            )?;
        }
        let matrices: Option<Vec<&Matrix>> = weights.iter().map(Self::matrix).collect();
        let mergeable = matrices.filter(|all| {
            let whole_tiles = |m: &&Matrix| m.packed.is_none() || m.rows.is_multiple_of(TILE_ROWS);
            all.iter().all(|m| (m.packed, m.data.dtype()) == (all[0].packed, all[0].data.dtype()))
                && all[..above.len()].iter().all(whole_tiles)
        });
        let Some(all) = mergeable else { return Ok(Self(Kind::Stacked(weights.to_vec()))) };
        let data =
            Tensor::cat(&all.iter().map(|m| &m.data).collect::<Vec<_>>(), 0)?.contiguous()?;
        Self::from_matrix(Matrix::new(
            data,
            all[0].packed,
            [all.iter().map(|m| m.rows).sum(), columns],
        ))
    }

    /// `[rows, columns]`: outputs, then inputs.
    pub fn shape(&self) -> [usize; 2] {
        match &self.0 {
            Kind::Matrix(matrix) => [matrix.rows, matrix.columns],
            Kind::Quantized(tensor) => [tensor.shape().dims()[0], tensor.shape().dims()[1]],
            Kind::Stacked(parts) => {
                [parts.iter().map(|part| part.shape()[0]).sum(), parts[0].shape()[1]]
            }
        }
    }

    /// The memory that it takes on its device.
    pub fn bytes(&self) -> usize {
        match &self.0 {
            Kind::Matrix(Matrix { data, .. }) => data.elem_count() * data.dtype().size_in_bytes(),
            Kind::Quantized(tensor) => tensor.storage_size_in_bytes(),
            Kind::Stacked(parts) => parts.iter().map(Self::bytes).sum(),
        }
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        match &self.0 {
            Kind::Matrix(matrix) => matrix.data.device().clone(),
            Kind::Quantized(tensor) => tensor.device(),
            Kind::Stacked(parts) => parts[0].device(),
        }
    }

    /// The whole matrix, dense.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        match &self.0 {
            Kind::Matrix(matrix) => unpack(matrix, Selection::Range(0..matrix.rows), dtype),
            Kind::Quantized(tensor) => tensor.dequantize(&tensor.device())?.to_dtype(dtype),
            Kind::Stacked(parts) => Tensor::cat(
                &parts.iter().map(|part| part.dequantize(dtype)).collect::<Result<Vec<_>>>()?,
                0,
            ),
        }
    }

    /// Looks up the rows that a vector of `ids` names, as an embedding does.
    ///
    /// An id out of range is an error on the CPU. On CUDA it gives a row of NaN, or of zeros in one of
    /// candle's quantised types.
    pub fn embed(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        let _span = tracing::trace_span!("embed").entered();
        let check = Check("embed");
        let [count] = check.dims("ids", ids, "[tokens]")?;
        check.countable("the number of ids", &[count])?;
        check.indices("ids", ids, &[count], ids)?;
        check.that(
            ids.device().same_device(&self.device()),
            "the ids' device",
            ids.device(),
            "the weight's",
        )?;
        match &self.0 {
            Kind::Matrix(matrix) => unpack(matrix, Selection::Ids(ids.clone()), dtype),
            Kind::Quantized(tensor) => quantized::embed(tensor, ids)?.to_dtype(dtype),
            Kind::Stacked(_) => {
                Err(check.error("weights of different kinds, stacked, can't be looked up"))
            }
        }
    }

    pub(super) fn matrix(&self) -> Option<&Matrix> {
        if let Kind::Matrix(matrix) = &self.0 { Some(matrix) } else { None }
    }
}

pub(super) fn unpack(matrix: &Matrix, rows: Selection, dtype: DType) -> Result<Tensor> {
    let (check, data) = (Check("embed"), &matrix.data);
    check.that(dtype.is_float(), "the dtype", dtype, "a floating-point one")?;
    let has_kernel = matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
        && !dispatch::needs_reference(&[data]);
    match (rows, matrix.packed) {
        (Selection::Range(range), None) if dtype == data.dtype() || !has_kernel => {
            data.narrow(0, range.start, range.len())?.to_dtype(dtype)
        }
        (Selection::Ids(ids), _) if ids.elem_count() == 0 => {
            Tensor::zeros((0, matrix.columns), dtype, data.device())
        }
        (rows, _) if has_kernel => {
            let call = UnpackCall { check, matrix, rows, dtype };
            dispatch::run_kernel(&call, data, &call.shape())
        }
        (rows, None) => {
            let rows = UnpackCall { check, matrix, rows, dtype }
                .checked_rows(crate::reference::read_indices)?;
            let ids = Tensor::from_iter(rows.into_iter().map(|row| row as u32), data.device())?;
            data.contiguous()?.index_select(&ids, 0)?.to_dtype(dtype)
        }
        (rows, Some(_)) if !data.device().is_metal() => {
            unpack(matrix, rows, DType::F32)?.to_dtype(dtype)
        }
        (Selection::Ids(ids), _) => {
            unpack_on_host(matrix, Selection::Ids(ids.to_device(&Device::Cpu)?), dtype)
        }
        (range, _) => unpack_on_host(matrix, range, dtype),
    }
}

/// Tensor math has no bit operations, so Metal borrows the CPU's kernel.
fn unpack_on_host(matrix: &Matrix, rows: Selection, dtype: DType) -> Result<Tensor> {
    let on_host = Matrix { data: matrix.data.to_device(&Device::Cpu)?, ..matrix.clone() };
    unpack(&on_host, rows, dtype)?.to_device(matrix.data.device())
}
