//! How large an engine's cache is.

use super::config::Settings;
use super::draft::MAX_PROPOSALS;
use super::{Model, ModelInfo};
use crate::cache::{CacheConfig, MIN_STATES, PagedKvCache};
use candle_core::{Result, bail};

/// The most that a cache on the CPU takes by default.
const HOST_CACHE_BYTES: usize = 2 << 30;
/// Recurrent states that are kept for each sequence: one in its prompt, and one in its answer.
const SAVED_STATES: usize = 2;
/// A proposal takes a state too, and a step and the one that is launched ahead have about this many at most.
const PROPOSAL_STATES: usize = 32;

#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn allocate_cache(
    model: &dyn Model,
    info: &ModelInfo,
    settings: &Settings,
) -> Result<PagedKvCache> {
    if info.vocab == 0 || info.context == 0 {
        bail!("the model has a vocabulary of {} and a context of {}", info.vocab, info.context);
    }
    let config = settings.block_size.into_iter().fold(info.cache.clone(), CacheConfig::block_size);
    let (block_bytes, state_bytes) = (config.block_bytes(info.dtype)?, config.state_bytes()?);
    let blocks_for =
        |len: usize| config.blocks_for(len.min(info.context), settings.step_tokens(&info.device));
    let mut needs: Vec<_> = settings.lengths.iter().copied().map(blocks_for).collect();
    needs.sort_unstable_by(|a, b| b.cmp(a));
    needs.truncate(settings.max_sequences);
    let (sequences, filled) = match needs.len() {
        0 => (
            settings.max_sequences,
            blocks_for(info.context).saturating_mul(settings.max_sequences),
        ),
        known => (known, needs.iter().copied().fold(0, usize::saturating_add)),
    };
    let blocks = settings.num_blocks.unwrap_or(filled);
    let proposals = sequences.saturating_mul(2 * MAX_PROPOSALS).min(PROPOSAL_STATES);
    let states = (sequences.saturating_mul(MIN_STATES + SAVED_STATES))
        .saturating_add(if settings.has_drafter { proposals } else { 0 });

    let room = match &info.device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(_) if settings.num_blocks.is_none() || state_bytes > 0 => {
            let profile = super::profile::Profile { model, info, settings, config: &config };
            profile.affordable_bytes(blocks, states)?
        }
        _ => {
            // The weights are loaded by now, and steps and requests need the other half.
            let half =
                crate::kernel::host_memory::available_bytes().map_or(usize::MAX, |bytes| bytes / 2);
            let own = half.min(HOST_CACHE_BYTES);
            info.group.as_ref().map_or(Ok(own), |group| group.least(own))?
        }
    };
    // States get half, and what the blocks don't want of the other half.
    let share = (room / 2).max(room.saturating_sub(blocks.saturating_mul(block_bytes)));
    let states = share.checked_div(state_bytes).map_or(0, |fit| fit.clamp(MIN_STATES, states));
    let budget = room.saturating_sub(states.saturating_mul(state_bytes)) / block_bytes;
    let allocate = |blocks| {
        let sized = config.clone().num_blocks(blocks).num_states(states);
        PagedKvCache::new(sized, info.dtype, &info.device)
    };
    Ok(match needs.first() {
        _ if settings.num_blocks.is_some() => allocate(blocks),
        // If there is no such memory, that sequence alone is refused.
        Some(&longest) if longest > budget && !info.device.is_cuda() => {
            allocate(longest).or_else(|_| allocate(budget))
        }
        _ => allocate(blocks.min(budget)),
    }?)
}
