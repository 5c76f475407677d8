"""Rewrites the tables of docs/benchmarks.md, and draws docs/speed.svg, from the benchmarks' JSON.

A table stands between `<!-- NAME -->` and the next blank line. One for which the input has no
figures is left as it is, so GPU and CPU runs can be reported apart.
"""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
OURS = "candle-fused"
TABLE = re.compile(r"(<!-- (.*) -->\n)((?:\|.*\n)*)")
COLOURS = {OURS: "#c2410c", "llama.cpp": "#475569", "vLLM": "#0f766e", "stock candle": "#a8b3c2"}


@dataclass
class Timing:
    us: float
    rate: float
    unit: str
    share: float | None


@dataclass
class Bar:
    figure: str
    # Our speed over this one's.
    lead: float


# By case, and then by who was timed.
Results = dict[str, dict[str, Timing]]


def read(paths: Iterable[Path]) -> tuple[Results, Results]:
    """Returns the GPU's results and the CPU's. Of several runs of a case, the median counts."""
    runs: dict[tuple[str, str, str], list[Timing]] = {}
    gpu: Results = {}
    cpu: Results = {}
    for line in (line for path in paths for line in path.read_text().splitlines()):
        row = json.loads(line)
        results = cpu if row["hardware"].startswith("CPU") else gpu
        timing = Timing(row["us"], row["rate"], row["unit"], row.get("share"))
        own = runs.setdefault((row["hardware"], row["name"], row["who"]), [])
        own.append(timing)
        median = sorted(own, key=lambda run: run.us)[len(own) // 2]
        results.setdefault(row["name"], {})[row["who"]] = median
    return gpu, cpu


def group(results: Results, prefix: str) -> Results:
    cases = results.items()
    return {name[len(prefix) :]: by for name, by in cases if name.startswith(prefix) and OURS in by}


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    lines = [header, ["---"] * len(header), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if body else ""


def peers(by: dict[str, Timing], *, rates: bool = False) -> str:
    def describe(who: str, peer: Timing) -> str:
        return f"{who} {number(peer.rate if rates else peer.us)} ({peer.us / by[OURS].us:.2f} x)"

    return ", ".join(describe(who, peer) for who, peer in by.items() if who != OURS)


def kernel_table(cases: Results) -> str:
    def row(name: str, by: dict[str, Timing]) -> list[str]:
        ours = by[OURS]
        rate = f"{number(ours.rate)} {ours.unit} ({ours.share:.2f})" if ours.share else ""
        return [name, number(ours.us), rate, peers(by)]

    header = ["Case", "µs", "Rate (of the ceiling)", "Peers, µs (our speed over theirs)"]
    return table(header, (row(name, by) for name, by in cases.items() if len(by) > 1))


def time_table(cases: Results) -> str:
    rows = ([name, number(by[OURS].us), peers(by)] for name, by in cases.items())
    return table(["Case", "µs", "Peers, µs (our speed over theirs)"], rows)


def model_table(cases: Results) -> str:
    rows = ([name, number(by[OURS].rate), peers(by, rates=True)] for name, by in cases.items())
    return table(["Model and work", "Tokens/s", "Peers (our speed over theirs)"], rows)


def plain_case(name: str) -> str:
    """What a case is held against: the same without its option, or one sequence for a few."""
    name = re.sub("verified|top-k top-p", "decode", re.sub("invariant |FP8-cache ", "", name))
    return re.sub(r"decode [2-8]x128$", "decode 1x128", name)


def policy_table(cases: Results, plain: Results) -> str:
    def row(name: str, own: Timing) -> list[str]:
        usual = plain[plain_case(name)][OURS].us
        return [name, number(own.us), number(usual), f"{own.us / usual:.2f} x"]

    rows = (row(name, by[OURS]) for name, by in cases.items())
    return table(["Model and work", "A step, µs", "A plain one, µs", "Cost"], rows)


def quantized_table(cases: Results) -> str:
    def cell(by: dict[str, Timing]) -> str:
        us, peer = by[OURS].us, by["Humming"].us
        return f"{number(us)} ({peer / us:.2f} x)"

    rows: dict[str, dict[str, str]] = {}
    for name, by in cases.items():
        weight, tokens = name.split(", ")
        if "Humming" in by:
            rows.setdefault(weight, {})[tokens] = cell(by)
    header = ["Weight", *next(iter(rows.values()), {})]
    return table(header, ([weight, *cells.values()] for weight, cells in rows.items()))


def loading_table(cases: Results) -> str:
    rows = ([name, *(number(t.us / 1e6) for t in by.values())] for name, by in cases.items())
    return table(["File", "Ours, s", "llama.cpp, s"], rows)


def with_peers(page: str, *tables: str) -> dict[str, dict[str, Bar]]:
    """Reads tables back, so that the chart shows what they do, whichever runs they are from."""
    texts = {match[2]: match[3] for match in TABLE.finditer(page)}
    cases: dict[str, dict[str, Bar]] = {}
    for line in (line for name in tables for line in texts[name].splitlines()[2:]):
        name, ours, *_, others = line[2:-2].split(" | ")
        found = re.findall(r"(?:^|, )(.+?) ([\d,.]+) \(([\d.]+) x\)", others)
        cases[name] = {OURS: Bar(ours, 1)} | {who: Bar(n, float(x)) for who, n, x in found}
    return {name: by for name, by in cases.items() if set(by) - {OURS, "candle-nn"}}


def draw_models(axes: Axes, models: dict[str, dict[str, Bar]], peer: str) -> None:
    models = {name: by for name, by in models.items() if peer in by}
    timed = [who for who in COLOURS if any(who in by for by in models.values())]
    for i, who in enumerate(timed):
        rows = [(y, by) for y, by in enumerate(models.values()) if who in by]
        speeds = [by[peer].lead / by[who].lead for _, by in rows]
        places = [y + 0.28 * (i - (len(timed) - 1) / 2) for y, _ in rows]
        bars = axes.barh(places, speeds, 0.28, color=COLOURS[who], label=who)
        axes.bar_label(bars, [by[who].figure for _, by in rows], padding=2, fontsize=7)
    axes.set_yticks(range(len(models)), list(models))
    axes.set(title=f"Whole models beside {peer}, in tokens/s", xlabel=f"Speed over {peer}'s")
    axes.legend(frameon=False, loc="lower right")


def draw(page: str) -> None:
    models = with_peers(page, "models", "dense models", "folders")
    kernels = with_peers(page, "attention", "recurrent", "experts", "rows")
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9})
    figure = Figure(figsize=(12, 14), layout="constrained")
    heights = [sum(peer in by for by in models.values()) for peer in ("llama.cpp", "vLLM")]
    upper, right, lower = figure.subplot_mosaic("AC;BC", height_ratios=heights).values()
    draw_models(upper, models, "llama.cpp")
    draw_models(lower, models, "vLLM")

    best = [min((t.lead, who) for who, t in by.items() if who != OURS) for by in kernels.values()]
    bars = right.barh(list(kernels), [lead for lead, _ in best], color=COLOURS[OURS])
    labels = [f"{lead:.2f} x {who}" for lead, who in best]
    right.bar_label(bars, labels, padding=2, fontsize=7)
    right.axvline(1, color=COLOURS["llama.cpp"], linewidth=0.8)
    right.set(title="Kernels", xlabel="Speed over the fastest peer's")

    for axes in (upper, lower, right):
        axes.margins(x=0.25, y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="output of --json")
    gpu, _ = read(parser.parse_args().files)
    models = {name: by for name, by in group(gpu, "model ").items() if "scaled" not in name}
    policies = {name: by for name, by in models.items() if plain_case(name) != name}
    compared = {name: by for name, by in models.items() if len(by) > 1}
    # A quantised model has its type between its name and its job.
    dense = {name: by for name, by in compared.items() if name.count(" ") == 2}
    tables = {
        "models": model_table({name: by for name, by in compared.items() if name not in dense}),
        "dense models": model_table(dense),
        "folders": model_table(group(gpu, "folder ")),
        "policies": policy_table(policies, models),
        "attention": kernel_table(group(gpu, "attention ")),
        "recurrent": kernel_table(group(gpu, "recurrent ")),
        "rows": kernel_table(group(gpu, "row ")),
        "quantized": quantized_table(group(gpu, "quantized ")),
        "experts": kernel_table(group(gpu, "experts ")),
        "swapped": time_table(group(gpu, "swapped ")),
        "loading": loading_table(group(gpu, "load ")),
    }
    page = DOCS / "benchmarks.md"
    text = TABLE.sub(lambda m: m[1] + (tables[m[2]] or m[3]), page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    draw(text)


if __name__ == "__main__":
    main()
