"""A model that always thinks, calls `get_weather`, and answers from the result.

Its layers do nothing, and its head maps each token to the next of a script.
"""

import torch
from support import make_folder
from test_templates import byte_tokenizer

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
    "{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if messages[-1].role == 'tool' or not tools %}="
    "{% elif enable_thinking is false %}@{% else %}<think>{% endif %}{% endif %}"
)
THOUGHT, ANSWER = "I must ask.", "It is sunny in Paris."
CALL = ["<tool_call>", '{"name": "get_weather", "arguments": {"city', '": "Paris"}}']
CALL += ["</tool_call>", "</s>"]
SCRIPTS = [
    ["<think>", "I must", " ask.", "</think>", *CALL],
    ["@", *CALL],
    # This is the byte-level token of a line feed, which follows thinking closed at its budget.
    ["Ċ", *CALL],
    ["=", "It is sunny", " in Paris.", "</s>"],
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tells the weather.", "parameters": PARAMETERS}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@torch.no_grad()
def make_weather_model(folder):
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.add_tokens(sorted({piece for script in SCRIPTS for piece in script if piece[1:]}))
    shape = {"vocab_size": len(tokenizer), "hidden_size": 320, "max_position_embeddings": 4000}
    model = make_folder(folder, "llama", shape | {"tie_word_embeddings": False})()
    for name, values in model.named_parameters():
        values.fill_("norm" in name)
    model.model.embed_tokens.weight.fill_diagonal_(1)
    for script in SCRIPTS:
        tokens = tokenizer.convert_tokens_to_ids(script)
        model.lm_head.weight[tokens[1:], tokens[:-1]] = 3
    # Where a grammar rules the script out, a draw could start to think and never stop.
    model.lm_head.weight[*tokenizer.convert_tokens_to_ids(["{", "="])] = 1
    model.generation_config.temperature, model.generation_config.do_sample = None, False
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
