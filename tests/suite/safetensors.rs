//! The safetensors reader, on folders written here.

use crate::support::checkpoints::*;
use crate::support::*;
use ::safetensors::Dtype;
use candle_fused::{Weight, safetensors::Safetensors};
use serde_json::json;

fn changed(checkpoint: Checkpoint, change: impl FnOnce(&mut Files)) -> Result<tempfile::TempDir> {
    let (mut files, _) = checkpoint.draw([32, 256], &mut Random::new(1))?;
    files.put("head.weight", &filled(2., &[3, 8], DType::BF16, CPU)?)?;
    change(&mut files);
    files.write()
}

fn load(folder: &tempfile::TempDir, name: &str) -> candle_core::Result<Weight> {
    Safetensors::open(folder)?.weight(name, DType::F32, CPU)
}

#[test]
fn a_module_that_was_left_out_stays_dense_and_in_16_bits() -> Result<()> {
    for checkpoint in ALL {
        let folder =
            changed(checkpoint, |files| files.config["modules_to_not_convert"] = json!(["head"]))?;
        let head = load(&folder, "head.weight")?;
        assert_eq!((head.bytes(), values(head.as_dense().unwrap())?), (48, vec![2.; 24]));
        assert!(load(&folder, "w.weight")?.as_dense().is_none());
    }
    Ok(())
}

on_each_device! {
    fn a_transposed_weight_is_packed_in_several_parts(device) {
        for checkpoint in [AWQ, GPTQ] {
            let (files, want) = checkpoint.draw([1096, 2048], &mut Random::new(1))?;
            let folder = files.write()?;
            let got = Safetensors::open(&folder)?.tensor("w.weight", DType::F32, device)?;
            assert!(bits(&got)? == bits(&want)?, "{checkpoint:?}");
        }
    }
}

#[test]
fn a_symmetric_gptq_weights_zero_is_8_however_it_is_stored() -> Result<()> {
    let with_zeros = |byte: u8, config: serde_json::Value| {
        let folder = changed(GPTQ, |files| {
            files.tensors.get_mut("w.qzeros").unwrap().2.fill(byte);
            files.config.as_object_mut().unwrap().extend(config.as_object().unwrap().clone());
        })?;
        values(&load(&folder, "w.weight")?.dequantize(DType::F32)?)
    };
    let wanted = with_zeros(0x77, json!({ "sym": false }))?;
    assert!(with_zeros(0x88, json!({ "sym": false }))? != wanted);
    for byte in [0x77, 0x88] {
        assert!(with_zeros(byte, json!({ "sym": true }))? == wanted);
    }
    Ok(())
}

#[test]
fn auto_round_is_read_as_the_format_that_it_packs_in() -> Result<()> {
    for (checkpoint, packing) in [(GPTQ, "auto_round:auto_gptq"), (AWQ, "auto_round:auto_awq")] {
        let config = json!({
            "quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": checkpoint.span[1],
            "sym": false, "data_type": "int", "extra_config": { "head": { "bits": 16, "data_type": "float" } },
        });
        let [got, want] =
            [changed(checkpoint, |files| files.config = config)?, changed(checkpoint, |_| ())?]
                .map(|folder| values(&load(&folder, "w.weight")?.dequantize(DType::F32)?));
        assert!(got? == want?, "{packing}");
    }
    Ok(())
}

