//! Writes a quantised module `w` as each kind of safetensors checkpoint holds it.

use super::*;
use rand::seq::SliceRandom;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Awq,
    Gptq,
    GptqV2,
    Symmetric,
    Asymmetric,
    Fp8,
    CompressedFp8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Checkpoint {
    pub method: Method,
    pub bits: usize,
    /// The rows and columns that share a scale, or 0 for all.
    pub span: [usize; 2],
    pub scales: DType,
    pub act_order: bool,
}

const fn of(method: Method, bits: usize, span: [usize; 2], scales: DType) -> Checkpoint {
    Checkpoint { method, bits, span, scales, act_order: false }
}

pub const AWQ: Checkpoint = of(Method::Awq, 4, [1, 128], DType::F16);
pub const GPTQ: Checkpoint =
    Checkpoint { act_order: true, ..of(Method::Gptq, 4, [1, 64], DType::F16) };
pub const W4A16: Checkpoint = of(Method::Symmetric, 4, [1, 32], DType::BF16);
pub const FP8_BLOCKS: Checkpoint = of(Method::Fp8, 8, [128, 128], DType::F32);
pub const ALL: [Checkpoint; 11] = [
    AWQ,
    GPTQ,
    of(Method::Gptq, 8, [1, 32], DType::F16),
    of(Method::GptqV2, 4, [1, 0], DType::F16),
    W4A16,
    Checkpoint { act_order: true, ..of(Method::Asymmetric, 4, [1, 128], DType::F32) },
    of(Method::Symmetric, 8, [1, 0], DType::F32),
    of(Method::Asymmetric, 8, [1, 256], DType::BF16),
    FP8_BLOCKS,
    of(Method::Fp8, 8, [0, 0], DType::F32),
    of(Method::CompressedFp8, 8, [1, 0], DType::BF16),
];

/// A folder's content, which a test may spoil before it is written.
pub struct Files {
    pub config: Value,
    pub tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

impl Files {
    pub fn write(&self) -> Result<tempfile::TempDir> {
        let folder = tempfile::tempdir()?;
        let views = self.tensors.iter().map(|(name, (dtype, shape, bytes))| {
            Ok((name, TensorView::new(*dtype, shape.clone(), bytes)?))
        });
        let path = folder.path().join("model.safetensors");
        safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, &path)?;
        let config = json!({ "quantization_config": self.config });
        std::fs::write(folder.path().join("config.json"), config.to_string())?;
        Ok(folder)
    }

    fn put_words(&mut self, part: &str, shape: &[usize], word: impl Fn(usize, usize) -> u32) {
        let width = shape[shape.len() - 1];
        let words = (0..shape.iter().product()).map(|i| word(i / width, i % width));
        let tensor = (Dtype::I32, shape.to_vec(), words.flat_map(u32::to_le_bytes).collect());
        self.tensors.insert(format!("w.{part}"), tensor);
    }

    pub fn put(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let bytes = safetensors::View::data(&tensor).into_owned();
        self.tensors.insert(name.into(), (tensor.dtype().into(), tensor.dims().to_vec(), bytes));
        Ok(())
    }
}

/// E4M3, from its definition.
pub fn fp8_value(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.);
    let size =
        if exponent == 0 { mantissa / 64. } else { (1. + mantissa) * 2f32.powi(exponent - 7) };
    if code < 128 { size } else { -size }
}

impl Checkpoint {
    pub fn is_float(self) -> bool {
        matches!(self.method, Method::Fp8 | Method::CompressedFp8)
    }

    pub fn width_unit(self) -> Option<usize> {
        (!self.is_float()).then_some(32)
    }

    fn config(self) -> Value {
        let Self { method, bits, span, .. } = self;
        let group = if span[1] == 0 { -1 } else { span[1] as i64 };
        let compressed = |format, kind| {
            let strategy = if span[1] == 0 { "channel" } else { "group" };
            let weights = json!({
                "num_bits": bits, "type": kind, "strategy": strategy, "group_size": group,
                "symmetric": method != Method::Asymmetric,
            });
            json!({ "quant_method": "compressed-tensors", "format": format, "config_groups": { "g": { "weights": weights } } })
        };
        match method {
            Method::Awq => {
                json!({ "quant_method": "awq", "bits": bits, "group_size": group, "version": "GEMM" })
            }
            Method::Gptq => json!({ "quant_method": "gptq", "bits": bits, "group_size": group }),
            Method::GptqV2 => {
                json!({ "quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": "gptq_v2" })
            }
            Method::Symmetric | Method::Asymmetric => compressed("pack-quantized", "int"),
            Method::Fp8 => {
                json!({ "quant_method": "fp8", "weight_block_size": (span[0] > 0).then_some(span) })
            }
            Method::CompressedFp8 => compressed("float-quantized", "float"),
        }
    }

