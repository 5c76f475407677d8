"""`llama_serve`, through the `openai` client, and through sockets where a client misbehaves."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import make_folder, run
from test_templates import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}a:"
    "{% if messages[-1].content == 'Think' %}<think>{% endif %}"
)
TOKENIZER = byte_tokenizer(TEMPLATE)
id_of = TOKENIZER.convert_tokens_to_ids
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 30_000
# It runs for far longer than any test waits.
ENDLESS = {"prompt": "Hi", "max_tokens": CONTEXT, "logit_bias": {TOKENIZER.eos_token_id: -100}}


class Server:
    def __init__(self, model, *flags):
        command = [os.environ["LLAMA_SERVE"], "--cpu", "-m", model, "--port", "0", *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        line = self.process.stderr.readline()
        assert "on http://127.0.0.1:" in line, line
        self.url = line.split()[-1]
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.client = self.with_key("none")

    def with_key(self, key):
        url = self.url + "/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=self.http)

    def chat(self, **settings):
        defaults = {"model": "any", "messages": HELLO, "max_tokens": 12, "temperature": 0}
        return self.client.chat.completions.create(**defaults | settings)

    def connect(self, body):
        """Sends a request for a completion, and reads nothing."""
        text = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), 60)
        connection.sendall((head + text).encode())
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next(sample.value for sample in samples if sample.name == "llama_serve_" + name)

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 60
        while (got := {name: self.metric(name) for name in wanted}) != wanted:
            assert time.monotonic() < deadline, got
            time.sleep(0.02)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    make_folder(folder, "llama", {"vocab_size": 259, "max_position_embeddings": CONTEXT})
    TOKENIZER.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def serving(model, *flags):
    server = Server(model, *flags)
    try:
        yield server
    finally:
        server.process.kill()


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--batch-invariant", "--num-blocks", "4000") as server:
        yield server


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
    assert (choice.text, choice.logprobs.text_offset) == ("a" * 16, list(range(16)))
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


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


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
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "not supported"),
        ({"stream_options": {"x": 1}}, "stream_options.x", "not supported"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].type",
            "image_url",
        ),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role", "tool"),
        ({"messages": [HELLO[0] | {"name": "A"}]}, "messages[0].name", "not supported"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "expected a text"),
        ({"messages": []}, "messages", "empty"),
        ({"temperature": "hot"}, "temperature", "0 to 2"),
        ({"n": 0}, "n", "1 to 128"),
        ({"max_tokens": -1}, "max_tokens", "from 1"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"999": 1}}, None, "999"),
        ({"stop": [""]}, None, "stop string is empty"),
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
        ("POST", "/v1/embeddings", b"", 404, "/v1/embeddings"),
        ("GET", "/v1/completions", b"", 405, "GET"),
    ]:
        response = server.http.request(method, path, content=body)
        assert response.status_code == status and cause in response.json()["error"]["message"]


def test_the_key_guards_all_but_health(model):
    with serving(model, "--api-key", "secret") as server:
        for key in ["none", "secre", "secrets"]:
            with pytest.raises(openai.AuthenticationError):
                server.with_key(key).models.list()
        assert server.with_key("secret").completions.create(model="any", prompt="Hi").choices
        paths = ["/health", "/metrics", "/v1/completions", "/v1/models/any"]
        assert [server.http.get(path).status_code for path in paths] == [200, 401, 401, 401]


def test_a_full_queue_and_clients_that_stall_or_leave(model):
    with serving(model, "--max-queue", "3") as server:
        stalled = [server.connect(ENDLESS | {"stream": stream}) for stream in [True, False]]
        server.wait_for(running_answers=2)
        assert server.chat().usage.completion_tokens == 12
        with pytest.raises(openai.RateLimitError):
            server.chat(n=2)
        with pytest.raises(openai.BadRequestError, match="3 places"):
            server.chat(n=4)
        for connection in stalled:
            connection.close()
        server.wait_for(queue_places=0, used_cache_blocks=0, ended_answers_total=3)
        assert server.metric("generated_tokens_total") < CONTEXT


def test_a_burst_of_clients_connects_while_the_server_is_busy(model):
    with serving(model) as server:
        # It accepts nobody, so all of them wait in the listen backlog.
        server.process.send_signal(signal.SIGSTOP)
        clients = [server.connect({"prompt": "Hi", "max_tokens": 1}) for _ in range(512)]
        server.process.send_signal(signal.SIGCONT)
        for client in clients:
            with client:
                assert client.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"


def test_ten_thousand_requests_leave_nothing_behind(model):
    def visit(number):
        prompt = [number % 251, number % 239] * 9
        body = {"prompt": prompt, "max_tokens": 3 + 200 * (number % 2), "stream": number % 4 < 2}
        with server.connect(body) as connection:
            if number % 4 != 3:
                assert connection.recv(12) == b"HTTP/1.1 200"

    def resident_mib_after(numbers):
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(visit, numbers))
        server.wait_for(queue_places=0, used_cache_blocks=0, running_answers=0)
        return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) / 256

    with serving(model, "--num-blocks", "256") as server:
        settled = resident_mib_after(range(2000))
        assert resident_mib_after(range(2000, 10_000)) < settled + 4
        assert server.metric("answers_total") == server.metric("ended_answers_total") >= 7500


def test_sigterm_lets_an_answer_finish(model):
    with serving(model) as server:
        stream = server.client.completions.create(
            model="any", stream=True, **ENDLESS | {"max_tokens": 2000}
        )
        next(stream)
        with server.connect({}) as stuck:
            stuck.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
            server.process.send_signal(signal.SIGTERM)
            assert len(list(stream)) == 1999
            assert server.process.wait(30) == 0


def test_a_split_model_ends_with_its_ranks(model):
    with serving(model) as whole:
        wanted = whole.chat().choices[0].message.content
    for lose_a_rank in [False, True]:
        with serving(model, "--ranks", "2") as server:
            assert server.chat().choices[0].message.content == wanted
            pid = server.process.pid
            other = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
            os.kill(other if lose_a_rank else pid, signal.SIGTERM)
            assert server.process.wait(30) == int(lose_a_rank)
            assert ("rank 1 is gone" in server.process.stderr.read()) == lose_a_rank
            assert lose_a_rank or not Path(f"/proc/{other}").exists()
