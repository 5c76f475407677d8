"""Writes a random DeepSeek-V2 attention layer, an input, and what `transformers` makes of it.

usage: make_deepseek_layer.py OUT.safetensors
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import DeepseekV2Config, DeepseekV2Model

HIDDEN, HEADS, TOKENS = 64, 2, 80


def main(path: str) -> None:
    torch.manual_seed(0)
    config = DeepseekV2Config(
        vocab_size=100,
        hidden_size=HIDDEN,
        intermediate_size=16,
        num_hidden_layers=1,
        first_k_dense_replace=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=None,
        attn_implementation="eager",
    )
    model = DeepseekV2Model(config).eval()
    layer = model.layers[0].self_attn
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in layer.named_parameters():
        deviation = 1.5 * weight.shape[1] ** -0.5 if weight.dim() == 2 else 1.0
        tensors[name] = (torch.randn_like(weight) * deviation).bfloat16()
        weight.data = tensors[name].float()

    tensors["input"] = torch.randn(TOKENS, HIDDEN).bfloat16()
    x = tensors["input"].float()[None]
    model.layers[0].input_layernorm.register_forward_hook(lambda _module, _args, _out: x)
    layer.register_forward_hook(lambda _module, _args, out: tensors.update(output=out[0][0]))
    with torch.no_grad():
        model(inputs_embeds=x, use_cache=False)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


if __name__ == "__main__":
    main(sys.argv[1])
