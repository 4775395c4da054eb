"""Whatever changes after a warm-up, the next call is eager's."""

import collections
import contextlib
import functools
import math
import os
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama

import portable_fusions as pf
from tests.support.checks import assert_eager, assert_fused, thorough
from tests.support.overrides import compiled_kernel, python_kernel
from tests.support.programs import (
    FUSED,
    REPLAYED,
    Decoding,
    assert_alike,
    blocks,
    compiled,
    glu,
    llama,
    with_graphs,
)


def doubled(owner, name):
    stock = getattr(owner, name)
    return mock.patch.object(
        owner, name, functools.wraps(stock)(lambda *a, **k: stock(*a, **k) * 2)
    )


@contextlib.contextmanager
def assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def recoded(function, old, new):
    """As IPython's autoreload does it."""
    constants = tuple(new if each == old else each for each in function.__code__.co_consts)
    return assigned(function, "__code__", function.__code__.replace(co_consts=constants))


def around(change, call):
    """Results from before the change, during it and after it."""
    results = [call(), call()]
    with change:
        results += call(), call()
    return [*results, call()]


def scene():
    """A block, and all that it depends on."""
    offset = 0.0

    class Settings:
        scale = 3.0

    def helper(x, shift=0.25, *, power=1):
        return (x * 5 + shift) ** power

    class Inner(torch.nn.Module):
        gain = 1.5

        def forward(self, x):
            return helper(x) * self.gain * 7

    class Other(Inner):
        def forward(self, x):
            return -x

    def forward(m, x):
        y = m.norm(m.inner(glu(x)).tanh().unflatten(-1, (2, -1)).flatten(-2))
        return (
            F.softmax(torch.sin(y), -1) * Settings.scale * math.sqrt(2),
            x * offset,
            x * m.zero,
            x.int() * m.pair[0] * int(os.getenv("SOME_SCALE", 1)),
        )

    model = blocks(forward, inner=Inner(), norm=torch.nn.LayerNorm(64), zero=0.0, pair=(1, 2))
    cell = forward.__closure__[forward.__code__.co_freevars.index("offset")]
    return types.SimpleNamespace(block=model.block, **locals())


CHANGES = {
    "tensor method": lambda s: doubled(torch.Tensor, "tanh"),
    "view method": lambda s: doubled(torch.Tensor, "unflatten"),
    "operator": lambda s: doubled(torch.Tensor, "__add__"),
    "torch function": lambda s: doubled(torch, "sin"),
    "fused function": lambda s: doubled(F, "silu"),
    "function behind F": lambda s: doubled(torch, "layer_norm"),
    "function of F": lambda s: doubled(F, "softmax"),
    "math": lambda s: doubled(math, "sqrt"),
    "__call__": lambda s: doubled(s.Inner, "__call__"),
    "forward": lambda s: doubled(s.Inner, "forward"),
    "instance's forward": lambda s: doubled(s.block.inner, "forward"),
    "class": lambda s: assigned(s.block.inner, "__class__", s.Other),
    "forward's code": lambda s: recoded(s.Inner.forward, 7, 8),
    "helper's code": lambda s: recoded(s.helper, 5, 6),
    "default": lambda s: assigned(s.helper, "__defaults__", (0.5,)),
    "keyword's default": lambda s: mock.patch.dict(s.helper.__kwdefaults__, power=2),
    "class's value": lambda s: assigned(s.Settings, "scale", 4.0),
    "module class's value": lambda s: assigned(s.Inner, "gain", 2.5),
    "shadowed value": lambda s: mock.patch.object(s.block.inner, "gain", 2.5),
    "closure": lambda s: assigned(s.cell, "cell_contents", 1.0),
    "closure's zero": lambda s: assigned(s.cell, "cell_contents", -0.0),
    "attribute's zero": lambda s: assigned(s.block, "zero", -0.0),
    "tuple's type": lambda s: assigned(s.block, "pair", (1.0, 2)),
    "environment": lambda s: mock.patch.dict(os.environ, SOME_SCALE="3"),
    "hook": lambda s: Hooked(s.block.inner.register_forward_hook),
    "pre-hook": lambda s: Hooked(s.block.norm.register_forward_pre_hook),
    "global hook": lambda s: Hooked(torch.nn.modules.module.register_module_forward_pre_hook),
}


