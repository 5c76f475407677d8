"""Measures a model's perplexity on some texts with each dtype of cache, through `llama_paged`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from models import output


def score_texts(program: list[object], texts: list[Path], tokens: int) -> list[dict[str, Any]]:
    """Returns `llama_paged`'s rows for the start of each text, with each token's score."""
    program = [*program, "--raw", "--prompts", "-"]
    whole = json.dumps([{"prompt": path.read_text(encoding="utf-8")} for path in texts])
    rows = map(json.loads, output(*program, "--tokenize", given=whole))
    starts = [row["prompt_tokens"][:tokens] for row in rows]
    prompts = json.dumps([{"prompt_tokens": ids, "prompt_logprobs": True} for ids in starts])
    return list(map(json.loads, output(*program, "--max-tokens", 1, "--json", given=prompts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_paged", help="the example's program")
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path, help="in UTF-8")
    parser.add_argument("--tokens", type=int, default=1024, help="from the start of each text")
    parser.add_argument("--kv-dtype", action="append", help="[default: bf16 and fp8]")
    args = parser.parse_args()
    for dtype in args.kv_dtype or ["bf16", "fp8"]:
        program = [args.llama_paged, "--model", args.model, "--kv-dtype", dtype]
        rows = score_texts(program, args.texts, args.tokens)
        scores = [score for row in rows for score in row["prompt_logprobs"]]
        print(f"{dtype}: {math.exp(-sum(scores) / len(scores)):.4f} over {len(scores)} tokens")


if __name__ == "__main__":
    main()
