//! GroupNorm, alone and with SiLU.

use crate::support::*;
use anyhow::Context;
use candle_fused::{GroupNorm, reference};
use proptest::{collection::vec, prelude::*, sample::select};

fn layer(x: &[Tensor], groups: usize, silu: bool) -> candle_core::Result<GroupNorm> {
    let norm = GroupNorm::new(x[1].clone(), x[2].clone(), x[0].dim(1)?, groups, 1e-5)?;
    Ok(if silu { norm.with_silu() } else { norm })
}

fn inputs(dims: &[usize], dtype: DType) -> Result<Vec<Tensor>> {
    let mut random = Random::new(dims.iter().sum::<usize>() as u64);
    [dims, &dims[1..2], &dims[1..2]].iter().map(|dims| random.tensor(dims, 2., dtype)).collect()
}

fn check(
    device: &Device,
    dims: &[usize],
    groups: usize,
    silu: bool,
    (dtype, view): (DType, View),
) -> Result<()> {
    // A row of the comparison is a sample, as SiLU can leave a few neighbours all near zero.
    let fused = |x: &[Tensor]| Ok(vec![layer(x, groups, silu)?.forward(&x[0])?.flatten_from(1)?]);
    let plain = |x: &[Tensor]| {
        Ok(vec![reference::group_norm(&x[0], &layer(x, groups, silu)?)?.flatten_from(1)?])
    };
    compare(device, view, &inputs(dims, dtype)?, fused, plain)
        .with_context(|| format!("{dims:?} in {groups} groups of {dtype:?}, {view:?}"))
}

on_each_device! {
    fn drawn_shapes_views_and_dtypes(device) {
        let shape = (1..4usize, 1..5usize, 1..6usize, vec(select(&[2usize, 3, 8, 16][..]), 1..4));
        let cases = (shape, any::<bool>(), (select(&DTYPES[..]), select(&VIEWS[..])));
        for_all(80, cases, |((batch, groups, channels, rest), silu, layout)| {
            check(device, &[&[batch, groups * channels], &rest[..]].concat(), groups, silu, layout)
        })?;
    }

    fn groups_around_every_change_of_tiling(device) {
        // In packs: part of a block, a block, a cluster, and then two launches.
        for packs in [5, 10, 13, 14, 15, 16].into_iter().flat_map(|power| [1usize << power, (1 << power) + 2]) {
            check(device, &[1, 4, 4 * packs], 2, true, (DType::BF16, View::Fresh))?;
            check(device, &[2, 4, packs / 2], 2, false, (DType::F32, View::Misaligned))?;
        }
    }

    fn groups_larger_than_a_grid_has_room_for(device) {
        // The first has more groups than run at once. The second has more slices than a block has threads.
        check(device, &[5, 8, 70_001], 8, true, (DType::F16, View::Fresh))?;
        check(device, &[1, 3, 1_000_001], 1, false, (DType::F32, View::Fresh))?;
    }

    fn a_large_mean_leaves_the_variance(device) {
        let x = Tensor::new(&[[[1e6f32 - 2., 1e6 + 2.], [1e6 + 2., 1e6 - 2.]]], device)?;
        let ones = filled(1., &[1, 2, 1], DType::F32, device)?;
        let norm = GroupNorm::new(ones.clone(), ones, 2, 1, 0.)?;
        assert_eq!(values(&norm.forward(&x)?)?, [0., 2., 2., 0.]);
        assert_eq!(norm.forward(&x.narrow(0, 0, 0)?)?.dims(), [0, 2, 2]);
        assert_eq!(norm.forward(&x.narrow(2, 0, 0)?)?.dims(), [1, 2, 0]);
    }

    fn gradients_flow(device) {
        ensure_gradients(device, &inputs(&[2, 4, 3], DType::F32)?, |x| Ok(vec![layer(x, 2, true)?.forward(&x[0])?]))?;
    }

    fn bad_arguments_are_named(device) {
        let of = |dims: &[usize]| filled(1., dims, DType::F32, device).unwrap();
        let new = |channels, groups| GroupNorm::new(of(&[4]), of(&[4]), channels, groups, 1e-5);
        assert_error(new(4, 3), &["group_norm", "groups is 3", "4 channels"]);
        assert_error(new(0, 0), &["groups is 0"]);
        assert_error(new(4, 2)?.forward(&of(&[2, 4])), &["[2, 4]", "rank 3"]);
        assert_error(new(4, 2)?.forward(&of(&[2, 6, 3])), &["[batch, 4, ..]"]);
        assert_error(new(6, 2)?.forward(&of(&[2, 6, 3])), &["weight has shape [4], expected [6]"]);
    }
}

#[test]
fn the_reference_agrees_with_candle_nn() -> Result<()> {
    let theirs = |x: &[Tensor]| {
        let y =
            candle_nn::GroupNorm::new(x[1].clone(), x[2].clone(), 6, 3, 1e-5)?.forward(&x[0])?;
        Ok(vec![y.silu()?, y])
    };
    let ours = |x: &[Tensor]| {
        [true, false]
            .iter()
            .map(|&silu| reference::group_norm(&x[0], &layer(x, 3, silu)?))
            .collect()
    };
    compare(CPU, View::Fresh, &inputs(&[2, 6, 5, 7], DType::F32)?, theirs, ours)
}
