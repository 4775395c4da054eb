"""Kernels and views are planned once for each layout, and follow that plan afterwards."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from portable_fusions import compat
from portable_fusions.compat import launching
from portable_fusions.kernels import launcher
from portable_fusions.runtime import obstacles, planning
from portable_fusions.verify import gate
from tests.support import fusing, programs
from tests.support.checks import assert_identical, calls

pytestmark = pytest.mark.usefixtures("unprobed")


@pytest.fixture
def plans(monkeypatch):
    """Lists each request for a plan."""
    made, plan = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda request: made.append(request) or plan(request))
    return made


def checked(function, fullgraph=True):
    """Call it to hold the compiled function to the original. It returns the kernels that ran."""
    compiled = programs.compiled(function, fullgraph=fullgraph)
    return lambda *args: [kernel for kernel, _ in fusing.check(compiled, function, args)]


def heads(x):
    _, key, value = x[:, 1:].chunk(3, dim=-1)
    return key.unflatten(-1, (2, -1)).transpose(1, 2) * 2, value[None, :, -1] + 1, value[:, 1:]


def test_views_at_any_size_and_offset(plans, randn):
    check = checked(heads)
    for tokens in (4, 7, 5):
        for offset in (0, 1, 2):
            assert sorted(check(randn(3 + offset, tokens, 24)[offset:])) == ["add", "mul"]
    assert len(plans) == 3


def block(x, packed, modulation):
    scale, shift, gate = modulation[:, None].chunk(3, -1)
    update, a, b = packed.chunk(3, -1)
    x = x + gate * update
    normed = F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift
    return x, torch.cat([update, F.silu(a) * b], -1), normed


@pytest.mark.usefixtures("cuda_order")
def test_a_plan_takes_new_data_and_counts_its_kernels(plans, randn):
    check = checked(block)
    ran = [check(randn(2, n, 64), randn(2, n, 192), randn(2, 192)) for n in (5, 5, 9, 9, 3, 3)]
    assert ran == [ran[0]] * 6
    assert all(ran[0])
    assert 0 < len(ran[0]) <= 3
    assert len(plans) == 3


def residual(x, gate, update):
    return x[1:] + gate * update[:-1]


def test_inputs_that_shared_their_memory_when_it_was_planned(plans, randn):
    compiled, memory = programs.compiled(residual), randn(2, 4, 64)
    with calls() as made:
        for args in [(memory[0], randn(64), memory[1]), (randn(4, 64), randn(64), randn(4, 64))]:
            assert_identical(compiled(*args), residual(*args))
    assert ([kernel for kernel, _ in made], len(plans)) == (["mul_add"] * 2, 1)


def test_each_alignment_has_a_plan_of_its_own(plans, randn):
    check = checked(residual)
    for start, expected in [(1, 1), (0, 2), (1, 2), (8, 2)]:
        x = randn(300)[start : start + 256].view(4, 64)
        assert (check(x, randn(64), randn(4, 64)), len(plans)) == (["mul_add"], expected)


def test_a_plan_runs_eagers_reduction_on_each_calls_data(plans, randn, change_registry):
    change_registry(layer_norms=())
    check = checked(lambda x, s: F.layer_norm(x, (66,), eps=1e-6) * (1 + s) + s)
    for _ in range(3):
        assert check(randn(4, 66), randn(66)) == ["add_mul"]
    assert len(plans) == 1


def test_a_triton_that_differs_is_launched_in_the_ordinary_way(randn, monkeypatch):
    monkeypatch.setattr(launcher, "_binaries", {})
    monkeypatch.setattr(launching, "direct_call", None)
    check = checked(residual)
    for _ in range(3):
        assert check(randn(4, 64), randn(64), randn(4, 64)) == ["mul_add"]
    assert not any(each.is_direct for each in launcher._binaries.values())


def test_a_plan_does_not_outlive_its_verdicts(plans, randn, checks, monkeypatch):
    def mismatch(pairs, what):
        raise gate.Mismatch("differs")

    check, args = checked(residual), (randn(4, 64), randn(64), randn(4, 64))
    check(*args)
    obstacles.forget()
    assert (check(*args), len(plans)) == (["mul_add"], 2)
    monkeypatch.setattr(gate, "_verdicts", {})
    monkeypatch.setattr(gate, "compare", mismatch)
    obstacles.forget()
    with pytest.warns(RuntimeWarning, match="retired"):
        assert check(*args) == check(*args) == [None]


@pytest.mark.usefixtures("unsearched")
def test_a_long_run_of_kernels_holds_few_tensors_at_once(randn, change_registry, monkeypatch):
    def chain(x, gate):
        for _ in range(10):
            x = F.layer_norm(F.silu(x) * gate, (64,))
        return x

    def counting(*layout):
        def allocate(stock=allocator(*layout)):  # noqa: B008
            made.append(weakref.ref(tensor := stock()))
            alive.append(sum(each() is not None for each in made))
            return tensor

        return allocate

    allocator, made, alive = compat.allocator, [], []
    monkeypatch.setattr(compat, "allocator", counting)
    change_registry(layer_norms=())
    assert checked(chain)(randn(4, 64), randn(4, 64)) == ["silu_mul"] * 10
    assert max(alive) <= 2


def written_through(x):
    x[0][1:].add_(1)
    return x * 2


def base_changed_in_between(x):
    row = x[0]
    x.t_()
    return row[1:] * x[0][1:]


@pytest.mark.parametrize(
    "function",
    [written_through, base_changed_in_between, lambda x: x[0][1:], lambda x: x[0][1:].contiguous()],
)
@pytest.mark.parametrize("is_input", [False, True])
def test_a_view_that_is_written_or_returned_stays_a_true_view(function, is_input, randn):
    def whole(x):
        base = x if is_input else x * 2 + 1
        return base, function(base)

    check = checked(whole, fullgraph=not is_input)
    for _ in range(2):
        ran = check(randn(4, 4))
        assert is_input or any(ran) == (function is not base_changed_in_between)
