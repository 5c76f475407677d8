"""The `embed` example gives what `transformers` does."""

import json
import os
import random
import subprocess
from pathlib import Path

import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "The quick Café sells 1,024 naïve 猫 tokens, unbelievably; [MASK] isn't it?".split()


@torch.no_grad()
def test_sentences_of_mixed_length():
    rng = random.Random(0)
    lengths = [0, 1, 170, *(rng.randrange(1, 12) for _ in range(260))]
    sentences = [" ".join(rng.choices(WORDS, k=length)) for length in lengths]
    program = Path(os.environ["LLAMA_PAGED"]).with_name("embed")
    lines = subprocess.check_output([program, "--cpu", *sentences]).splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL)
    for sentence, line in zip(sentences, lines, strict=True):
        mean = model(**tokenizer(sentence, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert (torch.tensor(json.loads(line)) - mean / mean.norm()).abs().max() < 1e-4
