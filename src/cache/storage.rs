//! The tensors that hold the pool.

use super::CacheError;
use super::config::{CacheConfig, Capacity, TokenLayout};
use super::layout::Place;
use crate::kernel::call::Check;
use crate::kernel::call::qkv::check_scales;
use candle_core::{DType, Device, Result, Tensor};

/// One layer's blocks, each view `[blocks, block_size, heads, dim]`.
#[derive(Clone, Debug)]
pub struct Layer {
    pub keys: Tensor,
    /// In a latent cache, the leading columns of `keys`.
    pub values: Tensor,
    /// The other columns, in a latent cache alone.
    pub rope_keys: Option<Tensor>,
    pub group: usize,
    pub is_cross: bool,
    pub scales: [f32; 2],
}

#[derive(Debug)]
pub struct Storage {
    /// The whole tensors, of which the layers are views.
    planes: Vec<Layer>,
    pub layers: Vec<Layer>,
    /// One for each of the config's shapes, with a slot in its first dimension.
    pub states: Vec<Tensor>,
    pub capacity: Capacity,
    pub device: Device,
}

impl Storage {
    pub fn new(
        config @ CacheConfig { places, fp8_scales, state_shapes, .. }: &CacheConfig,
        dtype: DType,
        device: &Device,
    ) -> std::result::Result<Self, CacheError> {
        let capacity @ Capacity { blocks, block_bytes, states: slots, state_bytes } =
            config.capacity(dtype)?;
        let bytes = (blocks * block_bytes).saturating_add(slots * state_bytes);
        let and_states = if slots > 0 { format!(" and {slots} states") } else { String::new() };
        let too_large = |cause: &dyn std::fmt::Display| {
            CacheError::Invalid(format!(
                "cannot allocate a KV cache of {blocks} blocks{and_states}, {} MiB. Use fewer blocks or \
                 smaller ones, or free some memory ({cause})",
                bytes >> 20
            ))
        };
        // candle aborts the process when the host refuses an allocation, so ask first.
        if device.is_cpu() {
            let mut probe = Vec::<u8>::new();
            probe.try_reserve_exact(bytes).map_err(|cause| too_large(&cause))?;
            std::hint::black_box(&probe);
        }
        let plane =
            |_| Layer::new(config, blocks, dtype, device).map_err(|cause| too_large(&cause));
        let planes = (0..config.planes).map(plane).collect::<std::result::Result<Vec<_>, _>>()?;
        let mut layers: Vec<_> = match places {
            Some(places) => {
                places.iter().map(|place| planes[place.plane].part(place)).collect::<Result<_>>()?
            }
            None => planes.clone(),
        };
        if let Some(scales) = fp8_scales.as_ref().filter(|_| dtype == DType::F8E4M3) {
            set_scales(&mut layers, scales)?;
        }
        let in_slots = |shape: &Vec<usize>| {
            Tensor::zeros([&[slots], &shape[..]].concat(), DType::F32, device)
                .map_err(|cause| too_large(&cause))
        };
        let states = state_shapes.iter().map(in_slots).collect::<std::result::Result<_, _>>()?;
        Ok(Self { planes, layers, states, capacity, device: device.clone() })
    }

    pub fn copy_block(&self, from: u32, to: u32) -> Result<()> {
        for layer in &self.planes {
            let separate_values = layer.rope_keys.is_none().then_some(&layer.values);
            for cache in [&layer.keys].into_iter().chain(separate_values) {
                #[cfg(feature = "cuda")]
                if cache.device().is_cuda() {
                    cache.inplace_op1(&crate::kernel::cuda::copy::CopyBlock { from, to })?;
                    continue;
                }
                // candle won't copy within one storage.
                let block = cache.narrow(0, from as usize, 1)?.force_contiguous()?;
                cache.slice_set(&block, 0, to as usize)?;
            }
        }
        Ok(())
    }
}

fn set_scales(layers: &mut [Layer], scales: &[[f32; 2]]) -> Result<()> {
    let (check, expected) = (Check("CacheConfig"), format_args!("{}, one a layer", layers.len()));
    check.that(scales.len() == layers.len(), "the number of FP8 scales", scales.len(), expected)?;
    for (layer, &[keys, values]) in layers.iter_mut().zip(scales) {
        layer.scales = [keys, if layer.rope_keys.is_some() { keys } else { values }];
        check_scales(check, layer.scales, DType::F8E4M3)?;
    }
    Ok(())
}

impl Layer {
    /// One layer's columns of a plane.
    fn part(&self, &Place { layer, group, first_head, .. }: &Place) -> Result<Self> {
        let heads = |plane: &Tensor| {
            let (blocks, block_size, ..) = plane.dims4()?;
            plane.reshape((blocks, block_size, (), layer.head_dim))?.narrow(
                2,
                first_head,
                layer.kv_heads,
            )
        };
        Ok(Self {
            keys: heads(&self.keys)?,
            values: heads(&self.values)?,
            rope_keys: None,
            group,
            is_cross: layer.is_cross,
            scales: [1.; 2],
        })
    }

    fn new(config: &CacheConfig, blocks: usize, dtype: DType, device: &Device) -> Result<Self> {
        match config.token {
            TokenLayout::Heads { kv_heads, head_dim } => {
                let both = Tensor::zeros(
                    (2, blocks, config.block_size, kv_heads, head_dim),
                    dtype,
                    device,
                )?;
                Ok(Self {
                    keys: both.get(0)?,
                    values: both.get(1)?,
                    rope_keys: None,
                    group: 0,
                    is_cross: false,
                    scales: [1.; 2],
                })
            }
            TokenLayout::Latent { latent_dim, rope_dim } => {
                let keys = Tensor::zeros(
                    (blocks, config.block_size, 1, latent_dim + rope_dim),
                    dtype,
                    device,
                )?;
                let rope_keys = Some(keys.narrow(3, latent_dim, rope_dim)?);
                Ok(Self {
                    values: keys.narrow(3, 0, latent_dim)?,
                    rope_keys,
                    keys,
                    group: 0,
                    is_cross: false,
                    scales: [1.; 2],
                })
            }
        }
    }
}
