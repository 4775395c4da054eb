"""Times first calls, patched and under Inductor: ``python -m benchmarks.first_calls OUT``.

Each has a new process. Its caches are empty, and then as that process has left them.
"""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

from benchmarks import workers
from benchmarks.census import CONTENDERS
from benchmarks.zoo import ZOO, Builder
from portable_fusions.cli import common
from portable_fusions.cli.workloads import timing

MODELS = "flux2-klein-4b", "z-image", "t5-xxl", "qwen3-4b", "qwen3-30b-a3b", "modernbert-base"
LABELS = "patched", "inductor"
_MODULE = "benchmarks.first_calls"


def measure(options: argparse.Namespace, wait: Callable[[], None]) -> dict[str, Any]:
    (name, label), where = options.worker.split(":"), common.choose_device(options.device)
    model, run = ZOO[name](Builder(str(where), tiny=options.tiny))
    wait()
    return {"seconds": timing.wall_seconds(where, lambda: (CONTENDERS[label](model), run()))[0]}


def lead(options: argparse.Namespace, caches: str) -> None:
    record: dict[str, Any] = {"status": "passed", "models": {name: {} for name in options.models}}
    jobs, width = [(name, x) for name in options.models for x in LABELS], 2 * options.at_once
    for state in ("cold", "warm"):
        started: Any = {job: workers.start(_MODULE, ":".join(job), caches) for job in jobs}
        for each in started.values():
            each.stdout.readline()
        for first in range(0, len(jobs), width):
            for job in jobs[first : first + width]:
                workers.resume(started[job])
            for name, label in jobs[first : first + width]:
                if not (line := started[name, label].communicate()[0]):
                    sys.exit(f"the first call of {name} failed: {label}, {state}")
                found, setting = json.loads(line)
                record["models"][name].setdefault(label, {})[f"{state}_s"] = found["seconds"]
                record |= setting
    options.out.write_text(json.dumps(record, indent=1) + "\n")


def main() -> None:
    parser = workers.parser_of(_MODULE, __doc__)
    parser.add_argument("--models", nargs="+", choices=ZOO, default=MODELS, metavar="NAME")
    parser.add_argument("--at-once", type=common.whole_number(1), default=1, help="models (1)")
    workers.run(parser.parse_args(), lead, measure)


if __name__ == "__main__":
    main()
