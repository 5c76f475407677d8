"""Images through both programs: from `mmproj` files, in each API, and on a real model."""

import base64
import io
import json
import shutil
import threading

import anthropic
import gguf
import huggingface_hub
import openai
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from seeing import CHATS, VISION, Idefics3ImageProcessorPil, as_messages, noise, qwen
from serving import serving
from support import STEPS, TOLERANCE, check, convert, edit_keys, run, run_to_end
from test_templates import TEMPLATES

FAMILIES = ["qwen3.5", "gemma3", "smolvlm"]
QWEN = VISION / "qwen3.5"
REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def shown(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def picture(folder, number):
    return base64.b64encode((folder / f"{number}.png").read_bytes()).decode()


def rows_of(folder):
    rows = [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]
    for row in rows:
        row["messages"] = as_messages(row.pop("turns"), lambda at: shown(picture(folder, at)))
        row["wanted"], row["ignore_eos"] = row.pop("prompt_tokens"), True
    return rows


def convert_tower(folder, path):
    import conversion

    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    conversion.get_model_class(name, mmproj=True)(folder, gguf.LlamaFileType.ALL_F32, path).write()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tower_from_its_folder_and_from_an_mmproj_file(name, tmp_path):
    folder, rows = VISION / name, rows_of(VISION / name)
    check(folder, rows)
    tokens = [line["prompt_tokens"] for line in run(folder, rows, "--tokenize")]
    assert tokens == [row["wanted"] for row in rows]

    # llama.cpp gives Qwen's images at least 8 tokens.
    rows = rows[2:3] if name == "qwen3.5" else rows
    copy, model = shutil.copytree(folder, tmp_path / "folder"), tmp_path / "m.gguf"
    if name == "gemma3":
        # The published checkpoints have these names, and the converter takes no others.
        tensors = safetensors.torch.load_file(copy / "model.safetensors").items()
        tensors = {key.replace("_tower.", "_tower.vision_model."): own for key, own in tensors}
        safetensors.torch.save_file(tensors, copy / "model.safetensors")
        check(copy, rows, ranks=[1])
    convert_tower(copy, tmp_path / "tower.gguf")
    check(folder, rows, "--mmproj", tmp_path / "tower.gguf", ranks=[1])
    convert(copy, tmp_path / "whole")
    # The converter takes it that every sixth layer is global.
    edit_keys(tmp_path / "whole", model, {"gemma3.attention.sliding_window_pattern": 2})
    assert "no mmproj file" in run_to_end(model, rows, "--tokenizer", folder).stderr.decode()
    (tmp_path / "tower.gguf").rename(tmp_path / "mmproj-F32.gguf")
    check(model, rows, "--tokenizer", folder, ranks=[1])
    other = run_to_end(
        VISION.parent / "tiny-llama3", rows, "--mmproj", tmp_path / "mmproj-F32.gguf"
    )
    assert "another model" in other.stderr.decode()


def test_the_flag_shows_an_image_in_front_of_each_prompt():
    rows = [row | {"messages": None, "prompt": "What?"} for row in rows_of(QWEN)[1:2]] * 2
    check(QWEN, rows, "--image", QWEN / "0.png", ranks=[1])
    for path, cause in [(QWEN / "config.json", "not a PNG"), (QWEN / "none.png", "cannot read")]:
        assert cause in run_to_end(QWEN, rows, "--image", path).stderr.decode()


def test_qwens_real_template_gives_the_tokens_of_transformers(tmp_path):
    _, tokenizer, _, process, _ = qwen()
    (tmp_path / "own.jinja").write_text(template := TEMPLATES["Qwen3.5-4B"])
    lines = run(QWEN, rows_of(QWEN), "--tokenize", "--chat-template", tmp_path / "own.jinja")
    for turns, line in zip(CHATS, lines, strict=True):
        numbers = [part for parts in turns for part in parts if isinstance(part, int)]
        settings = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        prompt = tokenizer.apply_chat_template(as_messages(turns), **settings)
        wanted = process(prompt, [Image.open(QWEN / f"{number}.png") for number in numbers])
        assert line["prompt_tokens"] == wanted["input_ids"][0].tolist()


@pytest.fixture(scope="module")
def seer():
    with serving(QWEN, "--batch-invariant") as server:
        yield server


def test_each_api_takes_images(seer):
    row, data = rows_of(QWEN)[1], picture(QWEN, 0)
    [choice] = seer.chat(messages=row["messages"], max_tokens=STEPS, logprobs=True).choices
    errors = [
        got.logprob - want
        for got, want in zip(choice.logprobs.content, row["logprobs"], strict=True)
    ]
    assert max(map(abs, errors)) < TOLERANCE

    image = {"type": "input_image", "image_url": shown(data)["image_url"]["url"], "detail": "auto"}
    turn = {"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}
    got = seer.client.responses.create(
        model="any", input=[turn], max_output_tokens=STEPS, temperature=0
    )
    assert (got.output_text, got.usage.input_tokens) == (choice.message.content, len(row["wanted"]))

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    question = {
        "model": "any",
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}],
    }
    got = seer.anthropic.messages.create(
        **question, max_tokens=STEPS, extra_body={"temperature": 0}
    )
    assert got.content[0].text == choice.message.content
    assert seer.anthropic.messages.count_tokens(**question).input_tokens == len(row["wanted"])
    assert seer.metric("encoded_images_total") == 1

    # A tool's result may be a screenshot.
    def tokens_with(*content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
        turns = [{"role": "user", "content": [result]}]
        return seer.anthropic.messages.count_tokens(model="any", messages=turns).input_tokens

    assert tokens_with(image, {"type": "text", "text": "a"}) == tokens_with() + 6 + 2 + 1


def test_what_cannot_be_seen_gets_a_400_that_says_why(seer, server):
    def refusal(part, to=seer):
        with pytest.raises(openai.BadRequestError) as error:
            to.chat(messages=[{"role": "user", "content": [part]}])
        return error.value.message

    for url in [f"{seer.url}/health", f"file://{QWEN}/0.png", str(QWEN / "0.png")]:
        assert "no URL is fetched" in refusal({"type": "image_url", "image_url": {"url": url}})
    assert "not base64" in refusal(shown("?"))
    assert "not a PNG" in refusal(shown(encoded(noise((8, 8), 0), "BMP")))
    assert "broken" in refusal(shown(picture(QWEN, 2)[:400]))
    assert "9000 x 9000 pixels" in refusal(shown(encoded(Image.new("1", (9000, 9000)))))
    with pytest.raises(openai.BadRequestError, match="101 images"):
        seer.chat(messages=[{"role": "user", "content": [shown("?")] * 101}])
    assert "200 times" in refusal(shown(encoded(Image.new("1", (1, 300)))))
    assert "takes no images: llama has no vision tower" in refusal(shown(picture(QWEN, 0)), server)
    with serving(QWEN, "--no-images") as blind:
        assert "without a vision tower" in refusal(shown(picture(QWEN, 0)), blind)

    linked = {"type": "image", "source": {"type": "url", "url": f"{seer.url}/health"}}
    with pytest.raises(anthropic.BadRequestError, match="no URL is fetched"):
        seer.anthropic.messages.create(
            model="any", max_tokens=1, messages=[{"role": "user", "content": [linked]}]
        )
    with pytest.raises(openai.BadRequestError, match="placeholders"):
        seer.client.completions.create(model="any", prompt="<|image_pad|>")


def test_a_photo_may_be_larger_than_any_other_body(seer):
    photo = shown(base64.encodebytes(base64.b64decode(encoded(noise((1500, 1500), 0)))).decode())
    assert len(photo["image_url"]["url"]) > 8 << 20
    assert seer.chat(messages=[{"role": "user", "content": [photo]}], max_tokens=1).choices
    for body in ["[" + "0," * (3 << 20) + "0]", " " * (33 << 20)]:
        assert seer.http.post("/v1/chat/completions", content=body).status_code == 413


def test_a_real_model_reads_a_picture_while_another_stream_goes_on():
    image = Image.new("RGB", (800, 190), "white")
    ImageDraw.Draw(image).text((40, 50), "Paged harbour 47", "black", ImageFont.load_default(80))
    turns = [[0, "What does the text say?"]]
    folder = huggingface_hub.snapshot_download(REAL, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64
    )
    prompt = tokenizer.apply_chat_template(
        as_messages(turns), add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=prompt, images=[[image]], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    wanted = model.generate(**inputs, max_new_tokens=16, do_sample=False)[
        0, inputs.input_ids.shape[1] :
    ]

    with serving(REAL, "--context", "2048") as server:
        messages, got = as_messages(turns, lambda _: shown(encoded(image))), []
        looking = threading.Thread(
            target=lambda: got.append(server.chat(messages=messages, max_tokens=16))
        )
        endless = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}, "stream": True}
        with server.client.completions.create(model="any", prompt="Hi", **endless) as stream:
            looking.start()
            unseen = 0
            while looking.is_alive() and server.metric("encoded_images_total") == 0:
                unseen += bool(next(stream, None))
        looking.join()
        assert (
            server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
            == inputs.input_ids[0].tolist()
        )
    text = got[0].choices[0].message.content
    assert text.strip() == tokenizer.decode(wanted, skip_special_tokens=True).strip()
    assert "paged harbour 47" in text.lower() and got[0].usage.completion_tokens == len(wanted)
    assert unseen > 10
