"""`/v1/embeddings` and `/v1/rerank`, through real clients."""

import concurrent.futures
import json
import shutil
import signal
from pathlib import Path

import langchain_openai
import openai
import pytest
import torch
from embedders import QUERY, texts
from serving import HELLO, serving

ROOT = Path(__file__).parent.parent.parent
DATA = ROOT / "tests/data/embedders"


def stored(name):
    rows = [json.loads(line) for line in (DATA / name / "expected.jsonl").read_text().splitlines()]
    return [row["text"] for row in rows], torch.tensor([row["result"] for row in rows])


def vectors(server, inputs, **settings):
    reply = server.client.embeddings.create(model="any", input=inputs, **settings)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return torch.tensor([item.embedding for item in reply.data])


def rerank(server, **body):
    return server.client.post(
        "/rerank", cast_to=object, body={"model": "any", "query": QUERY} | body
    )


@pytest.fixture(scope="module")
def embedder():
    with serving(DATA / "xlm-roberta", "--batch-invariant") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with serving(DATA / "bert-reranker") as server:
        yield server


def test_every_form_of_input_and_output(embedder):
    (inputs, want), cut = stored("xlm-roberta"), {"extra_body": {"truncate": True}}
    got = vectors(embedder, inputs, **cut)
    assert (got - want).abs().max() < 1e-4
    assert torch.equal(vectors(embedder, inputs, encoding_format="float", **cut), got)
    assert torch.equal(vectors(embedder, inputs, extra_body={"truncate_prompt_tokens": -1}), got)
    assert torch.equal(vectors(embedder, inputs[2], user="someone"), got[2:3])
    ids = [
        embedder.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
        for text in inputs[:3]
    ]
    assert torch.equal(vectors(embedder, ids), got[:3])
    assert torch.equal(vectors(embedder, ids[1]), got[1:2])
    shorter = torch.nn.functional.normalize(got[:, :9])
    assert (vectors(embedder, inputs, dimensions=9, **cut) - shorter).abs().max() < 1e-6

    reply = embedder.client.embeddings.create(model="any", input=inputs[:3])
    assert (reply.object, reply.model, reply.data[0].object) == ("list", "xlm-roberta", "embedding")
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    few = embedder.client.embeddings.create(
        model="any", input=inputs[-1], extra_body={"truncate_prompt_tokens": 7}
    )
    assert few.usage.prompt_tokens == 7
    assert embedder.client.models.list().data[0].max_model_len == 128

    chain = langchain_openai.OpenAIEmbeddings(
        base_url=embedder.url + "/v1",
        api_key="none",
        check_embedding_ctx_length=False,
        http_client=embedder.http,
    )
    assert torch.equal(torch.tensor(chain.embed_documents(inputs[:3])), got[:3])


def test_many_clients_get_the_same_bits(embedder):
    inputs = texts([1 + index % 11 for index in range(2048)])
    whole, starts = vectors(embedder, inputs), range(0, 2048, 53)
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        parts = pool.map(lambda start: vectors(embedder, inputs[start : start + 53]), starts)
    assert torch.equal(torch.cat(list(parts)), whole)
    embedder.wait_for(queue_places=0, waiting_texts=0)


