"""Fused ops and views run step by step once for each layout, and from a recording after that."""

import pytest
import torch
import torch.nn.functional as F

from portable_fusions import compat, dispatch
from portable_fusions.kernels.launcher import Runner
from portable_fusions.rewrite import recording
from portable_fusions.rewrite.backend import compile_graph
from tests.support.checks import assert_identical, calls

pytestmark = pytest.mark.usefixtures("unprobed")


@pytest.fixture
def replays(monkeypatch):
    torch.compiler.reset()
    made, replay = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda *a: made.append(a[0]) or replay(*a))
    return made


def checked(function):
    """Call it to hold the rewritten function to the original. It returns the kernels that ran."""
    compiled = torch.compile(function, backend=compile_graph, fullgraph=True)

    def check(*args):
        with calls() as made:
            results = compiled(*args)
        for pair in zip(results, function(*args), strict=True):
            assert_identical(*pair)
        return [kernel for kernel, _ in made]

    return check


def heads(x):
    _, key, value = x[:, 1:].chunk(3, dim=-1)
    return key.unflatten(-1, (2, -1)).transpose(1, 2) * 2, value[None, :, -1] + 1


@pytest.mark.parametrize("view", [compat.untracked_view, compat._view_publicly])
def test_views_at_any_size_and_offset(view, replays, monkeypatch):
    monkeypatch.setattr(recording, "untracked_view", view)
    check = checked(heads)
    for tokens in (4, 7, 5):
        for offset in (0, 1, 2):
            check(torch.randn(3 + offset, tokens, 12)[offset:])
    assert len(replays) == 3 * 2 * 2


def block(x, packed, modulation):
    scale, shift, gate = modulation[:, None].chunk(3, -1)
    update, a, b = packed.chunk(3, -1)
    x = x + gate * update
    normed = F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift
    return x, torch.cat([update, F.silu(a) * b], -1), normed


def test_a_replay_takes_new_data_and_counts_its_kernels(replays, randn):
    check = checked(block)
    ran = [check(randn(2, n, 64), randn(2, n, 192), randn(2, 192)) for n in (5, 5, 9, 9, 3, 3)]
    assert ran == [ran[0]] * 6
    assert [bool(kernel) for kernel in ran[0]] == [True] * 3
    assert sum(len(each.launches) for each in replays) == 3 * 3


def residual(x, gate, update):
    return (x[1:] + gate * update[:-1],)


def test_inputs_that_shared_their_memory_when_it_was_recorded(replays, randn):
    check, memory = checked(residual), randn(2, 4, 64)
    check(memory[0], randn(64), memory[1])
    check(randn(4, 64), randn(64), randn(4, 64))
    assert len(replays) == 1


def test_a_misaligned_input_is_neither_replayed_nor_recorded(replays, randn):
    check = checked(residual)
    for start, expected in [(1, 0), (0, 0), (1, 0), (8, 1)]:
        assert all(check(randn(300)[start : start + 256].view(4, 64), randn(64), randn(4, 64)))
        assert len(replays) == expected


def test_two_passes_are_never_replayed(replays, randn):
    check = checked(lambda x, s: (F.layer_norm(x, (66,), eps=1e-6) * (1 + s) + s,))
    for _ in range(3):
        assert check(randn(4, 66), randn(66)) == ["layer_norm_modulate.two_pass"]
    assert replays == []


def test_nor_is_a_triton_that_differs(replays, randn, monkeypatch):
    monkeypatch.setattr(Runner, "_compile", lambda *arguments: None)
    check = checked(residual)
    for _ in range(3):
        assert check(randn(4, 64), randn(64), randn(4, 64)) == ["gated_residual"]
    assert replays == []


def test_a_recording_goes_with_its_plans(replays, randn, use_ladders):
    check, args = checked(residual), (randn(4, 64), randn(64), randn(4, 64))
    check(*args)
    dispatch.forget()
    assert (check(*args), replays) == (["gated_residual"], [])
    use_ladders()
    assert check(*args) == check(*args) == [None]


def test_a_long_run_of_fused_ops_holds_few_tensors_at_once(replays, randn):
    def chain(x, gate):
        for _ in range(10):
            x = F.silu(x) * gate
        return (x,)

    check = checked(chain)
    for _ in range(2):
        check(randn(4, 64), randn(4, 64))
    assert [len(each.allocators) for each in replays] == [4, 4, 2]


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
def test_a_view_that_is_written_or_returned_stays_a_true_view(function, replays):
    check = checked(lambda x: (function(x + 0),))
    for _ in range(2):
        check(torch.randn(4, 4))
    assert replays == []
