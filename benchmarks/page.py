"""Redraws the tables and the chart of docs/performance.md from the records. Needs matplotlib."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"
KLEIN = ("flux2-klein-4b-1024", "flux2-klein-4b-512")
OTHERS = ("flux2-dev", "flux1-dev", "sd3.5-large", "qwen-image", "wan2.1-14b")
CONTENDERS = ("eager", "patched", "inductor")


def record(name: str) -> dict[str, Any]:
    return json.loads((ROOT / "benchmarks" / "records" / f"{name}.json").read_text())


def table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headers, *rows)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]])


def speedup(run: dict[str, Any], label: str) -> float:
    return run["eager"]["step_ms"] / run[label]["step_ms"]


def klein_table() -> str:
    rows = [
        [
            f"{run['size']}²",
            label,
            f"{run[label]['step_ms']:.1f}",
            f"{speedup(run, label):.2f}",
            f"{run[label]['differing_share']:.0%}",
            f"{run[label]['other_kernel_ms']:.2f}",
            f"{run[label]['peak_bytes'] / 2**20:,.0f}",
            f"{run[label]['first_call_s']:.1f}" if run["cold"] else "",
        ]
        for run in map(record, KLEIN)
        for label in CONTENDERS
    ]
    headers = ["Size", "Model", "Step, ms", "Speed-up", "Outputs that differ", "Other kernels, ms"]
    return table([*headers, "Peak memory, MiB", "Cold first call, s"], rows)


def others_table() -> str:
    rows = []
    for run in map(record, OTHERS):
        chains = (", ".join(block["largest_unfused"]) for block in run["report"]["blocks"])
        rows.append(
            [
                f"`{run['model']}`",
                f"{run['eager']['step_ms']:.1f}",
                *(
                    f"{speedup(run, label):.2f} ({run[label]['differing_share']:.0%})"
                    for label in CONTENDERS[1:]
                ),
                " / ".join(f"{run[label]['other_kernel_ms']:.1f}" for label in CONTENDERS),
                "; ".join(f"`{chain}`" for chain in dict.fromkeys(chains) if chain),
            ]
        )
    headers = ["Preset", "Eager, ms", "Patched", "Inductor", "Other kernels, ms"]
    return table([*headers, "Largest chain left, by kind of block"], rows)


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


def with_tables(page: str) -> str:
    for name, make in (("klein", klein_table), ("others", others_table), ("ops", ops_table)):
        page = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{make()}\n", page)
    return page


def draw_chart(path: Path) -> None:
    import matplotlib.pyplot as plt

    runs = [record(name) for name in (*KLEIN, *OTHERS)]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    bars = (("patched", "portable_fusions", "#0072b2", -0.2), ("inductor", "Inductor", "#aaa", 0.2))
    for label, name, color, shift in bars:
        places = [row + shift for row in range(len(runs))]
        drawn = axes.barh(places, [speedup(r, label) for r in runs], 0.38, color=color, label=name)
        notes = [f"{speedup(r, label):.2f}, {r[label]['differing_share']:.0%} differ" for r in runs]
        axes.bar_label(drawn, notes, padding=3, fontsize=8)
    axes.set_yticks(range(len(runs)), [f"{run['model']}, {run['size']}²" for run in runs])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed relative to eager, {runs[0]['device']['name']}")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart(PAGE.with_suffix(".svg"))
