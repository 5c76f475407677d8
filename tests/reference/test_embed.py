"""The `embed` example gives what sentence-transformers does, from folders and from GGUF."""

import json
import shutil

import gguf
import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from embedders import (
    IN_F32,
    QUERY,
    convert,
    embed,
    make_backbone,
    make_embedder,
    make_reranker_by_logits,
    make_tokenizer,
    texts,
)
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
AWKWARD = [
    "  Spaces\taround,\r\nand   between  ",
    " ",
    "e\u0301 É ß İstanbul ǅ ΣΟΦΊΑ مرحبا नमस्ते 한국어 日本語のテキスト 👩‍💻",
    "zero\u200bwidth\u00a0and soft\u00adhyphen \x07",
    "x" * 150,
]
SPELLED = ["Fill the [MASK] in. [SEP] <s>Struck</s> <pad> out <|im_end|>"]
SHORT = texts([1, 2, 5, 9, 14]) + AWKWARD
LONG = texts([200, 3000])
[LONG_QUERY] = texts([60])


def assert_close(got, want):
    assert not isinstance(got, str), got
    want = torch.as_tensor(want).float()
    assert got.shape == want.shape
    assert (got - want).abs().max() < 1e-4


def check_vectors(path, model, *flags, inputs=SHORT + SPELLED + LONG, **settings):
    assert_close(embed(path, inputs, "--truncate", *flags), model.encode(inputs, **settings))


def check_scores(path, model, queries=(QUERY, LONG_QUERY), **settings):
    for query in queries:
        want = model.predict([(query, text) for text in SHORT + LONG], **settings)
        assert_close(embed(path, SHORT + LONG, "--truncate", "--query", query), want)


@pytest.mark.parametrize("name", [MINI_LM, "intfloat/e5-small-v2", "FacebookAI/xlm-roberta-base"])
def test_a_published_embedder(name):
    inputs = SHORT + SPELLED + LONG[1:]
    got = embed(name, inputs, "--truncate")
    assert_close(got, SentenceTransformer(name, **IN_F32).encode(inputs, batch_size=1))


def test_a_published_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    check_scores(name, CrossEncoder(name, **IN_F32), batch_size=1)


def test_a_published_embedder_in_gguf(tmp_path):
    model = SentenceTransformer(MINI_LM, **IN_F32)
    model.save(str(tmp_path / "mini"), create_model_card=False)
    check_vectors(convert(tmp_path / "mini"), model, "--context", "256")


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("bert", "", {"hidden_act": "relu", "type_vocab_size": 3}),
        ("bert", "ForPreTraining", {"hidden_act": "gelu_new"}),
        ("roberta", "ForMaskedLM", {}),
        ("xlm-roberta", "", {"num_attention_heads": 4, "hidden_size": 48}),
        ("modernbert", "ForMaskedLM", {}),
        (
            "modernbert",
            "",
            {"norm_bias": True, "attention_bias": True, "hidden_activation": "silu"},
        ),
        ("modernbert", "", {"global_attn_every_n_layers": 2, "local_rope_theta": 300.0}),
        ("qwen3", "ForCausalLM", {}),
        ("qwen2", "", {}),
        ("llama", "ForCausalLM", {"tie_word_embeddings": True}),
        ("mistral", "", {}),
    ],
)
def test_a_folder_with_no_modules(family, task, settings, tmp_path):
    folder = make_backbone(tmp_path, family, task, settings)
    check_vectors(folder, SentenceTransformer(folder, **IN_F32))


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_and_prompt(family, include_prompt, tmp_path):
    stages = [
        modules.Pooling(64, modules.Pooling.POOLING_MODES, include_prompt),
        modules.Dense(6 * 64, 48),
        modules.LayerNorm(48),
        modules.Dropout(),
        modules.Dense(48, 40, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    torch.nn.init.normal_(stages[2].norm.bias)
    prompts = {
        "prompts": {"query": "the query; ", "topic": "topic, "},
        "default_prompt_name": "topic",
    }
    model = make_embedder(tmp_path, family, stages, truncate_dim=32, **prompts)
    inputs = texts([1, 5, 200])
    check_vectors(tmp_path, model, inputs=inputs)
    check_vectors(tmp_path, model, "--prompt-name", "query", inputs=inputs, prompt_name="query")
    check_vectors(tmp_path, model, "--prompt", "own ", inputs=inputs, prompt="own ")
    shorter = {"truncate_dim": 8, "normalize_embeddings": True}
    check_vectors(tmp_path, model, "--dimensions", "8", inputs=inputs, **shorter)


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_older_spellings(tmp_path):
    make_embedder(tmp_path, "bert", [modules.Pooling(64)])
    modes = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": True,
        "word_embedding_dimension": 64,
    }
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(modes))
    (tmp_path / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 33, "do_lower_case": true}'
    )
    edit(tmp_path / "tokenizer_config.json", do_lower_case=False, tokenize_chinese_chars=False)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    older = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values.clone()
        for name, values in weights.items()
    }
    older["embeddings.position_ids"] = torch.arange(130)[None]
    safetensors.torch.save_file(older, tmp_path / "model.safetensors")
    check_vectors(tmp_path, SentenceTransformer(str(tmp_path), **IN_F32))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        (
            "xlm-roberta",
            {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        ),
        ("roberta", {}),
        ("modernbert", {}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True}),
    ],
)
def test_a_cross_encoder(family, settings, tmp_path):
    folder = make_backbone(tmp_path / "plain", family, "ForSequenceClassification", settings)
    model = CrossEncoder(folder, **IN_F32)
    check_scores(folder, model)
    model = CrossEncoder(folder, activation_fn=torch.nn.Identity(), **IN_F32)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    check_scores(tmp_path / "saved", model, [QUERY])


