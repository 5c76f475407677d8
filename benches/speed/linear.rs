//! Linear layers on the matrix shapes of 8B models, beside cuBLAS on the same shape in bf16.

use crate::bench::{Bench, OURS, Work, random_weight};
use anyhow::Result;
use candle_core::{DType, Module};
use candle_fused::{Linear, lowbit::Format};

const SHAPES: [[usize; 2]; 5] =
    [[6144, 4096], [4096, 4096], [12288, 4096], [4096, 12288], [151_669, 4096]];
const FORMATS: [(&str, Option<Format>); 3] =
    [("dense", None), ("Q1_0", Some(Format::Q1_0)), ("Q2_0", Some(Format::Q2_0))];

pub fn run(bench: &Bench) -> Result<()> {
    let (dtype, shapes, token_counts, peer): (_, &[_], &[usize], _) = match bench.device.is_cuda() {
        true => (DType::BF16, &SHAPES, &[1, 8, 32, 2048], "cuBLAS"),
        false => (DType::F32, &[[1536, 512], SHAPES[1]], &[1, 4], "candle"),
    };
    for &shape @ [rows, columns] in shapes {
        let name = |format, tokens| format!("linear {format} {rows}x{columns}, {tokens} tokens");
        for (label, format) in FORMATS {
            if !token_counts.iter().any(|tokens| bench.wants(&name(label, tokens))) {
                continue;
            }
            let first = random_weight(format, shape, dtype, &bench.device)?;
            let copy = |_| random_weight(format, shape, dtype, &bench.device);
            let weights = (0..bench.copies(first.bytes())).map(copy).collect::<Result<Vec<_>>>()?;
            let layers: Vec<_> =
                weights.iter().cloned().map(|weight| Linear::new(weight, None)).collect();
            for tokens in token_counts.iter().filter(|tokens| bench.wants(&name(label, tokens))) {
                let (name, x) = (name(label, tokens), bench.random((*tokens, columns), dtype)?);
                let work = if *tokens > 32 {
                    Work::Flops(2 * tokens * rows * columns)
                } else {
                    Work::Read(first.bytes())
                };
                bench.time(&name, OURS, work, |i| layers[i % layers.len()].forward(&x))?;
                if format.is_none() {
                    bench.time(&name, peer, work, |i| {
                        x.matmul(&weights[i % weights.len()].dequantize(dtype)?.t()?)
                    })?;
                }
            }
        }
    }
    Ok(())
}
