"""Times `llama_paged` with each drafter, on tasks that edit a pasted text and on open questions."""

import argparse
import json
import re
import statistics
import subprocess

PROGRAM = '''\
def read_orders(path):
    """Returns the orders in a file, the oldest first."""
    orders = []
    with open(path, encoding="utf-8") as file:
        for line in file:
            day, customer, amount = line.strip().split(",")
            orders.append({"day": day, "customer": customer, "amount": float(amount)})
    return sorted(orders, key=lambda order: order["day"])


def largest_customers(path, count):
    totals = {}
    for order in read_orders(path):
        totals[order["customer"]] = totals.get(order["customer"], 0) + order["amount"]
    return sorted(totals, key=totals.get, reverse=True)[:count]
'''
LETTER = """\
The libary will be closed from Monday to Thursday next week while the roof is repaired. Books that
are due in that time may be kept until the following Saturday without a fine. The reading group will
meet in the town hall insted, at the usual hour, and the children's story morning moves to the park
if the weather is dry. Anyone who has reserved a book can collect it from the post office, which has
kindly agreed to keep a shelf for us. We are sorry for the trouble, and hope to see you in a warmer
and drier building soon.
"""
TASKS = {
    "edit a program": f"Rename path to file_name. Show the whole program.\n\n{PROGRAM}",
    "edit a text": f"Repeat this notice with its spelling corrected.\n\n{LETTER}",
    "explain": "Explain how a refrigerator works.",
    "write": "Write a short story about a lighthouse.",
}


def decode(command: list[str]) -> tuple[float, str, list[int]]:
    """Tokens a second, the proposals that were accepted, and the answer."""
    run = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    [rate] = re.findall(r"decode: .* at ([\d.]+) tokens/s", run.stderr)
    accepted = re.findall(r"drafts: +(\d+ of \d+)", run.stderr) or ["none"]
    return float(rate), accepted[0], json.loads(run.stdout)["tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_paged", help="the example's program")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3, help="of each, for a median")
    args = parser.parse_args()

    print("| Task | Plain, tokens/s | Lookup | Accepted | Draft model | Accepted |")
    print("| --- " * 6 + "|")
    for name, prompt in TASKS.items():
        command = [args.llama_paged, "-m", args.model, "-p", prompt, "-n", "160", "--json"]
        ways = [command, [*command, "--draft", "lookup"], [*command, "--draft", args.draft]]
        rounds = [[decode(way) for way in ways] for _ in range(args.runs)]
        plain, *drafted = (statistics.median_low(runs) for runs in zip(*rounds, strict=True))
        cells = [name, f"{plain[0]:.1f}"]
        for rate, accepted, tokens in drafted:
            remark = "" if tokens == plain[2] else ", another answer"
            cells += [f"{rate:.1f} ({rate / plain[0]:.2f} x{remark})", accepted]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
