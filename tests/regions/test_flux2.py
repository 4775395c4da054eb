"""``patch`` on the real diffusers FLUX.2 classes, at a tiny size."""

import copy
import functools
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models.transformers import transformer_flux2

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.capture import tracing
from portable_fusions.cli.workloads import loading
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.runtime import obstacles
from tests.support.checks import DTYPES, assert_identical, assert_same_bits, thorough

DOUBLE, SINGLE = 10, 5  # launches of each kind of block; test_families.py names their kernels
AROUND = 4  # for the timestep, the two rotary tables and the last norm
SITES = 2 * DOUBLE + 2 * SINGLE + AROUND
FIRST = DOUBLE + SINGLE  # where a call is traced, each kind of module first runs its own code
REGIONS = 4 + 7  # the calls of patched modules


def tiny(device, dtype=torch.bfloat16):
    return loading.build("flux2-tiny", devices.of(device), dtype, seed=0)


@pytest.fixture
def eager(device, unprobed, dtype):
    return tiny(device, dtype)


@pytest.fixture
def model(eager):
    return pf.patch(copy.deepcopy(eager))


@pytest.fixture
def inputs(device, randn):
    def make(batch=1, tokens=18):
        return {
            "hidden_states": randn(batch, tokens, 16),
            "encoder_hidden_states": randn(batch, 5, 48),
            "timestep": randn(batch).abs(),
            "img_ids": torch.arange(tokens * 4, device=device).view(-1, 4),
            "txt_ids": torch.arange(5 * 4, device=device).view(-1, 4),
        }

    return make


def assert_same(model, eager, call):
    assert_identical(model(**call).sample, eager(**call).sample)


def counts(model):
    """Without the products, which the device's BLAS may or may not leave to a kernel."""
    calls = [each for each in pf.report(model).to_dict()["calls"] if "linear" not in each["op"]]
    return tuple(
        sum(x["count"] for x in calls if bool(x["kernel"]) is each) for each in (True, False)
    )


@pytest.mark.parametrize("dtype", [DTYPES[0], *thorough(*DTYPES[1:])], ids=str)
def test_every_site_is_fused_and_no_bit_changes(model, eager, inputs, dtype):
    with pf.mode("auto", strict=True):
        for _ in range(2):
            assert_same(model, eager, inputs(batch=2))
    blocks = pf.report(model).to_dict()["blocks"]
    assert not any(block["notes"] for block in blocks)
    apart = 3 * (dtype == torch.float16)  # one stream is then clamped, and needs its own launch
    assert counts(model) == (FIRST + SITES + apart, 0)


@pytest.mark.thorough
def test_image_sizes_after_the_second_trace_nothing(model, eager, inputs, traces, device):
    sizes = (12, 20, 7, 33, 64, 100, 256, 9, 1024, 400)
    with pf.mode("auto", strict=True), torch.inference_mode():
        for tokens in sizes[:3] if device.type == "cpu" else sizes:
            assert_same(model, eager, inputs(tokens=tokens))
    assert len(traces) <= 2 * 5


def test_a_first_call_leaves_no_thread_behind(model, inputs):
    model(**inputs())
    assert not [each for each in threading.enumerate() if each.name == "portable_fusions"]


@pytest.mark.thorough
def test_reference_token_cache_with_per_token_modulation(model, eager, inputs):
    first, later, results = inputs(), inputs(tokens=9), []
    for each in (model, eager):
        for block in each.transformer_blocks:
            block.attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
        for block in each.single_transformer_blocks:
            block.attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
        filled = each(**first, kv_cache_mode="extract", num_ref_tokens=3)
        reused = each(**later, kv_cache_mode="cached", kv_cache=filled.kv_cache)
        results.append(torch.cat([filled.sample, reused.sample], 1))
    assert_same_bits(*results)
    assert counts(model)[0] > FIRST
    assert "it changes a Python object" in str(pf.report(model))  # as filling the cache does


