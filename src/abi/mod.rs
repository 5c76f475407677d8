//! What the host and the kernels must agree on: parameter structs, constants and tilings.
//!
//! `build.rs` includes this module and writes [`header::c_header`] to `abi.cuh`, with an assertion
//! for every size and offset, so the two sides cannot drift.

#[macro_use]
#[allow(dead_code, reason = "only build.rs writes the header")]
pub mod header;
mod params;
mod tilings;

pub use params::*;
pub use tilings::*;
