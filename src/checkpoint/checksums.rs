//! Tells two checkpoints of one shape apart, such as a model and its fine-tune.

use super::Source;
use crate::nn::weight::load::Bytes;
use candle_core::Result;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// A model up to this size is read whole. Of a larger one, only this many bytes are sampled from
/// all its tensors, so that a rank needn't read the other ranks' shards.
const SAMPLED_BYTES: usize = 256 << 20;
/// A tensor's share is read in so many pieces, evenly spaced.
const PIECES: usize = 16;
const MIN_PIECE_BYTES: usize = 1 << 10;

impl Source {
    /// A checksum of each stored tensor, by its name.
    pub fn checksums(&self) -> Result<BTreeMap<String, u32>> {
        let tensors: Vec<(&str, Bytes, usize)> = match self {
            Self::Gguf(file) => file.stored_bytes().collect(),
            Self::Folder(folder) => folder.stored_bytes().collect(),
            Self::Other(_) => Vec::new(),
        };
        let most = match tensors.iter().map(|(.., len)| len).sum::<usize>() {
            ..=SAMPLED_BYTES => usize::MAX,
            _ => (SAMPLED_BYTES / PIECES / tensors.len()).max(MIN_PIECE_BYTES),
        };
        let checksum = |&(name, ref bytes, len): &(&str, Bytes, usize)| {
            let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), Vec::new());
            let spacing = len.div_ceil(PIECES).max(1);
            for start in (0..len).step_by(spacing) {
                hasher.update(bytes.get(start..len.min(start + spacing.min(most)), &mut buffer)?);
            }
            Ok((name.into(), hasher.finalize()))
        };
        tensors.par_iter().map(checksum).collect()
    }
}
