//! Products with 4- and 8-bit weights, loaded from files as a user's would be.

use crate::bench::{Bench, OURS, Work};
use anyhow::Result;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Tensor};
use candle_fused::{Linear, Weight, safetensors::Safetensors};
use rand::{RngCore, SeedableRng, rngs::StdRng};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

const SHAPES: [[usize; 2]; 2] = [[4096, 4096], [28672, 4096]];
const TOKENS: [usize; 7] = [1, 2, 8, 16, 64, 256, 4096];

#[derive(Clone, Copy)]
enum Kind {
    Ggml(GgmlDType),
    Awq,
    /// With blocks of 128 x 128, or with a scale for each row.
    Fp8 {
        blocks: bool,
    },
}

const KINDS: [(&str, Kind); 7] = [
    ("Q4_K", Kind::Ggml(GgmlDType::Q4K)),
    ("Q4_0", Kind::Ggml(GgmlDType::Q4_0)),
    ("Q6_K", Kind::Ggml(GgmlDType::Q6K)),
    ("AWQ", Kind::Awq),
    ("Q8_0", Kind::Ggml(GgmlDType::Q8_0)),
    ("FP8 blocks", Kind::Fp8 { blocks: true }),
    ("FP8 rows", Kind::Fp8 { blocks: false }),
];

/// Quantising every weight would take minutes, so a few rows repeat.
pub fn qtensor(dtype: GgmlDType, [rows, columns]: [usize; 2], device: &Device) -> Result<QTensor> {
    let few = Tensor::randn(0f32, (columns as f32).powf(-0.5), (61, columns), &Device::Cpu)?;
    let few = QTensor::quantize(&few, dtype)?.data()?.into_owned();
    let blocks = &few.repeat(rows.div_ceil(61))[..few.len() / 61 * rows];
    Ok(candle_core::quantized::ggml_file::qtensor_from_ggml(
        dtype,
        blocks,
        vec![rows, columns],
        device,
    )?)
}

pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    StdRng::seed_from_u64(0).fill_bytes(&mut bytes);
    bytes
}

/// A folder of these tensors, with that `quantization_config`.
pub fn write_tensors(
    tensors: &[(&str, Dtype, impl AsRef<[usize]>, Vec<u8>)],
    config: &Value,
) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        Ok((name, TensorView::new(*dtype, shape.as_ref().to_vec(), bytes)?))
    });
    let path = folder.path().join("model.safetensors");
    safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, &path)?;
    std::fs::write(
        folder.path().join("config.json"),
        json!({ "quantization_config": config }).to_string(),
    )?;
    Ok(folder)
}

fn write_checkpoint(kind: Kind, [rows, columns]: [usize; 2]) -> Result<tempfile::TempDir> {
    let scales = |name, shape: [usize; 2], scale: f32| {
        (
            name,
            Dtype::F16,
            shape,
            half::f16::from_f32(scale).to_le_bytes().repeat(shape[0] * shape[1]),
        )
    };
    let (groups, words) = (columns / 128, rows / 8);
    let (config, tensors) = match kind {
        Kind::Fp8 { blocks } => {
            // Every exponent but the largest, which has NaN.
            let mut codes = random_bytes(rows * columns);
            codes.iter_mut().filter(|code| **code & 0x78 == 0x78).for_each(|code| *code ^= 0x10);
            let (grid, sizes) = if blocks {
                ([rows / 128, groups], json!([128, 128]))
            } else {
                ([rows, 1], json!(null))
            };
            (
                json!({ "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": sizes }),
                vec![
                    ("weight", Dtype::F8_E4M3, [rows, columns], codes),
                    scales("weight_scale", grid, 2e-4),
                ],
            )
        }
        _ => (
            json!({ "quant_method": "awq", "bits": 4, "group_size": 128 }),
            vec![
                ("qweight", Dtype::I32, [columns, words], random_bytes(4 * columns * words)),
                ("qzeros", Dtype::I32, [groups, words], random_bytes(4 * groups * words)),
                scales("scales", [groups, rows], 2e-3),
            ],
        ),
    };
    write_tensors(&tensors, &config)
}

/// Enough copies that none stays in the L2 cache, and the bytes of one.
fn layers(bench: &Bench, kind: Kind, shape: [usize; 2]) -> Result<(Vec<Linear>, usize)> {
    let load: Box<dyn Fn() -> candle_core::Result<Weight>> = match kind {
        Kind::Ggml(dtype) => {
            let tensor = std::sync::Arc::new(qtensor(dtype, shape, &bench.device)?);
            Box::new(move || Weight::quantized(tensor.clone()))
        }
        _ => {
            let folder = write_checkpoint(kind, shape)?;
            Box::new(move || {
                Safetensors::open(&folder)?.weight("weight", DType::BF16, &bench.device)
            })
        }
    };
    let bytes = load()?.bytes();
    let layers = (0..bench.copies(bytes)).map(|_| load().map(|weight| Linear::new(weight, None)));
    Ok((layers.collect::<candle_core::Result<_>>()?, bytes))
}

fn work(tokens: usize, [rows, columns]: [usize; 2], bytes: usize) -> Work {
    if tokens > 64 { Work::Flops(2 * tokens * rows * columns) } else { Work::Read(bytes) }
}

/// In f32, as `candle_transformers`' quantised models run.
fn beside_candle(bench: &Bench) -> Result<()> {
    let (shape @ [rows, columns], dtype) = (SHAPES[0], GgmlDType::Q4K);
    for tokens in [1, 8, 512] {
        let name = format!("swapped Q4_K {rows}x{columns}, {tokens} tokens");
        if !bench.wants(&name) {
            continue;
        }
        let ((layers, bytes), x) = (
            layers(bench, Kind::Ggml(dtype), shape)?,
            bench.random((tokens, columns), DType::F32)?,
        );
        let stock = layers
            .iter()
            .map(|_| Ok(QMatMul::from_qtensor(qtensor(dtype, shape, &bench.device)?)?));
        let (stock, work) = (stock.collect::<Result<Vec<_>>>()?, work(tokens, shape, bytes));
        bench.time(&name, OURS, work, |i| layers[i % layers.len()].forward(&x))?;
        bench.time(&name, "QMatMul", work, |i| stock[i % stock.len()].forward(&x))?;
    }
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    beside_candle(bench)?;
    for (shape @ [rows, columns], (label, kind)) in
        SHAPES.into_iter().flat_map(|shape| KINDS.map(|kind| (shape, kind)))
    {
        let name = |tokens| format!("quantized {label} {rows}x{columns}, {tokens} tokens");
        let wanted = || TOKENS.into_iter().filter(|&tokens| bench.wants(&name(tokens)));
        if bench.device.is_cpu() || wanted().count() == 0 {
            continue;
        }
        let (layers, bytes) = layers(bench, kind, shape)?;
        for tokens in wanted() {
            let x = bench.random((tokens, columns), DType::BF16)?;
            bench.time(&name(tokens), OURS, work(tokens, shape, bytes), |i| {
                layers[i % layers.len()].forward(&x)
            })?;
        }
    }
    Ok(())
}
