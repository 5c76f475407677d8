//! The GGUF reader, on files written here and on damaged copies of real ones.

use crate::support::gguf_file::{file, string};
use crate::support::*;
use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use candle_fused::{Linear, gguf::Gguf, lowbit::Format};
use rand::Rng;
use std::io::Cursor;

fn open(bytes: &[u8]) -> candle_core::Result<Gguf<Cursor<&[u8]>>> {
    Gguf::new(Cursor::new(bytes))
}

#[test]
fn the_three_layouts_of_type_42_are_told_apart() -> Result<()> {
    let dense = Random::new(1).tensor(&[32, 256], 1., DType::F32)?;
    for format in [Format::Q2_0, Format::Q2_0_G128, Format::TQ2_0_G128] {
        let bytes = file(&[], &[("w", &[256, 32], 42, 0)], &format.encode(&dense)?);
        let mut file = open(&bytes)?;
        assert_eq!((file.type_42(), file.shape("w")), (Some(format), Some(&[32, 256][..])));
        assert_eq!(
            values(&file.tensor("w", DType::F32, CPU)?)?,
            values(&format.quantize(&dense)?.dequantize(DType::F32)?)?
        );
    }
    Ok(())
}

#[test]
fn an_undecided_layout_is_left_to_the_caller() -> Result<()> {
    // Neither a scale of 1/32 nor any code has two neighbouring bits set.
    let bytes = file(
        &[],
        &[("w", &[128, 64], 42, 0)],
        &[&[0x00, 0x28][..], &[0xaa; 32]].concat().repeat(64),
    );
    let mut file = open(&bytes)?;
    assert_error(
        file.weight("w", DType::F32, CPU),
        &["type 42", "Choose Q2_0, Q2_0_G128 or TQ2_0_G128"],
    );
    assert_error(file.set_type_42(Format::Q1_0), &["Q1_0"]);
    file.set_type_42(Format::Q2_0_G128)?;
    assert!(values(&file.tensor("w", DType::F32, CPU)?)?.iter().all(|&w| w == 1. / 32.));
    Ok(())
}

on_each_device! {
    fn the_files_that_candle_writes_load(device) {
        use GgmlDType::*;
        let dense = Random::new(1).tensor(&[8, 256], 1. / 16., DType::F32)?;
        let x = Random::new(2).tensor(&[20, 256], 1., DType::F32)?;
        for dtype in [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K] {
            let (tensor, mut bytes) = (QTensor::quantize(&dense, dtype)?, Cursor::new(Vec::new()));
            gguf_file::write(&mut bytes, &[], &[("w", &tensor)])?;
            let (mut file, want) = (Gguf::new(bytes)?, tensor.dequantize(CPU)?);
            ensure_close(&file.tensor("w", DType::F32, device)?, &want, &want)?;
            let got = Linear::new(file.weight("w", DType::F32, device)?, None).forward(&x.to_device(device)?)?;
            ensure_close(&got, &x.matmul(&want.t()?)?, &exact(&x)?.matmul(&exact(&want)?.t()?)?)?;
        }
    }
}

#[test]
fn each_fault_is_named() {
    let key = |name, parts: &[&[u8]]| vec![[string(name), parts.concat()].concat()];
    let with_key = |name, parts: &[&[u8]]| file(&key(name, parts), &[], &[]);
    let (huge, array) = ((1u64 << 60).to_le_bytes(), [9, 0, 0, 0]);
    let nested = [&array[..], &1u64.to_le_bytes()].concat().repeat(50);
    let good = file(&[], &[("a", &[8], 0, 0)], &[0; 32]);
    let cases: [(Vec<u8>, &str); 17] = [
        (b"PK\x03\x04 a zip archive".to_vec(), "not a GGUF file"),
        (b"GGUF\x01\0\0\0".to_vec(), "version is 1"),
        (good[..30].to_vec(), "truncated"),
        (good[..good.len() - 1].to_vec(), "a passes the end of the file"),
        ([&good[..8], &huge, &good[16..]].concat(), "the number of tensors"),
        ([&good[..16], &huge, &good[24..]].concat(), "the number of keys"),
        (with_key("k", &[&[8, 0, 0, 0], &huge]), "a string's length"),
        (with_key("k", &[&array, &[0; 4], &huge]), "an array's length"),
        (with_key("k", &[&array, &nested]), "nested too deeply"),
        (with_key("k", &[&[13, 0, 0, 0]]), "type is 13"),
        (with_key("general.alignment", &[&[4, 0, 0, 0], &[0; 4]]), "general.alignment"),
        (with_key("prism.hadamard.size", &[&[0; 5]]), "prism.hadamard.size"),
        (file(&[], &[("a", &[16], 0, 0), ("b", &[8], 0, 32)], &[0; 96]), "a overlaps"),
        (file(&[], &[("a", &[8], 0, u64::MAX)], &[0; 32]), "a begins past the end"),
        (file(&[], &[("a", &[100, 2], 41, 0)], &[0; 64]), "not whole blocks"),
        (file(&[], &[("a", &[1 << 40, 1 << 40], 0, 0)], &[0; 32]), "the shape of a"),
        (file(&[], &[("a", &[8], 0, 0), ("a", &[8], 0, 32)], &[0; 64]), "two tensors are named a"),
    ];
    for (bytes, cause) in cases {
        assert_error(open(&bytes), &[cause]);
    }
    assert_error(open(&good).unwrap().tensor("b", DType::F32, CPU), &["the tensor b is missing"]);
    assert_error(
        open(&good).unwrap().weight("a", DType::F32, CPU),
        &["the shape of a is [8]", "matrix"],
    );
}

#[test]
fn a_type_that_we_lack_stops_only_its_own_tensor() -> Result<()> {
    let bytes =
        file(&[], &[("a", &[8], 99, 0), ("b", &[64, 1], 40, 32), ("c", &[8], 0, 96)], &[0; 128]);
    let mut file = open(&bytes)?;
    assert_error(file.tensor("a", DType::F32, CPU), &["a has the unknown or unsupported type 99"]);
    assert_error(file.weight("b", DType::F32, CPU), &["b has", "NVFP4"]);
    assert_eq!(values(&file.tensor("c", DType::F32, CPU)?)?, [0.; 8]);
    Ok(())
}

#[test]
fn mutated_files_load_or_fail_without_a_panic() -> Result<()> {
    let Random(mut rng) = Random::new(1);
    let (mut loaded, mut refused) = (0, 0);
    for name in ["qwen3-q2_0-g128", "llama-q4_0", "qwen3-q1_0"] {
        let original = std::fs::read(format!("tests/data/gguf/{name}.gguf"))?;
        for _ in 0..400 {
            let mut bytes = original.clone();
            for _ in 0..rng.random_range(1..4) {
                bytes[rng.random_range(0..2200)] =
                    [0, 1, 0x80, 0xff, rng.random()][rng.random_range(0..5)];
            }
            if rng.random_ratio(1, 10) {
                bytes.truncate(rng.random_range(0..bytes.len()));
            }
            let outcome = open(&bytes).and_then(|mut file| {
                let names: Vec<String> = file.names().map(str::to_owned).collect();
                names
                    .iter()
                    .skip(rng.random_range(0..8))
                    .step_by(8)
                    .try_for_each(|name| file.tensor(name, DType::F32, CPU).map(drop))
            });
            *(if outcome.is_ok() { &mut loaded } else { &mut refused }) += 1;
        }
    }
    assert!(loaded > 100 && refused > 100, "{loaded} loaded, {refused} refused");
    Ok(())
}
