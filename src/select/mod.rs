//! Which kernel runs, and with what grid. Nothing here touches a GPU, so it is tested without one.

pub mod linear;
mod packed_batch;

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
}

/// The shared memory that the driver takes for each block.
const RESERVED_SHARED_BYTES: usize = 1 << 10;

impl Card {
    /// `mma.sync` on 16 x 8 x 16 tiles, and `cp.async`.
    pub fn has_mma(&self) -> bool {
        self.built_for >= 80
    }

    /// Clusters, and launches that overlap the kernel before them.
    pub fn has_clusters(&self) -> bool {
        self.built_for >= 90
    }

    pub fn has_wgmma(&self) -> bool {
        self.built_for == 90 && self.arch == 90
    }

    /// The shared memory that each of `blocks` can have on one multiprocessor.
    pub fn shared_bytes_each(&self, blocks: usize) -> usize {
        (self.max_shared_bytes + RESERVED_SHARED_BYTES) / blocks / 1024 * 1024
            - RESERVED_SHARED_BYTES
    }
}
