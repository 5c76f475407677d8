//! Choosing experts.

use crate::support::*;
use anyhow::Context;
use candle_fused::experts::{Router, Routing};
use candle_fused::reference;

fn route(router: &Router, rows: &[&[f32]], device: &Device) -> Result<(Vec<f64>, Vec<f64>)> {
    let logits = Tensor::from_vec(rows.concat(), (rows.len(), rows[0].len()), device)?;
    let Routing { experts, weights, .. } = router.route(&logits)?;
    Ok((values(&experts)?, values(&weights)?))
}

#[track_caller]
fn assert_near(got: &[f64], want: &[f64]) {
    let near = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-6 || a.is_nan() && b.is_nan();
    assert!(got.len() == want.len() && got.iter().zip(want).all(near), "{got:?}, not {want:?}");
}

on_each_device! {
    fn each_kind_by_hand(device) {
        // Their softmax is in tenths, and their sigmoids are 1/2, 3/4, 2/3 and 4/5.
        let logits = [1f32, 3., 2., 4.].map(f32::ln);
        let each = |values: [f32; 4]| Tensor::new(&values, device).unwrap();
        for (router, experts, weights) in [
            (Router::softmax(2), [3., 1.], [0.4, 0.3]),
            (Router::softmax(2).renormalized(true).scale(7.), [3., 1.], [4., 3.]),
            (Router::softmax(2).expert_scales(each([0., 2., 0., -1.])), [3., 1.], [-0.4, 0.6]),
            (Router::sigmoid(2), [3., 1.], [0.8, 0.75]),
            (Router::sigmoid(2).selection_bias(each([1., 0., 0., 0.])), [0., 3.], [0.5, 0.8]),
            (Router::sigmoid(2).groups(2, 1), [3., 2.], [0.8, 2. / 3.]),
            (Router::sigmoid(2).groups(2, 1).selection_bias(each([-9., -8., -9., -9.])), [1., 0.], [0.75, 0.5]),
            (Router::softmax(2).groups(4, 3), [3., 1.], [0.4, 0.3]),
        ] {
            let got = route(&router, &[&logits], device)?;
            assert_eq!(got.0, experts, "{router:?}");
            assert_near(&got.1, &weights);
        }
    }

    fn ties_extremes_and_nan(device) {
        let (inf, router) = (f32::INFINITY, Router::softmax(2).renormalized(true));
        let rows: [&[f32]; 5] = [&[1., 5., 5., 5.], &[-0., 0., -0., 0.], &[0., -300., -200., -inf], &[-inf; 4], &[1., 2., f32::NAN, 0.]];
        let (experts, weights) = route(&router, &rows, device)?;
        assert_eq!(experts, [1., 2., 0., 1., 0., 2., 0., 1., 1., 0.]);
        assert_near(&weights, &[0.5, 0.5, 0.5, 0.5, 1., 0., 0., 0., f64::NAN, f64::NAN]);
        let (experts, weights) = route(&Router::sigmoid(2).groups(2, 1), &[&[0.; 4], &[f32::NAN; 4], &[f32::NAN, 0., 0., 0.]], device)?;
        assert_eq!(experts, [0., 1., 0., 1., 2., 3.]);
        assert_near(&weights, &[0.5, 0.5, f64::NAN, f64::NAN, f64::NAN, f64::NAN]);
    }

    fn any_number_of_experts_in_every_view_and_dtype(device) {
        let sizes = [(1, 1, 1), (7, 7, 1), (33, 2, 3), (64, 4, 32), (130, 8, 10), (512, 16, 8)];
        for (n, ((experts, choices, groups), view)) in sizes.into_iter().zip(VIEWS).enumerate() {
            let mut random = Random::new(n as u64);
            let (logits, bias) = (random.tensor(&[9, experts], 2., DTYPES[n % 3])?, random.tensor(&[experts], 0.2, DType::F32)?);
            let routers = |bias: &Tensor| {
                let grouped = Router::sigmoid(choices).groups(groups, groups.div_ceil(2)).selection_bias(bias.clone());
                [Router::softmax(choices), grouped.renormalized(true).scale(2.5).expert_scales(bias.clone())]
            };
            for (got, want) in routers(&view.place(&bias, device)?).iter().zip(routers(&bias)) {
                let (got, plain) = (got.route(&view.place(&logits, device)?)?, reference::route(&want, &logits)?);
                let want = reference::route(&want, &exact(&logits)?)?;
                assert_eq!(values(&got.experts)?, values(&want.experts)?, "{experts} experts");
                ensure_close(&got.weights, &plain.weights, &want.weights).with_context(|| format!("{experts} experts"))?;
            }
        }
        let none = Router::softmax(2).route(&Tensor::zeros((0, 4), DType::F16, device)?)?;
        assert_eq!([none.experts.dims(), none.weights.dims()], [[0, 2]; 2]);
    }
}

#[test]
fn what_makes_no_sense_is_named() -> Result<()> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, CPU).unwrap();
    for (router, experts, parts) in [
        (Router::softmax(1), 513, ["number of experts is 513", "1 to 512"]),
        (Router::softmax(17), 64, ["choices is 17", "1 to 16"]),
        (Router::softmax(0), 64, ["choices is 0", "1 to 16"]),
        (Router::sigmoid(5).groups(4, 2), 8, ["choices is 5", "1 to 4"]),
        (Router::sigmoid(1).groups(3, 1), 8, ["groups is 3", "divides the 8"]),
        (Router::sigmoid(1).groups(2, 3), 8, ["choose from is 3", "1 to 2"]),
        (Router::sigmoid(1).scale(f32::NAN), 8, ["scale is NaN", "finite"]),
        (
            Router::sigmoid(1).selection_bias(zeros(&[7])),
            8,
            ["selection bias has shape [7]", "[8]"],
        ),
    ] {
        assert_error(router.route(&zeros(&[2, experts])), &parts);
    }
    assert_error(Router::softmax(1).route(&zeros(&[8])), &["route", "[tokens, experts]"]);
    Ok(())
}
