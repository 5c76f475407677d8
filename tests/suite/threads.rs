//! Which types may cross threads. Programs come to rely on it, and a private field can change it.

use candle_fused::scheduler::{Plan, Request, RequestId, Scheduler};
use candle_fused::*;

const fn movable<T: Send>() {}
const fn shareable<T: Send + Sync>() {}

// Checked by the compiler, in the CPU build and in the CUDA one.
const _: () = {
    movable::<(PagedKvCache, Workspace)>();
    shareable::<(Weight, Linear, GatedLinear, RmsNorm, RopeTable, gguf::Gguf)>();
    shareable::<(CacheConfig, RopeConfig, AttentionOptions, Sampling)>();
    shareable::<(Scheduler, Request, RequestId, Plan, SeqId, CacheError)>();
};
