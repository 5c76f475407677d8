"""Writes a GGUF file of a real model's shape for timing, with random weights."""

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

RNG = np.random.default_rng(0)
BF16 = 30
# Type id, weights and bytes in a block, the offset of its scale, and a weight's RMS at scale 1.
BLOCKS = {
    "Q8_0": (8, 32, 34, 0, 74),
    "Q4_K": (12, 256, 144, 0, 260),
    "Q6_K": (14, 256, 210, 208, 1370),
    "IQ2_XXS": (16, 256, 66, 0, 50),
    "IQ1_S": (19, 256, 50, 0, 7),
    "IQ3_S": (21, 256, 110, 0, 140),
    "IQ4_XS": (23, 256, 136, 0, 1250),
    "MXFP4": (39, 32, 17, 0, 2.9),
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
    experts: int = 0
    chosen: int = 0


SHAPES = {
    "SmolLM2-135M": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "Llama-3.2-1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "Llama-3.1-8B": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "Gemma-3-12B": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, tied=True, window=1024),
    "Qwen3.5-9B": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320),
    "Qwen3-30B-A3B": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, chosen=8),
    "gpt-oss-20B": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, False, 128, 32, 4),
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
    if kind == "MXFP4":
        pool[:, at] = 127 + round(np.log2(rms / unit))
    else:
        pool[:, at : at + scales.nbytes] = scales.view("u1")
    return np.resize(pool, rows * columns // weights * size).reshape(rows, -1)


NORMS = {
    "gemma3": ["post_attention_norm", "ffn_norm", "post_ffw_norm"],
    "gpt-oss": ["post_attention_norm"],
    "qwen35": ["post_attention_norm"],
}
LINEAR_ATTENTION = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 4096,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 32,
    "ssm.group_count": 16,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
}

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '"
    + "".join(MARKERS[:3])
    + "' }}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
)


class File:
    """The embedding dominates the hidden state, so different tokens choose different experts."""

    def __init__(self, shape: Shape, kind: str, path: Path) -> None:
        self.shape, self.kind, self.out = shape, kind, gguf.GGUFWriter(path, shape.family)

    def weight(self, name: str, *dims: int, more_bits: bool = False, rms: float = 0) -> None:
        kind = self.kind if self.kind != "Q4_K_M" else "Q6_K" if more_bits else "Q4_K"
        if kind == "MXFP4" and not name.endswith("_exps"):
            kind = "Q8_0"
        data = matrix(kind, math.prod(dims[:-1]), dims[-1], rms or 0.4 * dims[-1] ** -0.5)
        number = BF16 if kind == "BF16" else BLOCKS[kind][0]
        self.out.add_tensor(f"{name}.weight", data.reshape(*dims[:-1], -1), raw_dtype=number)

    def plain(self, name: str, *dims: int, mean: float = 0, spread: float = 0) -> None:
        self.out.add_tensor(name, (mean + spread * RNG.standard_normal(dims)).astype("f4"))

    def norm(self, name: str, width: int) -> None:
        self.plain(f"{name}.weight", width, mean=1)

    def settings(self, drafts: bool) -> None:
        shape = self.shape
        settings = {
            "block_count": shape.layers + drafts,
            "nextn_predict_layers": int(drafts),
            "context_length": 131072,
            "embedding_length": shape.hidden,
            "feed_forward_length": shape.ffn,
            "vocab_size": shape.vocab,
            "attention.head_count": shape.heads,
            "attention.head_count_kv": shape.kv_heads,
            "attention.key_length": shape.head_dim,
            "attention.value_length": shape.head_dim,
            "attention.sliding_window": shape.window,
            "expert_count": shape.experts,
            "expert_used_count": shape.chosen,
            "expert_feed_forward_length": shape.experts and shape.ffn,
        }
        if shape.family == "qwen35":
            settings |= LINEAR_ATTENTION
            self.out.add_array("qwen35.rope.dimension_sections", [11, 11, 10, 0])
        for key, value in settings.items():
            if value:
                self.out.add_uint32(f"{shape.family}.{key}", value)
        self.out.add_layer_norm_rms_eps(1e-6)
        self.out.add_rope_freq_base(1e6)

    def vocabulary(self) -> None:
        """Bytes, then made-up words, and last Qwen's markers."""
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        tokens = [chr(letter) for letter in [*printable, *range(256, 512 - len(printable))]]
        tokens += [f"w{word}" for word in range(self.shape.vocab - len(tokens) - len(MARKERS) - 1)]
        self.out.add_tokenizer_model("gpt2")
        self.out.add_tokenizer_pre("qwen2")
        self.out.add_token_list([*tokens, "ww", *MARKERS])
        self.out.add_token_types([1] * (len(tokens) + 1) + [3] * len(MARKERS))
        self.out.add_token_merges(["w w"])
        self.out.add_eos_token_id(self.shape.vocab - 1)
        self.out.add_add_bos_token(False)
        self.out.add_chat_template(TEMPLATE)

    def finish(self) -> None:
        self.out.write_header_to_file()
        self.out.write_kv_data_to_file()
        self.out.write_tensors_to_file()
        self.out.close()

    def attention(self, at: str, more_bits: bool) -> None:
        shape, hidden = self.shape, self.shape.hidden
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        with_gates = 2 * q if shape.family == "qwen35" else q
        sizes = {
            "q": (with_gates, hidden),
            "k": (kv, hidden),
            "v": (kv, hidden),
            "output": (hidden, q),
        }
        for name, dims in sizes.items():
            self.weight(f"{at}attn_{name}", *dims, more_bits=more_bits and name == "v")
            if shape.family == "gpt-oss":
                self.plain(f"{at}attn_{name}.bias", dims[0])
        if shape.family == "gpt-oss":
            self.plain(at + "attn_sinks.weight", shape.heads)
        elif shape.family != "llama":
            self.norm(at + "attn_q_norm", shape.head_dim)
            self.norm(at + "attn_k_norm", shape.head_dim)

    def linear_attention(self, at: str, more_bits: bool) -> None:
        hidden = self.shape.hidden
        self.weight(at + "attn_qkv", 8192, hidden, more_bits=more_bits)
        for name, rows in {"attn_gate": 4096, "ssm_beta": 32, "ssm_alpha": 32}.items():
            self.weight(at + name, rows, hidden)
        self.weight(at + "ssm_out", hidden, 4096)
        self.plain(at + "ssm_conv1d.weight", 8192, 4, spread=0.5)
        self.plain(at + "ssm_dt.bias", 32)
        self.plain(at + "ssm_a", 32, mean=-0.1)
        self.norm(at + "ssm_norm", 128)

    def feed_forward(self, at: str, more_bits: bool) -> None:
        shape, hidden, ffn = self.shape, self.shape.hidden, self.shape.ffn
        experts, suffix = ([shape.experts], "_exps") if shape.experts else ([], "")
        for name, dims in {
            "gate": (ffn, hidden),
            "up": (ffn, hidden),
            "down": (hidden, ffn),
        }.items():
            own = f"{at}ffn_{name}{suffix}"
            self.weight(own, *experts, *dims, more_bits=more_bits and name == "down")
            if shape.family == "gpt-oss":
                self.plain(f"{own}.bias", shape.experts, dims[0])
        if shape.experts:
            self.plain(at + "ffn_gate_inp.weight", shape.experts, hidden, spread=hidden**-0.5)
        if shape.family == "gpt-oss":
            self.plain(at + "ffn_gate_inp.bias", shape.experts)


