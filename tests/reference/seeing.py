"""Makes `tests/data/vision`: tiny models with towers, pictures, and what `transformers` and Pillow
make of them."""

import json

import numpy
import safetensors.torch
import torch
import transformers
from drafters import DATA, PREDICTING, Head
from PIL import Image, ImageDraw, ImageOps
from support import STEPS, add_greedy_token, unanswered
from test_templates import byte_tokenizer

# The top-level name asks for torchvision, which it doesn't need.
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

VISION = DATA / "vision"
TEXT = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.6, 0.4]}
PARTS = "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"


def tokenizer_with(markers, image, content=EITHER):
    turns = "{% for m in messages %}{{ m.role }}:" + content.replace("IMAGE", image)
    tokenizer = byte_tokenizer(turns + "\n{% endfor %}assistant:")
    tokenizer.add_special_tokens({"additional_special_tokens": markers})
    return tokenizer


def qwen():
    markers = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokenizer = tokenizer_with(markers, "".join(markers))
    start, pad, end = tokenizer.convert_tokens_to_ids(markers)
    text = PREDICTING | TEXT | {"head_dim": 32, "linear_num_key_heads": 2}
    text |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    text["rope_parameters"] = {
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
    }
    tower = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=text,
        vision_config=tower | {"num_position_embeddings": 25},
        image_token_id=pad,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
    )
    size = {"shortest_edge": 256, "longest_edge": 2048}
    pixels = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, **HALVES)

    # Its processor needs torchvision, for videos.
    def process(prompt, images):
        inputs = dict(pixels(images, return_tensors="pt")) if images else {}
        for grid in inputs.get("image_grid_thw", []):
            prompt = prompt.replace(markers[1], "\0" * (int(grid.prod()) // 4), 1)
        ids = torch.tensor([tokenizer.encode(prompt.replace("\0", markers[1]))])
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == pad).long()}

    return config, tokenizer, pixels, process, [(24, 16), (16, 40), (40, 40)]


def by_processor(processor):
    def process(prompt, images):
        inputs = processor(text=prompt, images=[images] if images else None, return_tensors="pt")
        return {key: value for key, value in inputs.items() if key != "attention_mask"}

    return process


def gemma():
    markers = ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
    tokenizer = tokenizer_with(markers, markers[0])
    start, soft, end = tokenizer.convert_tokens_to_ids(markers)
    tokenizer._set_model_specific_special_tokens(
        dict(zip(["boi_token", "image_token", "eoi_token"], markers, strict=True))
    )
    # An image has more tokens than the window.
    text = TEXT | {"sliding_window": 12, "query_pre_attn_scalar": 16, "sliding_window_pattern": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=SIGLIP | {"image_size": 32, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=start,
        eoi_token_index=end,
        image_token_index=soft,
    )
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, **HALVES)
    pixels.image_seq_length = 16
    processor = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=16)
    return config, tokenizer, pixels, by_processor(processor), [(32, 32)] * 3


def smolvlm():
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    markers = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    # Like its first published template, this one takes only lists of parts.
    tokenizer = tokenizer_with(markers + places, markers[0], PARTS)
    config = transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=SIGLIP | {"image_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    pixels = Idefics3ImageProcessorPil(**sizes, **HALVES)
    processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4)
    return config, tokenizer, pixels, by_processor(processor), [(32, 16), (16, 32), (32, 32)]


def randomize(module, adds_one):
    for name, values in module.state_dict().items():
        if "norm" in name and name.endswith("weight"):
            values.uniform_(0.6, 1.4).sub_(int(adds_one(name)))
        elif name.endswith("A_log"):
            values.uniform_(-4, 0)
        else:
            values.normal_(0, 0.25)


def make_model(folder, config):
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config)
    plain = ("vis", "linear_attn")
    randomize(
        model, lambda name: "idefics" not in config.model_type and not any(map(name.count, plain))
    )
    if config.model_type == "gemma3":
        # With even weights, a tied model repeats its last token.
        model.model.language_model.norm.weight.data.normal_(-1, 1)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if config.model_type == "qwen3_5":
        randomize(head := Head(config.text_config), lambda _: True)
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        tensors |= {f"mtp.{name}": values for name, values in head.bfloat16().state_dict().items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


@torch.no_grad()
def answer(model, inputs):
    line = unanswered(inputs["input_ids"][0].tolist())
    for _ in range(STEPS):
        token = add_greedy_token(line, model(**inputs, use_cache=False).logits)
        for key in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            more = token if key == "input_ids" else 0
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, 1), value=more)
    return line


def noise(size, seed):
    levels = numpy.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), numpy.uint8)
    return Image.fromarray(levels)