def test_a_ranking(reranker):
    inputs, want = stored("bert-reranker")
    reply = rerank(reranker, documents=inputs, truncate=True)
    order = want[:, 0].argsort(descending=True).tolist()
    assert [item["index"] for item in reply["results"]] == order
    for item in reply["results"]:
        assert abs(item["relevance_score"] - want[item["index"], 0]) < 1e-4
        assert item["document"] == {"text": inputs[item["index"]]}
    assert reply["usage"]["total_tokens"] > 0 and reply["model"] == "bert-reranker" and reply["id"]

    body = {"query": QUERY, "documents": [{"text": text} for text in inputs], "truncate": True}
    for path in ["/rerank", "/v2/rerank"]:
        best = reranker.http.post(path, json=body | {"top_n": 2, "return_documents": False}).json()
        assert [item["index"] for item in best["results"]] == order[:2]
        assert "document" not in best["results"][0]


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": ["a", "b", "c " * 200]}, "input[2]", "context of 128"),
        ({"input": ["a", "c " * 2_000_000]}, "input[1]", "truncate"),
        ({"input": ["a", ""]}, "input[1]", "empty"),
        ({"input": ""}, "input[0]", "empty"),
        ({"input": [[5], []]}, "input[1]", "empty"),
        ({"input": [[5], [5, 9999]]}, "input[1]", "token 9999 is past"),
        ({"input": [5] * 129}, "input[0]", "context of 128"),
        ({"input": ["a", 5]}, "input[1]", "expected a string"),
        ({"input": []}, "input", "1 to 2048"),
        ({"input": ["a"] * 2049}, "input", "1 to 2048"),
        ({}, "input", "missing"),
        ({"input": "a", "dimensions": 0}, "dimensions", "from 1"),
        ({"input": "a", "dimensions": 65}, None, "1 to 64 dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "not supported"),
        ({"input": "a", "prompt_name": "other"}, None, "no prompt named other"),
        ({"input": "a", "truncate_prompt_tokens": 2}, None, "no room"),
        ({"input": "a", "normalize": False}, "normalize", "not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_to_embed(embedder, body, param, cause):
    reply = embedder.http.post("/v1/embeddings", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert cause in reply.json()["error"]["message"]
    assert embedder.peak_mib() < 150


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"documents": ["a", "c " * 200]}, r"documents\[1\].*context of 128"),
        ({"documents": ["a", ""]}, r"documents\[1\].*empty"),
        ({"documents": ["a", {"image": "b"}]}, r"documents\[1\].*expected a text"),
        ({"documents": ["a"], "query": ""}, "the query is empty"),
        ({"documents": "a"}, "documents"),
        ({"documents": ["a"], "max_tokens_per_doc": 5}, "max_tokens_per_doc"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_to_rerank(reranker, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        rerank(reranker, **body)


def test_a_model_of_another_kind_says_what_it_does(server, embedder, reranker):
    asks = {
        "generate text": lambda own: own.chat(),
        "embed": lambda own: vectors(own, "a"),
        "rerank": lambda own: rerank(own, documents=["a"]),
    }
    for own, task in zip([server, embedder, reranker], asks, strict=True):
        for other in asks.keys() - {task}:
            with pytest.raises(
                openai.BadRequestError, match=f"cannot {other}. It {task.split()[0]}s"
            ):
                asks[other](own)
    for path in ["/v1/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]:
        reply = embedder.http.post(path, json={"messages": HELLO})
        assert reply.status_code == 400 and "cannot generate text" in reply.text


def test_the_queue_the_tokens_and_the_end(tmp_path):
    shutil.copytree(DATA / "qwen3-reranker", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 9000}))
    with serving(tmp_path, "--context", "9000", "--max-queue", "8") as server:
        with pytest.raises(openai.BadRequestError, match="more than 1048576 tokens in all"):
            rerank(server, query="x" * 8000, documents=["a"] * 2048)
        body = {"query": "a", "documents": [f"{index}{'x' * 8000}" for index in range(100)]}
        with server.connect(body, "/v1/rerank"):
            server.wait_for(queue_places=8)
            with pytest.raises(openai.RateLimitError):
                rerank(server, documents=["a"])
        server.wait_for(queue_places=0, waiting_texts=0)
        assert server.metric("embedded_texts_total") < 100

        body["documents"] = body["documents"][:3]
        with server.connect(body, "/v1/rerank") as client:
            server.wait_for(answers_total=2)
            server.process.send_signal(signal.SIGTERM)
            assert client.makefile("rb").read().count(b"relevance_score") == 3
        assert server.process.wait(30) == 0


def test_a_flag_for_generating_is_refused():
    with pytest.raises(AssertionError, match="--draft is for a model that generates"):
        serving(DATA / "qwen3", "--draft", "lookup").__enter__()


def test_the_docs_answer_a_question():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    passages = [part for page in pages for part in page.read_text().split("\n\n") if len(part) > 80]
    question, cut = (
        "What happens to running requests when I stop the server with Ctrl-C?",
        {"truncate": True},
    )
    with serving("sentence-transformers/all-MiniLM-L6-v2") as server:
        nearness = vectors(server, passages, extra_body=cut) @ vectors(server, question)[0]
    found = [passages[index] for index in nearness.topk(20).indices]
    with serving("cross-encoder/ms-marco-MiniLM-L6-v2") as server:
        best = rerank(server, query=question, documents=found, top_n=1, **cut)["results"][0]
    assert best["document"]["text"].startswith("On SIGTERM or Ctrl-C")
