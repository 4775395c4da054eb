"""Finds out whether a module computes one of the ops, whatever it is called.

Its code must have the op's formula. In case it has told a symbol from a tensor unnoticed, it must
also give the op's bits on small tensors of each dtype.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from portable_fusions.capture.watching import ABSENT, global_names
from portable_fusions.compat import module_state
from portable_fusions.regions import chains
from portable_fusions.regions.chains import Chain
from portable_fusions.regions.stand_ins import Assumptions, StandIn
from portable_fusions.regions.symbols import Recorder, Symbol
from portable_fusions.regions.tables import Tables
from portable_fusions.runtime.fused import Fused
from portable_fusions.spec import DTYPES
from portable_fusions.verify import bits, stock
from portable_fusions.verify.samples import Samples

# Runs the module's code on the op's operands. Its first argument refuses what cannot be followed.
Code = Callable[..., Any]

_WIDEST_HEAD = 512  # eager's RMSNorm is one kernel too, and slow only on rows as narrow as this


class Norm(NamedTuple):
    op: Chain
    weight: str
    eps: float


class Activation(NamedTuple):
    op: Chain


class GatedMLP(NamedTuple):
    """``op`` takes the results of ``projections``, and ``linear_op`` their input and weights."""

    op: Chain
    linear_op: Fused
    projections: tuple[str, ...]
    down: str
    calls_up_first: bool


class Rotary(NamedTuple):
    """The module's ``forward`` calls the op by this global name."""

    op: Chain
    helper: str


Finding = Norm | Activation | GatedMLP | Rotary | Tables


def recognise(module: torch.nn.Module, assumptions: Assumptions) -> Finding | None:
    forward = assumptions.of_class(module, "forward")  # TorchScript's is no method
    forward = inspect.ismethod(forward) and inspect.unwrap(forward.__func__)
    if not inspect.isfunction(forward) or stock.eager().obstacle:
        return None
    if forward.__code__.co_argcount != 2:
        return _rotary(module, forward, assumptions)
    weights = {
        key: each for key, each in module_state.parameters(module).items() if each is not None
    }
    if not weights:
        if _has_weights(module):
            return _gated_mlp(module, assumptions)
        found = _tables(module, assumptions) if _rotary_names(forward) else None
        return found or _activation(module, assumptions)
    if [weight.ndim for weight in weights.values()] == [1] and not module_state.children(module):
        own = type(module).forward
        if own is torch.nn.RMSNorm.forward and assumptions.is_torchs(own):
            return _head_norm(module, assumptions)
        return _norm(module, *weights, assumptions=assumptions)
    return None


def _head_norm(module: torch.nn.Module, assumptions: Assumptions) -> Norm | None:
    """Torch's own RMSNorm, where its rows are too narrow for eager's kernel."""
    shape, eps = (assumptions.of_instance(module, key) for key in ("normalized_shape", "eps"))
    if assumptions.of_class(module, "weight") is not ABSENT:
        return None
    fits = type(eps) is float and len(shape) == 1 and shape[0] <= _WIDEST_HEAD and shape[0] % 4 == 0
    return Norm(chains.RMS_NORM, "weight", eps) if fits else None


def _activation(module: torch.nn.Module, assumptions: Assumptions) -> Activation | None:
    def code(refuse: Any, x: Any) -> Any:
        return StandIn(module, {}, assumptions, refuse)(x)

    def sliced(order: int, x: Any) -> Any:
        half = x.shape[-1] // 2
        return _times(torch.nn.functional.silu, order, x[..., :half], x[..., half:])

    formula, _ = _formula(code, operands=1)
    spellings: list[Code] = [sliced, functools.partial(_times, torch.nn.functional.silu)]
    for spelling, order in itertools.product(spellings, (1, -1)) if formula else ():
        if formula == _formula_of(functools.partial(spelling, order), 1):
            is_exact = _gives_bits_of(chains.PACKED_SWIGLU, code)
            return Activation(chains.PACKED_SWIGLU) if is_exact else None
    return None


