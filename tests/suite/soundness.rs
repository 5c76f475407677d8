//! What safe code can do to tensors that the GPU has yet to use: drop, change and move them.

use crate::support::*;
use candle_fused::*;
use std::cell::{Cell, RefCell};

#[test]
fn cuda_a_graph_keeps_the_operands_of_our_ops() -> Result<()> {
    let _gpu = own_gpu();
    let device = &Device::new_cuda(0)?;
    let new_layer = |w| {
        anyhow::Ok(Linear::new(Weight::dense(filled(w, &[64, 64], DType::F16, device)?)?, None))
    };
    let layer = RefCell::new(new_layer(1.)?);
    let x = RefCell::new(filled(1., &[40, 64], DType::F16, device)?);
    let work = || {
        let many = layer.borrow().forward(&x.borrow())?;
        layer.borrow().forward(&many.narrow(0, 0, 1)?)
    };
    let mut graph = Graph::capture(device, work)?;
    layer.replace(new_layer(0.)?);
    x.replace(filled(0., &[1], DType::F16, device)?);
    let _others = (0..8).map(|_| new_layer(0.)).collect::<Result<Vec<_>>>()?;
    poison(device)?;
    assert_eq!(values(&graph.replay()?)?, [4096.; 64]);
    Ok(())
}

#[test]
fn cuda_a_graph_notices_when_candles_operands_are_dropped() -> Result<()> {
    let _gpu = own_gpu();
    let device = &Device::new_cuda(0)?;
    let ones = filled(1., &[64, 64], DType::F32, device)?;
    let uses: [Op; 4] =
        [&|x| x * 1., &|x| x.matmul(&ones)? / 64., &|x| x.copy(), &|x| x.t()?.contiguous()];
    for (index, uses) in uses.into_iter().enumerate() {
        let (x, runs) = (RefCell::new((&ones * 2.)?), Cell::new(0));
        let work = || {
            runs.set(runs.get() + 1);
            (uses(&x.borrow())? * 2.)? / 2.
        };
        let mut graph = Graph::capture(device, work)?;
        for _ in 0..3 {
            assert_eq!((values(&graph.replay()?)?, runs.get()), (vec![2.; 4096], 2), "{index}");
        }
        x.replace((&ones * 3.)?);
        let _in_its_place = (&ones * 9.)?;
        for _ in 0..3 {
            assert_eq!((values(&graph.replay()?)?[0], runs.get()), (3., 3), "{index}");
        }
    }
    Ok(())
}

#[test]
fn cuda_a_dense_weight_may_change_just_before_a_product() -> Result<()> {
    let _gpu = own_gpu();
    let (device, rows, columns) = (&Device::new_cuda(0)?, 16384, 256);
    let pool = filled(0., &[2, rows, 1, 1, columns], DType::F16, device)?;
    let (keys, unused) = (pool.get(0)?, pool.get(1)?);
    let layer = Linear::new(Weight::dense(keys.reshape((rows, columns))?)?, None);
    // The first rows of the weight are the last to be written.
    let slots = Tensor::from_iter((0..rows as u32).rev(), device)?;
    let [zeros, ones] = [0., 1.].map(|w| filled(w, &[rows, 1, columns], DType::F16, device));
    let (zeros, ones) = (zeros?, ones?);
    for tokens in [1, 4, 20] {
        let x = filled(1., &[tokens, columns], DType::F16, device)?;
        let work = || {
            let after = |rows: &Tensor| {
                paged::reshape_and_cache(rows, rows, &keys, &unused, &slots)?;
                layer.forward(&x)
            };
            after(&zeros).and_then(|_| after(&ones))
        };
        let mut graph = Graph::capture(device, work)?;
        for _ in 0..20 {
            for y in [work()?, graph.replay()?] {
                assert!(values(&y)?.iter().all(|&sum| sum == 256.), "{tokens} tokens");
            }
        }
    }
    Ok(())
}

#[test]
fn cuda_a_cache_or_a_step_may_move_to_another_thread() -> Result<()> {
    let _gpu = own_gpu();
    let (device, options) = (&Device::new_cuda(0)?, AttentionOptions::new(1.));
    let sevens = filled(7., &[1, 1, 64], DType::F16, device)?;
    let large = filled(1., &[8192, 8192], DType::F32, device)?;
    let store_late = |step: &Step| {
        let _delays = [large.matmul(&large)?, large.matmul(&large)?];
        step.attend(0, &sevens, &sevens, &sevens, &options)
    };
    // Loading a kernel would wait for the other thread, so the second round is the test.
    for within_a_step in [false, true, false, true] {
        let mut cache =
            PagedKvCache::new(CacheConfig::gqa(1, 1, 64).num_blocks(1), DType::F16, device)?;
        let seq = cache.add_sequence();
        device.synchronize()?;
        let step = cache.begin_step(&[(seq, 1)])?;
        store_late(&step)?;
        let seen = if within_a_step {
            let (sevens, options) = (&sevens, &options);
            elsewhere(move || values(&step.attend_stored(0, sevens, options)?))
        } else {
            step.commit();
            elsewhere(|| {
                let step = cache.begin_step(&[(seq, 1)])?;
                values(&step.attend(0, &sevens, &sevens, &sevens, &options)?)
            })
        };
        assert_eq!(seen?, [7.; 64]);
    }
    Ok(())
}

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn cuda_threads_that_share_a_layer_get_one_threads_bits() -> Result<()> {
    let _gpu = own_gpu();
    let (device, mut random) = (&Device::new_cuda(0)?, Random::new(1));
    for (dtype, shape, counts) in [
        (DType::F32, [512, 256], [8, 1, 9, 4]),
        (DType::F32, [256, 512], [8, 1, 9, 4]),
        (DType::BF16, [128, 16384], [33, 40, 64, 100]),
    ] {
        let layer =
            Linear::new(Weight::dense(random.tensor(&shape, 1., dtype)?.to_device(device)?)?, None);
        let mut cases = Vec::new();
        for tokens in counts {
            let x = random.tensor(&[tokens, shape[1]], 1., dtype)?.to_device(device)?;
            cases.push((bits(&layer.forward(&x)?)?, x));
        }
        let repeat = |(alone, x): &(_, Tensor)| {
            let results = (0..1000).map(|_| layer.forward(x)).collect::<Result<Vec<_>, _>>()?;
            results.iter().try_for_each(|y| {
                anyhow::ensure!(bits(y)? == *alone, "{dtype:?} {shape:?} by {:?}", x.shape());
                Ok(())
            })
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = cases.iter().map(|case| scope.spawn(|| repeat(case))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
    }
    Ok(())
}
