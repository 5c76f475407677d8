//! The layers that stand in for candle-nn's.

use crate::support::*;
use candle_nn::{VarBuilder, VarMap};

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
fn a_converted_layer_with_a_bad_weight_fails_when_it_runs() -> Result<()> {
    let vector = Tensor::zeros(4, DType::F32, CPU)?;
    let layer = candle_fused::Linear::from(candle_nn::Linear::new(vector.clone(), None));
    assert_error(layer.forward(&vector), &["[rows, columns]"]);
    Ok(())
}
