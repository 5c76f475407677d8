"""GGUF vocabularies give llama.cpp's ids, and a folder's those of `transformers`."""

import json
import random
import subprocess

import pytest
import tokenizers
import transformers
from support import edit_keys, llama_cpp_models, run

VOCABULARIES = sorted(
    path.with_suffix("") for path in llama_cpp_models().glob("ggml-vocab-*.gguf.inp")
)
PIECES = [
    *" " * 12,
    *"\n\n\t\r.,!?'\"/_-+<>$`(){}0123456789",
    *"the The HTTPServer isn't I'LL we've 1234567 3.14 ... -> x² naïve e\u0301 Ærø".split(),
    *"Привет ΣΟΦΊΑ 中文，字 こんにちは 한국어 नमस्ते مرحبا ไทย 🦙 👩‍💻 \u00a0 “so” ５".split(" "),
]


def our_ids(vocabulary, texts):
    """Without the start token, or the separator that BERT ends with."""
    lines = [{"prompt": text} for text in ["", *texts]]
    start, *rest = (row["prompt_tokens"] for row in run(vocabulary, lines, "--tokenize", "--raw"))
    return [ids[1:-1] if len(start) == 2 else ids[len(start) :] for ids in rest]


def check_a_random_text(vocabulary):
    text = "".join(random.Random(0).choices(PIECES, k=8000)) + "."
    flags = ["--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    want = subprocess.check_output(
        ["llama-tokenize", "-m", vocabulary, *flags], input=text.encode()
    )
    assert our_ids(vocabulary, [text]) == [json.loads(want)]


def test_none_is_missing():
    assert len(VOCABULARIES) == 15


@pytest.mark.parametrize("vocabulary", VOCABULARIES, ids=lambda path: path.stem)
def test_vocabulary(vocabulary):
    end = "\n__ggml_vocab_test__\n"
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(end).split(end)
    lines = vocabulary.with_suffix(".gguf.out").read_text().splitlines()
    want = [[int(word) for word in line.split()] for line in lines]
    assert our_ids(vocabulary, texts) == want
    # llama.cpp departs from BERT on combining marks and Hangul, and there we keep to BERT.
    if "bert" not in vocabulary.name:
        check_a_random_text(vocabulary)


@pytest.mark.parametrize(
    "name", [None, "tekken", "gpt-4o", "deepseek-v3", "dbrx", "smollm", "glm4"]
)
def test_pre_tokenizer(name, tmp_path):
    source = llama_cpp_models() / "ggml-vocab-deepseek-llm.gguf"
    edit_keys(source, tmp_path / "v.gguf", {"tokenizer.ggml.pre": name})
    check_a_random_text(tmp_path / "v.gguf")


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_sentencepiece_in_a_folder(family, settings, tmp_path):
    special = ["<unk>", "<s>", "</s>"]
    vocab = {token: i for i, token in enumerate([*special, "▁", "a", "b", "▁a", "<0x0A>"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    steps = tokenizers.normalizers
    inner.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    inner.add_special_tokens(special)
    inner.save(str(tmp_path / "tokenizer.json"))
    settings = settings | {"tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    texts, theirs = (
        ["a b", " a</s>b\n", "<s>a"],
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    assert our_ids(tmp_path, texts) == [theirs.encode(text) for text in texts]
