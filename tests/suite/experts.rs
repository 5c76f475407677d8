//! The experts' layer, against every expert on every token in f64.

use crate::support::weights::{Kind, every_kind};
use crate::support::*;
use anyhow::Context;
use candle_fused::experts::{Experts, Router, Routing};
use candle_fused::{Activation, GatedLinear, Graph, Linear, Quantization, RmsNorm, Weight};
use rand::Rng;

const Q8_0: Kind = Kind::Gguf("Q8_0");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Swiglu,
    Geglu,
    Biased,
    /// With biases too.
    Clamped,
}

/// Experts, the hidden size, and an expert's width.
type Sizes = [usize; 3];

struct Case {
    layer: Experts,
    /// The gate's, up's and down's, in f32 on the CPU: `[experts, rows, columns]` and `[experts, rows]`.
    weights: Vec<Tensor>,
    biases: Vec<Tensor>,
    form: Form,
    dtype: DType,
}

impl Case {
    fn new(
        kinds: [Kind; 3],
        [count, hidden, width]: Sizes,
        form: Form,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (mut random, mut stacks, mut weights, mut biases) =
            (Random::new(count as u64), Vec::new(), Vec::new(), Vec::new());
        for (kind, shape @ [rows, columns]) in
            kinds.into_iter().zip([[width, hidden], [width, hidden], [hidden, width]])
        {
            let draw = |_| {
                let dense = random.tensor(&shape, 2. / (columns as f32).sqrt(), dtype)?;
                if kind == Kind::Dense {
                    return Ok((
                        Weight::dense(dense.to_device(device)?)?,
                        dense.to_dtype(DType::F32)?,
                    ));
                }
                let stored = kind.store(&dense, random.0.random())?;
                Ok((stored.load(device)?, stored.values))
            };
            let (each, values): (Vec<_>, Vec<_>) = (0..count).map(draw).collect::<Result<_>>()?;
            stacks.push(Weight::stack(&each)?);
            weights.push(Tensor::stack(&values, 0)?);
            let spread = if matches!(form, Form::Biased | Form::Clamped) { 1. } else { 0. };
            biases.push(random.tensor(&[count, rows], spread, dtype)?);
        }
        let layer = Experts::new(count, stacks[0].clone(), stacks[1].clone(), stacks[2].clone())?;
        let [gate, up, down] = [0, 1, 2].map(|n| biases[n].to_device(device));
        let layer = match form {
            Form::Swiglu => layer,
            Form::Geglu => layer.with_activation(Activation::GeluPytorchTanh),
            Form::Biased => layer.with_biases(gate?, up?, down?),
            Form::Clamped => layer.with_biases(gate?, up?, down?).with_clamped_swiglu(1.702, 3.),
        };
        Ok(Self { layer, weights, biases, form, dtype })
    }

    /// As tensor math would have it in `dtype`, with every step rounded to that.
    fn expected(&self, x: &Tensor, routing: &Routing, dtype: DType) -> Result<Tensor> {
        let rounded = |x: &Tensor| exact(&x.to_device(CPU)?.to_dtype(dtype)?);
        let product = |n: usize, x: &Tensor| {
            let product = rounded(&x.broadcast_matmul(&rounded(&self.weights[n])?.t()?)?)?;
            rounded(&product.broadcast_add(&exact(&self.biases[n])?.unsqueeze(1)?)?)
        };
        let (gate, up) = (product(0, &exact(x)?)?, product(1, &exact(x)?)?);
        let hidden = match self.form {
            Form::Swiglu | Form::Biased => rounded(&gate.silu()?)? * up,
            Form::Geglu => rounded(&gate.gelu()?)? * up,
            Form::Clamped => {
                rounded(&((gate.minimum(3.)? * 1.702)?.silu()? / 1.702)?)?
                    * (up.clamp(-3., 3.)? + 1.)?
            }
        };
        let all = product(2, &rounded(&hidden?)?)?.transpose(0, 1)?.contiguous()?;
        let (experts, weights) =
            (exact(&routing.experts)?.to_dtype(DType::I64)?, exact(&routing.weights)?);
        let picks = experts.unsqueeze(2)?.repeat((1, 1, all.dim(2)?))?;
        Ok(all.gather(&picks, 1)?.broadcast_mul(&weights.unsqueeze(2)?)?.sum(1)?.to_dtype(dtype)?)
    }

