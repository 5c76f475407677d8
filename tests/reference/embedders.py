"""Makes tiny embedders and rerankers, and runs the `embed` example."""

import json
import os
import random
import string
import subprocess
from pathlib import Path

import gguf
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

WORDS = (
    "The quick Café sells 1,024 naïve 猫 tokens, unbelievably; isn't it? Привет ไทย ﬁ５ 🦙".split()
)
QUERY = "What does the café sell?"
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {
        "num_hidden_layers": 4,
        "local_attention": 16,
        # Published models have this key, which only llama.cpp's converter reads.
        "layer_norm_eps": 1e-5,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], 2),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], 3),
        "pad_token_id": 0,
    },
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32},
    "qwen2": {"num_key_value_heads": 1},
    "llama": {},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 20},
}
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)


def texts(lengths, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths]


def embed(model, inputs, *flags):
    """Its lines, or its error."""
    program = Path(os.environ["LLAMA_PAGED"]).with_name("embed")
    command = [program, "--cpu", "--dtype", "f32", "-m", model, *flags, "--", *inputs]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stderr
    return done.stderr or torch.tensor([json.loads(line) for line in done.stdout.splitlines()])


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def make_tokenizer(family):
    letters = string.ascii_lowercase + string.digits + ",;?'猫"
    bytes_alone = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    like_bert = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    like_roberta = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "bert":
        pieces = [*like_bert, *letters, *(f"##{letter}" for letter in letters), "the", "cafe"]
        return transformers.BertTokenizer(numbered(pieces), model_max_length=128)
    if family == "xlm-roberta":
        pieces = [*like_roberta, "▁", *letters, *"TCé<>/", "▁The", "ell", "▁s"]
        scored = [(piece, -5 - index / 50) for index, piece in enumerate(pieces)]
        return transformers.XLMRobertaTokenizer(scored, model_max_length=128)
    merged, merges = ["ll", "Ġs"], [("l", "l"), ("Ġ", "s")]
    if family == "roberta":
        vocab = numbered([*like_roberta, *bytes_alone, *merged])
        return transformers.RobertaTokenizer(vocab, merges, model_max_length=128)
    is_encoder = family == "modernbert"
    special = like_bert if is_encoder else ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = numbered([*special, *bytes_alone, *merged, "yes", "no"])
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    if family == "qwen2":
        # `transformers` gives this family its own class of tokenizer, whatever was saved.
        inner.normalizer = tokenizers.normalizers.NFC()
    inner.add_special_tokens(special)
    frames = ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]")
    frames = frames if is_encoder else ("$A <|endoftext|>", "$A $B <|endoftext|>")
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        *frames, special_tokens=list(numbered(special).items())
    )
    names = (
        {"cls_token": "[CLS]", "sep_token": "[SEP]"} if is_encoder else {"eos_token": special[0]}
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token=special[0], model_max_length=128, **names
    )


def make_backbone(folder, family, task="", settings=None, tokenizer=None):
    """A plain folder of `transformers`, for a task such as `ForMaskedLM`."""
    tokenizer = tokenizer or make_tokenizer(family)
    given = SHAPE | FAMILIES[family] | {"vocab_size": len(tokenizer), "num_labels": 1}
    given |= {"pad_token_id": tokenizer.pad_token_id} | (settings or {})
    config = transformers.AutoConfig.for_model(family, **given)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{task}").from_config(config)
    # Wide weights and uneven norms, so that attention is peaked and every term matters.
    for name, values in model.named_parameters():
        is_scale = "norm" in name.lower() and name.endswith("weight")
        values.data.uniform_(0.6, 1.4) if is_scale else values.data.normal_(0, 0.16)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


IN_F32 = {"model_kwargs": {"dtype": torch.float32}, "device": "cpu"}


def make_embedder(folder, family, stages, **settings):
    """As sentence-transformers saves it."""
    backbone = modules.Transformer(make_backbone(folder, family))
    SentenceTransformer(modules=[backbone, *stages], **settings).save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder), **IN_F32)


def make_reranker_by_logits(folder):
    """It has the form of Qwen3's."""
    tokenizer = make_tokenizer("qwen3")
    tokenizer.chat_template = PAIR_TEMPLATE
    make_backbone(folder, "qwen3", "ForCausalLM", tokenizer=tokenizer)
    model = CrossEncoder(str(folder), prompts={"query": "Judge."}, default_prompt_name="query")
    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), **IN_F32)


def convert(folder, pre_tokenizer="default"):
    """With llama.cpp's converter, which knows a pre-tokenizer only by a published vocabulary."""
    import conversion

    folder = Path(folder)
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    path = folder.with_name(folder.name + ".gguf")
    converter = conversion.get_model_class(name)(
        folder, gguf.LlamaFileType.ALL_F32, path, eager=True
    )
    converter.get_vocab_base_pre = lambda _: pre_tokenizer
    converter.write()
    return path


def store(folder, inputs, results):
    rows = (
        {"text": text, "result": [round(x, 6) for x in row]}
        for text, row in zip(inputs, results.reshape(len(inputs), -1).tolist(), strict=True)
    )
    (folder / "expected.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    data = Path(__file__).parent.parent / "data" / "embedders"
    inputs = texts([1, 2, 3, 4, 6, 9, 12, 15, 40, 300])
    unit = modules.Normalize()
    every_way = modules.Pooling(
        64, ("max", "mean_sqrt_len_tokens", "weightedmean"), include_prompt=False
    )
    prompts = {"prompts": {"query": "the query; "}, "default_prompt_name": "query"}
    for name, family, stages, settings in [
        ("xlm-roberta", "xlm-roberta", [modules.Pooling(64, "mean"), unit], {}),
        ("modernbert", "modernbert", [every_way, modules.Dense(192, 24), unit], prompts),
        ("qwen3", "qwen3", [modules.Pooling(64, "lasttoken"), unit], prompts),
    ]:
        store(
            data / name,
            inputs,
            make_embedder(data / name, family, stages, **settings).encode(inputs),
        )
    pairs = [(QUERY, text) for text in inputs]
    folder = make_backbone(data / "bert-reranker", "bert", "ForSequenceClassification")
    store(Path(folder), inputs, CrossEncoder(folder, **IN_F32).predict(pairs))
    folder = data / "qwen3-reranker"
    store(folder, inputs, make_reranker_by_logits(folder).predict(pairs))
