//! Mixtures of experts: the layer, and its router.
//!
//! ```
//! # use candle_core::{Device, Module, Tensor};
//! use candle_fused::experts::{Experts, Router};
//! use candle_fused::{Linear, Weight};
//! let (count, hidden, width) = (8, 64, 32);
//! let weight = |rows, columns| Weight::dense(Tensor::randn(0f32, 0.1, (rows, columns), &Device::Cpu)?);
//! let [gate, up] = [(); 2].map(|()| weight(count * width, hidden));
//! let layer = Experts::new(count, gate?, up?, weight(count * hidden, width)?)?
//!     .with_router(Linear::new(weight(count, hidden)?, None), Router::softmax(2).renormalized(true));
//! let y = layer.forward(&Tensor::randn(0f32, 1., (1, 5, hidden), &Device::Cpu)?)?;
//! assert_eq!(y.dims(), [1, 5, hidden]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod by_expert;
mod layer;

pub use crate::kernel::call::router::{Router, Routing};
pub use crate::nn::experts::layer::Experts;
