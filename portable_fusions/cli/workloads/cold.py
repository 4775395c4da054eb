"""Times a contender's first call in a new process, with Triton's and Inductor's caches empty."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import tempfile

from portable_fusions.cli.common import UsageError
from portable_fusions.cli.workloads.timing import wall_seconds
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.runtime import modes


def first_call_seconds(job: Job, label: str, mode: str) -> float:
    program = f"from {__name__} import _child; _child()"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {
            "TRITON_CACHE_DIR": os.path.join(folder, "triton"),
            "TORCHINDUCTOR_CACHE_DIR": os.path.join(folder, "inductor"),
            modes.VARIABLE: mode,
        }
        done = subprocess.run(
            [sys.executable, "-c", program],
            input=json.dumps([dataclasses.asdict(job), label]),
            env={**os.environ, **settings},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"the first call of the {label} model failed: {last_line}")
    return float(done.stdout.split()[-1])


def _child() -> None:
    fields, label = json.load(sys.stdin)
    work = Workload(Job(**fields))
    print(wall_seconds(work.device, lambda: work.denoise(work.contender(label), steps=1))[0])