    fn check(
        &self,
        [tokens, choices]: [usize; 2],
        choose: impl Fn(usize) -> usize,
        view: View,
        device: &Device,
    ) -> Result<()> {
        let (mut random, (_, _, hidden)) = (Random::new(tokens as u64), self.weights[0].dims3()?);
        // Published blocks have scales of any size, and a result must fit f16.
        let gain = values(&self.weights[0].sqr()?.sum(2)?.mean_all()?.sqrt()?)?[0];
        let x = random.tensor(&[tokens, hidden], 2. / gain as f32, self.dtype)?;
        let experts =
            indices(&Vec::from_iter((0..tokens * choices).map(choose)), INDEX_DTYPES[tokens % 3])?;
        let weights = random.tensor(
            &[tokens, choices],
            0.5,
            if choices == 2 { self.dtype } else { DType::F32 },
        )?;
        let routing = Routing::new(experts.reshape((tokens, choices))?, weights);
        let placed = Routing::new(
            view.place(&routing.experts, device)?,
            view.place(&routing.weights, device)?,
        );
        poison(device)?;
        let got = self.layer.forward_routed(&view.place(&x, device)?, &placed)?;
        ensure_as_close(
            &got,
            &self.expected(&x, &routing, self.dtype)?,
            &self.expected(&x, &routing, DType::F64)?,
        )
    }
}

fn spread(count: usize) -> impl Fn(usize) -> usize {
    move |pair| (pair * pair + pair / 3) % count
}

fn with_everything(
    dtype: DType,
    device: &Device,
) -> Result<(Experts, Case, [Linear; 3], GatedLinear)> {
    let (case, mut random) =
        (Case::new([Q8_0; 3], [5, 64, 32], Form::Swiglu, dtype, device)?, Random::new(9));
    let mut weight = |shape: [usize; 2]| {
        Weight::dense(random.tensor(&shape, 0.2, dtype).unwrap().to_device(device)?)
    };
    let [logits, down, gate] = [weight([5, 64])?, weight([64, 24])?, weight([1, 64])?]
        .map(|weight| Linear::new(weight, None));
    let gate_up = GatedLinear::new(weight([24, 64])?, weight([24, 64])?)?;
    let layer = case.layer.clone().with_router(logits.clone(), Router::softmax(2));
    Ok((
        layer.with_shared(gate_up.clone(), down.clone(), Some(gate.clone())),
        case,
        [logits, down, gate],
        gate_up,
    ))
}

