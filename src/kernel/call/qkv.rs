//! What happens to heads between their projection and attention: norm, RoPE and the cache write.

use super::{Check, norm::RmsNorm, rope_table::PairAxes, rope_table::RopeTable};
use candle_core::{DType, Result, Tensor};

/// Q, K or V, as `[tokens, heads, dim]`.
pub struct Part<'a> {
    pub source: Tensor,
    pub norm: Option<&'a RmsNorm>,
    pub rotated: bool,
    /// Which cache receives it: 0 for keys and 1 for values. The parts with none follow each other
    /// in the call's result.
    pub cache: Option<usize>,
}

impl Part<'_> {
    pub fn dims(&self) -> [usize; 3] {
        let dims = self.source.dims();
        [dims[0], dims[1], dims[2]]
    }
}

#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub table: &'a RopeTable,
    pub positions: &'a Tensor,
}

/// Where a step's keys and values go.
#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub caches: [&'a Tensor; 2],
    pub slots: &'a Tensor,
    /// What keys and values are divided by on their way into an FP8 cache.
    pub scales: [f32; 2],
}

pub fn check_scales(check: Check, scales: [f32; 2], dtype: DType) -> Result<()> {
    let sound = scales.iter().all(|scale| (1e-12..=1e12).contains(scale));
    check.that(sound, "the cache's scale", scales, "1e-12 to 1e12")?;
    let expected = "1, as the cache is not FP8";
    check.that(dtype == DType::F8E4M3 || scales == [1.; 2], "the cache's scale", scales, expected)
}

impl<'a> Store<'a> {
    pub fn new(caches: [&'a Tensor; 2], slots: &'a Tensor) -> Self {
        Self { caches, slots, scales: [1.; 2] }
    }

    pub fn block_size(&self) -> usize {
        self.caches[0].dims()[1]
    }

    pub fn slot_count(&self) -> usize {
        self.caches[0].dims()[0] * self.block_size()
    }

    /// Each token's slot, or `None` for padding.
    pub fn checked_slots(&self, check: Check, slots: Vec<i64>) -> Result<Vec<Option<usize>>> {
        let checked = slots.into_iter().enumerate().map(|(token, slot)| {
            let padding = slot < 0 || slot == i64::from(u32::MAX);
            (!padding)
                .then(|| check.index("slot_mapping", [token], slot, self.slot_count()))
                .transpose()
        });
        checked.collect()
    }
}

impl<'a> Rotation<'a> {
    /// Present if the positions are `[axes, tokens]`.
    pub fn axes(&self) -> Option<&'a PairAxes> {
        self.table.axes.as_ref().filter(|_| self.positions.rank() == 2)
    }

    pub fn checked_positions(&self, check: Check, positions: Vec<i64>) -> Result<Vec<usize>> {
        let limit = self.table.positions();
        positions
            .into_iter()
            .enumerate()
            .map(|(i, p)| check.index("positions", [i], p, limit))
            .collect()
    }
}

pub type QkNorms<'a> = (&'a RmsNorm, &'a RmsNorm);

pub struct QkvCall<'a> {
    pub check: Check,
    /// If any part has a norm, the first part has one too.
    pub parts: Vec<Part<'a>>,
    pub rotation: Option<Rotation<'a>>,
    pub store: Option<Store<'a>>,
}

const HEADS: &str = "[tokens, heads, dim]";
pub const CACHE: &str = "[blocks, block_size, kv_heads, dim]";

impl<'a> QkvCall<'a> {
    pub fn qk(
        q: &Tensor,
        k: &Tensor,
        norms: Option<QkNorms<'a>>,
        rotation: Option<Rotation<'a>>,
    ) -> Result<Self> {
        let check = Check(match (norms, rotation) {
            (None, _) => "qk_rope",
            (_, None) => "qk_norm",
            _ => "qk_norm_rope",
        });
        let rotated = rotation.is_some();
        let part =
            |source: &Tensor, norm| Part { source: source.clone(), norm, rotated, cache: None };
        let parts = vec![part(q, norms.map(|n| n.0)), part(k, norms.map(|n| n.1))];
        Self { check, parts, rotation, store: None }.checked(&["q", "k"])
    }

    pub fn store(key: &Tensor, value: &Tensor, store: Store<'a>) -> Result<Self> {
        let part = |source: &Tensor, cache| Part {
            source: source.clone(),
            norm: None,
            rotated: false,
            cache,
        };
        let parts = vec![part(key, Some(0)), part(value, Some(1))];
        Self { check: Check("reshape_and_cache"), parts, rotation: None, store: Some(store) }
            .checked(&["key", "value"])
    }