#[test]
fn each_fault_is_named_and_stops_only_its_own_tensor() -> Result<()> {
    type Change = Box<dyn FnOnce(&mut Files)>;
    let set = |pointer: &'static str, value: serde_json::Value| -> Change {
        Box::new(move |files| {
            *pointer.split('/').fold(&mut files.config, |config, key| &mut config[key]) = value;
        })
    };
    let remove =
        |name: &'static str| -> Change { Box::new(move |files| drop(files.tensors.remove(name))) };
    let edit = |name: &'static str, edit: fn(&mut (Dtype, Vec<usize>, Vec<u8>))| -> Change {
        Box::new(move |files| edit(files.tensors.get_mut(name).unwrap()))
    };
    let cases: [(Checkpoint, Change, &[&str]); 21] = [
        (
            AWQ,
            set("quant_method", json!("bitsandbytes")),
            &["w.weight", "bitsandbytes", "not supported"],
        ),
        (AWQ, set("quant_method", json!(null)), &["w.weight", "no quant_method"]),
        (AWQ, set("version", json!("gemv")), &["w.weight", "gemv"]),
        (AWQ, set("bits", json!(8)), &["w.weight", "8-bit AWQ"]),
        (AWQ, set("group_size", json!(64)), &["w.scales", "[2, 32]", "group size of 64"]),
        (AWQ, remove("w.scales"), &["w.scales is missing"]),
        (AWQ, edit("w.qzeros", |tensor| tensor.1.reverse()), &["w.qzeros", "[4, 2]", "[2, 4]"]),
        (AWQ, edit("w.qweight", |tensor| tensor.0 = Dtype::F32), &["w.qweight", "I32"]),
        (GPTQ, set("checkpoint_format", json!("marlin")), &["w.weight", "marlin"]),
        (GPTQ, set("bits", json!(8)), &["w.qzeros", "bits"]),
        (GPTQ, edit("w.g_idx", |tensor| tensor.2[3] = 0x7f), &["g_idx of w.weight", "64 columns"]),
        (Checkpoint { bits: 2, ..GPTQ }, Box::new(|_| ()), &["w.weight", "2-bit integers"]),
        (Checkpoint { span: [1, 16], ..GPTQ }, Box::new(|_| ()), &["group size of w.weight is 16"]),
        (W4A16, set("format", json!("nvfp4-pack-quantized")), &["w.weight", "nvfp4"]),
        (W4A16, set("transform_config", json!({ "config_groups": {} })), &["transform_config"]),
        (
            W4A16,
            set("config_groups/g/weights/symmetric", json!(false)),
            &["w.weight_zero_point is missing"],
        ),
        (W4A16, edit("w.weight_shape", |tensor| tensor.2[15] = 0x80), &["w.weight_shape"]),
        (FP8_BLOCKS, remove("w.weight_scale_inv"), &["w.weight_scale is missing"]),
        (FP8_BLOCKS, set("weight_block_size", json!([16, 128])), &["w.weight_scale_inv", "[2, 2]"]),
        (FP8_BLOCKS, edit("w.weight", |tensor| tensor.2[9] = 0xff), &["w.weight holds NaN"]),
        (
            FP8_BLOCKS,
            edit("w.weight", |tensor| tensor.0 = Dtype::F8_E5M2),
            &["w.weight", "F8_E5M2"],
        ),
    ];
    for (checkpoint, change, parts) in cases {
        let folder = changed(checkpoint, change)?;
        assert_error(load(&folder, "w.weight"), parts);
        load(&folder, "head.weight")?;
    }
    Ok(())
}

#[test]
fn a_module_may_have_settings_of_its_own() -> Result<()> {
    let folder = changed(Checkpoint { bits: 8, ..GPTQ }, |files| {
        files.config["dynamic"] = json!({ "+:w": { "bits": 8, "group_size": 64 }, "-:head": {} });
        (files.config["bits"], files.config["group_size"]) = (json!(4), json!(128));
    })?;
    let (_, want) = Checkpoint { bits: 8, ..GPTQ }.draw([32, 256], &mut Random::new(1))?;
    assert_eq!(
        bits(&Safetensors::open(&folder)?.tensor("w.weight", DType::F32, CPU)?)?,
        bits(&want)?
    );
    Ok(())
}

#[test]
fn mutated_folders_load_or_fail_without_a_panic() -> Result<()> {
    use rand::Rng;
    let (Random(mut rng), mut loaded, mut refused) = (Random::new(1), 0, 0);
    for checkpoint in ALL {
        let folder = changed(checkpoint, |_| ())?;
        for name in ["config.json", "model.safetensors"] {
            let path = folder.path().join(name);
            let original = std::fs::read(&path)?;
            let digits: Vec<_> =
                (0..original.len().min(500)).filter(|&i| original[i].is_ascii_digit()).collect();
            for _ in 0..40 {
                let mut bytes = original.clone();
                bytes[digits[rng.random_range(0..digits.len())]] = rng.random_range(b'0'..=b'9');
                std::fs::write(&path, bytes)?;
                *(if load(&folder, "w.weight").is_ok() { &mut loaded } else { &mut refused }) += 1;
            }
            std::fs::write(&path, original)?;
        }
    }
    assert!(loaded > 50 && refused > 50, "{loaded} loaded, {refused} refused");
    Ok(())
}
