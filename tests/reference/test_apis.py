"""Tools and thinking through the three APIs, each by its maker's client."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from serving import serving
from support import run
from weather import ANSWER, FUNCTION, PARAMETERS, QUESTION, THOUGHT

TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = {"model": "any", "messages": QUESTION, "tools": TOOLS}
RESPONSES = {"model": "any", "input": QUESTION, "tools": [{"type": "function"} | FUNCTION]}
MESSAGES = {
    "model": "any",
    "messages": QUESTION,
    "max_tokens": 99,
    "tools": [{"name": "get_weather", "input_schema": PARAMETERS}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}
PARIS = {"city": "Paris"}
# The thinking, the call's opening, and a part of its arguments.
TOKENS_TO_MID_CALL = 5


def events_of(server, path, body):
    text = server.http.post(path, json=body | {"stream": True}).text
    events = [
        dict(line.split(": ", 1) for line in event.split("\n")) for event in text.split("\n\n")[:-1]
    ]
    pairs = [
        (event.get("event"), json.loads(event["data"])) for event in events if "{" in event["data"]
    ]
    assert all(name == data.get("type") for name, data in pairs)
    return [data for _, data in pairs]


def chat(server, streams, **fields):
    if not streams:
        return server.client.chat.completions.create(**CHAT | fields)
    with server.client.chat.completions.stream(**CHAT | fields) as stream:
        return stream.get_final_completion()


def respond(server, streams, **fields):
    if not streams:
        return server.client.responses.create(**RESPONSES | fields)
    with server.client.responses.stream(**RESPONSES | fields) as stream:
        return stream.get_final_response()


def message(server, streams, **fields):
    if not streams:
        return server.anthropic.messages.create(**MESSAGES | fields)
    with server.anthropic.messages.stream(**MESSAGES | fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streams", [False, True])
def test_a_chat_calls_a_tool(caller, streams):
    strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    [choice] = chat(caller, streams, tools=strict).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", THOUGHT)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", PARIS)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
    turns = [*QUESTION, choice.message.model_dump(), result]
    [choice] = chat(caller, streams, tools=strict, messages=turns).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", ANSWER)


@pytest.mark.parametrize("streams", [False, True])
def test_a_response_calls_a_tool(caller, streams):
    thought, call = respond(caller, streams, instructions="Be brief.", store=True).output
    assert thought.content[0].text == THOUGHT
    assert (call.name, json.loads(call.arguments)) == ("get_weather", PARIS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    turns = [*QUESTION, thought.model_dump(), call.model_dump(), result]
    got = respond(caller, streams, input=turns)
    assert (got.status, got.output_text) == ("completed", ANSWER)
    turns += [got.output[0].model_dump(), *QUESTION]
    assert respond(caller, streams, input=turns, reasoning={"effort": "none"}).output[0].name


@pytest.mark.parametrize("streams", [False, True])
def test_a_message_calls_a_tool(caller, streams):
    got = message(caller, streams, system=[{"type": "text", "text": "Be brief."}])
    thought, call = got.content
    assert (got.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
    assert (call.name, call.input) == ("get_weather", PARIS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sun"}
    turns = [*QUESTION, {"role": "assistant", "content": got.content}]
    turns += [{"role": "user", "content": [result]}]
    got = message(caller, streams, messages=turns)
    assert (got.stop_reason, got.content[0].text) == ("end_turn", ANSWER)
    got = message(caller, streams, messages=turns, stop_sequences=["zzz", " in"])
    assert (got.stop_reason, got.stop_sequence) == ("stop_sequence", " in")
    assert message(caller, streams, thinking=anthropic.omit).content[0].type == "tool_use"


def test_all_ways_in_make_one_prompt(caller, weather_model):
    call = {"name": "get_weather", "arguments": json.dumps(PARIS)}
    answer = {"role": "assistant", "content": "Wait.", "reasoning_content": THOUGHT}
    answer["tool_calls"] = [{"id": "a", "type": "function", "function": call}]
    turns = [{"role": "developer", "content": "Be brief."}, *QUESTION, answer]
    body = CHAT | {"messages": [*turns, {"role": "tool", "tool_call_id": "a", "content": "Sun"}]}
    [line] = run(weather_model, [body])
    tokens = line["prompt_tokens"]
    assert line["text"] == ANSWER
    assert caller.http.post("/tokenize", json=body).json()["tokens"] == tokens
    assert chat(caller, False, **body).usage.prompt_tokens == len(tokens)
    # Each of the others finds all of its whole blocks in the cache.
    cached = (len(tokens) - 1) // 16 * 16
    assert chat(caller, False, **body).usage.prompt_tokens_details.cached_tokens == cached

    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "a"} | call,
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
    ]
    usage = respond(caller, False, instructions="Be brief.", input=QUESTION + items).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(tokens), cached)

    blocks = [
        {"type": "thinking", "thinking": THOUGHT, "signature": "x"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "get_weather", "input": PARIS},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Sun"}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    tools = [MESSAGES["tools"][0] | {"description": FUNCTION["description"]}]
    own = {"system": "Be brief.", "messages": QUESTION + turns, "tools": tools}
    usage = message(caller, False, **own).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(tokens) - cached, cached)
    assert caller.anthropic.messages.count_tokens(model="any", **own).input_tokens == len(tokens)


def test_a_call_that_is_cut_short_is_never_passed_off_as_whole(caller):
    [choice] = chat(caller, False, max_tokens=TOKENS_TO_MID_CALL).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    *_, last = events_of(caller, "/v1/chat/completions", CHAT | {"max_tokens": TOKENS_TO_MID_CALL})
    assert last["choices"][0]["finish_reason"] == "length"
    assert last["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"] == '{"city'

    events = events_of(
        caller, "/v1/responses", RESPONSES | {"max_output_tokens": TOKENS_TO_MID_CALL}
    )
    assert [event["type"] for event in events[-2:]] == [
        "response.function_call_arguments.delta",
        "response.incomplete",
    ]
    assert [item["type"] for item in events[-1]["response"]["output"]] == ["reasoning"]

    got = message(caller, False, max_tokens=TOKENS_TO_MID_CALL)
    assert (got.stop_reason, [block.type for block in got.content]) == ("max_tokens", ["thinking"])
    assert message(caller, True, max_tokens=TOKENS_TO_MID_CALL).stop_reason == "max_tokens"


@pytest.mark.parametrize("streams", [False, True])
def test_thinking_keeps_to_its_budget(caller, streams):
    thinking = {"type": "enabled", "budget_tokens": 1}
    forced = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    thought, call = message(caller, streams, thinking=thinking, **forced).content
    assert (thought.thinking, call.input) == ("I must\n", PARIS)
    strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    for key in ["thinking_token_budget", "thinking_budget_tokens"]:
        for budget, wanted in [(1, "I must\n"), (-1, THOUGHT)]:
            fields = {"tools": strict, "tool_choice": "required", "extra_body": {key: budget}}
            assert chat(caller, streams, **fields).choices[0].message.reasoning_content == wanted
        refusal = caller.http.post("/v1/chat/completions", json=CHAT | {key: -2})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, key)


@pytest.mark.parametrize("streams", [False, True])
def test_a_function_in_a_namespace(caller, streams):
    def tools(namespace):
        own = {"type": "namespace", "name": namespace, "description": "Outdoors."}
        return [own | {"tools": [{"type": "function", "name": "f", "description": "Now."}]}]

    flat = [{"type": "function", "name": "a.b.f", "description": "Outdoors.\n\nNow."}]
    counts = []
    for offered, named in [(tools("a.b"), ("a.b", "f")), (flat, (None, "a.b.f"))]:
        once = {"tool_choice": "required", "parallel_tool_calls": False}
        _, call = respond(caller, streams, tools=offered, **once).output
        assert (call.namespace, call.name) == named
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
        turns = [*QUESTION, call, result | {"namespace": call.namespace}]
        counts.append(respond(caller, streams, tools=offered, input=turns).usage.input_tokens)
    assert counts[0] == counts[1]
    for offered, cause in [(tools("a.b") + flat, "two tools"), (tools("é"), "ASCII")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            respond(caller, streams, tools=offered)


def test_only_a_context_edit_that_changes_nothing_passes(caller):
    for keep, status in [("all", 200), ({"type": "thinking_turns", "value": 1}, 400)]:
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        body = MESSAGES | {"context_management": edits, "max_tokens": None}
        for path in ["/v1/messages", "/v1/messages/count_tokens"]:
            assert caller.http.post(path, json=body).status_code == status


def test_replies_are_valid_by_the_clients_own_types(caller):
    """The clients build their objects without checking them, so this checks the raw JSON."""
    for path, body, whole, event in [
        ("/v1/chat/completions", CHAT, ChatCompletion, ChatCompletionChunk),
        ("/v1/responses", RESPONSES, Response, ResponseStreamEvent),
        ("/v1/messages", MESSAGES, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    ]:
        for own in [body, body | {"tools": []}]:
            whole.model_validate(caller.http.post(path, json=own).json())
            events = events_of(caller, path, own)
            pydantic.TypeAdapter(list[event]).validate_python(events)
            numbers = [event.get("sequence_number", index) for index, event in enumerate(events)]
            assert numbers == list(range(len(events)))


def test_json_and_the_choice_of_tool_in_each_api(caller):
    schema = {"const": {"a": 1}}
    fields = {
        "tools": [],
        "text": {"format": {"type": "json_schema", "name": "a", "schema": schema}},
    }
    assert json.loads(respond(caller, False, **fields).output_text) == schema["const"]
    fields = {"tools": [], "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    assert json.loads(message(caller, False, **fields).content[-1].text) == schema["const"]

    other = {"name": "other"}
    fields = {"tools": [*TOOLS, {"type": "function", "function": other}]}
    [choice] = chat(caller, False, **fields, tool_choice=fields["tools"][1]).choices
    assert choice.message.tool_calls[0].function.name == "other"
    named = {"type": "function"} | other
    assert respond(caller, False, tools=[named], tool_choice=named).output[1].name == "other"
    fields = {"tools": [*MESSAGES["tools"], other], "tool_choice": {"type": "tool"} | other}
    assert message(caller, False, **fields).content[1].name == "other"
    assert message(caller, False, tool_choice={"type": "none"}).content[0].text == ANSWER
    switched = chat(caller, False, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert "reasoning_content" not in switched.choices[0].message.model_dump()


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "item_reference"),
        ({"input": []}, "input", "empty"),
        ({"background": True}, "background", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
        ({"metadata": {"a": "b" * 20_000}}, "metadata", "16 KiB"),
        ({"input": "a" * 5000}, None, "context of 4000"),
        ({"tools": [{"type": "function", "name": f"f{i}"} for i in range(257)]}, "tools", "256"),
        (
            {"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{"}]},
            "input[0].arguments",
            "not JSON",
        ),
    ],
)
def test_a_refused_response_names_its_cause(caller, fields, param, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(caller, False, extra_body=fields)
    assert refusal.value.param == param and cause in refusal.value.body["message"]


def test_anthropics_errors_have_its_shape(weather_model):
    def with_part(kind):
        return {"messages": [{"role": "user", "content": [{"type": kind, "source": {}}]}]}

    with serving(weather_model, "--api-key", "none") as server:
        for fields, cause in [
            (with_part("document"), "messages[0].content[0].type: document"),
            (with_part("image"), "messages[0].content[0].source.type"),
            ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
            ({"mcp_servers": [{}]}, "mcp_servers"),
            ({"system": "a" * 5000}, "prompt is too long"),
        ]:
            with pytest.raises(anthropic.BadRequestError) as refusal:
                message(server, False, extra_body=fields)
            body = refusal.value.body
            assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
            assert cause in body["error"]["message"]
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            server.anthropic.with_options(api_key="wrong").messages.create(**MESSAGES)
        assert refusal.value.body["error"]["type"] == "authentication_error"
