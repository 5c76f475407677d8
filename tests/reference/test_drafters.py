"""The drafters that come with the models, as llama.cpp's converter writes them."""

import json
import random
import re
import shutil
import socket
import subprocess
import time

import httpx
import pytest
import safetensors.torch
import torch
import transformers
from drafters import ANSWER, DATA, Head, pattern
from support import QWEN_3_5, check, convert, generate, make_folder, run_to_end

HEAD, ASSISTANT = DATA / "drafters/qwen3.5", DATA / "drafters/assistant"


def lines_of(folder):
    return [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]


def counts(model, lines, *flags, tokens=ANSWER):
    """How many proposals were accepted, and how many were made."""
    done = run_to_end(model, lines, "-n", str(tokens), *flags, as_json=False)
    assert done.returncode == 0, done.stderr.decode()
    found = re.search(r"drafts: +(\d+) of (\d+)", done.stderr.decode())
    return tuple(map(int, found.groups())) if found else (0, 0)


def converted(folder, path, **settings):
    copy = shutil.copytree(folder, path.with_suffix(""))
    convert(copy, path, **settings)
    shutil.rmtree(copy)
    return path


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return converted(HEAD, tmp_path_factory.mktemp("whole") / "m.gguf", head="with")


def test_a_head_does_the_same_from_every_kind_of_file(whole, tmp_path):
    line = lines_of(HEAD)[2:3]
    accepted, proposed = wanted = counts(HEAD, line, tokens=100)
    assert accepted > 30 and accepted / proposed > 0.75
    plain = converted(HEAD, tmp_path / "m.gguf")
    assert counts(plain, line) == counts(whole, line, "--draft", "none") == (0, 0)
    head = converted(HEAD, tmp_path / "mtp-m.gguf", head="only")
    for model, *flags in [[whole], [plain], [tmp_path], [HEAD, "--draft", head]]:
        assert counts(model, line, *flags, tokens=100) == wanted
    for model, flags, cause in [
        (head, [], "cannot run alone"),
        (DATA / "tiny-qwen3.5", ["--draft", head], "blk.4.nextn.eh_proj|blk.4.attn"),
        (DATA / "tiny-llama3", ["--draft", head], "only Qwen3.5"),
        (HEAD, ["--draft", head, "--ranks", "2"], "split"),
    ]:
        assert re.search(cause, run_to_end(model, line, *flags).stderr.decode())


def test_llama_cpp_accepts_the_same_proposals(tmp_path):
    # This llama.cpp takes the hidden state before the final norm, and later ones after it. With
    # even weights in that norm, both are the same.
    folder = shutil.copytree(HEAD, tmp_path / "even")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.norm.weight"].fill_(tensors["model.norm.weight"].mean())
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    model = converted(folder, tmp_path / "m.gguf", head="with")
    # llama.cpp proposes an answer's second token. We only guess that one, and propose the third
    # just if the guess was right. So our number of proposals says whether it would be accepted.
    prompts = pattern(40, 9, random.Random(3)).tolist()
    ours = [counts(model, [{"prompt_tokens": prompt}], tokens=4) for prompt in prompts]
    ours = [(proposed, 1) for _, proposed in ours]
    assert 25 < sum(accepted for accepted, _ in ours) < 40

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "-np", "40"]
    command += ["-c", "10240", "--spec-type", "draft-mtp", "--spec-draft-p-min", "0", "-cram", "0"]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    server, body = subprocess.Popen(command), {"n_predict": 3, "temperature": 0}
    try:
        while not is_ready(http):
            assert server.poll() is None
            time.sleep(0.1)
        # A slot would start from the last hidden state of its previous request.
        bodies = [body | {"prompt": prompt, "id_slot": at} for at, prompt in enumerate(prompts)]
        replies = [http.post("/completion", json=own).json() for own in bodies]
    finally:
        server.kill()
    timings = [reply["timings"] for reply in replies]
    assert [(own["draft_n_accepted"], own["draft_n"]) for own in timings] == ours


def is_ready(http):
    try:
        return http.get("/health").status_code == 200
    except httpx.TransportError:
        return False


def test_a_head_with_experts_loads(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    experts |= {"shared_expert_intermediate_size": 32, "mtp_num_hidden_layers": 1}
    rows = generate(make_folder(tmp_path, "qwen3_5_moe_text", QWEN_3_5 | experts), lengths=[17])
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    own = Head(transformers.AutoConfig.from_pretrained(DATA / "tiny-qwen3.5")).state_dict()
    own = {name: values for name, values in own.items() if not name.startswith("layers")}
    last = {name: values for name, values in tensors.items() if ".layers.3." in name}
    own |= {"layers.0." + name.split(".layers.3.")[1]: last[name].clone() for name in last}
    tensors |= {"mtp." + name: values.to(torch.bfloat16) for name, values in own.items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    convert(tmp_path, tmp_path / "m.gguf", head="with")
    for model in [tmp_path, tmp_path / "m.gguf"]:
        check(model, rows, ranks=[1])


def test_an_assistant_does_the_same_from_gguf_files(tmp_path):
    model, lines = DATA / "tiny-gemma4", lines_of(ASSISTANT)
    files = [converted(of, tmp_path / f"{of.name}.gguf") for of in [model, ASSISTANT]]

    def total(model, assistant):
        return [counts(model, [line], "--draft", assistant, tokens=8) for line in lines]

    wanted = total(model, ASSISTANT)
    assert sum(accepted for accepted, _ in wanted) > 10
    assert total(*files) == total(model, files[1]) == wanted
