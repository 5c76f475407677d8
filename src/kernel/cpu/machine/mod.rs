//! The processor's vector instructions and its cores, behind safe functions.

#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod simd;
pub mod threads;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use candle_core::{Result, bail};
use std::sync::LazyLock;

/// It rules out the instruction sets after the one that it names, so that one processor can test them all.
const VARIABLE: &str = "CANDLE_FUSED_MAX_SIMD";
#[cfg(target_arch = "x86_64")]
const LEVELS: &[&str] = &["portable", "avx2", "avx-vnni", "avx512", "avx512-bf16"];
#[cfg(not(target_arch = "x86_64"))]
const LEVELS: &[&str] = &["portable", "neon"];

/// An index into `LEVELS`. `None` if the variable names none of them.
static MAX_LEVEL: LazyLock<Option<usize>> = LazyLock::new(|| match std::env::var_os(VARIABLE) {
    Some(name) => LEVELS.iter().position(|&level| name == level),
    None => Some(LEVELS.len() - 1),
});

pub fn check_variable() -> Result<()> {
    if MAX_LEVEL.is_none() {
        bail!("{VARIABLE} must be one of {}, or not be set", LEVELS.join(", "));
    }
    Ok(())
}