    /// [`store`](Self::store), with the keys normalised and rotated first.
    #[cfg(feature = "models")]
    pub fn store_rotated(
        [key, value]: [&Tensor; 2],
        norm: Option<&'a RmsNorm>,
        rotation: Rotation<'a>,
        store: Store<'a>,
    ) -> Result<Self> {
        let mut call = Self { rotation: Some(rotation), ..Self::store(key, value, store)? };
        (call.parts[0].norm, call.parts[0].rotated) = (norm, true);
        call.checked(&["key", "value"])
    }

    pub fn packed(
        qkv: &Tensor,
        norms: Option<QkNorms<'a>>,
        rotation: Rotation<'a>,
        store: Store<'a>,
    ) -> Result<Self> {
        let check = Check("rope_and_cache");
        let [_, all_heads, _] = check.dims("qkv", qkv, HEADS)?;
        let [_, _, kv_heads, _] = check.dims("key_cache", store.caches[0], CACHE)?;
        let Some(heads) = all_heads.checked_sub(2 * kv_heads).filter(|&heads| heads > 0) else {
            let expected = format!("[tokens, heads + {kv_heads} + {kv_heads}, dim]");
            return Err(check.bad_shape("qkv", qkv, expected));
        };
        let part = |start, len, norm, rotated, cache| -> Result<Part> {
            Ok(Part { source: qkv.narrow(1, start, len)?, norm, rotated, cache })
        };
        let parts = vec![
            part(0, heads, norms.map(|n| n.0), true, None)?,
            part(heads, kv_heads, norms.map(|n| n.1), true, Some(0))?,
            part(heads + kv_heads, kv_heads, None, false, Some(1))?,
        ];
        Self { check, parts, rotation: Some(rotation), store: Some(store) }.checked(&["qkv"; 3])
    }

    fn checked(self, names: &[&str]) -> Result<Self> {
        let (check, first) = (self.check, &self.parts[0].source);
        check.float(names[0], first)?;
        let [tokens, ..] = check.dims::<3>(names[0], first, HEADS)?;
        check.countable("the number of tokens", &[tokens])?;
        for (index, (part, name)) in self.parts.iter().zip(names).enumerate() {
            let [_, heads, dim] = check.dims(name, &part.source, HEADS)?;
            check.operand(name, &part.source, &[tokens, heads, dim], first)?;
            check.countable("heads x dim", &[heads, dim])?;
            if let Some(norm) = part.norm {
                norm.check(check, ["q_norm's weight", "k_norm's weight"][index], &part.source)?;
            }
            if let Some(Rotation { table, .. }) = self.rotation.filter(|r| r.table.dim() > dim) {
                let expected = format!("heads of at least the table's {} columns", table.dim());
                return Err(check.bad_shape(name, &part.source, expected));
            }
            if let (Some(which), Some(Store { caches, .. })) = (part.cache, self.store) {
                let (cache, cache_name) = (caches[which], ["key_cache", "value_cache"][which]);
                let [blocks, block_size, ..] = check.dims::<4>("key_cache", caches[0], CACHE)?;
                check.shape(cache_name, cache, &[blocks, block_size, heads, dim])?;
                check.float(cache_name, cache)?;
                check.device(cache_name, cache, first)?;
                check.alike(cache_name, cache, caches[0])?;
                check.countable("the number of slots", &[blocks, block_size])?;
                check.that(cache.elem_count() > 0, "the cache's size", 0, "at least one slot")?;
            }
        }
        if let Some(rotation @ Rotation { table, positions }) = self.rotation {
            check.device("the RoPE table", &table.angles, first)?;
            let shape = [rotation.axes().map_or(0, |axes| axes.count), tokens];
            check.indices("positions", positions, &shape[usize::from(shape[0] == 0)..], first)?;
        }
        if let Some(store) = self.store {
            check.indices("slot_mapping", store.slots, &[tokens], first)?;
            check_scales(check, store.scales, store.caches[0].dtype())?;
            if self.tensors().into_iter().chain(store.caches).any(Tensor::track_op) {
                return Err(
                    check.error("gradients cannot flow through the cache; detach() the inputs")
                );
            }
        }
        Ok(self)
    }

    /// Every tensor that the call reads.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let sources = self.parts.iter().map(|part| &part.source);
        let weights = self.parts.iter().filter_map(|part| part.norm.map(RmsNorm::weight));
        let rotation = self.rotation.iter().flat_map(|r| [&r.table.angles, r.positions]);
        let axes = self.rotation.and_then(|r| r.axes()).map(|axes| &axes.on_device);
        let slots = self.store.map(|store| store.slots);
        sources.chain(weights).chain(rotation).chain(axes).chain(slots).collect()
    }

    /// Elements in the parts that go to no cache.
    pub fn result_len(&self) -> usize {
        self.parts
            .iter()
            .filter(|part| part.cache.is_none())
            .map(|part| part.source.elem_count())
            .sum()
    }
}
