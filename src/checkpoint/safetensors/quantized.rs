//! Gathers and checks the tensors that stand for one quantised weight.

use super::CHECK;
use super::config::{Method, Rule, Scheme};
use super::files::{Files, Stored};
use crate::kernel::abi::encoding::Number;
use crate::kernel::abi::linear::FP8_BLOCK;
use crate::kernel::call::INDEX_LIMIT;
use crate::kernel::call::linear::{Matrix, Rounding};
use crate::nn::weight::formats::integers::Integers;
use crate::nn::weight::formats::words::{Fields, Sharing};
use crate::nn::weight::formats::{ScaleGrid, fp8};
use crate::nn::weight::slice::Target;
use ::safetensors::Dtype;
use candle_core::{Error, Result};

/// `None` if `name` is stored dense, or not at all.
pub fn load(files: &Files, scheme: &Scheme, name: &str, to: Target) -> Result<Option<Matrix>> {
    let Some(prefix) = name.strip_suffix("weight") else { return Ok(None) };
    let module = Module { files, scheme, prefix, name };
    let integers = match (&scheme.method, files.find(name)) {
        (_, Some(stored)) if stored.float_dtype().is_some() => return Ok(None),
        (Method::Unsupported(what), stored) => {
            let quantized = stored.is_some()
                || files.names().any(|other| other.starts_with(prefix) && !other.ends_with("bias"));
            return if quantized { Err(module.unsupported(what)) } else { Ok(None) };
        }
        (Method::Fp8 | Method::Compressed, Some(stored)) if stored.dtype == Dtype::F8_E4M3 => {
            return module.fp8(&stored, to).map(Some);
        }
        (_, Some(stored)) => return Err(module.unsupported(&format!("the dtype {}", stored.dtype))),
        (Method::Awq, None) => module.awq()?,
        (&Method::Gptq { zeros_less_one }, None) => module.gptq(zeros_less_one.into())?,
        (Method::Compressed, None) => module.compressed()?,
        (Method::Fp8, None) => return Ok(None),
    };
    let matrix = integers.load(CHECK, name, to)?;
    files.reuse(integers.codes.bytes);
    Ok(Some(matrix))
}

/// A stack of matrices that compressed-tensors has packed as `NAME_packed`, with `NAME_scale` beside it.
/// `None` if `name` is stored otherwise.
#[cfg(feature = "models")]
pub fn load_stack(
    files: &Files,
    scheme: &Scheme,
    (name, [count, rows, columns]): (&str, [usize; 3]),
    to: Target,
) -> Result<Option<Matrix>> {
    let module = Module { files, scheme, prefix: name, name };
    let Some(codes) = module.find("_packed") else { return Ok(None) };
    if let Method::Unsupported(what) = &scheme.method {
        return Err(module.unsupported(what));
    }
    let scales = module.get("_scale")?;
    let flattened = |stored: &Stored| match *stored.shape {
        [own_count, own_rows, last] if [own_count, own_rows] == [count, rows] => {
            Ok([count * rows, last])
        }
        _ => Err(stored.bad_shape(format_args!("[{count}, {rows}, ..]"))),
    };
    let (of_codes, of_scales) = (flattened(&codes)?, flattened(&scales)?);
    let tensors = [Stored { shape: &of_codes, ..codes }, Stored { shape: &of_scales, ..scales }];
    let zeros = |words: usize, groups| {
        module.get("_zero_point")?.read_words(&[count, words / count, groups])
    };
    let integers = module.packed_integers(&tensors, columns, zeros)?;
    Integers { groups: module.groups("_g_idx", columns)?, ..integers }
        .load(CHECK, name, to)
        .map(Some)
}

fn numbers<const N: usize, T>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(read).collect()
}

struct Module<'a> {
    files: &'a Files,
    scheme: &'a Scheme,
    /// The module's name, with a dot at its end.
    prefix: &'a str,
    name: &'a str,
}

