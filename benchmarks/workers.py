"""A benchmark's processes. Each prepares, says that it is ready, and is told when to measure."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from portable_fusions.cli import common

Work = Callable[[argparse.Namespace, Callable[[], None]], dict[str, Any]]


def start(module: str, job: str, caches: str, **variables: str) -> subprocess.Popen[str]:
    """With this command's arguments. Triton's and Inductor's caches are in that folder."""
    for each in ("TRITON", "TORCHINDUCTOR"):
        variables[f"{each}_CACHE_DIR"] = os.path.join(caches, job.replace(":", "-"), each)
    command = sys.executable, "-m", module, *sys.argv[1:], f"--worker={job}"
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | variables, **pipes)


def resume(worker: Any) -> Any:
    """Ends its wait. Returns what its next line is read from."""
    print(file=worker.stdin, flush=True)
    return worker.stdout


def parser_of(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("out", type=Path, help="the JSON record to write")
    parser.add_argument("--device", help="the first GPU by default")
    parser.add_argument("--tiny", action="store_true", help="at a size for a CPU, to try it")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    return parser


def run(
    options: argparse.Namespace, lead: Callable[[argparse.Namespace, str], None], work: Work
) -> None:
    """A worker prints what ``work(options, wait)`` has found, and ends when its input does."""
    if not options.worker:
        with tempfile.TemporaryDirectory() as caches:
            return lead(options, caches)
    channel, sys.stdout = sys.stdout, sys.stderr

    def wait() -> None:
        print("ready", file=channel, flush=True)
        sys.stdin.readline()

    with torch.no_grad():
        found = work(options, wait)
    where = common.choose_device(options.device)
    where.release_cached_memory()
    setting = {"versions": common.versions(), "device": common.describe_device(where)}
    print(json.dumps([found, setting]), file=channel, flush=True)
    sys.stdin.readline()  # a process that ends would hold up the launches of the next
