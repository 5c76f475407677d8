//! The convolution, the gated delta rule and their layer, on the caller's own states.

use crate::support::delta_case::{DeltaCase, Slots, batch_of, ensure_near};
use crate::support::*;
use anyhow::Context;
use candle_fused::recurrent::{GatedDeltaNet, RecurrentBatch, causal_conv_silu, gated_delta_rule};
use candle_fused::{CacheConfig, PagedKvCache, RmsNorm, reference};

/// On both sides of a short sequence's 8 tokens, a convolution's run of 32 and a chunk's 64.
const LENS: [usize; 12] = [1, 9, 64, 8, 65, 2, 63, 129, 31, 1, 33, 32];

type Conv = fn(&Tensor, &Tensor, &Tensor, &RecurrentBatch) -> candle_core::Result<Tensor>;

fn check_conv(
    device: &Device,
    view: View,
    [channels, taps]: [usize; 2],
    slots: &Slots,
    dtype: DType,
) -> Result<()> {
    let mut random = Random::new(taps as u64);
    let x = random.tensor(&[slots.tokens(), channels], 1., dtype)?;
    let weight =
        random.tensor(&[channels, taps], 0.6, if taps == 4 { DType::F32 } else { dtype })?;
    let before = slots.states(&mut random, &[taps - 1, channels])?;
    let inputs = [&[x, weight, before][..], &slots.tensors(DType::I64)?].concat();
    let run = |conv: Conv, t: Vec<Tensor>| {
        let y = conv(&t[0], &t[1], &t[2], &batch_of(&t[3..], slots.tokens()))?;
        anyhow::Ok((y, bits(&slots.written(&t[2].to_device(CPU)?, &inputs[2])?)?))
    };
    let each = |make: &dyn Fn(&Tensor) -> Result<Tensor>| {
        inputs.iter().map(make).collect::<Result<Vec<_>>>()
    };
    let (plain, _) = run(reference::causal_conv_silu, each(&|t| Ok(t.copy()?))?)?;
    let (exact, exact_states) = run(reference::causal_conv_silu, each(&exact)?)?;
    let (got, states) = run(causal_conv_silu, each(&|t| view.place(t, device))?)?;
    anyhow::ensure!(states == exact_states, "the states differ");
    ensure_close(&got, &plain, &exact)
}

/// Two key heads and four value heads.
fn layer(
    [key_dim, value_dim, taps]: [usize; 3],
    dtype: DType,
    device: &Device,
) -> Result<GatedDeltaNet> {
    let mut random = Random::new(5);
    let mut drawn = |dims: &[usize], mean: f64| {
        let rounded = (random.tensor(dims, 0.6, DType::F32)? + mean)?.to_dtype(DType::BF16)?;
        anyhow::Ok(rounded.to_dtype(dtype)?.to_device(device)?)
    };
    let (conv, norm) = (drawn(&[4 * (key_dim + value_dim), taps], 0.)?, drawn(&[value_dim], 1.)?);
    Ok(GatedDeltaNet::new(2, conv, drawn(&[4], -2.)?, drawn(&[4], 0.)?, RmsNorm::new(norm, 1e-6))?)
}

/// The layer on one sequence, in steps of a cache that holds another as well.
fn in_steps(layer: &GatedDeltaNet, projected: &Tensor, chunk: usize) -> Result<Tensor> {
    let layout = CacheConfig::gqa(1, 1, 8).states(layer.state_shapes().into());
    let mut cache =
        PagedKvCache::new(layout.num_blocks(32).num_states(4), DType::F32, projected.device())?;
    let (seq, other, tokens) = (cache.add_sequence(), cache.add_sequence(), projected.dim(0)?);
    let mut run = |first: usize| {
        let own = projected.narrow(0, first, chunk.min(tokens - first))?;
        let step = cache.begin_step(&[(other, 1), (seq, own.dim(0)?)])?;
        let both = Tensor::cat(&[&projected.narrow(0, 0, 1)?, &own], 0)?;
        let y =
            layer.forward(&both, [step.states(0)?, step.states(1)?], &step.recurrent_batch()?)?;
        step.commit();
        anyhow::Ok(y.narrow(0, 1, own.dim(0)?)?)
    };
    Ok(Tensor::cat(&(0..tokens).step_by(chunk).map(&mut run).collect::<Result<Vec<_>>>()?, 0)?)
}

