"""``python -m ci.support_table`` rewrites the README's table from the registries and records."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from ci.targets import TARGETS
from portable_fusions import backends
from portable_fusions.backends import ladders
from portable_fusions.device import Device
from portable_fusions.ops import OPS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
TITLES = {"cuda": "NVIDIA (CUDA)", "rocm": "AMD (ROCm)", "xpu": "Intel (XPU)"}
NO_BACKEND = ("CPU, MPS, or no Triton", "None: all run eager", "", "Run on a CPU; MPS is simulated")


def coverage(vendor: str) -> tuple[str, str]:
    """How many ops have a kernel, and how many of the norms have one that takes a single pass."""
    traits = {"architecture": TARGETS[vendor][0], "most_threads": 1024, "execution_units": 512}
    device = cast(Device, SimpleNamespace(vendor=vendor, **traits))
    built = ladders.build(backends.profile(vendor, device))
    norms = [op.name for op in OPS if op.statistics]
    in_one_pass = [n for n in norms if any(k.rung.endswith("one_pass") for k in built.get(n, ()))]
    return f"{len(built)} of {len(OPS)}", f"{len(in_one_pass)} of {len(norms)}"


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
        ("Backend", "Ops with a kernel", "Norms in one pass", "Evidence"),
        ("---",) * 4,
        *((title, *coverage(vendor), evidence(vendor)) for vendor, title in TITLES.items()),
        NO_BACKEND,
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_table(readme: str) -> str:
    return re.sub(r"(<!-- support -->\n)(\|.*\n)*", lambda match: match[1] + table(), readme)


if __name__ == "__main__":
    README.write_text(with_table(README.read_text(encoding="utf-8")), encoding="utf-8")
