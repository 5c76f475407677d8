"""Times `llama_paged` and llama.cpp on the CPU, in turn on the same GGUF files, and prints a table.

A run is a prompt of 256 tokens, and 128 more generated. Each file is written afresh with random
weights, or named with --file. Needs numpy and gguf.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import random_gguf

MODELS = [
    "Llama-3.2-1B Q4_K_M",
    "Llama-3.2-1B Q8_0",
    "Llama-3.2-1B BF16",
    "Llama-3.2-1B Q1_0",
    "SmolLM2-135M Q8_0",
]
PROMPT, GENERATED = 256, 128


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of five passes over 2 GiB."""
    parts = np.array_split(np.ones(2 << 30, np.uint8), threads)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return (2 << 30) / min(times)


def ours(program: str, path: Path, threads: int) -> list[float]:
    prompt = json.dumps({"prompt_tokens": [at * at % 30000 for at in range(PROMPT)]})
    flags = ["--cpu", "--json", f"--threads={threads}", f"--max-tokens={GENERATED}", "--prompts=-"]
    command = [program, f"--model={path}", *flags]
    run = subprocess.run(command, input=prompt, capture_output=True, text=True, check=True)
    return [float(rate) for rate in re.findall(r"tokens at ([\d.]+) tokens/s", run.stderr)]


def theirs(program: str, path: Path, threads: int) -> list[float]:
    variables = os.environ | {"THREADS": str(threads)}
    rates = subprocess.check_output([program, path, "1", str(PROMPT)], env=variables)
    return [float(rate) for rate in rates.split()]


def compare(args: argparse.Namespace, path: Path, bandwidths: dict[int, float]) -> None:
    for threads, bandwidth in bandwidths.items():
        runs = [
            ours(args.llama_paged, path, threads) + theirs(args.llama_cpp, path, threads)
            for _ in range(args.runs)
        ]
        prefill, decode, their_prefill, their_decode = map(
            statistics.median, zip(*runs, strict=True)
        )
        cells = [
            path.stem,
            str(threads),
            f"{prefill:,.0f}",
            f"{their_prefill:,.0f} ({prefill / their_prefill:.2f} x)",
            f"{decode:.1f}",
            f"{their_decode:.1f} ({decode / their_decode:.2f} x)",
            f"{decode * path.stat().st_size / bandwidth:.2f} of {bandwidth / 1e9:.0f} GB/s",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_paged", help="the example's program")
    parser.add_argument("llama_cpp", help="what GGML_CUDA=OFF llama_cpp/build made")
    parser.add_argument("--model", action="append", help=f"[default: {', '.join(MODELS)}]")
    parser.add_argument("--file", action="append", type=Path, default=[], help="a real model")
    parser.add_argument("--threads", action="append", type=int, help="[default: every core]")
    parser.add_argument("--runs", type=int, default=3, help="the median counts")
    args = parser.parse_args()
    bandwidths = {count: read_bandwidth(count) for count in args.threads or [os.cpu_count() or 1]}
    print("| File | Threads | Prefill | llama.cpp's | Decode | llama.cpp's | Bandwidth |")
    for path in args.file:
        compare(args, path, bandwidths)
    for name in args.model or ([] if args.file else MODELS):
        shape, kind = name.split()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{name}.gguf"
            random_gguf.write(random_gguf.SHAPES[shape], kind, path)
            compare(args, path, bandwidths)


if __name__ == "__main__":
    main()
