//! The block formats, against their worked examples.

use crate::support::*;
use candle_fused::{Linear, lowbit::Format};

pub const FORMATS: [Format; 6] = [
    Format::Q1_0,
    Format::Q2_0,
    Format::Q2_0_G128,
    Format::PQ2_0,
    Format::TQ2_0_G128,
    Format::TQ2_0,
];
const HALF: [u8; 2] = [0x00, 0x38];

/// One block as each path reads it: unpacked, and multiplied by unit vectors.
fn decode(format: Format, parts: &[&[u8]], device: &Device) -> Result<Vec<f64>> {
    let count = format.block_weights();
    let weight = format.load(&parts.concat(), [1, count], device)?;
    let unpacked = values(&weight.dequantize(DType::F32)?)?;
    for dtype in DTYPES {
        let units = Tensor::eye(count, DType::F32, CPU)?.to_dtype(dtype)?.to_device(device)?;
        let layer = Linear::new(weight.clone(), None);
        let products =
            (0..count).step_by(4).map(|first| layer.forward(&units.narrow(0, first, 4)?));
        assert_eq!(
            values(&Tensor::cat(&products.collect::<candle_core::Result<Vec<_>>>()?, 0)?)?,
            unpacked
        );
    }
    Ok(unpacked)
}

fn sparse(len: usize, rest: f64, entries: &[(usize, f64)]) -> Vec<f64> {
    (0..len)
        .map(|i| entries.iter().find(|entry| entry.0 == i).map_or(rest, |entry| entry.1))
        .collect()
}

on_each_device! {
    fn the_worked_examples_decode(device) {
        let got = decode(Format::Q1_0, &[&HALF, &[0x0d], &[0; 14], &[0x80]], device)?;
        assert_eq!(got, sparse(128, -0.5, &[(0, 0.5), (2, 0.5), (3, 0.5), (127, 0.5)]));
        let got = decode(Format::Q2_0, &[&HALF, &[0xe4], &[0x55; 14], &[0x95]], device)?;
        assert_eq!(got, sparse(64, 0., &[(0, -0.5), (2, 0.5), (3, 1.), (63, 0.5)]));
        for format in [Format::Q2_0_G128, Format::PQ2_0] {
            let got = decode(format, &[&HALF, &[0xe4], &[0x55; 30], &[0x95]], device)?;
            assert_eq!(got, sparse(128, 0., &[(0, -0.5), (2, 0.5), (3, 1.), (127, 0.5)]));
        }
        let got = decode(Format::TQ2_0_G128, &[&[0xe4], &[0x55; 30], &[0x95], &HALF], device)?;
        assert_eq!(got, sparse(128, 0., &[(0, -0.5), (2, 0.5), (127, 0.5)]));
        let got = decode(Format::TQ2_0, &[&[0x24], &[0x55; 63], &HALF], device)?;
        assert_eq!(got, sparse(256, 0., &[(0, -0.5), (64, 0.5), (96, -0.5)]));
    }

    fn weights_that_fit_a_format_survive_it(device) {
        for format in FORMATS {
            let signs = Random::new(1).tensor(&[37, 512], 1., DType::F32)?;
            let units = if format == Format::Q1_0 { signs.sign()? } else { signs.clamp(-1., 1.)?.round()? };
            let scales = (Tensor::arange(1f32, 1. + 37. * 2., CPU)? / 64.)?.reshape((37, 2, 1))?;
            let dense = units.reshape((37, 2, 256))?.broadcast_mul(&scales)?.reshape((37, 512))?;
            assert_eq!(values(&format.quantize(&dense.to_device(device)?)?.dequantize(DType::F32)?)?, values(&dense)?, "{format:?}");
        }
    }
}

#[test]
fn the_worked_examples_encode() -> Result<()> {
    let encode = |format: Format, pattern: [f32; 4]| {
        format.encode(&Tensor::new(&[pattern], CPU)?.repeat((1, format.block_weights() / 4))?)
    };
    assert_eq!(
        encode(Format::Q1_0, [3., -1., 0., -4.])?,
        [&[0x00, 0x40][..], &[0x55; 16]].concat()
    );
    assert_eq!(
        encode(Format::Q2_0, [2., -1., 0.9, -2.])?,
        [&[0x00, 0x40][..], &[0x12; 16]].concat()
    );
    assert_eq!(encode(Format::Q2_0, [0.; 4])?, [&[0, 0][..], &[0x55; 16]].concat());
    Ok(())
}

#[test]
fn a_weight_takes_at_most_a_tenth_more_than_its_blocks() -> Result<()> {
    for format in FORMATS {
        let blocks = vec![0; 4096 * 256 / format.block_weights() * format.block_bytes()];
        assert!(
            10 * format.load(&blocks, [4096, 256], CPU)?.bytes() <= 11 * blocks.len(),
            "{format:?}"
        );
    }
    Ok(())
}

#[test]
fn bad_arguments_are_named() -> Result<()> {
    assert_error(Format::Q1_0.load(&[0; 18], [1, 100], CPU), &["columns is 100", "128"]);
    assert_error(Format::Q1_0.load(&[0; 19], [1, 128], CPU), &["bytes is 19", "18"]);
    assert_error(Format::Q1_0.load(&[], [usize::MAX, 128], CPU), &["bytes is 0"]);
    assert_error(
        Format::Q2_0.encode(&filled(f64::NAN, &[1, 64], DType::F32, CPU)?),
        &["a weight is NaN"],
    );
    Ok(())
}