def test_without_kernels_the_original_code_runs_untraced(traces):
    work = Workload(Job("flux2-tiny", "cpu", "bfloat16", seed=0))
    model = work.contender("patched")
    assert_identical(work.denoise(model, 1), work.denoise(work.model, 1))
    assert (traces, counts(model)[0]) == ([], 0)
    assert "no kernels for cpu" in str(pf.report(model))
    with pf.mode("auto", strict=True), pytest.raises(pf.FallbackError, match="no kernels"):
        work.denoise(model, 1)


def test_mode_off_runs_the_original_code(model, eager, inputs, traces):
    with pf.mode("off"):
        assert_same(model, eager, inputs())
    assert (traces, counts(model)) == ([], (0, REGIONS))


def test_patching_leaves_no_trace_on_the_class_the_state_or_after_unpatch(model, eager):
    block, original = model.transformer_blocks[0], eager.transformer_blocks[0]
    forward = block.forward
    assert pf.patch(model).transformer_blocks[0].forward is forward
    assert type(block) is type(original)
    assert inspect.signature(block.forward) == inspect.signature(original.forward)
    assert model.state_dict().keys() == eager.state_dict().keys()
    assert pf.report(eager).to_dict()["blocks"] == []
    pf.unpatch(pf.unpatch(model))
    assert vars(block).keys() == vars(original).keys()


def test_a_deep_copy_uses_its_own_weights_and_counts(model, eager, inputs):
    twin = copy.deepcopy(model)
    for weight in model.parameters():
        weight.zero_()
    assert_same(twin, eager, inputs())
    assert (counts(twin), counts(model)) == ((FIRST, 0), (0, 0))


def test_a_pickle_does_not_need_this_library(model, eager, inputs):
    data = pickle.dumps(model)
    assert b"portable_fusions" not in data
    loaded = pickle.loads(data)
    assert_same(loaded, eager, inputs())
    assert_same(pf.patch(loaded), eager, inputs())
    assert counts(loaded) == (FIRST, 0)


def test_deleting_a_model_frees_its_blocks_at_once(eager):
    model = pf.patch(copy.deepcopy(eager))
    block = weakref.ref(model.transformer_blocks[0])
    del model
    assert block() is None


@pytest.mark.thorough
def test_traces_and_plans_keep_no_tensor_alive(eager, inputs):
    model = pf.patch(copy.deepcopy(eager))
    model(**inputs())
    assert counts(model) == (FIRST, 0)
    weight = weakref.ref(model.transformer_blocks[0].ff.linear_in.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_hook_added_after_the_first_call_fires(model, eager, inputs):
    call, fired = inputs(), []
    model(**call)
    for each in (model, eager):
        norm = each.transformer_blocks[1].norm2
        norm.register_forward_hook(lambda _, args, output: fired.append(1) or output * 2)
    assert_same(model, eager, call)
    assert_same(model, eager, call)
    assert (len(fired), counts(model)[1]) == (4, 0)
    assert "its LayerNorm has a hook" in str(pf.report(model))


@pytest.mark.thorough
def test_a_global_hook_sees_every_module(model, inputs):
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(**inputs())
    assert model.transformer_blocks[0].norm1 in seen


def test_a_diffusers_hook_on_a_block_survives_patch_and_unpatch(eager, inputs):
    model, call = copy.deepcopy(eager), inputs()
    before, after = model.single_transformer_blocks
    HookRegistry.check_if_exists_or_initialize(before).register_hook(ModelHook(), "before")
    pf.patch(model)
    HookRegistry.check_if_exists_or_initialize(after).register_hook(ModelHook(), "after")
    assert_same(model, eager, call)
    assert counts(model) == (FIRST, 0)
    hooks = before.forward, after.forward
    pf.unpatch(model)
    fused = counts(None)
    assert_same(model, eager, call)
    assert ((before.forward, after.forward), counts(None)) == (hooks, fused)


@pytest.mark.thorough
def test_a_block_under_an_unknown_wrapper_is_left_alone(eager, inputs):
    model = copy.deepcopy(eager)
    block = model.single_transformer_blocks[0]
    block.forward = functools.partial(block.forward)
    assert_same(pf.patch(model), eager, inputs())
    assert counts(model) == (FIRST - SINGLE, 0)
    assert "1 not patched" in str(pf.report(model))


@pytest.mark.thorough
def test_saved_files_are_those_of_the_unpatched_model(model, eager, inputs, tmp_path):
    model(**inputs())
    saved = []
    for name, each in (("patched", model), ("eager", eager)):
        each.save_pretrained(tmp_path / name)
        saved.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert saved[0] == saved[1] != {}


@pytest.mark.thorough
def test_eight_threads_make_the_first_call(model, eager, inputs):
    call, start = inputs(), threading.Barrier(8)

    def work(mode):
        with pf.mode(mode), torch.no_grad():
            start.wait()
            return model(**call).sample

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, ["off"] + ["auto"] * 7))
    for result in results:
        assert_identical(result, eager(**call).sample)
    fused, unfused = counts(model)
    assert 7 * FIRST <= fused <= 6 * SITES + FIRST  # several may check one trace
    assert unfused == REGIONS


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_training_runs_the_original_code(checkpointing, model, eager, inputs):
    call, gradients = inputs(), []
    for each in (model, eager):
        if checkpointing:
            each.enable_gradient_checkpointing()
        each.requires_grad_()(**call).sample.sum().backward()
        gradients.append(each.x_embedder.weight.grad)
    assert_same_bits(*gradients)
    assert "gradients are needed" in str(pf.report(model))