def test_a_flag_with_a_name_like_a_hooks_is_followed(x, either):
    def program(patch):
        model = blocks(lambda m, x: glu(x) * (2 + m.no_backward_hooks), no_backward_hooks=False)
        return around(
            assigned(model.block, "no_backward_hooks", True), functools.partial(patch(model), x)
        )

    assert FUSED in assert_alike(program, either)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_later_backward_hook_runs_where_the_code_enables_gradients(
    is_global, x, either, monkeypatch
):
    monkeypatch.setattr(torch.nn.modules.module, "_global_is_full_backward_hook", None)

    def forward(m, x):
        with torch.enable_grad():
            return m.inner(x).sum()

    def program(patch):
        model = blocks(forward, inner=torch.nn.Tanh())
        run, leaf = patch(model), x.clone().requires_grad_()
        run(leaf), run(leaf)
        register = model.block.inner.register_full_backward_hook
        register = (
            torch.nn.modules.module.register_module_full_backward_hook if is_global else register
        )
        with register(lambda m, given, _: (given[0] * 2,) if type(m) is torch.nn.Tanh else None):
            return torch.autograd.grad(run(leaf), leaf)

    assert_alike(program, either)


def test_a_callback_that_is_made_for_each_call_needs_one_trace(x, traces, monkeypatch):
    fused = pf.fuse(lambda x: glu(modeling_llama.callback(x)))
    for value in torch.arange(4).to(x):
        monkeypatch.setattr(modeling_llama, "callback", adding(value.clone()), raising=False)
        assert torch.equal(fused(x), glu(x + value))
    assert len(traces) == 1


def adding(value):
    return lambda x: x + value


class Hooked:
    def __init__(self, register):
        self._register = register

    def __enter__(self):
        self._handle = self._register(lambda m, args, *output: args[0].flip(0))

    def __exit__(self, *error):
        self._handle.remove()


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@pytest.mark.parametrize("change", CHANGES)
def test_a_trace_follows(change, x, either):
    def program(patch):
        made = scene()
        made.model.to(x)
        run = patch(lambda x: made.model(x)) if patch is not pf.patch else patch(made.model)
        return around(CHANGES[change](made), lambda: run(x))

    assert FUSED in assert_alike(program, either)


def test_a_weight_that_changes_dtype_in_place_is_noticed(x, either):
    def program(patch):
        weight = torch.nn.Parameter(x[0].float())
        model = patch(blocks(lambda m, x: glu(x).to(m.weight.dtype) * 3, weight=weight))
        return around(assigned(weight, "data", weight.data.half()), lambda: model(x))

    assert FUSED in assert_alike(program, either)


@pytest.mark.parametrize("zeros", [(0.0, -0.0), (1.0, 2.0, 0.0, -0.0), ((0.0, 1), (-0.0, 1))])
def test_an_argument_of_minus_zero_is_not_zero(zeros, x, either):
    def program(patch):
        model = patch(blocks(lambda m, x, z: glu(x) * (z[0] if isinstance(z, tuple) else z)))
        return [model(x, zero) for zero in zeros for _ in range(2)]

    assert FUSED in assert_alike(program, either)


def test_an_ordered_dict_that_is_reordered_is_noticed(x, either):
    def forward(module, x):
        for factor in module.factors.values():
            x = x * factor + 1
        return glu(x)

    def program(patch):
        factors = collections.OrderedDict(a=1.5, b=2.5)
        model = patch(blocks(forward, factors=factors))
        return model(x), model(x), factors.move_to_end("a"), model(x), model(x)

    assert FUSED in assert_alike(program, either)


def test_a_cached_tensor_is_read_from_its_cache(x, either):
    def program(patch):
        table = functools.lru_cache(lambda: torch.zeros(1, dtype=x.dtype, device=x.device))
        model = patch(blocks(lambda m, x: glu(x) + table()))
        return model(x), model(x), table().add_(1).clone(), model(x)

    assert "bypass the cache" in assert_alike(program, either)


def leaf():
    extra = 0.0

    class Base(torch.nn.Module):
        eps = 1e-6

        def forward(self, x):
            wide = x.float()
            wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + (Norm.eps + extra))
            return self.weight * wide.to(x.dtype)

    class Norm(Base):
        def forward(self, x):
            return super().forward(x)

    norm = Base()
    norm.weight = torch.nn.Parameter(torch.ones(64))
    cell = Base.forward.__closure__[Base.forward.__code__.co_freevars.index("extra")]
    return types.SimpleNamespace(**locals())


