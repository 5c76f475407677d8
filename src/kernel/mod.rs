//! Everything below the public API: an op's checked call, and the three ways to compute it.

#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "the CPU needs only the encodings"))]
pub mod abi;
pub mod call;
pub mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
pub mod cuda;
pub mod dispatch;
pub mod host_memory;
pub mod inputs;
#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "the CPU needs only its own routes"))]
pub mod plan;
pub mod reference;
pub mod stock;
