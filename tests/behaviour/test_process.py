"""Neither other threads, nor a forked child, nor later code can tell that a model was checked."""

import contextlib
import functools
import gc
import os
import random
import signal
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch._dynamo
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import portable_fusions as pf
from tests.support.checks import calls, counts
from tests.support.processes import python
from tests.support.programs import (
    REPLAYED,
    Decoding,
    assert_alike,
    blocks,
    glu,
    llama,
    with_graphs,
)


@contextlib.contextmanager
def beside(work):
    """Another thread calls ``work`` again and again. Yields its results, or raises its error."""
    results, errors, done = [], [], threading.Event()

    def repeat():
        try:
            while not done.wait(1e-4):
                results.append(work())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield results
    finally:
        done.set()
        thread.join()
    assert errors == []


def long_block(patch):
    def forward(m, x):
        for _ in range(10):
            x = glu(x)
        return x

    return patch(blocks(forward))


def fused(model, x):
    """The launches of one more call."""
    with calls() as made:
        model(x)
    return sum(bool(kernel) for kernel, _ in made)


def test_other_threads_draw_as_if_nothing_was_traced(x, audited):
    def draw():
        return torch.randint(2**62, ()).item(), random.random()

    model = long_block(audited)
    torch.manual_seed(0), random.seed(0)
    with beside(draw) as draws:
        model(x), model(x)
    torch.manual_seed(0), random.seed(0)
    assert draws == [draw() for _ in draws] != []
    assert fused(model, x)


@pytest.mark.usefixtures("replaying")
def test_other_threads_see_no_setting_change(x, audited):
    def settings():
        limit, interval = torch._dynamo.config.recompile_limit, sys.getswitchinterval()
        return limit, interval, gc.isenabled(), torch.compiler.is_compiling()

    before, block, step = settings(), long_block(audited), Decoding(with_graphs(llama(x.device)))
    with beside(settings) as seen:
        block(x), block(x), step(), step()
    assert {*seen, settings()} == {before}
    assert fused(block, x)


@torch.library.custom_op("behaviour::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@meanwhile.register_fake
def _(x):
    """Dynamo calls this while it traces."""
    thread = threading.Thread(target=torch.use_deterministic_algorithms, args=[True])
    thread.start(), thread.join()
    return torch.empty_like(x)


def test_a_setting_that_is_made_during_a_trace_stays(x, audited, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model = audited(blocks(lambda m, x: glu(meanwhile(x))))
    model(x)
    assert torch.are_deterministic_algorithms_enabled()
    model(x), model(x)
    assert fused(model, x)


@pytest.mark.gpu
@pytest.mark.usefixtures("replaying")
def test_a_thread_samples_throughout_three_captures(device):
    models, weights = (
        [with_graphs(llama(device, 4)) for _ in range(3)],
        torch.ones(9, device=device),
    )
    with beside(lambda: torch.multinomial(weights, 1).item()) as draws:
        for step in map(Decoding, models):
            step(), step()
    assert draws
    assert all(REPLAYED in str(pf.report(model)) for model in models)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["block", "function"])
def test_a_child_that_is_forked_beside_a_busy_thread_can_call(kind, x, request):
    if x.device.type != "cpu":
        pytest.skip("a forked child cannot use the GPU")
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    block = blocks(lambda m, x: glu(x))
    model = pf.fuse(glu) if kind == "function" else pf.patch(block)
    model(x), model(x)
    sys.setswitchinterval(1e-5), torch.set_num_threads(1)
    with beside(lambda: [model(x), *(pf.explain(pf.swiglu, x, x) for _ in range(9))]):
        for _ in range(10):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                try:
                    model(x)
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("is_warm", [False, True])
def test_attention_may_step_another_model_in_another_thread(is_warm, device):
    def program(patch):
        outer, inner = (Decoding(patch(llama(device))) for _ in range(2))
        attend, results = ALL_ATTENTION_FUNCTIONS["sdpa"], [inner(), is_warm and outer()]

        @functools.wraps(attend)
        def consulting(module, *args, **kwargs):
            if module is outer.model.model.layers[0].self_attn:
                thread = threading.Thread(target=lambda: results.append(inner()), daemon=True)
                thread.start(), thread.join(60)
                results.append(inner())
            return attend(module, *args, **kwargs)

        with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=consulting):
            return outer(), results

    assert "might keep a buffer" in assert_alike(program, with_graphs)


@pytest.mark.usefixtures("unlogged")
def test_traces_go_with_their_model(x):
    def graphs():
        gc.collect()
        return [each for each in gc.get_objects() if issubclass(type(each), torch.fx.GraphModule)]

    def forward(m, x):
        return glu(x)

    before = graphs()
    for patch, undo in [(pf.patch, pf.unpatch), (pf.patch, id), (pf.fuse, id)]:
        model = patch(blocks(forward))
        model(x), model(x)
        assert fused(model, x)
        undo(model)
    del model
    assert len(graphs()) == len(before)


def test_a_stance_that_forbids_a_trace_raises_and_costs_nothing_later(x, audited):
    model, before = audited(blocks(lambda m, x: glu(x))), counts()
    model(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        model(x)
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            model(x[:3])
    with torch.compiler.set_stance("eager_on_recompile"):
        model(x[:3])
    with pf.mode("auto", strict=True):
        model(x[:3]), model(x[:2])
    assert {kernel: n for (_, kernel, _), n in (counts() - before).items()} == {
        "silu_mul": 2,
        None: 1,
    }


def test_other_backends_trace_as_dynamo_does(x, audited):
    audited(blocks(lambda m, x: glu(x)))(x)
    function = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert torch.equal(function(x), x + 1)


@pytest.mark.usefixtures("device")
def test_a_script_runs_on_the_simulated_gpu(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, portable_fusions as pf\n"
        "print(sys.argv[1:], pf.explain(pf.swiglu, *torch.ones(2, 4, 8)).kernel)"
    )
    assert "['--size', '3'] silu_mul" in python("-m", "tests.simulate", script, "--size", "3")


@pytest.mark.parametrize("is_split", [False, True])
def test_a_first_call_keeps_no_tensor_until_a_collection(is_split, randn, request):
    class Block(torch.nn.Module):
        def forward(self, x, unread, seen):
            try:
                scale = {}["scale"]
            except KeyError:
                scale = 2
            if is_split:
                seen.append(1)
            return torch.nn.functional.silu(x) * scale + 1

    model, given = pf.patch(Block()), [randn(4, 64), randn(4, 64)]
    model(randn(2, 8).float(), None, [])  # which imports Dynamo
    held = [*map(weakref.ref, given)]
    request.addfinalizer(gc.enable)
    gc.disable()
    model(*given, [])
    given.clear()
    assert [each() for each in held] == [None, None]
    assert pf.report(model).to_dict()["traces"]["count"] > 1


@pytest.mark.usefixtures("unprobed", "unlogged")
def test_a_traced_model_is_freed_without_a_collection(device, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    model = pf.patch(llama(device))
    Decoding(model)(), Decoding(model)()
    assert pf.report(model).to_dict()["fused"] > 0
    weights = [*map(weakref.ref, model.parameters())]
    del model
    assert not [each for each in weights if each() is not None]
