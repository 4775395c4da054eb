"""Holds the README and the docs to the code.

Each block fenced as ``python`` is run, with small checkpoints for the real ones. One fenced as
``py`` is only shown.
"""

import re

import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli.workloads import assembling, loading
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.regions import reasons
from tests.support import graphs
from tests.support.checks import calls
from tests.support.processes import ROOT, skip_unless_installed

TEXTS = {
    page: page.read_text(encoding="utf-8")
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
ARCHITECTURE = TEXTS[ROOT / "docs/architecture.md"]


def fenced(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


PAGES = {page.name: fenced(text, "python") for page, text in TEXTS.items()}


def save_checkpoints(folder, device):
    where, job = devices.of(device), Job("flux2-tiny", str(device), "bfloat16", seed=0)
    klein, _ = assembling.BY_PRESET[job.model](job, Workload(job))
    klein.save_pretrained(folder / "klein")
    decoder = loading.build_language_model("qwen3-tiny", where, torch.bfloat16, 0, blocks=1)
    decoder.save_pretrained(folder / "qwen")
    small = "height=32, width=32, max_sequence_length=8, text_encoder_out_layers=(1, 2, 3)"
    return {
        '"black-forest-labs/FLUX.2-klein-4B"': repr(str(folder / "klein")),
        '"Qwen/Qwen3-0.6B"': repr(str(folder / "qwen")),
        "num_inference_steps=4": f"num_inference_steps=1, {small}",
    }


def run_examples(page, device, folder):
    """Returns their variables."""
    source = "\n".join(PAGES[page])
    if 'backend="portable_fusions"' in source:
        skip_unless_installed()
    smaller = {'"cuda"': repr(str(device)), "4608": "8"}
    smaller |= {"most_rows=16": "most_rows=1", "(1, 2, 5, 8, 18, 20, 23)": "(1,)"}
    if "from_pretrained" in source:
        smaller |= save_checkpoints(folder, device)
    for real, small in smaller.items():
        source = source.replace(real, small)
    namespace = {"__name__": "__main__"} | (
        {"torch": torch, "pf": pf} if page != "README.md" else {}
    )
    exec(source, namespace)
    return namespace


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("page", [name for name, examples in PAGES.items() if examples])
def test_the_examples_run_and_fuse(page, device, tmp_path, monkeypatch):
    if page == "graphs.md" and device.type == "cpu":
        graphs.attach(monkeypatch)
    with calls() as made:
        namespace = run_examples(page, device, tmp_path)
    assert [reason for kernel, reason in made if kernel is None] == []
    assert made or "BACKEND" in namespace


@pytest.mark.usefixtures("unprobed")
def test_the_architecture_page_shows_the_triton_that_is_generated(device, tmp_path):
    def for_any_vendor(source):
        return re.sub(r"((?:BLOCK|GUARD): tl.constexpr) = .*", r"\1", source)

    generated = run_examples("architecture.md", device, tmp_path)["decision"].source
    shown = fenced(ARCHITECTURE, "py")[0]
    assert for_any_vendor(shown) == for_any_vendor(generated), f"it is now:\n{generated}"


@pytest.mark.usefixtures("unprobed")
def test_the_worked_example_shows_what_is_printed(device, tmp_path):
    found, text = run_examples("example.md", device, tmp_path), TEXTS[ROOT / "docs/example.md"]
    assert found["report"].startswith(fenced(text, "text")[0])
    assert fenced(text, "py")[0] in found["decision"].source


def test_one_table_has_each_code():
    shown = re.findall(r"^\| `(\w+)` \|", TEXTS[ROOT / "docs/eager.md"], re.MULTILINE)
    codes = {code for code, _, _ in reasons._KINDS} - {"verified", "approximate"}
    assert {*shown} == {*codes, "not_replayed"}


def test_a_users_page_has_no_private_word():
    for page, text in TEXTS.items():
        if page.name not in ("architecture.md", "ci.md"):
            assert not re.findall(r"(?i)\b(?:rung|leaf|form|product|stretch)(?:e?s)?\b", text), page


def test_the_architecture_page_has_the_layers_in_their_enforced_order():
    enforced = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("\nlayers = [")[2]
    table = ARCHITECTURE.partition("## Layers")[2].partition("\n## ")[0]
    shown = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert re.findall(r"\w+", shown) == re.findall(r"\w+", enforced.partition("]")[0])


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", TEXTS, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(TEXTS[target]), f"{name}#{anchor}"
