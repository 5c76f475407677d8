//! The one place where device memory is allocated, addressed and handed to a kernel.
//!
//! Safety rests on three rules. Every address in a kernel's parameters comes from a [`Launcher`],
//! which keeps the buffer borrowed until the launch is queued. Every extent comes from a checked
//! call. And kernels bound every index that they read from device memory.

use super::graph;
use super::modules::{Gpu, Kernel, Loaded};
use crate::kernel::abi::Ptr;
use crate::kernel::abi::kernels::Kernels;
use crate::kernel::inputs::Inputs;
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Error, Layout, Result, Shape, Tensor, bail};
use candle_core::{Storage, op::BackpropOp};
use cudarc::driver::result::malloc_sync;
use cudarc::driver::sys::{self, CUlaunchAttribute, CUlaunchAttributeID, CUresult};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop};
use std::{cell::Cell, sync::Arc};

pub const OUT_OF_MEMORY: &str = "the GPU is out of memory. Use a smaller batch, cache or dtype, \
                                 or stop whatever else is using it";

/// The memory of an op's result.
pub enum Output {
    New(CudaStorage),
    /// A slot in the arena of the graph being captured.
    InArena(Tensor),
}

impl Output {
    pub fn into_tensor(self, shape: impl Into<Shape>) -> Result<Tensor> {
        match self {
            Self::New(storage) => {
                Ok(Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false))
            }
            Self::InArena(slot) => slot.reshape(shape.into()),
        }
    }
}

/// The stream that an op runs on, and its GPU.
pub struct Queue<'a> {
    pub device: &'a CudaDevice,
    pub gpu: Arc<Gpu>,
    stream: Arc<CudaStream>,
}

impl<'a> Queue<'a> {
    pub fn new(inputs: &Inputs<'a, CudaStorage>, tensor: &Tensor) -> Result<Self> {
        Self::on(&inputs.storage(tensor)?.device)
    }

    pub fn on(device: &'a CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        Ok(Self { device, gpu: Gpu::of(stream.context())?, stream })
    }

    /// Whether the latest launch was [paired](Grid::paired), so that the next may be too and start early.
    pub fn follows_paired(&self) -> bool {
        PAIRED_STREAM.get() == Some(self.stream.cu_stream())
    }

    /// Uninitialised memory for an op's result. Its kernel must write all of it.
    pub fn allocate(&self, dtype: DType, len: usize) -> Result<Output> {
        Ok(match graph::arena_slot(self.device, dtype, len)? {
            Some(slot) => Output::InArena(slot),
            None => Output::New(self.storage(dtype, len, false)?),
        })
    }

    /// Uninitialised 32-bit words that are dropped when the op returns.
    pub fn scratch(&self, words: usize) -> Result<CudaStorage> {
        self.storage(DType::F32, words, false)
    }

    /// The same as a tensor, which a graph keeps. That spares short kernels an allocation between them.
    pub fn scratch_tensor(&self, words: usize) -> Result<Tensor> {
        self.allocate(DType::F32, words)?.into_tensor(words)
    }

    pub fn storage(&self, dtype: DType, len: usize, outside_pool: bool) -> Result<CudaStorage> {
        if len.checked_mul(dtype.size_in_bytes()).is_none_or(|bytes| bytes > isize::MAX as usize) {
            bail!("cannot allocate {len} elements: {OUT_OF_MEMORY}");
        }
        let slice = match dtype {
            DType::F32 => CudaStorageSlice::F32(self.slice(len, outside_pool)?),
            DType::F16 => CudaStorageSlice::F16(self.slice(len, outside_pool)?),
            DType::BF16 => CudaStorageSlice::BF16(self.slice(len, outside_pool)?),
            DType::F64 => CudaStorageSlice::F64(self.slice(len, outside_pool)?),
            DType::U32 => CudaStorageSlice::U32(self.slice(len, outside_pool)?),
            _ => bail!("there is no CUDA kernel for {dtype:?}"),
        };
        Ok(CudaStorage { slice, device: self.device.clone() })
    }

