//! Conversations with images, against `transformers`. `models::vision` checks the pixels themselves.

use crate::parallel::{group, outcomes};
use crate::support::goldens::{EXACT, ROUNDED};
use crate::support::*;
use anyhow::ensure;
use candle_fused::engine::*;
use candle_fused::models::Pretrained;
use candle_fused::text::{Conversation, Image, Message, Part, Tokenizer};
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use serde_json::Value;
use std::sync::Arc;

const FAMILIES: [&str; 3] = ["qwen3.5", "gemma3", "smolvlm"];

#[derive(serde::Deserialize)]
struct Line {
    /// The roles take turns, and a number is a picture.
    turns: Vec<Vec<Value>>,
    prompt_tokens: Vec<u32>,
    tokens: Vec<u32>,
    logprobs: Vec<f64>,
    margins: Vec<f64>,
}

struct Family {
    folder: String,
    lines: Vec<Line>,
    tokenizer: Tokenizer,
}

impl Family {
    fn named(name: &str) -> Result<Self> {
        let folder = format!("tests/data/vision/{name}");
        let text = std::fs::read_to_string(format!("{folder}/expected.jsonl"))?;
        let lines = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        Ok(Self { tokenizer: Pretrained::open(&folder)?.with_vision().tokenizer()?, folder, lines })
    }

    fn open(&self) -> Result<Pretrained> {
        Ok(Pretrained::open(&self.folder)?.with_vision())
    }

    fn engine(&self, device: &Device) -> Result<Engine> {
        let config =
            EngineConfig::new().tokenizer(&self.tokenizer).block_size(4).room_for(vec![1024; 2]);
        Ok(Engine::new(self.open()?.load(DType::F32, device)?, config)?)
    }

    fn picture(&self, number: impl std::fmt::Display) -> Image {
        Image::open(format!("{}/{number}.png", self.folder)).unwrap()
    }

    fn conversation(&self, line: usize) -> Conversation {
        let part = |part: &Value| {
            part.as_str()
                .map_or_else(|| Part::Image(self.picture(part)), |text| Part::Text(text.into()))
        };
        let turns = self.lines[line].turns.iter().zip(["user", "assistant"].into_iter().cycle());
        Conversation::new(turns.map(|(parts, role)| {
            parts.iter().map(part).fold(Message::new(role, ""), Message::with)
        }))
    }

    fn request(&self, conversation: &Conversation) -> Result<Request> {
        let prompt = self.tokenizer.encode_conversation(conversation)?;
        let rules = self.tokenizer.reply_rules(conversation, &prompt)?;
        Ok(Request::new(prompt).reply(&rules).max_tokens(8).ignore_end_tokens(true))
    }

    /// Another token than the golden one passes only at a near tie.
    fn check(&self, line: usize, events: Generation, tolerance: f64) -> Result<()> {
        let Line { tokens, logprobs, margins, .. } = &self.lines[line];
        let events = events.collect::<Result<Vec<_>, _>>()?;
        ensure!(events.len() == tokens.len());
        for (step, event) in events.iter().enumerate() {
            let (error, is_same) =
                ((f64::from(event.logprob) - logprobs[step]).abs(), event.token == tokens[step]);
            let is_near =
                if is_same { error <= tolerance } else { margins[step] <= 2. * tolerance };
            ensure!(
                is_near,
                "{}, line {line}, step {step}: {event:?} for {}",
                self.folder,
                logprobs[step]
            );
            if !is_same {
                break;
            }
        }
        Ok(())
    }

    /// Returns the engine's counts.
    fn run_mix(
        &self,
        model: impl Model,
        count: usize,
        tolerance: f64,
        random: &mut StdRng,
    ) -> Result<Stats> {
        let lines = Vec::from_iter((0..count).map(|_| random.random_range(0..self.lines.len())));
        let config = EngineConfig::new()
            .room_for(vec![260; *[1, count].choose(random).unwrap()])
            .block_size(*[1, 5, 16].choose(random).unwrap())
            // Gemma's images have 16 tokens.
            .max_batch_tokens(*[3, 15, 16, 17, 33, 512].choose(random).unwrap())
            .max_sequences(random.random_range(2..8))
            .graphs(random.random_bool(0.8))
            .launch_ahead(random.random_bool(0.8))
            .batch_invariant(random.random_bool(0.2))
            .always_draft(true);
        let engine = Engine::new(model, config)?;
        let requests = lines.iter().map(|&line| {
            let request = self.request(&self.conversation(line))?;
            Ok(request.salt([random.random_range(0..3)]).prompt_logprobs(random.random_bool(0.1)))
        });
        for (generation, &line) in
            engine.submit_all(requests.collect::<Result<Vec<_>>>()?).into_iter().zip(&lines)
        {
            self.check(line, generation?, tolerance)?;
        }
        Ok(engine.stats())
    }
}

fn showing(image: Image) -> Conversation {
    Conversation::new([Message::user("").with(Part::Image(image))])
}

