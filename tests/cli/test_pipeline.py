"""``compare`` with a whole pipeline, and with a LoRA."""

import hashlib

import pytest
import torch
from PIL import Image

from portable_fusions.cli.workloads import assembling, pipeline
from portable_fusions.cli.workloads.workload import Job, Workload

QUICK = ("--size=32", "--blocks=1", "--steps=1", "--rounds=1")
ON_CPU = ("--device=cpu", *QUICK)


@pytest.mark.usefixtures("unprobed")
def test_prompt_to_png_with_a_lora(run, tmp_path):
    folder = tmp_path / "new" / "[b]images"
    options = ("--lora=4", "--prompt=a fox", f"--save-images={folder}", "--json")
    document = run("compare", "flux2-tiny", *options, *QUICK)
    images, files = document["images"], [folder / "eager.png", folder / "patched.png"]
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    assert digests == [images["eager"]["sha256"]] * 2 == [images["patched"]["sha256"]] * 2
    assert (document["status"], document["lora"], document["report"]["eager"]) == ("passed", 4, 0)
    assert images["fused"] > 100
    assert [*images["patched"]["component_ms"]] == ["text_encoder", "transformer", "vae"]
    with Image.open(files[1]) as image:
        assert image.size == (32, 32)
        assert len(image.getcolors(32 * 32)) > 100


@pytest.mark.thorough
def test_the_image_follows_the_prompt_the_seed_and_the_lora(run):
    def digest(*options):
        return run("compare", "--json", *options, *ON_CPU)["images"]["eager"]["sha256"]

    others = [("--prompt=a cat",), ("--prompt=", "--seed=1"), ("--prompt=", "--lora=2")]
    digests = [digest(*options) for options in [("--prompt=",)] * 2 + others]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


@pytest.mark.thorough
@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(("name", "dtype"), [("sd1.5-tiny", "bfloat16"), ("sdxl-tiny", "float16")])
def test_a_unets_pipeline(name, dtype, run):
    options = "--size=32", "--steps=1", "--rounds=1", f"--dtype={dtype}", "--json"
    document = run("compare", name, "--prompt=a fox", *options)
    assert (document["status"], document["report"]["eager"]) == ("passed", 0)
    assert {"text_encoder", "unet", "vae"} <= document["images"]["eager"]["component_ms"].keys()
    assert any(call["kernel"] == "group_norm_threads" for call in document["report"]["calls"])


def test_another_image_fails_and_is_saved(run, monkeypatch, tmp_path):
    def spoil(whole, graphs):
        whole.vae.decoder.conv_out.bias = torch.nn.Parameter(whole.vae.decoder.conv_out.bias + 0.5)
        return whole

    monkeypatch.setattr(pipeline, "patch", spoil)
    output = run("compare", "--prompt=[b]x", f"--save-images={tmp_path}", *ON_CPU, status=1)
    assert "FAILED" in output
    assert "'[b]x'" in output
    assert (tmp_path / "eager.png").read_bytes() != (tmp_path / "patched.png").read_bytes()


def test_a_checkpoint_needs_all_of_its_pipeline(run, tmp_path):
    work = Workload(Job("flux2-tiny", "cpu", "bfloat16", seed=0))
    work.model.save_pretrained(tmp_path / "bare")
    target = f"--save-images={tmp_path / 'images'}"
    assert "no whole pipeline" in run("compare", str(tmp_path / "bare"), target, *ON_CPU, status=2)
    assert not (tmp_path / "images").exists()

    whole, _ = assembling.BY_PRESET["flux2-tiny"](
        Job("flux2-tiny", "cpu", "bfloat16", seed=0), work
    )
    whole.text_encoder = pipeline.loading.build_language_model(
        "qwen3-tiny", work.device, torch.bfloat16, 0, hidden_size=16, num_hidden_layers=28
    )
    whole.save_pretrained(tmp_path / "whole")
    assert run("compare", str(tmp_path / "whole"), target, "--json", *ON_CPU)["images"]["identical"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("wan-tiny", "--prompt=x"), "has no pipeline"),
        (("llama-tiny", "--prompt="), "is for diffusion models"),
        (("--prompt=\udcff",), "not valid UTF-8"),
        (("--save-images=",), "cannot save images in ''"),
        ((f"--save-images={__file__}/images",), "cannot save images"),
        (("--save-images=new/" + "x" * 300,), "cannot save images"),
        (("--save-images=taken",), "has an image's name"),
        (("sdxl-tiny", "--blocks=1"), "is a UNet"),
        (("--lora=0",), "from 1 up"),
    ],
)
def test_bad_usage_writes_nothing(arguments, message, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken/patched.png").mkdir(parents=True)
    assert message in run("compare", "--device=cpu", *arguments, status=2)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["patched.png", "taken"]
