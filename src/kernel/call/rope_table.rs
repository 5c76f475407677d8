//! RoPE frequencies, their long-context scalings, and the table of angles made from them.

use super::Check;
use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;
use std::f64::consts::TAU;
use std::ops::Range;

/// Which columns of a head rotate, and how fast.
///
/// By default the leading `dim` columns rotate, and column `i` pairs with `i + dim / 2`. A later
/// scaling replaces an earlier one.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    pub(crate) dim: usize,
    theta: f64,
    scaling: Scaling,
    /// What cosines and sines are multiplied by, beside YaRN's own factor.
    times: f64,
    interleaved: bool,
    trailing: bool,
    /// The columns of each axis, if there are several.
    axis_dims: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    Linear(f64),
    Llama3 { factor: f64, low: f64, high: f64, original_context: usize },
    Yarn(Yarn),
    Divisors(Vec<f64>),
}

/// The parameters of YaRN scaling.
#[derive(Clone, Debug, PartialEq)]
pub struct Yarn {
    factor: f64,
    original_context: usize,
    beta_fast: f64,
    beta_slow: f64,
    attention_factor: Option<f64>,
    truncate: bool,
}

impl Yarn {
    /// Stretches a context of `original_context` tokens `factor` times.
    pub fn new(factor: f64, original_context: usize) -> Self {
        let (beta_fast, beta_slow) = (32., 1.);
        Self {
            factor,
            original_context,
            beta_fast,
            beta_slow,
            attention_factor: None,
            truncate: true,
        }
    }

    /// A pair that turns more than `fast` times in the original context keeps its frequency, and
    /// one that turns less than `slow` times is fully stretched. The defaults are 32 and 1.
    #[must_use]
    pub fn betas(self, fast: f64, slow: f64) -> Self {
        Self { beta_fast: fast, beta_slow: slow, ..self }
    }

    /// What cosines and sines are multiplied by. The default is `1 + 0.1 ln(factor)`.
    #[must_use]
    pub fn attention_factor(self, factor: f64) -> Self {
        Self { attention_factor: Some(factor), ..self }
    }

    /// Whether the blend between the two starts and ends on whole pairs. By default it does.
    #[must_use]
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// How much of the stretch applies to a pair, from 0 to 1.
    fn stretch(&self, pair: usize, dim: usize, theta: f64) -> f64 {
        let pair_turning = |times: f64| {
            dim as f64 * (self.original_context as f64 / (TAU * times)).ln() / (2. * theta.ln())
        };
        let (mut low, mut high) = (pair_turning(self.beta_fast), pair_turning(self.beta_slow));
        if self.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.), high.min(dim as f64 - 1.));
        let width = if high == low { 0.001 } else { high - low };
        ((pair as f64 - low) / width).clamp(0., 1.)
    }
}

impl RopeConfig {
    /// Rotates `dim` columns, pair `i` by `theta^(-2i / dim)` radians a position.
    pub fn new(dim: usize, theta: f64) -> Self {
        Self {
            dim,
            theta,
            scaling: Scaling::Linear(1.),
            times: 1.,
            interleaved: false,
            trailing: false,
            axis_dims: Vec::new(),
        }
    }

    /// Rotates by a position on each of several axes, as Flux and vision towers do. Axis `a` has the next
    /// `dims[a] / 2` pairs, with the frequencies of [`new(dims[a], theta)`](Self::new). See
    /// [`RopeTable::with_axes`].
    pub fn axes(dims: &[usize], theta: f64) -> Self {
        let dim = dims.iter().copied().fold(0, usize::saturating_add);
        Self { axis_dims: dims.into(), ..Self::new(dim, theta) }
    }

    /// Divides every frequency by `factor`.
    #[must_use]
    pub fn linear(self, factor: f64) -> Self {
        Self { scaling: Scaling::Linear(factor), ..self }
    }

    /// Llama 3's scaling, with the arguments named as in its `config.json`.
    #[must_use]
    pub fn llama3(
        self,
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_context: usize,
    ) -> Self {
        let (low, high) = (low_freq_factor, high_freq_factor);
        Self { scaling: Scaling::Llama3 { factor, low, high, original_context }, ..self }
    }

    /// YaRN scaling.
    #[must_use]
    pub fn yarn(self, yarn: Yarn) -> Self {
        Self { scaling: Scaling::Yarn(yarn), ..self }
    }

    /// Divides each pair's frequency by its own number, as GGUF's `rope_freqs` asks.
    #[must_use]
    pub fn divisors(self, divisors: Vec<f64>) -> Self {
        Self { scaling: Scaling::Divisors(divisors), ..self }
    }

    /// Pairs column `2i` with `2i + 1`.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// Rotates the last `dim` columns of a head. Q and K may then differ in head size.
    #[must_use]
    pub fn trailing(self) -> Self {
        Self { trailing: true, ..self }
    }

