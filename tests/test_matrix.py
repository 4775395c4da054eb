"""The matrix, its workflows, the hardware cell's conditions, and the README's support table."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ci import hardware
from tests.support.processes import ROOT, python

RECORD = {
    "status": "passed",
    "versions": {"torch": "2.14.0+rocm7.2"},
    "device": {"vendor": "rocm", "registry": "rocm", "name": "../AMD | <b>MI300X"},
    "checks": [{"fault": None}, {"fault": "differs"}, {"fault": None, "skipped": "a rival"}],
}


def test_the_workflows_and_the_docs_name_every_cell():
    pytest.importorskip("nox")
    listing = json.loads(
        python("-m", "nox", "-f", "ci/noxfile.py", "--list", "--json", "-k", "not absent")
    )
    cells = {each["session"] for each in listing}
    matrix, by_hand = (
        set(
            re.search(rf"{key}: \[(.*)\]", (ROOT / ".github/workflows" / name).read_text())[
                1
            ].split(", ")
        )
        for key, name in [("cell", "matrix.yml"), ("options", "hardware.yml")]
    )
    local = {"interpreter-quick", "compile-quick", "campaign", "sanitizer"}
    assert cells == {*matrix, *(f"hardware-{vendor}" for vendor in by_hand), *local}
    assert cells <= set(re.findall("`(.*?)`", (ROOT / "docs/ci.md").read_text(encoding="utf-8")))


@pytest.mark.thorough
def test_the_suite_fails_without_the_vendors_gpu(monkeypatch):
    monkeypatch.setenv("TEST_ON", "a vendor")
    line = [sys.executable, "-m", "pytest", "--collect-only", "tests/test_layout.py"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "no such GPU" in done.stderr) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.parametrize(
    ("vendor", "verified", "compared", "fused", "problem"),
    [
        ("rocm", "passed", "passed", 9, None),
        ("xpu", "passed", "passed", 9, "no xpu GPU"),
        ("rocm", "passed", "passed", 0, "nothing was fused"),
        ("rocm", "passed", "failed", 9, "output differs"),
        ("rocm", "failed", "passed", 9, "a kernel differs"),
    ],
)
def test_the_hardware_cell(vendor, verified, compared, fused, problem, monkeypatch, tmp_path):
    documents = {
        "verify": {**RECORD, "status": verified},
        "compare": {"status": compared, "report": {"fused": fused, "eager": 0}},
    }
    (tmp_path / "rocm").mkdir()
    monkeypatch.setattr(hardware, "RECORDS", tmp_path)
    monkeypatch.setattr(hardware, "command", lambda name, *options: documents[name])
    monkeypatch.setattr(hardware.backends, "available", lambda: [SimpleNamespace(vendor="rocm")])
    outcome = hardware.main(vendor)
    assert outcome is None if problem is None else problem in outcome
    written = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.json")]
    assert written == ["rocm/records/amd-b-mi300x-torch-2.14.0-rocm7.2.json"] * (vendor == "rocm")


@pytest.fixture
def support_table():
    pytest.importorskip("triton")
    from ci import support_table

    return support_table


def test_the_readmes_table_is_that_of_the_registries_and_records(support_table):
    assert support_table.table() in support_table.README.read_text(encoding="utf-8")


def test_only_a_record_of_the_vendors_own_counts_as_hardware(support_table, monkeypatch, tmp_path):
    monkeypatch.setattr(support_table, "ROOT", tmp_path)
    assert support_table.evidence("rocm").startswith("**Compiled and interpreted only**")
    path = tmp_path / "backends/rocm/records/card.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(RECORD), encoding="utf-16")  # as PowerShell redirects it
    evidence = support_table.evidence("rocm")
    assert evidence.startswith("**Run on hardware**")
    assert "1 of 2 checks" in evidence
    assert not set("|<") & set(evidence)
    for wrong in [{**RECORD, "device": {"vendor": "cuda", "registry": "rocm"}}, [], {}]:
        path.write_text(json.dumps(wrong))
        with pytest.raises(SystemExit, match=r"card\.json"):
            support_table.evidence("rocm")
