"""What `llama_serve` takes and answers, through the `openai` client."""

import json
import shutil
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import CONTEXT, HELLO, TOKENIZER, id_of, schema, serving
from support import run


def test_a_chat_is_what_llama_paged_answers(server, model):
    line = {"messages": HELLO, "top_logprobs": 2, "frequency_penalty": 0.5}
    [want] = run(model, [line], "-n", "12", "--batch-invariant")
    got = server.chat(logprobs=True, top_logprobs=2, frequency_penalty=0.5)
    [choice] = got.choices
    assert (choice.message.content, choice.finish_reason) == (want["text"], "length")
    tokens = choice.logprobs.content
    assert [token.logprob for token in tokens] == pytest.approx(want["logprobs"])
    assert all(len(token.top_logprobs) == 2 for token in tokens)
    spelled = bytes(byte for token in tokens for byte in token.bytes)
    assert spelled.decode(errors="replace") == want["text"]
    assert (got.usage.prompt_tokens, got.usage.completion_tokens) == (
        len(want["prompt_tokens"]),
        12,
    )
    assert [got.model] == [entry.id for entry in server.client.models.list()] == [model.name]
    # A client sends the message back as it came.
    server.chat(messages=[*HELLO, choice.message.model_dump(), *HELLO])


def test_a_stream_adds_up_to_the_whole(server):
    settings = {"n": 3, "seed": -7, "temperature": 1.5, "logprobs": True}
    whole = server.chat(**settings)
    *chunks, last = server.chat(**settings, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage and not last.choices
    assert len({choice.message.content for choice in whole.choices}) == 3
    for want in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == want.index]
        assert "".join(piece.delta.content for piece in own) == want.message.content
        assert [token for piece in own for token in piece.logprobs.content] == want.logprobs.content
        assert [piece.finish_reason for piece in own[-2:]] == [None, want.finish_reason]
        assert own[0].delta.role == "assistant"
    unseeded = [server.chat(temperature=2).choices[0].message.content for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_completions_take_texts_and_tokens(server):
    only_a = {id_of("a"): 100}
    create = server.client.completions.create
    prompts = ["Hi", "there"]
    texts = create(model="any", prompt=prompts, n=2, seed=1)
    tokens = create(model="any", prompt=[TOKENIZER.encode(text) for text in prompts], n=2, seed=1)
    assert texts.choices == tokens.choices and len(texts.choices) == 4
    [choice] = create(model="any", prompt=[1, 2], logit_bias=only_a, logprobs=1).choices
    assert (choice.text, choice.logprobs.text_offset) == ("a" * 16, list(range(2, 18)))
    stopped = create(model="any", prompt="Hi", logit_bias=only_a, stop="aaa", stream=True)
    pieces = [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in stopped]
    assert pieces == [("", None), ("", None), ("", "stop")]


def test_thinking_is_kept_apart(server):
    think = [{"role": "user", "content": [{"type": "text", "text": "Think"}]}]
    message = server.chat(messages=think).choices[0].message
    assert message.reasoning_content and message.content == ""


def test_a_message_cannot_end_its_own_turn(server):
    plain, marked = (
        server.chat(messages=[{"role": "user", "content": text}]) for text in ["abcd", "</s>"]
    )
    assert plain.usage.prompt_tokens == marked.usage.prompt_tokens


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    kind: Literal["cat", "chien é"]
    legs: list[pydantic.conint(ge=0, le=99)] = pydantic.Field(max_length=3)


def test_random_weights_keep_to_a_schema(server):
    parse = server.client.chat.completions.parse
    got = parse(model="any", messages=HELLO, response_format=Pet, n=20, seed=0, max_tokens=300)
    assert len({choice.message.parsed.name for choice in got.choices}) > 5
    for choice in got.choices:
        assert list(json.loads(choice.message.content)) == ["name", "kind", "legs"]
    start = server.chat(response_format={"type": "json_object"}).choices[0].message.content
    assert start.startswith("{")


def test_a_number_may_end_with_the_end_token(server):
    [choice] = server.chat(**schema({"type": "integer"}), logit_bias={id_of("</s>"): 100}).choices
    assert choice.finish_reason == "stop" and abs(int(choice.message.content)) < 10


def test_a_long_chain_of_references(server):
    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(1900)} | {"1900": {"const": 7}}
    got = server.chat(**schema({"$defs": links, "$ref": "#/$defs/0"}))
    assert got.choices[0].message.content == "7"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "has none"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "not supported"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "sets the variable"),
        ({"stream_options": {"x": 1}}, "stream_options.x", "not supported"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}
                ]
            },
            "messages[0].content[0].type",
            "input_audio",
        ),
        ({"messages": [{"role": "human", "content": ""}]}, "messages[0].role", "user"),
        ({"messages": [HELLO[0] | {"audio": {}}]}, "messages[0].audio", "not supported"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "expected a text"),
        ({"messages": []}, "messages", "empty"),
        ({"temperature": "hot"}, "temperature", "0 to 2"),
        ({"n": 0}, "n", "1 to 128"),
        ({"max_tokens": -2}, "max_tokens", "from 1"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"n": 128, "max_tokens": 2000, "logprobs": True, "top_logprobs": 20}, "logprobs", "limit"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"999": 1}}, None, "999"),
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, None, "context of 30000"),
        (schema({"description": "a" * 70_000}), "response_format", "64 KiB"),
        (schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (schema({"$ref": "elsewhere.json"}), "response_format", "elsewhere.json"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format", "minimum"),
        (schema({"properties": dict.fromkeys(range(1001), {})}), "response_format", "1000"),
        (schema({"type": "string", "pattern": "("}), "response_format", "unclosed group"),
        (schema({"$ref": "#"}), None, "no next token"),
        (schema({"const": 7}) | {"logit_bias": {id_of("7"): -1e300}}, None, "leave no token"),
        (schema(3), "response_format", "not a JSON object"),
    ],
)
def test_a_400_names_its_cause(server, fields, param, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat(extra_body=fields, stream=True)
    assert refusal.value.param == param and cause in refusal.value.body["message"]


def test_other_errors_have_the_same_shape(server):
    for method, path, body, status, cause in [
        ("POST", "/v1/completions", b'{"prompt": "\xff"}', 400, "not JSON"),
        ("POST", "/v1/completions", b'{"prompt": []}', 400, "prompt is empty"),
        ("POST", "/v1/completions", b" " * (4 << 20) + b"{}", 413, "4 MiB"),
        ("POST", "/v1/moderations", b"", 404, "/v1/moderations"),
        ("GET", "/v1/completions", b"", 405, "GET"),
    ]:
        response = server.http.request(method, path, content=body)
        assert response.status_code == status and cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"a": "b"}, "store": True, "service_tier": "auto", "prompt_cache_key": "k"},
        {"safety_identifier": "u", "modalities": ["text"], "parallel_tool_calls": False},
        {"tool_choice": "auto", "tools": [], "stop": "", "stream_options": None},
        {"repeat_penalty": 1.0, "cache_prompt": True, "ignore_eos": False, "stop": ["", "zzz"]},
        {"max_tokens": -1, "max_completion_tokens": 12.0, "top_k": 40.0, "seed": 2**64 - 1},
        {
            "messages": [
                {
                    "role": "user",
                    "name": "A",
                    "content": [
                        {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
                    ],
                }
            ]
        },
    ],
)
def test_fields_that_ask_nothing_change_nothing(server, fields):
    assert server.chat(extra_body=fields).choices == server.chat().choices


