//! The layers that stand in for candle-nn's.

use crate::support::*;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_fused::{Activation, Embedding, LayerNorm, Linear, RmsNorm, Weight};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};

fn assert_near(got: candle_core::Result<Tensor>, want: candle_core::Result<Tensor>) -> Result<()> {
    let (got, want) = (got?, want?);
    assert_eq!((got.dims(), got.dtype()), (want.dims(), want.dtype()));
    assert!(values(&got)?.iter().zip(values(&want)?).all(|(got, want)| (got - want).abs() < 1e-4));
    Ok(())
}

fn packed(dense: &Tensor) -> Result<Weight> {
    Ok(Weight::quantized(QTensor::quantize_onto(
        &dense.to_device(CPU)?,
        GgmlDType::Q4_0,
        dense.device(),
    )?)?)
}

on_each_device! {
    fn layers_load_and_answer_as_candles_do(device) {
        let mut random = Random::new(1);
        let mut stored = |name: &str, shape: &[usize]| anyhow::Ok((name.to_owned(), random.tensor(shape, 0.3, DType::F32)?));
        let tensors = [stored("e.weight", &[50, 24])?, stored("l.weight", &[10, 24])?, stored("l.bias", &[10])?];
        let vb = VarBuilder::from_tensors(tensors.into(), DType::F32, device);
        let embeddings = (candle_fused::embedding(50, 24, vb.pp("e"))?, candle_nn::embedding(50, 24, vb.pp("e"))?);
        let (with_bias, without) = (candle_nn::linear(24, 10, vb.pp("l"))?, candle_nn::linear_no_bias(24, 10, vb.pp("l"))?);
        let layers = [
            (candle_fused::linear(24, 10, vb.pp("l"))?, &with_bias),
            (candle_fused::linear_no_bias(24, 10, vb.pp("l"))?, &without),
            (with_bias.clone().into(), &with_bias),
        ];
        let all = Tensor::arange(7u32, 31, device)?;
        for ids in [all.reshape((4, 6))?.t()?, all.reshape((2, 3, 4))?, all.clone()] {
            let x = embeddings.0.forward(&ids)?;
            let want = embeddings.1.forward(&ids)?;
            assert_eq!((x.dims(), bits(&x)?), (want.dims(), bits(&want)?));
            for (ours, theirs) in &layers {
                assert!(values(&(ours.forward(&x)? - theirs.forward(&x)?)?.abs()?.max_all()?)?[0] < 1e-5);
            }
        }
        assert_eq!(embeddings.0.forward(&all.get(3)?)?.dims(), [24]);
        assert_eq!(embeddings.0.forward(&all.reshape((4, 6))?.narrow(1, 0, 0)?)?.dims(), [4, 0, 24]);
    }

    fn every_activation_is_candles(device) {
        let names = "gelu newgelu gelu_new relu relu2 relu6 silu sigmoid hardsigmoid swiglu swish mish hardswish gelupytorchtanh gelu_pytorch_tanh";
        let configs = names.split(' ').map(|name| serde_json::json!(name));
        let x = Random::new(1).tensor(&[3, 40], 4., DType::F32)?.to_device(device)?;
        for config in configs.chain([serde_json::json!({"elu": 0.5}), serde_json::json!({"leakyrelu": 0.1})]) {
            let (ours, theirs): (Activation, candle_nn::Activation) = (serde_json::from_value(config.clone())?, serde_json::from_value(config)?);
            assert_eq!((ours, serde_json::to_value(ours)?), (theirs.into(), serde_json::to_value(theirs)?));
            assert_near(ours.forward(&x), theirs.forward(&x))?;
        }
        assert_eq!(Activation::default(), candle_nn::Activation::default().into());
        assert_eq!(Activation::Relu.forward(&Tensor::new(&[-2i64, 3], CPU)?)?.to_vec1::<i64>()?, [0, 3]);
        assert_error(Linear::new(x.clone(), None).with_activation(Activation::Swiglu).forward(&x), &["Swiglu", "GatedLinear"]);
    }

    fn ids_of_every_dtype_have_their_padding(device) {
        let table = Random::new(1).tensor(&[300, 64], 1., DType::F32)?.to_device(device)?;
        let variable = candle_core::Var::from_tensor(&table)?;
        let largest = [(DType::U8, 255), (DType::U32, u32::MAX.into()), (DType::I32, i32::MAX.into()), (DType::I64, i64::MAX)];
        for (weight, (dtype, padding)) in [table.clone().into(), packed(&table)?, variable.as_tensor().clone().into()].iter().flat_map(|w: &Weight| largest.map(|ids| (w, ids))) {
            let layer = Embedding::new(weight.clone(), 64);
            let ids = indices(&[254, 0, padding, 0, 7, 0], dtype)?.to_device(device)?.reshape((3, 2))?.get_on_dim(1, 0)?;
            let rows = [layer.embeddings().get(254)?, table.get(0)?.zeros_like()?, layer.embeddings().get(7)?];
            assert_eq!((bits(&layer.forward(&ids)?)?, layer.hidden_size()), (bits(&Tensor::stack(&rows, 0)?)?, 64));
        }
    }

    fn layers_take_whatever_candles_do(device) {
        let mut random = Random::new(1);
        let mut draw = |shape: &[usize]| random.tensor(shape, 0.5, DType::F32).unwrap().to_device(device).unwrap();
        let (x, ids) = (draw(&[2, 8]), Tensor::new(&[[2u32, 0]], device)?);
        for (weight, bias) in [(draw(&[5, 8]), draw(&[1])), (draw(&[5, 8]), draw(&[3, 1, 5])), (draw(&[8, 5]).t()?, draw(&[])), (draw(&[1, 8]), draw(&[1]))] {
            let ours = Linear::new(weight.clone(), Some(bias.clone()));
            assert_eq!((ours.weight().id(), ours.bias().map(Tensor::id)), (weight.id(), Some(bias.id())));
            assert_near(ours.forward(&x), candle_nn::Linear::new(weight, Some(bias)).forward(&x))?;
        }
        let empty = draw(&[5, 8]).narrow(0, 0, 0)?;
        assert_near(Linear::new(empty.clone(), None).forward(&x), candle_nn::Linear::new(empty, None).forward(&x))?;
        for table in [draw(&[3, 2, 2]), Tensor::arange(0u32, 12, device)?.reshape((3, 4))?] {
            assert_near(Embedding::new(table.clone(), 4).forward(&ids), candle_nn::Embedding::new(table, 4).forward(&ids))?;
        }
        let scale = draw(&[2, 1]);
        assert_near(LayerNorm::new_no_bias(scale.clone(), 1e-5).forward(&x), candle_nn::LayerNorm::new_no_bias(scale, 1e-5).forward(&x))?;

        let vb = VarBuilder::from_tensors([("gamma".into(), draw(&[8]))].into(), DType::F32, device);
        let norm = candle_fused::rms_norm(8, 1e-5, vb.clone())?;
        assert_near(norm.clone().into_inner().forward(&x), candle_nn::rms_norm(8, 1e-5, vb)?.forward(&x))?;
        assert_near(norm.clone().with_unit_offset().into_inner().forward(&x), norm.with_unit_offset().forward(&x))?;
    }

    fn lora_on_a_quantised_weight_learns(device) {
        let mut random = Random::new(1);
        let mut draw = |shape: &[usize], deviation| random.tensor(shape, deviation, DType::F32).unwrap().to_device(device).unwrap();
        let (first, head) = (Linear::new(packed(&draw(&[64, 64], 0.12))?, None), Linear::new(packed(&draw(&[32, 64], 0.12))?, None));
        let (x, norm) = (draw(&[48, 64], 1.), RmsNorm::new(draw(&[64], 1.), 1e-5));
        // The gradient reaches the adapter through a packed weight, and through the ops that have none in candle-nn.
        let model = |[down, up]: [&Tensor; 2]| {
            let hidden = (x.apply(&first)? + x.apply(&Linear::new(down.clone(), None))?.apply(&Linear::new(up.clone(), None))?)?;
            candle_fused::ops::softmax_last_dim(&hidden.apply(&norm)?.apply(&head)?)
        };
        let target = model([&draw(&[2, 64], 0.12), &draw(&[64, 2], 0.5)])?;
        let adapter = [draw(&[4, 64], 0.12), draw(&[64, 4], 0.)].map(|start| candle_core::Var::from_tensor(&start).unwrap());
        let mut optimizer = AdamW::new_lr(adapter.to_vec(), 0.02)?;
        let losses = (0..60).map(|_| {
            let loss = candle_nn::loss::mse(&model([&adapter[0], &adapter[1]])?, &target)?;
            optimizer.backward_step(&loss)?;
            Ok(values(&loss)?[0])
        });
        let losses = losses.collect::<Result<Vec<_>>>()?;
        assert!(losses[1] < losses[0] && losses[59] < losses[0] / 10., "{losses:?}");
    }
}

