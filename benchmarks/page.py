"""Redraws the chart and the tables of figures from the records. Needs matplotlib."""

import itertools
import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
KLEIN = ("flux2-klein-4b-1024", "flux2-klein-4b-512")
KINDS = {
    "VAEs": "vae-",
    "UNets": "-unet",
    "Diffusion transformers": "flux|image$|wan2|ltx|sana|hidream|cogvideo",
    "Language models": "qwen3|gpt|gemma|deepseek|granite",
    "Encoders": "",
}
LANGUAGE = ("llama3-8b-prefill", "llama3-8b", "qwen3-0.6b")
DECODERS = ("llama3-8b", "qwen3-0.6b")
CONTENDERS = ("eager", "patched", "inductor")


def record(name: str) -> dict[str, Any]:
    return json.loads((ROOT / "benchmarks" / "records" / f"{name}.json").read_text())


def table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headers, *rows)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]])


def beside_eager(eager: float, *others: float) -> str:
    """Eager's time, then each other time with its speed-up."""
    return " / ".join([f"{eager:,.1f}", *(f"{t:,.1f} ({eager / t:.2f})" for t in others)])


def speedup(run: dict[str, Any], label: str) -> float:
    return run["eager"]["step_ms"] / run[label]["step_ms"]


def klein_table() -> str:
    rows = [
        [
            f"{run['size']}²" + (f", rank-{run['lora']} LoRA" if run.get("lora") else ""),
            label,
            f"{run[label]['step_ms']:.1f}",
            f"{speedup(run, label):.2f}",
            f"{run[label]['differing_share']:.0%}",
            f"{other:.2f}" if (other := run[label]["other_kernel_ms"]) else "",
            f"{run[label]['peak_bytes'] / 2**20:,.0f}",
        ]
        for run in map(record, (*KLEIN, "flux2-klein-4b-lora"))
        for label in filter(run.get, CONTENDERS)
    ]
    headers = ["Size", "Model", "Step, ms", "Speed-up", "Outputs that differ"]
    return table([*headers, "Other kernels, ms", "Peak memory, MiB"], rows)


def census() -> dict[str, dict[str, Any]]:
    """Its models by kind. Within one, those that gain most come first."""
    models, found = record("census")["models"], {kind: {} for kind in KINDS}
    for name in sorted(models, key=lambda name: -gain(models[name], "patched", "kernel_ms")):
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))
        found[kind][name] = models[name]
    return found


def gain(model: dict[str, Any], label: str, key: str) -> float:
    return model["eager"][key] / model[label][key]


def mean_gains(models: Iterable[dict[str, Any]]) -> list[str]:
    """Over those that Inductor compiles."""
    both = [each for each in models if "inductor" in each]
    return [
        f"{statistics.geometric_mean(gain(each, label, key) for each in both):.2f}"
        for key in ("kernel_ms", "wall_ms")
        for label in CONTENDERS[1:]
    ]


GAINS = [
    f"{clock}: {who}" for clock in ("Kernel time", "Wall clock") for who in ("patched", "Inductor")
]


def census_table() -> str:
    def cells(model: dict[str, Any]) -> list[str]:
        gains = (
            f"{gain(model, label, key):.2f}" if label in model else ""
            for key in ("kernel_ms", "wall_ms")
            for label in CONTENDERS[1:]
        )
        shares = (f"{model[x]['differing_share']:.0%}" for x in CONTENDERS[1:] if x in model)
        return [
            f"{model['eager']['wall_ms']:.1f}",
            *gains,
            " / ".join(shares),
            f"{1 / gain(model, 'patched', 'peak_bytes'):.2f}",
        ]

    rows = [
        [f"`{name}`", *cells(each)] for models in census().values() for name, each in models.items()
    ]
    return table(["Model", "Eager, ms", *GAINS, "Outputs that differ", "Peak memory"], rows)


def summary_table() -> str:
    kinds = {
        kind: [each for name, each in models.items() if not name.endswith("-encode")]
        for kind, models in census().items()
    }
    kinds["**All**"] = [each for models in kinds.values() for each in models]
    rows = [
        [kind, str(sum("inductor" in x for x in each)), *mean_gains(each)]
        for kind, each in kinds.items()
    ]
    return table(["Kind", "Models", *GAINS], rows)