on_each_device! {
    fn every_kind_of_weight(device) {
        for (n, kind) in [Kind::Dense].into_iter().chain(every_kind()).enumerate() {
            let width = kind.width_unit().unwrap_or(64).next_multiple_of(32);
            let case = Case::new([kind; 3], [3, 256, width], Form::Swiglu, [DType::BF16, DType::F32][n % 4 / 3], device)?;
            for tokens in [1, 2, 5, 14, 40] {
                case.check([tokens, 2], spread(3), View::Fresh, device).with_context(|| format!("{kind:?}, {tokens} tokens"))?;
            }
        }
    }

    fn every_form_view_and_dtype(device) {
        let forms = [Form::Swiglu, Form::Geglu, Form::Biased, Form::Clamped];
        for (n, (form, dtype)) in forms.into_iter().flat_map(|form| DTYPES.map(|dtype| (form, dtype))).enumerate() {
            let case = Case::new([Kind::Dense; 3], [6, 96, 40], form, dtype, device)?;
            for view in [VIEWS[n % 6], VIEWS[(n + 3) % 6]] {
                case.check([10 + n, 3], spread(6), view, device).with_context(|| format!("{form:?} {dtype:?} {view:?}"))?;
            }
        }
    }

    fn odd_sizes_and_mixed_kinds(device) {
        let (dense, mxfp4) = (Kind::Dense, Kind::Gguf("MXFP4"));
        for (kinds, sizes, form) in [
            ([mxfp4; 3], [2, 2880, 96], Form::Clamped),
            ([Q8_0, Q8_0, dense], [4, 96, 21], Form::Swiglu),
            ([dense, dense, Q8_0], [4, 35, 32], Form::Biased),
            ([Q8_0, mxfp4, Q8_0], [3, 64, 96], Form::Geglu),
            ([Q8_0, Q8_0, dense], [4, 96, 24], Form::Swiglu),
            ([dense, Q8_0, dense], [1, 32, 1], Form::Swiglu),
        ] {
            let case = Case::new(kinds, sizes, form, DType::BF16, device)?;
            for tokens in [1, 3, 19] {
                case.check([tokens, 4], spread(sizes[0]), View::Fresh, device).with_context(|| format!("{kinds:?} {sizes:?} {tokens}"))?;
            }
        }
    }

    fn one_expert_for_all_and_512_for_one_token(device) {
        for kind in [Kind::Dense, Q8_0] {
            let case = Case::new([kind; 3], [512, 32, 32], Form::Swiglu, DType::BF16, device)?;
            case.check([1, 16], |pair| 511 - 34 * pair, View::Fresh, device)?;
            case.check([8, 16], |pair| 511 - 4 * pair, View::Fresh, device)?;
            case.check([70, 1], |_| 300, View::Fresh, device)?;
            let case = Case::new([kind; 3], [3, 32, 32], Form::Swiglu, DType::BF16, device)?;
            // An expert's rows end just before a tile does, with it, and just after.
            case.check([384, 1], |pair| usize::from(pair >= 127) + usize::from(pair >= 255), View::Fresh, device)?;
        }
    }

    fn a_few_tokens_in_every_form(device) {
        for (form, sizes, choices, dtype) in [
            (Form::Swiglu, [9, 512, 768], 8, DType::BF16),
            (Form::Geglu, [3, 4352, 32], 1, DType::F16),
            (Form::Biased, [20, 64, 288], 16, DType::F16),
            (Form::Clamped, [4, 800, 1056], 3, DType::BF16),
        ] {
            for kind in [Q8_0, Kind::Dense] {
                let case = Case::new([kind; 3], sizes, form, dtype, device)?;
                for (view, few) in VIEWS.into_iter().zip([8, 2, 3, 4, 5, 7]) {
                    for tokens in [1, few] {
                        let context = || format!("{kind:?} {form:?} {view:?}, {tokens} tokens");
                        case.check([tokens, choices], |pair| (7 * pair + 2) % sizes[0], view, device).with_context(context)?;
                    }
                }
            }
        }
    }

    // A GPU sorts even two tokens once their dense experts have 2.7e8 weights, which these have from 16 choices on.
    fn two_tokens_and_large_dense_experts(device) {
        let case = Case::new([Kind::Dense; 3], [2, 2048, 2816], Form::Swiglu, DType::BF16, device)?;
        for choices in [15, 16] {
            case.check([2, choices], spread(2), View::Fresh, device)?;
        }
    }

    fn the_layers_own_router_chooses_as_it_does_alone(device) {
        for (count, choices) in [(5, 5), (33, 8), (128, 1), (129, 4), (257, 16), (512, 10)] {
            let dtype = [DType::BF16, DType::F16][choices % 2];
            let (case, mut random) = (Case::new([Q8_0; 3], [count, 64, 32], Form::Biased, dtype, device)?, Random::new(4));
            let mut draw = |dims: &[usize], dtype| anyhow::Ok(random.tensor(dims, 0.3, dtype)?.to_device(device)?);
            // Whole numbers make ties, and a token of zeros nothing else.
            let weight = Weight::dense((draw(&[count, 64], dtype)? * 3.)?.round()?)?;
            let sigmoid = Router::sigmoid(choices).expert_scales(draw(&[count], DType::F32)?);
            let biased = sigmoid.clone().selection_bias(draw(&[count], DType::F32)?);
            let routers = [Router::softmax(choices).renormalized(true).scale(2.5), Router::softmax(choices), sigmoid, biased];
            let oddities = [None, Some(f32::NEG_INFINITY), Some(f32::INFINITY), Some(f32::NAN)];
            for (router, odd) in routers.iter().flat_map(|router| oddities.map(|odd| (router, odd))) {
                let bias = odd.map(|odd| Tensor::from_iter((0..count).map(|expert| if expert % 3 == 1 { odd } else { 0. }), device)?.to_dtype(dtype));
                let logits = Linear::new(weight.clone(), bias.transpose()?);
                let layer = case.layer.clone().with_router(logits.clone(), router.clone());
                for (tokens, size) in [(1, 1.), (2, 0.), (3, 2.), (8, 1.)] {
                    let x = (draw(&[tokens, 64], dtype)? * (2. * size))?.round()?;
                    let apart = layer.forward_routed(&x, &router.route(&logits.forward(&x)?)?)?;
                    assert_eq!(bits(&layer.forward(&x)?)?, bits(&apart)?, "{router:?} of {count}, {tokens} tokens, {odd:?}");
                }
            }
        }
    }

    // An expert's last tile takes each width of accumulator, and down's rows are whole tiles or not.
    fn wide_tiles_of_any_fill(device) {
        let expert_of = |pair: usize| [129, 129 + 161, 129 + 161 + 70].partition_point(|&end| end <= pair * 7 % 460);
        for (kind, sizes) in [(Kind::Dense, [5, 328, 136]), (Kind::Dense, [5, 336, 136]), (Q8_0, [5, 352, 544])] {
            for (form, dtype) in [(Form::Swiglu, DType::BF16), (Form::Clamped, DType::F16)] {
                let case = Case::new([kind; 3], sizes, form, dtype, device)?;
                // A weight's first use waits for it, and later ones read it early.
                for view in [View::Transposed, View::Fresh] {
                    case.check([230, 2], expert_of, view, device).with_context(|| format!("{kind:?} {form:?}"))?;
                }
            }
        }
    }

    // The kernels skip what lies past a matrix's end: records of 64 columns, and warpgroups of 64 rows.
    fn matrices_that_end_within_a_block(device) {
        for (hidden, width) in [(288, 416), (320, 384), (448, 480)] {
            let case = Case::new([Q8_0; 3], [2, hidden, width], Form::Clamped, DType::BF16, device)?;
            for tokens in [10, 30, 70, 260] {
                case.check([tokens, 1], spread(2), View::Fresh, device).with_context(|| format!("{hidden} x {width}, {tokens} tokens"))?;
            }
        }
    }

    fn a_norm_reaches_the_router_and_every_expert(device) {
        let (layer, ..) = with_everything(DType::BF16, device)?;
        let draw = |seed, dims: &[usize]| anyhow::Ok(Random::new(seed).tensor(dims, 1., DType::BF16)?.to_device(device)?);
        let norm = RmsNorm::new((draw(0, &[64])? * 0.3)?, 1e-6);
        let (x, residual) = (draw(1, &[9, 64])?, draw(2, &[9, 64])?);
        let wanted = layer.forward_residual(&norm.forward(&x)?, &residual)?;
        let layer = layer.with_norm(norm);
        assert_eq!(bits(&layer.forward_residual(&x, &residual)?)?, bits(&wanted)?);
        // Up to eight tokens have their norm inside the products.
        for (row, tokens) in [(0, 1), (1, 1), (2, 1), (3, 2), (4, 5), (0, 8)] {
            let of = |all: &Tensor| all.narrow(0, row, tokens);
            let (got, wanted) = (layer.forward_residual(&of(&x)?, &of(&residual)?)?, exact(&of(&wanted)?)?);
            let largest = |y: Tensor| anyhow::Ok(values(&y.abs()?.flatten_all()?.max_all()?)?[0]);
            // Each of the two is rounded to eight bits about four times.
            assert!(largest((exact(&got)? - &wanted)?)? < largest(wanted)? / 32., "row {row}");
        }
    }

    fn a_prefill_of_65536_tokens(device) {
        let case = Case::new([Q8_0; 3], [4, 32, 32], Form::Swiglu, DType::BF16, device)?;
        case.check([65_536, 2], |pair| pair % 7 % 3, View::Fresh, device)?;
    }

    fn a_router_a_shared_expert_and_a_residual(device) {
        let (layer, case, [logits, down, gate], gate_up) = with_everything(DType::F32, device)?;
        let [x, residual] = [1, 2].map(|seed| Random::new(seed).tensor(&[7, 64], 1., DType::F32).unwrap().to_device(device).unwrap());
        let routed = case.layer.forward_routed(&x, &Router::softmax(2).route(&logits.forward(&x)?)?)?;
        let (shared, gate) = (x.apply(&gate_up)?.apply(&down)?, candle_nn::ops::sigmoid(&gate.forward(&x)?)?);
        let gated = ((&routed + shared.broadcast_mul(&gate)?)? + &residual)?;
        ensure_close(&layer.forward_residual(&x.unsqueeze(0)?, &residual.unsqueeze(0)?)?.squeeze(0)?, &gated, &exact(&gated)?)?;
        let ungated = (routed + shared)?;
        ensure_close(&layer.clone().with_shared(gate_up, down, None).forward(&x)?, &ungated, &exact(&ungated)?)?;
        assert_eq!(layer.forward(&x.narrow(0, 0, 0)?)?.dims(), [0, 64]);
    }

    fn a_nan_or_an_index_out_of_range_spoils_its_token_alone(device) {
        let case = Case::new([Q8_0; 3], [5, 64, 32], Form::Biased, DType::BF16, device)?;
        let (x, logits) = (Random::new(1).tensor(&[3, 64], 0.1, DType::BF16)?.to_device(device)?, Random::new(2).tensor(&[3, 5], 1., DType::F32)?);
        let route = || Router::softmax(2).route(&logits.to_device(device)?);
        let (sound, mut spoilt) = (route()?, Vec::new());
        logits.slice_set(&Tensor::new(&[[0., 0., 0., f32::NAN, 0.]], CPU)?, 0, 1)?;
        spoilt.push(case.layer.forward_routed(&x, &route()?)?);
        for bad in [5, -1, 1 << 32] {
            let mut experts = Vec::from_iter(values(&sound.experts)?.into_iter().map(|expert| expert as i64));
            experts[3] = bad;
            let result = case.layer.forward_routed(&x, &Routing::new(Tensor::from_vec(experts, (3, 2), device)?, sound.weights.clone()));
            match device {
                Device::Cpu => assert_error(result, &["Experts", &format!("[1, 1] is {bad}"), "0..5"]),
                _ => spoilt.push(result?),
            }
        }
        for bad in [5, -1, 1 << 32].into_iter().filter(|_| device.is_cuda()) {
            let alone = Routing::new(Tensor::new(&[[2i64, bad]], device)?, sound.weights.narrow(0, 0, 1)?);
            assert_eq!(bits(&case.layer.forward_routed(&x.narrow(0, 0, 1)?, &alone)?)?, [u64::MAX; 64]);
        }
        let clean = case.layer.forward_routed(&x, &sound)?;
        for got in spoilt {
            assert_eq!(bits(&got.get(1)?)?, [u64::MAX; 64]);
            // The CPU's sums depend on how many tokens an expert has.
            [0, 2].into_iter().try_for_each(|row| ensure_close(&got.get(row)?, &clean.get(row)?, &exact(&clean.get(row)?)?))?;
        }
    }

    fn gradients_reach_the_input_the_router_and_the_experts(device) {
        let mut random = Random::new(3);
        let inputs = [[3, 6], [4, 6], [20, 6], [20, 6], [24, 5]].map(|shape| random.tensor(&shape, 0.7, DType::F32).unwrap());
        ensure_gradients(device, &inputs, |t| {
            let [logits, gate, up, down] = [1, 2, 3, 4].map(|n| Weight::dense(t[n].clone()));
            let layer = Experts::new(4, gate?, up?, down?)?.with_router(Linear::new(logits?, None), Router::softmax(2));
            Ok(vec![layer.forward(&t[0])?])
        })?;
    }
}