@pytest.mark.thorough
def test_autocast(model, eager, inputs, device):
    call = inputs()
    model(**call)
    with torch.autocast(device.type, torch.bfloat16), pf.mode("auto", strict=True):
        assert_same(model, eager, call)
    fused, unfused = counts(model)
    assert (fused >= 2 * FIRST, unfused) == (True, 0)


@pytest.mark.thorough
def test_changed_arithmetic_is_followed_and_fused(eager, inputs):
    class Drifted(transformer_flux2.Flux2SwiGLU):
        def forward(self, x):
            gate, up = x.chunk(2, -1)
            return self.gate_fn(gate.float()).to(x.dtype) * up

    for block in eager.single_transformer_blocks:
        block.attn.mlp_act_fn = Drifted()
    model = pf.patch(copy.deepcopy(eager))
    assert_same(model, eager, inputs())
    assert counts(model) == (FIRST, 0)
    assert "left unfused," not in str(pf.report(model))


@pytest.mark.usefixtures("unsearched")
def test_a_step_that_no_kernel_takes_is_reported_and_the_rest_is_fused(
    model, eager, inputs, change_registry
):
    change_registry(layer_norms=())
    with pf.mode("auto", strict=True):
        assert_same(model, eager, inputs())
    blocks = pf.report(model).to_dict()["blocks"]
    [single] = [each for each in blocks if each["block"] == "Flux2SingleTransformerBlock"]
    assert single["chains"]["add_mul"] == single["chains"]["silu_mul"] == 1
    assert "1 left unfused, native_layer_norm: " in single["notes"][0]


@pytest.mark.thorough
def test_diffusers_attention_backend_is_followed(model, eager, inputs):
    call = inputs()
    with pf.mode("auto", strict=True):
        assert_same(model, eager, call)
        with diffusers.attention_backend("_native_math"):
            assert_same(model, eager, call)
        assert_same(model, eager, call)


def test_a_class_changed_after_the_first_call_is_followed(model, eager, inputs, monkeypatch):
    call, forward = inputs(), torch.nn.RMSNorm.forward
    model(**call)
    monkeypatch.setattr(torch.nn.RMSNorm, "forward", lambda self, x: forward(self, x) * 2)
    assert_same(model, eager, call)
    assert counts(model) == (FIRST + SITES - DOUBLE - SINGLE, 0)


@pytest.mark.thorough
def test_a_changed_eps_is_followed(model, eager, inputs):
    call = inputs()
    model(**call)
    for each in (model, eager):
        each.single_transformer_blocks[0].norm.eps = 0.01
    assert_same(model, eager, call)
    assert counts(model) == (FIRST + SITES - SINGLE, 0)


@pytest.mark.thorough
def test_a_submodule_that_the_user_compiled_is_not_bypassed(model, inputs):
    graphs = []
    model.transformer_blocks[0].ff.compile(backend=lambda gm, _: graphs.append(gm) or gm)
    model(**inputs())
    assert len(graphs) == 1
    assert counts(model)[0] >= SINGLE