def test_a_decoder_that_reranks(tmp_path):
    check_scores(tmp_path / "a", make_reranker_by_logits(tmp_path / "a"), [QUERY])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    task = "ForSequenceClassification"
    folder = make_backbone(tmp_path / "b", "qwen3", task, tokenizer=tokenizer)
    check_scores(folder, CrossEncoder(folder, **IN_F32), [QUERY])


def xlm_roberta_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(
        "FacebookAI/xlm-roberta-base", model_max_length=128
    )


@pytest.mark.parametrize(
    ("family", "pooling", "pre_tokenizer"),
    [
        ("bert", "cls", None),
        ("roberta", "mean", "roberta-bpe"),
        ("modernbert", "mean", "modern-bert"),
        ("qwen3", "lasttoken", "gpt-2"),
    ],
)
def test_an_embedder_in_gguf(family, pooling, pre_tokenizer, tmp_path):
    model = make_embedder(
        tmp_path / "m", family, [modules.Pooling(64, pooling), modules.Normalize()]
    )
    check_vectors(
        convert(tmp_path / "m", pre_tokenizer or "default"),
        model,
        "--context",
        "128",
        inputs=SHORT + LONG,
    )


@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert"])
def test_a_cross_encoder_in_gguf(family, tmp_path):
    tokenizer = xlm_roberta_tokenizer() if family == "xlm-roberta" else None
    settings = {"max_position_embeddings": 130 if tokenizer else 128}
    folder = make_backbone(tmp_path / "m", family, "ForSequenceClassification", settings, tokenizer)
    if tokenizer:
        shutil.copy(
            huggingface_hub.hf_hub_download(tokenizer.name_or_path, "sentencepiece.bpe.model"),
            folder,
        )
    check_scores(
        convert(folder, "modern-bert"),
        CrossEncoder(folder, **IN_F32),
        activation_fn=torch.nn.Identity(),
    )


def test_a_cross_encoder_that_lost_its_pooler_in_gguf_is_refused(tmp_path):
    path = convert(make_backbone(tmp_path / "m", "bert", "ForSequenceClassification"))
    assert "drops BERT's pooler" in embed(path, ["a"], "--query", "b")


@torch.no_grad()
def test_qwen3s_reranker_in_gguf(tmp_path):
    tokenizer, settings = make_tokenizer("qwen3"), {"max_position_embeddings": 512}
    folder = make_backbone(tmp_path / "Qwen3-Reranker", "qwen3", "ForCausalLM", settings, tokenizer)
    path = convert(folder, "gpt-2")
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template.rerank"].contents()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs, want = [*texts([1, 9]), 'A "quote", {query} and {{ 1 }} \\n'], []
    for text in inputs:
        prompt = template.replace("{query}", QUERY).replace("{document}", text)
        logits = model(**tokenizer(prompt, add_special_tokens=False, return_tensors="pt")).logits
        want.append(logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0])
    assert_close(embed(path, inputs, "--query", QUERY), want)


def test_a_pairs_texts_stay_text(tmp_path):
    """sentence-transformers itself would take these for special tokens."""
    folder = make_backbone(tmp_path, "bert", "ForSequenceClassification")
    want = CrossEncoder(folder, **IN_F32).predict([("a [ cls ]", "b [ sep ] c")])
    assert_close(embed(folder, ["b [SEP] c"], "--query", "a [CLS]"), want)
