//! A layer that is made of variables follows their updates, however it arranges its weights.

use crate::support::*;
use candle_core::Var;
use candle_fused::experts::{Experts, Router};
use candle_fused::*;
use candle_nn::Optimizer;

type Layer = Box<dyn Fn() -> Result<Tensor>>;

/// Each way to join or cut up weights, on two `[8, 8]` tensors and an input of `[3, 8]`.
fn layers([a, b]: [&Tensor; 2], x: &Tensor) -> Result<Vec<(&'static str, Layer)>> {
    let dense = |tensor: &Tensor| Weight::dense(tensor.clone());
    let stack = Weight::stack(&[dense(a)?, dense(b)?])?;
    let on_x = |layer: Box<dyn Module>| -> Layer {
        let x = x.clone();
        Box::new(move || Ok(layer.forward(&x)?))
    };
    let router = Linear::new(dense(&x.narrow(0, 0, 2)?)?, None);
    let experts = Experts::new(2, stack.clone(), stack.clone(), stack.clone())?;
    let (embedding, ids) =
        (Embedding::from_weight(stack.clone(), DType::F32), Tensor::new(&[1u32, 9], x.device())?);

    let norm = RmsNorm::new(x.get(0)?, 1e-6);
    let (latent, x) = (LatentAttention::new(&a.reshape((2, 4, 8))?, 2, norm, 1.)?, x.clone());
    let attend = move || {
        let mut cache =
            PagedKvCache::new(CacheConfig::mla(1, 8, 2).num_blocks(1), DType::F32, x.device())?;
        let (seq, rope) = (
            cache.add_sequence(),
            RopeTable::new(&RopeConfig::new(2, 1e4).trailing(), 4, x.device())?,
        );
        let compressed = Tensor::cat(&[&x, &x.narrow(1, 0, 2)?], 1)?;
        Ok(latent.attend(
            &cache.begin_step(&[(seq, 3)])?,
            0,
            &x.reshape((3, 2, 4))?,
            &compressed,
            &rope,
        )?)
    };
    Ok(vec![
        ("a stack", on_x(Box::new(Linear::new(stack.clone(), None)))),
        (
            "a stack of one view",
            on_x(Box::new(Linear::new(Weight::stack(&[dense(&a.t()?)?])?, None))),
        ),
        ("a gate", on_x(Box::new(GatedLinear::new(stack.clone(), stack.clone())?))),
        ("experts", on_x(Box::new(experts.with_router(router, Router::softmax(2))))),
        ("an embedding", Box::new(move || Ok(embedding.forward(&ids)?))),
        ("dequantize", Box::new(move || Ok(stack.dequantize(DType::F32)?))),
        ("latent attention", Box::new(attend)),
    ])
}

on_each_device! {
    fn layers_see_what_is_set_and_what_is_learnt(device) {
        let mut random = Random::new(1);
        let mut draw = |rows| anyhow::Ok(random.tensor(&[rows, 8], 0.5, DType::F32)?.to_device(device)?);
        let (variables, x) = ([Var::from_tensor(&draw(8)?)?, Var::from_tensor(&draw(8)?)?], draw(3)?);
        let mut optimizer = candle_nn::SGD::new(variables.to_vec(), 0.01)?;
        for (index, (name, layer)) in layers([&variables[0], &variables[1]], &x)?.into_iter().enumerate() {
            variables.iter().try_for_each(|variable| anyhow::Ok(variable.set(&draw(8)?)?))?;
            let loss = || anyhow::Ok(layer()?.sqr()?.mean_all()?);
            let before = values(&loss()?)?[0];
            optimizer.backward_step(&loss()?)?;
            assert!(values(&loss()?)?[0] < before, "{name}");

            let [a, b] = variables.each_ref().map(|variable| variable.as_detached_tensor());
            let errors = values(&(layer()? - layers([&a, &b], &x)?[index].1()?)?)?;
            assert!(errors.iter().all(|error| error.abs() < 1e-4), "{name}: {errors:?}");
        }
    }
}
