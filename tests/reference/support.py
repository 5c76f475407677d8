"""Runs `llama_paged`, and makes tiny models with what `transformers` generates from them."""

import json
import os
import random
import subprocess
from pathlib import Path

import gguf
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

VOCAB = 211
STEPS = 8
TOLERANCE = 0.005
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
LONG_ROPE = {
    "original_max_position_embeddings": 32,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + i / 9 for i in range(6)],
        "long_factor": [2.0 + i for i in range(6)],
    },
}
GRANITE = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.3,
    "logits_scaling": 0.5,
}
GEMMA_3 = {
    "num_hidden_layers": 6,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 20,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA_4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 2
    + ["full_attention", "sliding_attention", "full_attention"],
    "head_dim": 16,
    "global_head_dim": 64,
    "sliding_window": 20,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 10.0,
}
QWEN_3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}


def llama_cpp_models():
    return Path(os.environ["LLAMA_CPP_SOURCE"]) / "models"


def run_to_end(model, lines, *flags, as_json=True):
    command = [os.environ["LLAMA_PAGED"], "--cpu", "-m", model, "--prompts", "-", *flags]
    command += ["--dtype", "f32", *["--json"] * as_json]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    return subprocess.run(command, input=text.encode(), capture_output=True, check=False)


def run(model, lines, *flags):
    """The output lines, also of prompts that are refused."""
    done = run_to_end(model, lines, *flags)
    assert done.stdout, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.split(b"\n")[:-1]]


def make_folder(folder, family, settings, without=(), as_published=True):
    """Writes the settings as they are given, and returns the model as it loads from there."""
    config = {"model_type": family} | SHAPE | settings
    config = {key: value for key, value in config.items() if key not in without}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.from_pretrained(folder))
    adds_one = family == "gemma3_text" or family.startswith("qwen3_5")
    # Wide weights and uneven norms, so that attention is peaked and every term matters.
    for name, values in model.state_dict().items():
        if "gemma" in family and name == "model.norm.weight":
            # With even weights, a tied model repeats its last token.
            values.normal_(-1 if family == "gemma3_text" else 0, 1)
        elif any(word in name for word in ("norm", "scalar", "scale")):
            values.uniform_(0.6, 1.4).sub_(int(adds_one and "linear_attn" not in name))
        elif name.endswith("A_log"):
            values.uniform_(-4, 0)
        elif "conv1d" in name or "sinks" in name:
            values.normal_(0, 0.6)
        else:
            values.normal_(0, 0.16)
    model.bfloat16().save_pretrained(folder, save_original_format=as_published)
    config["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    (folder / "generation_config.json").unlink()
    return lambda: auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def unanswered(prompt):
    return {"prompt_tokens": prompt, "tokens": [], "logprobs": [], "margins": []}


def add_greedy_token(row, logits):
    (first, second), (token, _) = logits[0, -1].double().log_softmax(-1).topk(2)
    row["tokens"].append(int(token))
    row["logprobs"].append(round(float(first), 5))
    row["margins"].append(round(float(first - second), 4))
    return int(token)


@torch.no_grad()
def generate(load, lengths=(1, 17, 28, 32, 33, 70), cached=False):
    """Greedy answers. Unless they are `cached`, each step computes the whole sequence."""
    rows, rng = [], random.Random(0)
    for length in lengths:
        # Dynamic RoPE remembers the longest sequence that a model has seen.
        model, cache = load(), None
        rows.append(row := unanswered(rng.choices(range(VOCAB), k=length)))
        for _ in range(STEPS):
            new = row["tokens"][-1:] if cache else row["prompt_tokens"] + row["tokens"]
            output = model(torch.tensor([new]), past_key_values=cache, use_cache=cached)
            cache = output.past_key_values
            add_greedy_token(row, output.logits)
    return rows


def check(model, rows, *flags, ranks=(1, 2)):
    for count in ranks:
        answers = run(model, rows, "-n", str(STEPS), "--ranks", str(count), *flags)
        for got, want in zip(answers, rows, strict=True):
            assert got["tokens"] == want["tokens"]
            errors = [abs(a - b) for a, b in zip(got["logprobs"], want["logprobs"], strict=True)]
            assert max(errors) < TOLERANCE


def check_in_crowds(model, rows):
    """Batches just past 16, 64 and 256, in chunks and with too few blocks for all."""
    for count in [17, 65, 257]:
        crowd = random.Random(count).choices(rows, k=count)
        flags = ["--max-batch-tokens", "97", "--num-blocks", str(count + 40), "--draft", "lookup"]
        check(model, crowd, *flags, ranks=[1 + (count == 65)])


def add_bytes_as_vocabulary(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([letter for _, letter in sorted(bytes_to_unicode().items())])
    writer.add_token_merges(["\u0100 \u0100"])
    writer.add_add_bos_token(False)


def convert(folder, path, merged=False, head=None):
    """With llama.cpp's converter. Older ones `merged` no projections. A file has no vocabulary,
    unless it is `with` a head for multi-token prediction, or has `only` that."""
    import conversion

    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    name = {"Idefics3ForConditionalGeneration": "LlamaForCausalLM"}.get(name, name)
    model_class = conversion.get_model_class(name)
    model_class.no_mtp, model_class.mtp_only = head is None, head == "only"
    converter = model_class(folder, gguf.LlamaFileType.MOSTLY_BF16, path, eager=True)
    # Mistral 3's converter hands the work to another.
    converter = getattr(converter, "impl", converter)
    if not merged:
        converter._SHARED_INPUT_MERGES = ()
    converter.set_vocab = converter._set_vocab_none
    if head:
        converter.set_vocab = lambda: add_bytes_as_vocabulary(converter.gguf_writer)
    # Gemma's converter counts the tokens in this file.
    tokenizer = folder / "tokenizer.json"
    tokens = list(range(converter.hparams["vocab_size"]))
    tokenizer.write_text(json.dumps({"model": {"vocab": tokens}, "added_tokens": []}))
    converter.write()
    tokenizer.unlink()


def edit_keys(source, path, changes):
    """Copies a GGUF file with some keys changed. `None` removes a key."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", *changes)):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    data = Path(__file__).parent.parent / "data"
    dynamic = {"max_position_embeddings": 32, "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    for name, family, settings, cached in [
        ("tiny-gemma3", "gemma3_text", GEMMA_3, False),
        ("tiny-gemma4", "gemma4_text", GEMMA_4, False),
        ("tiny-qwen3.5", "qwen3_5_text", QWEN_3_5, False),
        ("tiny-phi3-longrope", "phi3", LONG_ROPE, False),
        ("tiny-granite-dynamic", "granite", GRANITE | dynamic | {"mlp_bias": True}, True),
    ]:
        rows = generate(make_folder(data / name, family, settings), cached=cached)
        (data / name / "expected.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
