use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::qkv::{QkvCall, Rotation, Store};
use crate::kernel::call::rope_table::RopeTable;
#[cfg(feature = "cuda")]
use crate::kernel::cuda::Output;
use crate::kernel::dispatch::{self, CacheKernel, Kernel};
use crate::kernel::inputs::{CachesMut, Few, Inputs};
use crate::kernel::{cpu, reference};
#[cfg(feature = "cuda")]
use candle_core::{Context, CudaStorage};
use candle_core::{CpuStorage, Result, Tensor};
use tracing::trace_span;

impl Kernel for QkvCall<'_> {
    fn name(&self) -> &'static str {
        self.check.0
    }

    fn tensors(&self) -> Few<&Tensor> {
        QkvCall::tensors(self).into()
    }

    fn cpu_fwd(&self, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage> {
        cpu::qkv::qkv(self, inputs, None)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, inputs: &Inputs<CudaStorage>) -> Result<Output> {
        crate::kernel::cuda::qkv::qkv(self, inputs, None)?.context("internal error: no result")
    }
}

impl CacheKernel for QkvCall<'_> {
    fn name(&self) -> &'static str {
        self.check.0
    }

    fn tensors(&self) -> Few<&Tensor> {
        QkvCall::tensors(self).into()
    }

    fn cpu_write(
        &self,
        inputs: &Inputs<CpuStorage>,
        caches: CachesMut<CpuStorage>,
    ) -> Result<Option<CpuStorage>> {
        let result = cpu::qkv::qkv(self, inputs, Some(caches))?;
        Ok((self.result_len() > 0).then_some(result))
    }

    #[cfg(feature = "cuda")]
    fn cuda_write(
        &self,
        inputs: &Inputs<CudaStorage>,
        caches: CachesMut<CudaStorage>,
    ) -> Result<Option<Output>> {
        crate::kernel::cuda::qkv::qkv(self, inputs, Some(caches))
    }
}

fn run_pair(call: &QkvCall) -> Result<(Tensor, Tensor)> {
    if dispatch::needs_reference(&call.tensors()) {
        return reference::qkv::evaluate_pair(call);
    }
    let (q, k) = (&call.parts[0].source, &call.parts[1].source);
    let both = dispatch::run_kernel(call, q, call.result_len())?;
    let view =
        |start, like: &Tensor| both.narrow(0, start, like.elem_count())?.reshape(like.shape());
    Ok((view(0, q)?, view(q.elem_count(), k)?))
}

/// Runs a call that has a store. Returns its first part, if that goes to no cache.
pub(crate) fn run_storing(call: &QkvCall, store: Store) -> Result<Option<Tensor>> {
    let first = &call.parts[0];
    if first.source.elem_count() == 0 {
        return Ok(first.cache.is_none().then(|| first.source.clone()));
    }
    if dispatch::needs_reference_with_caches(&call.tensors(), store.caches) {
        return Ok(reference::qkv::evaluate(call)?.pop());
    }
    dispatch::run_on_caches(call, store.caches, first.source.shape())
}

/// Normalises each head of `q` and `k`, both `[tokens, heads, dim]`, in one launch.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{RmsNorm, ops::qk_norm};
/// let (q, k) = (Tensor::full(4f32, (5, 8, 64), &Device::Cpu)?, Tensor::full(2f32, (5, 2, 64), &Device::Cpu)?);
/// let norm = RmsNorm::new(Tensor::ones(64, DType::F32, &Device::Cpu)?, 0.);
/// let (q, k) = qk_norm(&q, &k, (&norm, &norm))?;
/// assert_eq!((q.mean_all()?.to_scalar::<f32>()?, k.dims()), (1., &[5, 2, 64][..]));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn qk_norm(q: &Tensor, k: &Tensor, norms: (&RmsNorm, &RmsNorm)) -> Result<(Tensor, Tensor)> {
    let _span = trace_span!("qk_norm").entered();
    run_pair(&QkvCall::qk(q, k, Some(norms), None)?)
}

/// Rotates `q` and `k`, both `[tokens, heads, dim]`, to their `[tokens]` positions in one launch.
///
/// With a table of [several axes](RopeTable::with_axes), the positions may be `[axes, tokens]`.
/// A position outside the table is an error on the CPU. On CUDA it makes that token's rotated
/// columns NaN.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_fused::{RopeConfig, RopeTable, ops::qk_rope};
/// let rope = RopeTable::new(&RopeConfig::new(2, 10_000.), 16, &Device::Cpu)?;
/// let x = Tensor::new(&[[[1f32, 0.]]], &Device::Cpu)?;
/// let (q, _k) = qk_rope(&x, &x, &rope, &Tensor::new(&[3u32], &Device::Cpu)?)?;
/// assert_eq!(q.to_vec3::<f32>()?, [[[3f64.cos() as f32, 3f64.sin() as f32]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn qk_rope(
    q: &Tensor,
    k: &Tensor,
    rope: &RopeTable,
    positions: &Tensor,
) -> Result<(Tensor, Tensor)> {
    let _span = trace_span!("qk_rope").entered();
    run_pair(&QkvCall::qk(q, k, None, Some(Rotation { table: rope, positions }))?)
}

/// [`qk_norm`] and then [`qk_rope`], in one launch and with one rounding.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_fused::{RmsNorm, RopeConfig, RopeTable, ops::qk_norm_rope};
/// let rope = RopeTable::new(&RopeConfig::new(64, 1e6), 16, &Device::Cpu)?;
/// let norm = RmsNorm::new(Tensor::ones(64, DType::F32, &Device::Cpu)?, 1e-6);
/// let qkv = Tensor::randn(0f32, 1., (3, 8 + 2 + 2, 64), &Device::Cpu)?;
/// let (q, k) = (qkv.narrow(1, 0, 8)?, qkv.narrow(1, 8, 2)?);
/// let positions = Tensor::new(&[0u32, 1, 2], &Device::Cpu)?;
/// let (q, k) = qk_norm_rope(&q, &k, (&norm, &norm), &rope, &positions)?;
/// assert_eq!((q.dims3()?, k.dims3()?), ((3, 8, 64), (3, 2, 64)));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn qk_norm_rope(
    q: &Tensor,
    k: &Tensor,
    norms: (&RmsNorm, &RmsNorm),
    rope: &RopeTable,
    positions: &Tensor,
) -> Result<(Tensor, Tensor)> {
    let _span = trace_span!("qk_norm_rope").entered();
    run_pair(&QkvCall::qk(q, k, Some(norms), Some(Rotation { table: rope, positions }))?)
}