#[test]
fn every_variable_gets_its_gradient() -> Result<()> {
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, CPU);
    let ids = Tensor::new(&[[1u32, 2], [2, 4]], CPU)?;
    let ours = candle_fused::linear(8, 3, vb.pp("l"))?
        .forward(&candle_fused::embedding(5, 8, vb.pp("e"))?.forward(&ids)?)?;
    let theirs = candle_nn::linear(8, 3, vb.pp("l"))?
        .forward(&candle_nn::embedding(5, 8, vb.pp("e"))?.forward(&ids)?)?;
    let (ours, theirs) = (ours.sqr()?.backward()?, theirs.sqr()?.backward()?);
    assert_eq!(variables.all_vars().len(), 3);
    for variable in variables.all_vars() {
        let difference = (ours.get(&variable).unwrap() - theirs.get(&variable).unwrap())?;
        assert!(values(&difference.abs()?.max_all()?)?[0] < 1e-3);
    }
    Ok(())
}

#[test]
fn a_bad_weight_fails_where_it_is_used() -> Result<()> {
    let vector = Tensor::zeros(4, DType::F32, CPU)?;
    let (weight, shape) = (Weight::from(vector.clone()), ["[4]", "[rows, columns]"]);
    assert_error(Linear::new(vector.clone(), None).forward(&vector), &shape);
    assert_error(Weight::stack(std::slice::from_ref(&weight)), &shape);
    assert_error(weight.dequantize(DType::F32), &shape);
    assert_error(weight.embed(&Tensor::new(&[0u32], CPU)?, DType::F32), &shape);
    assert_error(candle_fused::GatedLinear::new(vector.clone(), vector), &shape);
    assert_error(
        candle_fused::experts::Experts::new(1, weight.clone(), weight.clone(), weight),
        &shape,
    );
    Ok(())
}

#[test]
fn candle_nns_modules_have_our_layers() {
    use candle_fused as nn;
    use std::any::TypeId;
    let pairs = [
        (TypeId::of::<nn::activation::Activation>(), TypeId::of::<Activation>()),
        (TypeId::of::<nn::embedding::Embedding>(), TypeId::of::<Embedding>()),
        (TypeId::of::<nn::group_norm::GroupNorm>(), TypeId::of::<nn::GroupNorm>()),
        (TypeId::of::<nn::layer_norm::LayerNorm>(), TypeId::of::<LayerNorm>()),
        (TypeId::of::<nn::layer_norm::RmsNorm>(), TypeId::of::<RmsNorm>()),
        (TypeId::of::<nn::linear::Linear>(), TypeId::of::<Linear>()),
        (TypeId::of::<nn::activation::PReLU>(), TypeId::of::<candle_nn::PReLU>()),
        (TypeId::of::<nn::ops::Dropout>(), TypeId::of::<candle_nn::Dropout>()),
    ];
    assert!(pairs.iter().all(|(by_module, at_root)| by_module == at_root));
}
