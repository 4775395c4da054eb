"""``compare`` for language models."""

import json

import pytest
import torch

from portable_fusions import device as devices
from portable_fusions.cli.workloads import generation, loading
from tests.support import simulation

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = ("--rounds=1", "--blocks=1", "--tokens-out=2")


@pytest.fixture
def folder(tmp_path):
    cpu = devices.of(torch.device("cpu"))
    loading.build_language_model("qwen3-tiny", cpu, torch.bfloat16, 0, 1).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.usefixtures("unprobed")
def test_shows_equal_hashes_at_each_batch_size(run):
    document = run("compare", "llama-tiny", "--json", *QUICK)
    assert (document["status"], document["kind"]) == ("passed", "language")
    assert [batch["batch"] for batch in document["batches"]] == [1, 2, 4, 8]
    for batch in document["batches"]:
        for key in ("tokens_sha256", "logits_sha256"):
            assert batch["eager"][key] == batch["patched"][key]
    assert len({batch["eager"]["logits_sha256"] for batch in document["batches"]}) == 4
    assert document["report"]["fused"] > 100
    assert document["report"]["eager"] == 0


def test_the_static_contender_keeps_one_cache_and_is_warmed_up(run, monkeypatch):
    caches, generate = [], generation.generate
    monkeypatch.setattr(generation, "generate", lambda *a: caches.append(a[-1]) or generate(*a))
    argv = ("compare", "llama-tiny", "--device=cpu", "--batches=1", "--static", "--json", *QUICK)
    static = run(*argv)["batches"][0]["static"]
    assert (len(static["token_ms_by_run"]), static["repeatable"]) == (2, True)
    first, *later = [cache for cache in caches if cache is not None]
    assert (type(first).__name__, later) == ("StaticCache", [first] * 4)


def test_batches_are_padded_on_the_left():
    model = loading.build_language_model("llama-tiny", devices.of(torch.device("cpu")), None, 0)
    mask = generation.prompts(model, 4, 8, seed=0)["attention_mask"]
    assert mask.tolist() == [[0] * row + [1] * (8 - row) for row in range(4)]


def test_changed_output_is_shown_and_fails(run, monkeypatch):
    def spoil(model, graphs):
        model.lm_head.register_forward_hook(lambda _, args, output: -output)
        return model

    monkeypatch.setattr(generation, "patch", spoil)
    argv = ("compare", "llama-tiny", "--device=cpu", "--batches=2", *QUICK)
    [batch] = run(*argv, "--json", status=1)["batches"]
    assert (batch["eager"]["changes"], batch["patched"]["differing_share"] > 0.9) == ([], True)
    change = batch["patched"]["changes"][1]
    line = f"row 1, from token 0: {change['tokens']} in place of {change['eager_tokens']}"
    output = run(*argv, status=1)
    assert line in output
    assert "FAILED: the outputs differ" in output


def test_an_eager_that_varies_is_named_as_the_cause(run, monkeypatch):
    def noisy(query, *args, **kwargs):
        return query + torch.rand_like(query) * torch.backends.cuda.cudnn_sdp_enabled()

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noisy)
    argv = ("compare", "llama-tiny", "--device=cpu", "--batches=1", *QUICK)
    assert "eager's own output varies" in run(*argv, status=1)
    assert "Identical" in run(*argv, "--no-cudnn")


def test_one_token_is_prefill_alone(run):
    argv = ("compare", "llama-tiny", "--device=cpu", "--batches=1", *QUICK, "--tokens-out=1")
    document = run(*argv, "--json")
    [batch] = document["batches"]
    assert (batch["decode_speedup"], document["speedup"]) == (None, batch["prefill_speedup"])
    assert "per token" not in run(*argv)


@pytest.mark.thorough
def test_approximate_shows_its_error(run, device, checks, monkeypatch):
    if device.type != "cpu":
        pytest.skip("needs the simulated BLAS")
    monkeypatch.setattr(simulation.blas, "span", 24)
    argv = ("compare", "llama-tiny", "--batches=1", "--mode=approximate", *QUICK)
    assert "approximate: error" in run(*argv)


def test_loads_a_folder_and_ignores_its_sampling_and_stopping(run, folder):
    argv = ("compare", str(folder), "--device=cpu", "--batches=2", "--json", *QUICK)
    plain = run(*argv)
    settings = {"do_sample": True, "temperature": 5.0, "eos_token_id": list(range(256))}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    digests = {each["batches"][0]["eager"]["logits_sha256"] for each in (plain, run(*argv))}
    assert (plain["random_weights"], len(digests)) == (False, 1)


@pytest.mark.thorough
@pytest.mark.hub
@pytest.mark.usefixtures("unprobed")
def test_loads_a_checkpoint_by_hub_id(run):
    document = run("compare", CHECKPOINT, "--json", "--batches=2", "--tokens-in=8", *QUICK)
    assert (document["status"], document["random_weights"]) == ("passed", False)
    blocks = {block["block"]: block["instances"] for block in document["report"]["blocks"]}
    assert blocks.keys() >= {"LlamaRMSNorm", "LlamaDecoderLayer", "LlamaRotaryEmbedding"}


def test_a_damaged_checkpoint_is_bad_usage(run, folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "attention_bias": True}))
    assert "lacks 4 weights" in run("compare", str(folder), status=2).splitlines()[-1]
    (folder / "model.safetensors").write_text("not weights")
    assert "Cannot load" in run("compare", str(folder), status=2).splitlines()[-1]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["llama-tiny", "--size=64"], "--size is for diffusion models"),
        (["flux2-tiny", "--tokens-in=4"], "--tokens-in is for language models"),
        (["nobody/nothing", "--batches=2"], "Cannot load"),
        (["llama-tiny", "--tokens-out=0"], "from 1 up"),
        (["llama-tiny", "--tokens-in=9999"], "takes 2048 tokens in all"),
    ],
)
def test_bad_usage(argv, message, run):
    assert message in run("compare", *argv, status=2).splitlines()[-1]
