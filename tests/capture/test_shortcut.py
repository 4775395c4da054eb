"""Pins answer for a whole model's guards only while those would answer the same."""

import copy
import gc
import types
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from portable_fusions.capture import branches, shortcut
from portable_fusions.capture.tracing import Tracer
from portable_fusions.compat.frames import Cursor
from portable_fusions.runtime import obstacles

OPTIONS = types.SimpleNamespace(gain=2.0)
TABLE = {"shift": 1.0}


class Settings:
    __slots__ = ("flag", "power")

    def __init__(self):
        self.power = 2


class Helper:
    def __init__(self):
        self.factor = 3.0

    def __call__(self, x, by=1.5):
        return x * self.factor * by


class Part(nn.Module):
    slope = 0.5

    def __init__(self):
        super().__init__()
        self.linear, self.helper, self.settings = nn.Linear(4, 4), Helper(), Settings()
        self.zero, self.axes, self.sizes, self.named = 0.0, (1, 0), [1.0, 2.0], {"a": 1.0}
        self.ordered, self.extras, self.hidden = OrderedDict(a=1.0, b=2.0), {}, 1.0
        self.register_buffer("offset", torch.ones(4))

    @property
    def shown(self):
        return self.hidden * TABLE["shift"]

    def forward(self, x):
        if x is self.offset:
            return x
        x = self.helper(self.linear(x)) * self.slope * self.shown * OPTIONS.gain + self.offset
        for each in (*self.sizes, *self.named.values(), *self.ordered.values(), *self.axes):
            x = x * each + self.zero
        for each in self.extras.values():
            x = x + each
        for owner in self, OPTIONS, self.linear.weight, self.settings:
            x = x + hasattr(owner, "flag")
        return x**self.settings.power * getattr(self, "absent", 1.0)


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([Part(), Part()])
        self.parts[1].settings = self.parts[0].settings

    def forward(self, x):
        for part in self.parts:
            x = part(x)
        return x


class Other(Part):
    def forward(self, x):
        return x


class OtherHelper(Helper):
    def __call__(self, x):
        return x


def with_data(tensor, data):
    tensor.data = data


def replace_dict(owner, **changes):
    owner.__dict__ = vars(owner) | changes


CHANGES = {
    "a number": lambda part, patch: setattr(part, "hidden", 2.0),
    "the sign of zero": lambda part, patch: setattr(part, "zero", -0.0),
    "a type in a tuple": lambda part, patch: setattr(part, "axes", (1.0, 0)),
    "an item of a list": lambda part, patch: part.sizes.__setitem__(0, 5.0),
    "a list's length": lambda part, patch: part.sizes.append(5.0),
    "a dict's value": lambda part, patch: part.named.update(a=5.0),
    "a dict's keys": lambda part, patch: part.named.update(b=5.0),
    "an empty dict": lambda part, patch: part.extras.update({"a": 5.0}),
    "a dict's order": lambda part, patch: part.ordered.move_to_end("a"),
    "a new attribute": lambda part, patch: setattr(part, "absent", 5.0),
    "a new buffer": lambda part, patch: part.register_buffer("absent", torch.ones(())),
    "a new part": lambda part, patch: part.add_module("flag", nn.Identity()),
    "a global's new attribute": lambda part, patch: patch.setattr(OPTIONS, "flag", 1, False),
    "a weight's new attribute": lambda part, patch: setattr(part.linear.weight, "flag", 1),
    "a slot that is filled": lambda part, patch: setattr(part.settings, "flag", 1),
    "a slot that is emptied": lambda part, patch: delattr(part.settings, "power"),
    "a new class attribute": lambda part, patch: patch.setattr(nn.Module, "absent", 5.0, False),
    "a class attribute": lambda part, patch: patch.setattr(Part, "slope", 5.0),
    "a hidden class attribute": lambda part, patch: setattr(part, "slope", 5.0),
    "a property": lambda part, patch: patch.setattr(Part, "hidden", property(lambda _: 5.0), False),
    "a module's class": lambda part, patch: setattr(part, "__class__", Other),
    "a module's dict": lambda part, patch: replace_dict(part, hidden=5.0),
    "a module's forward": lambda part, patch: setattr(part.linear, "forward", torch.neg),
    "a module": lambda part, patch: setattr(part, "linear", nn.Identity()),
    "a hook": lambda part, patch: part.linear.register_forward_pre_hook(lambda *_: None),
    "a helper's number": lambda part, patch: setattr(part.helper, "factor", 5.0),
    "a helper's class": lambda part, patch: setattr(part.helper, "__class__", OtherHelper),
    "a helper's dict": lambda part, patch: replace_dict(part.helper, factor=5.0),
    "a default": lambda part, patch: patch.setattr(Helper.__call__, "__defaults__", (5.0,)),
    "code": lambda part, patch: patch.setattr(Part.forward, "__code__", Other.forward.__code__),
    "a slot": lambda part, patch: setattr(part.settings, "power", 3),
    "a shared object": lambda part, patch: setattr(part, "settings", Settings()),
    "a global's attribute": lambda part, patch: patch.setattr(OPTIONS, "gain", 5.0),
    "a global's item": lambda part, patch: patch.setitem(TABLE, "shift", 5.0),
    "a global": lambda part, patch: patch.setitem(globals(), "TABLE", {"shift": 5.0}),
    "a weight's dtype": lambda part, patch: with_data(part.offset, part.offset.double()),
    "a weight's strides": lambda part, patch: part.linear.weight.t_(),
    "a weight's shape": lambda part, patch: with_data(part.offset, part.offset[:1]),
    "a weight that goes": lambda part, patch: setattr(part.linear, "bias", None),
    "a weight's gradients": lambda part, patch: part.linear.weight.requires_grad_(False),
}