def _norm(module: torch.nn.Module, weight_name: str, *, assumptions: Assumptions) -> Norm | None:
    def code(refuse: Any, x: Any, weight: Any) -> Any:
        return StandIn(module, {weight_name: weight}, assumptions, refuse)(x)

    formula, floats = _formula(code, operands=2)
    for op, eps in itertools.product((chains.LLAMA_RMS_NORM, chains.GEMMA_RMS_NORM), floats):
        if formula == _formula_of(op.fused.function, 2, (eps,)) and _gives_bits_of(
            op, code, (eps,)
        ):
            return Norm(op, weight_name, eps)
    return None


def _rotary_names(forward: Any) -> list[str]:
    names = global_names(forward.__code__)
    return [name for name in names if "rotary" in name.lower() or "rope" in name.lower()]


def _rotary(module: torch.nn.Module, forward: Any, assumptions: Assumptions) -> Rotary | None:
    for name in _rotary_names(forward):
        helper = assumptions.code.read(forward.__globals__, name)
        helper = _behind_hub_wrapper(helper, module, assumptions)
        code = functools.partial(_call_helper, helper, assumptions)
        formula, _ = _formula(code, operands=4)
        for op in (chains.HALF_ROPE, chains.PARTIAL_HALF_ROPE):
            if formula == _formula_of(op.fused.function, 4) and _gives_bits_of(op, code):
                return Rotary(op, name)
    return None


def _tables(module: torch.nn.Module, assumptions: Assumptions) -> Tables | None:
    """Its bits are checked later, on the device that it is called on."""
    # diffusers asks whether positions are NumPy's, and which devices lack fp64.
    assumptions.harmless = "numpy", "maybe_adjust_dtype_for_device"
    # All count as read, since the code may take another branch on a tensor or on a GPU.
    settings = {
        key: assumptions.of_instance(module, key) for key in vars(module) if _is_setting(key)
    }
    for key in [key for key, value in settings.items() if _is_widths(value)]:
        widths = assumptions.frozen(module, key)
        recorder = Recorder(torch.device("cpu"))
        stand_in = StandIn(module, {key: widths}, assumptions, recorder.refuse)
        formula = _formula_on_positions(stand_in, len(widths), recorder)
        thetas = dict.fromkeys(recorder.floats if formula else ())
        for theta, every_token in itertools.product(thetas, (..., slice(None))):
            expression = functools.partial(Tables(theta, widths).axis_by_axis, every_token)
            if formula == _formula_on_positions(expression, len(widths), Recorder(recorder.device)):
                return Tables(theta, widths)
    return None


def _formula_on_positions(code: Code, axes: int, recorder: Recorder) -> str | None:
    ids = Symbol(recorder, "ids")
    vars(ids)["shape"] = Symbol(recorder, "tokens"), axes
    return recorder.formula(lambda: code(ids))


def _is_setting(key: str) -> bool:
    """Whether it is an attribute of the module's author, and not torch's or a hook's."""
    return not key.startswith("_") and key not in ("forward", "training")


def _is_widths(value: Any) -> bool:
    return type(value) in (list, tuple) and {type(each) for each in value} == {int}


def _behind_hub_wrapper(helper: Any, module: torch.nn.Module, assumptions: Assumptions) -> Any:
    """The function that the `kernels` package has wrapped in a module, or else the helper itself.

    That package calls it until it gives one of its wrappers a ``forward`` from the hub.
    """
    if not isinstance(helper, torch.nn.Module) or not hasattr(helper, "kernel_layer_name"):
        return helper
    own = vars(module).get("_kernel_funcs", {})
    assumptions.of_instance(module, "_kernel_funcs")
    assumptions.inlined += [helper, *(assumptions.read(own, key) for key in own)]
    forward = assumptions.of_class(helper, "forward")
    return inspect.getclosurevars(forward).nonlocals.get("func")


def _call_helper(helper: Any, assumptions: Assumptions, refuse: Any, *operands: Any) -> Any:
    is_followed = inspect.isfunction(helper) and assumptions.follow(helper)
    return helper(*operands) if is_followed else refuse()


