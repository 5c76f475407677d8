//! Tensors that hold a matrix for each expert: dense, packed by compressed-tensors, or in gpt-oss's MXFP4.
//!
//! MXFP4 stores `NAME_blocks` and `NAME_scales`, and the rows of its `gate_up_proj` alternate. Rows
//! can't be deinterleaved once they are packed, so that tensor goes by the names `gate_proj` and
//! `up_proj`.

use super::{Safetensors, floats, quantized};
use crate::Weight;
use crate::kernel::abi::encoding::BLOCK_COLUMNS;
use crate::nn::weight::formats::ScaleGrid;
use crate::nn::weight::formats::ggml::MXFP4;
use crate::nn::weight::load;
use crate::nn::weight::slice::Target;
use ::safetensors::Dtype;
use candle_core::{DType, Result};

const HALVES: [&str; 2] = ["gate_proj", "up_proj"];
const BOTH: &str = "gate_up_proj";
const PACKED_PARTS: [&str; 5] = ["_packed", "_scale", "_shape", "_zero_point", "_g_idx"];
/// Weights that share a scale.
const GROUP: usize = 32;

impl Safetensors {
    /// What a stored part of a quantised stack stands for.
    pub(crate) fn stack_names(&self, stored: &str) -> Option<Vec<String>> {
        let whole = PACKED_PARTS.iter().find_map(|part| stored.strip_suffix(part));
        let is_stack =
            |name: &&str| self.shape(&format!("{name}_packed")).is_some_and(|s| s.len() == 3);
        if let Some(name) = whole.filter(is_stack) {
            return Some(vec![name.into()]);
        }
        let name = stored.strip_suffix("_blocks").or(stored.strip_suffix("_scales"))?;
        self.shape(&format!("{name}_blocks"))?;
        Some(match name.strip_suffix(BOTH) {
            Some(prefix) => HALVES.map(|half| format!("{prefix}{half}")).into(),
            None => vec![name.into()],
        })
    }

    /// The most columns that share a scale once they are packed, if any do.
    pub(crate) fn widest_group(&self) -> Option<usize> {
        let mxfp4 = self.names().any(|name| name.ends_with("_blocks")).then_some(GROUP);
        let packed = |span: usize| span.min(ScaleGrid::GROUPS[0]);
        self.scheme
            .rules
            .iter()
            .map(|rule| packed(rule.span[1].unwrap_or(usize::MAX)))
            .chain(mxfp4)
            .max()
    }

    pub(crate) fn stack(
        &self,
        name: &str,
        shape: [usize; 3],
        dtype: DType,
        to: Target,
    ) -> Result<Weight> {
        let in_both = |which: usize| {
            Some((format!("{}{BOTH}", name.strip_suffix(HALVES[which])?), [which, 2]))
        };
        let mut sources =
            [in_both(0), in_both(1), Some((name.into(), [0, 1]))].into_iter().flatten();
        if let Some((source, turns)) =
            sources.find(|(source, _)| self.shape(&format!("{source}_blocks")).is_some())
        {
            return self.mxfp4(&source, shape, turns, to);
        }
        if let Some(matrix) = quantized::load_stack(&self.files, &self.scheme, (name, shape), to)? {
            return Ok(Weight::from_matrix(matrix));
        }
        let stored = self.files.get(name)?;
        if stored.shape != shape {
            return Err(stored.bad_shape(format_args!("{shape:?}")));
        }
        load::dense_weight(floats(&stored)?, [shape[0] * shape[1], shape[2]], dtype, to)
    }

    /// Deinterleaves: of every `turns` rows, it takes number `turn`.
    fn mxfp4(
        &self,
        name: &str,
        [count, rows, columns]: [usize; 3],
        [turn, turns]: [usize; 2],
        to: Target,
    ) -> Result<Weight> {
        let (blocks, scales) = (
            self.files.get(&format!("{name}_blocks"))?,
            self.files.get(&format!("{name}_scales"))?,
        );
        let shape = [count, turns * rows, columns / GROUP, GROUP / 2];
        for (stored, shape) in [(&blocks, &shape[..]), (&scales, &shape[..3])] {
            if stored.dtype != Dtype::U8 {
                return Err(stored.bad_dtype("U8"));
            }
            if stored.shape != shape || !columns.is_multiple_of(GROUP) {
                return Err(stored.bad_shape(format_args!("{shape:?}, for {columns} columns")));
            }
        }
        let (scales, groups) = (scales.read()?, columns / GROUP);
        let bytes = (&blocks.bytes, turns * columns / 2);
        let matrix = load::packed(
            MXFP4.encoding,
            [count * rows, columns],
            bytes,
            to,
            |row, bytes, block, out| {
                let first = block * BLOCK_COLUMNS / GROUP;
                for (n, group) in (first..groups).take(BLOCK_COLUMNS / GROUP).enumerate() {
                    // GGUF's block has the first 16 codes in the low halves of its bytes. Here neighbours share one.
                    let pairs = &bytes[(turn * groups + group) * GROUP / 2..][..GROUP / 2];
                    let code = |column: usize| pairs[column / 2] >> (column % 2 * 4) & 15;
                    let in_gguf: [u8; 1 + GROUP / 2] = std::array::from_fn(|at| match at {
                        0 => scales[(turns * row + turn) * groups + group],
                        _ => code(at - 1) | code(at - 1 + GROUP / 2) << 4,
                    });
                    (MXFP4.read)(&in_gguf, n, out);
                }
            },
        );
        matrix.map(Weight::from_matrix)
    }
}
