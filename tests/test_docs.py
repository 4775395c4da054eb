"""Runs each Python example of the README and the docs, with small checkpoints for the real ones."""

import re

import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli import loading, pipeline
from portable_fusions.cli.workload import Job, Workload
from tests.support import graphs
from tests.support.checks import calls
from tests.support.processes import ROOT, skip_unless_installed

PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def save_checkpoints(folder, device):
    where, job = devices.of(device), Job("flux2-tiny", str(device), "bfloat16", seed=0)
    klein, _ = pipeline._seeded(job, Workload(job))
    klein.save_pretrained(folder / "klein")
    decoder = loading.build_language_model("qwen3-tiny", where, torch.bfloat16, 0, blocks=1)
    decoder.save_pretrained(folder / "qwen")
    small = "height=32, width=32, max_sequence_length=8, text_encoder_out_layers=(1, 2, 3)"
    return {
        '"black-forest-labs/FLUX.2-klein-4B"': repr(str(folder / "klein")),
        '"Qwen/Qwen3-0.6B"': repr(str(folder / "qwen")),
        "num_inference_steps=4": f"num_inference_steps=1, {small}",
    }


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("page", [name for name, examples in PAGES.items() if examples])
def test_the_examples_run_and_fuse(page, device, tmp_path, monkeypatch):
    if page == "graphs.md" and device.type == "cpu":
        graphs.attach(monkeypatch)
    source = "\n".join(PAGES[page])
    if 'backend="portable_fusions"' in source:
        skip_unless_installed()
    smaller = {'"cuda"': repr(str(device)), "4608": "8"}
    if "from_pretrained" in source:
        smaller |= save_checkpoints(tmp_path, device)
    for real, small in smaller.items():
        source = source.replace(real, small)
    namespace = {"torch": torch, "pf": pf} if page != "README.md" else {}
    with calls() as made:
        exec(source, namespace)
    assert [reason for kernel, reason in made if kernel is None] == []
    assert made or "BACKEND" in namespace