@pytest.mark.thorough
def test_fusion_returns_when_torch_compile_is_switched_on_again(model, eager, inputs):
    call = inputs()
    with torch.compiler.set_stance("force_eager"):
        assert_same(model, eager, call)
    assert_same(model, eager, call)
    assert counts(model) == (FIRST, 4 + 3 + 1)


@pytest.mark.thorough
def test_a_branch_on_data_costs_only_that_step(eager, inputs):
    class Branching(torch.nn.SiLU):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    for block in eager.single_transformer_blocks:
        block.attn.mlp_act_fn.gate_fn = Branching()
    model, spent = pf.patch(copy.deepcopy(eager)), []
    for _ in range(3):
        before = counts(model)[0]
        assert_same(model, eager, inputs())
        spent.append(pf.report(model).to_dict()["traces"]["count"])
    assert counts(model)[0] - before >= SITES - 2 * 2  # the activation and its `cat`
    assert spent[0] == spent[2]


@pytest.mark.thorough
def test_the_limit_of_traces_means_eager_and_earlier_traces_live_on(
    model, eager, inputs, monkeypatch
):
    monkeypatch.setattr(tracing, "_MOST_TRACES", 1)
    for batch in (1, 2, 1):
        assert_same(model, eager, inputs(batch))
    assert counts(model)[0] >= FIRST + SITES
    assert "none of its 1 traces fits" in str(pf.report(model))


@pytest.mark.thorough
def test_bad_input_gets_eagers_error_and_costs_nothing_later(model, eager, inputs):
    call = inputs()
    with pytest.raises(RuntimeError, match="must match the size"):
        model(**{**call, "txt_ids": call["txt_ids"][:2]})
    with pf.mode("auto", strict=True):
        assert_same(model, eager, call)


@pytest.mark.thorough
def test_an_error_inside_a_graph_is_the_users(model, inputs, monkeypatch):
    model(**inputs())
    monkeypatch.setattr(devices.Device, "can_launch", lambda *size: False)
    obstacles.forget()
    with (
        pf.mode("auto", strict=True),
        pytest.raises(pf.FallbackError, match=r"^a chain of .*more threads"),
    ):
        model(**inputs())


@pytest.mark.parametrize("whole", [*thorough(True), False], ids=["model", "blocks"])
def test_under_torch_compile_a_patched_model_is_the_original(whole, model, eager, inputs):
    call, graphs = inputs(), {model: [], eager: []}
    for each, made in graphs.items():
        torch.compiler.reset()
        compile_ = each.compile if whole else each.compile_repeated_blocks
        compile_(backend=lambda gm, _, made=made: made.append(gm) or gm, fullgraph=True)
        made.append(each(**call).sample)
    assert_identical(graphs[model].pop(), graphs[eager].pop())
    assert len(graphs[model]) == len(graphs[eager]) > 0
    assert counts(model) == (0, 0)


def test_nothing_is_traced_during_capture(model, eager, inputs, traces, monkeypatch):
    monkeypatch.setattr(devices.Device, "is_capturing", lambda self: True)
    assert_same(model, eager, inputs())
    assert not traces
    assert "not traced before graph capture" in str(pf.report(model))


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_real_capture_of_a_block(warm, model, eager, device, randn):
    if device.type != "cuda":
        pytest.skip("needs CUDA or HIP graphs")
    block, original = model.single_transformer_blocks[0], eager.single_transformer_blocks[0]
    call, graph = (randn(1, 16, 64), None, randn(1, 192)), torch.cuda.CUDAGraph()
    for _ in range(2):
        (block if warm else original)(*call)
    with torch.cuda.graph(graph):
        result = block(*call)
    call[0].copy_(randn(1, 16, 64))
    graph.replay()
    assert_identical(result, original(*call))
    fused, eager_calls = counts(model)
    assert (fused > 0, eager_calls) == ((True, 0) if warm else (False, 1))


def test_what_cannot_be_patched():
    with pytest.raises(TypeError, match="not str"):
        pf.patch("flux")
    with pytest.warns(RuntimeWarning, match="nothing to patch in Linear"):
        pf.patch(torch.nn.Linear(2, 2))
