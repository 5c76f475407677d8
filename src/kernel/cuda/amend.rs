//! Uploading a step's metadata, and completing it from the sampler's results.

use super::launch::{Grid, Queue, address_of_words};
use super::staging;
use crate::kernel::abi::amend::{AmendParams, Amendment};
use crate::kernel::abi::{MAP_THREADS, kernels};
use crate::kernel::inputs::Inputs;
use candle_core::{Result, Tensor, bail};

pub const AMENDMENT_WORDS: usize = size_of::<Amendment>() / 4;

/// Writes `words` to `buffer` from `start` on, and amends them. The amendments go just before them, in the same copy.
pub fn upload<'a>(
    (buffer, start): (&Tensor, usize),
    words: &[u32],
    amendments: &[Amendment],
    sources: impl Iterator<Item = &'a Tensor>,
) -> Result<()> {
    let len = amendments.len() * AMENDMENT_WORDS;
    let Some(first) = start.checked_sub(len) else {
        bail!("internal error: a step has no room for its amendments")
    };
    let to = buffer.narrow(0, first, len + words.len())?;
    if amendments.is_empty() {
        return staging::upload(words, &to);
    }
    // SAFETY: an amendment is 32-bit numbers alone.
    let list = unsafe { std::slice::from_raw_parts(amendments.as_ptr().cast::<u32>(), len) };
    staging::upload(&[list, words].concat(), &to)?;

    let (address, count) = (address_of_words(&to)?, amendments.len() as u32);
    let mut params = AmendParams {
        amendments: address,
        words: address + 4 * len as u64,
        count,
        ..AmendParams::default()
    };
    for (index, source) in sources.enumerate() {
        params.sources[index] = address_of_words(source)?;
        if index == 0 {
            params.row_words = source.dim(1)? as u32;
        }
    }
    let grid = Grid::new(amendments.len().div_ceil(MAP_THREADS as usize), MAP_THREADS);
    Queue::on(buffer.device().as_cuda_device()?)?.launcher(&Inputs(&[])).run(
        kernels::AMEND,
        "",
        grid,
        &params,
    )
}