on_each_device! {
    fn the_convolution_in_every_view_dtype_and_length(device) {
        for (view, dtype) in VIEWS.into_iter().flat_map(|view| DTYPES.map(|dtype| (view, dtype))) {
            check_conv(device, view, [24, 4], &Slots::new(&LENS), dtype).with_context(|| format!("{view:?} {dtype:?}"))?;
        }
        for size in [[1032, 4], [1, 2], [8, 3], [16, 5], [131, 16]] {
            for lens in [&[1, 1, 1, 1][..], &[2, 3, 40, 15]] {
                check_conv(device, View::Fresh, size, &Slots::new(lens), DType::BF16).with_context(|| format!("{size:?} {lens:?}"))?;
            }
        }
    }

    fn the_rule_in_every_view_dtype_and_length(device) {
        for (view, dtype) in VIEWS.into_iter().flat_map(|view| DTYPES.map(|dtype| (view, dtype))) {
            let lens = if view == View::Fresh { &LENS[..] } else { &[1, 10, 3] };
            DeltaCase::new([1, 32, 2, 24], lens, dtype)?.check(device, view).with_context(|| format!("{view:?} {dtype:?}"))?;
        }
    }

    fn the_rule_at_any_head_size(device) {
        for heads in [[2, 128, 4, 128], [1, 136, 1, 8], [1, 256, 1, 136], [1, 8, 3, 200], [3, 5, 3, 35], [1, 1, 1, 1]] {
            for lens in [&[1, 1, 1][..], &[70, 1, 12]] {
                DeltaCase::new(heads, lens, DType::BF16)?.check(device, View::Fresh).with_context(|| format!("{heads:?} {lens:?}"))?;
            }
        }
    }

    fn decay_near_zero_and_near_one(device) {
        for (dtype, logs) in DTYPES.into_iter().flat_map(|dtype| [[0., -1e-6], [-1e4, f32::NEG_INFINITY], [-90., -1e-3]].map(|logs| (dtype, logs))) {
            let mut case = DeltaCase::new([1, 32, 1, 16], &[140, 5], dtype)?;
            case.inputs[3] = Tensor::from_iter((0..145).map(|token| logs[usize::from(token % 29 > 3)]), CPU)?.unsqueeze(1)?;
            case.check(device, View::Fresh).with_context(|| format!("{dtype:?} {logs:?}"))?;
        }
    }

    fn equal_keys_and_keys_of_zero(device) {
        for (dtype, key) in DTYPES.into_iter().flat_map(|dtype| [0., 2.].map(|key| (dtype, key))) {
            let mut case = DeltaCase::new([1, 32, 1, 16], &[140, 5], dtype)?;
            case.inputs[1] = filled(key, &[145, 1, 32], dtype, CPU)?;
            case.inputs[2] = (&case.inputs[2] * 100.)?;
            // The worst case of a chunk: all of its 64 rounded terms then count in full.
            if key != 0. && device.is_cuda() {
                case.roundings = 64f64.sqrt();
            }
            case.check(device, View::Fresh).with_context(|| format!("{dtype:?} {key}"))?;
        }
    }

    fn a_sequence_of_32768_tokens_does_not_drift(device) {
        for dtype in [DType::F32, DType::BF16] {
            let mut case = DeltaCase::new([1, 32, 1, 16], &[32_768], dtype)?;
            case.inputs[3] = (&case.inputs[3] * 1e-3)?;
            case.check(device, View::Fresh)?;
        }
    }

    fn padding_writes_no_slot_and_a_nan_stays_in_its_sequence(device) {
        for lens in [[1, 1, 1, 1], [20, 3, 70, 9]] {
            let mut case = DeltaCase::new([1, 16, 2, 16], &lens, DType::F16)?;
            case.slots.write[2] = -1;
            check_conv(device, View::Fresh, [16, 4], &case.slots, DType::F16)?;
            let [clean, _] = case.run(device, View::Fresh)?;
            let spoilt = filled(f64::NAN, &[lens[1], 1, 16], DType::F16, CPU)?;
            case.inputs[1].slice_set(&spoilt, 0, lens[0])?;
            let [got, _] = case.run(device, View::Fresh)?;
            for (at, (got, clean)) in bits(&got)?.into_iter().zip(bits(&clean)?).enumerate() {
                assert_eq!(got, if (lens[0]..lens[0] + lens[1]).contains(&(at / 32)) { u64::MAX } else { clean });
            }
        }
    }

    fn an_index_out_of_range_touches_nothing_else(device) {
        let mut case = DeltaCase::new([1, 16, 1, 16], &[20, 3], DType::BF16)?;
        (case.slots.read, case.slots.write[0]) = (vec![2_000_000_000, 5], 5);
        if device.is_cpu() {
            assert_error(case.run(device, View::Fresh), &["gated_delta_rule", "read_slots[0] is 2000000000", "0..5"]);
            return Ok(());
        }
        case.slots.write[1] = 7;
        let (states, t) = (case.states.to_device(device)?, [&case.inputs[..], &case.slots.tensors(DType::I64)?].concat());
        let t = t.iter().map(|t| t.to_device(device)).collect::<Result<Vec<_>, _>>()?;
        let run = |starts: &Tensor| gated_delta_rule([&t[0], &t[1], &t[2]], &t[3], &t[4], &states, &RecurrentBatch::new(&t[5], &t[6]).token_starts(starts));
        assert!(values(&run(&t[7])?)?.iter().all(|x| x.is_nan()));
        for starts in [[0i64, 24, 23], [5, 1 << 40, -3], [23, 0, 23]] {
            run(&Tensor::new(&starts, device)?)?;
        }
        assert_eq!(bits(&states)?, bits(&case.states)?);
    }

    fn the_layer_whole_in_chunks_and_token_by_token(device) {
        let sizes = [[32, 32, 4], [16, 40, 3], [24, 136, 6]];
        for ((size @ [key_dim, value_dim, _], dtype), tiled) in sizes.into_iter().zip([DType::BF16, DType::F32, DType::F16]).flat_map(|case| [(case, false), (case, true)]) {
            let make = |dtype, device| layer(size, dtype, device).map(|l| if tiled { l.with_tiled_heads() } else { l });
            let projected = Random::new(6).tensor(&[70, 4 * key_dim + 8 * value_dim + 8], 1., dtype)?;
            let whole = |layer: GatedDeltaNet, x: &Tensor| {
                let wide = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
                let [conv, rule] = layer.state_shapes().map(|shape| Tensor::zeros([&[1], &shape[..]].concat(), wide, CPU));
                let slots = Slots { lens: vec![70], read: vec![0], write: vec![0] }.tensors(DType::U32)?;
                anyhow::Ok(layer.forward(x, [&conv?, &rule?], &batch_of(&slots, 70))?)
            };
            let (plain, want) = (whole(make(dtype, CPU)?, &projected)?, whole(make(DType::F64, CPU)?, &exact(&projected)?)?);
            for chunk in [70, 23, 8, 3, 1] {
                let got = in_steps(&make(dtype, device)?, &projected.to_device(device)?, chunk)?;
                ensure_as_close(&got, &plain, &want).with_context(|| format!("{size:?}, tiled {tiled}, by {chunk}"))?;
            }
        }
    }

    fn gradients_are_those_of_the_reference(device) {
        let case = DeltaCase::new([1, 4, 2, 3], &[3, 2], DType::F32)?;
        let slots = case.slots.tensors(DType::I64)?.map(|t| t.to_device(device).unwrap());
        let fresh = |states: &Tensor| states.to_device(device)?.copy();
        ensure_gradients(device, &case.inputs, |t| {
            Ok(vec![gated_delta_rule([&t[0], &t[1], &t[2]], &t[3], &t[4], &fresh(&case.states)?, &batch_of(&slots, 5))?])
        })?;
        let mut random = Random::new(1);
        let states = case.slots.states(&mut random, &[2, 4])?;
        let inputs = [random.tensor(&[5, 4], 1., DType::F32)?, random.tensor(&[4, 3], 1., DType::F32)?];
        ensure_gradients(device, &inputs, |t| Ok(vec![causal_conv_silu(&t[0], &t[1], &fresh(&states)?, &batch_of(&slots, 5))?]))?;
    }
}

