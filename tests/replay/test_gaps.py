"""The launches between two graphs, and the caches that must keep to their own code."""

import functools

import pytest
import torch
from transformers.cache_utils import Cache, DynamicLayer

import portable_fusions as pf
from portable_fusions.replay.gaps import APPEND, COPY
from portable_fusions.runtime import obstacles
from portable_fusions.verify.gate import VERIFIED
from tests.support.checks import DTYPES, assert_identical, calls, counts, thorough
from tests.support.twins import CAPTURED, REPLAYED


def launches(twins, steps, **options):
    """Of the append and of the copy, in replayed steps."""
    before = counts(twins.model)
    assert twins.check(steps=steps, **options) == {REPLAYED: steps}
    made = counts(twins.model) - before
    # A prompt's attention may copy too, beside eager steps.
    whole = [(op, n) for (op, _, reason), n in made.items() if reason == VERIFIED]
    return [sum(n for op, n in whole if op == name) for name in (APPEND.name, "copy")]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 70, 96), (1, 1, 1, 6)], ids=str)
def test_the_kernel_takes_a_token_from_inside_a_packed_projection(shape, randn):
    batch, heads, _, width = shape
    new = randn(batch, 1, 3 * heads, width).transpose(1, 2).chunk(3, dim=1)[1:]
    operands = randn(*shape), randn(*shape), *new
    expected = [torch.cat(pair, dim=-2) for pair in zip(operands[:2], new, strict=True)]
    assert obstacles.present() is None
    with calls() as made:
        for pair in zip(APPEND(operands), expected, strict=True):
            assert_identical(*pair)
    assert [kernel for kernel, _ in made] == ["append_keys_values.one_launch"]


def test_each_layer_takes_one_append_and_one_copy_at_any_length(build):
    twins = build(blocks=2)
    assert twins.check(batch=2, steps=1) == {CAPTURED: 1}
    steps = 3 if twins.device.type == "cpu" else 70
    assert launches(twins, steps, batch=2) == [2 * steps] * 2


@pytest.mark.thorough
def test_a_sliding_layer_keeps_its_own_update(build):
    twins = build("gemma2-tiny", blocks=2)
    twins.check(steps=1)
    assert launches(twins, steps=1)[0] == 1


def crop(layer):
    layer.keys, layer.values = layer.keys[:, :, 1:], layer.values[:, :, 1:]


def misalign(layer):
    shape = layer.values.shape
    layer.values = torch.nn.functional.pad(layer.values.flatten(), (1, 0))[1:].view(shape)


def meddling(twins, change):
    """A decoding in which the cache's first layer is changed before the first step."""

    def decode(model, **options):
        def before(module, args, kwargs):
            for cache in (each for each in kwargs.values() if hasattr(each, "layers")):
                if cache.get_seq_length() == 2 and not changed:
                    changed.append(change(cache.layers[0]))

        changed = []
        with model.model.register_forward_pre_hook(before, with_kwargs=True):
            return twins.decode(model, **options)

    return decode


@pytest.mark.parametrize("change", [crop, *thorough(misalign)])
def test_keys_in_another_layout_go_to_the_caches_own_code(change, build):
    twins = build()
    twins.check(batch=2, steps=1)
    assert launches(twins, steps=2, batch=2, run=meddling(twins, change)) == [1, 2]


@pytest.mark.parametrize("owner", [DynamicLayer, *thorough(Cache)])
@pytest.mark.parametrize("is_captured", [True, *thorough(False)])
def test_an_update_that_does_more_is_called(owner, is_captured, build, monkeypatch):
    twins, stock, seen = build(), owner.update, set()

    @functools.wraps(stock)
    def negating(self, key, value, *args, **kwargs):
        return stock(self, key, value.neg(), *args, **kwargs)

    @functools.wraps(stock)
    def spying(self, key, *args, **kwargs):
        seen.add(type(key))
        return stock(self, key, *args, **kwargs)

    if is_captured:
        twins.check(steps=1)
    monkeypatch.setattr(owner, "update", negating if is_captured else spying)
    twins.check_uncaptured("might keep a buffer", steps=2)
    assert seen == (set() if is_captured else {torch.Tensor})


@pytest.mark.thorough
@pytest.mark.usefixtures("trusted")
def test_stock_code_that_asks_for_more_state_is_called(build, monkeypatch):
    twins, stock = build(), DynamicLayer.update

    def update(self, *args, **kwargs):
        return None if getattr(self, "budget", None) else stock(self, *args, **kwargs)

    monkeypatch.setattr(DynamicLayer, "update", update)
    twins.check(steps=1)
    assert launches(twins, steps=1) == [0, 1]


@pytest.mark.thorough
@pytest.mark.parametrize("is_captured", [True, False])
def test_with_no_memory_to_plan_an_append_the_cache_does_it(is_captured, build, monkeypatch):
    twins = build()

    def short(*arguments):
        raise torch.OutOfMemoryError

    if is_captured:
        twins.check(steps=1)  # which plans for two and three tokens
    monkeypatch.setitem(vars(APPEND), "plan", short)
    twins.check(steps=1)
    assert launches(twins, steps=3) == [2 * is_captured, 3]


@pytest.mark.thorough
def test_without_the_kernels_the_report_says_so(build, monkeypatch):
    for fused in (APPEND, COPY):
        monkeypatch.setitem(vars(fused), "new_plan", lambda request: request.eager("it is refused"))
    twins = build()
    twins.check(steps=1)
    assert launches(twins, steps=1) == [0, 0]
    for name in (APPEND.name, COPY.name):
        assert f"{name}: it is refused" in str(pf.report(twins.model))


@pytest.mark.thorough
def test_a_cache_that_needs_gradients_gets_them(warm):
    warm.change(lambda model: model.requires_grad_(False))

    def gradient(model):
        tokens = torch.ones(1, 2, dtype=torch.long, device=warm.device)
        made = model.model(tokens, use_cache=True)
        [(name, cache)] = [each for each in made.items() if hasattr(each[1], "layers")]
        prefix = cache.layers[0].values.requires_grad_()
        result = model.model(tokens[:, 1:], **{name: cache}).last_hidden_state
        return [result.detach(), *torch.autograd.grad(result.sum(), prefix)]

    warm.check_uncaptured("gradients are needed", run=gradient)