    /// Random files, and the weight that they stand for. For integers, 8 must divide the rows.
    pub fn draw(
        self,
        shape @ [rows, columns]: [usize; 2],
        Random(rng): &mut Random,
    ) -> Result<(Files, Tensor)> {
        let Self { method, bits, .. } = self;
        let span = [0, 1].map(|i| if self.span[i] == 0 { shape[i] } else { self.span[i] });
        let ([bands, groups], range) = ([0, 1].map(|i| shape[i].div_ceil(span[i])), 1u32 << bits);
        let mut group_of: Vec<usize> = (0..columns).map(|column| column / span[1]).collect();
        if self.act_order {
            // The same for every seed, as it is for the projections of one input.
            group_of.shuffle(&mut StdRng::seed_from_u64(0));
        }
        let code = |_| {
            Some(rng.random_range(0..range))
                .filter(|code| !self.is_float() || code & 127 != 127)
                .unwrap_or(0)
        };
        let codes: Vec<u32> = (0..rows * columns).map(code).collect();
        let zero =
            |_| if method == Method::Symmetric { range / 2 } else { rng.random_range(0..range) };
        let zeros: Vec<u32> = (0..rows * groups).map(zero).collect();
        let size = if self.is_float() { 5e-4 } else { 0.15 / range as f32 };
        let scales =
            Tensor::from_iter((0..bands * groups).map(|_| size * rng.random_range(0.5..1.5)), CPU)?;
        let scales = scales.to_dtype(self.scales)?.reshape((bands, groups))?;

        let exact_scales = scales.to_dtype(DType::F32)?.to_vec2::<f32>()?;
        let values = (0..rows * columns).map(|i| {
            let (row, group) = (i / columns, group_of[i % columns]);
            let unit = if self.is_float() {
                fp8_value(codes[i] as u8)
            } else {
                codes[i] as f32 - zeros[row * groups + group] as f32
            };
            unit * exact_scales[row / span[0]][group]
        });
        let values = Tensor::from_iter(values, CPU)?.reshape((rows, columns))?;

        let (mut files, each) =
            (Files { config: self.config(), tensors: BTreeMap::new() }, 32 / bits);
        let word = |field: &dyn Fn(usize) -> u32| {
            (0..each).map(|i| (field(i) % range) << (bits * i)).sum()
        };
        let code_word = |row: usize, at: usize| word(&|i| codes[row * columns + at * each + i]);
        let zero_word = |at: usize, group: usize, less| {
            word(&|i| zeros[(at * each + i) * groups + group] + range - less)
        };
        match method {
            Method::Awq => {
                let row = |at: usize, i: usize| 8 * at + [0, 2, 4, 6, 1, 3, 5, 7][i];
                files.put_words("qweight", &[columns, rows / 8], |column, at| {
                    word(&|i| codes[row(at, i) * columns + column])
                });
                files.put_words("qzeros", &[groups, rows / 8], |group, at| {
                    word(&|i| zeros[row(at, i) * groups + group])
                });
                files.put("w.scales", &scales.t()?)?;
            }
            Method::Gptq | Method::GptqV2 => {
                files.put_words("qweight", &[columns / each, rows], |at, row| code_word(row, at));
                files.put_words("qzeros", &[groups, rows / each], |group, at| {
                    zero_word(at, group, (method == Method::Gptq).into())
                });
                files.put_words("g_idx", &[columns], |_, column| group_of[column] as u32);
                files.put("w.scales", &scales.t()?)?;
            }
            Method::Symmetric | Method::Asymmetric => {
                files.put_words("weight_packed", &[rows, columns / each], code_word);
                files.put("w.weight_shape", &Tensor::new(&[rows as i64, columns as i64], CPU)?)?;
                files.put("w.weight_scale", &scales)?;
                if method == Method::Asymmetric {
                    files.put_words("weight_zero_point", &[rows / each, groups], |at, group| {
                        zero_word(at, group, 0)
                    });
                }
                if self.act_order {
                    files
                        .put_words("weight_g_idx", &[columns], |_, column| group_of[column] as u32);
                }
            }
            Method::Fp8 | Method::CompressedFp8 => {
                let codes = codes.iter().map(|&code| code as u8).collect();
                files.tensors.insert("w.weight".into(), (Dtype::F8_E4M3, shape.to_vec(), codes));
                match self.span {
                    [0, 0] => files.put("w.weight_scale", &scales.reshape(())?)?,
                    [1, _] => files.put("w.weight_scale", &scales)?,
                    _ => files.put("w.weight_scale_inv", &scales)?,
                }
            }
        }
        Ok((files, values))
    }
}