impl Module<'_> {
    fn unsupported(&self, what: &str) -> Error {
        CHECK.error(format_args!("{} is quantised with {what}, which is not supported", self.name))
    }

    fn find(&self, part: &str) -> Option<Stored<'_>> {
        self.files.find(&format!("{}{part}", self.prefix))
    }

    fn get(&self, part: &str) -> Result<Stored<'_>> {
        self.files.get(&format!("{}{part}", self.prefix))
    }

    /// The config's rules that are of this kind. `fits` says whether a rule's number of bits
    /// matches the tensor.
    fn rules(
        &self,
        float: bool,
        fits: impl Fn(usize) -> bool,
        codes: &Stored,
    ) -> Result<Vec<Rule>> {
        let all =
            || self.scheme.rules.iter().copied().filter(|rule| rule.bits <= 32 && fits(rule.bits));
        let known = |rule: &Rule| rule.float == float && matches!(rule.bits, 4 | 8);
        match (all().filter(known).collect::<Vec<_>>(), all().next()) {
            (rules, _) if !rules.is_empty() => Ok(rules),
            (_, Some(rule)) => Err(self.unsupported(&rule.numbers())),
            _ => Err(codes.bad_shape("one that goes with the config's bits and the other tensors")),
        }
    }

    /// The scales of a weight of this shape, and the first of `rules` that they follow.
    fn scales(
        &self,
        stored: &Stored,
        rules: &[Rule],
        shape: [usize; 2],
        transposed: bool,
    ) -> Result<(ScaleGrid, Rule, usize)> {
        let number = match stored.dtype {
            Dtype::F16 => Number::F16,
            Dtype::BF16 => Number::Bf16,
            Dtype::F32 => Number::F32,
            _ => return Err(stored.bad_dtype("F16, BF16 or F32")),
        };
        let span = |rule: &Rule| [0, 1].map(|i| rule.span[i].unwrap_or(shape[i]));
        let grid = |rule: &Rule| {
            let [rows, groups] = [0, 1].map(|i| shape[i].div_ceil(span(rule)[i]));
            if transposed { [groups, rows] } else { [rows, groups] }
        };
        // Dimensions of one are often left out.
        let sizes =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let Some(rule) = rules.iter().find(|rule| sizes(&grid(rule)) == sizes(stored.shape)) else {
            let (grid, [_, group]) = (grid(&rules[0]), span(&rules[0]));
            return Err(stored.bad_shape(format_args!("{grid:?} for a group size of {group}")));
        };
        let [outer, inner] = grid(rule);
        let (strides, groups) = if transposed { ([1, inner], outer) } else { ([inner, 1], inner) };
        Ok((ScaleGrid { number, bytes: stored.read()?, span: span(rule), strides }, *rule, groups))
    }

    fn groups(&self, part: &str, columns: usize) -> Result<Option<Vec<i32>>> {
        let Some(stored) = self.find(part) else { return Ok(None) };
        let groups = numbers(&stored.read_words(&[columns])?, i32::from_le_bytes);
        // compressed-tensors fills a group index that it doesn't use with -1.
        Ok(groups.iter().any(|&group| group != -1).then_some(groups))
    }

    fn fp8(&self, codes: &Stored, to: Target) -> Result<Matrix> {
        let (shape, rules) = (codes.matrix()?, self.rules(true, |bits| bits == 8, codes)?);
        // Despite its name, `weight_scale_inv` multiplies the codes too.
        let stored = self.find("weight_scale_inv").map_or_else(|| self.get("weight_scale"), Ok)?;
        let (scales, rule, groups) = self.scales(&stored, &rules, shape, false)?;
        let in_blocks = scales.span == [FP8_BLOCK as usize; 2];
        // Only whole blocks stay in step with their scales when weights are stacked.
        let block = FP8_BLOCK as usize;
        let regular = match in_blocks {
            true => {
                shape[0].is_multiple_of(block)
                    && to.slice.is_none_or(|slice| slice.keeps_blocks(block))
            }
            false => groups == 1,
        };
        let rounding = match rule.fp8_activations && regular {
            true => Rounding::Fp8 { in_blocks },
            false => Rounding::Never,
        };
        Ok(Matrix { rounding, ..fp8::load(CHECK, self.name, (&codes.bytes, shape), &scales, to)? })
    }

    /// Every tensor is transposed, and eight rows share a word.
    fn awq(&self) -> Result<Integers> {
        let codes = self.get("qweight")?;
        let ([columns, words], rules) = (codes.matrix()?, self.rules(false, |_| true, &codes)?);
        if rules[0].bits != 4 {
            return Err(self.unsupported(&format!("{}-bit AWQ", rules[0].bits)));
        }
        let shape = [8 * words, columns];
        let (scales, _, groups) = self.scales(&self.get("scales")?, &rules, shape, true)?;
        let fields = |bytes| Fields {
            bytes,
            bits: 4,
            sharing: Sharing::AwqRows,
            strides: [1, words],
            plus: 0,
        };
        Ok(Integers {
            shape,
            codes: fields(self.files.read_codes(&codes)?),
            scales,
            zeros: Some(fields(self.get("qzeros")?.read_words(&[groups, words])?)),
            groups: None,
        })
    }

    /// Every tensor is transposed. Columns share a word of codes, and rows a word of zeros.
    fn gptq(&self, plus: u8) -> Result<Integers> {
        let (codes, zeros) = (self.get("qweight")?, self.get("qzeros")?);
        let ([words, rows], [_, zero_words]) = (codes.matrix()?, zeros.matrix()?);
        let rules = self.rules(false, |bits| (rows * bits).div_ceil(32) == zero_words, &zeros)?;
        let bits = rules[0].bits;
        let shape @ [_, columns] = [rows, words * 32 / bits];
        let (scales, _, groups) = self.scales(&self.get("scales")?, &rules, shape, true)?;
        let (codes, zeros) =
            (self.files.read_codes(&codes)?, zeros.read_words(&[groups, zero_words])?);
        Ok(Integers {
            shape,
            codes: Fields {
                bytes: codes,
                bits,
                sharing: Sharing::Columns,
                strides: [1, rows],
                plus: 0,
            },
            scales,
            // Tools disagree on whether a symmetric weight's zeros are stored less one, and `sym`
            // leaves no doubt about what they are.
            zeros: rules.iter().any(|rule| !rule.symmetric).then_some(Fields {
                bytes: zeros,
                bits,
                sharing: Sharing::Rows,
                strides: [1, zero_words],
                plus,
            }),
            groups: self.groups("g_idx", columns)?,
        })
    }

    fn compressed(&self) -> Result<Integers> {
        let codes = self.get("weight_packed")?;
        self.check_integers(&codes)?;
        let columns = self.stated_columns(codes.matrix()?[0])?;
        let zeros = |words, groups| self.get("weight_zero_point")?.read_words(&[words, groups]);
        let integers = self.packed_integers(&[codes, self.get("weight_scale")?], columns, zeros)?;
        Ok(Integers { groups: self.groups("weight_g_idx", columns)?, ..integers })
    }

    fn check_integers(&self, codes: &Stored) -> Result<()> {
        match codes.dtype {
            Dtype::I32 => Ok(()),
            _ => Err(self.unsupported("4-bit floats (NVFP4 or MXFP4)")),
        }
    }

    /// Columns share a word of codes, and rows a word of zeros. `zeros` reads `[words, groups]` of those.
    fn packed_integers(
        &self,
        [codes, scales]: &[Stored; 2],
        columns: usize,
        zeros: impl Fn(usize, usize) -> Result<Vec<u8>>,
    ) -> Result<Integers> {
        self.check_integers(codes)?;
        let [rows, words] = codes.matrix()?;
        let rules = self.rules(false, |bits| (columns * bits).div_ceil(32) == words, codes)?;
        let (scales, rule, groups) = self.scales(scales, &rules, [rows, columns], false)?;
        let fields = |bytes, sharing, words| Fields {
            bytes,
            bits: rule.bits,
            sharing,
            strides: [words, 1],
            plus: 0,
        };
        let zeros = (!rule.symmetric).then(|| zeros((rows * rule.bits).div_ceil(32), groups));
        Ok(Integers {
            shape: [rows, columns],
            codes: fields(self.files.read_codes(codes)?, Sharing::Columns, words),
            scales,
            zeros: zeros.transpose()?.map(|bytes| fields(bytes, Sharing::Rows, groups)),
            groups: None,
        })
    }

    fn stated_columns(&self, rows: usize) -> Result<usize> {
        let stored = self.get("weight_shape")?;
        let sizes: Vec<i64> = match (stored.dtype, stored.shape) {
            (Dtype::I64, [2]) => numbers(&stored.read()?, i64::from_le_bytes),
            _ => numbers(&stored.read_words(&[2])?, |word| i32::from_le_bytes(word).into()),
        };
        let fits = sizes[0] == rows as i64 && (1..INDEX_LIMIT as i64).contains(&sizes[1]);
        CHECK.that(fits, stored.name, &sizes, format_args!("{rows} rows, and some columns"))?;
        Ok(sizes[1] as usize)
    }
}