LEAF_CHANGES = {
    "class's value": lambda s: assigned(s.Base, "eps", 0.5),
    "subclass's value": lambda s: mock.patch.object(s.Norm, "eps", 0.5),
    "closure": lambda s: assigned(s.cell, "cell_contents", 0.5),
    "code": lambda s: recoded(s.Base.forward, 2, 4),
    "torch function": lambda s: doubled(torch, "rsqrt"),
    "tensor method": lambda s: doubled(torch.Tensor, "pow"),
    "forward": lambda s: doubled(s.Base, "forward"),
}


@pytest.mark.parametrize("change", LEAF_CHANGES)
def test_a_norm_follows(change, x):
    def program(patch):
        made = leaf()
        norm = patch(made.norm.to(x))
        return around(LEAF_CHANGES[change](made), lambda: norm(x))

    assert FUSED in assert_alike(program)


def test_a_forward_that_was_kept_stays_the_old_one(x):
    def program(patch):
        made = leaf()
        norm = patch(made.norm.to(x))
        kept = norm.forward
        change = assigned(made.Base, "forward", lambda self, x: kept(x) * 2)
        return around(change, lambda: norm(x))

    assert FUSED in assert_alike(program)


def layer(model):
    return model.model.layers[0]


def spied(owner, name, seen):
    stock = getattr(owner, name)

    @torch.no_grad()  # which is torch's code, unlike what it calls
    @functools.wraps(stock)
    def spy(*args, **kwargs):
        seen.append([each for each in args if isinstance(each, torch.Tensor)])
        return stock(*args, **kwargs)

    return mock.patch.object(owner, name, spy)


DECODER_CHANGES = {
    "tensor method": lambda m, seen: doubled(torch.Tensor, "view"),
    "Linear.__call__": lambda m, seen: doubled(torch.nn.Linear, "__call__"),
    "activation's __call__": lambda m, seen: doubled(type(layer(m).mlp.act_fn), "__call__"),
    "Linear.forward": lambda m, seen: spied(torch.nn.Linear, "forward", seen),
    "helper": lambda m, seen: spied(modeling_llama, "rotate_half", seen),
    "helper's code": lambda m, seen: recoded(modeling_llama.rotate_half, 2, 4),
    "attention's op": lambda m, seen: spied(F, "scaled_dot_product_attention", seen),
    "concatenation": lambda m, seen: spied(torch, "cat", seen),
    "silu's kernel": lambda m, seen: python_kernel(
        "silu", lambda x: (seen.append(x.clone()), x.sigmoid())[1], m.device
    ),
}


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("change", DECODER_CHANGES)
@pytest.mark.parametrize("patch", [with_graphs, *thorough(pf.patch)], ids=["graphs", "plain"])
def test_a_decoder_follows_and_overwrites_nothing_that_was_kept(patch, change, device):
    def program(patch):
        model, seen = patch(llama(device)), []
        return around(DECODER_CHANGES[change](model, seen), Decoding(model)), seen

    assert (REPLAYED if patch is with_graphs else FUSED) in assert_alike(program, patch)


@pytest.mark.usefixtures("replaying")
def test_a_replay_follows_a_part_that_was_unpatched_and_then_changed(device):
    def program(patch):
        model = patch(llama(device))
        step, norm = Decoding(model), layer(model).input_layernorm
        results = [step(), step(), pf.unpatch(norm) is norm, step()]
        norm.variance_epsilon = 0.5
        return [*results, step()]

    assert REPLAYED in assert_alike(program, with_graphs)


def test_attentions_assignment_to_a_global_is_kept(device, unprobed):
    class Attention(modeling_llama.LlamaAttention):
        def forward(self, q, cos):
            global latest
            latest, _ = apply_rotary_pos_emb(q, q, cos, cos)
            return latest

    def program(patch):
        model = llama(device)
        layer(model).self_attn.__class__ = Attention
        q = torch.randn(1, 2, 3, 16, device=device).bfloat16()
        result = layer(patch(model)).self_attn(q, q[:, 0])
        return result, latest is result

    assert_alike(program)


apply_rotary_pos_emb = modeling_llama.apply_rotary_pos_emb


def other_silu(x):
    """Eager's on a few rows, so that a check at one size says nothing of another."""
    return torch.ops.aten.silu.out(x, out=x.new_empty(0)) if len(x) < 4 else x.sigmoid()


