"""A chain of views is run once for each layout of its base, and recalled after that."""

import pytest
import torch

from portable_fusions import compat
from portable_fusions.rewrite import views
from portable_fusions.rewrite.backend import compile_graph
from tests.support.checks import assert_identical


def heads(x):
    _, key, value = x[:, 1:].chunk(3, dim=-1)
    return key.unflatten(-1, (2, -1)).transpose(1, 2) * 2, value[None, :, -1] + 1


@pytest.fixture(params=["private", "public"])
def recalled(request, monkeypatch):
    torch.compiler.reset()
    made = []
    view = compat.untracked_view if request.param == "private" else compat._view_publicly
    monkeypatch.setattr(views, "untracked_view", lambda *args: made.append(args) or view(*args))
    return made


def test_at_any_size_and_offset(recalled):
    compiled = torch.compile(heads, backend=compile_graph, fullgraph=True)
    for tokens in (4, 7, 5):
        for offset in (0, 1, 2):
            x = torch.randn(3 + offset, tokens, 12)[offset:]
            for pair in zip(compiled(x), heads(x), strict=True):
                assert_identical(*pair)
    assert len(recalled) == 3 * 2 * 2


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
def test_a_view_that_is_written_or_returned_stays_a_true_view(function, recalled):
    compiled = torch.compile(lambda x: function(x + 0), backend=compile_graph, fullgraph=True)
    for _ in range(2):
        x = torch.randn(4, 4)
        assert_identical(compiled(x), function(x + 0))
    assert recalled == []
