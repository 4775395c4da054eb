"""``python -m ci.hardware VENDOR``: try the library on that vendor's GPU, and write one record."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from portable_fusions import backends
from portable_fusions.backends.plugins import BUILT_IN
from portable_fusions.cli.common import describe_device, versions
from portable_fusions.runtime import modes

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "backends"
CHECKING_SECONDS, TIMING_SECONDS = 420, 150

# Between them they have each kind of norm, convolutions, and the products of decoding.
MODELS = {
    "flux2-klein-4b": ["--blocks=2", "--steps=2"],
    "sd1.5": ["--steps=2"],
    "qwen3-0.6b": ["--blocks=2", "--batches=1", "--tokens-out=8", "--no-cudnn"],
}
BENCH = ["--no-peers", "--rounds=5"]

Part = dict[str, Any]


def python(*arguments: str, seconds: float | None, **variables: str) -> Part:
    """Runs a module with the device's own registry and in the default mode."""
    kept = {k: v for k, v in os.environ.items() if k not in (backends.VARIABLE, modes.VARIABLE)}
    line = [sys.executable, "-m", *arguments]
    try:
        done = subprocess.run(
            line, cwd=ROOT, env=kept | variables, stdout=subprocess.PIPE, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return {"status": "unfinished", "error": f"it was stopped after {seconds} seconds"}
    if done.returncode:
        error = f"it ended with status {done.returncode}"
        return {"status": "failed", "error": error, "output": done.stdout}
    return {"status": "passed", "output": done.stdout}


def command(*arguments: str, seconds: float | None) -> Part:
    """Its JSON, or else what became of it."""
    ended = python("portable_fusions", *arguments, "--json", seconds=seconds)
    try:
        return dict(json.loads(ended["output"]))
    except (KeyError, ValueError):
        return ended if "error" in ended else ended | {"status": "failed", "error": "it is no JSON"}


def random_programs(vendor: str) -> Part:
    test = "tests/properties/test_random_programs.py"
    ended = python("pytest", test, "-q", "--tb=short", seconds=CHECKING_SECONDS, TEST_ON=vendor)
    return {"status": "passed"} if ended["status"] == "passed" else ended


def measure(vendor: str, device: str) -> Part:
    """The JSON of ``verify``, which is never cut short, with the other parts added."""
    start, on = time.monotonic(), f"--device={device}"
    with ThreadPoolExecutor(2 + len(MODELS)) as side_by_side:  # they mostly wait for compiles
        verified = side_by_side.submit(command, "verify", on, seconds=None)
        programs = side_by_side.submit(random_programs, vendor)
        models = {
            name: side_by_side.submit(
                command,
                "compare",
                name,
                *options,
                "--rounds=1",
                "--strict",
                on,
                seconds=CHECKING_SECONDS,
            )
            for name, options in MODELS.items()
        }
    parts = {
        "random programs": programs.result(),
        **{name: each.result() for name, each in models.items()},
        "bench": command("bench", *BENCH, on, seconds=TIMING_SECONDS),
    }
    record = verified.result()
    found = (each for part in (record, *parts.values()) for each in part.get("orders_found", ()))
    seconds = round(time.monotonic() - start)
    return record | {"orders_found": [*dict.fromkeys(found)], "parts": parts, "seconds": seconds}


def save(record: Part) -> Path:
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
    if refusal := backends.refusal(gpu):
        return f"nothing can be verified: {refusal}"
    record = measure(vendor, str(gpu))
    if "device" not in record:  # verify has crashed, and the other parts may tell why
        record |= {"device": describe_device(gpu), "versions": versions()}
    statuses = {name: x["status"] for name, x in {"verify": record, **record["parts"]}.items()}
    for name, status in statuses.items():
        print(f"{name}: {status}")
    print(f"{len(record['orders_found'])} orders were found. Please send in {save(record)}")
    failed = [name for name, status in statuses.items() if status != "passed"]
    return f"not passed: {', '.join(failed)}. The record has the details" if failed else None


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in BUILT_IN:
        sys.exit(f"usage: python -m ci.hardware {'|'.join(BUILT_IN)}")
    sys.exit(main(sys.argv[1]))
