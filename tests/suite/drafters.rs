//! The drafters that come with the models, and one that reads hidden states. `models::drafters` checks their logits.

use crate::engine::events;
use crate::speculation::exact;
use crate::support::goldens::{self, Golden, Stored};
use crate::support::*;
use candle_fused::engine::*;
use candle_fused::models::{Decoder, Pretrained};
use candle_fused::{Quantization, Sampling, Steering};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

const HEAD: &str = "tests/data/drafters/qwen3.5";

fn counts(engine: &Engine) -> [usize; 2] {
    [engine.stats().proposed_tokens, engine.stats().accepted_tokens]
}

/// Short answers from every place in the golden lines, and how many tokens PyTorch's drafter would propose for them,
/// and get right. They are so short that each round has all the proposals that there is room for.
fn short_answers(lines: &[Golden]) -> (Vec<Request>, [usize; 2]) {
    let (mut requests, mut counts) = (Vec::new(), [0; 2]);
    for Golden { prompt_tokens, tokens, proposals, .. } in lines {
        for given in 0..tokens.len() - 3 {
            let (mut latest, last) = (given, given + 2 + given % 2);
            requests.push(
                Request::new([prompt_tokens, &tokens[..given]].concat())
                    .max_tokens(last + 1 - given),
            );
            while latest < last {
                let own = proposals[latest][..last - latest - 1].iter().zip(&tokens[latest + 1..]);
                let right =
                    own.clone().take_while(|((proposal, _), token)| proposal == *token).count();
                (counts, latest) = ([counts[0] + own.len(), counts[1] + right], latest + right + 1);
            }
        }
    }
    (requests, counts)
}

fn check_counts(model: Pretrained, lines: &[Golden], device: &Device) -> Result<()> {
    let (requests, wanted) = short_answers(lines);
    let config = EngineConfig::new().always_draft(true).room_for(vec![128; 64]);
    let engine = Engine::new(model.load(DType::F32, device)?, config)?;
    // A step with a prompt in it has no proposals, so each batch must have its prompts in one step.
    for batch in requests.chunks(5) {
        events(&engine, batch.to_vec())?;
    }
    assert!(counts(&engine) == wanted && wanted[1] > 10, "{:?} for {wanted:?}", counts(&engine));
    Ok(())
}

/// The stored model with a head, once its settings and tensors have been changed.
fn edited(
    edit: impl FnOnce(&mut Value, &mut HashMap<String, Tensor>) -> Result<()>,
) -> Result<tempfile::TempDir> {
    let mut config = serde_json::from_slice(&std::fs::read(format!("{HEAD}/config.json"))?)?;
    let mut tensors = candle_core::safetensors::load(format!("{HEAD}/model.safetensors"), CPU)?;
    edit(&mut config, &mut tensors)?;
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    Ok(folder)
}

fn head_lines() -> Result<Vec<Golden>> {
    goldens::with_drafters()[0].lines()
}

/// A golden prompt that the head does well on, with a long answer.
fn long_answer() -> Result<Request> {
    Ok(Request::new(head_lines()?.swap_remove(2).prompt_tokens).max_tokens(100))
}

fn default_engine(model: Pretrained, device: &Device) -> Result<Engine> {
    Ok(Engine::new(model.load(DType::F32, device)?, EngineConfig::new().room_for(vec![128; 20]))?)
}

