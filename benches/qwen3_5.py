"""Times Qwen3.5 9B's shape in Q4_K_M beside llama.cpp's server: a round of three drafts, what a
head costs that is never right, and the first token for a 1024 x 1024 JPEG."""

import argparse
import base64
import contextlib
import io
import json
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from random_gguf import SHAPES, write, write_tower

PORT, DEPTH, TOKENS = 8765, 3, 66
Body = dict[str, Any]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(path: str, body: Body | None = None) -> Body:
    data, url = body and json.dumps(body).encode(), f"http://127.0.0.1:{PORT}{path}"
    request = urllib.request.Request(url, data or None, {"Content-Type": "application/json"})
    with OPENER.open(request) as reply:
        return dict(json.load(reply))


@contextlib.contextmanager
def serving(*command: str | Path) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--port", str(PORT)], stdout=quiet, stderr=quiet) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    ask("/health")
                    break
                time.sleep(0.2)
            yield
        finally:
            server.kill()


def our_steps(speed: list[str], model: Path, jobs: list[str]) -> list[float]:
    """Milliseconds for each."""
    command = [*speed, "--json", "--model", str(model), *jobs]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = map(json.loads, lines.splitlines())
    return [row["us"] / 1e3 for row in rows if row["name"].startswith("model ")]


def their_round(runs: int) -> str:
    """The head's logits are all equal, and llama.cpp may break that tie for any token."""
    body = {"prompt": list(range(128)), "n_predict": TOKENS, "temperature": 0}
    each = [ask("/completion", body | {"logit_bias": [[0, 100]]})["timings"] for _ in range(runs)]
    # Its last token takes a plain step, which is counted as a round.
    ms = statistics.median(own["predicted_ms"] / (own["draft_n"] / DEPTH + 1) for own in each)
    return f"{ms:.3f} ms, with {each[-1]['draft_n_accepted']} of {each[-1]['draft_n']} accepted"


def first_token(side: int, seed: int) -> float:
    """Milliseconds for an image that the server has not seen, as smooth as a photo."""
    levels = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(levels).resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    start = time.perf_counter()
    ask("/v1/chat/completions", body | {"logit_bias": {"64": 100}})
    return (time.perf_counter() - start) * 1e3


def time_drafts(args: argparse.Namespace, plain: Path, drafting: Path) -> None:
    speed, jobs = [args.speed, *["--cpu"] * args.cpu], ["short decode 1x128"]
    jobs += [f"decode {batch}x128" for batch in args.batches]
    without = our_steps(speed, plain, jobs)
    *never_right, whole_round = our_steps(speed, drafting, [*jobs, "round 1x128"])
    for job, before, after in zip(jobs, without, never_right, strict=True):
        print(f"{job}: {before:.3f} ms, and {after / before:.3f} x with a head that is never right")
    flags = [
        "--spec-type",
        "draft-mtp",
        "--spec-draft-n-max",
        str(DEPTH),
        "--spec-draft-p-min",
        "0",
    ]
    with serving(args.llama_server, "-m", drafting, "-c", "2048", "-np", "1", *flags):
        theirs = their_round(args.runs)
    print(f"a round: {whole_round:.3f} ms, {whole_round / without[0]:.2f} plain steps")
    print(f"llama.cpp's round: {theirs}", flush=True)


def time_images(args: argparse.Namespace, model: Path, tower: Path) -> None:
    ours = [args.llama_serve, "--context", "2048", "--max-queue", "16", *["--cpu"] * args.cpu]
    theirs = [args.llama_server, "-c", "2048", "-np", "1", "-ub", "2048"]
    for name, command in [("ours", ours), ("llama.cpp", theirs)]:
        with serving(*command, "-m", model, "--mmproj", tower):
            first_token(128 if args.cpu else 1024, 0)
            times = [first_token(1024, 1 + run) for run in range(args.runs)]
        print(f"the first token, {name}: {statistics.median(times):.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speed", help="the benchmark's program")
    parser.add_argument("llama_serve", help="the example's program")
    parser.add_argument("llama_server", help="llama.cpp's")
    parser.add_argument("--only", choices=["drafts", "images"])
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--runs", type=int, default=3, help="of each server, for a median")
    parser.add_argument("--cpu", action="store_true")
    args, shape = parser.parse_args(), SHAPES["Qwen3.5-9B"]
    with tempfile.TemporaryDirectory() as folder:
        plain, drafting, tower = (Path(folder) / f"{name}.gguf" for name in ["a", "b", "tower"])
        write(shape, "Q4_K_M", plain, chats=True)
        if args.only != "images":
            write(shape, "Q4_K_M", drafting, chats=True, drafts=True)
            time_drafts(args, plain, drafting)
        if args.only != "drafts":
            write_tower(shape, tower)
            time_images(args, plain, tower)


if __name__ == "__main__":
    main()
