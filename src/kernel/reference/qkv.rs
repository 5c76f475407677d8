use super::{computed_wide, norm::normalize, read_indices, rope::rotate, widened};
use crate::kernel::call::norm::RmsNorm;
use crate::kernel::call::qkv::{Part, QkvCall, Rotation, Store};
use crate::kernel::call::rope_table::RopeTable;
use candle_core::{DType, Result, Tensor};

/// `[tokens, 2, dim / 2]`.
fn angles_of_tokens(call: &QkvCall, rotation: Rotation) -> Result<Tensor> {
    let Rotation { table: RopeTable { angles, .. }, positions } = rotation;
    let checked = rotation.checked_positions(call.check, read_indices(positions)?)?;
    let checked = Tensor::from_iter(checked.into_iter().map(|p| p as u32), angles.device())?;
    let Some(axes) = rotation.axes() else { return angles.index_select(&checked, 0) };
    let of_pairs = checked.reshape(positions.shape())?.index_select(&axes.on_device, 0)?.t()?;
    angles.gather(&Tensor::stack(&[&of_pairs; 2], 1)?.contiguous()?, 0)
}

fn transform(call: &QkvCall, part: &Part) -> Result<Tensor> {
    computed_wide(&part.source, |mut x| {
        if let Some(norm) = part.norm {
            x = normalize(&x, norm.into())?;
        }
        let Some(rotation) = call.rotation.filter(|_| part.rotated) else { return Ok(x) };
        let (table, angles) =
            (rotation.table, angles_of_tokens(call, rotation)?.to_dtype(x.dtype())?);
        let (cos, sin) = (angles.narrow(1, 0, 1)?, angles.narrow(1, 1, 1)?);

        let dim = part.dims()[2];
        let columns = table.columns(dim);
        let rotated =
            rotate(&x.narrow(2, columns.start, columns.len())?, &cos, &sin, table.interleaved)?;
        match (columns.start, dim - columns.end) {
            (0, 0) => Ok(rotated),
            (0, after) => Tensor::cat(&[rotated, x.narrow(2, columns.end, after)?], 2),
            (before, _) => Tensor::cat(&[x.narrow(2, 0, before)?, rotated], 2),
        }
    })
}

/// Converts to the cache's dtype, keeping finite values finite in f16.
fn for_cache(x: &Tensor, dtype: DType, scale: f32) -> Result<Tensor> {
    if dtype == DType::F8E4M3 {
        // This conversion saturates.
        return (x.to_dtype(DType::F32)? * f64::from(scale.recip()))?.to_dtype(dtype);
    }
    if dtype != DType::F16 || x.dtype() == DType::F16 {
        return x.to_dtype(dtype);
    }
    let (x, limit) = (widened(x)?, half::f16::MAX.to_f64());
    let finite = x.abs()?.lt(f64::INFINITY)?;
    finite.where_cond(&x.clamp(-limit, limit)?, &x)?.to_dtype(dtype)
}

/// Writes the parts that have a cache, and returns the others.
pub(crate) fn evaluate(call: &QkvCall) -> Result<Vec<Tensor>> {
    let (mut results, mut writes) = (Vec::new(), Vec::new());
    for part in &call.parts {
        let heads = transform(call, part)?;
        match part.cache {
            Some(which) => writes.push((which, heads)),
            None => results.push(heads),
        }
    }
    let Some(store) = call.store else { return Ok(results) };
    if !store.caches.iter().all(|cache| cache.is_contiguous()) {
        return Err(call.check.error("in f64 and on Metal, the caches must be contiguous"));
    }
    let slots = store.checked_slots(call.check, read_indices(store.slots)?)?;
    for (which, heads) in writes {
        let cache = store.caches[which].flatten_to(1)?;
        for (token, slot) in slots.iter().enumerate() {
            let Some(slot) = *slot else { continue };
            let row = for_cache(&heads.narrow(0, token, 1)?, cache.dtype(), store.scales[which])?;
            cache.slice_set(&row.force_contiguous()?, 0, slot)?;
        }
    }
    Ok(results)
}

pub(crate) fn evaluate_pair(call: &QkvCall) -> Result<(Tensor, Tensor)> {
    Ok((transform(call, &call.parts[0])?, transform(call, &call.parts[1])?))
}

/// Defines [`ops::qk_norm`](crate::ops::qk_norm).
pub fn qk_norm(q: &Tensor, k: &Tensor, norms: (&RmsNorm, &RmsNorm)) -> Result<(Tensor, Tensor)> {
    evaluate_pair(&QkvCall::qk(q, k, Some(norms), None)?)
}

/// Defines [`ops::qk_rope`](crate::ops::qk_rope).
pub fn qk_rope(
    q: &Tensor,
    k: &Tensor,
    rope: &RopeTable,
    positions: &Tensor,
) -> Result<(Tensor, Tensor)> {
    evaluate_pair(&QkvCall::qk(q, k, None, Some(Rotation { table: rope, positions }))?)
}

/// Defines [`ops::qk_norm_rope`](crate::ops::qk_norm_rope).
pub fn qk_norm_rope(
    q: &Tensor,
    k: &Tensor,
    norms: (&RmsNorm, &RmsNorm),
    rope: &RopeTable,
    positions: &Tensor,
) -> Result<(Tensor, Tensor)> {
    evaluate_pair(&QkvCall::qk(q, k, Some(norms), Some(Rotation { table: rope, positions }))?)
}

/// Defines [`paged::reshape_and_cache`](crate::paged::reshape_and_cache), for contiguous caches.
pub fn reshape_and_cache(
    key: &Tensor,
    value: &Tensor,
    key_cache: &Tensor,
    value_cache: &Tensor,
    slot_mapping: &Tensor,
) -> Result<()> {
    reshape_and_cache_scaled(key, value, key_cache, value_cache, slot_mapping, [1.; 2])
}

/// Defines [`paged::reshape_and_cache_scaled`](crate::paged::reshape_and_cache_scaled).
pub fn reshape_and_cache_scaled(
    key: &Tensor,
    value: &Tensor,
    key_cache: &Tensor,
    value_cache: &Tensor,
    slot_mapping: &Tensor,
    scales: [f32; 2],
) -> Result<()> {
    let store = Store { scales, ..Store::new([key_cache, value_cache], slot_mapping) };
    evaluate(&QkvCall::store(key, value, store)?).map(drop)
}

/// Defines [`paged::rope_and_cache`](crate::paged::rope_and_cache), for contiguous caches.
pub fn rope_and_cache(
    qkv: &Tensor,
    norms: Option<(&RmsNorm, &RmsNorm)>,
    rope: &RopeTable,
    positions: &Tensor,
    key_cache: &Tensor,
    value_cache: &Tensor,
    slot_mapping: &Tensor,
) -> Result<Tensor> {
    let store = Store::new([key_cache, value_cache], slot_mapping);
    let call = QkvCall::packed(qkv, norms, Rotation { table: rope, positions }, store)?;
    Ok(evaluate(&call)?.remove(0))
}
