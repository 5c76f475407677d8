//! Ordering on the GPU: streams, threads, overlapping launches and repeatability.

use crate::support::paged_case::{PagedCase, tiers};
use crate::support::*;
use candle_core::Storage;
use candle_fused::{
    AttentionOptions, CacheConfig, KernelTier, PagedKvCache, RopeConfig, RopeTable, ops,
};

#[test]
fn cuda_ops_wait_for_their_own_stream() -> Result<()> {
    let _gpu = share_gpu();
    let device = &Device::new_cuda_with_stream(0)?;
    let a = filled(1., &[4096, 4096], DType::F32, device)?;
    poison(device)?;
    let result = ops::softmax_last_dim(&a.matmul(&a)?)?;
    assert!(values(&result)?.iter().all(|&p| p == 1. / 4096.));
    Ok(())
}

#[test]
fn cuda_handles_and_threads_are_independent() -> Result<()> {
    let _gpu = share_gpu();
    let shared = Device::new_cuda(0)?;
    let devices = [shared.clone(), shared, Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?];
    std::thread::scope(|scope| {
        let run = |(i, device): (usize, &Device)| {
            let case = PagedCase::new(&[(1, 1500 + i), (40, 100)]);
            case.check(device)?;
            let inputs = case.placed(&case.inputs()?, device)?;
            let first = bits(&case.run(&inputs, Some(KernelTier::Hopper))?)?;
            for _ in 0..20 {
                assert_eq!(bits(&case.run(&inputs, Some(KernelTier::Hopper))?)?, first);
            }
            Ok(())
        };
        let threads: Vec<_> =
            devices.iter().enumerate().map(|each| scope.spawn(move || run(each))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn cuda_refuses_tensors_of_two_handles() -> Result<()> {
    let _gpu = share_gpu();
    let [a, b] = [(); 2].map(|()| filled(1., &[8], DType::F32, &Device::new_cuda(0)?));
    assert_error(ops::silu_mul(&a?, &b?), &["silu_mul", "up is on"]);
    Ok(())
}

#[test]
fn cuda_attention_repeats_bit_for_bit() -> Result<()> {
    let _gpu = share_gpu();
    let device = &Device::new_cuda(0)?;
    let many_tiles = PagedCase { heads: (32, 8), ..PagedCase::new(&[(600, 600)]) };
    let latent = [PagedCase::latent(&[(1, 1000)], 128), PagedCase::latent(&[(1, 150); 40], 16)];
    for case in [PagedCase::new(&[(1, 3000), (1, 70)]), many_tiles].into_iter().chain(latent) {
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
fn cuda_a_split_decode_step_repeats_bit_for_bit() -> Result<()> {
    let _gpu = share_gpu();
    let (device, options) = (&Device::new_cuda(0)?, AttentionOptions::new(0.1));
    let (mut random, config) = (Random::new(1), CacheConfig::gqa(1, 4, 128).num_blocks(200));
    let mut heads = |tokens, heads| {
        anyhow::Ok(random.tensor(&[tokens, heads, 128], 1., DType::F16)?.to_device(device)?)
    };
    let mut cache = PagedKvCache::new(config, DType::F16, device)?;
    let (seq, held) = (cache.add_sequence(), heads(3000, 4)?);
    let step = cache.begin_step(&[(seq, 3000)])?;
    step.attend(0, &held, &held, &held, &options)?;
    step.commit();

    // Two tokens take turns, so a part that is left over from the launch before would show.
    let (step, rope) =
        (cache.begin_step(&[(seq, 1)])?, RopeTable::new(&RopeConfig::new(128, 1e4), 3001, device)?);
    let tokens = [heads(1, 16 + 2 * 4)?, heads(1, 16 + 2 * 4)?];
    let run = |i: usize| step.attend_qkv(0, &tokens[i % 2], None, &rope, &options);
    let results = (0..2000).map(run).collect::<Result<Vec<_>, _>>()?;
    let all = bits(&Tensor::cat(&results, 0)?)?;
    let (one, pair) = (16 * 128, 2 * 16 * 128);
    assert!(all[..one] != all[one..pair] && all.chunks(pair).all(|each| each == &all[..pair]));
    Ok(())
}

#[test]
fn cuda_out_of_memory_says_what_to_do() -> Result<()> {
    let _gpu = share_gpu();
    let device = &Device::new_cuda(0)?;
    let x = filled(1., &[8], DType::F32, device)?;
    assert_error(ops::silu(&x.broadcast_as((1 << 37, 8))?), &["out of memory", "smaller batch"]);
    assert_eq!(values(&ops::softmax_last_dim(&x)?)?, [0.125; 8]);
    Ok(())
}

/// Lets the next kernel start, idles for far longer than that takes, and only then writes.
const LATE_COPY: &str = r#"
extern "C" __global__ void late_copy(const short *from, short *to, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < 2000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}"#;

#[test]
fn cuda_kernels_see_the_late_writes_of_the_kernel_before() -> Result<()> {
    use candle_fused::{GatedLinear, Linear, RmsNorm, Sampling, Weight, lowbit::Format};
    use cudarc::driver::{LaunchConfig, PushKernelArg};
    let _gpu = own_gpu();
    let device = &Device::new_cuda(0)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    let (major, minor) = stream.context().compute_capability()?;
    let options = vec![format!("-arch=compute_{major}{minor}")];
    let ptx = cudarc::nvrtc::compile_ptx_with_opts(
        LATE_COPY,
        cudarc::nvrtc::CompileOptions { options, ..Default::default() },
    )?;
    let late_copy = stream.context().load_module(ptx)?.load_function("late_copy")?;

    let data = Random::new(1).tensor(&[288, 128], 1., DType::F16)?.to_device(device)?;
    let (norm, packed) = (RmsNorm::new(data.get(0)?, 1e-5), Format::Q1_0.quantize(&data)?);
    let attend = |x: &Tensor, queries, dim| {
        let x = x.reshape((1, 1, (), dim))?;
        ops::sdpa(
            &x.narrow(2, 0, queries)?,
            &x,
            &x.narrow(3, 0, dim.min(512))?,
            None,
            true,
            0.05,
            1.,
        )
    };
    let gated = |x: &Tensor, tokens| {
        GatedLinear::new(packed.clone(), packed.clone())?.forward(&x.narrow(0, 0, tokens)?)
    };
    // Nothing may come between the late kernel and the step's, so the step has begun already.
    let config = CacheConfig::gqa(1, 1, 128).num_blocks(1);
    let mut cache = PagedKvCache::new(config, DType::F16, device)?;
    let (seq, rope) =
        (cache.add_sequence(), RopeTable::new(&RopeConfig::new(128, 1e4), 1, device)?);
    let step = cache.begin_step(&[(seq, 1)])?;
    let consumers: [Op; 19] = [
        &|x| {
            let (qkv, options) = (x.narrow(0, 0, 6)?.unsqueeze(0)?, AttentionOptions::new(0.1));
            step.attend_qkv(0, &qkv, Some((&norm, &norm)), &rope, &options)
        },
        &|x| norm.forward(x),
        &ops::softmax_last_dim,
        &ops::swiglu,
        &|x| {
            candle_fused::rotary_emb::rope(
                &x.reshape((1, 1, 288, 128))?,
                &x.narrow(1, 0, 64)?,
                &x.narrow(1, 64, 64)?,
            )
        },
        &|x| Ok(ops::qk_norm(&x.unsqueeze(0)?, &x.unsqueeze(0)?, (&norm, &norm))?.0),
        &|x| attend(x, 1, 128),
        &|x| attend(x, 200, 128),
        &|x| attend(x, 100, 256),
        &|x| attend(x, 1, 576),
        &|x| attend(x, 20, 576),
        &|x| attend(x, 1, 12),
        &|x| {
            Linear::new(Weight::dense(x.clone())?, None)
                .with_norm(RmsNorm::new(x.get(1)?, 1e-5))
                .forward(&x.get(0)?)
        },
        &|x| Linear::new(Weight::dense(x.clone())?, None).forward(&x.narrow(0, 0, 20)?),
        &|x| gated(x, 1),
        &|x| gated(x, 8),
        &|x| gated(x, 20),
        &|x| Weight::dense(x.clone())?.dequantize(DType::F32),
        &|x| {
            Tensor::new(
                candle_fused::sample(&x.narrow(0, 0, 1)?, &[Sampling::greedy()])?[0].logprob,
                CPU,
            )
        },
    ];
    for (index, consumer) in consumers.into_iter().enumerate() {
        let (want, late) = (bits(&consumer(&data)?)?, data.zeros_like()?);
        {
            let storages = [&data, &late].map(|tensor| tensor.storage_and_layout().0);
            let [Storage::Cuda(from), Storage::Cuda(to)] = [&*storages[0], &*storages[1]] else {
                unreachable!()
            };
            let (count, mut launch) = (data.elem_count() as i32, stream.launch_builder(&late_copy));
            launch
                .arg(from.as_cuda_slice::<half::f16>()?)
                .arg(to.as_cuda_slice::<half::f16>()?)
                .arg(&count);
            // SAFETY: both tensors have `count` elements.
            unsafe { launch.launch(LaunchConfig::for_num_elems(1024)) }?;
        }
        assert!(bits(&consumer(&late)?)? == want, "consumer {index} read too early");
    }
    Ok(())
}
