"""Orders that no registry has, and that a search may find, compile too."""

import dataclasses

import pytest
import torch

from ci.native import building, expecting
from portable_fusions.kernels.orders import NormOrder, SumOrder


@pytest.mark.parametrize(
    ("name", "width", "helper"),
    [("llama_rms_norm", 64, "by_thread("), ("rms_norm", 3072, "sum_of_squares(")],
)
def test_waves_of_eight_lanes(name, width, helper, target):
    norms, sums = (NormOrder(1024, 8),), (SumOrder(256, 8),)
    registry = dataclasses.replace(building.registry(target), rms_norms=norms, sums=sums)
    [sample] = building.Request(target, name, torch.bfloat16, registry, width=width).samples()
    assert helper in str(sample.launch.source)
    assert expecting.threads(sample.build()) <= expecting.MOST_THREADS