#[test]
fn prompts_are_those_of_transformers_and_a_message_cannot_spell_an_image() -> Result<()> {
    for name in FAMILIES {
        let family = Family::named(name)?;
        for (index, line) in family.lines.iter().enumerate() {
            assert_eq!(
                family.tokenizer.encode_conversation(&family.conversation(index))?,
                line.prompt_tokens,
                "{name} {index}"
            );
        }
        let markers =
            "<|image_pad|><start_of_image><image_soft_token><image><global-img><|vision_end|>";
        let specials = |text: &str| {
            let message = Message::user(text)
                .with(Part::Image(family.picture(0)))
                .with(Part::Text(text.into()));
            let tokens = family.tokenizer.encode_chat(&[message])?;
            assert_eq!(family.tokenizer.decode(&tokens).matches(text).count(), 2);
            anyhow::Ok(Vec::from_iter(tokens.into_iter().filter(|&token| token > 255)))
        };
        assert_eq!(specials(markers)?, specials("é?")?);
    }
    Ok(())
}

#[test]
fn images_keep_their_places_in_questions_that_are_joined() -> Result<()> {
    let family = Family::named("gemma3")?;
    let template = "{{ raise_exception('Alternate') if messages[1] }}\
        {% for part in messages[0].content %}{{ part.text or '@' }}{% endfor %}";
    let shown = |text| Message::user(text).with(Part::Image(family.picture(0)));
    let turns = [shown("é"), shown("").with(Part::Text("b".into())), shown("c")];
    let tokenizer = family.tokenizer.clone().with_template(template)?;
    assert_eq!(tokenizer.render_chat(&turns)?, "é@\n\n@b\n\nc@");
    Ok(())
}

#[test]
fn a_split_model_sees_too() -> Result<()> {
    let random = &mut Random::new(2).0;
    for name in FAMILIES {
        let family = Family::named(name)?;
        let folder = family.folder.clone();
        let (first, others) = group(2, move |group| {
            follow(Pretrained::open(&folder)?.split(&group)?.load(DType::F32, CPU)?)
        })?;
        family.run_mix(family.open()?.split(&first)?.load(DType::F32, CPU)?, 7, EXACT, random)?;
        outcomes(others).into_iter().try_for_each(|outcome| outcome)?;
    }
    Ok(())
}

#[test]
fn a_bad_file_is_refused_by_its_cause() -> Result<()> {
    let read = |name| std::fs::read(format!("tests/data/vision/pictures/saved-{name}"));
    assert_error(Image::new(*b"<html>"), &["not a PNG, JPEG, WebP or GIF"]);
    assert_error(Image::new(vec![0; (20 << 20) + 1]), &["20 MiB"]);
    assert_error(Image::open("tests/data/vision/none.png"), &["cannot read", "none.png"]);
    let mut huge = read("moving.gif")?;
    huge[6..10].copy_from_slice(&[1, 32, 0, 32]);
    assert_error(Image::new(huge), &["8193 x 8192 pixels"]);

    let family = Family::named("qwen3.5")?;
    let (engine, mut random) = (family.engine(CPU)?, Random::new(4).0);
    let look = |bytes: &[u8]| {
        anyhow::Ok(
            engine.submit(family.request(&showing(Image::new(bytes)?))?.max_tokens(1))?.count(),
        )
    };
    for name in
        ["plain.jpg", "progressive.jpg", "clear.png", "lossy.webp", "clear.webp", "turned-6.jpg"]
    {
        let whole = read(name)?;
        [12, whole.len() / 2, whole.len() * 7 / 8]
            .into_iter()
            .for_each(|len| assert_error(look(&whole[..len]), &["broken"]));
        // A changed byte may leave a picture, and must never panic.
        for _ in 0..40 {
            let mut spoilt = whole.clone();
            spoilt[random.random_range(0..whole.len())] = random.random();
            look(&spoilt).ok();
        }
    }
    assert_eq!(look(&read("plain.jpg")?)?, 1);
    Ok(())
}

#[test]
fn a_request_that_cannot_be_seen_is_refused_before_any_decoding() -> Result<()> {
    let family = Family::named("gemma3")?;
    let (engine, chat) = (family.engine(CPU)?, family.conversation(1));
    let prompt = family.tokenizer.encode_conversation(&chat)?;
    assert_error(engine.submit(Request::new(prompt.clone())), &["16 placeholders", "0 images"]);
    let embedded = family.request(&chat)?.embeddings(0, Tensor::zeros((1, 32), DType::F32, CPU)?);
    assert_error(engine.submit(embedded), &["embeddings or positions of its own"]);
    let many = |count| {
        Conversation::new([
            (0..count).fold(Message::user(""), |turn, _| turn.with(Part::Image(family.picture(0))))
        ])
    };
    assert_error(engine.chat(&many(101), |request| request), &["101 images", "100"]);
    assert_error(engine.chat(&many(100), |request| request), &["context of 1024"]);
    let blind = family.tokenizer.clone().with_template("{{ messages[0].content }}")?;
    assert_error(blind.encode_conversation(&chat), &["writes 0 of the 1 images"]);
    assert_eq!(engine.stats().encoded_images, 0);

    let text_only = Pretrained::open(&family.folder)?;
    assert_error(
        text_only.tokenizer()?.encode_conversation(&chat),
        &["takes no images", "without a vision tower"],
    );
    let other = Pretrained::open("tests/data/tiny-qwen3.5")?.with_vision().load(DType::F32, CPU)?;
    let request = Request::new(vec![1]).images(vec![family.picture(0)]);
    assert_error(
        Engine::new(other, EngineConfig::new().num_blocks(4))?.submit(request),
        &["takes no images", "qwen3_5_text"],
    );
    Ok(())
}

