use super::math::{round_to, scale, vectorized};
use super::output::{Output, write_row};
use super::rows::{Rows, offset_of, read_indices};
use super::{norm::Norm, rope::rotate};
use crate::kernel::call::qkv::{Part, QkvCall};
use crate::kernel::call::rope_table::RopeTable;
use crate::kernel::inputs::{CachesMut, Inputs};
use candle_core::{CpuStorage, Result};

/// What is done to each head of one part.
struct Transform<'a> {
    source: Rows<'a>,
    norm: Option<Norm>,
    rope: Option<(&'a RopeTable, Rows<'a>)>,
    /// Axis by axis, if `pair_axes` names each pair's.
    positions: &'a [usize],
    pair_axes: Option<&'a [u32]>,
    tokens: usize,
}

impl<'a> Transform<'a> {
    fn new(
        call: &'a QkvCall,
        part: &'a Part,
        positions: &'a [usize],
        inputs: &Inputs<'a, CpuStorage>,
    ) -> Result<Self> {
        let table = call.rotation.filter(|_| part.rotated).map(|rotation| rotation.table);
        Ok(Self {
            source: Rows::new(inputs, &part.source)?,
            norm: part
                .norm
                .map(|norm| Norm::new(inputs, norm.into(), part.dims()[2]))
                .transpose()?,
            rope: table.zip(Rows::optional(inputs, table.map(|table| &table.angles))?),
            positions,
            pair_axes: call.rotation.and_then(|r| r.axes()).map(|axes| &axes.of_pairs[..]),
            tokens: part.dims()[0],
        })
    }

    /// `scratch` holds two heads.
    #[inline(always)]
    fn apply(&self, token: usize, head: usize, out: &mut [f32], scratch: &mut [f32]) {
        let (buffer, angles) = scratch.split_at_mut(out.len());
        match &self.norm {
            Some(norm) => norm.apply(self.source.at(&[token, head], buffer), out),
            None => self.source.copy(&[token, head], out),
        }
        if let Some((table, rows)) = &self.rope {
            let (columns, position) = (table.columns(out.len()), self.positions[token]);
            let (cos, sin) = angles[..table.dim()].split_at_mut(table.dim() / 2);
            let (cos, sin) = match self.pair_axes {
                None => (rows.at(&[position, 0], cos), rows.at(&[position, 1], sin)),
                Some(axes) => {
                    let mut first = 0;
                    for run in axes.chunk_by(PartialEq::eq) {
                        let position = self.positions[run[0] as usize * self.tokens + token];
                        rows.copy(&[position, 0, first], &mut cos[first..][..run.len()]);
                        rows.copy(&[position, 1, first], &mut sin[first..][..run.len()]);
                        first += run.len();
                    }
                    (&*cos, &*sin)
                }
            };
            buffer.copy_from_slice(out);
            rotate(&buffer[columns.clone()], cos, sin, table.interleaved, &mut out[columns]);
        }
    }
}

/// Returns the parts that go to no cache. Nothing is written unless every index is in range.
pub fn qkv(
    call: &QkvCall,
    inputs: &Inputs<CpuStorage>,
    mut caches: Option<CachesMut<CpuStorage>>,
) -> Result<CpuStorage> {
    let positions = match call.rotation {
        Some(r) => r.checked_positions(call.check, read_indices(inputs, r.positions)?)?,
        None => Vec::new(),
    };
    let slots = match call.store {
        Some(store) => store.checked_slots(call.check, read_indices(inputs, store.slots)?)?,
        None => Vec::new(),
    };

    let dtype = call.parts[0].source.dtype();
    let (mut result, mut filled) = (Output::new(dtype, call.result_len()), 0);
    for part in &call.parts {
        let transform = Transform::new(call, part, &positions, inputs)?;
        let [tokens, heads, dim] = part.dims();
        let Some((which, caches)) = part.cache.zip(caches.as_mut()) else {
            result.fill(
                filled,
                [tokens * heads, dim],
                2 * dim,
                #[inline(always)]
                |row, out, scratch| {
                    transform.apply(row / heads, row % heads, out, scratch);
                },
            );
            filled += part.source.elem_count();
            continue;
        };
        let layout = caches.layouts[which];
        let inverse_scale = call.store.map_or(1., |store| store.scales[which].recip());
        let (block_size, step) = (layout.dims()[1], layout.stride()[3]);
        let (mut row, mut scratch) = (vec![0.; dim], vec![0.; 2 * dim]);
        for (token, slot) in slots.iter().enumerate() {
            let Some(slot) = slot else { continue };
            for head in 0..heads {
                vectorized(
                    #[inline(always)]
                    || {
                        transform.apply(token, head, &mut row, &mut scratch);
                        round_to(dtype, &mut row);
                        scale(&mut row, inverse_scale);
                    },
                );
                let offset = offset_of(layout, &[slot / block_size, slot % block_size, head]);
                write_row(caches.storage(which), offset, step, &row);
            }
        }
    }
    Ok(result.0)
}
