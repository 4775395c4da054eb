"""A plug-in's own kernel for a public op goes through the gate."""

import json
import sys
import textwrap

import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions import ops
from portable_fusions.backends import plugins
from portable_fusions.cli import info, main, verify
from portable_fusions.cli.workloads.cases import BY_NAME
from tests.support.checks import arguments, assert_fused, assert_identical, counts
from tests.support.processes import ROOT

EXAMPLE = (ROOT / "examples/plugin/my_kernels.py").read_text(encoding="utf-8")
OURS, THEIRS = "mul_add", "acme.gated_residual"


@pytest.fixture
def install(device, checks, tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "acme.py").write_text(source)
        metadata = tmp_path / "acme-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
        entry = f"[{plugins.KERNELS}]\n{devices.of(device).vendor} = acme:KERNELS\n"
        (metadata / "entry_points.txt").write_text(entry)
        monkeypatch.syspath_prepend(tmp_path)
        plugins.kernels_for.cache_clear()

    yield install
    sys.modules.pop("acme", None)
    plugins.kernels_for.cache_clear()


def defining(body):
    head = "import torch\nKEPT = {}\ndef kernel(x, gate, update):\n"
    return head + textwrap.indent(body, "    ") + "\nKERNELS = {'gated_residual': kernel}"


def test_the_example_serves_what_it_accepts(install, randn, capsys, monkeypatch):
    install(EXAMPLE)
    x, gate, update = (randn(8, 1024) for _ in range(3))
    assert_fused(pf.gated_residual, x, gate, update, kernel=THEIRS)
    assert_fused(pf.gated_residual, x, gate[:1], update, kernel=OURS)
    assert_fused(pf.gated_residual, x[0, :8], gate[0, :8], update[0, :8], kernel=OURS)
    monkeypatch.setattr(info, "CASES", [])
    main(["info", "--json"])
    [listed] = json.loads(capsys.readouterr().out)["plugins"]
    assert (listed["package"], listed["kernels"]) == ("acme", ["gated_residual"])


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("return (x.float() + gate.float() * update).to(x.dtype)", "differs from eager"),
        ("return x + gate * update + 0.0", "differs from eager"),  # which loses -0
        ("return (x + gate * update).nan_to_num()", "differs from eager"),
        ("return x.add_(gate * update).clone()", "writes to an input"),
        ("return x", "no new tensor"),
        ("return (x + gate * update).mT.contiguous().mT", "other strides"),
        ("return KEPT.setdefault(0, x.clone()).copy_(x + gate * update)", "the same memory"),
        ("return 1 / 0", "ZeroDivisionError"),
        ("return x.as_strided(x.shape, x.stride(), 0) + gate * update", "differs from eager"),
        (
            "KEPT['turn'] = turn = not KEPT.get('turn')\n"
            "return KEPT.setdefault(turn, x.clone()).copy_(x + gate * update)",
            "result of an earlier call",
        ),
    ],
)
def test_a_faulty_kernel_is_retired_before_it_meets_the_users_data(body, fault, install, randn):
    install(defining(body))
    args = [torch.ones_like(randn(8, 1024)) for _ in range(3)]
    with pytest.warns(RuntimeWarning, match=f"{THEIRS} is retired: .*{fault}"):
        assert_fused(pf.gated_residual, *args, kernel=OURS)
    assert_identical(args[0], args[1])
    assert_fused(pf.gated_residual, *(each[:4] for each in args), kernel=OURS)


def test_a_kernel_that_takes_one_batch_for_all_is_retired(install, randn):
    install(defining("return x + gate[:1] * update"))
    args = [randn(1, 128, 1024).repeat(2, 1, 1) for _ in range(3)]
    with pytest.warns(RuntimeWarning, match="is retired"):
        assert pf.explain(pf.gated_residual, *args).kernel == OURS


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("cause", ["declined", "is_on_default_stream", "is_capturing"])
def test_a_later_call_that_it_cannot_take_gets_the_librarys_own(cause, install, randn, monkeypatch):
    install(defining("return NotImplemented if KEPT else x + gate * update"))
    args = [randn(8, 1024) for _ in range(3)]
    assert_fused(pf.gated_residual, *args, kernel=THEIRS)
    if cause == "declined":
        sys.modules["acme"].KEPT[cause] = True
    else:
        monkeypatch.setattr(devices.Device, cause, lambda where: cause == "is_capturing")
    before = counts()
    assert_identical(pf.gated_residual(*args), args[0] + args[1] * args[2])
    assert [kernel for _, kernel, _ in counts() - before] == [OURS]


def test_an_empty_operand_is_not_probed(install, randn):
    install("KERNELS = {'linear_swiglu': print}")
    zeros = torch.zeros_like(randn(16, 64))
    assert_identical(pf.linear_swiglu(randn(16, 0), randn(64, 0), randn(64, 0)), zeros)


def test_verify_fails_on_a_retired_one(install, device, capsys, monkeypatch):
    install(defining("return x - gate * update"))
    only = {"CASES": [BY_NAME["gated_residual"]], "PRIMITIVES": [], "WIDTHS": (256,), "TOKENS": 3}
    for name, value in only.items():
        monkeypatch.setattr(verify, name, value)
    assert main(["verify", f"--device={device}", "--json"]) == 1
    assert f"{THEIRS} is retired" in json.loads(capsys.readouterr().out)["checks"][0]["fault"]


def test_each_layout_is_checked_and_a_fault_at_one_ends_them_all(install, randn):
    install(defining("return x + gate * update if len(x) < 9 else torch.addcmul(x, gate, update)"))
    few, many = ([randn(rows, 1024) for _ in range(3)] for rows in (8, 9))
    assert_fused(pf.gated_residual, *few, kernel=THEIRS)
    with pytest.warns(RuntimeWarning, match="is retired"):
        assert_fused(pf.gated_residual, *many, kernel=OURS)
    assert_fused(pf.gated_residual, *few, kernel=OURS)


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("op", ops.PUBLIC, ids=lambda op: op.__name__)
def test_every_op_takes_one(op, install, randn):
    name = op.__name__
    own = f"ops.PUBLIC[ops.{name}].fused.function"
    install(f"from portable_fusions import ops\nKERNELS = {{'{name}': {own}}}")
    others = {
        pf.linear_swiglu: [randn(8, 64), *randn(2, 64, 64)],
        pf.rms_norm_rope: [randn(1, 8, 4, 64), randn(64), *randn(2, 8, 64).float()],
    }
    args = others.get(op) or arguments(op, randn, 2, 4, 256)
    assert pf.explain(op, *args).kernel == f"acme.{name}"


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("raise OSError('no driver')", "raised OSError"),
        ("KERNELS = []", "not a dict"),
        ("KERNELS = {'swish': print}", "unknown key 'swish'"),
        ("KERNELS = {'swiglu': 3}", "must be a function"),
    ],
)
def test_a_broken_one_is_reported_and_skipped(source, problem, install, randn):
    install(source)
    with pytest.warns(RuntimeWarning, match=f"kernels of acme are skipped: .*{problem}"):
        assert_fused(pf.gated_residual, *randn(3, 8, 64), kernel=OURS)
