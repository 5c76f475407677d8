"""Chat templates give the text that `transformers` renders."""

import json

import pytest
import tokenizers
import transformers
from support import llama_cpp_models, run

TEMPLATES = {
    path.stem: path.read_text() for path in (llama_cpp_models() / "templates").glob("*.jinja")
} | {
    "generation": "{% for m in messages %}{%- generation -%} {{ m.content }}{% endgeneration %}\n"
    "{% endfor %}",
    "named tokens": "{{ pad_token }}{{ unk_token is defined }}{{ documents is none }}",
    "tojson": '{% set x = {"b": "<é>\\n", "a": [1, 2.0, true, none, {}, []]} %}{{ x | tojson }}'
    "{{ x | tojson(indent=2) }}{{ x | tojson(ensure_ascii=true, sort_keys=true) }}"
    "{{ x | tojson(separators=(',', ':')) }}{{ messages | tojson }}",
    "tests": "{% for x in [none, 'a', 1, true, {}, [], nothing] %}{{ x is iterable }}"
    "{{ x is sequence }}{{ x is mapping }}{{ x is string }}{{ x is number }}{% endfor %}",
    "Python's spellings": "{{ none }} {{ true }} {{ [1, 'a', none] }} {{ messages }} {{ 4 / 2 }}",
}
SYSTEM = {"role": "system", "content": "Be brief.\n"}
USER = {"role": "user", "content": ' Why is "1 < 2" & café {{ x }}? '}
ANSWER = {"role": "assistant", "content": "Because."}
THOUGHT = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nBecause."}
CONVERSATIONS = [[USER], [SYSTEM, USER], [USER, ANSWER, USER], [SYSTEM, USER, THOUGHT, USER]]


def byte_tokenizer(template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.TokenizersBackend(tokenizer_object=inner, chat_template=template, **named)


def test_none_is_missing():
    assert len(TEMPLATES) == 82 + 5


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_template(name, tmp_path):
    # The clock moves on between the two renderings.
    tokenizer = byte_tokenizer(
        TEMPLATES[name].replace("%H", "").replace("%M", "").replace("%S", "")
    )
    tokenizer.save_pretrained(tmp_path)
    rows = run(tmp_path, [{"messages": messages} for messages in CONVERSATIONS], "--tokenize")
    for messages, row in zip(CONVERSATIONS, rows, strict=True):
        try:
            want = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception:
            continue
        if row.get("error"):
            # We refuse just what `transformers` would drop.
            assert "leaves out" in row["error"]
            assert not all(message["content"].split()[-1] in want for message in messages)
            continue
        assert tokenizer.decode(row["prompt_tokens"]) == want


PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A "name" & <b>é</b>', "enum": ["Oslo", "x"]},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "Which\ndays"},
    },
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Tells.", "parameters": PARAMETERS},
    }
    for name in ["weather", "air"]
]
ARGUMENTS = {"city": 'O"s\nlo <é>', "days": [1, 2.5, True, None, {"b": "c", "a": []}]}
# Each family that we load must take tools. These write all of them by themselves.
WITH_TOOLS = ("Qwen-", "Qwen3-Coder", "Qwen3.5", "meta-llama", "mistralai", "Mistral", "GLM")
WITH_TOOLS += ("google-gemma-4", "openai-gpt-oss", "ibm-granite-granite-4")


def with_a_call(arguments):
    call = {
        "id": "abcdefgh1",
        "type": "function",
        "function": {"name": "air", "arguments": arguments},
    }
    result = {"role": "tool", "tool_call_id": call["id"], "name": "air", "content": "Clean <é>"}
    return [SYSTEM, USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


@pytest.mark.parametrize("name", sorted(name for name in TEMPLATES if "tool" in TEMPLATES[name]))
def test_template_with_tools(name, tmp_path):
    tokenizer = byte_tokenizer(
        TEMPLATES[name].replace("%H", "").replace("%M", "").replace("%S", "")
    )
    tokenizer.save_pretrained(tmp_path)
    cases = [
        (theirs, ours, switch)
        for theirs, ours in [
            ([USER], [USER]),
            (with_a_call(ARGUMENTS), with_a_call(json.dumps(ARGUMENTS))),
        ]
        for switch in [{}, {"enable_thinking": True}]
    ]
    lines = [
        {"messages": ours, "tools": TOOLS, "chat_template_kwargs": switch}
        for _, ours, switch in cases
    ]
    for (messages, _, switch), row in zip(cases, run(tmp_path, lines, "--tokenize"), strict=True):
        if row.get("error"):
            assert "cannot be given tools" in row["error"] and not name.startswith(WITH_TOOLS)
            continue
        got = tokenizer.decode(row["prompt_tokens"])
        try:
            want = tokenizer.apply_chat_template(
                messages, tools=TOOLS, add_generation_prompt=True, tokenize=False, **switch
            )
        except TypeError:
            assert not name.startswith(WITH_TOOLS)
            continue
        # We add just what `transformers` lets the template drop: instructions, tools or a call.
        if len(messages) > 1 and "Be brief." not in want:
            assert "Be brief." in got
            got = got.replace(SYSTEM["content"] + "\n\n", "")
        drops = "Tells." not in want or len(messages) > 1 and "2.5" not in want
        assert got == want or drops and not name.startswith(WITH_TOOLS)
        assert "Tells." in got and (len(messages) == 1 or "2.5" in got)
