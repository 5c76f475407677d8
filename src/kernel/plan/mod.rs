//! Which kernel runs, and with what grid. Nothing here touches a GPU, so it is tested without one.

pub mod attention;
mod dense_batch;
mod few;
mod int8;
pub mod linear;
mod packed_batch;
pub mod passes;
pub mod product;
pub mod recurrent;

/// What the choice depends on, of a GPU and of the build.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// The compute capability that the kernels were built for, as in 90.
    pub built_for: u32,
    /// The card's own.
    pub arch: u32,
    pub multiprocessors: usize,
    /// The most that one block can have.
    pub max_shared_bytes: usize,
    pub l2_bytes: usize,
    /// Whether cuBLAS takes FP8 with scales by row or by block.
    pub has_fp8_products: bool,
}

pub const FEW_TOKENS: usize = super::abi::FEW_TOKENS as usize;

/// The shared memory that the driver takes for each block.
const RESERVED_SHARED_BYTES: usize = 1 << 10;

impl Card {
    /// `mma.sync` on 16 x 8 x 16 tiles, and `cp.async`.
    pub fn has_mma(&self) -> bool {
        self.built_for >= 80
    }

    /// Clusters, and programmatic dependent launch (PDL).
    pub fn has_clusters(&self) -> bool {
        self.built_for >= 90
    }

    pub fn has_int8_products(&self) -> bool {
        super::abi::has_int8_products(self.built_for)
    }

    pub fn has_wgmma(&self) -> bool {
        self.built_for == 90 && self.arch == 90
    }

    /// The shared memory that each of `blocks` can have on one multiprocessor.
    pub fn shared_bytes_each(&self, blocks: usize) -> usize {
        (self.max_shared_bytes + RESERVED_SHARED_BYTES) / blocks / 1024 * 1024
            - RESERVED_SHARED_BYTES
    }

    /// What to do if the driver refuses a module with the error of this name.
    pub fn loading_advice(&self, error: &str) -> String {
        let Self { built_for, arch, .. } = *self;
        match error {
            "CUDA_ERROR_UNSUPPORTED_PTX_VERSION" | "CUDA_ERROR_INVALID_IMAGE"
                if !self.needs_own_build() =>
            {
                "the driver is older than the CUDA toolkit that built them. Update the driver, or \
                 build with a toolkit no newer than the version that nvidia-smi shows"
                    .into()
            }
            _ if arch != built_for => format!(
                "they were built for sm_{built_for} and this GPU is sm_{arch}. Build again with \
                 CUDA_COMPUTE_CAP={arch}"
            ),
            _ => "the driver refused them".into(),
        }
    }

    /// From sm_90 on, candle's kernels and some of ours run on no other architecture.
    fn needs_own_build(&self) -> bool {
        self.arch < self.built_for || self.built_for >= 90 && self.arch != self.built_for
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn cards() -> [Card; 8] {
        // Each one's compute capability, multiprocessors and KiB of shared memory for a block.
        let cards = [
            (75, 40, 64),
            (80, 108, 163),
            (86, 82, 99),
            (86, 16, 99),
            (89, 128, 99),
            (90, 132, 227),
            (100, 148, 227),
            (120, 170, 99),
        ];
        cards.map(|(arch, multiprocessors, kib)| Card {
            built_for: arch,
            arch,
            multiprocessors,
            max_shared_bytes: kib << 10,
            l2_bytes: 40 << 20,
            has_fp8_products: arch == 90,
        })
    }

    #[test]
    fn load_failures_say_what_to_do() {
        for (built_for, arch, error, advice) in [
            (90, 90, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "Update the driver"),
            (80, 120, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "Update the driver"),
            (90, 86, "CUDA_ERROR_INVALID_PTX", "CUDA_COMPUTE_CAP=86"),
            (90, 120, "CUDA_ERROR_INVALID_IMAGE", "CUDA_COMPUTE_CAP=120"),
            (89, 89, "CUDA_ERROR_UNKNOWN", "refused"),
        ] {
            let card = Card { built_for, arch, ..cards()[0] };
            assert!(card.loading_advice(error).contains(advice), "{error} on {card:?}");
        }
    }
}
