//! Weights, and the layers that own them.

mod delta_net;
pub mod embedding;
pub mod experts;
pub mod latent;
pub mod linear;
pub mod lowbit;
pub mod recurrent;
pub mod weight;
