"""A length between two that have plans gets one without the compiler."""

import random

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions.runtime import planning
from tests.support import fusing

pytestmark = pytest.mark.usefixtures("unprobed", "cuda_order")


@pytest.fixture
def planned(monkeypatch):
    """Lists each request that goes through the compiler."""
    made, stock = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda request: made.append(request) or stock(request))
    return made


def norm(x, text):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * text[0, 0]


def heads(x, text):
    q, k = (each.unflatten(-1, (2, 32)).transpose(1, 2) for each in (x, x * 2))
    return tuple(torch.cat([-y[..., 16:], y[..., :16]], -1) + y for y in (q, k))


def joined(x, text):
    both = torch.cat([text, F.silu(x)], 1)
    return both, both[:, 5:].mT, both


def written(x, text):
    x[:, 1:] *= text[:, :1]
    return x + 1


def stream(function, lengths, randn, rows=2):
    fast = pf.fuse(function)
    for length in lengths:
        made = fusing.check(fast, function, (randn(rows, length, 64), randn(rows, 5, 64)))
    assert made
    assert all(kernel for kernel, _ in made)


@pytest.mark.parametrize("function", [norm, heads, joined, written])
def test_lengths_between_three_others_are_not_compiled(function, planned, randn):
    stream(function, [20, 21, 17, 60, 33, *range(18, 60, 5)], randn)
    assert len(planned) == 3


IRREGULAR = {
    "a remainder": lambda x, text: x[:, : x.shape[1] - x.shape[1] % 4] * 2 + 1,
    "halves": lambda x, text: x.chunk(2, 1)[0] * 2 + 1,
    "a clipped slice": lambda x, text: x[:, :30] * 2 + 1,
    "a step": lambda x, text: x[:, ::4] * 2 + 1,
    "a roll": lambda x, text: x.roll(30, 1) * 2 + 1,
    "a length as a number": lambda x, text: x * x.shape[1] + 1,
    "a square": lambda x, text: x[:, :, None, :8] * x[:, None, :, :8] + 1,
    "a last axis": lambda x, text: (x * 2).mT.contiguous() + 1,
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_lengths_that_only_seem_to_lie_on_a_line(name, randn):
    stream(IRREGULAR[name], [20, 24, 16, 64, 48, 32, 27, 41, 18, 33], randn)


def erased(x, text):
    y = x * 2
    y[:, text.shape[1]] = 0
    return y[:, 30] + 1


def written_twice(x, text):
    x[:, text.shape[1] : text.shape[1] + 1] *= 2
    x[:, 30:31] += 1
    return x


def picked(x, text):
    ones = x[:, :1].expand(-1, text.shape[1], -1)
    return torch.cat([ones, x[:, 1:2], x[:, :1].expand(-1, 40, -1)], 1).sin()[:, 30] + 1


def flagged(x, text):
    return torch.where(torch.full_like(x, text.shape[1] - 30, dtype=torch.bool), x, -x) * 2


@pytest.mark.parametrize("function", [erased, written_twice, picked, flagged])
def test_what_happens_at_one_length_between_is_not_missed(function, randn):
    fast = pf.fuse(function)
    for length in 10, 11, 12, 13, 14, 60, 20, 30:
        fusing.check(fast, function, (randn(2, 80, 64), randn(2, length, 64)))


@pytest.mark.parametrize("dtype", [torch.float32])
def test_a_norm_follows_the_alignment_of_memory_that_only_eager_has(randn):
    def function(x, extra):
        both = torch.cat([extra, (x * 1.1).flatten()])
        return F.layer_norm(both[len(extra) :].view(7, 256), (256,))

    fast = pf.fuse(function)
    for length in 12, 16, 48, 64, 80, 53:
        fusing.check(fast, function, (randn(7, 256), randn(length)))


def test_a_sum_keeps_its_order_for_few_rows(randn):
    def function(x, text):
        return (x.float().repeat(1, 1, 16) * 1.1).sum(-1)

    stream(function, [3, 4, 2, 40, 20, 30, 5, 9, 17, 25], randn, rows=1)


@pytest.mark.thorough
def test_two_sizes_that_vary_apart(randn):
    fast, draw = pf.fuse(joined), random.Random(0)
    for _ in range(60):
        rows, length = draw.choice([2, 3, 5]), draw.randrange(2, 40)
        fusing.check(fast, joined, (randn(rows, length, 64), randn(rows, draw.choice([5, 9]), 64)))
