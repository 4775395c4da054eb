"""The pointwise primitives: how eager computes each, in Triton's words. One row is one primitive.

A formula names the ATen op's own parameters. Tensors among them are first cast to their common
dtype, and floats are then widened to fp32. Python's numbers stay fp32. The result is rounded once.
``lib`` is the vendor's math library, and ``{dtype}`` the common dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from portable_fusions.backends.registry import TABLE
from portable_fusions.spec import DTYPES

FLOATS = DTYPES
INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
BOOL = (torch.bool,)
NUMBERS = FLOATS + INTEGERS
ALL = NUMBERS + BOOL

ANY_NUMBER = object()  # in ``when``: a Python number, and no tensor
POSITIVE = object()  # such a number
ANYTHING = object()  # but None


@dataclass(frozen=True, eq=False)
class Primitive:
    """For the ops of these ``names``, on the dtypes that it ``takes``, ``when`` the arguments fit.

    ``formulas`` are candidates. Where there are several, or one is ``doubtful`` or uses ``lib``,
    the gate tries them alone and takes the first that has eager's bits.
    """

    names: tuple[str, ...]
    formulas: tuple[str, ...]
    takes: tuple[torch.dtype, ...]
    when: Mapping[str, Any]
    kind: Literal["rounds", "exact", "compares", "logic"] = "rounds"
    doubtful: bool = False
    eager: Callable[..., torch.Tensor] | None = None  # where that is not the ATen op

    def fits(self, arguments: Mapping[str, Any]) -> bool:
        return fits(self.when, arguments)


def fits(when: Mapping[str, Any], arguments: Mapping[str, Any]) -> bool:
    def holds(wanted: Any, given: Any) -> bool:
        if wanted is ANY_NUMBER or wanted is POSITIVE:
            return isinstance(given, int | float) and (wanted is ANY_NUMBER or given > 0)
        return given is not None if wanted is ANYTHING else bool(given == wanted)

    return all(holds(wanted, arguments.get(name)) for name, wanted in when.items())


def row(
    names: str,
    *formulas: str,
    takes: tuple[torch.dtype, ...] = FLOATS,
    when: Mapping[str, Any] | None = None,
    **traits: Any,
) -> Primitive:
    return Primitive(tuple(names.split()), formulas, takes, when or {}, **traits)


def _inverse(number: float) -> float:
    return 1 / number if number else math.copysign(math.inf, number)


# Numbers that a formula may name beside the op's own, each made from the parameter given here.
DERIVED: dict[str, tuple[str, Callable[[float], float]]] = {
    "zero": ("dtype", lambda dtype: 0),
    "inverse": ("other", _inverse),
    "inverse_in_fp32": (
        "other",
        lambda other: _inverse(torch.tensor(other, dtype=torch.float32, device="cpu").item()),
    ),
}

_CUBIC = "0.7978845608028654 * tl.fma(0.044715, {self} * {self} * {self}, {self})"
_SQUARE = "rounded({self} * {self}, {dtype}, GUARD)"
_FLOORED = "{self} // {other} - ({self} % {other} < 0).to({dtype})"  # Triton's round towards zero
_UNROUNDED = {"rounding_mode": None}

# The first row that fits is taken.
# fmt: off
TABLE_OF_PRIMITIVES = (
    row("add", "{self} + 1.0", when={"other": 1, "alpha": 1}),  # which can stay in 16 bits
    row("add", "{self} + {other}", takes=NUMBERS, when={"alpha": 1}),
    row("add", "tl.fma({other}, {alpha}, {self})", doubtful=True),
    row("add", "{self} + {other} * {alpha}", takes=INTEGERS),
    row("sub", "{self} - {other}", takes=NUMBERS, when={"alpha": 1}),
    row("sub", "tl.fma({other}, {alpha} * -1.0, {self})", doubtful=True),
    row("sub", "{self} - {other} * {alpha}", takes=INTEGERS),
    row("rsub", "{other} - {self}", takes=NUMBERS, when={"alpha": 1}),
    row("rsub", "tl.fma({self}, {alpha} * -1.0, {other})", doubtful=True),
    row("mul", "{self} * {other}", takes=NUMBERS),
    row("div", "{self} * {inverse}", "{self} * {inverse_in_fp32}", "tl.div_rn({self}, {other})",
        when={"other": ANY_NUMBER, **_UNROUNDED}),
    row("div", "tl.div_rn({self}, {other})", when=_UNROUNDED),
    row("div", _FLOORED, takes=INTEGERS, when={"other": POSITIVE, "rounding_mode": "floor"}),
    row("floor_divide", _FLOORED, takes=INTEGERS, when={"other": POSITIVE}),
    row("remainder", "{self} % {other} + {other} * ({self} % {other} < 0).to({dtype})",
        takes=INTEGERS, when={"other": POSITIVE}),
    row("floor_divide remainder", TABLE, when={"other": ANY_NUMBER}),
    row("reciprocal", "tl.div_rn(1.0, {self})"),
    # Triton's own minus loses the sign of zero. Rounding changes nothing, but keeps it in 16 bits.
    row("neg", "{self} * -1.0"),
    row("neg", "-{self}", takes=INTEGERS),
    row("abs", "tl.abs({self})", takes=NUMBERS, kind="exact"),
    row("addcmul", "tl.fma({tensor1}, {tensor2}, {self})",
        "{self} + rounded({tensor1} * {tensor2}, tl.float32, GUARD)", when={"value": 1}),
    row("addcmul", "tl.fma({tensor1} * {tensor2}, {value}, {self})",
        "tl.fma({value} * {tensor1}, {tensor2}, {self})"),
    row("lerp", "tl.where(tl.abs({weight}) < 0.5, tl.fma({weight}, {end} - {self}, {self}), "
        "tl.fma(({end} - {self}) * -1.0, 1.0 - {weight}, {end}))", doubtful=True),

    row("pow", "{self}", takes=NUMBERS, when={"exponent": 1}, kind="exact"),
    row("pow", "{self} * {self}", takes=NUMBERS, when={"exponent": 2}),
    row("pow", _SQUARE + " * {self}", when={"exponent": 3}, doubtful=True),
    row("pow", "{self} * {self} * {self}", takes=INTEGERS, when={"exponent": 3}),
    row("pow", "tl.sqrt_rn({self})", when={"exponent": 0.5}, doubtful=True),
    row("pow", "rsqrt({self})", when={"exponent": -0.5}, doubtful=True),
    row("pow", "tl.div_rn(1.0, {self})", when={"exponent": -1}, doubtful=True),
    row("pow", f"tl.div_rn(1.0, {_SQUARE})", when={"exponent": -2}, doubtful=True),
    row("pow", TABLE, when={"exponent": ANY_NUMBER}),

    row("exp", "lib.exp({self})"),
    row("log", "lib.log({self})"),
    row("log1p", "lib.log1p({self})"),
    row("sin", "lib.sin({self})"),
    row("cos", "lib.cos({self})"),
    row("tanh", "lib.tanh({self})"),
    row("erf", "lib.erf({self})"),
    row("sqrt", "tl.sqrt_rn({self})", doubtful=True),
    row("rsqrt", "rsqrt({self})", doubtful=True),
    row("sigmoid", "tl.div_rn(1.0, 1.0 + lib.exp(-{self}))"),
    row("silu", "tl.div_rn({self}, 1.0 + lib.exp(-{self}))"),
    row("gelu", "0.5 * {self} * (1.0 + lib.tanh(" + _CUBIC + "))", when={"approximate": "tanh"}),
    row("gelu", "{self} * 0.5 * (1.0 + lib.erf({self} * 0.7071067811865476))"),
    row("softplus", "tl.where({self} * {beta} > {threshold}, {self}, "
        "tl.div_rn(lib.log1p(lib.exp({self} * {beta})), {beta}))"),
    row("mish", "{self} * lib.tanh(lib.log1p(lib.exp({self})))"),
    row("leaky_relu", "tl.where({self} > 0, {self}, {self} * {negative_slope})"),

    # Which zero these keep is the compiler's choice.
    row("relu", "larger({self}, 0)", takes=NUMBERS, kind="exact", doubtful=True),
    row("maximum", "larger({self}, {other})", takes=NUMBERS, kind="exact", doubtful=True),
    row("minimum", "smaller({self}, {other})", takes=NUMBERS, kind="exact", doubtful=True),
    row("clamp", "smaller(larger({self}, {min}), {max})", takes=NUMBERS,
        when={"min": ANYTHING, "max": ANYTHING}, doubtful=True),
    row("clamp clamp_min", "larger({self}, {min})", takes=NUMBERS, when={"min": ANYTHING},
        doubtful=True),
    row("clamp clamp_max", "smaller({self}, {max})", takes=NUMBERS, doubtful=True),

    row("eq", "{self} == {other}", takes=ALL, kind="compares"),
    row("ne", "{self} != {other}", takes=ALL, kind="compares"),
    row("lt", "{self} < {other}", takes=NUMBERS, kind="compares"),
    row("le", "{self} <= {other}", takes=NUMBERS, kind="compares"),
    row("gt", "{self} > {other}", takes=NUMBERS, kind="compares"),
    row("ge", "{self} >= {other}", takes=NUMBERS, kind="compares"),
    row("logical_and", "{self} & {other}", takes=BOOL, kind="logic"),
    row("logical_or", "{self} | {other}", takes=BOOL, kind="logic"),
    row("logical_xor", "{self} ^ {other}", takes=BOOL, kind="logic"),
    row("logical_not", "{self} == 0", takes=BOOL, kind="logic"),
    row("bitwise_and", "{self} & {other}", takes=INTEGERS + BOOL),
    row("bitwise_or", "{self} | {other}", takes=INTEGERS + BOOL),
    row("bitwise_xor", "{self} ^ {other}", takes=INTEGERS + BOOL),
    row("bitwise_not", "{self} == 0", takes=BOOL),
    row("bitwise_not", "~{self}", takes=INTEGERS[1:]),
    row("mul", "{self} & {other}", takes=BOOL),
    row("add", "{self} | {other}", takes=BOOL, when={"alpha": 1}),
    row("where", "tl.where({condition}, {self}, {other})", takes=ALL, kind="exact"),
    row("masked_fill", "tl.where({mask}, {value}, {self})", takes=ALL, when={"value": ANY_NUMBER}),
)
# fmt: on
MASKS = "condition", "mask"  # the parameters that stay boolean


def _complex_product(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, d: torch.Tensor) -> Any:
    a, b, c, d = torch.broadcast_tensors(a, b, c, d)
    return torch.complex(a, b) * torch.complex(c, d)


# (a + bi)(c + di)
COMPLEX_PRODUCT = (
    row(
        "mul",
        "tl.fma({a}, {c}, {b} * {d} * -1.0)",
        "tl.fma({b} * -1.0, {d}, {a} * {c})",
        eager=lambda **parts: _complex_product(**parts).real,
    ),
    row(
        "mul",
        "tl.fma({a}, {d}, {b} * {c})",
        "tl.fma({b}, {c}, {a} * {d})",
        eager=lambda **parts: _complex_product(**parts).imag,
    ),
)


def _cast(formula: str, **traits: Any) -> Primitive:
    return row("to", formula, eager=lambda self, dtype: self.to(dtype), **traits)


def _of_one(name: str, formula: str, reduce: Callable[..., torch.Tensor]) -> Primitive:
    return row(name, formula, doubtful=True, eager=lambda self: reduce(self[..., None], dim=-1))


# Reductions of a single element. A sum starts from +0, so -0 is lost.
OF_ONE = {
    "sum": _of_one("sum", "{self} + 0.0", torch.sum),
    "mean": _of_one("mean", "{self} + 0.0", torch.mean),
    "amax": _of_one("amax", "{self}", torch.amax),
    "norm": _of_one("norm", "tl.abs({self})", torch.linalg.vector_norm),
}
CONSTANT = row("full", "{value}", takes=ALL)
_WIDENED, _NARROWED = _cast("{self}", kind="exact"), _cast("{self}")
# The zero is an argument, and so hides a cast from the compiler. That would go straight to bf16,
# where eager rounds to fp32 first, and would fold a math function of a constant in its own way.
_TO_FLOAT, _TO_BOOL = _cast("{self}.to(tl.float32) + {zero}.to(tl.float32)"), _cast("{self} != 0")
# It would also add two bf16 values in fp16 if that is where their sum goes, out of range or not.
_BESIDE_BF16 = _cast("{self} - {zero}")
_TO_INTEGER = _cast("{self}.to({result})")
# C++ leaves these open for NaN and for values out of range, which the compiler takes for absent.
_TRUNCATED = row(
    "to",
    "{self}.to({result}) ^ {zero}.to({result})",
    "({self}.to(tl.int32) ^ {zero}.to(tl.int32)).to({result})",
    "({self}.to(tl.int64) ^ {zero}.to(tl.int64)).to({result})",
    eager=_TO_INTEGER.eager,
)


def cast(source: torch.dtype, result: torch.dtype, around: Container[torch.dtype]) -> Primitive:
    """``around`` are all the dtypes in its program."""
    if (source, result) == (torch.float32, torch.float16) and torch.bfloat16 in around:
        return _BESIDE_BF16
    if result == torch.bool:
        return _TO_BOOL
    if result in INTEGERS:
        return _TRUNCATED if source in FLOATS else _TO_INTEGER
    if source in FLOATS:
        return _WIDENED if result == torch.float32 else _NARROWED
    return _TO_FLOAT


BY_NAME: dict[str, list[Primitive]] = {}
for _primitive in TABLE_OF_PRIMITIVES:
    for _name in _primitive.names:
        BY_NAME.setdefault(_name, []).append(_primitive)
