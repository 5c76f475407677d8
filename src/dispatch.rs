//! Runs a checked call as one of candle's custom ops, or as tensor math where no kernel applies.
//!
//! candle's ops take at most three tensors and write at most one. Here a call may have any number.
//! Each distinct storage is locked once, in address order, so that neither aliased arguments nor
//! another thread can make a call hang.

use crate::inputs::{CachesMut, Few, Inputs};
#[cfg(feature = "cuda")]
use candle_core::CudaStorage;
use candle_core::{
    CpuStorage, CustomOp1, DType, InplaceOp1, Layout, Result, Shape, Storage, StorageRef, Tensor,
    bail, op::BackpropOp,
};
use std::cell::Cell;

/// A checked call that makes one contiguous result.
pub trait Kernel {
    fn name(&self) -> &'static str;
    /// Every tensor that the call reads.
    fn tensors(&self) -> Few<&Tensor>;
    fn cpu_fwd(&self, inputs: &Inputs<CpuStorage>) -> Result<CpuStorage>;
    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, inputs: &Inputs<CudaStorage>) -> Result<CudaStorage>;
}

/// A checked call that writes the key and value caches, and may make a result besides.
pub trait CacheKernel: Kernel {
    fn cpu_write(
        &self,
        inputs: &Inputs<CpuStorage>,
        caches: CachesMut<CpuStorage>,
    ) -> Result<Option<CpuStorage>>;
    #[cfg(feature = "cuda")]
    fn cuda_write(
        &self,
        inputs: &Inputs<CudaStorage>,
        caches: CachesMut<CudaStorage>,
    ) -> Result<Option<CudaStorage>>;
}

/// Whether only tensor math can serve: for gradients, on Metal, or in a dtype without kernels.
pub fn needs_reference(tensors: &[&Tensor]) -> bool {
    tensors.iter().any(|tensor| {
        let has_kernels = !tensor.dtype().is_float()
            || matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16);
        tensor.track_op() || tensor.device().is_metal() || !has_kernels
    })
}

/// Runs `kernel` into a tensor of `shape`, or `reference` if it [must](needs_reference).
pub fn run(
    kernel: &impl Kernel,
    like: &Tensor,
    shape: impl Into<Shape>,
    reference: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    let tensors = kernel.tensors();
    match needs_reference(&tensors) {
        true => reference(),
        false => run_with(kernel, &tensors, like, shape.into()),
    }
}

/// Runs `kernel` into a tensor of `shape`, with the dtype and device of `like`.
pub fn run_kernel(kernel: &impl Kernel, like: &Tensor, shape: impl Into<Shape>) -> Result<Tensor> {
    run_with(kernel, &kernel.tensors(), like, shape.into())
}

fn run_with(
    kernel: &impl Kernel,
    tensors: &[&Tensor],
    like: &Tensor,
    shape: Shape,
) -> Result<Tensor> {
    if shape.elem_count() == 0 {
        return Tensor::zeros(shape, like.dtype(), like.device());
    }
    let operands = Operand::sorted(tensors);
    let forward = Forward { kernel, operands: &operands, shape };
    operands[0].tensor.apply_op1_no_bwd(&forward).map(kept)
}

/// Runs a launch that joins several ops. Each of those has its own form for other devices.
#[cfg(feature = "cuda")]
pub fn run_joined(
    tensors: &[&Tensor],
    shape: impl Into<Shape>,
    launch: impl FnOnce(&Inputs<CudaStorage>) -> Result<CudaStorage>,
) -> Result<Tensor> {
    let storage = Storage::Cuda(with_inputs(&Operand::sorted(tensors), None, launch)?);
    Ok(kept(Tensor::from_storage(storage, shape, BackpropOp::none(), false)))
}

/// Lets a graph that is being captured hold on to a result.
fn kept(result: Tensor) -> Tensor {
    #[cfg(feature = "cuda")]
    let result = crate::cuda::graph::keep(result);
    result
}

/// Runs `kernel` on `[key_cache, value_cache]`. Its result, if it has one, gets `shape`.
pub fn run_on_caches(
    kernel: &impl CacheKernel,
    caches: [&Tensor; 2],
    shape: impl Into<Shape>,
) -> Result<Option<Tensor>> {
    let operands = Operand::sorted(&kernel.tensors());
    let caches = caches.map(Operand::new);
    let name = kernel.name();
    if operands.iter().any(|source| caches.iter().any(|cache| cache.address == source.address)) {
        bail!("{name}: an input shares its storage with the cache; copy it first");
    }
    if caches.iter().any(|cache| cache.tensor.layout().has_internal_overlap()) {
        bail!("{name}: a cache is a broadcast view, whose slots would overwrite each other");
    }
    let write = Write { kernel, operands: &operands, caches, result: Cell::new(None) };
    caches[write.first()].tensor.inplace_op1(&write)?;
    let wrap = |storage| Tensor::from_storage(storage, shape, BackpropOp::none(), false);
    Ok(write.result.take().map(wrap).map(kept))
}

#[derive(Clone, Copy)]
struct Operand<'a> {
    tensor: &'a Tensor,
    /// Equal for views of one storage.
    address: usize,
}

impl<'a> Operand<'a> {
    fn new(tensor: &'a Tensor) -> Self {
        Self { tensor, address: std::ptr::from_ref(&*tensor.storage_and_layout().0).addr() }
    }