def write(shape: Shape, kind: str, path: Path, chats: bool = False, drafts: bool = False) -> None:
    """`kind` is a tensor type, or Q4_K_M for llama.cpp's mix. MXFP4 is for the experts alone.

    A file that `chats` has a tokenizer. One that `drafts` has Qwen3.5's head, which always proposes
    token 0.
    """
    for number, weights, size, _, _ in BLOCKS.values():
        gguf.GGML_QUANT_SIZES[number] = (weights, size)
    file, hidden = File(shape, kind, path), shape.hidden
    file.settings(drafts)
    file.vocabulary() if chats else file.out.add_tokenizer_model("none")
    file.weight("token_embd", shape.vocab, hidden, more_bits=shape.tied, rms=1)
    file.norm("output_norm", hidden)
    if not shape.tied:
        file.weight("output", shape.vocab, hidden, more_bits=True, rms=2 * hidden**-0.5)
    for layer in range(shape.layers + drafts):
        at, edge = f"blk.{layer}.", shape.layers // 8
        more_bits = layer < edge or layer >= 7 * shape.layers // 8 or (layer - edge) % 3 == 2
        for name in ["attn_norm", *NORMS.get(shape.family, ["ffn_norm"])]:
            file.norm(at + name, hidden)
        is_linear = shape.family == "qwen35" and layer % 4 != 3 and layer < shape.layers
        (file.linear_attention if is_linear else file.attention)(at, more_bits)
        file.feed_forward(at, more_bits)
    if drafts:
        file.weight(at + "nextn.eh_proj", hidden, 2 * hidden)
        file.norm(at + "nextn.enorm", hidden)
        file.norm(at + "nextn.hnorm", hidden)
        file.plain(at + "nextn.shared_head_norm.weight", hidden)
    file.finish()


def write_tower(model: Shape, path: Path) -> None:
    """Qwen3.5's, as an mmproj file in bf16."""
    layers, hidden, ffn, patch, side = 27, 1152, 4304, 16, 48
    file = File(replace(model, family="clip"), "BF16", path)
    sizes = {"block_count": layers, "embedding_length": hidden, "feed_forward_length": ffn}
    sizes |= {"patch_size": patch, "image_size": side * patch, "spatial_merge_size": 2}
    for key, value in (
        sizes | {"attention.head_count": 16, "projection_dim": model.hidden}
    ).items():
        file.out.add_uint32(f"clip.vision.{key}", value)
    file.out.add_string("clip.projector_type", "qwen3vl_merger")
    file.out.add_bool("clip.has_vision_encoder", True)
    file.out.add_bool("clip.use_gelu", True)
    file.out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ["mean", "std"]:
        file.out.add_array(f"clip.vision.image_{key}", [0.5] * 3)
    for frame in ["", ".1"]:
        file.plain(f"v.patch_embd.weight{frame}", hidden, 3, patch, patch, spread=0.03)
    file.plain("v.patch_embd.bias", hidden)
    file.plain("v.position_embd.weight", side * side, hidden, spread=0.1)
    products = {"mm.0": (4 * hidden, 4 * hidden), "mm.2": (model.hidden, 4 * hidden)}
    norms = ["v.post_ln"]
    for at in (f"v.blk.{layer}." for layer in range(layers)):
        products |= {at + "attn_qkv": (3 * hidden, hidden), at + "attn_out": (hidden, hidden)}
        products |= {at + "ffn_up": (ffn, hidden), at + "ffn_down": (hidden, ffn)}
        norms += [at + "ln1", at + "ln2"]
    for name, dims in products.items():
        file.weight(name, *dims)
        file.plain(f"{name}.bias", dims[0])
    for name in norms:
        file.norm(name, hidden)
        file.plain(f"{name}.bias", hidden)
    file.finish()