on_each_device! {
    own_gpu:

    fn a_graph_follows_new_choices_with_the_same_bits(device) {
        let (layer, ..) = with_everything(DType::BF16, device)?;
        for tokens in [1, 24] {
            let draw = |seed| anyhow::Ok(Random::new(seed).tensor(&[tokens, 64], 0.3, DType::BF16)?.to_device(device)?);
            let x = draw(0)?;
            let mut graph = Graph::capture(device, || layer.forward(&x))?;
            for seed in 1..6 {
                x.slice_set(&draw(seed)?, 0, 0)?;
                assert_eq!(bits(&graph.replay()?)?, bits(&layer.forward(&draw(seed)?)?)?);
            }
        }
    }
}

#[test]
fn what_makes_no_sense_is_named() -> Result<()> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, CPU).unwrap();
    let dense = |rows, columns| Weight::dense(zeros(&[rows, columns])).unwrap();
    let packed = |rows| Quantization::Q8_0.apply(&zeros(&[rows, 32]), CPU).unwrap();
    let new = |count, gate| Experts::new(count, gate, dense(16, 32), dense(64, 8));
    assert_error(new(0, dense(16, 32)), &["Experts", "experts is 0", "1 to 512"]);
    assert_error(new(3, dense(16, 32)), &["gate's number of rows is 16", "3 experts"]);
    assert_error(new(2, dense(32, 32)), &["up is [8, 32]", "[16, 32]"]);
    assert_error(new(2, packed(16)), &["rows of gate is 8", "multiple of 16"]);
    assert_error(new(2, Weight::stack(&[packed(8), dense(8, 32)])?), &["gate matrices differ"]);

    let (layer, x) = (new(2, dense(16, 32))?, zeros(&[3, 32]));
    let routing = |tokens, choices| {
        Routing::new(
            Tensor::zeros((tokens, choices), DType::U32, CPU).unwrap(),
            zeros(&[tokens, choices]),
        )
    };
    assert_error(layer.forward(&x), &["no router"]);
    assert_error(layer.forward(&zeros(&[3, 8])), &["x has shape [3, 8]", "[.., 32]"]);
    assert_error(layer.forward_routed(&x, &routing(2, 1)), &["experts has shape [2, 1]", "[3, 1]"]);
    assert_error(layer.forward_routed(&x, &routing(3, 17)), &["choices is 17"]);
    let (routed, limited) = (
        layer.clone().with_router(Linear::new(dense(3, 32), None), Router::softmax(1)),
        layer.clone().with_clamped_swiglu(1., 0.),
    );
    assert_error(routed.forward(&x), &["logits has shape [3, 3]", "[3, 2]"]);
    assert_error(limited.forward(&x), &["limit is 0"]);
    assert_error(
        layer.with_biases(zeros(&[2, 8]), zeros(&[2, 8]), zeros(&[2, 8])).forward(&x),
        &["bias has shape [2, 8]", "[2, 32]"],
    );
    Ok(())
}