# A number is a picture, and the roles take turns.
CHATS = [
    [["Hello"]],
    [[0, "What?"]],
    [[1, "What?"]],
    [["Is", 1, "like", 0, 2]],
    [[0, "What?"], ["A cat."], ["And this, which comes a little later?", 2]],
]


def make_family(name, config, tokenizer, pixels, process, sizes):
    folder = VISION / name
    model = make_model(folder, config)
    tokenizer.save_pretrained(folder)
    pixels.save_pretrained(folder)
    # Their sizes need no resizing, so that both sides have the same pixels.
    images = [noise(size, seed) for seed, size in enumerate(sizes)]
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    with (folder / "expected.jsonl").open("w") as file:
        for turns in CHATS:
            prompt = tokenizer.apply_chat_template(as_messages(turns), tokenize=False)
            shown = [images[part] for parts in turns for part in parts if isinstance(part, int)]
            print(json.dumps({"turns": turns} | answer(model, process(prompt, shown))), file=file)

    # The rows of each picture's patches, in levels.
    views = {}
    for path in sorted((VISION / "pictures").glob("size-*")):
        own = pixels([Image.open(path)], do_rescale=False, do_normalize=False, return_tensors="pt")
        views[path.name] = in_patches(own["pixel_values"]).round().byte().contiguous()
    safetensors.torch.save_file(views, folder / "pixels.safetensors")


def in_patches(values):
    """As Qwen's are, but with one frame."""
    if values.dim() == 2:
        return values.reshape(-1, 3, 2, 16)[:, :, 0].flatten(1)
    tokens = values.shape[-1] // 8
    blocks = values.reshape(-1, 3, tokens, 2, 4, tokens, 2, 4)
    return blocks.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, 48)


def as_messages(turns, image=lambda _: {"type": "image"}):
    def part(own):
        return image(own) if isinstance(own, int) else {"type": "text", "text": own}

    roles = ["user", "assistant"]
    return [
        {"role": roles[at % 2], "content": list(map(part, own))} for at, own in enumerate(turns)
    ]


def drawing(size):
    """Sharp edges, on which resizing overshoots, over smooth colours."""
    ramp = Image.linear_gradient("L")
    image = Image.merge("RGB", [ramp.rotate(turn).resize(size) for turn in (0, 90, 180)])
    pen = ImageDraw.Draw(image)
    pen.rectangle([0, 0, size[0] // 3, size[1] // 2], "white")
    pen.line([0, 0, *size], "black", 2)
    return image


def make_pictures(folder):
    """Each `saved-*` file has what it shows beside it, as `*.png`."""
    folder.mkdir(parents=True)
    for size in [(1, 1), (13, 7), (20, 28), (97, 131), (300, 41), (2, 390)]:
        drawing(size).save(folder / f"size-{size[0]}x{size[1]}.png")
    image, alpha = drawing((24, 16)), Image.linear_gradient("L").resize((24, 16))
    clear, grey = Image.merge("RGBA", [*image.split(), alpha]), image.convert("L")
    variants = {
        "plain.jpg": (image, {}),
        "progressive.jpg": (image, {"progressive": True, "subsampling": 0}),
        "grey.jpg": (grey, {}),
        "cmyk.jpg": (image.convert("CMYK"), {}),
        "clear.png": (clear, {}),
        "grey-clear.png": (clear.convert("LA"), {}),
        "palette.png": (image.quantize(9), {"transparency": 0}),
        "1-bit.png": (image.convert("1"), {}),
        "16-bit.png": (Image.fromarray(numpy.array(grey, numpy.uint16) * 257), {}),
        "lossy.webp": (image, {}),
        "clear.webp": (clear, {"lossless": True}),
        "moving.webp": (image, {"lossless": True, "save_all": True, "append_images": [grey]}),
        "moving.gif": (image, {"save_all": True, "append_images": [grey]}),
    }
    for turn, kind in zip(
        range(2, 9), ["jpg", "png", "webp", "png", "jpg", "webp", "jpg"], strict=True
    ):
        exif = Image.Exif()
        exif[0x112] = turn
        variants[f"turned-{turn}.{kind}"] = (image, {"exif": exif})
    for name, (own, settings) in variants.items():
        own.save(folder / f"saved-{name}", **settings)
        shown = (
            grey if "16" in name else ImageOps.exif_transpose(Image.open(folder / f"saved-{name}"))
        )
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
        shown.convert("RGB").save(folder / f"{name}.png")


if __name__ == "__main__":
    torch.manual_seed(0)
    make_pictures(VISION / "pictures")
    for name, family in [("qwen3.5", qwen), ("gemma3", gemma), ("smolvlm", smolvlm)]:
        make_family(name, *family())
