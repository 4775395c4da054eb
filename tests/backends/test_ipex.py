"""IPEX is reported from its metadata and never imported. If the user imports it, eager is new."""

import json
import os
import sys
import types

import pytest
import torch

import portable_fusions as pf
from portable_fusions import compat
from portable_fusions.backends import ipex
from portable_fusions.verify import gate
from tests.support.checks import assert_fused
from tests.support.overrides import compiled_kernel
from tests.support.processes import python

MATCHING = "{}.{}.10+xpu".format(*compat.RELEASE)


@pytest.mark.parametrize(("version", "fits"), [(MATCHING, True), ("2.6.0", False)])
def test_info_reads_the_metadata_alone(version, fits, tmp_path):
    (tmp_path / f"{ipex.MODULE}.py").write_text("import os; os._exit(127)")
    metadata = tmp_path / f"{ipex.MODULE}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {ipex.MODULE}\nVersion: {version}\n")
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from portable_fusions.cli import main
main(["info", "--device=cpu", "--json"]), print("---"), main(["info", "--device=cpu"])
"""
    document, _, text = python("-c", program).partition("\n---\n")
    found = json.loads(document)["ipex"]
    assert (found["version"], found["fits_torch"], found["imported"]) == (version, fits, False)
    assert ("needs torch 2.6" in text) != fits
    assert "no longer needs it" in text


def test_importing_it_voids_earlier_verdicts_and_plans(checks, monkeypatch, randn):
    monkeypatch.delitem(sys.modules, ipex.MODULE, raising=False)
    args = randn(3, 64), randn(3, 64)
    for _ in range(3):  # the last finds its plan at once
        assert_fused(pf.swiglu, *args)
    count = len(checks)

    monkeypatch.setitem(sys.modules, ipex.MODULE, types.ModuleType(ipex.MODULE))
    assert_fused(pf.swiglu, *args)
    assert checks[count:] == checks[:count]


def test_a_kernel_that_it_replaces_is_what_ours_are_held_to(checks, monkeypatch, randn):
    monkeypatch.delitem(sys.modules, ipex.MODULE, raising=False)
    args = randn(3, 64), randn(3, 64)
    before = pf.swiglu(*args)
    monkeypatch.setitem(sys.modules, ipex.MODULE, types.ModuleType(ipex.MODULE))
    with compiled_kernel("silu", lambda x: x * x.sigmoid(), args[0].device):  # rounds twice
        assert_fused(pf.swiglu, *args)
        assert not torch.equal(pf.swiglu(*args), before)


@pytest.mark.skipif(not os.environ.get("TEST_WITH_IPEX"), reason="needs the real one")
def test_the_real_one_is_reported_and_its_eager_is_what_kernels_are_held_to(checks, randn):
    assert (ipex.describe()["fits_torch"], ipex.describe()["imported"]) == (True, True)
    assert_fused(pf.layer_norm_modulate, *randn(3, 4, 512))
    assert {kernels[-1] for *_, kernels in gate._verdicts} == {True}