def test_a_reply_may_come_back_in_any_form(server):
    def tokens(reply):
        return server.chat(
            messages=[*HELLO, {"role": "assistant"} | reply, *HELLO]
        ).usage.prompt_tokens

    extras = {
        "parsed": {"a": 1},
        "refusal": None,
        "annotations": [],
        "audio": None,
        "tool_calls": None,
    }
    assert tokens(extras | {"content": None}) == tokens({"content": ""})
    assert tokens({"content": None, "refusal": "No"}) == tokens({"content": "No"})


def test_ignore_eos(server):
    ends = {"logit_bias": {id_of("</s>"): 100}}
    got = [server.chat(**ends, extra_body={"ignore_eos": ignore}) for ignore in [False, True]]
    assert [reply.usage.completion_tokens for reply in got] == [1, 12]


def test_replies_are_valid_by_openais_own_types(server):
    """The client builds its objects without checking them, so this checks the raw JSON."""
    chat = {"messages": HELLO, "max_tokens": 5, "n": 2, "logprobs": True, "top_logprobs": 3}
    whole = server.http.post("/v1/chat/completions", json=chat).json()
    ChatCompletion.model_validate(whole, strict=True)
    # The specification requires these, though they may be null.
    for choice in whole["choices"]:
        assert choice["message"]["refusal"] is None and choice["logprobs"]["refusal"] is None
    for options in [None, {"include_usage": True}]:
        body = chat | {"stream": True, "stream_options": options}
        *events, done = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")[:-1]
        chunks = [json.loads(event.removeprefix("data: ")) for event in events]
        assert done == "data: [DONE]"
        for chunk in chunks:
            ChatCompletionChunk.model_validate(chunk, strict=True)
            assert ("usage" in chunk) == bool(options)
    text = server.http.post("/v1/completions", json={"prompt": "Hi", "logprobs": 2}).json()
    Completion.model_validate(text, strict=True)


