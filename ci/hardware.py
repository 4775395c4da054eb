"""``python -m ci.hardware VENDOR``: record ``verify`` on that vendor's GPU, then fuse a model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from portable_fusions import backends
from portable_fusions.backends.plugins import BUILT_IN
from portable_fusions.runtime import modes

RECORDS = Path(__file__).parents[1] / "backends"


def command(*arguments: str) -> dict[str, Any]:
    """A command's JSON, with the device's own registry and in the default mode."""
    variables = {
        k: v for k, v in os.environ.items() if k not in (backends.VARIABLE, modes.VARIABLE)
    }
    line = [sys.executable, "-m", "portable_fusions", *arguments, "--json"]
    done = subprocess.run(line, env=variables, stdout=subprocess.PIPE, text=True)
    if not done.stdout:
        raise SystemExit(f"portable-fusions {arguments[0]} ended with status {done.returncode}")
    return json.loads(done.stdout)  # type: ignore[no-any-return]


def save(record: dict[str, Any]) -> Path:
    device = record["device"]
    name = re.sub(
        r"[^a-z0-9.]+", "-", f"{device['name']} torch {record['versions']['torch']}".lower()
    )
    path = RECORDS / str(device["vendor"]) / "records" / f"{name.strip('-.')}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return path


def main(vendor: str) -> str | None:
    """What is wrong, or None."""
    gpu = next((each for each in backends.available() if each.vendor == vendor), None)
    if gpu is None:
        return f"no {vendor} GPU: check the driver, and install backends/{vendor}/requirements.txt"
    record = command("verify", f"--device={gpu}")
    if record["status"] == "no kernels":
        return f"nothing was verified: {record['device']['no_kernels_because']}"
    print(f"verify {record['status']}. Please send in {save(record)}")

    run = command("compare", "flux2-klein-4b", "--blocks=2", "--rounds=1", f"--device={gpu}")
    counts = run["report"]
    print(f"compare {run['status']}: {counts['fused']} fused calls, {counts['eager']} fallbacks")
    if run["status"] != "passed":
        return "the patched model's output differs from eager's, or is not finite"
    if not counts["fused"]:
        return "nothing was fused"
    return None if record["status"] == "passed" else "a kernel differs from eager: see the record"


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in BUILT_IN:
        sys.exit(f"usage: python -m ci.hardware {'|'.join(BUILT_IN)}")
    sys.exit(main(sys.argv[1]))
