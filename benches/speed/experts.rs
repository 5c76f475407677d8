//! Mixtures of experts at real sizes. The router is timed apart, and the experts get random choices.

use crate::bench::{Bench, OURS, Work, random_weight};
use crate::quantized::{qtensor, random_bytes, write_tensors};
use anyhow::Result;
use candle_core::{DType, quantized::GgmlDType};
use candle_fused::experts::{Experts, Router};
use candle_fused::{Weight, checkpoint::Checkpoint, safetensors::Safetensors};
use safetensors::Dtype;
use serde_json::json;

const TOKENS: [usize; 4] = [1, 32, 256, 4096];

struct Shape {
    count: usize,
    choices: usize,
    hidden: usize,
    width: usize,
}

const QWEN: Shape = Shape { count: 128, choices: 8, hidden: 2048, width: 768 };
const GPT_OSS: Shape = Shape { count: 32, choices: 4, hidden: 2880, width: 2880 };

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Dense,
    Q4K,
    Mxfp4,
}

const CASES: [(&str, Shape, Kind); 3] = [
    ("Qwen3-30B-A3B Q4_K", QWEN, Kind::Q4K),
    ("gpt-oss-20B MXFP4", GPT_OSS, Kind::Mxfp4),
    ("Qwen3-30B-A3B bf16", QWEN, Kind::Dense),
];

fn matrices(bench: &Bench, kind: Kind, shape: [usize; 3]) -> Result<Weight> {
    let ([count, rows, columns], device) = (shape, &bench.device);
    match kind {
        Kind::Dense => random_weight(None, [count * rows, columns], DType::BF16, device),
        Kind::Q4K => {
            Ok(Weight::quantized(qtensor(GgmlDType::Q4K, [count * rows, columns], device)?)?)
        }
        Kind::Mxfp4 => {
            let (groups, exponent) = (count * rows * columns / 32, 120);
            let tensors = [
                (
                    "w_blocks",
                    Dtype::U8,
                    vec![count, rows, columns / 32, 16],
                    random_bytes(16 * groups),
                ),
                ("w_scales", Dtype::U8, vec![count, rows, columns / 32], vec![exponent; groups]),
            ];
            let folder = write_tensors(&tensors, &json!({ "quant_method": "mxfp4" }))?;
            Ok(Safetensors::open(&folder)?.matrices("w", shape, DType::BF16, device)?)
        }
    }
}

/// Also returns the bytes of one expert.
fn layer(bench: &Bench, shape: &Shape, kind: Kind) -> Result<(Experts, usize)> {
    let &Shape { count, hidden, width, .. } = shape;
    let [gate, up, down] = [[width, hidden], [width, hidden], [hidden, width]]
        .map(|[rows, columns]| matrices(bench, kind, [count, rows, columns]));
    let (gate, up, down) = (gate?, up?, down?);
    let bytes = (gate.bytes() + up.bytes() + down.bytes()) / count;
    let mut layer = Experts::new(count, gate, up, down)?;
    if kind == Kind::Mxfp4 {
        let [gate, up, down] =
            [width, width, hidden].map(|rows| bench.random((count, rows), DType::BF16));
        layer = layer.with_clamped_swiglu(1.702, 7.).with_biases(gate?, up?, down?);
    }
    Ok((layer, bytes))
}

fn time(bench: &Bench, label: &str, shape: &Shape, kind: Kind) -> Result<()> {
    let name = |tokens| format!("experts {label}, {tokens} tokens");
    let wanted: Vec<_> = TOKENS.into_iter().filter(|&tokens| bench.wants(&name(tokens))).collect();
    if wanted.is_empty() {
        return Ok(());
    }
    let ((layer, bytes), router) =
        (layer(bench, shape, kind)?, Router::softmax(shape.choices).renormalized(true));
    for tokens in wanted {
        // Each call has choices of its own, so that one token's experts don't stay in the L2 cache.
        let route = |_| Ok(router.route(&bench.random((tokens, shape.count), DType::F32)?)?);
        let routings = (0..bench.copies(bytes)).map(route).collect::<Result<Vec<_>>>()?;
        let mut read = 0;
        for routing in &routings {
            let chosen = routing.experts.flatten_all()?.to_vec1::<u32>()?;
            read += bytes * std::collections::HashSet::<u32>::from_iter(chosen).len();
        }
        let flops = 6 * tokens * shape.choices * shape.hidden * shape.width;
        let work =
            if tokens > 256 { Work::Flops(flops) } else { Work::Read(read / routings.len()) };
        let x = bench.random((tokens, shape.hidden), DType::BF16)?;
        bench.time(&name(tokens), OURS, work, |call| {
            layer.forward_routed(&x, &routings[call % routings.len()])
        })?;
    }
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    if bench.device.is_cpu() {
        return Ok(());
    }
    for tokens in TOKENS {
        let name = format!("experts routing 8 of 128, {tokens} tokens");
        if bench.wants(&name) {
            let (router, logits) =
                (Router::softmax(QWEN.choices), bench.random((tokens, QWEN.count), DType::BF16)?);
            bench.time(&name, OURS, Work::Read(2 * logits.elem_count()), |_| {
                Ok(router.route(&logits)?.weights)
            })?;
        }
    }
    CASES.iter().try_for_each(|(label, shape, kind)| time(bench, label, shape, *kind))
}
