//! Packed weights hold just what their formats define, in little more room.

use crate::support::layer_case::product;
use crate::support::weights::{GGUF_TYPES, Kind, every_kind};
use crate::support::*;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_fused::{Linear, Quantization, Weight, gguf::Gguf};
use std::sync::Arc;

fn relative_error(got: &Tensor, want: &Tensor) -> Result<f64> {
    let size = |x: Tensor| anyhow::Ok(values(&x.sqr()?.mean_all()?)?[0].sqrt());
    Ok(size((exact(got)? - exact(want)?)?)? / size(exact(want)?)?)
}

on_each_device! {
    fn each_kind_dequantizes_bit_for_bit(device) {
        for (kind, columns) in every_kind().into_iter().flat_map(|kind| [1, 290, 577].map(|columns: usize| (kind, columns))) {
            let shape = [40, columns.next_multiple_of(kind.width_unit().unwrap_or(1))];
            let stored = kind.store(&Random::new(1).tensor(&shape, 1., DType::F32)?, 2)?;
            let (weight, ids) = (stored.load(device)?, indices(&[39, 0, 1, 24, 39], DType::U32)?);
            for dtype in DTYPES {
                let want = stored.values.to_dtype(dtype)?;
                poison(device)?;
                assert!(bits(&weight.dequantize(dtype)?)? == bits(&want)?, "{kind:?}, {shape:?}, {dtype:?}");
                let rows = weight.embed(&ids.to_device(device)?, dtype)?;
                assert!(bits(&rows)? == bits(&want.index_select(&ids, 0)?)?, "{kind:?}, {shape:?}, {dtype:?}");
            }
        }
    }

    fn a_file_is_read_in_parts_by_all_threads(device) {
        let mut file = Gguf::open("tests/data/gguf/types.gguf")?;
        for (name, ..) in GGUF_TYPES {
            let want = file.tensor(&format!("{name}.values"), DType::F32, device)?;
            assert!(bits(&file.tensor(name, DType::F32, device)?)? == bits(&want)?, "{name}");
        }
        // Each of these is several parts, and the last is short.
        let dense = Random::new(1).tensor(&[2501, 1024], 1., DType::F32)?;
        for dtype in [GgmlDType::Q8_0, GgmlDType::F16] {
            let (tensor, mut saved) = (QTensor::quantize(&dense, dtype)?, tempfile::NamedTempFile::new()?);
            candle_core::quantized::gguf_file::write(&mut saved, &[], &[("w", &tensor)])?;
            let got = Gguf::open(saved.path())?.weight("w", DType::F32, device)?.dequantize(DType::F32)?;
            assert!(bits(&got)? == bits(&tensor.dequantize(CPU)?)?, "{dtype:?}");
        }
    }

    fn the_smallest_and_largest_powers_of_mxfp4(device) {
        let blocks = [0u8, 1, 2, 254].map(|exponent| [&[exponent][..], &[0x91; 16]].concat()).concat();
        let file = gguf_file::file(&[], &[("w", &[32, 4], 39, 0)], &blocks);
        let got = Gguf::new(std::io::Cursor::new(file))?.tensor("w", DType::F32, device)?;
        let want = [-128, -127, -126, 126].map(|power| [[2f64.powi(power); 16], [-(2f64.powi(power)); 16]].concat());
        assert_eq!(values(&got)?, want.concat());
    }

    fn a_shared_qtensor_of_any_type_takes_any_dtype(device) {
        use GgmlDType::*;
        let dense = Random::new(1).tensor(&[24, 512], 0.05, DType::F32)?;
        for kind in [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K] {
            let want = QTensor::quantize(&dense, kind)?.dequantize(CPU)?;
            let weight = Weight::quantized(Arc::new(QTensor::quantize_onto(&dense, kind, device)?))?;
            assert_eq!(values(&weight.dequantize(DType::F32)?)?, values(&want)?, "{kind:?}");
            for (dtype, tokens) in DTYPES.into_iter().flat_map(|dtype| [1, 8].map(|tokens| (dtype, tokens))) {
                let x = Random::new(2).tensor(&[tokens, 512], 1., dtype)?;
                let got = Linear::new(weight.clone(), None).forward(&x.to_device(device)?)?;
                assert_eq!(got.dtype(), dtype);
                let rounded = if dtype == DType::F32 && device.is_cuda() { DType::BF16 } else { dtype };
                ensure_as_close(&got.to_dtype(rounded)?, &product(&x.to_dtype(rounded)?, &want)?, &product(&exact(&x)?, &want)?)?;
            }
        }
    }

    fn rounding_costs_what_the_bits_allow(device) {
        let cases = [(Quantization::Q8_0, 512, 0.006, 8.5), (Quantization::Q4K, 512, 0.08, 4.625), (Quantization::Q4K, 576, 0.05, 5.5), (Quantization::Fp8, 512, 0.03, 8.25)];
        for (quantization, columns, most_error, bits) in cases {
            let dense = Random::new(1).tensor(&[304, columns], 0.05, DType::BF16)?;
            let weight = quantization.apply(&dense, device)?;
            let error = relative_error(&weight.dequantize(DType::F32)?, &dense)?;
            assert!(error < most_error, "{quantization:?} is off by {error}");
            assert_eq!(8. * weight.bytes() as f64 / dense.elem_count() as f64, bits, "{quantization:?}");
        }
        assert_error(Quantization::Q4K.apply(&filled(1., &[2, 40], DType::F32, CPU)?, device), &["columns is 40", "32"]);
        assert_error(Quantization::Fp8.apply(&filled(f64::NAN, &[2, 40], DType::F32, CPU)?, device), &["a weight is NaN"]);
    }
}

#[test]
fn fp8_rounds_to_the_nearest_code_and_ties_to_the_even_one() -> Result<()> {
    let value = checkpoints::fp8_value;
    let (mut given, mut want) = (vec![-448.], vec![-448.]);
    for code in 0..126 {
        let middle = (value(code) + value(code + 1)) / 2.;
        given.extend([value(code), middle.next_down(), middle, -middle.next_up()]);
        want.extend([value(code), value(code), value(code.next_multiple_of(2)), -value(code + 1)]);
    }
    let weight = Quantization::Fp8.apply(&Tensor::new(vec![given], CPU)?, CPU)?;
    assert_eq!(weight.dequantize(DType::F32)?.to_vec2::<f32>()?, [want]);
    Ok(())
}

#[test]
fn a_weight_takes_little_more_than_its_blocks() -> Result<()> {
    for (name, _, weights, bytes) in GGUF_TYPES {
        let limit = if name.starts_with("IQ") && !name.starts_with("IQ4") { 1.15 } else { 1.06 };
        for columns in [576, 2880, 4096].into_iter().filter(|columns| columns % weights == 0) {
            let stored =
                Kind::Gguf(name).store(&Tensor::zeros((32, columns), DType::F32, CPU)?, 1)?;
            let ratio = stored.load(CPU)?.bytes() as f64 / (32 * columns / weights * bytes) as f64;
            assert!(ratio <= limit, "{name} takes {ratio} times its blocks at {columns} columns");
        }
    }
    Ok(())
}
