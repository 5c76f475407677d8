//! The kernel and tiling for a pass of attention.

use super::Card;
use crate::kernel::abi::{self, Tiling};
use crate::kernel::call::attention::{AttentionSizes, KernelTier};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    General,
    Decode,
    Ordered,
    Latent,
    Prefill,
    HopperLatent,
    HopperPrefill,
}

/// A tiling, and its place in its family's list.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub index: usize,
    pub tiling: Tiling,
}

/// Decode blocks for each multiprocessor.
const MANY_BLOCKS: usize = 4;

/// How a call's queries are laid out.
#[derive(Clone, Copy, Debug)]
pub enum Queries<'a> {
    Dense,
    Packed,
    /// Paged, with one for each sequence.
    OneEach,
    /// With each sequence's number, if the host knows them.
    Ragged(Option<&'a [usize]>),
}

/// All of a call that its plan depends on.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub sizes: AttentionSizes,
    /// The best that its dtypes, strides and options allow.
    pub tier: KernelTier,
    /// Whether V is the leading columns of K.
    pub latent: bool,
    pub queries: Queries<'a>,
    pub causal: bool,
    pub window: Option<usize>,
    /// The size of a key's elements.
    pub element_bytes: usize,
    pub invariant: bool,
    /// Whether the call has counters, with which a launch can merge its own parts.
    pub has_counters: bool,
    /// Whether the launch before it is paired: see `Grid::paired`.
    pub follows_paired: bool,
}

