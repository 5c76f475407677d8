//! candle-flash-attn's functions, against attention with their meaning written out as a mask.

use crate::support::*;
use anyhow::Context;
use candle_core::Result as Computed;
use candle_fused::{
    flash_attn, flash_attn_alibi, flash_attn_alibi_windowed, flash_attn_alibi_windowed_softcap,
    flash_attn_varlen, flash_attn_varlen_alibi, flash_attn_varlen_alibi_windowed,
    flash_attn_varlen_alibi_windowed_softcap, flash_attn_varlen_windowed, flash_attn_windowed,
    reference,
};
use proptest::{collection::vec, option, prelude::*, sample::select};

const HEADS: usize = 4;
const SCALE: f32 = 0.2;

#[derive(Clone, Copy, Debug)]
struct Form {
    left: Option<usize>,
    right: Option<usize>,
    has_alibi: bool,
    softcap: f32,
}

const FULL: Form = Form { left: None, right: None, has_alibi: false, softcap: 0. };
const CAUSAL: Form = Form { right: Some(0), ..FULL };

fn slopes(device: &Device) -> Computed<Tensor> {
    Tensor::new(&[0.5f32, 0.25, 0.125, 0.], device)
}

impl Form {
    /// For one sequence, as `[tokens, heads, dim]`.
    fn written_out(self, [q, k, v]: [Tensor; 3]) -> Computed<Tensor> {
        let (queries, keys) = (q.dim(0)? as i64, k.dim(0)? as i64);
        let slopes = slopes(CPU)?.to_vec1::<f32>()?;
        let addend = |at: i64| {
            let ahead = at % keys - (at / keys % queries + keys - queries);
            let within = |side: Option<usize>, far| side.is_none_or(|side| far <= side as i64);
            let slope = if self.has_alibi { slopes[(at / keys / queries) as usize] } else { 0. };
            let is_seen = within(self.left, -ahead) && within(self.right, ahead);
            if is_seen { -slope * ahead.abs() as f32 } else { f32::NEG_INFINITY }
        };
        let mask = Tensor::from_iter((0..HEADS as i64 * queries * keys).map(addend), CPU)?;
        let mask = mask.reshape((HEADS, queries as usize, keys as usize))?;
        let [q, k, v] = [q, k, v].map(|x| x.transpose(0, 1)?.unsqueeze(0));
        let cap = if self.softcap == 0. { 1. } else { self.softcap };
        reference::sdpa(&q?, &k?, &v?, Some(&mask), false, SCALE, cap)?.get(0)?.transpose(0, 1)
    }

    /// Through the shortest function that has this form.
    fn dense(self, x: &[Tensor]) -> Computed<Tensor> {
        let (Self { left, right, has_alibi, softcap }, slopes) = (self, &slopes(x[0].device())?);
        let (q, k, v, causal) = (&x[0], &x[1], &x[2], right.is_some());
        match (has_alibi, left.is_none() && right.unwrap_or(0) == 0) {
            _ if softcap != 0. => flash_attn_alibi_windowed_softcap(
                q,
                k,
                v,
                has_alibi.then_some(slopes),
                SCALE,
                left,
                right,
                softcap,
            ),
            (false, true) => flash_attn(q, k, v, SCALE, causal),
            (false, false) => flash_attn_windowed(q, k, v, SCALE, left, right),
            (true, true) => flash_attn_alibi(q, k, v, slopes, SCALE, causal),
            (true, false) => flash_attn_alibi_windowed(q, k, v, slopes, SCALE, left, right),
        }
    }

    fn varlen(self, x: &[Tensor], [most_q, most_k]: [usize; 2]) -> Computed<Tensor> {
        let (Self { left, right, has_alibi, softcap }, slopes) = (self, &slopes(x[0].device())?);
        let (q, k, v, at_q, at_k, causal) = (&x[0], &x[1], &x[2], &x[3], &x[4], right.is_some());
        match (has_alibi, left.is_none() && right.unwrap_or(0) == 0) {
            _ if softcap != 0. => flash_attn_varlen_alibi_windowed_softcap(
                q,
                k,
                v,
                has_alibi.then_some(slopes),
                at_q,
                at_k,
                most_q,
                most_k,
                SCALE,
                left,
                right,
                softcap,
            ),
            (false, true) => flash_attn_varlen(q, k, v, at_q, at_k, most_q, most_k, SCALE, causal),
            (false, false) => {
                flash_attn_varlen_windowed(q, k, v, at_q, at_k, most_q, most_k, SCALE, left, right)
            }
            (true, true) => {
                flash_attn_varlen_alibi(q, k, v, slopes, at_q, at_k, most_q, most_k, SCALE, causal)
            }
            (true, false) => flash_attn_varlen_alibi_windowed(
                q, k, v, slopes, at_q, at_k, most_q, most_k, SCALE, left, right,
            ),
        }
    }
}

fn forms() -> impl Strategy<Value = Form> {
    let side = || option::of(select(&[0usize, 0, 1, 17, 70, 1 << 40][..]));
    (side(), side(), any::<bool>(), select(&[0f32, 0., 3.][..]))
        .prop_map(|(left, right, has_alibi, softcap)| Form { left, right, has_alibi, softcap })
}

/// Q, K and V, whose leading dimensions are these.
fn operands([queries, keys]: [&[usize]; 2], dim: usize, dtype: DType) -> Result<Vec<Tensor>> {
    let mut random = Random::new(3);
    let shapes = [(queries, HEADS), (keys, 2), (keys, 2)];
    shapes
        .iter()
        .map(|(leading, heads)| random.tensor(&[leading, &[*heads, dim][..]].concat(), 1.5, dtype))
        .collect()
}

