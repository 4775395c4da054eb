"""Importing is light, and everything works without Triton."""

import pytest

from tests.support.processes import WITHOUT_TRITON, python


def test_import_loads_nothing_heavy_and_starts_no_device():
    program = """
import sys, torch
before = set(sys.modules)
import portable_fusions
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
assert not torch.cuda.is_initialized() and not torch.xpu.is_initialized()
"""
    assert python("-c", program).split() == ["portable_fusions"]


def test_ops_and_commands_work_without_triton():
    program = """
import torch, portable_fusions as pf
from portable_fusions import device
from portable_fusions.cli import main
x = torch.randn(4, 8, device=device.available()[0].handle)
assert torch.equal(pf.gated_residual(x, x, x), x + x * x)
assert main(["info"]) == main(["verify"]) == main(["compare", "flux2-tiny", "--rounds=1"]) == 0
assert main(["bench", "swiglu", "--tokens=2", "--width=8", "--rounds=1", "--no-peers"]) == 0
"""
    output = python("-c", WITHOUT_TRITON + program)
    assert "Triton is not installed" in output
    assert "nothing was fused" in output


@pytest.mark.parametrize(
    ("source", "expected"),
    [("raise OSError('bad library')", "bad library"), ("__version__ = '3.1.0'", "too old")],
)
def test_a_broken_or_old_triton_is_named(source, expected, tmp_path):
    (tmp_path / "triton.py").write_text(source)
    program = f"""
import sys, portable_fusions.backends
sys.path.insert(0, {str(tmp_path)!r})
print(portable_fusions.backends.triton_problem())
"""
    assert expected in python("-c", program)