impl Attention<'_> {
    /// `short_rows` is the most that a sequence has on the short schedule, and `None` on the long one.
    pub fn choose(&self, short_rows: Option<usize>, card: &Card) -> (Family, Variant) {
        use KernelTier::{Hopper, Mma};
        let long = short_rows.is_none();
        let key_dim = self.sizes.key_dim;
        let few_blocks = self.sizes.seqs * self.sizes.kv_heads <= card.multiprocessors;
        // A kernel for much wider heads would spend most of its time on padding.
        let snug =
            |tiling: &Tiling| 3 * tiling.key_dim as usize <= 4 * key_dim || tiling.key_dim <= 64;
        // A Hopper tile is 64 rows, and would be mostly idle on what fits one of `latent`'s.
        let one_tile = short_rows.is_some_and(|rows| rows <= abi::LATENT[0].rows as usize);
        // For wide heads, the latent kernels do better: they read V within K.
        let apart = !self.latent || key_dim <= 256;
        let families = [
            (apart && long, Hopper, Family::HopperPrefill, abi::HOPPER_PREFILL),
            (apart && long, Mma, Family::Prefill, abi::PREFILL),
            (apart && !long, Mma, Family::Decode, abi::DECODE),
            (self.latent && !one_tile, Hopper, Family::HopperLatent, abi::HOPPER_LATENT),
            (self.latent, Mma, Family::Latent, abi::LATENT),
        ];
        let mut usable =
            families.into_iter().filter(|&(applies, tier, ..)| applies && self.allows(tier, card));
        let tuned = usable.find_map(|(_, tier, family, tilings)| {
            // Decode blocks of eight warps fill a multiprocessor, and pay only when blocks are few.
            let busy = |t: &Tiling| family != Family::Decode || t.threads <= 128 || few_blocks;
            let variant = self.first_fit(tilings, card, busy)?;
            let variant = if family == Family::Decode {
                self.for_many_blocks(tilings, variant, card)
            } else {
                variant
            };
            (tier < Hopper || snug(&variant.tiling)).then_some((family, variant))
        });
        tuned.unwrap_or((Family::General, Variant { index: 0, tiling: abi::GENERAL[0] }))
    }

    /// The variant of `qkv_decode.cu`, if it takes these shapes.
    pub fn qkv_decode(&self, card: &Card) -> Option<Variant> {
        let holds_group = |t: &Tiling| (1..=t.rows as usize).contains(&self.sizes.group());
        let variant = self.first_fit(abi::QKV_DECODE, card, holds_group)?;
        self.allows(KernelTier::Mma, card)
            .then(|| self.for_many_blocks(abi::QKV_DECODE, variant, card))
    }

    /// A decode block spends half of a short context's time on starting up. Where there are many, small ones share a
    /// multiprocessor, so that some read while others start.
    fn for_many_blocks(&self, tilings: &[Tiling], usual: Variant, card: &Card) -> Variant {
        let is_many = self.sizes.seqs * self.sizes.kv_heads >= MANY_BLOCKS * card.multiprocessors;
        let is_small = |tiling: &Tiling| {
            is_many && tiling.key_dim == usual.tiling.key_dim && tiling.threads == 64
        };
        self.first_fit(tilings, card, is_small).unwrap_or(usual)
    }

    /// The variant of `ordered.cu` that gives a few queries the bits of many, if there is one.
    pub fn ordered(&self, card: &Card) -> Option<Variant> {
        let (twin, tilings) = match card.built_for {
            90 => (Family::HopperPrefill, abi::HOPPER_ORDERED),
            _ => (Family::Prefill, abi::ORDERED),
        };
        let (family, Variant { tiling: long, .. }) = self.choose(None, card);
        // Only dense attention has masks, which the two kernels add in different ways.
        let applies = family == twin && !matches!(self.queries, Queries::Dense);
        self.first_fit(tilings, card, |tiling| applies && tiling.keys == long.keys)
    }

    fn allows(&self, tier: KernelTier, card: &Card) -> bool {
        tier <= self.tier
            && if tier == KernelTier::Hopper { card.has_wgmma() } else { card.has_mma() }
    }

    /// The tuned kernels declare no shared memory beyond their tiling's.
    fn first_fit(
        &self,
        tilings: &[Tiling],
        card: &Card,
        suits: impl Fn(&Tiling) -> bool,
    ) -> Option<Variant> {
        let index = tilings.iter().position(|tiling| {
            self.sizes.key_dim <= tiling.key_dim as usize
                && self.sizes.value_dim <= tiling.widest_values() as usize
                && tiling.shared_bytes as usize <= card.max_shared_bytes
                && suits(tiling)
        })?;
        Some(Variant { index, tiling: tilings[index] })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::kernel::plan::tests::cards;

    pub fn calls(
        [key_dim, value_dim]: [usize; 2],
        latent: bool,
    ) -> impl Iterator<Item = Attention<'static>> {
        let batches = [[1, 8, 8], [1, 32, 8], [1, 16, 1], [64, 28, 4], [1024, 64, 8]];
        batches.into_iter().map(move |[seqs, heads, kv_heads]| {
            let (tokens, blocks, block_size, capacity) = (1, 64, 16, 1024);
            #[rustfmt::skip]
            let sizes = AttentionSizes {
                seqs, tokens, heads, kv_heads, key_dim, value_dim, blocks, block_size, capacity,
            };
            let (tier, queries) = (KernelTier::Hopper, Queries::OneEach);
            Attention {
                sizes,
                tier,
                latent,
                queries,
                causal: true,
                window: None,
                element_bytes: 2,
                invariant: false,
                has_counters: true,
                follows_paired: true,
            }
        })
    }

    #[test]
    fn every_card_gets_a_tuned_kernel_that_fits_it() {
        let heads = (8..=512).step_by(8).map(|dim| [dim; 2]).chain([[192, 128]]);
        let all = heads.flat_map(|dims| calls(dims, false)).chain(calls([576, 512], true));
        for (call, card) in all.flat_map(|call| cards().map(|card| (call, card))) {
            let context = format!("{call:?} on {card:?}");
            let fits = |variant: Variant| {
                let (Tiling { key_dim, shared_bytes, .. }, value_dim) =
                    (variant.tiling, variant.tiling.widest_values());
                call.sizes.key_dim <= key_dim as usize
                    && call.sizes.value_dim <= value_dim as usize
                    && shared_bytes as usize <= card.max_shared_bytes
            };
            for short_rows in [None, Some(1), Some(16), Some(64)] {
                let (family, variant) = call.choose(short_rows, &card);
                let on_hopper = matches!(family, Family::HopperLatent | Family::HopperPrefill);
                assert_eq!(family == Family::General, card.arch == 75, "{context}");
                assert!(family == Family::General || fits(variant), "{context}");
                assert!(!on_hopper || card.arch == 90, "{context}");
            }
            let fused = call.qkv_decode(&card);
            assert_eq!(
                fused.map(fits),
                (card.arch > 75 && call.sizes.key_dim <= 256).then_some(true),
                "{context}"
            );
        }
    }

    #[test]
    fn wide_heads_and_a_low_tier_take_the_general_kernel() {
        let capped =
            calls([64; 2], false).map(|call| Attention { tier: KernelTier::General, ..call });
        for call in calls([520; 2], false).chain(capped) {
            for card in cards() {
                assert_eq!(
                    [None, Some(1)].map(|rows| call.choose(rows, &card).0),
                    [Family::General; 2]
                );
                assert!(call.qkv_decode(&card).is_none());
            }
        }
    }

    /// Only with PDL do two launches share a multiprocessor.
    #[test]
    fn a_decode_block_leaves_half_of_a_hopper_multiprocessor() {
        let hopper = cards().into_iter().find(|card| card.arch == 90).unwrap();
        let half = hopper.shared_bytes_each(2);
        assert!(abi::QKV_DECODE.iter().all(|tiling| tiling.shared_bytes as usize <= half));
    }
}