    #[cfg(feature = "models")]
    pub(crate) fn times(self, times: f64) -> Self {
        Self { times, ..self }
    }

    fn check(&self, check: Check) -> Result<()> {
        let positive =
            |name, x: f64| check.that(x > 0. && x.is_finite(), name, x, "a positive number");
        check.that(
            self.dim > 0 && self.dim.is_multiple_of(2),
            "dim",
            self.dim,
            "a positive even number",
        )?;
        let even = self.axis_dims.iter().all(|&dim| dim > 0 && dim.is_multiple_of(2));
        check.that(even, "the axes' dims", &self.axis_dims, "positive even numbers")?;
        positive("theta", self.theta)?;
        positive("the attention factor", self.times)?;
        match &self.scaling {
            Scaling::Linear(factor) => positive("factor", *factor),
            Scaling::Llama3 { factor, low, high, original_context } => {
                positive("factor", *factor)?;
                positive("low_freq_factor", *low)?;
                positive("original_context", *original_context as f64)?;
                check.that(high >= low, "high_freq_factor", high, format_args!("{low} or more"))
            }
            Scaling::Yarn(yarn) => {
                check.that(self.theta > 1., "theta", self.theta, "more than 1")?;
                positive("factor", yarn.factor)?;
                positive("original_context", yarn.original_context as f64)?;
                positive("beta_fast", yarn.beta_fast)?;
                positive("beta_slow", yarn.beta_slow)?;
                positive("attention_factor", yarn.attention_factor.unwrap_or(1.))
            }
            Scaling::Divisors(divisors) => {
                let (count, pairs) = (divisors.len(), self.dim / 2);
                check.that(count == pairs, "the number of divisors", count, pairs)?;
                divisors.iter().try_for_each(|divisor| positive("a divisor", *divisor))
            }
        }
    }

    /// A pair's axis, its number among that axis's pairs, and that axis's columns.
    fn place(&self, mut pair: usize) -> [usize; 3] {
        for (axis, &dim) in self.axis_dims.iter().enumerate() {
            match pair.checked_sub(dim / 2) {
                Some(later) => pair = later,
                None => return [axis, pair, dim],
            }
        }
        [0, pair, self.dim]
    }

    fn frequency(&self, pair: usize) -> f64 {
        let [_, on_axis, dim] = self.place(pair);
        let plain = self.theta.powf(-2. * on_axis as f64 / dim as f64);
        let blend = |stretch: f64, factor: f64| plain * (1. - stretch + stretch / factor);
        match &self.scaling {
            Scaling::Linear(factor) => plain / factor,
            Scaling::Llama3 { factor, low, high, original_context } => {
                let turns = *original_context as f64 * plain / TAU;
                let stretch = if turns <= *low { 1. } else { (high - turns) / (high - low) };
                blend(stretch.max(0.), *factor)
            }
            Scaling::Yarn(yarn) => blend(yarn.stretch(on_axis, dim, self.theta), yarn.factor),
            Scaling::Divisors(divisors) => plain / divisors[pair],
        }
    }

    fn magnitude(&self) -> f64 {
        match &self.scaling {
            Scaling::Yarn(yarn) => {
                self.times * yarn.attention_factor.unwrap_or(1. + 0.1 * yarn.factor.max(1.).ln())
            }
            _ => self.times,
        }
    }

    /// Writes a position's cosines, and then its sines.
    fn fill(&self, frequencies: &[f64], position: usize, row: &mut [f32]) {
        let magnitude = self.magnitude();
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            (row[pair], row[self.dim / 2 + pair]) =
                ((cos * magnitude) as f32, (sin * magnitude) as f32);
        }
    }

    fn frequencies(&self) -> Vec<f64> {
        (0..self.dim / 2).map(|pair| self.frequency(pair)).collect()
    }
}

/// Cosines and sines for every position, computed in f64 and kept in f32 whatever the model's dtype.
///
/// ```
/// use candle_fused::{RopeConfig, RopeTable};
/// let config = RopeConfig::new(128, 500_000.).llama3(8., 1., 4., 8192);
/// let rope = RopeTable::new(&config, 4096, &candle_core::Device::Cpu)?;
/// assert_eq!(rope.positions(), 4096);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RopeTable {
    /// `[positions, 2, dim / 2]`: cosines, then sines.
    pub(crate) angles: Tensor,
    pub(crate) interleaved: bool,
    trailing: bool,
    pub(crate) axes: Option<PairAxes>,
}

/// The axis whose position turns each pair.
#[derive(Clone, Debug)]
pub(crate) struct PairAxes {
    pub count: usize,
    pub of_pairs: Vec<u32>,
    pub on_device: Tensor,
}

