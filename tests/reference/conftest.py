"""The model and the server that the tests of `llama_serve` share."""

import os

import pytest
from serving import CONTEXT, TOKENIZER, serving
from support import make_folder
from weather import make_weather_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    make_folder(folder, "llama", {"vocab_size": 259, "max_position_embeddings": CONTEXT})
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--batch-invariant", "--num-blocks", "4000") as server:
        yield server


@pytest.fixture(scope="session")
def weather_model(tmp_path_factory):
    """`TOOL_MODEL` names a real model to take its place."""
    folder = tmp_path_factory.mktemp("weather")
    return os.environ.get("TOOL_MODEL") or make_weather_model(folder) or folder


@pytest.fixture(scope="session")
def caller(weather_model):
    with serving(weather_model) as server:
        yield server
