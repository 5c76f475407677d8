//! Every op that replaces one of candle-nn's, beside it, as an eager model calls it. So the host's time counts.

use crate::bench::{Bench, OURS, Work};
use anyhow::Result;
use candle_core::{DType, Tensor};
use std::time::Instant;

const WIDTH: usize = 768;
const WIDE: usize = 4 * WIDTH;
const HEAD_DIM: usize = 64;

type Op = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor>>;

/// The same code on each crate. An op takes `[1, rows, WIDTH]`.
macro_rules! ops_of {
    ($nn:ident, $p:expr, $contiguous:expr) => {{
        use $nn::{Activation, Embedding, GroupNorm, LayerNorm, Linear, RmsNorm, ops, rotary_emb};
        fn layer(layer: impl candle_core::Module + 'static) -> Op {
            Box::new(move |x| x.apply(&layer))
        }
        let Parameters { row, matrix, transposed, bias, table, ids } = $p;
        let rope = |rope: fn(&_, &_, &_) -> _, is_token_major: bool| -> Op {
            let table = table.clone();
            Box::new(move |x| {
                let heads = match x.is_contiguous() && !is_token_major {
                    true => x.reshape((1, (), x.dim(1)?, HEAD_DIM))?,
                    false => x
                        .unsqueeze(2)?
                        .narrow(3, 0, HEAD_DIM)?
                        .transpose(1, 1 + usize::from(!is_token_major))?,
                };
                rope(&$contiguous(&heads)?, &table, &table)
            })
        };
        let (lookup, ids) = (Embedding::new(matrix.clone(), WIDTH), ids.clone());
        let groups = GroupNorm::new(row.clone(), row.clone(), WIDTH, 32, 1e-5)?;
        let all: [(&str, Op); 16] = [
            ("linear", layer(Linear::new(matrix.clone(), Some(bias.clone())))),
            ("linear, transposed", layer(Linear::new(transposed.clone(), None))),
            ("embedding", Box::new(move |_| ids.apply(&lookup))),
            ("rms_norm", layer(RmsNorm::new(row.clone(), 1e-5))),
            ("layer_norm", layer(LayerNorm::new(row.clone(), row.clone(), 1e-5))),
            (
                "group_norm",
                Box::new(move |x| {
                    if x.is_contiguous() { x.reshape((1, WIDTH, ()))? } else { x.t()? }
                        .apply(&groups)
                }),
            ),
            ("softmax_last_dim", Box::new(|x| ops::softmax_last_dim(&$contiguous(x)?))),
            ("softmax over rows", Box::new(|x| ops::softmax(x, 1))),
            ("silu", Box::new(ops::silu)),
            ("sigmoid", Box::new(ops::sigmoid)),
            ("swiglu", Box::new(ops::swiglu)),
            ("gelu", layer(Activation::Gelu)),
            ("relu", layer(Activation::Relu)),
            ("rope", rope(rotary_emb::rope, false)),
            ("rope_i", rope(rotary_emb::rope_i, false)),
            ("rope_thd", rope(rotary_emb::rope_thd, true)),
        ];
        all
    }};
}

struct Parameters {
    row: Tensor,
    matrix: Tensor,
    transposed: Tensor,
    bias: Tensor,
    table: Tensor,
    ids: Tensor,
}

/// Microseconds a call, from samples of about 5 ms.
fn time(bench: &Bench, op: &Op, x: &Tensor) -> Result<f64> {
    op(x)?;
    let start = Instant::now();
    op(x)?.device().synchronize()?;
    let calls = (5e-3 / start.elapsed().as_secs_f64()).clamp(1., 1000.) as usize;
    Ok(bench.eagerly(|| (0..calls).try_for_each(|_| op(x).map(drop)))? / calls as f64)
}

pub fn run(bench: &Bench) -> Result<()> {
    let many = if bench.device.is_cuda() { 4096 } else { 512 };
    for dtype in [DType::F32, DType::BF16] {
        for (form, rows, is_view) in
            [("one row", 1, false), ("many rows", many, false), ("a view", many, true)]
        {
            let name = |op: &str| format!("drop-in {op}, {form}, {}", dtype.as_str());
            let x = bench
                .random((1, rows, WIDTH * (1 + usize::from(is_view))), dtype)?
                .narrow(2, 0, WIDTH)?;
            let parameters = Parameters {
                row: bench.random(WIDTH, dtype)?,
                matrix: bench.random((WIDE, WIDTH), dtype)?,
                transposed: bench.random((WIDTH, WIDE), dtype)?.t()?,
                bias: bench.random(WIDE, dtype)?,
                table: bench.random((rows, HEAD_DIM / 2), dtype)?,
                ids: Tensor::from_iter((0..rows).map(|at| (at * 7 % WIDE) as u32), &bench.device)?,
            };
            // Some of candle-nn's ops refuse a view, so its user copies that first.
            let ours =
                ops_of!(candle_fused, &parameters, |x: &Tensor| candle_core::Result::Ok(x.clone()));
            let theirs = ops_of!(candle_nn, &parameters, Tensor::contiguous);
            for ((op, ours), (_, theirs)) in
                ours.iter().zip(&theirs).filter(|((op, _), _)| bench.wants(&name(op)))
            {
                bench.report(&name(op), OURS, Work::Tokens(rows), time(bench, ours, &x)?);
                match time(bench, theirs, &x) {
                    Ok(micros) => bench.report(&name(op), "candle-nn", Work::Tokens(rows), micros),
                    Err(error) => eprintln!("{}: candle-nn fails: {error}", name(op)),
                }
            }
        }
    }
    Ok(())
}
