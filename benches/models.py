"""Times candle-fused and llama.cpp on the same GGUF files, and prints one JSON object a line.

Each file is written afresh with random weights, or named with --file. Needs numpy and gguf.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import random_gguf

ONE, FEW, MANY, PREFILL = "decode 1x128", "decode 8x1024", "decode 32x1024", "prefill 1x4096"
# These are timed without llama.cpp.
SAMPLING = ["sampled 32x1024", "steered 32x1024"]
POLICIES = ["verified 1x128", *(f"invariant {job}" for job in (ONE, MANY, PREFILL))]
TWO, FOUR, EIGHT = (f"decode {batch}x128" for batch in (2, 4, 8))
OPTIONS = ["top-k top-p 1x128", "invariant decode 1x32768", "FP8-cache prefill 1x32768"]
LONG = ["decode 1x32768", "prefill 1x32768"]
ALONE = [*SAMPLING, *POLICIES, TWO, FOUR, EIGHT, *OPTIONS, *LONG]
# A model's name is its shape and then its type, if that isn't bf16.
MODELS = {
    "SmolLM2-135M": [ONE],
    "Llama-3.2-1B": [ONE, MANY],
    "Llama-3.1-8B": [ONE, "decode 1x4096", MANY, PREFILL, *POLICIES, FOUR],
    "Llama-3.1-8B Q4_K_M": [ONE, FEW, MANY, "prefill 1x128", PREFILL, *ALONE],
    "Llama-3.1-8B Q8_0": [ONE, MANY],
    "Llama-3.1-8B IQ4_XS": [ONE],
    "Llama-3.1-8B IQ3_S": [ONE, FEW],
    "Llama-3.1-8B IQ2_XXS": [ONE, FEW],
    "Llama-3.1-8B IQ1_S": [ONE, FEW],
    "Gemma-3-12B Q4_K_M": [ONE, MANY, PREFILL],
    "Qwen3.5-9B Q4_K_M": [ONE, MANY, PREFILL, FOUR],
    "Qwen3-30B-A3B Q4_K_M": [ONE, MANY, PREFILL, TWO, FOUR],
    "gpt-oss-20B MXFP4": [ONE, MANY, PREFILL, TWO, FOUR],
    "Bonsai-1.7B Q1_0": [ONE],
    "Bonsai-8B Q1_0": [ONE, "decode 1x4096", MANY, PREFILL],
    "Bonsai-8B Q2_0": [ONE],
}
LOADED = ["Llama-3.1-8B", "Llama-3.1-8B Q4_K_M"]
Row = dict[str, object]


def output(*command: object, given: str = "") -> list[str]:
    words = [str(word) for word in command]
    run = subprocess.run(words, input=given, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    return run.stdout.strip().split("\n")


def time_jobs(args: argparse.Namespace, path: Path, jobs: Sequence[str]) -> Iterator[Row]:
    ours = [json.loads(line) for line in output(args.speed, "--json", "--model", path, *jobs)]
    ours = [row for row in ours if row["name"].startswith("model ")]
    yield from ours
    jobs = [job for job in jobs if job not in ALONE]
    sizes = [job.split()[1].split("x") for job in jobs]
    lines = output(args.llama_cpp, path, *(size for pair in sizes for size in pair))
    for job, row, line in zip(jobs, ours[: len(jobs)], lines, strict=True):
        rate = float(line.split()[job.startswith("decode")])
        us = row["us"] * row["rate"] / rate
        yield row | {"who": "llama.cpp", "us": us, "rate": rate, "memory": None}


def time_loading(args: argparse.Namespace, path: Path, hardware: object) -> Iterator[Row]:
    """A whole process that loads the file and runs one token. The faster of two runs counts."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as prompts:
        print('{"prompt_tokens": [1]}', file=prompts, flush=True)
        flags = ["--prompts", prompts.name, "--max-tokens", 1, "--json"]
        commands = {
            "candle-fused": [args.llama_paged, "--model", path, *flags],
            "llama.cpp": [args.llama_cpp, path],
        }
        for who, command in commands.items():
            times = []
            for _ in range(2):
                start = time.perf_counter()
                output(*command)
                times.append((time.perf_counter() - start) * 1e6)
            row: Row = {"name": f"load {path.stem}", "who": who, "us": min(times), "unit": "GB/s"}
            yield row | {"rate": path.stat().st_size / min(times) / 1e3, "hardware": hardware}


def time_random(args: argparse.Namespace, name: str) -> Iterator[Row]:
    shape, _, kind = name.partition(" ")
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        path = Path(folder) / f"{name}.gguf"
        random_gguf.write(random_gguf.SHAPES[shape], kind or "BF16", path)
        rows = list(time_jobs(args, path, MODELS[name]))
        yield from rows
        if name in LOADED:
            yield from time_loading(args, path, rows[0]["hardware"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speed", help="the `speed` benchmark's program")
    parser.add_argument("llama_paged", help="the example's")
    parser.add_argument("llama_cpp", help="what llama_cpp/build made")
    parser.add_argument("--model", action="append", choices=MODELS, help="[default: all]")
    parser.add_argument("--file", action="append", type=Path, default=[], help="a real model")
    parser.add_argument("--job", action="append", help=f"for the files [default: {ONE}]")
    parser.add_argument("--scratch", default="/dev/shm", help="room for 20 GB")
    args = parser.parse_args()
    runs = [time_jobs(args, path, args.job or [ONE]) for path in args.file]
    runs += [time_random(args, name) for name in args.model or ([] if runs else MODELS)]
    for row in (row for run in runs for row in run):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
