"""A hypothesis strategy for programs of the compiler's primitives, and a way to hold them to eager.

A program is Python source, so that a failure can be read and run again.
"""

import dataclasses
import math
import re
from collections import Counter
from random import Random

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import portable_fusions as pf
from portable_fusions.runtime import planning
from tests.support.checks import assert_identical

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
DTYPES = [*FLOATS * 4, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
WIDTHS = [3, 8, 12, 20, 33, 64, 64, 96, 128, 128, 160, 256, 384, 1024, 1152]
NUMBERS = [0.0, -0.0, 1, 2, -3, 0.5, 0.1, -1.7, 1e-3, 7.0, 1.702, 100.0]
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -6e-8, 65504.0, 1.0, -1.0, 3e38]

# x is an earlier value, and y and z broadcast with it. m is a mask, w and b are weights, and t is
# a temporary. n is a number, d a dtype, a an axis, and i a tensor of indices along that.
# Each step is one primitive, but for those that need a view or a cast first.
# fmt: off
STEPS = [
    "{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} / {y}", "{x} + {y}", "{x} * {y}", "{x} + {n}",
    "{n} - {x}", "{x} * {n}", "{x} / {n}", "{n} / {x}", "-{x}", "{x}.abs()",
    "torch.add({x}, {y}, alpha={n})", "torch.sub({x}, {y}, alpha={n})",
    "torch.addcmul({x}, {y}, {z})", "torch.addcmul({x}, {y}, {z}, value={n})",
    "torch.lerp({x}, {y}, {n})", "torch.lerp({x}, {y}, {z})",
    "{x} ** 2", "{x} ** 3", "{x} ** 0.5", "{x} ** -0.5", "{x} ** -1", "{x} ** -2",
    "torch.view_as_real(torch.view_as_complex({x}.float().unflatten(-1, (-1, 2)))"
    " * torch.view_as_complex({y}.float().unflatten(-1, (-1, 2)))).flatten(-2)",
    "{x} < {y}", "{x} >= {n}", "{x} == {y}", "{x} != {n}", "{x} & {y}", "{x} | {m}", "~{x}",
    "torch.logical_xor({x}, {y})", "torch.logical_not({x})",
    "torch.where({m}, {x}, {y})", "torch.where({m}, {x}, {n})", "{x}.masked_fill({m}, {n})",
    "{x}.clamp(-1, {n})", "{x}.clamp(min={n})", "{x}.clamp(max={y})",
    "torch.maximum({x}, {y})", "torch.minimum({x}, {y})",
    "{x}.to({d})", "{x}.to({d})", "{x}.float()", "{x}.type_as({y})",
    "{x}.exp()", "{x}.log()", "{x}.sin()", "{x}.cos()", "{x}.tanh()", "{x}.sqrt()", "{x}.rsqrt()",
    "{x}.sigmoid()", "F.silu({x})", "F.gelu({x})", "F.gelu({x}, approximate='tanh')", "F.relu({x})",
    "F.leaky_relu({x}, {n})", "F.softplus({x})", "F.mish({x})",
    "{x}[..., 1:] * {n}", "{x}[..., ::2] + {x}[..., 1::2]",
    "{x}.chunk(2, {a})[1] - {x}.chunk(2, {a})[0]",
    "{x}[:1].expand_as({x}) + {y}", "{x}.transpose(0, {a}).contiguous()",
    "{x}.transpose(0, {a}) + {n}",
    "{x}.flatten(-2) + {n}", "{x}.unflatten(-1, (4, -1)) * {n}", "{x}.clone()",
    "torch.cat([{x}, {y}], {a})", "torch.cat([{x}[..., 1:], {x}[..., :1]], -1)",
    "torch.stack([{x}, {y}], {a})", "torch.stack([{x}, {y}], -1).flatten(-2)",
    "{x}.repeat(2, *[1] * ({x}.ndim - 1), 2)", "{x}.roll(3, {a})",
    "{x}.repeat_interleave(2, {a})", "F.pad({x}, (0, 8))", "F.pad({x}, (0, 0, 1, -1), value={n})",
    "{x}.index_select({a}, {i})", "F.embedding({i}, {x})", "{x}.movedim({a}, 0)[{i}]",
    "{x}.movedim({a}, -1)[..., {i}]", "{x} // 3", "{x} % 5",
    "{x}.movedim({a}, -1).gather(-1, {i}.expand(*{x}.movedim({a}, -1).shape[:-1], -1))",
    "{t}.add_({y})", "{t}.mul_({n})", "{t}.clamp_(max={n})", "F.silu({t}, inplace=True)",
    "{t}.masked_fill_({m}, {n})", "write({t}, slice(None, None, 2), {y})",
    "write({t}, slice(2, None), {n})",
    "{x}.sum(-1)", "{x}.sum(-1, keepdim=True)", "{x}.mean(-1, keepdim=True)",
    "{x}.amax(-1, keepdim=True)", "torch.linalg.vector_norm({x}, dim=-1, keepdim=True)",
    "{x}.sum({a})", "{x}.mean({a}, keepdim=True)", "{x}.amax({a})", "{x}.sum((0, 1))",
    "torch.linalg.vector_norm({x}, dim={a})", "({x}[..., None] * {y}[..., None, :4]).sum({a})",
    "F.layer_norm({x}, {x}.shape[-1:])", "F.layer_norm({x}, {x}.shape[-1:], {w}, {b}, 1e-6)",
    "F.rms_norm({x}, {x}.shape[-1:])", "F.rms_norm({x}, {x}.shape[-1:], {w}, 1e-5)",
]
# fmt: on