    fn slice<T: DeviceRepr>(&self, len: usize, outside_pool: bool) -> Result<CudaSlice<T>> {
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: any bits are a valid number, the memory is new, and see `allocate`.
        let slice = unsafe {
            match outside_pool {
                true => malloc_sync(len * size_of::<T>())
                    .map(|at| self.stream.upgrade_device_ptr(at, len)),
                false => self.stream.alloc(len),
            }
        };
        match slice {
            Err(error) if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::Msg(
                format!("cannot allocate {} bytes: {OUT_OF_MEMORY}", len * size_of::<T>()),
            )),
            result => result.w(),
        }
    }

    pub fn launcher<'b>(&'b self, inputs: &'b Inputs<'b, CudaStorage>) -> Launcher<'b> {
        let Self { device, gpu, stream } = self;
        Launcher { device, gpu, stream, inputs, guards: Vec::with_capacity(8), in_place: false }
    }
}

/// How many blocks run, and how.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: u32,
    pub shared_bytes: u32,
    pub cluster: u32,
    paired: bool,
}

thread_local! {
    /// The stream of this thread's latest launch, if that was [paired](Grid::paired). Only speed
    /// depends on it.
    static PAIRED_STREAM: Cell<Option<sys::CUstream>> = const { Cell::new(None) };
}

impl Grid {
    pub fn new(blocks: usize, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0, cluster: 1, paired: false }
    }

    pub fn shared(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn in_clusters(self, cluster: u32) -> Self {
        Self { cluster, ..self }
    }

    /// Lets a multiprocessor hold no more than `blocks`, by asking for shared memory. A kernel that
    /// starts early would otherwise crowd onto the first few to come free.
    pub fn at_most(self, blocks: usize, gpu: &Gpu, kernel: &Loaded) -> Self {
        self.shared(self.shared_bytes.max(gpu.share_of_shared(kernel, blocks)))
    }

    /// The grid of a kernel for a few tokens, such as a GEMV or their attention. With programmatic
    /// dependent launch (PDL), two consecutive ones share each multiprocessor: the later prefetches
    /// while the earlier computes.
    ///
    /// That needs one block of each launch on each multiprocessor. So the grid is a multiple of their
    /// number, and every block asks for half of the shared memory. If two blocks of one launch landed
    /// together they would take twice as long, and the imbalance would pass on to later launches. For
    /// the same reason, PDL is on only behind another such kernel.
    pub fn paired(self, gpu: &Gpu, kernel: &Loaded) -> Self {
        let blocks = self.blocks.next_multiple_of(gpu.multiprocessors);
        Self { blocks, paired: true, ..self.at_most(2, gpu, kernel) }
    }
}

/// Hands out addresses, and launches the kernels that use them.
pub struct Launcher<'a> {
    pub device: &'a CudaDevice,
    pub gpu: &'a Gpu,
    stream: &'a CudaStream,
    inputs: &'a Inputs<'a, CudaStorage>,
    /// Each records, when dropped, that the stream has used its buffer.
    guards: Vec<SyncOnDrop<'a>>,
    /// Whether its kernels write a tensor that a caller may hold.
    pub in_place: bool,
}

macro_rules! with_slice {
    ($storage:expr, $slice:ident => $body:expr) => {
        match $storage {
            CudaStorageSlice::F32($slice) => $body,
            CudaStorageSlice::F64($slice) => $body,
            CudaStorageSlice::F16($slice) => $body,
            CudaStorageSlice::BF16($slice) => $body,
            CudaStorageSlice::F8E4M3($slice) => $body,
            CudaStorageSlice::U8($slice) => $body,
            CudaStorageSlice::U32($slice) => $body,
            CudaStorageSlice::I32($slice) => $body,
            CudaStorageSlice::I64($slice) => $body,
            _ => bail!("there is no CUDA kernel for this dtype"),
        }
    };
}

/// The address of a tensor's storage, for use in a graph, where cudarc tracks no events.
pub fn storage_address(tensor: &Tensor) -> Result<Ptr> {
    let Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else {
        bail!("an op's tensors are on different devices")
    };
    Ok(with_slice!(&storage.slice, slice => slice.device_ptr(slice.stream()).0))
}

