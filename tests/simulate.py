"""Runs a script with the CPU standing in for a GPU, graphs included.

    python -m tests.simulate SCRIPT [ARGS]

Kernels run in Triton's interpreter, and each is verified on its first call alone.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

from portable_fusions import backends, device
from portable_fusions.replay import traces
from portable_fusions.verify import timing
from tests.support import graphs, simulation


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulate", description=__doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("args", nargs=argparse.REMAINDER)
    script = parser.parse_args().script
    if not script.is_file():
        parser.error(f"no such script: {script}")

    torch.set_num_threads(1)
    simulation.install()
    patches = pytest.MonkeyPatch()
    patches.setattr(device, "GPU_TYPES", ())
    patches.setattr(backends, "_found", {device.of(torch.device("cpu")): simulation.registry()})
    patches.setattr(timing, "measure_speedup", lambda *contenders, **how: 2.0)
    patches.setattr(traces, "measure_gain", lambda *contenders: 2.0)
    simulation.attach(patches)
    simulation.skip_probes(patches)
    graphs.attach(patches)

    del sys.argv[0]
    sys.path.insert(0, os.fspath(script.resolve().parent))
    runpy.run_path(os.fspath(script), run_name="__main__")


if __name__ == "__main__":
    main()
