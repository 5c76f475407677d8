//! Ordering on the GPU: streams, threads, overlapping launches and repeatability.

use crate::support::paged_case::{PagedCase, tiers};
use crate::support::*;
use candle_fused::{KernelTier, ops};

#[test]
fn cuda_ops_wait_for_their_own_stream() -> Result<()> {
    let device = &Device::new_cuda_with_stream(0)?;
    let a = filled(1., &[4096, 4096], DType::F32, device)?;
    poison(device)?;
    let result = ops::softmax_last_dim(&a.matmul(&a)?)?;
    assert!(values(&result)?.iter().all(|&p| p == 1. / 4096.));
    Ok(())
}

#[test]
fn cuda_handles_and_threads_are_independent() -> Result<()> {
    let shared = Device::new_cuda(0)?;
    let devices = [shared.clone(), shared, Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?];
    std::thread::scope(|scope| {
        let run = |(i, device): (usize, &Device)| {
            let case = PagedCase::new(&[(1, 1500 + i), (40, 100)]);
            case.check(device)?;
            let inputs = case.placed(&case.inputs()?, device)?;
            let first = bits(&case.run(&inputs, Some(KernelTier::Hopper))?)?;
            (0..20).try_for_each(|_| {
                Ok(anyhow::ensure!(bits(&case.run(&inputs, Some(KernelTier::Hopper))?)? == first))
            })
        };
        let threads: Vec<_> =
            devices.iter().enumerate().map(|each| scope.spawn(move || run(each))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn cuda_refuses_tensors_of_two_handles() -> Result<()> {
    let [a, b] = [(); 2].map(|()| filled(1., &[8], DType::F32, &Device::new_cuda(0)?));
    assert_error(ops::silu_mul(&a?, &b?), &["silu_mul", "up is on"]);
    Ok(())
}

#[test]
fn cuda_attention_repeats_bit_for_bit() -> Result<()> {
    let device = &Device::new_cuda(0)?;
    let many_tiles = PagedCase { heads: (32, 8), ..PagedCase::new(&[(600, 600)]) };
    for case in
        [PagedCase::new(&[(1, 3000), (1, 70)]), many_tiles, PagedCase::latent(&[(1, 1000)], 128)]
    {
        let inputs = case.placed(&case.inputs()?, device)?;
        for &tier in tiers(device) {
            let first = case.run(&inputs, Some(tier))?;
            let mut differs = first.ne(&first)?;
            for _ in 0..1000 {
                differs = differs.maximum(&case.run(&inputs, Some(tier))?.ne(&first)?)?;
            }
            assert!(values(&differs)?.iter().all(|&x| x == 0.), "{tier:?}: {case:?}");
        }
    }
    Ok(())
}

#[test]
fn cuda_out_of_memory_says_what_to_do() -> Result<()> {
    let device = &Device::new_cuda(0)?;
    let x = filled(1., &[8], DType::F32, device)?;
    assert_error(ops::silu(&x.broadcast_as((1 << 37, 8))?), &["out of memory", "smaller batch"]);
    assert_eq!(values(&ops::softmax_last_dim(&x)?)?, [0.125; 8]);
    Ok(())
}