def write(target, columns, value):
    target[..., columns] = value[..., columns] if isinstance(value, torch.Tensor) else value
    return target


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple
    strides: tuple
    offset: int
    dtype: torch.dtype
    bound: int | None = None  # of indices

    def make(self, device, seed, *, has_specials=True):
        generator = torch.Generator().manual_seed(seed)
        count = (
            self.offset
            + 1
            + sum(s * (n - 1) for n, s in zip(self.shape, self.strides, strict=True))
        )
        if self.dtype.is_floating_point:
            memory = torch.randn(count, generator=generator) * [1.0, 1.0, 1e-3, 50.0, 3.0][seed % 5]
            share = [0.0, 0.002, 0.3][seed % 3] * has_specials
            specials = torch.tensor(SPECIALS)[
                torch.randint(len(SPECIALS), (count,), generator=generator)
            ]
            memory = torch.where(torch.rand(count, generator=generator) < share, specials, memory)
        else:
            low, high = (
                (0, 2) if self.dtype == torch.bool else (0, self.bound) if self.bound else (-50, 50)
            )
            memory = torch.randint(low, high, (count,), generator=generator)
        return memory.to(self.dtype).to(device).as_strided(self.shape, self.strides, self.offset)


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    inputs: tuple

    def __repr__(self):
        return "\n".join([self.source, *map(repr, self.inputs)])

    def function(self):
        namespace = {"torch": torch, "F": F, "write": write, "__name__": "random_program"}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, device, seed):
        return [each.make(device, seed + 31 * i) for i, each in enumerate(self.inputs)]


def _input(random, shape, dtype, bound=None):
    """Mostly dense, and otherwise permuted, padded, stepped, expanded or offset."""
    axes, strides, extent = list(range(len(shape))), [0] * len(shape), 1
    kind = random.choice(
        ["dense"] * 6 + ["padded", "outer", "any", "stepped", "expanded", "offset"]
    )
    if kind in ("outer", "any"):
        fixed = axes[-1:] * (kind == "outer")
        axes = [
            *random.sample([each for each in axes if each not in fixed], len(axes) - len(fixed)),
            *fixed,
        ]
    for axis in reversed(axes):
        if kind == "expanded" and axis == axes[0] != axes[-1]:
            continue
        strides[axis] = extent * (2 if kind == "stepped" and axis == axes[-1] else 1)
        extent = strides[axis] * shape[axis] + (kind == "padded") * random.choice([1, 8, 16])
    return Input(
        tuple(shape), tuple(strides), (kind == "offset") * random.choice([1, 4, 8]), dtype, bound
    )


