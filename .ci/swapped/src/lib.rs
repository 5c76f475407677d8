//! Ten of candle-transformers' models on random weights, from three copies of that crate.

mod setting;

pub use setting::{Run, Setting, Size, relative_error};

/// As it is published.
#[path = "."]
pub mod stock {
    use ::stock::models as published;
    pub mod models;
    const HAS_FLASH_ATTN: bool = false;
}

/// With one line of its `Cargo.toml` changed.
#[path = "."]
#[allow(clippy::duplicate_mod, reason = "it is the same code on another crate")]
pub mod swapped {
    use ::swapped::models as published;
    pub mod models;
    const HAS_FLASH_ATTN: bool = false;
}

/// With our attention in place of candle-flash-attn's too.
#[path = "."]
#[allow(clippy::duplicate_mod, reason = "it is the same code on another crate")]
pub mod flash {
    use ::flash::models as published;
    pub mod models;
    const HAS_FLASH_ATTN: bool = true;
}

/// Each job's name, and how each of the three copies loads it.
pub fn jobs() -> impl Iterator<Item = (&'static str, [setting::Load; 3])> {
    let copies = [stock::models::JOBS, swapped::models::JOBS, flash::models::JOBS];
    (0..copies[0].len()).map(move |at| (copies[0][at].0, copies.map(|jobs| jobs[at].1)))
}
