"""Times first calls, patched and under Inductor: ``python -m benchmarks.first_calls OUT``.

Each has a new process. Its caches are empty, and then as that process has left them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.census import CONTENDERS
from benchmarks.zoo import ZOO, Builder
from portable_fusions.cli import common
from portable_fusions.cli.workloads import timing

MODELS = "flux2-klein-4b", "z-image", "t5-xxl", "qwen3-4b", "qwen3-30b-a3b", "modernbert-base"
LABELS = "patched", "inductor"


@torch.no_grad()
def work(options: argparse.Namespace) -> None:
    (name, label), where = options.worker, common.choose_device(options.device)
    channel, sys.stdout = sys.stdout, sys.stderr
    model, run = ZOO[name](Builder(str(where), tiny=options.tiny))
    print("ready", file=channel, flush=True)
    sys.stdin.readline()
    seconds, _ = timing.wall_seconds(where, lambda: (CONTENDERS[label](model), run()))
    setting = {"versions": common.versions(), "device": common.describe_device(where)}
    print(json.dumps([seconds, setting]), file=channel, flush=True)


def start(name: str, label: str, caches: str) -> subprocess.Popen[str]:
    kinds = "TRITON", "TORCHINDUCTOR"
    variables = {f"{each}_CACHE_DIR": os.path.join(caches, name, label, each) for each in kinds}
    command = sys.executable, "-m", "benchmarks.first_calls", *sys.argv[1:], "--worker", name, label
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | variables, **pipes)


def lead(options: argparse.Namespace, caches: str) -> None:
    record: dict[str, Any] = {"status": "passed", "models": {name: {} for name in options.models}}
    jobs, width = [(name, x) for name in options.models for x in LABELS], 2 * options.at_once
    for state in ("cold", "warm"):
        workers: Any = {job: start(*job, caches) for job in jobs}
        for each in workers.values():
            each.stdout.readline()
        for first in range(0, len(jobs), width):
            for job in jobs[first : first + width]:
                print(file=workers[job].stdin, flush=True)
            for name, label in jobs[first : first + width]:
                if not (line := workers[name, label].communicate()[0]):
                    sys.exit(f"the first call of {name} failed: {label}, {state}")
                seconds, setting = json.loads(line)
                record["models"][name].setdefault(label, {})[f"{state}_s"] = seconds
                record |= setting
    options.out.write_text(json.dumps(record, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_calls", description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON record to write")
    parser.add_argument("--models", nargs="+", choices=ZOO, default=MODELS, metavar="NAME")
    parser.add_argument("--at-once", type=common.whole_number(1), default=1, help="models (1)")
    parser.add_argument("--device", help="the first GPU by default")
    parser.add_argument("--tiny", action="store_true", help="at a size for a CPU")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options)
    else:
        with tempfile.TemporaryDirectory() as caches:
            lead(options, caches)


if __name__ == "__main__":
    main()