def test_a_verdict_does_not_outlive_eagers_kernel(x):
    assert_fused(pf.swiglu, x, x)
    with python_kernel("silu", other_silu, x.device):
        assert_eager(pf.swiglu, x[:2], x[:2], because="aten::silu has a kernel from torch.library")
        assert_eager(pf.swiglu, x, x, because="aten::silu")
        assert_fused(pf.gated_residual, x, x, x)
    assert_fused(pf.swiglu, x, x)


def test_one_override_in_the_place_of_another_is_noticed(x):
    with python_kernel("erfinv", torch.neg, x.device):
        assert_fused(pf.swiglu, x, x)
    with python_kernel("silu", other_silu, x.device):
        assert_eager(pf.swiglu, x, x, because="aten::silu")


def test_an_extension_that_brings_a_kernel_voids_the_verdicts(x, monkeypatch):
    assert_fused(pf.swiglu, x, x)
    with compiled_kernel("silu", lambda x: x.roll(1), x.device):  # which no table can follow
        monkeypatch.setitem(sys.modules, "an_extension", types.ModuleType("an_extension"))
        with pytest.warns(RuntimeWarning, match="differs from eager"):
            assert_eager(pf.swiglu, x, x, because="retired")
    monkeypatch.delitem(sys.modules, "an_extension")
    assert_fused(pf.swiglu, x, x)


def wrapped(name):
    """A tensor method that gives twice its result, but not to torch or the simulated GPU."""
    stock = getattr(torch.Tensor, name)

    def method(x, *args, **kwargs):
        result = stock(x, *args, **kwargs)
        is_users = (
            sys._getframe(1).f_globals["__name__"].startswith((__name__, "portable_fusions."))
        )
        return result * 2 if is_users else result

    return mock.patch.object(torch.Tensor, name, method)


def test_a_wrapped_numpy_stops_no_kernel(x):
    with wrapped("numpy"):
        assert_fused(pf.swiglu, x, x)


@pytest.mark.parametrize("patch", [pf.patch, pf.fuse, compiled])
@pytest.mark.parametrize("name", ["numpy", "dim", "numel", "element_size"])
def test_a_method_that_leaves_no_call_in_a_graph_is_followed(name, patch, x):
    def forward(m, x):
        return glu(x), torch.as_tensor(getattr(x.float().cpu(), name)())

    def program(patch):
        model = patch(blocks(forward))
        return around(wrapped(name), lambda: model(x))

    ran = assert_alike(program, patch)
    assert FUSED in ran or (name == "numpy" and "numpy has been replaced" in ran)


@pytest.mark.parametrize("patch", [pf.patch, pf.fuse, compiled])
@pytest.mark.parametrize("name", ["ndim", "__len__"])
def test_a_replaced_fact_of_a_tensor_is_followed(name, patch, x):
    stock = getattr(torch.Tensor, name)
    wrap, read = (property, stock.__get__) if name == "ndim" else (lambda f: f, stock)
    replacement = wrap(lambda tensor: 7 if tensor is x else read(tensor))

    def program(patch):
        model = patch(blocks(lambda m, x: glu(x) * x.ndim * len(x)))
        return around(mock.patch.object(torch.Tensor, name, replacement), lambda: model(x))

    assert FUSED in assert_alike(program, patch)


def test_an_op_follows_a_function_whose_code_is_swapped(x):
    assert_fused(pf.swiglu, x, x)
    with assigned(F.silu, "__code__", (lambda x, inplace: -x).__code__):
        assert_eager(pf.swiglu, x, x, because="silu has been replaced")


@pytest.mark.usefixtures("replaying")
def test_a_replay_follows_the_settings_of_products(device, monkeypatch):
    model = with_graphs(llama(device))
    step = Decoding(model)
    step(), step()
    with mock.patch.object(torch._C, "_cuda_tunableop_is_enabled", return_value=True, create=True):
        step()
    assert "1 x a decoding step: eager (TunableOp" in str(pf.report(model))
    if torch.backends.mkldnn.allow_tf32 is not None:  # only Intel's builds have it
        with assigned(torch.backends.mkldnn, "allow_tf32", not torch.backends.mkldnn.allow_tf32):
            step()
        assert "2 x a decoding step: fused by graph_capture" in str(pf.report(model))
