"""Generated kernels that are each wrong in one small way, made by rewriting a line of their text.

Each function of a kernel yields ``(line's number, new line)`` for every place where its fault can
change a bit.
"""

import contextlib
import dataclasses
import re
from unittest import mock

import torch

from portable_fusions.compiler import grouping
from portable_fusions.runtime import obstacles

_STEP = r"\s*(\w+) = (?:rounded\()?{}(?:, (tl\.\w+), GUARD\))?"
_PRODUCT = re.compile(_STEP.format(r"(\w+) \* (\w+)"))
_SUM = re.compile(_STEP.format(r"(\w+) ([-+]) (\w+|1\.0)"))
_ACCUMULATION = re.compile(r"\s*(sums_\d+) \+= (\w+)")
_PARTS = re.compile(r"\s*(\w+), (\w+) = (pairs|halves)\((\w+)\)")
_ROUNDING = re.compile(r"\s*(\w+) = rounded\(.*, (tl\.b?float16), GUARD\)")
_STORE = re.compile(r"(\s*)tl\.store\((out_[^,]*), (\w+)(?:, (.*))?\)")


@contextlib.contextmanager
def rewriting(rewrite):
    """Every kernel of a plan passes through this function. A primitive's own check is spared."""
    honest = grouping.kernel_of
    obstacles.forget()
    with mock.patch.object(grouping, "kernel_of", lambda *given: rewrite(honest(*given))):
        yield
    obstacles.forget()


def kernels_of(call):
    """The distinct kernels that the call generates."""
    made = {}
    with rewriting(lambda kernel: made.setdefault(kernel.lines, kernel) and kernel):
        call()
    return list(made.values())


def planting(victim, number, line):
    """A context in which that kernel has another line."""
    lines = (*victim.lines[:number], line, *victim.lines[number + 1 :])
    assert lines != victim.lines
    return rewriting(
        lambda each: dataclasses.replace(each, lines=lines) if each.lines == victim.lines else each
    )


def _matches(pattern, kernel):
    found = enumerate(map(pattern.fullmatch, kernel.lines))
    return [(number, match) for number, match in found if match]


def _is_computed_with(name, kernel):
    """Otherwise it is only stored, which rounds it anyway."""
    uses = [line for line in kernel.lines if re.search(rf"(= .*|\(.*)\b{name}\b", line)]
    return any("tl.store(" not in line and "interleaved(" not in line for line in uses)


def dropped_rounding(kernel):
    for number, match in _matches(_ROUNDING, kernel):
        if _is_computed_with(match[1], kernel) and not match[1].startswith("neg_"):  # it is exact
            yield number, match[0].replace(f"{match[2]}, GUARD)", "tl.float32, GUARD)")


def _products(kernel):
    """The factors of each variable that is a product, unless fp32 holds it exactly."""
    narrow = {match[1] for _, match in _matches(_ROUNDING, kernel)}
    narrow |= {line.split()[0] for line in kernel.lines if line.endswith(").to(tl.float32)")}
    if all(use.order.width.bit_count() == 1 for use in kernel.uses if use.order):
        narrow |= {"total_0", "factor_0"}  # a mean's factor is then a power of two
    factors = {
        match[1]: (match[2], match[3])
        for _, match in _matches(_PRODUCT, kernel)
        if match[1] in narrow or not {match[2], match[3]} <= narrow
    }
    for _, match in _matches(_PARTS, kernel):
        for side in (0, 1) if match[4] in factors else ():
            factors[match[1 + side]] = [f"{match[3]}({x})[{side}]" for x in factors[match[4]]]
    return factors


def contraction(kernel):
    """A product goes into the next sum unrounded, as a compiler likes to have it."""
    factors = _products(kernel)
    for number, match in _matches(_SUM, kernel):
        _, left, sign, right, _ = match.groups()
        terms = (left, ""), (right, " * -1.0" * (sign == "-"))
        for (product, negation), other in (terms, terms[::-1]):
            if product in factors:
                a, b = factors[product]
                fused = f"tl.fma({a}{negation}, {b}, {''.join(other)})"
                yield number, match[0].replace(f"{left} {sign} {right}", fused)
    for number, match in _matches(_ACCUMULATION, kernel):
        if match[2] in factors and match[0].startswith(" "):  # in a loop, so the sum is not zero
            fused = f"= tl.fma({', '.join(factors[match[2]])}, {match[1]})"
            yield number, match[0].replace(f"+= {match[2]}", fused)


def tritons_own_minus(kernel):
    """Which subtracts from zero."""
    for number, match in _matches(re.compile(r"\s*neg_\d+ = .*?(\w+) \* -1\.0.*"), kernel):
        yield number, match[0].replace(f"{match[1]} * -1.0", f"0.0 - {match[1]}")


def _stored(kernel, value="{x}", mask=None):
    dtypes = {store.value.dtype for store in kernel.body.stores}
    tiny = min(torch.finfo(dtype).tiny for dtype in dtypes)
    for number, match in _matches(_STORE, kernel):
        indent, pointers, name, inside = match.groups()
        masks = " & ".join(f"({each})" for each in (inside, mask) if each) or None
        spoiled = value.format(x=f"{name}.to(tl.float32)", tiny=tiny)
        yield number, f"{indent}tl.store({pointers}, {spoiled}, {masks})"


def lost_negative_zero(kernel):
    return _stored(kernel, "tl.where({x} == 0.0, 0.0, {x})")


def lost_nan(kernel):
    return _stored(kernel, 'tl.where({x} != {x}, float("inf"), {x})')


def flushed_subnormals(kernel):
    return _stored(kernel, "tl.where(tl.abs({x}) < {tiny}, {x} * 0.0, {x})")


def unwritten_tail(kernel):
    return _stored(kernel, mask="(index + 1 < total.to(tl.uint32))[:, None]")


def flattened_out(kernel):
    """The result's rows are taken to follow each other without a gap."""
    for number, line in enumerate(kernel.lines):
        if line.startswith("out_0 = seek(") and "out_0_stride_1, 1)" in line:
            yield number, line.replace("out_0_stride_1, 1)", "columns, 1)")


def wrong_only_at_12345(kernel):
    """No probe gives that result in fp32."""
    return _stored(kernel, "tl.where({x} == 12345.0, 0.0, {x})")


FAULTS = (
    *(dropped_rounding, contraction, tritons_own_minus, lost_negative_zero),
    *(lost_nan, flushed_subnormals, unwritten_tail, flattened_out),
)
