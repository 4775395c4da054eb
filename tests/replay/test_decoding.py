"""``graphs=True``: which steps are replayed, and what that leaves behind."""

import copy
import gc
import json
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import portable_fusions as pf
from portable_fusions import cli
from portable_fusions import device as devices
from portable_fusions.cli.workloads import timing
from portable_fusions.replay import decoder, epochs
from portable_fusions.replay.capture import Capture
from portable_fusions.replay.pools import Pool
from tests.support.checks import assert_identical, thorough
from tests.support.twins import CAPTURED, REPLAYED, Twins

OTHERS = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3")


@pytest.mark.parametrize("family", ["gemma3", *thorough(*OTHERS)])
def test_generation_with_padding_and_sliding_windows(family, build):
    twins = build(f"{family}-tiny", blocks=2)
    assert twins.check(twins.generate, count=3) == {CAPTURED: 1, REPLAYED: 1}
    assert twins.check(twins.generate, count=2, length=6, seed=1) == {REPLAYED: 1}


@pytest.mark.thorough
def test_a_mask_that_appears_when_the_window_fills_needs_one_more_capture(build):
    twins = build("mistral-tiny")
    twins.change(lambda model: setattr(model.config, "sliding_window", 5))
    assert twins.check(steps=6) == {CAPTURED: 2, REPLAYED: 4}


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_sampling_and_beam_search(options, build):
    twins = build()
    assert twins.check(twins.generate, **options) == {CAPTURED: 1, REPLAYED: 2}


@pytest.mark.thorough
def test_each_batch_size_is_captured_once_up_to_the_limits(warm, monkeypatch):
    monkeypatch.setattr(epochs, "MOST_CAPTURES", 2)
    monkeypatch.setattr(decoder, "MOST_ROWS", 3)
    assert warm.check(batch=2, steps=2) == {CAPTURED: 1, REPLAYED: 1}
    warm.check_uncaptured("2 captures already", batch=3, steps=1)
    warm.check_uncaptured("more than 3 rows", batch=4, steps=1)
    assert warm.check(batch=1, steps=1) == warm.check(batch=2, steps=1) == {REPLAYED: 1}


def test_two_threads_get_their_own_answers(warm, device):
    where = devices.of(device)

    def decode(seed):
        with where.on_stream(where.new_stream()):
            return warm.decode(warm.model, seed=seed, steps=2 if device.type == "cpu" else 50)

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(decode, (1, 2)))
    for seed, result in enumerate(results, 1):
        steps = len(result) - 3
        for pair in zip(result, warm.decode(warm.eager, seed=seed, steps=steps), strict=True):
            assert_identical(*pair)
    assert f"{1 + 2 * steps} x a decoding step: fused by graph_replay" in str(pf.report(warm.model))


def test_a_replay_that_differs_is_never_used(build, monkeypatch):
    twins, check = build(), Capture._check

    def negated(capture, seen, *rest):
        inputs = types.SimpleNamespace(copied=[-tensor for tensor in seen.inputs.copied])
        check(capture, seen._replace(inputs=inputs), *rest)

    monkeypatch.setattr(Capture, "_check", negated)
    twins.check_uncaptured("a replay gave other bits", steps=2)


def test_without_graphs_the_model_runs_fused(device, unprobed, monkeypatch):
    monkeypatch.setattr(devices.Device, "has_graphs", False)
    twins = Twins(device)
    with pf.mode("auto", strict=True):
        twins.check_uncaptured("has no graphs", steps=2)
    assert pf.report(twins.model).to_dict()["fused"] >= 5


@pytest.mark.parametrize("undo", [pf.unpatch, *thorough(pf.patch)])
def test_unpatching_frees_the_capture_at_once(undo, warm):
    [held] = (
        weakref.ref(x.capture) for [x] in warm.model.model.forward.group.epoch.entries.values()
    )
    undo(warm.model)
    assert held() is None
    assert warm.check(steps=1) == {}


@pytest.mark.thorough
def test_a_replaced_weight_is_freed_without_a_collection(build, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    twins = build()
    assert twins.check(steps=1) == {CAPTURED: 1}
    projection = twins.model.model.layers[0].self_attn.q_proj
    held = weakref.ref(projection.weight)
    projection.weight = torch.nn.Parameter(projection.weight.detach().clone())
    with torch.no_grad():
        twins.model(torch.tensor([[1, 2]], device=twins.device))
    assert held() is None
    assert twins.check(steps=1) == {CAPTURED: 1}


@pytest.mark.gpu
def test_memory_is_flat_while_decoding_and_returns_after_unpatch(warm):
    def allocated():
        gc.collect()
        return torch.get_device_module(warm.device).memory_allocated()

    for _ in range(3):  # in which prefill is captured
        warm.check(steps=1)
    before = allocated()
    assert warm.check(steps=100) == {REPLAYED: 100}
    assert allocated() == before
    pf.unpatch(warm.model)
    after = allocated()
    assert after < before
    pf.patch(warm.model, graphs=True)
    assert warm.check(steps=2) == {CAPTURED: 1, REPLAYED: 1}
    pf.unpatch(warm.model)
    assert allocated() == after


@pytest.mark.thorough
def test_deterministic_mode_which_fills_new_memory_is_replayed(build, monkeypatch, request):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    twins = build()
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert twins.check(steps=2) == {CAPTURED: 1, REPLAYED: 1}


@pytest.mark.thorough
def test_a_capture_that_runs_out_of_memory_is_tried_again(build, monkeypatch):
    twins, record, errors = build(), Pool.capture, [torch.OutOfMemoryError()]

    def short(*arguments):
        if errors:
            raise errors.pop()
        return record(*arguments)

    monkeypatch.setattr(Pool, "capture", short)
    assert (twins.check(steps=2), errors) == ({CAPTURED: 1, REPLAYED: 1}, [])


@pytest.mark.thorough
def test_a_copy_captures_its_own_graphs_and_a_pickle_holds_none(warm):
    assert b"portable_fusions" not in pickle.dumps(warm.model)
    warm.model = copy.deepcopy(warm.model)
    assert warm.check(steps=2) == {CAPTURED: 1, REPLAYED: 1}


def test_an_error_in_the_arguments_is_the_models_own(warm):
    token = torch.zeros(1, 1, dtype=torch.long, device=warm.device)
    with torch.no_grad(), pytest.raises(ValueError, match="exactly one of"):
        warm.model.model(token, inputs_embeds=token)
    assert warm.check(steps=1) == {REPLAYED: 1}


def test_graphs_is_true_or_false():
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm(64)
    with pytest.raises(TypeError, match="graphs must be True or False"):
        pf.patch(norm, graphs="yes")
    assert "forward" not in vars(norm)


@pytest.mark.thorough
def test_compare_reports_the_capture_and_the_weights(build, device, capsys, monkeypatch):
    monkeypatch.setattr(timing, "device_timer", lambda *work: lambda: 1.0)
    command = ["compare", "llama-tiny", "--graphs", "--batches=1", "--blocks=1", "--rounds=1"]
    command += [f"--device={device}", "--no-cudnn"]
    assert cli.main([*command, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    steps = {
        c["kernel"]: c["count"] for c in document["report"]["calls"] if c["op"] == decoder.NAME
    }
    assert steps == {CAPTURED: 1, REPLAYED: 3 * 3 - 1}
    assert min(document["batches"][0]["capture"]["seconds"], document["weights_ms"]) > 0
    assert cli.main(command) == 0
    assert "Capture and its check took" in capsys.readouterr().out
