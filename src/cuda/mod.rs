//! The ops on CUDA: each chooses a kernel, fills in its parameters and launches it.

pub mod activation;
pub mod attention;
#[cfg(fp8_products)]
mod cublas_lt;
pub mod graph;
mod launch;
pub mod linear;
mod modules;
pub mod norm;
pub mod qkv;
pub mod rope;
pub mod sample;
mod tensor_map;
pub mod upload;
mod views;
