"""Loads `llama_serve` with streaming clients, beside `llama_paged` on the same work."""

import argparse
import asyncio
import itertools
import json
import random
import re
import statistics
import subprocess
import time
from typing import Any

Body = dict[str, Any]


def prompts(lengths: list[int], answer: int, seed: int) -> list[Body]:
    """Random tokens, so that no prefix is shared. The bias keeps an end token from coming."""
    rng = random.Random(seed)
    settings = {"max_tokens": answer, "temperature": 0, "logit_bias": {"100": 100}}
    return [{"prompt": rng.choices(range(100, 200), k=length), **settings} for length in lengths]


class Client(asyncio.Protocol):
    """Notes when each token comes, and no more: one thread must keep up with a GPU's tokens."""

    def __init__(self) -> None:
        self.times, self.closed = [time.perf_counter()], asyncio.Event()

    def data_received(self, data: bytes) -> None:
        # HTTP/1.0 has no chunks, and the server ends its header's lines with CRLF.
        self.times += [time.perf_counter()] * (data.count(b"\n") - data.count(b"\r"))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def stream(port: int, body: Body, delay: float) -> list[float]:
    """When the request was sent, and when each token came."""
    await asyncio.sleep(delay)
    text, loop = json.dumps(body | {"stream": True}), asyncio.get_running_loop()
    connection, client = await loop.create_connection(Client, "127.0.0.1", port)
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    head = f"POST {path} HTTP/1.0\r\nContent-Length: {len(text)}\r\n\r\n"
    connection.write((head + text).encode())
    await client.closed.wait()
    # An event has two lines, and the last is [DONE].
    times = client.times[:-2:2]
    # Under a grammar, nothing keeps an end token from coming.
    if len(times) < 2 or len(times) != 1 + body["max_tokens"] and "tools" not in body:
        raise SystemExit("an answer was refused or cut short")
    return times


async def report(name: str, port: int, bodies: list[Body], interval: float) -> None:
    clients = (stream(port, body, i * interval) for i, body in enumerate(bodies))
    runs = await asyncio.gather(*clients)
    gaps = [later - earlier for run in runs for earlier, later in itertools.pairwise(run[1:])]
    seconds = max(run[-1] for run in runs) - min(run[0] for run in runs)
    print(f"{name}: {sum(len(run) - 1 for run in runs) / seconds:.1f} tokens/s")
    for what, waits in [("first token", [run[1] - run[0] for run in runs]), ("gap", gaps)]:
        cuts = statistics.quantiles(waits, n=100, method="inclusive")
        print(f"  {what}: median {cuts[49] * 1e3:.1f} ms, 99th percentile {cuts[98] * 1e3:.1f} ms")


def engine_rate(command: list[str], bodies: list[Body]) -> float:
    lines = [{"prompt_tokens": body["prompt"], **body, "prompt": None} for body in bodies]
    command = [*command, "--prompts", "-", "--json"]
    run = subprocess.run(
        command, input=json.dumps(lines), capture_output=True, text=True, check=True
    )
    phases = re.findall(r"(\d+) tokens at ([\d.]+) tokens/s", run.stderr)
    generated: int = sum(body["max_tokens"] for body in bodies)
    return generated / sum(int(tokens) / float(rate) for tokens, rate in phases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_serve", help="the example's program")
    parser.add_argument("llama_paged", help="the same")
    parser.add_argument("--interval", type=float, default=1, help="seconds between arrivals")
    parser.add_argument("--answer", type=int, default=32, help="tokens for each of the 256 clients")
    args, flags = parser.parse_known_args()

    crowd = prompts([8] * 256, answer=args.answer, seed=0)
    print(f"the engine alone: {engine_rate([args.llama_paged, *flags], crowd):.1f} tokens/s")
    command = [args.llama_serve, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(next(iter(server.stderr or [])).rsplit(":", 1)[1])
            asyncio.run(report("256 clients at once", port, crowd, 0))
            mix = prompts([512, 32, 32, 32] * 10, answer=32, seed=1)
            asyncio.run(report("a steady mix", port, mix, args.interval))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
