//! Caches whose layers differ, and how their layers share one pool.
//!
//! A block is a slice of each of several *planes*, and a plane holds one layer, or several narrow
//! ones side by side. Layers of one window form as many *groups* as it takes to give each a plane,
//! and a sequence has a block table for each group. So any block serves any group, and the pool
//! needs no split between windowed layers and the others. Cross-attention layers form the last groups.

use crate::kernel::call::INDEX_LIMIT;
use std::cmp::Reverse;
use std::collections::BTreeMap;

const MAX_LAYERS: usize = 4096;

/// What one layer of a [cache](crate::CacheConfig::new) keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLayer {
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    window: Option<usize>,
    pub(super) is_cross: bool,
}

impl CacheLayer {
    /// A key and a value for each KV head.
    pub fn gqa(kv_heads: usize, head_dim: usize) -> Self {
        Self { kv_heads, head_dim, window: None, is_cross: false }
    }

    /// For cross-attention: the keys and values of a sequence's *source*, such as an encoder's output. They
    /// are [stored](crate::PagedKvCache::store_source) once, and then only
    /// [read](crate::Step::attend_cross).
    pub fn cross(kv_heads: usize, head_dim: usize) -> Self {
        Self { is_cross: true, ..Self::gqa(kv_heads, head_dim) }
    }

    /// Keeps only what a query with this sliding window can see. Older blocks go back to the pool.
    #[must_use]
    pub fn window(self, keys: impl Into<Option<usize>>) -> Self {
        Self { window: keys.into(), ..self }
    }

    fn width(&self) -> usize {
        self.kv_heads.saturating_mul(self.head_dim)
    }
}

/// Where a layer lies in each block of its group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub layer: CacheLayer,
    pub group: usize,
    pub plane: usize,
    /// In heads of the layer's own size.
    pub first_head: usize,
}

pub(super) struct Layout {
    /// Of each layer.
    pub places: Vec<Place>,
    /// Of each group, the widest first.
    pub windows: Vec<Option<usize>>,
    /// The groups of cross-attention layers, which follow those.
    pub source_groups: usize,
    pub planes: usize,
    pub plane_width: usize,
}

pub(super) fn place_layers(layers: &[CacheLayer]) -> Result<Layout, String> {
    let plane_width = plane_width(layers)?;
    // For each window, widest first: how many columns are taken in each of its planes.
    let mut kinds = BTreeMap::<_, Vec<usize>>::new();
    let kind = |layer: &CacheLayer| (layer.is_cross, Reverse(layer.window.unwrap_or(usize::MAX)));
    let place = |layer: &CacheLayer| {
        let taken = kinds.entry(kind(layer)).or_default();
        let fits =
            |used: &usize| used.next_multiple_of(layer.head_dim) + layer.width() <= plane_width;
        let plane = taken.iter().position(fits).unwrap_or(taken.len());
        taken.resize(taken.len().max(plane + 1), 0);
        let first_head = taken[plane].div_ceil(layer.head_dim);
        taken[plane] = first_head * layer.head_dim + layer.width();
        Place { layer: *layer, group: 0, plane, first_head }
    };
    let mut places: Vec<Place> = layers.iter().map(place).collect();

    let planes = planes_per_block(&kinds.values().map(Vec::len).collect::<Vec<_>>());
    let (mut windows, mut source_groups, mut first_groups) = (Vec::new(), 0, BTreeMap::new());
    for (&kind @ (is_cross, Reverse(keys)), taken) in &kinds {
        first_groups.insert(kind, windows.len());
        let (groups, window) = (taken.len().div_ceil(planes), (keys < INDEX_LIMIT).then_some(keys));
        match is_cross {
            true => source_groups = groups,
            false => windows.extend(std::iter::repeat_n(window, groups)),
        }
    }
    if windows.is_empty() {
        return Err(
            "every layer is for cross-attention, so none holds a sequence's own tokens".into()
        );
    }
    for Place { layer, group, plane, .. } in &mut places {
        (*group, *plane) = (first_groups[&kind(layer)] + *plane / planes, *plane % planes);
    }
    Ok(Layout { places, windows, source_groups, planes, plane_width })
}

/// The widest layer's columns, rounded up so that they are whole heads of every size.
fn plane_width(layers: &[CacheLayer]) -> Result<usize, String> {
    if !(1..=MAX_LAYERS).contains(&layers.len()) {
        return Err(format!("there are {} layers, expected 1 to {MAX_LAYERS}", layers.len()));
    }
    let mut unit = 1usize;
    for (index, layer) in layers.iter().enumerate() {
        if !(1..INDEX_LIMIT).contains(&layer.width()) || layer.window == Some(0) {
            return Err(format!(
                "layer {index} is {layer:?}, and a size in it is zero or too large"
            ));
        }
        if layer.is_cross && layer.window.is_some() {
            return Err(format!("layer {index} is for cross-attention, which takes no window"));
        }
        let (mut divisor, mut rest) = (unit, layer.head_dim);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        unit = (unit / divisor).saturating_mul(layer.head_dim);
        if unit >= INDEX_LIMIT {
            return Err(format!(
                "layer {index}'s head size has no small multiple in common with the others"
            ));
        }
    }
    Ok(layers.iter().map(CacheLayer::width).max().unwrap_or(0).next_multiple_of(unit))
}

/// `counts` has the planes of each window, widest first. More to a block means fewer tables to fill
/// at each step, but a window's last group may be left partly empty. That costs the most for the
/// widest, which holds the most tokens.
fn planes_per_block(counts: &[usize]) -> usize {
    let cost = |&planes: &usize| {
        let of_kind = |(index, count): (usize, &usize)| {
            let empty = count.next_multiple_of(planes) - count;
            count.div_ceil(planes) + empty * if index == 0 { 4 } else { 1 }
        };
        counts.iter().enumerate().map(of_kind).sum::<usize>()
    };
    (1..=counts.iter().copied().max().unwrap_or(1)).min_by_key(cost).unwrap_or(1)
}