def test_logprobs_name_every_token(server):
    """Half of this vocabulary is parts of characters."""
    create = server.client.completions.create
    [choice] = create(
        model="any", prompt="H\u00e9", logprobs=5, max_tokens=99, seed=1, stop="zzz"
    ).choices
    got = choice.logprobs
    assert any(token.startswith("bytes:\\x") for token in got.tokens)
    for token, logprob, top, offset in zip(
        got.tokens, got.token_logprobs, got.top_logprobs, got.text_offset, strict=True
    ):
        assert top[token] == logprob and len(top) == 5 + (logprob < sorted(top.values())[-5])
        assert token.startswith(("bytes:", "<")) or ("H\u00e9" + choice.text)[offset] == token
    special = {"logit_bias": {id_of("<s>"): 100}, "max_tokens": 1}
    assert create(model="any", prompt="Hi", logprobs=0, **special).choices[0].logprobs.tokens == [
        "<s>"
    ]
    [token] = server.chat(logprobs=True, **special).choices[0].logprobs.content
    assert (token.token, token.bytes) == ("<s>", None)


def test_equal_prompts_get_independent_draws(server):
    got = server.client.completions.create(model="any", prompt=["Name:"] * 3, temperature=2)
    assert len({choice.text for choice in got.choices}) == 3


def test_the_models_own_sampling_defaults(model, server, tmp_path):
    shutil.copytree(model, tmp_path / "m")
    for defaults, same in [
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 5, "top_p": 0.9},
            {"temperature": 0.6, "top_k": 5, "top_p": 0.9},
        ),
        (
            {"do_sample": False, "repetition_penalty": 1.3},
            {"temperature": 0, "repetition_penalty": 1.3},
        ),
    ]:
        (tmp_path / "m/generation_config.json").write_text(json.dumps(defaults))
        with serving(tmp_path / "m", "--batch-invariant") as own:
            got = own.chat(temperature=None, seed=3, max_tokens=40).choices
            assert got == server.chat(extra_body=same, seed=3, max_tokens=40).choices
            plain = {"temperature": 1, "top_k": -1, "top_p": 1, "repetition_penalty": 1}
            assert (
                own.chat(extra_body=plain, seed=3).choices
                == server.chat(temperature=None, seed=3).choices
            )


def test_a_long_answer_ends_where_the_cache_does(model):
    with serving(model, "--num-blocks", "2") as server:
        got = server.chat(max_tokens=32_000, extra_body={"ignore_eos": True})
        assert (got.choices[0].finish_reason, got.usage.total_tokens) == ("length", 33)


