"""Private torch calls and their public fallbacks give the same answers."""

import sys

import pytest
import torch

import portable_fusions as pf
from portable_fusions import compat
from portable_fusions.compat import namespaces
from tests.support.checks import OPS, arguments, assert_fused


@pytest.fixture(params=["private", "public"], autouse=True)
def api(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(compat, "_find", lambda path, default=None: default)
        monkeypatch.setattr(compat, "_tensor_guard", None)


UNLIKE = {
    "shape": lambda x: x[:, :1],
    "rank": lambda x: x[0],
    "strides": lambda x: x.mT.contiguous().mT,
    "stride of a single row": lambda x: x.as_strided(x.shape, (1, 3, 1)),
    "dtype": lambda x: x.half(),
    "device": lambda x: x.to("meta"),
    "requires_grad": lambda x: x.clone().requires_grad_(),
    "type": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "negation": torch._neg_view,
    "layout": lambda x: x.to_sparse(),
    "no tensor": lambda x: 1.0,
}


@pytest.mark.parametrize("change", UNLIKE)
def test_likeness_sees_every_difference_but_the_data(change, randn):
    is_alike = compat.likeness(randn(1, 2, 3))
    assert is_alike(randn(1, 2, 3))
    assert not is_alike(UNLIKE[change](randn(1, 2, 3)))


@pytest.mark.parametrize("version", [None, len])
def test_dict_versions_that_miss_a_write_are_not_used(version, monkeypatch):
    monkeypatch.setattr(namespaces, "_dict_version", version)
    assert not namespaces._has_dict_versions()


def test_likeness_sees_autocast(device, randn):
    is_alike = compat.likeness(randn(2, 3))
    with torch.autocast(device.type, torch.bfloat16):
        assert not is_alike(randn(2, 3))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.usefixtures("unprobed")
def test_ops_are_fused_and_inference_mode_marks_their_results(op, randn):
    args = arguments(op, randn, 2, 512)
    for _ in range(2):
        assert_fused(op, *args)
    with torch.inference_mode(), pf.mode("auto", strict=True):
        assert op(*args).is_inference()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="every dict's writes count there")
def test_a_fused_call_leaves_the_count_of_writes_alone(randn):
    fused, x = pf.fuse(lambda x, scale: x * scale + 1), randn(2, 64)
    for _ in range(3):
        fused(x, scale=2)
    before = namespaces.writes()
    fused(x, scale=2)
    assert namespaces.writes() == before


def test_the_count_of_writes_misses_none():
    watched = {"key": 0}
    namespaces.version_of(watched)
    for write in (lambda: watched.update(key=1), lambda: watched.pop("key"), watched.clear):
        watched["other"] = 0
        before = namespaces.writes()
        write()
        namespaces.excuse({}), namespaces.excuse(watched)
        assert namespaces.writes() != before
