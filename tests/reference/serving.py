"""Starts `llama_serve`, and talks to it through the `openai` client or through sockets."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import time
from pathlib import Path

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families
from test_templates import byte_tokenizer

# The tag is in two parts, or a reply could begin to think by itself.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}a:"
    "{% if messages[-1].content == 'Think' %}{{ '<think' }}>{% endif %}"
)
TOKENIZER = byte_tokenizer(TEMPLATE)
id_of = TOKENIZER.convert_tokens_to_ids
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 30_000
# It runs for far longer than any test waits.
ENDLESS = {"prompt": "Hi", "max_tokens": CONTEXT, "logit_bias": {TOKENIZER.eos_token_id: -100}}


class Server:
    def __init__(self, model, *flags, limits=()):
        def set_limits():
            for kind, value in limits:
                resource.setrlimit(kind, (value, value))

        command = [os.environ["LLAMA_SERVE"], "--cpu", "-m", model, "--port", "0", *flags]
        command += ["--dtype", "f32"]
        self.process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=set_limits
        )
        line = self.process.stderr.readline()
        assert "on http://127.0.0.1:" in line, line
        self.url = line.split()[-1]
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.client = self.with_key("none")
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def with_key(self, key):
        url = self.url + "/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=self.http)

    def chat(self, **settings):
        defaults = {"model": "any", "messages": HELLO, "max_tokens": 12, "temperature": 0}
        return self.client.chat.completions.create(**defaults | settings)

    def silent_client(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), 60)

    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def connect(self, body, path="/v1/completions"):
        """Sends a request, and reads nothing."""
        text = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(text)}\r\n\r\n"
        connection = self.silent_client()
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


@contextlib.contextmanager
def serving(model, *flags, limits=()):
    server = Server(model, *flags, limits=limits)
    try:
        yield server
    finally:
        server.process.kill()


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}
