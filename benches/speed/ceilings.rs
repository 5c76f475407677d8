//! What this GPU can do at best: plain copy and read kernels, and a large cuBLAS product.

use crate::bench::{Bench, Ceilings, Work};
use anyhow::Result;
use candle_core::{CudaDevice, DType, Storage, cuda::WrapErr};
use cudarc::driver::{LaunchConfig, PushKernelArg};

const KERNELS: &str = r#"
extern "C" __global__ void copy(const uint4 *__restrict__ from, uint4 *__restrict__ to) {
  for (int i = 0; i < PACKS; ++i) {
    const unsigned at = (blockIdx.x * PACKS + i) * blockDim.x + threadIdx.x;
    const uint4 pack = from[at];
    if (!READ_ONLY || (pack.x == 1 && pack.y == 2 && pack.z == 3 && pack.w == 4)) to[at] = pack;
  }
}"#;
const BYTES: usize = 1 << 29;
const THREADS: u32 = 256;

pub fn measure(bench: &Bench, cuda: &CudaDevice) -> Result<Ceilings> {
    let data = bench.random(BYTES / 4, DType::F32)?;
    let (storage, _) = data.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { unreachable!("it was made on this device") };
    let (from, to) = (storage.as_cuda_slice::<f32>()?, cuda.alloc_zeros::<f32>(BYTES / 4)?);
    let stream = cuda.cuda_stream();

    let stream_through = |name, read_only: bool, packs: u32, work| -> Result<f64> {
        let source = format!("#define READ_ONLY {read_only}\n#define PACKS {packs}\n{KERNELS}");
        let kernel = stream
            .context()
            .load_module(cudarc::nvrtc::compile_ptx(source)?)?
            .load_function("copy")?;
        let grid_dim = (BYTES as u32 / 16 / THREADS / packs, 1, 1);
        let config = LaunchConfig { grid_dim, block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the grid covers exactly the two buffers.
        let launch = |_| {
            unsafe { stream.launch_builder(&kernel).arg(from).arg(&to).launch(config) }
                .w()
                .map(|_| data.clone())
        };
        bench.time(name, "ceiling", work, launch)
    };
    let copied =
        2. * BYTES as f64 / stream_through("copy 512 MiB", false, 1, Work::Copied(2 * BYTES))?;
    let read = BYTES as f64 / stream_through("read 512 MiB", true, 4, Work::Read(BYTES))?;

    let (matrix, flops) = (bench.random((8192, 8192), DType::BF16)?, 2 * 8192usize.pow(3));
    let micros =
        bench.time("cuBLAS 8192^3", "ceiling", Work::Flops(flops), |_| matrix.matmul(&matrix))?;
    Ok(Ceilings { copied, read, flops: flops as f64 / micros })
}
