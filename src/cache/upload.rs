//! Putting a step's metadata on the device.

use super::metadata::{Metadata, MetadataShape, Padding};
use super::sequences::Growth;
use super::{Feed, PagedKvCache};
#[cfg(feature = "cuda")]
use crate::kernel::cuda::{amend, graph::Arena, staging};
use candle_core::{Result, Tensor};

/// Where a graph reads its metadata.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct GraphInputs {
    pub padding: Padding,
    buffer: Tensor,
    /// Where the metadata begins in that. Before it is room for amendments.
    start: usize,
    metadata: Metadata,
}

#[cfg(feature = "cuda")]
impl GraphInputs {
    /// With room for sequences of so many pages.
    pub fn new(
        cache: &PagedKvCache,
        padding: Padding,
        pages: usize,
        arena: &mut Arena,
    ) -> Result<Self> {
        let shape = MetadataShape::padded(padding, pages, &cache.sequences);
        let start = Feed::most_amendments(shape) * amend::AMENDMENT_WORDS;
        let buffer = arena.input(cache.device().as_cuda_device()?, start + shape.words())?;
        let metadata = shape.views(&buffer.narrow(0, start, shape.words())?)?;
        Ok(Self { padding, buffer, start, metadata })
    }
}

pub fn metadata(
    cache: &PagedKvCache,
    growth: &Growth,
    feed: Feed,
    inputs: Option<&GraphInputs>,
) -> Result<Metadata> {
    let all = &cache.sequences;
    let shape = MetadataShape::new(growth, all, inputs.map(|inputs| inputs.padding));
    let mut words = shape.fill(growth, all);
    let amendments = if feed.is_empty() { Vec::new() } else { feed.amendments(shape, growth, all) };
    #[cfg(feature = "cuda")]
    if let candle_core::Device::Cuda(device) = cache.device() {
        let upload = |to| amend::upload(to, &words, &amendments, feed.sources());
        if let Some(GraphInputs { buffer, start, metadata, .. }) = inputs {
            return upload((buffer, *start)).map(|()| metadata.clone());
        }
        let start = amendments.len() * amend::AMENDMENT_WORDS;
        let buffer = staging::words(device, start + words.len())?;
        upload((&buffer, start))?;
        return shape.views(&buffer.narrow(0, start, words.len())?);
    }
    feed.amend_on_host(&amendments, &mut words)?;
    shape.views(&Tensor::from_vec(words, shape.words(), cache.device())?)
}