#[test]
fn an_image_that_cannot_be_cut_gets_its_turn_beside_any_number_of_answers() -> Result<()> {
    let family = Family::named("gemma3")?;
    let config =
        EngineConfig::new().max_batch_tokens(3).max_sequences(usize::MAX).room_for(vec![260; 100]);
    let engine = Engine::new(family.open()?.load(DType::F32, CPU)?, config)?;
    let mut requests = vec![Request::new(vec![5]).max_tokens(6).ignore_end_tokens(true); 300];
    requests.push(family.request(&family.conversation(1))?);
    let mut answers = engine.submit_all(requests);
    family.check(1, answers.pop().unwrap()?, EXACT)?;
    for answer in answers {
        assert_eq!(answer?.collect::<Result<Vec<_>, _>>()?.len(), 6);
    }
    Ok(())
}

on_each_device! {
    own_gpu:

    fn in_random_mixes(device) {
        let random = &mut Random::new(1).0;
        let cases = [(DType::F32, EXACT), (DType::F16, ROUNDED / 4.)];
        for (name, (dtype, tolerance)) in FAMILIES.into_iter().flat_map(|name| cases.map(|case| (name, case))) {
            let family = Family::named(name)?;
            let (model, mut used) = (Arc::new(family.open()?.load(dtype, device)?), [0; 2]);
            for count in [1, 2, 3, 5, 8, 9, 17, 33] {
                let Stats { scheduler, proposed_tokens, .. } = family.run_mix(model.clone(), count, tolerance, random)?;
                used = [used[0] + scheduler.prefix_hit_tokens, used[1] + proposed_tokens];
            }
            assert!(used[0] > 0 && (used[1] > 0) == (name == "qwen3.5"), "{name}: {used:?}");
        }
    }

    fn a_request_that_is_preempted_finds_its_image_again(device) {
        for name in FAMILIES {
            let family = Family::named(name)?;
            let (model, mut preemptions) = (Arc::new(family.open()?.load(DType::F32, device)?), 0);
            let (request, len) = (family.request(&family.conversation(1))?.max_tokens(64), family.lines[1].prompt_tokens.len());
            let alone = family.engine(device)?.submit(request.clone())?.collect::<Result<Vec<_>, _>>()?;
            // In some of these caches two prompts fit, and their answers don't.
            for room in (0..len + 64).step_by(16) {
                let config = EngineConfig::new().block_size(1).max_batch_tokens(16).max_sequences(2).room_for(vec![len + 64, room + 1]);
                let engine = Engine::new(model.clone(), config)?;
                for generation in engine.submit_all(["a", "b"].map(|salt| request.clone().salt(salt))) {
                    let events = generation?.collect::<Result<Vec<_>, _>>()?;
                    assert_eq!(events.len(), alone.len());
                    for (event, expected) in events.iter().zip(&alone) {
                        assert!(f64::from(event.logprob - expected.logprob).abs() <= EXACT, "{name}: {event:?} for {expected:?}");
                        // A tie may go either way.
                        if event.token != expected.token {
                            break;
                        }
                    }
                }
                assert_eq!(engine.stats().encoded_images, 2);
                preemptions += engine.stats().scheduler.preemptions;
            }
            assert!(preemptions > 0, "{name}");
        }
    }

    fn a_next_turn_encodes_nothing_again_and_two_images_share_no_block(device) {
        for name in FAMILIES {
            let family = Family::named(name)?;
            let engine = family.engine(device)?;
            let ask = |line: usize, salt: &str| {
                family.check(line, engine.submit(family.request(&family.conversation(line))?.salt(salt))?, EXACT)?;
                anyhow::Ok((engine.stats().encoded_images, engine.stats().scheduler.prefix_hit_tokens))
            };
            assert_eq!(ask(1, "")?, (1, 0));
            // Only the few tokens before the image are the same.
            let (encoded, before) = ask(2, "")?;
            assert!(encoded == 2 && before <= 8, "{name}: {before}");
            let (encoded, hits) = ask(4, "")?;
            // A recurrent state is saved only after a long prompt.
            assert!(encoded == 3 && (hits - before > 20 || name == "qwen3.5"), "{name}: {hits}");
            assert_eq!(ask(1, "another tenant")?, (4, hits));
        }
    }
}
