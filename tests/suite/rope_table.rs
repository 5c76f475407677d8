//! The frequencies of each scaling, against values worked out from their definitions.

use crate::support::*;
use candle_fused::{RopeConfig, RopeTable, Yarn, ops::qk_rope};

/// Each of the 32 pairs' frequency over the unscaled one, and the table's magnitude.
fn ratios(scale: impl Fn(RopeConfig) -> RopeConfig) -> Result<(Vec<f64>, f64)> {
    let rope = RopeTable::new(&scale(RopeConfig::new(64, 1e4)).interleaved(), 2, CPU)?;
    let unit = Tensor::new(&[[[[1f64, 0.]; 32]]], CPU)?.reshape((1, 1, 64))?;
    let turned = values(&qk_rope(&unit, &unit, &rope, &Tensor::new(&[1u32], CPU)?)?.0)?;
    let ratio = |(i, pair): (usize, &[f64])| pair[1].atan2(pair[0]) * 1e4f64.powf(i as f64 / 32.);
    Ok((turned.chunks(2).enumerate().map(ratio).collect(), turned[0].hypot(turned[1])))
}

#[track_caller]
fn assert_near(got: &[f64], want: &[f64]) {
    assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-5), "{got:?}, expected {want:?}");
}

#[test]
fn linear_and_per_pair_scalings_divide() -> Result<()> {
    assert_near(&ratios(|c| c)?.0, &[1.; 32]);
    assert_near(&ratios(|c| c.linear(4.))?.0, &[0.25; 32]);
    assert_near(
        &ratios(|c| c.divisors((1..=32).map(f64::from).collect()))?.0[..4],
        &[1., 0.5, 1. / 3., 0.25],
    );
    Ok(())
}

#[test]
fn llama3_blends_between_its_two_wavelengths() -> Result<()> {
    // Pair 16 has frequency 0.01, and turns 1024 * 0.01 / 2 pi = 1.62975 times.
    let (ratios, magnitude) = ratios(|c| c.llama3(8., 1., 4., 1024))?;
    let smooth = (1.629_747 - 1.) / 3.;
    assert_near(
        &[ratios[12], ratios[16], ratios[18], magnitude],
        &[1., (1. - smooth) / 8. + smooth, 0.125, 1.],
    );
    Ok(())
}

#[test]
fn yarn_ramps_between_its_two_pairs() -> Result<()> {
    // With 1024 tokens, pair 5.66 turns 32 times and pair 17.70 once.
    let (whole, magnitude) = ratios(|c| c.yarn(Yarn::new(4., 1024)))?;
    assert_near(
        &[whole[5], whole[8], whole[18], magnitude],
        &[1., 1. - 0.75 * 3. / 13., 0.25, 1.138_629],
    );
    let (exact, magnitude) =
        ratios(|c| c.yarn(Yarn::new(4., 1024).truncate(false).attention_factor(2.)))?;
    assert_near(
        &[exact[8], magnitude],
        &[1. - 0.75 * (8. - 5.655_761) / (17.696_961 - 5.655_761), 2.],
    );
    Ok(())
}

#[test]
fn bad_configurations_are_named() {
    let table = |config: RopeConfig, positions| RopeTable::new(&config, positions, CPU);
    let plain = || RopeConfig::new(64, 1e4);
    assert_error(table(RopeConfig::new(63, 1e4), 8), &["dim is 63"]);
    assert_error(table(RopeConfig::new(64, 0.), 8), &["theta is 0"]);
    assert_error(table(plain().linear(f64::NAN), 8), &["factor is NaN"]);
    assert_error(table(plain().llama3(8., 4., 1., 64), 8), &["high_freq_factor"]);
    assert_error(table(plain().yarn(Yarn::new(4., 0)), 8), &["original_context"]);
    assert_error(table(plain().divisors(vec![1.]), 8), &["divisors is 1, expected 32"]);
    assert_error(table(plain(), usize::MAX), &["positions x dim"]);
}
