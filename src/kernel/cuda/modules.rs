//! The compiled kernels, and their loading onto a GPU.
//!
//! What is loaded is kept for the life of the process. So is a cuBLASLt handle, and neither changes
//! once it is there.

use crate::kernel::abi::kernels::Kernels;
use crate::kernel::plan::Card;
use candle_core::cuda::WrapErr;
use candle_core::{Error, Result, bail};
use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, DriverError};
use cudarc::nvrtc::Ptx;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

struct Image {
    name: &'static str,
    cubin: &'static [u8],
    /// For a GPU newer than the one that `cubin` was built for. Empty if it runs on no other.
    ptx: &'static str,
}

include!(concat!(env!("OUT_DIR"), "/images.rs"));

/// One GPU, and the kernels that have been loaded onto it.
pub struct Gpu {
    context: Arc<CudaContext>,
    pub card: Card,
    pub cublas_lt: super::cublas_lt::Handle,
    modules: Mutex<BTreeMap<&'static str, Arc<CudaModule>>>,
    kernels: Mutex<BTreeMap<String, Arc<Loaded>>>,
}

impl std::ops::Deref for Gpu {
    type Target = Card;

    fn deref(&self) -> &Card {
        &self.card
    }
}

/// A loaded kernel whose one argument is a `P`.
pub struct Kernel<P>(Arc<Loaded>, PhantomData<P>);

impl<P> std::ops::Deref for Kernel<P> {
    type Target = Loaded;

    fn deref(&self) -> &Loaded {
        &self.0
    }
}

pub struct Loaded {
    pub function: CudaFunction,
    /// Blocks that the whole GPU holds at once, at the size with which it was first asked for.
    pub resident_blocks: usize,
    /// Shared memory that a block takes before any that is dynamic.
    declared_bytes: usize,
}

/// A panic elsewhere cannot leave a table of loaded code half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn of(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        static GPUS: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.context.cu_ctx() == context.cu_ctx()) {
            return Ok(gpu.clone());
        }
        let attribute = |which| context.attribute(which).w().map(|value| value as usize);
        let (major, minor) = context.compute_capability().w()?;
        let gpu = Arc::new(Self {
            context: context.clone(),
            card: Card {
                built_for: ARCH,
                arch: (10 * major + minor) as u32,
                multiprocessors: attribute(
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                )?,
                max_shared_bytes: attribute(
                    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                )?,
                l2_bytes: attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
                has_fp8_products: cfg!(fp8_products) && [major, minor] == [9, 0],
            },
            cublas_lt: Default::default(),
            modules: Mutex::default(),
            kernels: Mutex::default(),
        });
        gpus.push(gpu.clone());
        Ok(gpu)
    }

    /// The dynamic shared memory with which exactly `blocks` of a kernel fill a multiprocessor.
    pub fn share_of_shared(&self, kernel: &Loaded, blocks: usize) -> u32 {
        self.shared_bytes_each(blocks).saturating_sub(kernel.declared_bytes) as u32
    }

    /// Loads a kernel, if this is its first use. `suffix` follows the stem in its name.
    pub fn kernel<P>(
        &self,
        Kernels { module, stem, .. }: Kernels<P>,
        suffix: &str,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<Kernel<P>> {
        let name = if suffix.is_empty() { stem.into() } else { [stem, suffix].join("_") };
        let mut kernels = lock(&self.kernels);
        if let Some(kernel) = kernels.get(&name) {
            return Ok(Kernel(kernel.clone(), PhantomData));
        }
        self.context.bind_to_thread().w()?;
        let function = self.module(module)?.load_function(&name).w()?;
        let declared = function.shared_size_bytes().w()? as usize;
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(limit, (self.max_shared_bytes - declared) as i32).w()?;
        let each = function.occupancy_max_active_blocks_per_multiprocessor(
            threads,
            shared_bytes as usize,
            None,
        );
        let resident_blocks = each.w()?.max(1) as usize * self.multiprocessors;
        let kernel = Arc::new(Loaded { function, resident_blocks, declared_bytes: declared });
        kernels.insert(name, kernel.clone());
        Ok(Kernel(kernel, PhantomData))
    }

    fn module(&self, name: &'static str) -> Result<Arc<CudaModule>> {
        let mut modules = lock(&self.modules);
        if let Some(module) = modules.get(name) {
            return Ok(module.clone());
        }
        let Some(image) = IMAGES.iter().find(|image| image.name == name) else {
            bail!("internal error: the {name} kernels were not built for sm_{ARCH}")
        };
        // Machine code runs within its major version alone; past that, the driver compiles.
        let code = match self.arch / 10 == ARCH / 10 {
            true => Ptx::from_binary(image.cubin.to_vec()),
            false => Ptx::from_src(image.ptx),
        };
        let module = self.context.load_module(code).map_err(|e| explain(e, self))?;
        modules.insert(name, module.clone());
        Ok(module)
    }
}

fn explain(error: DriverError, card: &Card) -> Error {
    let code = format!("{:?}", error.0);
    let advice = match error.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => super::launch::OUT_OF_MEMORY.into(),
        _ => card.loading_advice(&code),
    };
    Error::Msg(format!("cannot load candle-fused's kernels ({code}): {advice}"))
}
