//! Describes a call to the planner, and loads the kernels that the plan names.

use crate::kernel::abi::kernels::{self, Kernels};
use crate::kernel::abi::{AttentionParams, HopperParams, QkvDecodeParams, Tiling};
use crate::kernel::call::attention::{AttentionCall, KernelTier, PagedBatch};
use crate::kernel::cuda::launch::Queue;
use crate::kernel::cuda::modules::{Gpu, Kernel};
use crate::kernel::cuda::views::Packing;
use crate::kernel::plan::attention::{Attention, Family, Queries, Variant};
use crate::kernel::plan::passes::{Loaded, Plan};
use candle_core::{DType, Result, Tensor};

pub enum Launch {
    Plain(Kernel<AttentionParams>),
    /// With the keys of a tile that each of its copying warps has.
    Hopper {
        kernel: Kernel<HopperParams>,
        warp_keys: u32,
    },
}

/// Whether V lies inside K. `same_storage` says whether they are views of one.
pub fn is_latent(call: &AttentionCall, same_storage: bool) -> bool {
    let (keys, values) = (call.keys.layout(), call.values.layout());
    same_storage
        && (keys.start_offset(), keys.stride()) == (values.start_offset(), values.stride())
        && call.sizes.value_dim <= call.sizes.key_dim
}

pub fn is_tuned(call: &AttentionCall) -> bool {
    best_tier(call) != KernelTier::General
}

/// The kernels are for a cache of `cache_dtype`.
pub fn plan(
    queue: &Queue,
    call: &AttentionCall,
    cache_dtype: DType,
    latent: bool,
    has_counters: bool,
) -> Result<Plan<Launch>> {
    let (gpu, element_bytes) = (&*queue.gpu, cache_dtype.size_in_bytes());
    let follows_paired = queue.follows_paired();
    Attention { has_counters, element_bytes, follows_paired, ..describe(call, latent) }.plan(
        gpu,
        |family, variant @ Variant { tiling, .. }| {
            let suffix = &suffix(call, cache_dtype, family, variant);
            let plain = |kernels| load(gpu, kernels, suffix, tiling, Launch::Plain);
            // TMA can't widen FP8 codes.
            let warp_keys = if cache_dtype == DType::F8E4M3 { 0 } else { tiling.keys / 4 };
            let hopper = |kernels| {
                load(gpu, kernels, suffix, tiling, |kernel| Launch::Hopper { kernel, warp_keys })
            };
            match family {
                Family::General => plain(kernels::GENERAL_ATTENTION),
                Family::Decode => plain(kernels::DECODE),
                Family::Ordered => plain(kernels::ORDERED),
                Family::Latent => plain(kernels::LATENT),
                Family::Prefill => plain(kernels::PREFILL),
                Family::HopperLatent => hopper(kernels::HOPPER_LATENT),
                Family::HopperPrefill => hopper(kernels::HOPPER_PREFILL),
            }
        },
    )
}

pub fn plan_qkv_decode(
    gpu: &Gpu,
    call: &AttentionCall,
) -> Result<Option<Plan<Kernel<QkvDecodeParams>>>> {
    describe(call, false).plan_qkv_decode(gpu, |variant| {
        load(
            gpu,
            kernels::QKV_DECODE,
            &suffix(call, call.keys.dtype(), Family::Decode, variant),
            variant.tiling,
            |kernel| kernel,
        )
    })
}

fn describe<'a>(call: &AttentionCall<'a>, latent: bool) -> Attention<'a> {
    let queries = match (call.batch, call.packed.map(|packed| packed.longest)) {
        (Some(PagedBatch { query_starts: None, .. }), _) => Queries::OneEach,
        (Some(batch), _) => Queries::Ragged(batch.known_query_lens),
        // Contexts that are much longer than their queries are worth splitting.
        (_, Some([queries, keys])) if queries < keys / 4 => Queries::Ragged(None),
        (_, Some(_)) => Queries::Packed,
        (None, None) => Queries::Dense,
    };
    Attention {
        sizes: call.sizes,
        tier: best_tier(call),
        latent,
        queries,
        causal: call.options.keys_ahead() == 0,
        window: call.options.window,
        element_bytes: call.keys.dtype().size_in_bytes(),
        invariant: call.invariant,
        has_counters: true,
        follows_paired: false,
    }
}

fn best_tier(call: &AttentionCall) -> KernelTier {
    let dtype = call.query.dtype();
    let is_wide = |tensor: &Tensor| {
        let mut packing = Packing::new(tensor.dtype());
        packing.tensors([tensor]);
        packing.wide
    };
    let of_keys_alone =
        |mask: &Tensor| [1, 2].iter().all(|&at| mask.dims()[at] == 1 || mask.stride()[at] == 0);
    let tuned = [&call.query, &call.keys, &call.values].into_iter().all(is_wide)
        && dtype != DType::F32
        && [dtype, DType::F8E4M3].contains(&call.keys.dtype())
        && call.options.scale >= 1e-20;
    let tier = match tuned {
        true if call.mask.iter().all(of_keys_alone) => KernelTier::Hopper,
        true => KernelTier::Mma,
        false => KernelTier::General,
    };
    tier.min(call.options.max_tier.unwrap_or(tier))
}

/// The end of the kernel's name.
fn suffix(
    call: &AttentionCall,
    cache_dtype: DType,
    family: Family,
    Variant { index, .. }: Variant,
) -> String {
    let adjusted =
        call.mask.is_some() || call.alibi_slopes().is_some() || call.options.soft_cap.is_some();
    let scores = match (family, cache_dtype) {
        (Family::General, DType::F8E4M3) => return "e4m3".into(),
        (Family::General, dtype) => return dtype.as_str().into(),
        (Family::Decode, DType::F8E4M3) if !adjusted => "plain_fp8",
        (_, DType::F8E4M3) => "fp8",
        _ if adjusted => "adjusted",
        _ => "plain",
    };
    format!("{}_{index}_{scores}", call.query.dtype().as_str())
}

fn load<P, K>(
    gpu: &Gpu,
    kernels: Kernels<P>,
    suffix: &str,
    tiling: Tiling,
    wrap: impl FnOnce(Kernel<P>) -> K,
) -> Result<Loaded<K>> {
    let kernel = gpu.kernel(kernels, suffix, tiling.threads, tiling.shared_bytes)?;
    let resident_blocks = kernel.resident_blocks;
    Ok((wrap(kernel), resident_blocks))
}