    fn sorted(tensors: &[&'a Tensor]) -> Few<Self> {
        let mut operands: Few<_> = tensors.iter().copied().map(Self::new).collect();
        operands.sort_unstable_by_key(|operand| operand.address);
        operands
    }
}

trait Backend: Sized {
    fn within(storage: &Storage) -> Option<&Self>;
}

impl Backend for CpuStorage {
    fn within(storage: &Storage) -> Option<&Self> {
        if let Storage::Cpu(storage) = storage { Some(storage) } else { None }
    }
}

#[cfg(feature = "cuda")]
impl Backend for CudaStorage {
    fn within(storage: &Storage) -> Option<&Self> {
        if let Storage::Cuda(storage) = storage { Some(storage) } else { None }
    }
}

/// Calls `body` with every operand locked. `first` is the first's storage, if candle holds it.
fn with_inputs<S: Backend, T>(
    operands: &[Operand],
    first: Option<&S>,
    body: impl FnOnce(&Inputs<S>) -> Result<T>,
) -> Result<T> {
    let groups = || operands.chunk_by(|a, b| a.address == b.address);
    let unlocked = groups().skip(usize::from(first.is_some()));
    let guards: Few<StorageRef> = unlocked.map(|g| g[0].tensor.storage_and_layout().0).collect();
    let storages = first.map(Some).into_iter().chain(guards.iter().map(|guard| S::within(guard)));
    let mut inputs = Few::new();
    for (group, storage) in groups().zip(storages) {
        let Some(storage) = storage else { bail!("an op's tensors are on different devices") };
        inputs.extend(group.iter().map(|operand| (operand.tensor.id(), storage)));
    }
    body(&Inputs(&inputs))
}

struct Forward<'a, K> {
    kernel: &'a K,
    operands: &'a [Operand<'a>],
    shape: Shape,
}

impl<K: Kernel> CustomOp1 for Forward<'_, K> {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn cpu_fwd(&self, first: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let result = with_inputs(self.operands, Some(first), |inputs| self.kernel.cpu_fwd(inputs))?;
        Ok((result, self.shape.clone()))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, first: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let result =
            with_inputs(self.operands, Some(first), |inputs| self.kernel.cuda_fwd(inputs))?;
        Ok((result, self.shape.clone()))
    }
}

/// Holds the write lock of the cache at the lower address.
struct Write<'a, K> {
    kernel: &'a K,
    operands: &'a [Operand<'a>],
    caches: [Operand<'a>; 2],
    result: Cell<Option<Storage>>,
}

/// Holds the other cache's, inside a [`Write`].
struct SecondWrite<'a, K, S> {
    outer: &'a Write<'a, K>,
    first: Cell<Option<&'a mut S>>,
}

impl<K: CacheKernel> Write<'_, K> {
    fn first(&self) -> usize {
        usize::from(self.caches[1].address < self.caches[0].address)
    }

    fn lock_second<'a, S>(&'a self, first: &'a mut S) -> Result<()>
    where
        Self: Finish<S>,
        SecondWrite<'a, K, S>: InplaceOp1,
    {
        if self.caches[0].address == self.caches[1].address {
            return self.finish(self.ordered(first, None));
        }
        let second = SecondWrite { outer: self, first: Cell::new(Some(first)) };
        self.caches[1 - self.first()].tensor.inplace_op1(&second)
    }

    fn ordered<'a, S>(&'a self, first: &'a mut S, second: Option<&'a mut S>) -> CachesMut<'a, S> {
        let layouts = self.caches.map(|cache| cache.tensor.layout());
        match second {
            Some(keys) if self.first() == 1 => CachesMut { keys, values: Some(first), layouts },
            values => CachesMut { keys: first, values, layouts },
        }
    }
}

/// Runs the kernel once both caches are locked.
trait Finish<S> {
    fn finish(&self, caches: CachesMut<S>) -> Result<()>;
}

macro_rules! write_on {
    ($storage:ty, $variant:ident, $write:ident) => {
        impl<K: CacheKernel> Finish<$storage> for Write<'_, K> {
            fn finish(&self, caches: CachesMut<$storage>) -> Result<()> {
                let result = with_inputs(self.operands, None, |i| self.kernel.$write(i, caches))?;
                self.result.set(result.map(Storage::$variant));
                Ok(())
            }
        }
    };
}
write_on!(CpuStorage, Cpu, cpu_write);
#[cfg(feature = "cuda")]
write_on!(CudaStorage, Cuda, cuda_write);

impl<K: CacheKernel> InplaceOp1 for Write<'_, K> {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn cpu_fwd(&self, first: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.lock_second(first)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, first: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.lock_second(first)
    }
}

impl<'a, K: CacheKernel, S> SecondWrite<'a, K, S>
where
    Write<'a, K>: Finish<S>,
{
    fn finish(&self, second: &mut S) -> Result<()> {
        let Some(first) = self.first.take() else { bail!("internal error: a write ran twice") };
        self.outer.finish(self.outer.ordered(first, Some(second)))
    }
}

impl<K: CacheKernel> InplaceOp1 for SecondWrite<'_, K, CpuStorage> {
    fn name(&self) -> &'static str {
        self.outer.kernel.name()
    }

    fn cpu_fwd(&self, second: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.finish(second)
    }
}

#[cfg(feature = "cuda")]
impl<K: CacheKernel> InplaceOp1 for SecondWrite<'_, K, CudaStorage> {
    fn name(&self) -> &'static str {
        self.outer.kernel.name()
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("{}: the caches are on different devices", self.name())
    }

    fn cuda_fwd(&self, second: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.finish(second)
    }
}

/// Whether this thread is capturing a graph on `device`.
pub fn is_capturing(device: &candle_core::Device) -> bool {
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => crate::cuda::graph::is_capturing(device),
        _ => false,
    }
}
