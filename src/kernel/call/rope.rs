//! RoPE from the caller's own tables, in candle-nn's three forms.

use super::Check;
use candle_core::{Result, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub enum RopeForm {
    HalfSplit,
    Interleaved,
    /// Half-split, with tokens before heads.
    TokenMajor,
}

/// `cos` and `sin` are broadcast to one row for each row of `x`.
pub struct RopeCall<'a> {
    pub check: Check,
    pub x: &'a Tensor,
    pub cos: Tensor,
    pub sin: Tensor,
    pub interleaved: bool,
}

impl<'a> RopeCall<'a> {
    pub fn new(form: RopeForm, x: &'a Tensor, cos: &Tensor, sin: &Tensor) -> Result<Self> {
        let (check, head_axis, meaning) = match form {
            RopeForm::HalfSplit => (Check("rope"), 1, "[batch, heads, seq, dim]"),
            RopeForm::Interleaved => (Check("rope_i"), 1, "[batch, heads, seq, dim]"),
            RopeForm::TokenMajor => (Check("rope_thd"), 2, "[batch, seq, heads, dim]"),
        };
        check.float("x", x)?;
        let mut dims: [usize; 4] = check.dims("x", x, meaning)?;
        if dims[3] % 2 == 1 {
            return Err(check.bad_shape("x", x, "an even last dimension"));
        }
        dims[3] /= 2;
        let (batch, seq, pairs) = (dims[0], dims[3 - head_axis], dims[3]);

        let broadcast = |name, table: &Tensor| {
            check.alike(name, table, x)?;
            let used = match *table.dims() {
                [rows, width] if rows >= seq && width == pairs => table.narrow(0, 0, seq)?,
                [count, rows, width] if count == batch && rows >= seq && width == pairs => {
                    table.narrow(1, 0, seq)?
                }
                _ => {
                    let rows = format!("{seq} or more, {pairs}");
                    return Err(check.bad_shape(
                        name,
                        table,
                        format!("[{rows}] or [{batch}, {rows}]"),
                    ));
                }
            };
            // Broadcasting adds leading dimensions by itself.
            match head_axis + used.rank() - 3 {
                0 => used.broadcast_as(&dims),
                axis => used.unsqueeze(axis)?.broadcast_as(&dims),
            }
        };
        let (cos, sin) = (broadcast("cos", cos)?, broadcast("sin", sin)?);
        Ok(Self { check, x, cos, sin, interleaved: form == RopeForm::Interleaved })
    }
}
