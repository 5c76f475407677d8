//! What the host and the kernels must agree on: kernels, parameter structs, constants and tilings.
//!
//! `build.rs` includes this module and writes [`header::c_headers`], with an assertion for
//! every size and offset, so the two sides cannot drift.

#[macro_use]
#[allow(dead_code, reason = "only build.rs writes the header")]
pub mod header;
pub mod amend;
pub mod encoding;
pub mod experts;
#[allow(dead_code, reason = "each architecture has some of them")]
pub mod kernels;
pub mod linear;
mod params;
pub mod recurrent;
mod tilings;

/// Whether a build for this compute capability has `int8_batch.cu`. These are the GeForce cards' and
/// their kin's, whose products in 16 bits with f32 sums run at a quarter of their rate in int8.
pub const fn has_int8_products(arch: u32) -> bool {
    matches!(arch, 86..=89 | 120..)
}

pub use params::*;
#[cfg_attr(not(feature = "cuda"), allow(unused_imports))]
pub use tilings::*;