class _Builder:
    """Each step is tried on the CPU, and is kept only if eager takes it."""

    def __init__(self, random):
        self.random, self.inputs, self.lines = random, [], []
        self.values = {"torch": torch, "F": F, "write": write}
        self.names, self.temporaries, self.used = [], [], set()
        outer = [random.choice([1, 2, 3, 5, 17]) for _ in range(random.choice([1, 2, 2, 3]))]
        self.dtype = random.choice(FLOATS)
        self.names.append(self._new_input([*outer, random.choice(WIDTHS)], self.dtype))

    def _new_input(self, shape, dtype, bound=None):
        name = f"a{len(self.inputs)}"
        self.inputs.append(_input(self.random, shape, dtype, bound))
        self.values[name] = self.inputs[-1].make("cpu", 0)
        return name

    def _beside(self, x):
        random, shape = self.random, self.values[x].shape
        alike = [
            each for each in self.names if self.values[each].shape in (shape, (*shape[:-1], 1))
        ]
        if random.random() < 0.55:
            return random.choice(alike)
        if random.random() < 0.5:
            shape = [random.choice([size, size, 1]) for size in shape][
                random.choice([0, 0, 1, 9]) :
            ]
        return self._new_input(
            shape, random.choice([self.values[x].dtype, self.dtype, random.choice(DTYPES)])
        )

    def add_step(self):
        random, inputs = self.random, len(self.inputs)
        text = random.choice(STEPS)
        x = random.choice([self.names[-1]] * 3 + self.names[-4:])
        value = self.values[x]
        if not value.ndim or ("{t}" in text and x not in self.temporaries):
            return
        if re.search("mean|norm", text) and not value.is_floating_point():
            return
        axis = 0 if "embedding" in text else random.randrange(value.ndim)
        makers = {
            **dict.fromkeys("xt", lambda: x),
            **dict.fromkeys("yz", lambda: self._beside(x)),
            **dict.fromkeys("wb", lambda: self._new_input(value.shape[-1:], value.dtype)),
            "m": lambda: self._new_input(value.shape[random.choice([0, -1]) :], torch.bool),
            "i": lambda: self._new_input(
                [random.choice([1, 4, 8])], torch.int64, value.shape[axis]
            ),
            "n": lambda: f"({random.choice(NUMBERS)!r})",
            "d": lambda: random.choice(DTYPES),
            "a": lambda: axis,
        }
        given = {key: make() for key, make in makers.items() if f"{{{key}}}" in text}
        text, name = text.format(**given), f"v{len(self.lines)}"
        try:
            result = eval(text, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError):
            result = None
        if (
            result is None
            or not 0 < result.numel() <= 2**17
            or result.ndim > 5
            or _is_racy(text, given)
        ):
            del self.inputs[inputs:]
            return
        self.values[name] = result
        self.lines.append(f"{name} = {text}")
        self.used.update(given.values())
        self.names.append(name)
        if not any(
            result.untyped_storage() is self.values[f"a{i}"].untyped_storage()
            for i in range(len(self.inputs))
        ):
            self.temporaries.append(name)

    def program(self):
        results = [n for n in self.names[1:] if n not in self.used or self.random.random() < 0.1]
        head = f"def program({', '.join(f'a{i}' for i in range(len(self.inputs)))}):"
        return Program(
            "\n    ".join([head, *self.lines, f"return {', '.join(results)},"]), tuple(self.inputs)
        )


def _is_racy(text, given):
    return text.startswith("write") and given.get("y") == given["t"]


@st.composite
def programs(draw, share=0):
    """Hypothesis favours a few integers, so without the ``share`` processes would repeat work."""
    random = Random(f"{share} {draw(st.integers())}")
    builder, count = _Builder(random), random.randint(2, 20)
    while len(builder.lines) < count:
        builder.add_step()
    return builder.program()


def run(program, device, monkeypatch, value_sets):
    """Holds the fused program to eager. Counts its ATen ``steps``, and those ``fused`` in kernels.

    Any other key is why a step was left.
    """
    function, counts, planned = program.function(), Counter(), []
    plan = planning._run

    def noting(request, recorded, stages, *rest):
        planned.extend(stages)
        return plan(request, recorded, stages, *rest)

    fused = pf.fuse(function)
    with monkeypatch.context() as patch:
        patch.setattr(planning, "_run", noting)
        for seed in range(value_sets + 1):  # the first call runs the function's own code
            ours, eagers = (each(*program.arguments(device, seed)) for each in (fused, function))
            for pair in zip(ours, eagers, strict=True):
                assert_identical(*pair)
            assert _sharing(ours) == _sharing(eagers)
    arguments = tuple(program.arguments(device, 0))
    counts["steps"] = len(
        planning.Request(None, function, frozenset(), arguments, ()).program().steps
    )
    counts["fused"] = sum(len(each.steps) for each in planned if isinstance(each, planning.Group))
    if counts["fused"] < counts["steps"]:
        counts.update(
            pf.explain(fused, *arguments).reason.rpartition(": using")[0].split("; ")
            if planned
            else [pf.explain(fused, *arguments).reason]
        )
    return counts


def _sharing(tensors):
    return [(a is b, a.untyped_storage() is b.untyped_storage()) for a in tensors for b in tensors]
