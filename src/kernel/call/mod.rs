//! What each op is asked to do: its public option types, and its arguments once they are checked.
//!
//! The CPU code, the CUDA code and the reference all start from the same checked call.

pub mod activation;
pub mod attention;
mod attention_options;
mod check;
pub mod experts;
pub mod group_norm;
pub mod invariance;
pub mod layer_norm;
pub mod linear;
pub mod norm;
pub mod packed;
pub mod qkv;
pub mod recurrent;
pub mod rope;
pub mod rope_table;
pub mod router;
pub mod sample;
pub mod steering;
pub mod workspace;

pub use check::{Check, INDEX_LIMIT, without_backtrace};
