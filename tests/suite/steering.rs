//! Steered sampling, against the same rules in f64.

use crate::support::*;
use candle_fused::{Sampling, Steering, sample, sample_steered};
use rand::Rng;
use std::collections::BTreeSet;

/// Three of the CUDA kernel's slices, the last of them short.
const VOCAB: usize = 4500;

on_each_device! {
    fn steered_rows_follow_the_rules(device) {
        let mut random = Random::new(1);
        for (dtype, view) in DTYPES.into_iter().flat_map(|dtype| VIEWS.map(|view| (dtype, view))) {
            let logits = view.place(&random.tensor(&[16, VOCAB], 3., dtype)?, device)?;
            let (raw, rng) = (values(&logits)?, &mut random.0);
            let (mut steerings, mut wanted) = (Vec::new(), Vec::new());
            // Each of the row number's bits turns on a rule.
            for (row, raw) in raw.chunks(VOCAB).enumerate() {
                let mut order = Vec::from_iter(0..VOCAB as u32);
                order.sort_by(|&a, &b| raw[b as usize].total_cmp(&raw[a as usize]));
                let mut some = |count| Vec::from_iter((0..count).map(|_| order[rng.random_range(0..12usize)]));
                let (prompt, answer, biased, allowed) = (some(5), some(9), some(2), some(6));
                let (mut steering, mut want) = (Steering::new().top_logprobs(row % 5), raw.to_vec());
                if row & 1 > 0 {
                    steering = steering.logit_bias(biased.iter().map(|&token| (token, -11.3)));
                    BTreeSet::from_iter(biased).into_iter().for_each(|token| want[token as usize] -= 11.3);
                }
                if row & 2 > 0 {
                    steering = steering.repetition_penalty(1.31);
                    for &token in BTreeSet::from_iter(prompt.iter().chain(&answer)) {
                        want[token as usize] *= if want[token as usize] > 0. { 1. / 1.31 } else { 1.31 };
                    }
                }
                if row & 4 > 0 {
                    steering = steering.frequency_penalty(0.77).presence_penalty(-0.93);
                    answer.iter().for_each(|&token| want[token as usize] -= 0.77);
                    BTreeSet::from_iter(&answer).into_iter().for_each(|&token| want[token as usize] += 0.93);
                }
                if row & 8 > 0 {
                    (0..VOCAB).filter(|&token| !allowed.contains(&(token as u32))).for_each(|token| want[token] = f64::MIN);
                    steering = steering.allowed_tokens(allowed);
                }
                steering.record_prompt(&prompt);
                answer.iter().for_each(|&token| steering.record(token));
                steerings.push(steering);
                wanted.push(((0..VOCAB).min_by(|&a, &b| want[b].total_cmp(&want[a])).unwrap() as u32, order));
            }

            let choices = sample_steered(&logits, &[Sampling::greedy(); 16], &Vec::from_iter(&steerings))?;
            for (row, (choice, (token, order))) in choices.iter().zip(wanted).enumerate() {
                let raw = &raw[row * VOCAB..][..VOCAB];
                assert_eq!(choice.sample.token, token, "row {row}");
                assert_eq!(Vec::from_iter(choice.top.iter().map(|top| top.token)), order[..row % 5]);
                let log_total = raw.iter().map(|logit| logit.exp()).sum::<f64>().ln();
                for sample in choice.top.iter().chain([&choice.sample]) {
                    assert!((f64::from(sample.logprob) - (raw[sample.token as usize] - log_total)).abs() < 1e-4);
                }
            }
            assert_eq!(values(&logits)?, raw);

            // Top-k keeps ties, so only the logit is sure to be the same.
            let drawn = sample_steered(&logits, &[Sampling::random(1., 7).top_k(1); 16], &Vec::from_iter(&steerings))?;
            assert!(drawn.iter().zip(&choices).all(|(a, b)| a.sample.logprob == b.sample.logprob && a.top == b.top));
        }
    }

    fn draws_follow_the_steered_distribution(device) {
        let (tokens, draws) = ([0, 31, 2047, 2048, 4499], 6000);
        let logits = filled(1., &[1, VOCAB], DType::F32, device)?.broadcast_as((draws, VOCAB))?;
        let biases = [(31, 1.), (2047, f32::NEG_INFINITY), (4000, 50.)];
        let mut steering = Steering::new().allowed_tokens(tokens.into()).logit_bias(biases).repetition_penalty(2.);
        steering.record_prompt(&[31, 4499]);
        let weights = [1f64, 1., f64::MIN, 1., 0.5].map(f64::exp);
        let settings = Vec::from_iter((0..draws as u64).map(|seed| Sampling::random(1., seed)));
        let choices = sample_steered(&logits, &settings, &vec![&steering; draws])?;
        let counts = tokens.map(|token| choices.iter().filter(|choice| choice.sample.token == token).count());
        assert_eq!(counts.iter().sum::<usize>(), draws);
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = draws as f64 * weight / weights.iter().sum::<f64>();
            assert!((count as f64 - expected).abs() <= 4. * expected.sqrt(), "{counts:?}");
        }
    }

    fn the_likeliest_of_equal_tokens_come_in_order(device) {
        let vocab = 2_100_000;
        let mut logits = vec![0f32; vocab];
        (logits[vocab - 1], logits[5], logits[1]) = (2., 1., -0.);
        let logits = Tensor::from_vec(logits, (1, vocab), device)?;
        let top = &sample_steered(&logits, &[Sampling::greedy()], &[&Steering::new().top_logprobs(100)])?[0].top;
        let expected = [vocab as u32 - 1, 5].into_iter().chain((0..99).filter(|&token| token != 5));
        assert!(top.iter().map(|top| top.token).eq(expected));
    }

    fn steering_that_leaves_no_finite_logit_gives_nan(device) {
        let logits = Tensor::new(&[[f32::NEG_INFINITY, 0.], [3e38, 0.]], device)?;
        let steerings = [Steering::new().allowed_tokens(vec![0]), Steering::new().logit_bias([(0, 3e38)])];
        for settings in [Sampling::greedy(), Sampling::random(1., 0)] {
            let choices = sample_steered(&logits, &[settings; 2], &steerings.each_ref())?;
            assert!(choices.iter().all(|choice| choice.sample.token == 0 && choice.sample.logprob.is_nan()));
        }
    }

    fn min_p_follows_the_temperature(device) {
        let logits = Tensor::new(&[8f32, 4., 2., 1.], device)?.log()?.broadcast_as((400, 4))?;
        for (temperature, kept) in [(1., 2), (2., 4), (0.5, 1), (0., 1)] {
            let settings = Vec::from_iter((0..400).map(|seed| Sampling::random(temperature, seed)));
            let choices = sample_steered(&logits, &settings, &[&Steering::new().min_p(0.3); 400])?;
            assert_eq!(BTreeSet::from_iter(choices.iter().map(|choice| choice.sample.token)), (0..kept).collect());
        }
    }

    fn a_steered_or_broken_row_leaves_its_neighbours_alone(device) {
        let logits = Tensor::new(&[[1f32, 2., 3.], [f32::NAN, 0., 0.], [0., f32::NEG_INFINITY, 1.]], device)?;
        let (settings, top) = ([Sampling::random(2., 5); 3], Steering::new().top_logprobs(9));
        let choices = sample_steered(&logits, &settings, &[&Steering::new(), &top, &top])?;
        assert_eq!(choices[0].sample, sample(&logits, &settings)?[0]);
        assert!(choices[1].sample.logprob.is_nan() && choices[1].top.is_empty());
        assert_eq!(Vec::from_iter(choices[2].top.iter().map(|top| top.token)), [2, 0]);
    }
}

#[test]
fn bad_steering_is_named() -> Result<()> {
    let (logits, new) = (Tensor::zeros((1, 2), DType::F32, CPU)?, Steering::new);
    for (steering, cause) in [
        (new().repetition_penalty(0.), "the repetition penalty is 0"),
        (new().frequency_penalty(f32::NAN), "the frequency penalty is NaN"),
        (new().min_p(1.5), "min-p is 1.5"),
        (new().top_logprobs(101), "at most 100"),
        (new().logit_bias([(0, f32::NAN)]), "a logit bias is NaN"),
        (new().allowed_tokens(vec![2]), "token is 2, expected less than 2"),
        (new().allowed_tokens(vec![1]).logit_bias([(1, f32::NEG_INFINITY)]), "leave no token"),
    ] {
        assert_error(sample_steered(&logits, &[Sampling::greedy()], &[&steering]), &[cause]);
    }
    assert_error(sample_steered(&logits, &[Sampling::greedy()], &[]), &["steerings is 0"]);
    Ok(())
}
