"""The matrix, its workflows, the hardware cell's conditions, and the README's support table."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ci import hardware
from portable_fusions import cli
from portable_fusions.cli.workloads.presets import ALL_PRESETS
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
    ("vendor", "failing", "problem"),
    [
        ("rocm", None, None),
        ("xpu", None, "no xpu GPU"),
        ("rocm", "verify", "not passed: verify."),
        ("rocm", "sd1.5", "not passed: sd1.5."),
        ("rocm", "pytest", "not passed: random programs."),
        ("rocm", "bench", "not passed: bench."),
    ],
)
def test_the_hardware_command_writes_one_record(vendor, failing, problem, monkeypatch, tmp_path):
    def run(line, *, timeout, **options):
        if failing == "bench" in line:
            raise subprocess.TimeoutExpired(line, timeout)
        orders = ["everywhere", *(["only here"] if "sd1.5" in line else [])]
        status = "failed" if failing in line else "passed"
        document = {**RECORD, "status": status, "orders_found": orders}
        return SimpleNamespace(returncode=failing in line, stdout=json.dumps(document))

    (tmp_path / "rocm").mkdir()
    monkeypatch.setattr(hardware, "RECORDS", tmp_path)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(hardware.backends, "available", lambda: [SimpleNamespace(vendor="rocm")])
    monkeypatch.setattr(hardware.backends, "refusal", lambda gpu: None)
    outcome = hardware.main(vendor)
    assert outcome is None if problem is None else problem in outcome
    written = {str(path.relative_to(tmp_path)): path for path in tmp_path.rglob("*.json")}
    assert [*written] == ["rocm/records/amd-b-mi300x-torch-2.14.0-rocm7.2.json"] * (
        vendor == "rocm"
    )
    for record in (json.loads(path.read_text()) for path in written.values()):
        assert record["orders_found"] == ["everywhere", "only here"]
        assert [*record["parts"]] == ["random programs", *hardware.MODELS, "bench"]


def test_the_record_keeps_what_a_part_printed_in_place_of_json(monkeypatch, tmp_path):
    (tmp_path / "rocm").mkdir()
    crashed = SimpleNamespace(returncode=0, stdout="error: no such register")
    monkeypatch.setattr(hardware, "RECORDS", tmp_path)
    monkeypatch.setattr(subprocess, "run", lambda *line, **options: crashed)
    monkeypatch.setattr(hardware, "describe_device", lambda gpu: RECORD["device"])
    monkeypatch.setattr(hardware.backends, "available", lambda: [SimpleNamespace(vendor="rocm")])
    monkeypatch.setattr(hardware.backends, "refusal", lambda gpu: None)
    assert "not passed: verify" in hardware.main("rocm")
    [record] = (json.loads(path.read_text()) for path in tmp_path.rglob("*.json"))
    assert record["output"] == record["parts"]["bench"]["output"] == crashed.stdout


def test_the_hardware_commands_options_are_those_of_the_command_line():
    for name, options in hardware.MODELS.items():
        assert name in ALL_PRESETS
        assert cli._parser().parse_args(["compare", name, *options]).model == name
    assert cli._parser().parse_args(["bench", *hardware.BENCH]).rounds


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
