//! Steered sampling, against the same rules in f64.

use crate::support::*;
use candle_fused::{Sampling, Steering, sample, sample_steered};
use rand::Rng;
use std::collections::BTreeSet;

const VOCAB: usize = 300;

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
