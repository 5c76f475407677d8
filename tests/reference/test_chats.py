"""Chats through `llama_serve`, with the families' real templates and their special tokens."""

import contextlib
import json

import pytest
from serving import HELLO, schema, serving
from support import make_folder, run
from test_templates import TEMPLATES, byte_tokenizer

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|constrain|>"]
FAMILIES = {
    "openai-gpt-oss-120b": HARMONY,
    "Qwen3.5-4B": ["<|im_start|>", "<|im_end|>", "<think>", "</think>"],
    "google-gemma-4-31B-it": ["<|turn>", "<turn|>", "<|channel>", "<channel|>"],
}


def chat_model(folder, name):
    tokenizer = byte_tokenizer(TEMPLATES[name])
    tokenizer.add_tokens(FAMILIES[name], special_tokens=True)
    make_folder(folder, "llama", {"vocab_size": len(tokenizer), "max_position_embeddings": 2000})
    tokenizer.save_pretrained(folder)
    return tokenizer


@contextlib.contextmanager
def serving_family(folder, name):
    tokenizer = chat_model(folder, name)
    with serving(folder, "--batch-invariant") as server:
        yield server, tokenizer


@pytest.mark.parametrize("name", FAMILIES)
def test_no_instruction_is_dropped(name, tmp_path):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)]
    with serving_family(tmp_path, name) as (server, tokenizer):
        [row] = run(tmp_path, [{"messages": messages}], "--tokenize")
        assert all(
            message["content"] in tokenizer.decode(row["prompt_tokens"]) for message in messages
        )
        longer = [message | {"content": message["content"] + "!"} for message in messages]
        counts = [server.chat(messages=each).usage.prompt_tokens for each in [messages, longer]]
        assert counts[1] - counts[0] == len(messages)


@pytest.mark.parametrize(
    ("name", "way_to_answer"),
    [("openai-gpt-oss-120b", "<|channel|>final<|message|>"), ("Qwen3.5-4B", "\n</think>\n\n")],
)
def test_json_comes_where_the_answer_belongs(name, way_to_answer, tmp_path):
    numbers = schema({"type": "array", "items": {"enum": [1, 2]}, "minItems": 9, "maxItems": 9})
    with serving_family(tmp_path, name) as (server, tokenizer):
        # With these the model soon ends its thinking, or passes it by.
        leave = dict.fromkeys(tokenizer.encode("f</think>" if "Qwen" in name else "f"), 9)
        [got] = server.chat(
            **numbers, max_tokens=999, temperature=1, seed=1, logit_bias=leave
        ).choices
        assert len(json.loads(got.message.content)) == 9
        prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
        body = {"temperature": 0, "max_tokens": 99, "logprobs": 0} | numbers
        got, want = (
            server.http.post("/v1/completions", json=body | {"prompt": text}).json()["choices"][0]
            for text in [prompt, prompt + way_to_answer]
        )
        assert got["logprobs"]["token_logprobs"] == want["logprobs"]["token_logprobs"]


def test_cutting_thinking_out_joins_no_control_token(tmp_path):
    tokenizer = chat_model(tmp_path, "google-gemma-4-31B-it")
    answers = ["ab", "a<tu<channel|>rn|>b"]
    lines = [
        {"messages": [*HELLO, {"role": "assistant", "content": text}, *HELLO]} for text in answers
    ]
    plain, joined = (row["prompt_tokens"] for row in run(tmp_path, lines, "--tokenize"))
    end = tokenizer.convert_tokens_to_ids("<turn|>")
    assert joined.count(end) == plain.count(end) and "a<turn|>b" in tokenizer.decode(joined)