def pipeline_table() -> str:
    eager, patched = (record("flux2-klein-4b-pipeline")["images"][x] for x in CONTENDERS[:2])
    rows = [
        [f"`{name}`", beside_eager(ms, patched["component_ms"][name])]
        for name, ms in eager["component_ms"].items()
    ]
    whole = ["The whole call", beside_eager(eager["call_ms"], patched["call_ms"])]
    return table(["Part", "Eager / patched, ms"], [*rows, whole])


def replay_table() -> str:
    """The models that gain at least a fifth from graphs, or lose a twentieth."""
    times = {
        name: (each["patched"]["wall_ms"], each["graphs"]["wall_ms"])
        for name, each in record("replay")["models"].items()
    }
    gains = {name: patched / graphs for name, (patched, graphs) in times.items()}
    rows = [
        [f"`{name}`", beside_eager(*times[name])]
        for name in sorted(gains, key=lambda name: -gains[name])
        if not 0.95 < gains[name] < 1.2
    ]
    return table(["Model", "Patched / with graphs, ms"], rows)


def overhead_table() -> str:
    labels = "graphs", "reduce-overhead"
    rows = [
        [
            f"`{name}`",
            f"{each['eager']['wall_ms']:.1f}",
            *(f"{each[x]['wall_ms']:.2f} ({gain(each, x, 'wall_ms'):.2f})" for x in labels),
            " / ".join(f"{each[x]['kernel_ms']:.2f}" for x in labels),
            " / ".join(f"{each[x]['differing_share']:.0%}" for x in labels),
        ]
        for name, each in record("graphs")["models"].items()
    ]
    headers = ["Model", "Eager, ms", "With graphs, ms", "`reduce-overhead`, ms"]
    return table([*headers, "Their kernel time, ms", "Outputs that differ"], rows)


def first_calls_table() -> str:
    rows = [
        [
            f"`{name}`",
            *(
                " / ".join(f"{each[x][key]:.1f}" for x in CONTENDERS[1:])
                for key in ("cold_s", "warm_s")
            ),
        ]
        for name, each in record("first-calls")["models"].items()
    ]
    return table(["Model", "Empty caches", "After a restart"], rows)


def foreign_table() -> str:
    rows = [
        [
            run["device"]["registry"],
            beside_eager(run["eager"]["step_ms"], run["patched"]["step_ms"]),
            f"{run['patched']['differing_share']:.0%}",
            f"{run['patched']['other_kernel_ms']:.1f}",
            str(len(run["orders_found"])),
        ]
        for run in map(record, (KLEIN[0], "xpu-registry"))
    ]
    headers = ["Registry", "Step, ms: eager / patched", "Outputs that differ"]
    return table([*headers, "Other kernels, ms", "Orders found"], rows)


def decoding_table() -> str:
    rows = [
        [
            f"`{name.removesuffix('-decoding')}`",
            beside_eager(each["eager"]["wall_ms"], each["graphs"]["wall_ms"]),
            f"{each['graphs']['differing_share']:.0%}",
        ]
        for name, each in sorted(record("decoding")["models"].items())
    ]
    return table(["Model", "Eager / with graphs, ms", "Logits that differ"], rows)


def language_table() -> str:
    def cell(batch: dict[str, Any], key: str) -> str:
        eager, patched = batch["eager"][key], batch["patched"][key]
        return beside_eager(eager, patched) if eager else ""

    rows = [
        [
            f"`{run['model']}`",
            str(batch["batch"]),
            f"{run['tokens_in']:,} / {run['tokens_out']}",
            cell(batch, "prefill_ms"),
            cell(batch, "token_ms"),
            " / ".join(f"{batch[label]['peak_bytes'] / 2**20:,.0f}" for label in CONTENDERS[:2]),
            f"{batch['patched']['differing_share']:.0%}",
        ]
        for run in map(record, LANGUAGE)
        for batch in run["batches"]
    ]
    headers = ["Preset", "Batch", "Tokens in / out", "Prefill, ms", "Each later token, ms"]
    return table([*headers, "Peak memory, MiB", "Logits that differ"], rows)


