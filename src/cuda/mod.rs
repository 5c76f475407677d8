//! The ops on CUDA: each chooses a kernel, fills in its parameters and launches it.

pub mod activation;
pub mod attention;
pub mod graph;
mod launch;
pub mod linear;
mod modules;
pub mod norm;
pub mod qkv;
pub mod rope;
pub mod sample;
mod views;
