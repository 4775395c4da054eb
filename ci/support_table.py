"""``python -m ci.support_table`` rewrites the README's table from the registries and records."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch

from ci.targets import TARGETS
from portable_fusions import backends
from portable_fusions.backends.registry import Registry
from portable_fusions.cli.workloads.cases import CASES, Case
from portable_fusions.compiler import grouping, reductions
from portable_fusions.compiler.choosing import Choices
from portable_fusions.device import Device
from portable_fusions.runtime import planning, recording
from portable_fusions.runtime.handwritten import Append, Projections

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
TITLES = {"cuda": "NVIDIA (CUDA)", "rocm": "AMD (ROCm)", "xpu": "Intel (XPU)"}
NO_BACKEND = ("CPU, MPS, or no Triton", "None: all run eager", "", "Run on a CPU; MPS is simulated")


def _planned(case: Case, registry: Registry) -> tuple[bool, bool | None]:
    """Whether the case gets a kernel and, if it has a norm, whether that is all one launch."""
    if isinstance(case.fused, Append | Projections):  # written by hand, for every vendor
        return True, None
    tensors = case.example(lambda *shape: torch.ones(shape, dtype=torch.bfloat16), 2, 3072)
    program = recording.record(case.fused.function, tensors, case.numbers, torch.device("cpu"))
    stages = grouping.stages_of(program, Choices(registry))
    jobs = planning.jobs_of(stages)
    has_norm = any(step.name in reductions.BY_NAME for step in program.steps)
    return bool(jobs), len(stages) == len(jobs) == 1 if has_norm else None


def coverage(vendor: str) -> tuple[str, str]:
    """How many of the cases that ``bench`` runs have a kernel, and how many norms take one pass."""
    traits = {"architecture": TARGETS[vendor][0], "most_threads": 1024, "execution_units": 512}
    registry = backends.built_in(vendor, cast(Device, SimpleNamespace(vendor=vendor, **traits)))
    kernels, passes = zip(*(_planned(case, registry) for case in CASES), strict=True)
    norms = [each for each in passes if each is not None]
    return f"{sum(kernels)} of {len(kernels)}", f"{sum(norms)} of {len(norms)}"


def records(vendor: str) -> list[dict[str, Any]]:
    """Those of the vendor's own registry on its own GPUs."""
    found = []
    for path in sorted((ROOT / "backends" / vendor / "records").glob("*.json")):
        try:
            record = json.loads(path.read_bytes())
            device = record["device"]
            is_own = (
                record["checks"] and device["vendor"] == device.get("registry", vendor) == vendor
            )
        except (ValueError, LookupError, TypeError) as error:
            raise SystemExit(f"{path} is not the JSON of verify: {error!r}") from None
        if not is_own:
            raise SystemExit(f"{path} has no checks of the {vendor} registry on such a GPU")
        found.append(record)
    return found


def _as_text(words: str) -> str:
    return re.sub(r"[^\w .,+()-]|_", lambda match: f"&#{ord(match[0])};", words)


def _run(record: dict[str, Any]) -> str:
    checks = [check for check in record["checks"] if not check.get("skipped")]
    passed = sum(not check["fault"] for check in checks)
    where = f"{record['device']['name']}, torch {record['versions']['torch']}"
    return f"{_as_text(where)} ({passed} of {len(checks)} checks passed)"


def evidence(vendor: str) -> str:
    targets = ", ".join(sorted(TARGETS[vendor], key=lambda name: (len(name), name)))
    if runs := "; ".join(map(_run, records(vendor))):
        return f"**Run on hardware**: {runs}. Compiled for {targets}"
    return f"**Compiled and interpreted only**: {targets}"


def table() -> str:
    rows = [
        ("Backend", "Cases with a kernel", "Their norms in one pass", "Evidence"),
        ("---",) * 4,
        *((title, *coverage(vendor), evidence(vendor)) for vendor, title in TITLES.items()),
        NO_BACKEND,
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_table(readme: str) -> str:
    return re.sub(r"(<!-- support -->\n)(\|.*\n)*", lambda match: match[1] + table(), readme)


if __name__ == "__main__":
    README.write_text(with_table(README.read_text(encoding="utf-8")), encoding="utf-8")
