import pytest
import torch

import portable_fusions as pf
from tests.support.checks import assert_identical, calls


def leaves(result):
    return result if isinstance(result, tuple) else (result,)


def copied(tensor):
    memory = tensor.as_strided(
        (tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0
    )
    return memory.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.fixture
def fused(device):
    """Holds a fused function to itself, inputs included, and returns its decision.

    It must take this many ``launches``, with no step left to eager unless ``leaves_out`` names it.
    """

    def check(function, *args, launches=1, leaves_out=None):
        fast = pf.fuse(function)
        given = [[copied(x) if torch.is_tensor(x) else x for x in args] for _ in range(3)]
        expected = leaves(function(*given[0]))
        fast(*given[1])
        with calls() as made:
            actual = leaves(fast(*given[2]))
        for ours, eagers in zip((*actual, *given[2]), (*expected, *given[0]), strict=True):
            if torch.is_tensor(eagers):
                assert_identical(ours, eagers)
        decision = pf.explain(fast, *args)
        assert sum(kernel is not None for kernel, _ in made) == launches, (made, decision)
        assert (leaves_out or "verified identical") in decision.reason
        return decision

    return check
