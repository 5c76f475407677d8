"""Times PyTorch, transformers, cuDNN, FlashInfer, FLA and Humming on the `speed` benchmark's cases.

All data is random bf16. A figure is the median of 7 replays of a CUDA graph of 20 calls, and
inputs that would fit the L2 cache rotate over several copies. A whole model runs eagerly.
The last three compile their kernels on first use; groups can do that side by side, but time them
one at a time.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, product

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

BF16 = torch.bfloat16
Q_HEADS, KV_HEADS, PAGE = 32, 8, 16
CALLS, SAMPLES = 20, 7
PRODUCT_TOKENS, EXPERT_TOKENS = (1, 16, 64, 256, 4096), (32, 256, 4096)


@dataclass
class Case:
    name: str
    who: str
    calls: Sequence[Callable[[], object]]
    amount: int
    unit: str = "TB/s"
    is_eager: bool = False


def rand(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=BF16)


def ints(values: Sequence[int]) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def scratch() -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def copies(size: int) -> range:
    return range(max(2, min(CALLS, 400_000_000 // size)))


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    # A card that has just run at its power limit stays slow for a moment.
    time.sleep(0.2)
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(CALLS):
            calls[i % len(calls)]()
    times: list[float] = []
    sweep = torch.zeros(1 << 26, device="cuda")
    for _ in range(SAMPLES):
        # This leaves nothing else in the L2 cache.
        sweep.sum().item()
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(times)


def eager_microseconds(call: Callable[[], object]) -> float:
    def sample() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    for _ in range(3):
        sample()
    return statistics.median(sample() for _ in range(SAMPLES))


def whisper() -> Iterator[Case]:
    from transformers import WhisperConfig, WhisperModel

    config = WhisperConfig(
        num_mel_bins=128,
        d_model=1280,
        encoder_layers=32,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
        decoder_layers=1,
        decoder_attention_heads=20,
        attn_implementation="sdpa",
    )
    with torch.device("cuda"):
        encoder = torch.inference_mode()(WhisperModel(config).encoder.to(BF16).eval().forward)
    for clips in (1, 16):
        name = f"encoder Whisper large-v3, batch of {clips}"
        call = partial(encoder, rand(clips, 128, 3000))
        yield Case(name, "transformers", [call], 1500 * clips * 10**12, "tokens/s", is_eager=True)


def torch_rows() -> Iterator[Case]:
    x, y = rand(1 << 28), rand(1 << 28)
    # A kernel, not copy_: inside a graph a large memcpy runs well under the memory's speed.
    yield Case("copy 512 MiB", "PyTorch", [partial(torch.neg, x, out=y)], 4 * x.numel())
    x = rand(16384, 4096)
    call = partial(F.rms_norm, x, (4096,), rand(4096), 1e-5)
    yield Case("row rms_norm 16384x4096", "PyTorch", [call], 4 * x.numel())
    call = partial(F.layer_norm, x, (4096,), rand(4096), rand(4096))
    yield Case("row layer_norm 16384x4096", "PyTorch", [call], 4 * x.numel())
    for rows, width in [(16384, 4096), (256, 128256), (1, 128256)]:
        calls = [partial(rand(rows, width).softmax, -1) for _ in copies(2 * rows * width)]
        yield Case(f"row softmax {rows}x{width}", "PyTorch", calls, 4 * rows * width)


def torch_sdpa() -> Iterator[Case]:
    causal = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    q, k, v = (rand(4, heads, 4096, 128) for heads in (Q_HEADS, KV_HEADS, KV_HEADS))
    for name, who, backend in [
        ("prefill 4x4096 mma.sync", "FlashAttention-2", SDPBackend.FLASH_ATTENTION),
        ("sdpa 4x4096", "cuDNN", SDPBackend.CUDNN_ATTENTION),
    ]:
        with sdpa_kernel(backend):
            call = partial(causal, q, k, v)
            yield Case(f"attention {name}", who, [call], 2 * q.numel() * 4096, "TFLOP/s")
    q, k, v = (rand(1, 128, 4096, dim) for dim in (192, 192, 128))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        call = partial(causal, q, k, v, enable_gqa=False)
        yield Case("attention sdpa 1x4096 192/128", "cuDNN", [call], 128 * 4096**2 * 320, "TFLOP/s")
        q, k, v = (rand(4, heads, 4096, 256) for heads in (16, 8, 8))
        call, flops = partial(causal, q, k, v), 2 * q.numel() * 4096
        yield Case("attention sdpa 4x4096 head 256", "cuDNN", [call], flops, "TFLOP/s")
        hidden = torch.arange(512, device="cuda") >= ints(range(16, 513, 16)).view(32, 1, 1, 1)
        padding = torch.zeros_like(hidden, dtype=BF16).masked_fill(hidden, -torch.inf)
        count = 32 * 12 * 512 * 64
        inputs = [rand(3, 32, 12, 512, 64) for _ in copies(6 * count)]
        for name, mask in [("", None), (" padded", padding)]:
            calls = [partial(F.scaled_dot_product_attention, *qkv, mask) for qkv in inputs]
            yield Case(f"attention encoder 32x512{name}", "cuDNN", calls, 2048 * count, "TFLOP/s")


def flashinfer_rows() -> Iterator[Case]:
    import flashinfer as fi

    call = partial(fi.silu_and_mul, rand(8192, 28672))
    yield Case("row swiglu 8192x28672", "FlashInfer", [call], 6 * 8192 * 14336)
    x, y, weight = rand(16384, 4096), rand(16384, 4096), rand(4096)
    call = partial(fi.rmsnorm, x, weight)
    yield Case("row rms_norm 16384x4096", "FlashInfer", [call], 4 * x.numel())
    call = partial(fi.fused_add_rmsnorm, x, y, weight)
    yield Case("row add_rms_norm 16384x4096", "FlashInfer", [call], 8 * x.numel())


def shuffled_pages(lens: Sequence[int], page: int) -> tuple[int, torch.Tensor, torch.Tensor]:
    starts = [0, *accumulate(length // page for length in lens)]
    return starts[-1], ints(starts), ints(torch.randperm(starts[-1]).tolist())


def decode_case(name: str, lens: Sequence[int], dim: int) -> Case:
    import flashinfer as fi

    count, starts, pages = shuffled_pages(lens, PAGE)
    op = fi.BatchDecodeWithPagedKVCacheWrapper(scratch(), "NHD", use_tensor_cores=True)
    op.plan(starts, pages, ints([PAGE] * len(lens)), Q_HEADS, KV_HEADS, dim, PAGE, q_data_type=BF16)
    q, moved = rand(len(lens), Q_HEADS, dim), sum(lens) * KV_HEADS * dim * 4
    calls = [partial(op.run, q, rand(count, 2, PAGE, KV_HEADS, dim)) for _ in copies(moved)]
    return Case(f"attention decode {name}", "FlashInfer", calls, moved)


def decode() -> Iterator[Case]:
    for batch, length in [(64, 4096), (256, 1024), (8, 2048), (1, 32768), (1, 1024)]:
        yield decode_case(f"{batch}x{length}", [length] * batch, 128)
    yield decode_case("ragged 32768+63x512", [512] * 31 + [32768] + [512] * 32, 128)


def decode_64() -> Iterator[Case]:
    yield decode_case("64x4096 head 64", [4096] * 64, 64)


def prefill(dim: int) -> Iterator[Case]:
    import flashinfer as fi

    batch, length = 4, 4096
    count, starts, pages = shuffled_pages([length] * batch, PAGE)
    op = fi.BatchPrefillWithPagedKVCacheWrapper(scratch(), "NHD", backend="fa3")
    tables = ints(range(0, batch * length + 1, length)), starts, pages, ints([PAGE] * batch)
    op.plan(*tables, Q_HEADS, KV_HEADS, dim, PAGE, causal=True, q_data_type=BF16)
    q, cache = rand(batch * length, Q_HEADS, dim), rand(count, 2, PAGE, KV_HEADS, dim)
    name = "attention prefill 4x4096" + ("" if dim == 128 else f" head {dim}")
    yield Case(name, "FlashInfer", [partial(op.run, q, cache)], 2 * q.numel() * length, "TFLOP/s")


def mla() -> Iterator[Case]:
    import flashinfer as fi

    batch, length, page = 64, 4096, 64
    for heads, per_token, unit in [(16, 1152, "TB/s"), (128, 2 * 128 * 1088, "TFLOP/s")]:
        count, starts, pages = shuffled_pages([length] * batch, page)
        op = fi.mla.BatchMLAPagedAttentionWrapper(scratch(), backend="fa3")
        tables = ints(range(batch + 1)), starts, pages, ints([length] * batch)
        op.plan(*tables, heads, 512, 64, page, False, 576**-0.5, BF16, BF16)
        queries = rand(batch, heads, 512), rand(batch, heads, 64)
        call = partial(op.run, *queries, rand(count, page, 512), rand(count, page, 64))
        name = f"attention mla 64x4096 {heads} heads"
        yield Case(name, "FlashInfer", [call], batch * length * per_token, unit)


Settings = dict[str, object]
INT4: Settings = {"dtype": "uint4", "has_zero_point": True}
FP8: Settings = {"dtype": "float8e4m3", "group_size": 128}


def delta_rule() -> Iterator[Case]:
    """FLA is given queries and keys of length 1, which ours scale by themselves."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    for seqs, length in [(1, 1), (64, 1), (1, 4096), (4, 4096)]:
        rule = chunk_gated_delta_rule if length > 1 else fused_recurrent_gated_delta_rule
        size, calls = seqs * ((4 << 20) + length * 24576), []
        for _ in copies(size):
            q, k = (F.normalize(rand(seqs, length, 16, 128), dim=-1) for _ in range(2))
            decay, beta = torch.rand(2, seqs, length, 32, device="cuda")
            state = {"initial_state": rand(seqs, 32, 128, 128).float(), "output_final_state": True}
            v = rand(seqs, length, 32, 128)
            calls.append(partial(rule, q, k, v, g=-0.1 * decay, beta=beta, **state))
        yield Case(f"recurrent rule {seqs}x{length}", "FLA", calls, size)