/// `lens` has each sequence's queries and keys.
fn check_varlen(
    device: &Device,
    form: Form,
    lens: &[[usize; 2]],
    told: Option<[usize; 2]>,
    (dim, dtype, view): (usize, DType, View),
) -> Result<()> {
    let starts = [0, 1].map(|side| {
        Vec::from_iter(
            (0..=lens.len()).map(|seq| lens[..seq].iter().map(|len| len[side]).sum::<usize>()),
        )
    });
    let longest = [0, 1].map(|side| lens.iter().map(|len| len[side]).max().unwrap_or(0));
    let mut inputs = operands([&starts[0][lens.len()..], &starts[1][lens.len()..]], dim, dtype)?;
    inputs.extend([indices(&starts[0], DType::U32)?, indices(&starts[1], DType::U32)?]);
    let plain = |x: &[Tensor]| {
        let one = |seq: usize| {
            let [q, k, v] = [(0, 0), (1, 1), (2, 1)]
                .map(|(i, side)| x[i].narrow(0, starts[side][seq], lens[seq][side]));
            form.written_out([q?, k?, v?])
        };
        let asked = (0..lens.len()).filter(|&seq| lens[seq][0] > 0);
        Ok(vec![Tensor::cat(&asked.map(one).collect::<Computed<Vec<_>>>()?, 0)?])
    };
    compare(device, view, &inputs, |x| Ok(vec![form.varlen(x, told.unwrap_or(longest))?]), plain)
        .with_context(|| format!("{form:?} for {lens:?}"))
}

on_each_device! {
    fn drawn_batches(device) {
        let sizes = (1..3usize, prop_oneof![1..4usize, 1..200usize], 1..300usize, select(&[40usize, 64, 128][..]));
        for_all(60, (forms(), sizes, select(&DTYPES[..]), select(&VIEWS[..])), |(form, (batch, queries, keys, dim), dtype, view)| {
            let plain = |x: &[Tensor]| {
                let each = (0..batch).map(|seq| form.written_out([x[0].get(seq)?, x[1].get(seq)?, x[2].get(seq)?]));
                Ok(vec![Tensor::stack(&each.collect::<Computed<Vec<_>>>()?, 0)?])
            };
            let fused = |x: &[Tensor]| form.dense(x).inspect(|y| assert!(y.is_contiguous())).map(|y| vec![y]);
            compare(device, view, &operands([&[batch, queries], &[batch, keys]], dim, dtype)?, fused, plain)
        })?;
    }

    fn drawn_sequences_of_mixed_lengths(device) {
        let lens = prop_oneof![vec([0..140usize, 0..200usize], 0..5), vec([0..3usize, 0..900usize], 0..20)];
        let layout = (select(&[40usize, 64, 128][..]), select(&DTYPES[..]), select(&VIEWS[..]));
        for_all(50, (forms(), lens, layout), |(form, lens, layout)| {
            check_varlen(device, form, &[&lens[..], &[[1, 5]]].concat(), None, layout)
        })?;
    }

    fn wrong_longest_lengths_change_no_result(device) {
        for (form, told) in [FULL, Form { left: Some(90), ..CAUSAL }].into_iter().flat_map(|form| [[0, 0], [1, 80], [usize::MAX; 2]].map(|told| (form, told))) {
            check_varlen(device, form, &[[150, 300], [1, 700], [3, 2]], Some(told), (64, DType::BF16, View::Fresh))?;
        }
    }

    fn starts_out_of_range_read_nothing(device) {
        for dtype in [DType::F32, DType::F16] {
            let x = operands([&[4], &[9]], 64, dtype)?.iter().map(|x| View::Fresh.place(x, device)).collect::<Result<Vec<_>>>()?;
            for (keys, longest) in [[0u32, 3, 10], [0, 3, 2], [0, 3, u32::MAX]].into_iter().flat_map(|keys| [(keys, [2, 6]), (keys, [1, 9])]) {
                let starts = [Tensor::new(&[0u32, 2, 4], device)?, Tensor::new(&keys, device)?];
                let result = FULL.varlen(&[&x[..], &starts].concat(), longest);
                if device.is_cpu() {
                    assert_error(result, &["flash_attn_varlen", "seqlens_k", "0 to 9"]);
                    continue;
                }
                let y = result?;
                assert!(values(&y.narrow(0, 0, 2)?)?.iter().all(|y| y.is_finite()));
                assert!(values(&y.narrow(0, 2, 2)?)?.iter().all(|y| y.is_nan()));
            }
        }
    }

    fn gradients_flow(device) {
        let form = Form { left: Some(2), has_alibi: true, softcap: 3., ..CAUSAL };
        ensure_gradients(device, &operands([&[2, 3], &[2, 5]], 4, DType::F32)?, |x| Ok(vec![form.dense(x)?]))?;
    }

    fn bad_arguments_are_named(device) {
        let of = |dims: &[usize]| filled(1., dims, DType::F32, device).unwrap();
        let (q, k, starts) = (of(&[1, 3, 4, 8]), of(&[1, 5, 2, 8]), Tensor::new(&[0u32, 3], device)?);
        assert_error(flash_attn(&q, &k, &q, 1., true), &["flash_attn", "v has shape [1, 3, 4, 8], expected [1, 5, 2, 8]"]);
        assert_error(flash_attn(&q.get(0)?, &k, &k, 1., true), &["[batch, seq, heads, dim]"]);
        let (q, k, one) = (q.get(0)?, k.get(0)?, starts.narrow(0, 0, 1)?);
        assert_error(flash_attn_varlen(&q, &k, &k, &starts, &one, 3, 5, 1., true), &["seqlens_k has shape [1], expected [2]"]);
        assert_error(flash_attn_varlen(&q, &k, &k, &one, &one, 3, 5, 1., true), &["seqlens_q has shape [1], expected [2]"]);
    }
}