#[test]
fn a_head_with_experts_proposes_what_its_dense_twin_does() -> Result<()> {
    let folder = edited(|config, tensors| {
        let own = json!({ "model_type": "qwen3_5_moe_text", "num_experts": 3, "num_experts_per_tok": 2,
            "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64 });
        config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        let mut random = Random::new(1);
        for (name, dense) in
            tensors.extract_if(|name, _| name.contains(".mlp.")).collect::<Vec<_>>()
        {
            let within = |module: &str| name.replace(".mlp.", &format!(".mlp.{module}."));
            tensors
                .extend((0..3).map(|expert| (within(&format!("experts.{expert}")), dense.clone())));
            tensors.insert(within("shared_expert"), dense.zeros_like()?);
            let layer = name.split(".mlp.").next().unwrap();
            for (module, rows) in [("gate", 3), ("shared_expert_gate", 1)] {
                tensors.insert(
                    format!("{layer}.mlp.{module}.weight"),
                    random.tensor(&[rows, 64], 1., DType::BF16)?,
                );
            }
        }
        Ok(())
    })?;
    check_counts(Pretrained::open(folder.path())?, &head_lines()?, CPU)
}

#[test]
fn a_head_is_found_in_a_multimodal_checkpoint_and_may_be_quantised() -> Result<()> {
    let folder = edited(|config, tensors| {
        *config =
            json!({ "model_type": "qwen3_5", "tie_word_embeddings": true, "text_config": config });
        let renamed = tensors
            .drain()
            .map(|(name, tensor)| (name.replace("model.", "model.language_model."), tensor));
        *tensors = renamed.collect();
        Ok(())
    })?;
    check_counts(Pretrained::open(folder.path())?, &head_lines()?, CPU)?;
    let engine = default_engine(Pretrained::open(HEAD)?.quantize(Quantization::Q8_0), CPU)?;
    events(&engine, [long_answer()?])?;
    assert!(counts(&engine)[1] > 30, "{:?}", counts(&engine));
    Ok(())
}

#[test]
fn a_drafter_that_does_not_fit_names_its_tensor() -> Result<()> {
    let load = |model: Pretrained| model.load(DType::F32, CPU);
    for (name, shape) in
        [("mtp.fc.weight", Some([64, 64])), ("mtp.layers.0.self_attn.k_proj.weight", None)]
    {
        let folder = edited(|_, tensors| {
            tensors.remove(name);
            tensors.extend(
                shape.map(|shape| (name.into(), Tensor::zeros(&shape, DType::BF16, CPU).unwrap())),
            );
            Ok(())
        })?;
        assert_error(load(Pretrained::open(folder.path())?), &["drafter", name]);
        load(Pretrained::open(folder.path())?.without_drafter())?;
    }
    let assistant = "tests/data/drafters/assistant";
    assert_error(Pretrained::open(assistant), &["only drafts"]);
    assert_error(Pretrained::open(HEAD)?.with_drafter(assistant), &["assistant for Gemma 4"]);
    assert_error(Pretrained::open(HEAD)?.with_drafter(HEAD), &["a model of its own"]);
    assert_error(
        load(Pretrained::open("tests/data/experts/gemma4-moe.gguf")?.with_drafter(assistant)?),
        &["drafter", "proj"],
    );
    Ok(())
}

/// A model with other end tokens.
struct Ending(Arc<Decoder>, Vec<u32>);

impl Model for Ending {
    fn info(&self) -> ModelInfo {
        self.0.info().end_tokens(self.1.clone())
    }

    fn forward(&self, step: &candle_fused::Step) -> candle_core::Result<Tensor> {
        self.0.forward(step)
    }
}

/// Keeps the rows that it is shown, and proposes a golden answer with every third token wrong.
struct Observer(Vec<u32>, Arc<Mutex<Vec<Vec<f32>>>>);

impl Drafter for Observer {
    fn reads_hidden_states(&self) -> bool {
        true
    }

    fn observe(&mut self, requests: &[Computed]) -> candle_core::Result<()> {
        let ([computed], mut rows) = (requests, self.1.lock().unwrap()) else {
            panic!("{requests:?}")
        };
        assert_eq!(computed.start, rows.len());
        rows.extend(computed.hidden_states.to_vec2()?);
        assert!(computed.tokens.len() > rows.len());
        Ok(())
    }

    fn propose(&mut self, requests: &[Draft]) -> candle_core::Result<Vec<Vec<u32>>> {
        let known = requests[0].tokens.len();
        assert_eq!(self.1.lock().unwrap().len(), known - 1);
        Ok(vec![(known..self.0.len()).map(|at| self.0[at] ^ u32::from(at % 3 == 0)).collect()])
    }
}

on_each_device! {
    own_gpu:

    fn the_engine_proposes_what_pytorch_does(device) {
        for stored in goldens::with_drafters() {
            check_counts(stored.open()?, &stored.lines()?, device)?;
        }
    }

    fn they_change_no_bit(device) {
        for stored in goldens::with_drafters() {
            let requests = Vec::from_iter(stored.lines()?.into_iter().zip(0..).map(|(line, seed)| {
                let steering = Steering::new().repetition_penalty(if seed % 2 == 0 { 1. } else { 1.1 });
                let sampling = Sampling::random(0.1 * seed as f32, seed);
                Request::new(line.prompt_tokens).max_tokens(40).sampling(sampling).steering(steering)
            }));
            let load = |model: Pretrained| model.load(DType::F16, device);
            let wanted = events(&Engine::new(load(stored.open()?.without_drafter())?, exact())?, requests.clone())?;
            let tight = exact().num_blocks(None).block_size(4).room_for(vec![128, 9, 0, 0]).max_batch_tokens(21);
            for config in [exact(), tight, exact().launch_ahead(true), exact().always_draft(false).launch_ahead(true)] {
                let engine = Engine::new(load(stored.open()?)?, config)?;
                // The second time finds the first's blocks.
                for _ in 0..2 {
                    assert!(events(&engine, requests.clone())? == wanted, "{stored:?}");
                }
                let Stats { cache, scheduler, .. } = engine.stats();
                assert!((cache.used_blocks, cache.used_states) == (0, 0), "{cache:?}");
                // Gemma's prefixes need no saved state, though its assistant has one.
                let has_room = cache.total_blocks == 300;
                assert!(stored.drafter.is_none() || !has_room || scheduler.prefix_hit_tokens > 0);
            }
        }
    }

    fn by_default_a_seed_repeats_its_rounds_and_a_large_batch_has_none(device) {
        let request = long_answer()?.sampling(Sampling::random(0.5, 7));
        let run = |model: Pretrained, batch: usize| {
            let engine = default_engine(model, device)?;
            anyhow::Ok((events(&engine, vec![request.clone(); batch])?, counts(&engine)))
        };
        let first = run(Pretrained::open(HEAD)?, 1)?;
        assert!(first.1[1] > 30 && run(Pretrained::open(HEAD)?, 1)? == first, "{:?}", first.1);
        // An engine's later requests find its graphs captured.
        let engine = default_engine(Pretrained::open(HEAD)?, device)?;
        for salt in ["a", "b"] {
            assert!(events(&engine, [request.clone().salt(salt)])? == first.0);
        }
        assert_eq!(run(Pretrained::open(HEAD)?, 17)?.1, [0, 0]);
        assert_eq!(run(Pretrained::open(HEAD)?.without_drafter(), 1)?.1, [0, 0]);
    }

    fn the_head_takes_up_a_request_that_outlasts_a_large_batch(device) {
        let mut requests = vec![long_answer()?.max_tokens(8); 17];
        requests[0] = long_answer()?;
        let engine = default_engine(Pretrained::open(HEAD)?, device)?;
        events(&engine, requests)?;
        assert!(counts(&engine)[1] > 25, "{:?}", counts(&engine));
    }

    fn rounds_are_launched_ahead_and_a_request_may_end_in_any(device) {
        for stored in goldens::with_drafters() {
            let prompts = Vec::from_iter(stored.lines()?.into_iter().map(|line| line.prompt_tokens));
            let load = |model: Pretrained| model.load(DType::F16, device);
            let requests = Vec::from_iter(prompts.iter().map(|prompt| Request::new(prompt.clone()).max_tokens(60)));
            let plain = Arc::new(load(stored.open()?.without_drafter())?);
            let whole = events(&Engine::new(plain.clone(), exact())?, requests.clone())?;
            let (model, config) = (Arc::new(load(stored.open()?)?), exact().block_size(3).num_blocks(900).max_proposals(3).launch_ahead(true));
            let engine = Engine::new(model.clone(), config.clone())?;
            assert!(events(&engine, [requests[1].clone()])?[0] == whole[1]);
            let Stats { accepted_tokens, proposed_tokens, steps_launched_ahead, .. } = engine.stats();
            assert!(0 < accepted_tokens && accepted_tokens < proposed_tokens);
            assert!(steps_launched_ahead + 4 >= 59 - accepted_tokens, "{:?}", engine.stats());

            for last in [4, 9, 14] {
                let ends = Vec::from_iter(whole.iter().take(2).map(|answer| answer[last].token));
                let wanted = events(&Engine::new(Ending(plain.clone(), ends.clone()), exact())?, requests.clone())?;
                let engine = Engine::new(Ending(model.clone(), ends), config.clone())?;
                // The second time finds the blocks and the states that the first has left.
                for _ in 0..2 {
                    assert!(events(&engine, requests.clone())? == wanted, "{stored:?}");
                    let cache = engine.stats().cache;
                    assert_eq!((cache.used_blocks, cache.used_states), (0, 0));
                }
            }
        }
    }

    fn a_head_that_is_never_right_gets_no_proposal_into_a_step(device) {
        let wanted = events(&default_engine(Pretrained::open(HEAD)?.without_drafter(), device)?, [long_answer()?])?;
        for weight in [-1., f64::NAN] {
            let folder = edited(|_, tensors| {
                let norm = tensors.get_mut("mtp.norm.weight").unwrap();
                *norm = norm.affine(0., weight)?;
                Ok(())
            })?;
            let model = Pretrained::open(folder.path())?.load(DType::F32, device)?;
            let engine = Engine::new(model, EngineConfig::new().room_for(vec![128]).launch_ahead(true))?;
            let got = events(&engine, [long_answer()?])?;
            assert!(got[0].iter().map(|event| event.token).eq(wanted[0].iter().map(|event| event.token)));
            let stats = engine.stats();
            assert!(stats.proposed_tokens == 0 && stats.steps_launched_ahead > 85, "{stats:?}");
        }
    }

    // A GPU verifies each token in blocks of its own, unless they would be more than it runs at once.
    fn many_recurrent_heads_change_no_proposal(device) {
        let (copies, value_rows) = (64, 32);
        let folder = edited(|config, tensors| {
            config["linear_num_value_heads"] = (2 * copies).into();
            for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains("linear_attn") && !name.contains("norm")) {
                if name.contains("out_proj") {
                    *tensor = (tensor.repeat((1, copies))? / copies as f64)?;
                    continue;
                }
                let rows = tensor.dim(0)?;
                let values = tensor.narrow(0, rows.saturating_sub(value_rows), rows.min(value_rows))?;
                *tensor = Tensor::cat(&[vec![&*tensor], vec![&values; copies - 1]].concat(), 0)?;
            }
            Ok(())
        })?;
        check_counts(Pretrained::open(folder.path())?, &head_lines()?[1..3], device)?;
    }

    // The tokens past the stored ones are never chosen, as their rows are zero.
    fn a_large_vocabulary_changes_no_proposal(device) {
        let folder = edited(|config, tensors| {
            config["vocab_size"] = (1 << 17).into();
            let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
            *table = table.pad_with_zeros(0, 0, (1 << 17) - 256)?;
            Ok(())
        })?;
        check_counts(Pretrained::open(folder.path())?, &head_lines()?[1..3], device)?;
    }

    fn a_drafter_is_shown_the_hidden_states_of_the_tokens_that_stay(device) {
        let stored = Stored::named("tiny-qwen3.5");
        let (model, line) = (Arc::new(stored.open()?.load(DType::F32, device)?), stored.lines()?.swap_remove(1));
        let (whole, rows) = ([&line.prompt_tokens[..], &line.tokens].concat(), Arc::default());
        let config = exact().max_batch_tokens(7).launch_ahead(true);
        let engine = Engine::with_drafter(model.clone(), Observer(whole.clone(), Arc::clone(&rows)), config)?;
        events(&engine, [Request::new(line.prompt_tokens.clone()).max_tokens(line.tokens.len())])?;
        let wanted = Engine::new(model, exact())?.prefill(Request::new(whole).hidden_states(HiddenStates::All))?.wait()?;
        let (rows, [proposed, accepted]) = (rows.lock().unwrap(), counts(&engine));
        assert!(rows.len() > line.prompt_tokens.len() + 3 && wanted.hidden_states.starts_with(&rows));
        assert!(0 < accepted && accepted < proposed);
    }
}
