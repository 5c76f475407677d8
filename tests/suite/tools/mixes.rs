//! Replies of every kind share an engine's steps in seeded random mixes, and each is what it is alone.

use super::*;
use crate::speculation::Oracle;
use candle_fused::engine::{Lookup, Request};
use candle_fused::{Steering, models::Pretrained};
use rand::{Rng, seq::IndexedRandom};
use std::sync::Arc;

fn conversations() -> Vec<Conversation> {
    let asking = |text: &str| Conversation::new([Message::user(text)]);
    let with_tool = |text| {
        asking(text).tool(tool("f", json!({ "a": { "type": "string", "maxLength": 3 } }), &["a"]))
    };
    vec![
        asking("Plain"),
        with_tool("Free"),
        with_tool("Held").tool_choice(ToolChoice::Required),
        asking("Json")
            .json_schema(r#"{"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 9}"#),
        Conversation::new([Message::user("Go"), Message::assistant("[1")])
            .json_schema(r#"{"type": "array"}"#),
        asking("Brief").thinking_budget(2),
        with_tool("Brief and held").tool_choice(ToolChoice::Required).thinking_budget(3),
    ]
}

on_each_device! {
    fn change_no_reply(device) {
        // The model's vocabulary has room only for ASCII.
        let alphabet = ('!'..='~').chain(['\u{120}', '\u{10a}']);
        let tokenizer = tokenizer_of(alphabet, json!({ "chat_template": template(TAGGED_CALL, "<think>") }), &MARKERS)?;
        let model = Arc::new(Pretrained::open("tests/data/tiny-llama3")?.load(DType::F16, device)?);
        let markers = [tokenizer.encode("</think>")?[0], tokenizer.encode("<tool_call>")?[0]];
        let (all, mut random) = (conversations(), Random::new(3).0);
        let configure = |request: Request, case: usize| {
            let steering = Steering::new().logit_bias(markers.map(|token| (token, 4.)));
            request.sampling(Sampling::random(1., case as u64)).steering(steering).max_tokens(120)
        };
        let submit = |engine: &Engine, case: usize| engine.chat(&all[case % all.len()], |request| configure(request, case));
        let mut accepted = 0;
        let exact = || EngineConfig::new().tokenizer(&tokenizer).batch_invariant(true).always_draft(true);
        let alone = Engine::new(model.clone(), exact().room_for(vec![512]))?;
        let wanted = (0..4 * all.len()).map(|case| Ok(submit(&alone, case)?.wait()?)).collect::<Result<Vec<_>>>()?;
        assert!(wanted.iter().filter(|(message, _)| !message.calls().is_empty() && !message.thinking().is_empty()).count() > 1);
        // The sixth conversation has a budget, and a forced close begins with a line feed.
        assert!(wanted[5..].iter().step_by(all.len()).any(|(message, _)| message.thinking().ends_with('\n')));

        // Every proposal is right, so a round runs on past the end of the free text or of a budget, where its mask no longer holds.
        for case in (0..3 * all.len()).filter(|case| [1, 2, 5, 6].contains(&(case % all.len()))) {
            let prompt = tokenizer.encode_conversation(&all[case % all.len()])?;
            let (rules, len) = (tokenizer.reply_rules(&all[case % all.len()], &prompt)?, prompt.len());
            let held = [configure(Request::new(prompt).reply(&rules), case)];
            let wanted = crate::engine::events(&alone, held.clone())?;
            let engine = Engine::with_drafter(model.clone(), Oracle::new(&wanted, &[len], 0.), exact().room_for(vec![512]))?;
            assert!(crate::engine::events(&engine, held)? == wanted, "case {case}");
            accepted += engine.stats().accepted_tokens;
        }
        assert!(accepted > 10, "{accepted}");

        for count in [2, 9, 17, 40] {
            let config = exact()
                .room_for(vec![512; *[2, count].choose(&mut random).unwrap()])
                .max_batch_tokens(*[17, 64, 513].choose(&mut random).unwrap())
                .launch_ahead(count != 9);
            let engine = if count == 17 { Engine::with_drafter(model.clone(), Lookup::new(), config) } else { Engine::new(model.clone(), config) }?;
            let cases = Vec::from_iter((0..count).map(|_| random.random_range(0..wanted.len())));
            let replies = cases.iter().map(|&case| submit(&engine, case)).collect::<candle_core::Result<Vec<_>>>()?;
            for (case, reply) in cases.into_iter().zip(replies) {
                assert_eq!(reply.wait()?, wanted[case], "case {case} among {count}");
            }
        }
    }
}
