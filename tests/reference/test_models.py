"""A folder means what `transformers` takes it to mean, and so does its GGUF conversion."""

import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from support import (
    GEMMA_3,
    GEMMA_4,
    GRANITE,
    LONG_ROPE,
    QWEN_3_5,
    STEPS,
    check,
    convert,
    edit_keys,
    generate,
    make_folder,
    run,
)

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

MINISTRAL_3 = {
    "head_dim": 16,
    "rope_parameters": YARN
    | {
        "rope_theta": 1e4,
        "beta_fast": 8.0,
        "beta_slow": 2.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        "llama_4_scaling_beta": 0.4,
    },
}
CONVERTIBLE = {
    "ministral3": ("ministral3", MINISTRAL_3),
    "llama": ("llama", {"rope_scaling": LLAMA_3}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_scaling": YARN}),
    "granite": ("granite", GRANITE),
    "phi3": ("phi3", {"original_max_position_embeddings": 128}),
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma4": ("gemma4_text", GEMMA_4),
    "gemma4 with keys for values": (
        "gemma4_text",
        GEMMA_4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
        },
    ),
    "longrope": ("phi3", LONG_ROPE),
    "qwen3_5": ("qwen3_5_text", QWEN_3_5),
    "qwen3_5 with other layers": (
        "qwen3_5_text",
        QWEN_3_5
        | {
            "layer_types": ["full_attention"] * 2 + ["linear_attention"] * 2,
            "linear_conv_kernel_dim": 3,
            "linear_num_value_heads": 2,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
}
FOLDERS = CONVERTIBLE | {
    "gemma3's older keys": (
        "gemma3_text",
        GEMMA_3
        | {
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 500.0,
            "query_pre_attn_scalar": 9,
            "final_logit_softcapping": 3.0,
            "attn_logit_softcapping": 1.0,
        },
    ),
    "gemma4's default layers": (
        "gemma4_text",
        GEMMA_4 | {"layer_types": None, "num_hidden_layers": 8},
    ),
    "qwen3_5 with yarn and unequal heads": (
        "qwen3_5_text",
        QWEN_3_5
        | {"full_attention_interval": 2, "linear_value_head_dim": 24, "rope_parameters": YARN},
    ),
    "qwen3_5 without attention": ("qwen3_5_text", QWEN_3_5 | {"num_hidden_layers": 2}),
    "ministral3's defaults, with a window": ("ministral3", {"sliding_window": 9}),
    "gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "llama has no window": ("llama", {"sliding_window": 9}),
    "llama rotates whole heads": ("llama", {"partial_rotary_factor": 0.5}),
    "mistral with layer types": ("mistral", MIXED | {"head_dim": 16}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "phi3 with a window": ("phi3", {"sliding_window": 9}),
    "qwen3's own head size": ("qwen3", {"attention_bias": True}),
    "qwen2's unused window": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2's layer types": ("qwen2", MIXED | {"use_sliding_window": True}),
    "qwen2's later layers": (
        "qwen2",
        {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "a top-level original context": (
        "llama",
        {"rope_parameters": LLAMA_3, "original_max_position_embeddings": 100},
    ),
    "an empty rope_scaling": ("llama", {"rope_scaling": {}, "rope_parameters": LINEAR}),
    "rope_scaling replaces rope_parameters": (
        "llama",
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ),
    "two thetas": ("llama", {"rope_theta": 50.0, "rope_parameters": LINEAR | {"rope_theta": 9e3}}),
    "yarn's options": (
        "llama",
        {"rope_scaling": YARN | {"mscale": 2, "mscale_all_dim": 1, "truncate": False}},
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_folder(name, tmp_path):
    check(tmp_path, generate(make_folder(tmp_path, *FOLDERS[name])))


def test_mistrals_default_window(tmp_path):
    load = make_folder(tmp_path, "mistral", {}, without=["max_position_embeddings"])
    check(tmp_path, generate(load, lengths=[4600], cached=True))


def test_dynamic_rope(tmp_path):
    settings = {"max_position_embeddings": 32, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    check(tmp_path, generate(make_folder(tmp_path, "llama", settings), cached=True))


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_gguf(name, tmp_path):
    rows = generate(make_folder(tmp_path, *CONVERTIBLE[name]))
    convert(tmp_path, tmp_path / "m.gguf")
    check(tmp_path / "m.gguf", rows)


# With over ten layers, `transformers` saves their numbers as "05".
DEEP = {"num_hidden_layers": 12, "layer_types": None, "hidden_size_per_layer_input": 0}
UNIFIED = {key: value for key, value in (GEMMA_4 | DEEP).items() if "per_layer" not in key}
TEXT_MODELS = {
    "gemma3": CONVERTIBLE["gemma3"],
    "gemma4": ("gemma4_text", GEMMA_4 | DEEP),
    "gemma4_unified": ("gemma4_unified_text", UNIFIED),
    "mistral3": ("mistral", {"tie_word_embeddings": True}),
    "mistral3 around ministral3": ("ministral3", MINISTRAL_3 | {"tie_word_embeddings": True}),
    "qwen3_5": CONVERTIBLE["qwen3_5"],
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_multimodal_folder(name, tmp_path):
    load = make_folder(tmp_path, *TEXT_MODELS[name])
    text = load()
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    if name == "qwen3_5":
        tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
    if name == "gemma4_unified":
        tower = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
    config = transformers.AutoConfig.for_model(
        name.split()[0], text_config=text.config.to_dict(), vision_config=tower
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    rows = generate(load)
    check(tmp_path / "whole", rows)

    if name == "qwen3_5":
        path = tmp_path / "whole/model.safetensors"
        tensors = safetensors.torch.load_file(path).items()
        moved = {
            key.replace("model.visual.", "model.language_model.visual."): t for key, t in tensors
        }
        assert any(".language_model.visual." in key for key in moved)
        safetensors.torch.save_file(moved, path)
        check(tmp_path / "whole", rows)


def test_qwen3_5s_other_spellings(tmp_path):
    rows = generate(make_folder(tmp_path, *CONVERTIBLE["qwen3_5"]))
    convert(tmp_path, tmp_path / "merged.gguf", merged=True)
    check(tmp_path / "merged.gguf", rows, "--max-batch-tokens", "9", "--num-blocks", "6")

    # The keys count a layer for multi-token prediction, which the file lacks.
    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    changes = {f"qwen35.{key}": value for key, value in keys.items()}
    edit_keys(tmp_path / "merged.gguf", tmp_path / "stripped.gguf", changes)
    check(tmp_path / "stripped.gguf", rows)


def test_split_gguf(tmp_path):
    rows = generate(make_folder(tmp_path, "llama", {}))
    convert(tmp_path, tmp_path / "m.gguf")
    split = ["llama-gguf-split", "--split-max-tensors", "10", tmp_path / "m.gguf", tmp_path / "s"]
    subprocess.run(split, check=True)
    check(tmp_path / "s-00001-of-00003.gguf", rows)


@pytest.mark.parametrize(
    ("scaling", "keys"),
    [
        (LINEAR, {"scaling.factor": None, "scaling.type": None, "scale_linear": 4.0}),
        (YARN | {"attention_factor": 1.5 * 1.138629}, {"scaling.attn_factor": 1.5}),
    ],
)
def test_gguf_rope_keys(scaling, keys, tmp_path):
    rows = generate(make_folder(tmp_path, "llama", {"rope_scaling": scaling}))
    convert(tmp_path, tmp_path / "m.gguf")
    changes = {f"llama.rope.{key}": value for key, value in keys.items()}
    edit_keys(tmp_path / "m.gguf", tmp_path / "edited.gguf", changes)
    check(tmp_path / "edited.gguf", rows)


@torch.no_grad()
def test_penalties_and_the_prompts_logprobs(tmp_path):
    model = make_folder(tmp_path, "llama", {})()
    prompt = torch.arange(0, 120, 2)
    line = {"prompt_tokens": prompt.tolist(), "prompt_logprobs": True, "repetition_penalty": 1.7}
    [got] = run(tmp_path, [line], "-n", "40", "--max-batch-tokens", "7")
    want = model.generate(prompt[None], max_new_tokens=40, repetition_penalty=1.7)
    assert got["tokens"] == want[0, 60:].tolist()
    scores = model(prompt[None]).logits[0].log_softmax(-1)[range(59), prompt[1:]]
    assert got["prompt_logprobs"] == pytest.approx(scores.tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ["Q4_K_M", "IQ4_XS", "Q8_0"])
def test_ranks_that_share_a_block(kind, tmp_path):
    """Half of the heads end within a block of 256 columns, as does a quarter of the MLP."""
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 12}
    linear = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 96}
    make_folder(tmp_path, "qwen3_5_text", QWEN_3_5 | shape | linear)
    convert(tmp_path, tmp_path / "m.gguf")
    quantize = ["llama-quantize", tmp_path / "m.gguf", tmp_path / "q.gguf", kind]
    subprocess.run(quantize, check=True, capture_output=True)
    rows = run(tmp_path / "q.gguf", [{"prompt_tokens": list(range(40))}], "-n", str(STEPS))
    check(tmp_path / "q.gguf", rows, ranks=[2, 4])