def own_choices(layer: torch.nn.Module, sizes: Sequence[int], kind: str = "dense") -> str:
    """Humming's own kernels for these numbers of rows. By default it compiles those for all."""
    from humming.tune import get_heuristics_config

    spans = get_heuristics_config(layer.humming_config, gemm_type=kind)
    return json.dumps([span for span in spans if any(span[0] < n <= span[1] for n in sizes)])


def humming(
    labels: Sequence[str], bits: float, weights: Settings, inputs: Settings | None = None
) -> Iterator[Case]:
    """vLLM's quantised products. FP8 activations are rounded inside the timed call."""
    from humming.layer import HummingLayer

    for rows, columns in [(4096, 4096), (28672, 4096)]:
        size, layers = int(rows * columns * bits / 8), []
        for _ in copies(size):
            settings = dict(weights), inputs and dict(inputs)
            layer = HummingLayer(rows, columns, *settings, 256, 128, None, torch_dtype=BF16).cuda()
            layer.load_from_unquantized(rand(rows, columns))
            layer.transform()
            layers.append(layer)
        tuning = own_choices(layers[0], PRODUCT_TOKENS)
        for tokens, label in product(PRODUCT_TOKENS, labels):
            name, x = f"quantized {label} {rows}x{columns}, {tokens} tokens", rand(tokens, columns)
            calls = [partial(layer, x, tuning_config=tuning) for layer in layers]
            yield Case(name, "Humming", calls, size)


