//! What a sequence's cross-attention reads: keys and values that are written once.

use super::pool::Pool;
use super::storage::Layer;
use super::{CacheError, PagedKvCache, Result, SeqId};
use crate::kernel::call::Check;
use crate::paged::reshape_and_cache_scaled;
use candle_core::Tensor;

const CHECK: Check = Check("store_source");

/// It never changes, so a fork shares it without a copy.
#[derive(Debug)]
pub struct Source {
    pub len: usize,
    /// The blocks of each group of cross-attention layers.
    pub tables: Vec<Vec<u32>>,
}

impl Source {
    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.tables.iter().flatten().copied()
    }

    pub fn release(&self, pool: &mut Pool) {
        self.blocks().rev().for_each(|block| pool.release(block));
    }
}

impl PagedKvCache {
    /// Stores what `seq` will [attend to](crate::Step::attend_cross) in the
    /// [cross-attention layers](crate::CacheLayer::cross). Call it once, before the sequence's first step.
    ///
    /// `layers` has the keys and values for each of those layers in turn, all `[tokens, kv_heads, dim]`. Each
    /// sequence may have another number of tokens, or none. A fork shares its source, and truncating keeps it.
    /// A sequence with a source takes no part in prefix reuse. If this fails, the sequence is as it was.
    ///
    /// ```
    /// use candle_core::{DType, Device, Tensor};
    /// use candle_fused::{AttentionOptions, CacheConfig, CacheLayer, PagedKvCache};
    /// let config = CacheConfig::new(&[CacheLayer::gqa(1, 1), CacheLayer::cross(1, 1)])?;
    /// let mut cache = PagedKvCache::new(config.num_blocks(2), DType::F32, &Device::Cpu)?;
    /// let (seq, encoded) = (cache.add_sequence(), Tensor::new(&[[[1f32]], [[5.]]], &Device::Cpu)?);
    /// cache.store_source(seq, &[(encoded.clone(), encoded)])?;
    ///
    /// let step = cache.begin_step(&[(seq, 1)])?;
    /// let q = Tensor::zeros((1, 1, 1), DType::F32, &Device::Cpu)?;
    /// assert_eq!(step.attend_cross(1, &q, &AttentionOptions::new(1.))?.to_vec3::<f32>()?, [[[3.]]]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn store_source(&mut self, seq: SeqId, layers: &[(Tensor, Tensor)]) -> Result<()> {
        let len = self.check_source(seq, layers)?;
        let (needed, pool) = (self.config.source_blocks_for(len), &mut self.sequences.pool);
        if needed > pool.free() {
            return Err(CacheError::OutOfBlocks { needed, free: pool.free() });
        }
        let (groups, pages) = (self.config.source_groups, len.div_ceil(self.config.block_size));
        let tables =
            (0..groups).map(|_| (0..pages).filter_map(|_| pool.take()).collect()).collect();
        let source = Source { len, tables };
        let written = self.write_source(&source, layers);
        self.workspace.leave();
        match written {
            Ok(()) => self.sequences.set_source(seq, source),
            Err(_) => source.release(&mut self.sequences.pool),
        }
        Ok(written?)
    }

    fn cross_layers(&self) -> impl Iterator<Item = &Layer> {
        self.storage.layers.iter().filter(|layer| layer.is_cross)
    }

    /// Returns the source's length.
    fn check_source(&self, seq: SeqId, layers: &[(Tensor, Tensor)]) -> Result<usize> {
        let invalid = |problem| Err(CacheError::Invalid(format!("{}: {problem}", CHECK.0)));
        let (given, wanted) = (layers.len(), self.cross_layers().count());
        if self.sequences.get(seq)?.source.is_some() {
            return invalid(format!("{seq:?} has a source already"));
        }
        let Some((first, _)) = layers.first().filter(|_| given == wanted) else {
            return invalid(format!(
                "{given} layers were given, and the cache has {wanted} from CacheLayer::cross"
            ));
        };
        let [len, ..] = CHECK.dims::<3>("a layer's keys", first, "[tokens, kv_heads, dim]")?;
        for (index, ((keys, values), layer)) in layers.iter().zip(self.cross_layers()).enumerate() {
            let shape = [&[len], &layer.keys.dims()[2..]].concat();
            CHECK.shape(&format!("layers[{index}].0"), keys, &shape)?;
            CHECK.shape(&format!("layers[{index}].1"), values, &shape)?;
        }
        Ok(len)
    }

    fn write_source(
        &self,
        source: &Source,
        layers: &[(Tensor, Tensor)],
    ) -> candle_core::Result<()> {
        self.workspace.enter(self.device())?;
        let block_size = self.config.block_size as u32;
        let slots_in = |blocks: &Vec<u32>| {
            let slots =
                blocks.iter().flat_map(|block| block * block_size..(block + 1) * block_size);
            Tensor::from_iter(slots.take(source.len), self.device())
        };
        if source.len == 0 {
            return Ok(());
        }
        let slots = source.tables.iter().map(slots_in).collect::<candle_core::Result<Vec<_>>>()?;
        layers.iter().zip(self.cross_layers()).try_for_each(|((keys, values), layer)| {
            let slots = &slots[layer.group - self.config.windows.len()];
            reshape_and_cache_scaled(keys, values, &layer.keys, &layer.values, slots, layer.scales)
        })
    }
}
