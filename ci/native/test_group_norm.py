"""GroupNorm's kernels compile in each of a vendor's orders, with no spills."""

import pytest
import torch

from ci.native import building, expecting, machine_code
from portable_fusions.compiler import group_norms
from portable_fusions.compiler.group_norms import GroupNorm


@pytest.mark.parametrize(
    ("positions", "dtype"), [(4096, torch.bfloat16), (9, torch.float16)], ids=str
)
def test_machine_code(positions, dtype, target):
    registry = building.registry(target)
    for order in registry.group_norms:
        shape, strides = (2, 6, positions), (6 * positions, positions, 1)
        norm = GroupNorm(order, shape, strides, dtype, 2, 1e-5, has_weight=True, has_bias=True)
        for launch in group_norms.launches(norm, registry.tuning, [(None, 0)] * 6):
            compiled = building.build(launch, target)
            assert not machine_code.read(compiled, target).spilled
            assert expecting.threads(compiled) <= expecting.MOST_THREADS
