"""Times the `embed` example beside sentence-transformers, from text to vectors.

    python3 benches/embed.py target/release/examples/embed --texts 500 --cpu

It needs sentence-transformers. Our time is the whole program's, less that of a run on one word,
so it has the printing in it, and neither side's has the loading.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

SHORTEST, LONGEST = 8, 512
BATCH_SIZES = {"cpu": [2, 4, 8, 32], "cuda": [32, 64, 128, 256, 512]}
# The batch sizes are tried on this many.
TRIAL_TEXTS = 2048
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def make_texts(model: SentenceTransformer, count: int) -> list[str]:
    """Runs of the docs' words, whose numbers of tokens are spread evenly."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    words = [word for page in pages for word in page.read_text().split() if word.isalpha()]
    sizes = [len(ids) for ids in model.tokenizer(words, add_special_tokens=False)["input_ids"]]
    rng, texts = random.Random(0), []
    for _ in range(count):
        start = end = rng.randrange(len(words) - LONGEST)
        room = rng.randint(SHORTEST, LONGEST) - 2
        while (room := room - sizes[end]) >= 0 or end == start:
            end += 1
        texts.append(" ".join(words[start:end]))
    return texts


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--dtype", choices=DTYPES)
    args = parser.parse_args()
    device, dtype = ("cpu", args.dtype or "f32") if args.cpu else ("cuda", args.dtype or "f16")
    model = SentenceTransformer(args.model, device=device, model_kwargs={"dtype": DTYPES[dtype]})
    model.max_seq_length = LONGEST
    texts = make_texts(model, args.texts)
    command = [args.program, "-m", args.model, "--dtype", dtype, "--context", str(LONGEST)]
    command += ["--truncate", "--file", "-", *["--cpu"] * args.cpu]

    with tempfile.TemporaryFile() as printed:

        def ours(given: list[str]) -> float:
            printed.seek(0)
            lines = "\n".join(given).encode()
            return seconds(lambda: subprocess.run(command, input=lines, stdout=printed, check=True))

        def theirs(batch_size: int, count: int = len(texts)) -> float:
            return seconds(lambda: model.encode(texts[:count], batch_size=batch_size))

        want = torch.as_tensor(model.encode(texts[:32])).float()
        best = min(BATCH_SIZES[device], key=lambda size: theirs(size, TRIAL_TEXTS))
        runs = [(-ours(["a"]) + ours(texts), theirs(best)) for _ in range(args.runs)]
        printed.seek(0)
        got = torch.tensor([json.loads(printed.readline()) for _ in want])

    own, peer = (statistics.median(times) for times in zip(*runs, strict=True))
    print(f"ours: {len(texts) / own:.1f} texts/s, in {own:.2f} s")
    print(f"theirs, {best} at once: {len(texts) / peer:.1f} texts/s ({peer / own:.2f} x)")
    print(f"largest difference: {(got - want).abs().max():.1e}")


if __name__ == "__main__":
    main()
