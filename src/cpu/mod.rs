//! The ops on the CPU: safe slice code that accumulates in f32.

pub mod activation;
pub mod attention;
mod math;
pub mod norm;
pub mod qkv;
pub mod rope;
mod rows;
