"""Times 64 streams from `llama_serve` under grammars, beside plain ones. Other flags go to it.

A model with random weights needs a real vocabulary, by --tokenizer.
"""

import argparse
import asyncio
import statistics
import subprocess
import tempfile

from load import Body, stream

STREAMS, TOKENS, RUNS = 64, 256, 3
TEMPLATE = (
    "{{ tools[0].function.description if tools }}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}"
)
FIELDS: Body = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "kind": {"enum": ["cat", "dog"]},
}
ROW = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
# No answer comes to its end.
ROWS = {"type": "array", "items": ROW, "minItems": TOKENS}
SCHEMA = {"type": "object", "properties": {"rows": ROWS}, "required": ["rows"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
CASES: dict[str, Body] = {
    "plain": {"ignore_eos": True},
    "text, with tools on offer": {"tools": TOOLS},
    "a call": {"tools": TOOLS, "tool_choice": "required"},
    "a schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
}


async def rate(port: int, fields: Body) -> float:
    common = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": TOKENS, **fields}
    clients = (stream(port, common | {"seed": seed}, 0) for seed in range(STREAMS))
    runs = await asyncio.gather(*clients)
    seconds = max(run[-1] for run in runs) - min(run[0] for run in runs)
    return sum(len(run) - 1 for run in runs) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_serve", help="the example's program")
    args, flags = parser.parse_known_args()
    with tempfile.NamedTemporaryFile("w") as template:
        print(TEMPLATE, file=template, flush=True)
        command = [args.llama_serve, "--port", "0", "--chat-template", template.name, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                port = int(next(iter(server.stderr or [])).rsplit(":", 1)[1])
                rates: dict[str, float] = {}
                for name, fields in CASES.items():
                    runs = (asyncio.run(rate(port, fields)) for _ in range(RUNS))
                    rates[name] = statistics.median(runs)
                    print(f"| {name} | {rates[name]:,.0f} | {rates[name] / rates['plain']:.2f} |")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