# Experts, a token's choices, and the widths of the model and of an expert.
QWEN, GPT_OSS = (128, 8, 2048, 768), (32, 4, 2880, 2880)
MXFP4: Settings = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
# Takes rows that are sorted by expert, and where each expert's begin and the last one's end.
Grouped = Callable[[torch.Tensor, torch.Tensor], object]


def torch_grouped(count: int, rows: int, columns: int) -> Grouped:
    weight, ends = rand(count, rows, columns).mT, cache(lambda starts: starts[1:].int())
    return lambda x, starts: torch._grouped_mm(x, weight, ends(starts))


def humming_grouped(
    weights: Settings, choices: int, count: int, rows: int, columns: int
) -> Grouped:
    from humming.layer import HummingLayer

    layer = HummingLayer(rows, columns, dict(weights), None, 256, 128, count, torch_dtype=BF16)
    layer.cuda().load_from_unquantized(rand(count, rows, columns))
    layer.transform()
    config = {"gemm_type": "grouped_contiguous"}
    tuning = own_choices(layer, [n * choices for n in EXPERT_TOKENS], config["gemm_type"])
    return lambda x, at: layer(x, expert_layout=at, compute_config=config, tuning_config=tuning)


def experts(label: str, shape: Sequence[int], weights: Settings | None = None) -> Iterator[Case]:
    """The two products alone, without the gather, the activation and the sum that ours include."""
    count, choices, hidden, width = shape
    grouped = partial(humming_grouped, weights, choices) if weights else torch_grouped
    gate_up, down = grouped(count, 2 * width, hidden), grouped(count, hidden, width)

    def both(x: torch.Tensor, gated: torch.Tensor, starts: torch.Tensor) -> object:
        return gate_up(x, starts), down(gated, starts)

    for tokens in EXPERT_TOKENS:
        chosen = torch.rand(tokens, count, device="cuda").topk(choices).indices.flatten()
        starts = F.pad(chosen.bincount(minlength=count).cumsum(0), (1, 0))
        call = partial(both, rand(len(chosen), hidden), rand(len(chosen), width), starts)
        name, who = f"experts {label}, {tokens} tokens", "Humming" if weights else "PyTorch"
        yield Case(name, who, [call], 6 * len(chosen) * hidden * width, "TFLOP/s")


GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "torch_rows": torch_rows,
    "torch_sdpa": torch_sdpa,
    "rows": flashinfer_rows,
    "decode": decode,
    "decode_64": decode_64,
    "prefill": partial(prefill, 128),
    "prefill_64": partial(prefill, 64),
    "mla": mla,
    "delta_rule": delta_rule,
    "whisper": whisper,
    "int4_32": partial(humming, ["Q4_K", "Q4_0"], 4.625, INT4 | {"group_size": 32}),
    "int4_128": partial(humming, ["AWQ"], 4.16, INT4 | {"group_size": 128}),
    "int8": partial(humming, ["Q8_0"], 8.5, {"dtype": "uint8", "group_size": 32}),
    "fp8": partial(humming, ["FP8 blocks"], 8, FP8 | {"group_size_n": 128}, FP8),
    "experts_int4": partial(experts, "Qwen3-30B-A3B Q4_K", QWEN, INT4 | {"group_size": 32}),
    "experts_mxfp4": partial(experts, "gpt-oss-20B MXFP4", GPT_OSS, MXFP4),
    "experts_bf16": partial(experts, "Qwen3-30B-A3B bf16", QWEN),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    for group in args.groups or GROUPS:
        for case in GROUPS[group]():
            us = eager_microseconds(case.calls[0]) if case.is_eager else microseconds(case.calls)
            rate = case.amount / us / 1e6
            row = {"name": case.name, "who": case.who, "us": us, "rate": rate, "unit": case.unit}
            line = f"{case.name:<44} {case.who:<16} {us:>8.1f} us {rate:>8.3f} {case.unit}"
            hardware = {"hardware": torch.cuda.get_device_name()}
            print(json.dumps(row | hardware) if args.json else line, flush=True)


if __name__ == "__main__":
    main()
