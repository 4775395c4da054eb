"""Running Python afresh, outside the simulation."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
WITHOUT_TRITON = "import sys; sys.modules['triton'] = None\n"


def python(*arguments, **variables):
    """The standard output of a Python process, which must succeed."""
    environment = {**os.environ, **variables}
    environment.pop("TRITON_INTERPRET", None)
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
