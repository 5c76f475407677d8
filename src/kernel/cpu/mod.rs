//! The ops on the CPU: slice code that accumulates in f32. All of its `unsafe` is in `machine`.

pub mod activation;
pub mod attention;
pub mod linear;
#[allow(unsafe_code)]
mod machine;
mod math;
pub mod norm;
mod output;
pub mod qkv;
pub mod recurrent;
pub mod rope;
mod rows;
pub mod sample;

#[cfg(feature = "grammar")]
pub use machine::threads;
