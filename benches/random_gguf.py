"""Writes a GGUF file of a real model's shape for timing, with random weights and no tokenizer."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

RNG = np.random.default_rng(0)
BF16 = 30
# Type id, weights and bytes in a block, the offset of its f16 scale, and a weight's RMS at scale 1.
BLOCKS = {
    "Q8_0": (8, 32, 34, 0, 74),
    "Q4_K": (12, 256, 144, 0, 260),
    "Q6_K": (14, 256, 210, 208, 1370),
    "IQ2_XXS": (16, 256, 66, 0, 50),
    "IQ1_S": (19, 256, 50, 0, 7),
    "IQ3_S": (21, 256, 110, 0, 140),
    "IQ4_XS": (23, 256, 136, 0, 1250),
    "Q1_0": (41, 128, 18, 0, 1),
    "Q2_0": (42, 64, 18, 0, 0.87),
}


@dataclass
class Shape:
    family: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool = False
    window: int = 0


SHAPES = {
    "SmolLM2-135M": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "Llama-3.2-1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "Llama-3.1-8B": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "Gemma-3-12B": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, tied=True, window=1024),
    "Bonsai-1.7B": Shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151669, tied=True),
    "Bonsai-8B": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151669),
}


@cache
def matrix(kind: str, rows: int, columns: int, rms: float) -> NDArray[np.uint8]:
    """The bytes of a matrix. A prime number of blocks repeats, so that no two rows are alike."""
    if kind == "BF16":
        halves = ((RNG.standard_normal(1000003, dtype="f4") * rms).view("u4") >> 16).astype("u2")
        return np.resize(halves, rows * columns).view(np.uint8).reshape(rows, -1)
    _, weights, size, at, unit = BLOCKS[kind]
    pool = RNG.integers(0, 256, (100003, size), dtype="u1")
    if kind == "Q2_0":
        pool &= ~((pool & 0x55) << 1)
    scales = np.array([1, 7.5] if kind == "Q4_K" else [1], "f2") * np.float16(rms / unit)
    pool[:, at : at + scales.nbytes] = scales.view("u1")
    return np.resize(pool, rows * columns // weights * size).reshape(rows, -1)


def write(shape: Shape, kind: str, path: Path) -> None:
    """`kind` is a tensor type, or Q4_K_M for llama.cpp's mix of Q4_K and Q6_K."""
    for number, weights, size, _, _ in BLOCKS.values():
        gguf.GGML_QUANT_SIZES[number] = (weights, size)
    out = gguf.GGUFWriter(path, shape.family)
    settings = {
        "block_count": shape.layers,
        "context_length": 131072,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "vocab_size": shape.vocab,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
    }
    if shape.window:
        settings["attention.sliding_window"] = shape.window
    for key, value in settings.items():
        out.add_uint32(f"{shape.family}.{key}", value)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_rope_freq_base(1e6)
    out.add_tokenizer_model("none")

    def weight(name: str, rows: int, columns: int, more_bits: bool = False, rms: float = 0) -> None:
        own = kind if kind != "Q4_K_M" else "Q6_K" if more_bits else "Q4_K"
        data = matrix(own, rows, columns, rms or 0.4 * columns**-0.5)
        out.add_tensor(f"{name}.weight", data, raw_dtype=BF16 if own == "BF16" else BLOCKS[own][0])

    def norm(name: str, width: int) -> None:
        out.add_tensor(f"{name}.weight", np.ones(width, "f4"))

    hidden, q, kv = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    weight("token_embd", shape.vocab, hidden, more_bits=shape.tied, rms=1)
    norm("output_norm", hidden)
    if not shape.tied:
        weight("output", shape.vocab, hidden, more_bits=True, rms=2 * hidden**-0.5)
    for layer in range(shape.layers):
        at, edge = f"blk.{layer}.", shape.layers // 8
        more_bits = layer < edge or layer >= 7 * shape.layers // 8 or (layer - edge) % 3 == 2
        norm(at + "attn_norm", hidden)
        norm(at + "ffn_norm", hidden)
        if shape.family == "gemma3":
            norm(at + "post_attention_norm", hidden)
            norm(at + "post_ffw_norm", hidden)
        if shape.family != "llama":
            norm(at + "attn_q_norm", shape.head_dim)
            norm(at + "attn_k_norm", shape.head_dim)
        weight(at + "attn_q", q, hidden)
        weight(at + "attn_k", kv, hidden)
        weight(at + "attn_v", kv, hidden, more_bits)
        weight(at + "attn_output", hidden, q)
        weight(at + "ffn_gate", shape.ffn, hidden)
        weight(at + "ffn_up", shape.ffn, hidden)
        weight(at + "ffn_down", hidden, shape.ffn, more_bits)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
