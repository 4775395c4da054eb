"""Completes Dynamo's guards on this library's traces. Import it late."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _guards
from torch._dynamo import guards, source, symbolic_convert


def add_guards(make: Callable[[list[Any], list[types.CodeType]], list[Any]]) -> None:
    """From a backend: complete the guards of its trace, when Dynamo builds them.

    ``make`` is given the objects that the trace has used and the code that it has followed. The
    trace holds only while the functions that it returns all say so.
    """
    output = symbolic_convert.InstructionTranslator.current_tx().output
    existing, followed = output.guards, output.tracing_context.traced_code

    def build(maker: Any, _: Any) -> None:
        # It would skip all of a module's guards while none of its dicts is written to.
        maker.guard_manager.find_tag_safe_roots = lambda: None
        values = []
        for guard, value in _guarded(existing, maker.scope):
            values.append(value)
            kind = guard.inner_create_fn().__name__
            if kind == "EMPTY_NN_MODULE_HOOKS_DICT":
                if "_backward_" not in guard.name or torch.is_grad_enabled():
                    maker.SEQUENCE_LENGTH(guard)  # which Dynamo skips by default
            elif isinstance(value, torch.Tensor):
                # Else its guard is skipped while the dict that holds it is not written to.
                with torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False):
                    maker.get_guard_manager(guard)
            elif _has_twins(value, is_constant=kind in ("CONSTANT_MATCH", "EQUALS_MATCH")):
                _require(maker.get_guard_manager(guard), functools.partial(_reads, repr(value)))
        _require(maker.guard_manager.root, functools.partial(_all_hold, make(values, followed)))

    existing.add(_guards.Guard(source.LocalSource(""), build))  # whose name is sorted first


def _guarded(existing: Any, scope: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    for guard in sorted(existing, key=_guards.Guard.sort_key):
        try:
            value = eval(guard.name, dict(guards._get_closure_vars()), scope)
        except Exception:  # it is about no object, or about one that is absent
            continue
        yield guard, value


def _has_twins(value: Any, *, is_constant: bool) -> bool:
    """To Dynamo's guards -0.0 is 0.0, and inside a tuple 1.0 is 1."""
    if type(value) in (tuple, list):
        return is_constant and any(type(each) in (int, float, bool, tuple) for each in value)
    return type(value) is float and value == 0


def _all_hold(tests: list[Callable[[], bool]], variables: Any) -> bool:
    for test in tests:  # noqa: SIM110 (a generator is slower)
        if not test():
            return False
    return True


def _reads(text: str, value: Any) -> bool:
    return repr(value) == text


def _require(manager: Any, test: Callable[[Any], bool]) -> None:
    arguments = test, ["what portable_fusions watches is as it was"]
    try:
        manager.add_lambda_guard(*arguments, None)
    except TypeError:  # before guards had a stack
        manager.add_lambda_guard(*arguments)
