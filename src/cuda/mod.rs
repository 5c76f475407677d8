//! The ops on CUDA: each chooses a kernel, fills in its parameters and launches it.

pub mod activation;
pub mod attention;
mod launch;
mod modules;
pub mod norm;
pub mod qkv;
pub mod rope;
mod views;
