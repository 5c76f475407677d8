"""Times candle-fused and vLLM on the same folders, and prints one JSON object a line.

Each folder is written afresh with random weights, and our jobs run first. vLLM takes minutes to
start, so all of its engines then start side by side, and take up to 30 GB of the GPU each. None is
timed until all are idle. Needs vLLM.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import random_safetensors
from models import MANY, ONE, output

WHOLE = ["whole 64x1024", "whole 256x128"]
MODELS = {
    "Llama-3.1-8B bf16": WHOLE,
    "Llama-3.1-8B FP8": WHOLE,
    "Llama-3.1-8B AWQ": [ONE, MANY, *WHOLE],
    "Qwen3-30B-A3B AWQ": WHOLE[1:],
}
MARK = "tokens/s:"
# vLLM then compiles no sampler, and keeps to loopback.
VARIABLES = os.environ | {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# For AWQ, vLLM's default is Machete. Marlin is faster for few tokens, and the better one counts.
WITH_MARLIN = {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"}


def start(folder: Path, variables: dict[str, str]) -> "subprocess.Popen[str]":
    command = [sys.executable, str(Path(__file__).with_name("vllm_bench.py")), str(folder)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=VARIABLES | variables, text=True)


def ask(engine: "subprocess.Popen[str]", job: str) -> float:
    print(job, file=engine.stdin, flush=True)
    for line in engine.stdout or []:
        if line.startswith(MARK):
            return float(line.removeprefix(MARK))
        sys.stderr.write(line)
    sys.exit(f"vLLM stopped before it had done {job!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speed", help="the `speed` benchmark's program")
    parser.add_argument("--model", action="append", choices=MODELS, help="[default: all]")
    parser.add_argument("--scratch", default="/dev/shm", help="room for 50 GB")
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.scratch)))
        ours, engines = {}, {}
        for name in args.model or MODELS:
            shape, kind = name.split()
            random_safetensors.write(shape, kind, scratch / name)
            lines = output(args.speed, "--json", "--model", scratch / name, *MODELS[name])
            ours[name] = [row for row in map(json.loads, lines) if row["name"].startswith("model ")]
        for name in ours:
            variants = [{}, WITH_MARLIN] if name == "Llama-3.1-8B AWQ" else [{}]
            engines[name] = [stack.enter_context(start(scratch / name, own)) for own in variants]
        for engine in (engine for own in engines.values() for engine in own):
            ask(engine, "prefill 1x8")

        for name, own in engines.items():
            for job, row in zip(MODELS[name], ours[name], strict=True):
                row["name"], rate = f"folder {name} {job}", max(ask(e, job) for e in own)
                us = row["us"] * row["rate"] / rate
                print(json.dumps(row))
                print(json.dumps(row | {"who": "vLLM", "us": us, "rate": rate, "memory": None}))
                sys.stdout.flush()


if __name__ == "__main__":
    main()