impl RopeTable {
    /// A table for positions `0..positions`, which takes `4 * dim` bytes for each.
    pub fn new(config: &RopeConfig, positions: usize, device: &Device) -> Result<Self> {
        let check = Check("RopeTable::new");
        config.check(check)?;
        check.that(positions > 0, "positions", positions, "at least 1")?;
        let len = check.countable("positions x dim", &[positions, config.dim])?;
        let (frequencies, mut angles) = (config.frequencies(), vec![0f32; len]);
        let rows = angles.par_chunks_mut(config.dim).enumerate();
        rows.for_each(|(position, row)| config.fill(&frequencies, position, row));
        let angles = Tensor::from_vec(angles, (positions, 2, config.dim / 2), device)?;
        let table =
            Self { angles, interleaved: config.interleaved, trailing: config.trailing, axes: None };
        match config.axis_dims.is_empty() {
            true => Ok(table),
            false => {
                table.with_axes(&Vec::from_iter((0..config.dim / 2).map(|i| config.place(i)[0])))
            }
        }
    }

    /// A table of your own `[positions, dim / 2]` angles, in radians. Column `i` of a head pairs with
    /// `i + dim / 2`, or if it is `interleaved`, `2i` with `2i + 1`. Angles in f64 lose the least.
    ///
    /// For angles of each token's own, give a row for each token, and the positions `0..tokens`.
    pub fn from_angles(angles: &Tensor, interleaved: bool) -> Result<Self> {
        let check = Check("RopeTable::from_angles");
        let [positions, pairs] = check.dims("angles", angles, "[positions, dim / 2]")?;
        check.float("angles", angles)?;
        let count = check.countable("positions x dim", &[positions, 2, pairs])?;
        check.that(count > 0, "the angles' shape", [positions, pairs], "at least one of each")?;
        let wide =
            angles.to_dtype(if angles.dtype() == DType::F64 { DType::F64 } else { DType::F32 })?;
        let angles =
            Tensor::stack(&[wide.cos()?, wide.sin()?], 1)?.to_dtype(DType::F32)?.contiguous()?;
        Ok(Self { angles, interleaved, trailing: false, axes: None })
    }

    /// Turns pair `i` by a token's position on axis `of_pairs[i]`, as Qwen's M-RoPE does with time, height
    /// and width. Positions may then be `[axes, tokens]`. Those that are `[tokens]` count for every axis.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// use candle_fused::{RopeConfig, RopeTable, ops::qk_rope};
    /// let rope = RopeTable::new(&RopeConfig::new(4, 1.), 8, &Device::Cpu)?.with_axes(&[0, 1])?;
    /// let x = Tensor::new(&[[[1f32, 1., 0., 0.]]], &Device::Cpu)?;
    /// let (q, _k) = qk_rope(&x, &x, &rope, &Tensor::new(&[[0u32], [3]], &Device::Cpu)?)?;
    /// assert_eq!(q.to_vec3::<f32>()?, [[[1., 3f64.cos() as f32, 0., 3f64.sin() as f32]]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn with_axes(self, of_pairs: &[usize]) -> Result<Self> {
        let (check, pairs) = (Check("RopeTable::with_axes"), self.dim() / 2);
        check.that(of_pairs.len() == pairs, "the number of pairs", of_pairs.len(), pairs)?;
        let last = check.countable("an axis", &[of_pairs.iter().copied().max().unwrap_or(0)])?;
        let of_pairs = Vec::from_iter(of_pairs.iter().map(|&axis| axis as u32));
        let on_device = Tensor::new(&of_pairs[..], self.angles.device())?;
        Ok(Self { axes: Some(PairAxes { count: last + 1, of_pairs, on_device }), ..self })
    }

    /// A table like this one, each of whose rows has its own position and frequencies.
    #[cfg(feature = "models")]
    pub(crate) fn with_rows(&self, rows: &[(usize, RopeConfig)]) -> Result<Self> {
        let mut angles = vec![0f32; rows.len() * self.dim()];
        angles.par_chunks_mut(self.dim()).zip(rows).for_each(|(row, (position, config))| {
            config.fill(&config.frequencies(), *position, row);
        });
        let angles =
            Tensor::from_vec(angles, (rows.len(), 2, self.dim() / 2), self.angles.device())?;
        Ok(Self { angles, ..self.clone() })
    }

    /// How many positions the table covers.
    pub fn positions(&self) -> usize {
        self.angles.dims()[0]
    }

    pub(crate) fn dim(&self) -> usize {
        2 * self.angles.dims()[2]
    }

    /// The rotated columns of a head, which must have at least [`Self::dim`].
    pub(crate) fn columns(&self, head_dim: usize) -> Range<usize> {
        if self.trailing { head_dim - self.dim()..head_dim } else { 0..self.dim() }
    }
}
