"""``torch.compile(backend="portable_fusions")`` on a module of the user's own."""

import importlib.metadata

import pytest
import torch
import torch.nn.functional as F

from portable_fusions.rewrite.backend import compile_graph
from tests.support.checks import assert_identical, calls
from tests.support.processes import python


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(64, 128)

    def forward(self, x, gate):
        first, second = self.up(x).chunk(2, dim=-1)
        update = F.silu(first) * second
        if update.sum() > 1e30:  # breaks the graph
            return x
        return torch.cat([x, x + gate * update], dim=-1)


@pytest.fixture
def block(device, dtype):
    torch.compiler.reset()
    return Block().to(device, dtype)


def test_it_is_found_by_name_without_an_import():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="portable_fusions"):
        pytest.skip("the package is not installed")
    program = """
import sys, torch
function = lambda a, b: torch.nn.functional.silu(a) * b
args = torch.randn(2, 4, 8)
assert torch.equal(torch.compile(function, backend="portable_fusions")(*args), function(*args))
print(sys.modules["portable_fusions"].report())
"""
    assert "1 x swiglu: eager (no kernels for cpu" in python("-c", program)


def test_chains_are_fused_across_a_graph_break_and_at_any_length(block, randn):
    compiled = torch.compile(block, backend=compile_graph)
    for tokens in (5, 9, 3):
        args = randn(2, tokens, 64), randn(2, 1, 64)
        with torch.no_grad(), calls() as made:
            assert_identical(compiled(*args), block(*args))
        names = sorted(kernel.partition(".")[0] for kernel, _ in made)
        assert names == ["copy", "gated_residual", "packed_swiglu"]


def test_gradients_are_eagers(block, randn):
    args, gradients = (randn(2, 5, 64), randn(2, 1, 64)), []
    with calls() as made:
        for each in (block, torch.compile(block, backend=compile_graph)):
            gradients += torch.autograd.grad(each(*args).sum(), block.up.weight)
    assert_identical(*gradients)
    assert made == []


def test_a_tensor_subclass_is_left_to_its_own_code(block, randn):
    class Marked(torch.Tensor):
        pass

    def function(a, b):
        return F.silu(a) * b

    args = randn(4, 64).as_subclass(Marked), randn(4, 64)
    with calls() as made:
        result = torch.compile(function, backend=compile_graph)(*args)
    assert type(result) is Marked
    assert_identical(result, function(*args))
    assert made == [(None, "it uses a tensor subclass")]
