"""Models from outside diffusers and transformers, and trained weights on real input."""

import os
import re

import pytest
import torch
import transformers

import portable_fusions as pf
from tests.support.checks import assert_identical, calls
from tests.support.gpt import GPT
from tests.support.processes import ROOT

pytestmark = pytest.mark.usefixtures("unprobed")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def kernels_of(run):
    with torch.profiler.profile() as profile:
        run(), torch.accelerator.synchronize()
    return sum(each.count for each in profile.key_averages() if each.device_type.name != "CPU")


def check(model, run, record=lambda *pair: None):
    """Returns the share of eager's kernels that a GPU still launches."""
    is_on_gpu = next(model.parameters()).device.type != "cpu"
    expected, before = run(), is_on_gpu and kernels_of(run)
    pf.patch(model)
    with pf.mode("auto", strict=True):
        for _ in range(5 if is_on_gpu else 2):  # past the checks of convolutions, which launch too
            assert_identical(run(), expected)
    assert pf.report(model).to_dict()["fused"] > 0
    share = kernels_of(run) / before if is_on_gpu else 0
    record("share of kernels", share), record("report", str(pf.report(model)))
    return share


def test_a_gpt_that_is_written_out(device, dtype, record_property):
    model, ids = GPT().to(device, dtype).eval(), torch.randint(64, (2, 24), device=device)
    assert check(model, lambda: model(ids), record_property) <= 0.8
    with calls() as made:
        model(ids)
    assert {"mul_eq_masked_fill", "add_layer_norm", "mul_pow_add_tanh"} <= dict(made).keys()


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "eva02_tiny_patch14_224", "convnext_atto"]
)
@pytest.mark.gpu
def test_timm(name, dtype, randn, record_property):
    images = randn(8, 3, 224, 224)
    model = pytest.importorskip("timm").create_model(name).to(images).eval()
    share = check(model, lambda: model(images), record_property)
    is_all_fused = pf.report(model).to_dict()["share"] > 0.9  # the rest are products
    assert share <= (1 if is_all_fused else 0.8)


SENTENCES = ["The quick brown fox jumps over the lazy dog.", "It rained all day.", "Why?"]


@pytest.mark.hub
def test_trained_sentence_embeddings(device, dtype):
    name = os.environ.get("MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    check(model, lambda: model(**batch).last_hidden_state)


def generated(model, **inputs):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return lambda: torch.stack(model.generate(**inputs, **options).logits)


@pytest.mark.hub
def test_a_trained_encoder_decoder(device, dtype):
    name = "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype).to(device)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        f"Translate to German: {SENTENCES[1]}", return_tensors="pt"
    )
    check(model, generated(model, **prompt.to(device)))


@pytest.mark.hub
def test_a_trained_speech_model(device):
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).to(device)
    tone = torch.sin(torch.linspace(0, 60, 16_000) ** 2).numpy()  # a chirp
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    audio = extract(tone, sampling_rate=16_000, return_tensors="pt").to(device)
    check(model, generated(model, **audio, language="en"))


def test_the_library_names_no_model():
    names = "llama|gemma|qwen|mistral|phi-?3|flux|klein|\\bwan\\b|bert|\\bt5\\b|whisper|mamba|sdxl"
    files = [each for each in ROOT.glob("portable_fusions/**/*.py") if "cli" not in each.parts]
    assert [each.name for each in files if re.search(names, each.read_text(), re.IGNORECASE)] == []
