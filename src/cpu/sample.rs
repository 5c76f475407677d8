use super::math::{exp, finite_max, sum, vectorized};
use super::rows::Rows;
use crate::inputs::Inputs;
use crate::spec::sample::{SampleCall, Sampling};
use candle_core::{CpuStorage, Result};
use rayon::prelude::*;

/// `weights` are the tempered probabilities, not normalised.
fn draw(logits: &[f32], weights: &[f32], settings: &Sampling) -> usize {
    let mut kept: Vec<usize> = (0..logits.len()).filter(|&token| weights[token] > 0.).collect();
    let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]);
    // The first token by which the weights add up to `share` of them all.
    let reaching = |tokens: &[usize], share: f64| {
        let mut left = share * tokens.iter().map(|&token| f64::from(weights[token])).sum::<f64>();
        let mut rest = tokens.iter().skip_while(|&&token| {
            left -= f64::from(weights[token]);
            left > 0.
        });
        *rest.next().unwrap_or(&tokens[tokens.len() - 1])
    };
    if settings.top_k < kept.len() {
        let last = *kept.clone().select_nth_unstable_by(settings.top_k - 1, likelier).1;
        kept.retain(|&token| logits[token] >= logits[last]);
    }
    if settings.top_p < 1. {
        kept.sort_by(likelier);
        let last = reaching(&kept, settings.top_p.into());
        kept.retain(|&token| logits[token] >= logits[last]);
    }
    reaching(&kept, (f64::from(settings.random_bits()) + 0.5) / 2f64.powi(32))
}

#[inline(always)]
fn choose(logits: &[f32], settings: &Sampling) -> [u32; 2] {
    let (max, mut weights) = (finite_max(logits), vec![0.; logits.len()]);
    weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = exp(logit - max));
    let total = sum(&weights);
    let Some(best) = logits.iter().position(|&logit| logit == max).filter(|_| total >= 1.) else {
        return [0, f32::NAN.to_bits()];
    };
    let mut token = best;
    if !settings.is_greedy() {
        let tempered = |logit: &f32| exp((logit - max) / settings.temperature);
        weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = tempered(logit));
        token = draw(logits, &weights, settings);
    }
    [token as u32, (logits[token] - max - total.ln()).to_bits()]
}

pub fn sample(call: &SampleCall, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
    let (logits, vocab) = (Rows::new(inputs, &call.logits)?, call.logits.dims()[1]);
    let row = |(row, settings)| {
        vectorized(
            #[inline(always)]
            || choose(logits.row(row, &mut vec![0.; vocab]), settings),
        )
    };
    Ok(CpuStorage::U32(call.settings.par_iter().enumerate().flat_map_iter(row).collect()))
}