def graphs_table() -> str:
    def column(run: dict[str, Any]) -> dict[str, str]:
        [batch] = run["batches"]
        later = run["tokens_out"] - 1
        runs = [batch[label] for label in ("eager", "patched", "static")]
        return {
            "Each later token, ms": beside_eager(*(each["token_ms"] for each in runs)),
            "Prefill and all tokens, ms": beside_eager(
                *(each["prefill_ms"] + later * each["token_ms"] for each in runs)
            ),
            "Logits that differ": " / ".join(f"{each['differing_share']:.0%}" for each in runs),
            "Streaming the weights, ms": f"{run['weights_ms']:.1f}",
        }

    columns = [column(record(f"{name}-graphs")) for name in DECODERS]
    rows = [[name, *(each[name] for each in columns)] for name in columns[0]]
    return table(["", *(f"`{name}`" for name in DECODERS)], rows)


def linear_table() -> str:
    rows = []
    for weight, group in itertools.groupby(record("linear")["ops"], lambda row: row["weight"]):
        runs = list(group)
        rows.append(
            [
                "{:,} \N{MULTIPLICATION SIGN} {:,}".format(*weight),
                *(beside_eager(run["eager"]["us"], run["fused"]["us"]) for run in runs),
                f"{runs[0]['copy_us']:.1f}",
                f"{runs[-1]['eager']['host_us']:.0f} / {runs[-1]['fused']['host_us']:.0f}",
                str(sum(run["fused"]["differing"] for run in runs)),
            ]
        )
    headers = ["Weight", "1 row", "2 rows", "4 rows", "8 rows", "Streaming the weights", "Host"]
    return table([*headers, "Values that differ"], rows)


def ops_table() -> str:
    def cell(result: dict[str, Any] | None, values: int) -> str:
        if result is None:
            return ""
        share = result["differing"] / values
        percent = "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"
        return f"{result['us']:.1f}" + (f" ({percent})" if share else "")

    rows = [
        [
            f"`{row['op']}`",
            *(cell(row[label], row["values"]) for label in ("eager", "fused", "inductor", "liger")),
            f"{row['fused']['us'] / row['copy_us']:.2f}",
            f"{row['eager']['host_us']:.1f} / {row['fused']['host_us']:.1f}",
        ]
        for row in record("ops")["ops"]
    ]
    headers = ["Op", "Eager", "Fused", "Inductor", "Liger", "Fused ÷ copy", "Host: eager / fused"]
    return table(headers, rows)


def memory_table() -> str:
    rows = [
        [
            each["workload"],
            *(
                " / ".join(f"{size / 2**20:,.1f}" for size in each[calls].values())
                for calls in ("first", "later")
            ),
        ]
        for each in record("stability")["memory"]
    ]
    return table(["Workload", "First 1,000 calls", "Next 1,000"], rows)


def scaling_table() -> str:
    rows = []
    by_tokens = sorted(record("stability")["scaling"], key=lambda each: each["tokens"])
    for tokens, group in itertools.groupby(by_tokens, lambda each: each["tokens"]):
        ratios = [each["ratio"] for each in group]
        span = f"{min(ratios):.1f} to {max(ratios):.1f}"
        rows.append(["{:,} to {:,}".format(*tokens), str(len(ratios)), span])
    return table(["Tokens", "Ops", "Times as long"], rows)


def with_tables(page: str) -> str:
    models = (summary_table, census_table, pipeline_table, klein_table, foreign_table)
    models += (first_calls_table, language_table)
    graphs = (replay_table, overhead_table, graphs_table, decoding_table)
    for make in (*models, *graphs, linear_table, ops_table, memory_table, scaling_table):
        name = make.__name__.removesuffix("_table")
        page = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{make()}\n", page)
    return page


def draw_chart(path: Path) -> None:
    import matplotlib.pyplot as plt

    models = {name: x for each in census().values() for name, x in each.items() if "inductor" in x}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, axes = plt.subplots(figsize=(8, 8.5), layout="constrained")
    bars = (
        ("patched", "portable_fusions: eager's bits", "#0072b2", -0.2),
        ("inductor", "torch.compile: other bits", "#aaa", 0.2),
    )
    for label, name, color, shift in bars:
        places = [row + shift for row in range(len(models))]
        gains = [gain(each, label, "kernel_ms") for each in models.values()]
        drawn = axes.barh(places, gains, 0.4, color=color, label=name)
        axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=7)
    axes.set_yticks(range(len(models)), [*models], fontsize=9)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.06, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed relative to eager, by kernel time")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    for each in (PAGE, README):
        each.write_text(with_tables(each.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart(PAGE.with_suffix(".svg"))
