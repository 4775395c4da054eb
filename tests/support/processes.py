"""Running Python afresh, outside the simulation."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WITHOUT_TRITON = "import sys; sys.modules['triton'] = None\n"


def skip_unless_installed():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="portable_fusions"):
        pytest.skip("the package is not installed")


def python(*arguments, **variables):
    """The standard output of a Python process, which must succeed."""
    environment = {key: each for key, each in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
