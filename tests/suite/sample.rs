//! Sampling, against the exact distribution.

use crate::support::*;
use candle_fused::{Sampling, Steering, sample, sample_speculative, sample_steered};

/// The definition, by sorting.
fn distribution(logits: &[f64], temperature: f64, top_k: usize, top_p: f64) -> Vec<f64> {
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let (max, kth) = (sorted[0], sorted[top_k.min(logits.len()) - 1]);
    let weight = |logit: f64, least: f64| {
        if logit >= least { ((logit - max) / temperature).exp() } else { 0. }
    };
    let mut left = top_p * logits.iter().map(|&logit| weight(logit, kth)).sum::<f64>();
    let reached = sorted.iter().find(|&&logit| {
        left -= weight(logit, kth);
        left <= 0.
    });
    let least = reached.map_or(kth, |&logit| logit.max(kth));
    let total: f64 = logits.iter().map(|&logit| weight(logit, least)).sum();
    logits.iter().map(|&logit| weight(logit, least) / total).collect()
}

on_each_device! {
    fn greedy_takes_the_first_of_the_largest(device) {
        for (vocab, dtype, view) in [(1, DType::F32, View::Fresh), (2049, DType::F16, View::Transposed), (151_669, DType::BF16, View::Misaligned)] {
            let logits = Random::new(1).tensor(&[3, vocab], 3., DType::F32)?.minimum(7.)?.to_dtype(dtype)?;
            let chosen = sample(&view.place(&logits, device)?, &[Sampling::greedy(); 3])?;
            for (row, chosen) in values(&logits)?.chunks(vocab).zip(chosen) {
                let max = row.iter().copied().fold(f64::MIN, f64::max);
                assert_eq!(Some(chosen.token as usize), row.iter().position(|&logit| logit == max));
                let logprob = -row.iter().map(|logit| (logit - max).exp()).sum::<f64>().ln();
                assert!((f64::from(chosen.logprob) - logprob).abs() < 1e-5);
            }
        }
    }

    fn a_run_ends_with_its_first_wrong_proposal(device) {
        // Each sequence's proposals, and which of them is wrong. There are rows for two blocks.
        let cases = [(0, None), (7, None), (7, Some(0)), (300, Some(290)), (1, Some(0)), (5, Some(2))];
        let rows = cases.iter().map(|case| case.0 + 1).sum();
        let logits = Random::new(2).tensor(&[rows, 99], 2., DType::BF16)?.to_device(device)?;
        for (temperature, steering) in [(0., Steering::new()), (1., Steering::new().top_logprobs(3))] {
            let settings = Vec::from_iter((0..rows).map(|row| Sampling::random(temperature, row as u64)));
            let steering = vec![&steering; rows];
            let mut plain = sample_steered(&logits, &settings, &steering)?.into_iter();
            let (mut proposals, mut wanted) = (Vec::new(), Vec::new());
            for (count, wrong) in cases {
                let own = Vec::from_iter(plain.by_ref().take(count + 1));
                let spoiled = |i: usize| own[i].sample.token + u32::from(wrong == Some(i));
                proposals.push(Vec::from_iter((0..count).map(spoiled)));
                wanted.push(own[..=wrong.unwrap_or(count)].to_vec());
            }
            let proposals = Vec::from_iter(proposals.iter().map(Vec::as_slice));
            assert_eq!(sample_speculative(&logits, &settings, &steering, &proposals)?, wanted);
            assert_error(sample_speculative(&logits, &settings, &steering, &proposals[1..]), &["rows", "each proposal"]);
            assert_error(sample_speculative(&logits, &settings, &steering, &[&[0; 1025]]), &["proposals", "1024"]);
        }
    }

    fn frequencies_follow_the_exact_distribution(device) {
        const DRAWS: usize = 6000;
        let settings = [(1., usize::MAX, 1.), (0.6, usize::MAX, 0.8), (2., 40, 1.), (1.5, 300, 0.7), (50., 5, 1.)];
        for ((temperature, top_k, top_p), dtype) in settings.into_iter().zip(DTYPES.into_iter().cycle()) {
            let logits = Random::new(2).tensor(&[1, 2500], 2., dtype)?;
            let (row, sampling) = (values(&logits)?, Sampling::random(temperature, 9).top_k(top_k).top_p(top_p));
            let draws: Vec<_> = (0..DRAWS as u64).map(|n| sampling.draw(n)).collect();
            let (mut counts, raw) = (vec![0f64; row.len()], distribution(&row, 1., usize::MAX, 1.));
            for chosen in sample(&logits.to_device(device)?.broadcast_as((DRAWS, row.len()))?, &draws)? {
                counts[chosen.token as usize] += 1.;
                assert!((f64::from(chosen.logprob) - raw[chosen.token as usize].ln()).abs() < 1e-4);
            }

            // Pearson's statistic, with the rare tokens pooled, within four deviations of its mean.
            let (mut cells, mut rare) = (Vec::new(), (0., 0.));
            for (count, p) in counts.into_iter().zip(distribution(&row, temperature.into(), top_k, top_p.into())) {
                assert!(p > 0. || count == 0., "a token outside {sampling:?} was drawn");
                match p * DRAWS as f64 {
                    expected @ 10.0.. => cells.push((count, expected)),
                    expected => rare = (rare.0 + count, rare.1 + expected),
                }
            }
            cells.extend((rare.1 > 0.).then_some(rare));
            let statistic: f64 = cells.iter().map(|(count, expected)| (count - expected).powi(2) / expected).sum();
            let freedom = cells.len() as f64 - 1.;
            assert!(freedom >= 4. && statistic < freedom + 4. * (2. * freedom).sqrt(), "{sampling:?}: {statistic} with {freedom}");
        }
    }

    fn a_few_likely_tokens_are_found_wherever_they_lie(device) {
        let sixty = |token: fn(usize) -> usize| Vec::from_iter((0..60).map(token));
        for likely in [sixty(|n| n), sixty(|n| 151_668 - 2500 * n), sixty(|n| 1024 * n + 7)] {
            let mut row = values(&Random::new(3).tensor(&[151_669], 1., DType::F32)?)?;
            likely.iter().zip(0..).for_each(|(&token, n)| row[token] = 20. - f64::from(n) / 64.);
            let logits = Tensor::new(&row[..], CPU)?.to_dtype(DType::F32)?.to_device(device)?.broadcast_as((400, row.len()))?;
            for (top_k, top_p) in [(20, 1.), (usize::MAX, 0.4), (40, 0.5)] {
                let draws = Vec::from_iter((0..400).map(|n| Sampling::random(0.9, 5).top_k(top_k).top_p(top_p).draw(n)));
                let drawn = std::collections::BTreeSet::from_iter(sample(&logits, &draws)?.iter().map(|chosen| chosen.token as usize));
                let wanted = distribution(&row, 0.9, top_k, top_p.into());
                assert!(drawn.into_iter().eq((0..row.len()).filter(|&token| wanted[token] > 0.)), "{top_k} and {top_p}");
            }
        }
    }

    fn a_seed_draws_the_same_in_any_batch(device) {
        let logits = Random::new(3).tensor(&[12, 40_000], 2., DType::BF16)?.to_device(device)?;
        let settings: Vec<_> = (0..12).map(|i| Sampling::random(i as f32 / 4., i).top_k(5000).top_p(0.95).draw(i)).collect();
        for (row, together) in sample(&logits, &settings)?.into_iter().enumerate() {
            assert_eq!(sample(&logits.narrow(0, row, 1)?, &settings[row..=row])?, [together]);
        }
    }

    fn extreme_rows(device) {
        let hidden = f32::NEG_INFINITY;
        let rows = [[hidden, -3e38, hidden], [1., 3e38, -3e38], [hidden; 3], [0., f32::NAN, 1.], [0., f32::INFINITY, 1.]];
        for sampling in [Sampling::greedy(), Sampling::random(1e-30, 1), Sampling::random(100., 1).top_k(2).top_p(1e-30)] {
            let chosen = sample(&Tensor::new(&rows, device)?, &[sampling; 5])?;
            assert!(chosen[..2].iter().all(|s| s.token == 1 && s.logprob == 0.), "{chosen:?}");
            assert!(chosen[2..].iter().all(|s| s.token == 0 && s.logprob.is_nan()), "{chosen:?}");
        }
    }

    fn bad_arguments_are_named(device) {
        let logits = filled(0., &[1, 4], DType::F32, device)?;
        assert_error(sample(&logits, &[]), &["settings is 0, expected 1"]);
        assert_error(sample(&logits, &[Sampling::random(-1., 0)]), &["temperature is -1"]);
        assert_error(sample(&logits, &[Sampling::random(1., 0).top_k(0)]), &["top-k is 0"]);
        assert_error(sample(&logits, &[Sampling::random(1., 0).top_p(f32::NAN)]), &["top-p is NaN"]);
        assert_error(sample(&logits.get(0)?, &[Sampling::greedy()]), &["[seqs, vocab]"]);
    }
}
