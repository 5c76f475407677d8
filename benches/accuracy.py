"""Compares candle-fused's and llama.cpp's log-probabilities on a GGUF file with `transformers`'.

`generate` has candle-fused answer some questions greedily, and llama.cpp score the same tokens one
at a time. `prefill` has both score some texts, all tokens at once. `compare` takes the output of
either, and scores it in f32 on the file's dequantised weights, which needs no GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from models import output
from perplexity import score_texts

QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for a vegetable soup.",
    "What were the causes of the French Revolution?",
    "A train covers 180 km in 2.5 hours. How long does it need for 450 km? Show your steps.",
    "Write a short story about a lighthouse keeper.",
    "Compare TCP and UDP.",
    "Draft a polite email that asks to move a meeting to next week.",
]
TOKENS = 128


def our_program(args: argparse.Namespace) -> list[object]:
    dtype = ["--dtype", args.dtype] if args.dtype else []
    return [args.llama_paged, "--model", args.file, *dtype]


def print_with_llama_cpp(args: argparse.Namespace, mode: str, rows: list[dict[str, Any]]) -> None:
    lines = ([len(row["prompt_tokens"]), *row["prompt_tokens"], *row["tokens"]] for row in rows)
    given = "".join(" ".join(map(str, line)) + "\n" for line in lines)
    for row, scores in zip(rows, output(args.llama_cpp, args.file, mode, given=given), strict=True):
        print(json.dumps(row | {"llama.cpp": [float(score) for score in scores.split()]}))


def generate(args: argparse.Namespace) -> None:
    ours = [*our_program(args), "--max-tokens", TOKENS, "--json"]
    # Each alone, so that both programs decode one token at a time.
    rows = [json.loads(output(*ours, "--prompt", text)[0]) for text in QUESTIONS]
    print_with_llama_cpp(args, "decode", rows)


def prefill(args: argparse.Namespace) -> None:
    rows = []
    for row in score_texts(our_program(args), args.texts, args.tokens):
        # The first token has no score, so it stands for the prompt and the rest for an answer.
        first, *rest = row["prompt_tokens"]
        rows.append({"prompt_tokens": [first], "tokens": rest, "logprobs": row["prompt_logprobs"]})
    print_with_llama_cpp(args, "prefill", rows)


def compare(args: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        args.file.parent, gguf_file=args.file.name, dtype=torch.float32
    ).requires_grad_(False)
    for path in args.answers:
        errors: dict[str, list[float]] = {"candle-fused": [], "llama.cpp": []}
        for row in map(json.loads, path.read_text().splitlines()):
            tokens = row["tokens"]
            logits = model(torch.tensor([row["prompt_tokens"] + tokens[:-1]])).logits[0]
            exact = logits[-len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]
            for who, key in zip(errors, ["logprobs", "llama.cpp"], strict=True):
                errors[who] += (torch.tensor(row[key]) - exact).abs().tolist()
        for who, own in errors.items():
            mean = sum(own) / len(own)
            print(f"{path} {who:<12} mean {mean:.4f}, largest {max(own):.4f} of {len(own)} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the model")
    steps = parser.add_subparsers(required=True)
    programs = argparse.ArgumentParser(add_help=False)
    programs.add_argument("llama_paged", help="the example's program")
    programs.add_argument("llama_cpp", help="what llama_cpp/build made")
    programs.add_argument("--dtype", help="[default: the program's own]")
    steps.add_parser("generate", parents=[programs]).set_defaults(run=generate)
    of_texts = steps.add_parser("prefill", parents=[programs])
    of_texts.add_argument("texts", nargs="+", type=Path, help="in UTF-8")
    of_texts.add_argument("--tokens", type=int, default=256, help="from the start of each text")
    of_texts.set_defaults(run=prefill)
    last = steps.add_parser("compare")
    last.add_argument("answers", nargs="+", type=Path, help="output of generate or prefill")
    last.set_defaults(run=compare)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