#[test]
fn the_reference_is_the_plain_loop() -> Result<()> {
    let case = DeltaCase::new([2, 8, 6, 5], &[4, 1, 9], DType::F32)?;
    let t = case.inputs.iter().chain([&case.states]).map(exact).collect::<Result<Vec<_>>>()?;
    let slots = case.slots.tensors(DType::I32)?;
    let y = reference::gated_delta_rule(
        [&t[0], &t[1], &t[2]],
        &t[3],
        &t[4],
        &t[5],
        &batch_of(&slots, 14),
    )?;
    let got = [y, case.slots.written(&t[5], &case.states)?];
    got.iter()
        .zip(&case.exact()?)
        .try_for_each(|(got, exact)| ensure_near(got, exact, DType::F32, 1.))
}

#[test]
fn what_makes_no_sense_is_named_and_changes_nothing() -> Result<()> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, CPU).unwrap();
    let (x, weight, states) = ((zeros(&[3, 4]) + 1.)?, zeros(&[4, 2]), zeros(&[3, 1, 4]));
    let conv = |weight: &Tensor, states: &Tensor, slots: [&[i64]; 3]| {
        let [read, write, starts] = slots.map(|slots| indices(slots, DType::I64).unwrap());
        causal_conv_silu(
            &x,
            weight,
            states,
            &RecurrentBatch::new(&read, &write).token_starts(&starts),
        )
    };
    let sound: [&[i64]; 3] = [&[0, 1], &[0, 1], &[0, 2, 3]];
    assert_error(
        conv(&zeros(&[4, 17]), &states, sound),
        &["causal_conv_silu", "taps is 17", "2 to 16"],
    );
    assert_error(conv(&weight, &zeros(&[3, 4, 1]), sound), &["[3, 4, 1]", "[1, 4] for each slot"]);
    assert_error(conv(&weight, &states.to_dtype(DType::F16)?, sound), &["states' dtype", "f32"]);
    assert_error(conv(&weight, &zeros(&[1, 1, 4]).broadcast_as((3, 1, 4))?, sound), &["broadcast"]);
    assert_error(conv(&weight, &states, [&[0, 1], &[0, 3], &[0, 2, 3]]), &["write_slots[1] is 3"]);
    assert_error(
        conv(&weight, &states, [&[0, 1], &[1, 2], &[0, 2, 3]]),
        &["sequence 0 writes slot 1"],
    );
    assert_error(conv(&weight, &states, [&[0, 1], &[2, 2], &[0, 2, 3]]), &["writes slot 2"]);
    assert_error(conv(&weight, &states, [&[0, 1], &[0, 1], &[0, 3, 3]]), &["token_starts[2] is 3"]);
    assert_error(conv(&weight, &states, [&[0, 1], &[0, 1], &[0, 1, 2]]), &["token_starts[2] is 2"]);
    assert_eq!(values(&states)?, [0.; 12]);

    let none = indices::<u32>(&[], DType::U32)?;
    let empty =
        causal_conv_silu(&zeros(&[0, 4]), &weight, &states, &RecurrentBatch::new(&none, &none))?;
    assert_eq!(empty.dims(), [0, 4]);
    let run = |heads| DeltaCase::new(heads, &[1], DType::F32)?.run(CPU, View::Fresh);
    assert_error(run([2, 8, 3, 8]), &["value heads is 3", "2 key heads"]);
    assert_error(run([1, 257, 1, 8]), &["head size is 257", "1 to 256"]);
    let norm = RmsNorm::new(zeros(&[8]), 1e-6);
    assert_error(
        GatedDeltaNet::new(1, zeros(&[33, 4]), zeros(&[2]), zeros(&[2]), norm),
        &["channels is 33"],
    );

    // The rule's states are refused before the convolution's change.
    let (layer, slot) = (layer([8, 8, 2], DType::F32, CPU)?, indices(&[0], DType::U32)?);
    let (conv_states, projected) = (zeros(&[1, 1, 64]), (zeros(&[1, 104]) + 1.)?);
    let result =
        layer.forward(&projected, [&conv_states, &states], &RecurrentBatch::new(&slot, &slot));
    assert_error(result, &["GatedDeltaNet", "the rule's states", "[4, 8, 8]"]);
    assert_eq!(values(&conv_states)?, [0.; 64]);
    Ok(())
}
