"""Runs vLLM on a folder, and answers each job on stdin with its tokens/s.

The jobs are those of the `speed` benchmark: `prefill`, `decode` or `whole`, and then sequences x
context. Prefill is the time of one-token answers, and decode what 128 more add. All are greedy,
with random tokens and no prefix reuse.
"""

import argparse
import random
import sys
import time

from vllm import LLM, SamplingParams

GENERATED, WHOLE_ANSWER = 128, 256


def rate(llm: LLM, job: str) -> float:
    phase, sizes = job.split()
    batch, context = map(int, sizes.split("x"))

    def seconds(generated: int) -> float:
        tokens = [random.choices(range(30000), k=context) for _ in range(batch)]
        settings = SamplingParams(
            temperature=0, max_tokens=generated, ignore_eos=True, detokenize=False
        )
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": ids} for ids in tokens], settings, use_tqdm=False)
        return time.perf_counter() - start

    seconds(4)
    if phase == "whole":
        return batch * WHOLE_ANSWER / seconds(WHOLE_ANSWER)
    first = min(seconds(1) for _ in range(2))
    if phase == "prefill":
        return batch * context / first
    return batch * GENERATED / (min(seconds(1 + GENERATED) for _ in range(2)) - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--cache-gb", type=int, default=12)
    args = parser.parse_args()
    llm = LLM(
        args.folder,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=33792,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        gpu_memory_utilization=0.1,
        kv_cache_memory_bytes=args.cache_gb * 10**9,
    )
    for job in sys.stdin:
        # vLLM logs to stdout too.
        print("tokens/s:", rate(llm, job), flush=True)


if __name__ == "__main__":
    main()
