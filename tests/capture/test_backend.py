"""``torch.compile(backend="portable_fusions")`` on a module of the user's own."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import portable_fusions as pf
from portable_fusions.capture import graphs, stretches
from portable_fusions.capture.backend import compile_graph
from portable_fusions.capture.graphs import Compiled
from portable_fusions.kernels.launcher import Binary
from tests.support import programs
from tests.support.checks import assert_identical, calls
from tests.support.processes import python, skip_unless_installed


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
    skip_unless_installed()
    program = """
import sys, torch
function = lambda a, b: torch.nn.functional.silu(a) * b
args = torch.randn(2, 4, 8)
assert torch.equal(torch.compile(function, backend="portable_fusions")(*args), function(*args))
print(sys.modules["portable_fusions"].report())
"""
    assert "1 x a compiled graph: eager (no kernels for cpu" in python("-c", program)


def test_chains_are_fused_across_a_graph_break_and_at_any_length(block, randn):
    compiled = torch.compile(block, backend=compile_graph)
    for tokens in (5, 9, 3):
        args = randn(2, tokens, 64), randn(2, 1, 64)
        with torch.no_grad(), calls() as made:
            assert_identical(compiled(*args), block(*args))
        assert sorted(kernel for kernel, _ in made) == ["mul_add", "silu_mul", "sum_gt"]


def test_a_call_site_follows_alignment_and_the_mode(randn):
    torch.compiler.reset()
    compiled, memory = torch.compile(joined, backend=compile_graph), randn(600)
    for mode, start in [("auto", 0), ("auto", 8), ("auto", 1), ("off", 0), ("auto", 16)]:
        args = memory[start : start + 256].view(4, 64), randn(4, 64)
        with pf.mode(mode), calls() as made:
            assert_identical(compiled(*args), joined(*args))
        assert [bool(kernel) for kernel, _ in made] == [mode != "off"]


def test_gradients_are_eagers(block, randn):
    args, gradients = (randn(2, 5, 64), randn(2, 1, 64)), []
    with calls() as made:
        for each in (block, torch.compile(block, backend=compile_graph)):
            gradients += torch.autograd.grad(each(*args).sum(), block.up.weight)
    assert_identical(*gradients)
    assert all(not kernel and "gradients are needed" in why for kernel, why in made)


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
    assert {kernel for kernel, _ in made} == {None}


def joined(a, b):
    return torch.cat([F.silu(a) * b, b])


def reshaped_later(a, b):
    b = b + 1
    result = joined(a, b)
    b.t_()
    return result + b.sum()


def tangent(a, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(a, b)[1:][:, 2:] * 2).tangent


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a, b: torch.vmap(joined)(a, b), "`with` block"),
        (tangent, "`with` block"),
        (reshaped_later, "shape in place"),
    ],
)
def test_a_graph_whose_trace_would_mislead_runs_as_it_is(function, why, randn):
    args, compiled = (randn(4, 8), randn(4, 8)), torch.compile(function, backend=compile_graph)
    with calls() as made:
        for _ in range(2):
            assert_identical(compiled(*args), function(*args))
    assert {kernel for kernel, _ in made} == {None}
    assert any(why in reason for _, reason in made)


def test_a_compiler_that_fails_leaves_the_original_graph(randn, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(stretches, "gathered", mock.Mock(side_effect=KeyError("a size")))
    args = randn(4, 8), randn(4, 8)
    with calls() as made:
        assert_identical(torch.compile(joined, backend=compile_graph)(*args), joined(*args))
    assert made == [(None, "compiling failed (KeyError: 'a size')")]


def test_the_kernels_compiled_ahead_are_those_that_run(randn, unprobed, monkeypatch):
    def function(x, gate):
        x = x + gate * x
        return x, joined(x, F.layer_norm(x, (64,)) * (1 + gate) + gate)

    def compile_ahead(compiled, stock=Compiled.compile_ahead):
        with monkeypatch.context() as patched:
            patched.setattr(Binary, "compile_ahead", lambda binary: ahead.add(binary))
            stock(compiled)

    ahead, started, start_of, args = set(), set(), Binary.start_of, (randn(4, 64), randn(64))
    programs.compiled(function)(*args)  # which settles each spelling
    monkeypatch.setattr(Binary, "start_of", lambda *a: started.add(a[0]) or start_of(*a))
    monkeypatch.setattr(Compiled, "compile_ahead", compile_ahead)
    programs.compiled(function)(*args)
    assert ahead == started != set()


def test_without_room_to_compile_ahead_the_call_is_still_fused(randn, unprobed, monkeypatch):
    monkeypatch.setattr(graphs, "_blank", full := mock.Mock(side_effect=torch.OutOfMemoryError))
    args = randn(4, 8), randn(4, 8)
    with calls() as made:
        assert_identical(programs.compiled(joined)(*args), joined(*args))
    assert full.called
    assert [bool(kernel) for kernel, _ in made] == [True]