def _times(activate: Callable[[Any], Any], order: int, *projected: Any) -> Any:
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, -1)
    first, second = (activate(gate), up)[::order]
    return first * second


_GELU = functools.partial(torch.nn.functional.gelu, approximate="tanh")
_GATES: tuple[tuple[Chain, Fused, Any, int], ...] = (  # each with its number of projections
    (chains.SWIGLU, chains.LINEAR_SWIGLU, torch.nn.functional.silu, 2),
    (chains.GEGLU, chains.LINEAR_GEGLU, _GELU, 2),
    (chains.PACKED_SWIGLU, chains.PACKED_LINEAR_SWIGLU, torch.nn.functional.silu, 1),
)


def _gated_mlp(module: torch.nn.Module, assumptions: Assumptions) -> GatedMLP | None:
    names = [key for key, child in module.named_children() if _has_weights(child)]
    for *projections, down in itertools.permutations(names) if len(names) in (2, 3) else ():
        calls: list[tuple[str, Any]] = []
        code = functools.partial(_call_mlp, module, projections, down, assumptions, calls)
        formula, _ = _formula(code, len(projections))
        for (op, linear_op, activate, count), order in itertools.product(_GATES, (1, -1)):
            if formula is None or count != len(projections):
                continue
            expression = functools.partial(_times, activate, order)
            if formula == _formula_of(expression, count) and _gives_bits_of(op, code):
                return GatedMLP(
                    op, linear_op, tuple(projections), down, calls[0][0] != projections[0]
                )
    return None


def _has_weights(module: torch.nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


def _call_mlp(
    module: torch.nn.Module,
    projections: Sequence[str],
    down: str,
    assumptions: Assumptions,
    calls: list[tuple[str, Any]],
    refuse: Any,
    *projected: Any,
) -> Any:
    """What the MLP gives its last projection, if each of the others takes its input once.

    ``calls`` receives each projection's name and argument, in order.
    """
    first = projected[0]
    x, result = (
        (Symbol(first.recorder, "x"), Symbol(first.recorder, "result"))
        if isinstance(first, Symbol)
        else (first.clone(), first.clone())
    )
    calls.clear()

    def project(name: str, answer: Any, argument: Any) -> Any:
        calls.append((name, argument))
        return answer

    answers = zip((*projections, down), (*projected, result), strict=True)
    given = {name: functools.partial(project, name, answer) for name, answer in answers}
    returned = StandIn(module, given, assumptions, refuse)(x)
    *before, (last, product) = calls
    takes_x = sorted(name for name, argument in before if argument is x) == sorted(projections)
    if not takes_x or len(before) != len(projections) or last != down or returned is not result:
        refuse()
    return product


def _formula(code: Code, operands: int) -> tuple[str | None, list[float]]:
    """The code's formula, if it has one, and the floats in it."""
    recorder = Recorder()
    symbols = [Symbol(recorder, f"operand{position}") for position in range(operands)]
    formula = recorder.formula(lambda: code(recorder.refuse, *symbols))
    return formula, [*dict.fromkeys(recorder.floats)]


def _formula_of(
    expression: Callable[..., Any], operands: int, scalars: tuple[float, ...] = ()
) -> str:
    formula, _ = _formula(lambda refuse, *symbols: expression(*symbols, *scalars), operands)
    return formula or "this torch gives the op no formula"


def _gives_bits_of(op: Chain, code: Code, scalars: tuple[float, ...] = ()) -> bool:
    def refuse() -> NoReturn:
        raise TypeError("this has no formula")

    if stock.eager().override_of(op.fused.calls):  # which must not run one more time
        return False
    with contextlib.suppress(Exception), torch.no_grad():
        for dtype in DTYPES:
            tensors = op.example(Samples(dtype).heavy_tailed, 4, 64)
            both = op.fused.function(*tensors, *scalars), code(refuse, *tensors)
            for ours, its in zip(*both, strict=True) if type(both[0]) is tuple else [both]:
                if not bits.are_identical(ours, its):
                    return False
        return True
    return False
