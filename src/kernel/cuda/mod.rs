//! The ops on CUDA: each chooses a kernel, fills in its parameters and launches it.

pub mod activation;
pub mod amend;
pub mod attention;
pub mod copy;
mod cublas_lt;
pub mod experts;
pub mod graph;
mod launch;
pub mod linear;
pub mod memory;
mod modules;
#[cfg(feature = "nccl")]
pub mod nccl;
pub mod norm;
pub mod qkv;
pub mod readback;
pub mod recurrent;
pub mod rope;
pub mod sample;
pub mod staging;
pub mod stream_order;
mod tensor_map;
pub mod upload;
mod views;

pub use launch::Output;