/// The same for the tensor's first element.
pub fn address_of(tensor: &Tensor) -> Result<Ptr> {
    Ok(storage_address(tensor)? + start_of(tensor.layout(), tensor.dtype()))
}

/// The same for a tensor that a plain copy reads or writes as 32-bit words.
pub fn address_of_words(words: &Tensor) -> Result<Ptr> {
    if words.dtype() != DType::U32 || !words.is_contiguous() {
        bail!("internal error: {words:?} with strides {:?} is not contiguous u32", words.stride());
    }
    address_of(words)
}

/// Bytes from the start of a storage to the first element of a view.
pub fn start_of(layout: &Layout, dtype: DType) -> u64 {
    (layout.start_offset() * dtype.size_in_bytes()) as u64
}

impl<'a> Launcher<'a> {
    /// The address of a tensor's first element.
    pub fn read(&mut self, tensor: &Tensor) -> Result<Ptr> {
        Ok(self.shared(self.inputs.storage(tensor)?)? + start_of(tensor.layout(), tensor.dtype()))
    }

    /// The address of a locked [scratch tensor](Queue::scratch_tensor), which no other stream uses.
    pub fn scratch(&mut self, storage: &'a Storage) -> Result<Ptr> {
        let Storage::Cuda(storage) = storage else { bail!("scratch memory is not on the GPU") };
        self.shared(storage)
    }

    fn shared(&mut self, storage: &'a CudaStorage) -> Result<Ptr> {
        let (address, guard) = with_slice!(&storage.slice, slice => slice.device_ptr(self.stream));
        self.guards.push(guard);
        Ok(address)
    }

    /// The address of a storage that is written.
    pub fn write(&mut self, storage: &'a mut CudaStorage) -> Result<Ptr> {
        let (address, guard) =
            with_slice!(&mut storage.slice, slice => slice.device_ptr_mut(self.stream));
        self.guards.push(guard);
        Ok(address)
    }

    pub fn output(&mut self, output: &'a mut Output) -> Result<Ptr> {
        match output {
            Output::New(storage) => self.write(storage),
            Output::InArena(slot) => address_of(slot),
        }
    }

    /// Zeroes 32-bit words at an address that this launcher gave out for writing.
    pub fn zero_words(&self, address: Ptr, count: usize) -> Result<()> {
        // SAFETY: see the module's rules.
        unsafe { sys::cuMemsetD32Async(address, 0, count, self.stream.cu_stream()) }.result().w()
    }

    /// Loads and launches one of `kernels`.
    pub fn run<P: Copy>(
        &self,
        kernels: Kernels<P>,
        suffix: &str,
        grid: Grid,
        params: &P,
    ) -> Result<()> {
        self.launch(
            &self.gpu.kernel(kernels, suffix, grid.threads, grid.shared_bytes)?,
            grid,
            params,
        )
    }

    pub fn launch<P: Copy>(&self, kernel: &Kernel<P>, grid: Grid, params: &P) -> Result<()> {
        let Ok(blocks @ 1..) = i32::try_from(grid.blocks) else {
            bail!("a launch of {} blocks is more than CUDA allows; split the input", grid.blocks)
        };
        let paired_stream = grid.paired.then(|| self.stream.cu_stream());
        let starts_early = PAIRED_STREAM.replace(paired_stream) == paired_stream || !grid.paired;
        // SAFETY: these are plain C data, for which zeros are valid.
        let mut attributes: [CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        // Every kernel waits for the one before it by itself: see `await_previous_kernel`.
        attributes[0].id =
            CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[0].value.programmaticStreamSerializationAllowed = starts_early.into();
        attributes[1].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attributes[1].value.clusterDim.x = grid.cluster;
        attributes[1].value.clusterDim.y = 1;
        attributes[1].value.clusterDim.z = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: self.stream.cu_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: u32::from(self.gpu.has_clusters()) + u32::from(grid.cluster > 1),
        };
        let mut arguments = [std::ptr::from_ref(params).cast_mut().cast()];
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the driver copies `params` before it returns, and see the module's rules.
        let status = unsafe {
            let function = kernel.function.cu_function();
            sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), std::ptr::null_mut())
        };
        graph::note_launch(self.device, self.in_place);
        status.result().w()
    }
}