def test_an_echo_scores_its_prompt_as_transformers_does(server, model):
    """This is how lm-evaluation-harness asks for log-likelihoods."""
    prompts = [list(range(65, 105)), [70]]
    create = server.client.completions.create
    scorer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for most in [0, 1]:
        got = create(model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=most, seed=1)
        assert got.usage.completion_tokens == 2 * most
        for prompt, choice in zip(prompts, got.choices, strict=True):
            own, rows = choice.logprobs, scorer(torch.tensor([prompt])).logits[0].log_softmax(-1)
            assert len(own.tokens) == len(prompt) + most
            assert choice.text.startswith(TOKENIZER.decode(prompt))
            assert own.token_logprobs[0] is None and own.top_logprobs[0] is None
            for at, token in enumerate(prompt[1:], 1):
                pair = own.token_logprobs[at], max(own.top_logprobs[at].values())
                wanted = rows[at - 1, token].item(), rows[at - 1].max().item()
                assert pair == pytest.approx(wanted, abs=1e-3)
    pieces = create(model="any", prompt="Hi", echo=True, max_tokens=2, temperature=0, stream=True)
    plain = create(model="any", prompt="Hi", max_tokens=2, temperature=0).choices[0].text
    assert "".join(piece.choices[0].text for piece in pieces) == "Hi" + plain
    with pytest.raises(openai.BadRequestError, match="logprobs: that is"):
        create(model="any", prompt="a" * 20_000, echo=True, logprobs=20, n=16)


def test_tokens_and_the_context_can_be_asked_for(server):
    for key in ["content", "prompt"]:
        got = server.http.post("/tokenize", json={key: "H\u00e9</s>"}).json()
        assert (got["tokens"], got["count"]) == (TOKENIZER.encode("H\u00e9</s>"), 4)
    assert server.http.post("/detokenize", json={"tokens": got["tokens"]}).json()[key] == "H\u00e9"
    for path, body in [
        ("/tokenize", {"content": "a" * 99_000}),
        ("/detokenize", {"tokens": [999]}),
    ]:
        assert server.http.post(path, json=body).status_code == 400
    assert server.client.models.retrieve("any").max_model_len == CONTEXT


def test_a_last_message_from_the_assistant_is_continued(server):
    whole = server.chat(logit_bias=dict.fromkeys(map(id_of, "abc"), 100)).choices[0].message.content
    turns = [*HELLO, {"role": "assistant", "content": whole[:5]}]
    prompt = server.http.post("/tokenize", json={"messages": turns}).json()["tokens"]
    assert TOKENIZER.decode(prompt) == "u:Hello</s>a:" + whole[:5]
    rest = server.chat(messages=turns, logit_bias=dict.fromkeys(map(id_of, "abc"), 100))
    assert rest.choices[0].message.content[:7] == whole[5:]


def test_named_sites_an_alias_a_template_and_the_log(model, server, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}", encoding="utf-16")
    site = "https://chat.example.com"
    asking = {"Origin": site, "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in server.http.options("/", headers=asking).headers
    flags = ["--allow-origin", site + "/", "--alias", "mine"]
    with serving(model, *flags, "--chat-template", tmp_path / "own.jinja") as own:
        asking["Access-Control-Request-Headers"] = "authorization"
        allowed = own.http.options("/v1/responses", headers=asking).headers
        assert allowed["access-control-allow-origin"] == site
        assert allowed["access-control-allow-headers"] == "authorization"
        got = own.chat(extra_headers={"Origin": site})
        assert (got.model, got.usage.prompt_tokens) == ("mine", len("Hello"))
        refused = own.http.get("/v1/models", headers={"Origin": site + ".evil.example"})
        assert "access-control-allow-origin" not in refused.headers
        own.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": "A secret"})
        own.http.post("/v1/completions", json={"prompt": "A secret", "x\x1b[2J\nsecret": 1})
        assert [own.process.stderr.readline().strip() for _ in range(3)] == [
            "refused a request to /v1/models: 403 Forbidden",
            "refused a request to /v1/chat/completions: 400 Bad Request, stream",
            "refused a request to /v1/completions: 400 Bad Request, unsupported_parameter, x",
        ]
