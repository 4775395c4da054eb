"""Operands that lie across the result are read in tiles, and short rows share a program."""

import pytest
import torch.nn.functional as F

from portable_fusions.kernels import launcher
from tests.support.checks import DTYPES, thorough


@pytest.mark.parametrize("dtype", [DTYPES[0], *thorough(*DTYPES[1:])], ids=str)
def test_the_probes_pass_a_transposition(fused, randn):
    assert "in_tile" in fused(lambda x, y: x + y.mT, randn(2, 40, 72), randn(2, 72, 40)).source


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (33, 65), (64, 130), (17, 68)])
def test_each_element_of_a_ragged_tile_is_written(rows, columns, fused, randn):
    x, y = randn(rows, 3, columns), randn(3, columns, rows)
    assert "in_tile" in fused(lambda x, y: x.mul_(y.permute(2, 0, 1)), x, y).source


@pytest.mark.usefixtures("unprobed")
def test_another_length_is_the_same_kernel(fused, randn, monkeypatch):
    monkeypatch.setattr(launcher, "_binaries", {})
    for length in (24, 100, 37):
        fused(lambda x: x.mT.contiguous(), randn(2, 64, length))
    assert len({key[1] for key in launcher._binaries if "in_tile" in str(key[1])}) == 1


@pytest.mark.usefixtures("unprobed", "cuda_order")
def test_a_norm_of_transposed_rows_gets_them_dense(fused, randn):
    decision = fused(lambda x: F.layer_norm(x.mT * 2, (32,)) + 1, randn(32, 20), launches=2)
    assert decision.kernel == "mul, layer_norm_add"


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("width", [8, 64, 96, 256, *thorough(12, 128, 132, 192)])
def test_short_rows_of_layer_norm_have_eagers_bits(width, fused, randn):
    source = fused(lambda x: F.layer_norm(x, (width,)) * 3, randn(70, width)).source
    assert "tl.arange(0, 512)" not in source  # a step of all of eager's threads