class Traced:
    """``whole`` counts the calls for which all guards have run."""

    def __init__(self, device, monkeypatch):
        self.model, self.x, self.whole = Whole().to(device), torch.ones(4, device=device), 0

        def fits(own, traced, *call, stock=shortcut.Shortcut.fits):
            def counted(*call):
                self.whole += 1
                return traced.fits(*call)

            return stock(own, types.SimpleNamespace(**vars(traced) | {"fits": counted}), *call)

        monkeypatch.setattr(shortcut.Shortcut, "fits", fits)
        cursor = Cursor(lambda module: None, (), condition_of=branches.condition_of)
        obstacles.present()
        self.trace = Tracer("").find_or_trace(
            Whole.forward, (self.model, self.x), {}, cursor=cursor
        )
        assert self.is_pinned()

    def fits(self, model=None, x=None):
        return self.trace.fits(Whole.forward, (model or self.model, self.x if x is None else x), {})

    def is_pinned(self):
        before = self.whole
        return self.fits() and self.whole == before


@pytest.fixture
def traced(device, monkeypatch):
    with torch.no_grad():
        yield Traced(device, monkeypatch)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, traced, monkeypatch):
    CHANGES[change](traced.model.parts[1], monkeypatch)
    assert not traced.fits()


def test_arguments_are_still_guarded(traced):
    assert not traced.fits(x=traced.x[:3])
    assert not traced.fits(x=traced.model.parts[0].offset)
    twin = copy.deepcopy(traced.model)
    twin.parts[0].hidden = 5.0
    assert not traced.fits(model=twin)


def test_a_model_that_still_fits_is_pinned_again(traced):
    traced.model.parts[0].linear = nn.Linear(4, 4, device=traced.x.device)
    assert [traced.is_pinned() for _ in range(8)][::7] == [False, True]
    traced.model.parts[0].linear.bias = None
    assert not traced.fits()


def test_a_model_that_keeps_changing_is_rarely_pinned(traced):
    for step in range(100):
        traced.model.step = step
        assert traced.fits()
    assert traced.whole < 110


def test_what_is_replaced_is_freed_at_once(traced):
    parts = traced.model.parts
    gc.collect()
    weights = [weakref.ref(each.linear.weight) for each in parts]
    parts[0].linear.weight = nn.Parameter(torch.ones(4, 4))
    assert weights[0]() is None
    parts[1].linear = nn.Linear(4, 4)
    assert weights[1]() is None
