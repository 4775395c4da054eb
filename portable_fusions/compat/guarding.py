"""Completes Dynamo's guards on this library's traces. Import it late."""

from __future__ import annotations

import enum
import functools
import re
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _guards
from torch._dynamo import guards, source, symbolic_convert

Read = tuple[dict[str, Any], str]  # a namespace, and a name in it

# Else the guards on a tensor are skipped while the dict that holds it is not written to.
LOOK_AT_TENSORS = {"skip_tensor_guards_with_matching_dict_tags": False}

_GLOBAL = re.compile(r"G\['__import_\w+'\](\.\w+)*|G\['__builtins_dict_\w+'\]\['\w+'\]")
_OF_IDENTITY = {
    *("ID_MATCH", "BUILTIN_MATCH", "CLASS_MATCH", "MODULE_MATCH", "PYMODULE_MATCH"),
    *("FUNCTION_MATCH", "CLOSURE_MATCH", "CONSTANT_MATCH", "DUPLICATE_INPUT"),
}
_HOOKS = {f"_global_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre")}
_UNIQUE = (
    *(types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type),
    *(bool, types.NoneType, torch.dtype),
)


class Question(enum.Enum):
    """What a guard asks of its object."""

    IDENTITY = enum.auto()  # or its class, or a function's code
    PRESENCE = enum.auto()
    VALUE = enum.auto()
    KEYS = enum.auto()  # or its length
    LAYOUT = enum.auto()


# Whether a guard on the objects with these spellings is taken over.
Settler = Callable[[list[str], Question], bool]

_QUESTIONS = {
    **dict.fromkeys(_OF_IDENTITY, Question.IDENTITY),
    **dict.fromkeys(("TYPE_MATCH", "NN_MODULE", "NONE_MATCH", "BOOL_MATCH"), Question.IDENTITY),
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH"), Question.VALUE),
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), Question.KEYS),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), Question.KEYS),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS"), Question.KEYS),
    "NOT_PRESENT_IN_GENERIC_DICT": Question.KEYS,
    "HASATTR": Question.PRESENCE,
    "TENSOR_MATCH": Question.LAYOUT,
}
_OPTIONS = {"attr", "key", "invert", "recompile_hint", "source_b", "value"}  # of those guards


def drop_settled(output: Any, settles: Settler) -> Callable[[Any], list[Any]]:
    """Take those guards from a trace whose guards have been built once.

    Returns a function from a call's variables to the tensors that are still guarded.
    """

    def is_settled(guard: Any) -> bool:
        kind, names = guard.inner_create_fn().__name__, _names(guard)
        options = getattr(guard.create_fn, "keywords", {})
        if kind == "NOT_PRESENT_IN_GENERIC_DICT":
            names = [f"object.__getattribute__({guard.name}, '__dict__')"]
        elif "attr" in options:  # from torch 2.13 on, the guard is on the attribute's owner
            names = [f"{guard.name}.{options['attr']}"] if options["attr"].isidentifier() else [""]
        is_known = kind in _QUESTIONS and _OPTIONS.issuperset(options)
        return guard.create_fn is _skip or (is_known and settles(names, _QUESTIONS[kind]))

    kept = [each for each in output.guards if not is_settled(each)]
    output.guards.inner = type(output.guards.inner)(kept)
    names = [each.name for each in kept if each.inner_create_fn().__name__ == "TENSOR_MATCH"]
    return _reader(f"[{', '.join(names)}]", output.global_scope)  # type: ignore[no-any-return]


def _reader(name: str, scope: dict[str, Any]) -> Any:
    return eval(f"lambda L: {name}", {**guards._get_closure_vars(), "G": scope})


def _names(guard: Any) -> list[str]:
    other = getattr(guard.create_fn, "keywords", {}).get("source_b")
    return [guard.name, *([_guards.Guard(other, _skip).name] if other else [])]


def reader_of(placeholder: torch.fx.Node) -> Callable[[dict[str, Any]], Any] | None:
    """From a call's variables to that input of its graph, if they alone lead to it."""
    argument = placeholder.meta.get("grapharg")
    if argument is None or argument.source is None or argument.pass_arg_as_tensor:
        return None
    name = _guards.Guard(argument.source, _skip).name
    return _reader(name, {}) if name.startswith("L[") and "G[" not in name else None


def add_guards(
    make: Callable[[list[Any], list[types.CodeType], list[Read]], list[Any]],
    new_sets: list[set[Any]],
    *,
    has_grad: bool,
) -> None:
    """From a backend: complete the guards of its trace, when Dynamo builds them.

    ``make`` is given the objects that the trace has used and the code that it has followed. The
    trace holds only while the functions that it returns all say so. It is also given global
    names that Dynamo no longer guards: each must keep its object, and a function its code.
    Backward hooks are guarded if the trace ``has_grad`` enabled anywhere. ``new_sets`` are those
    that its code has made.
    """
    output = symbolic_convert.InstructionTranslator.current_tx().output
    existing, followed = output.guards, output.tracing_context.traced_code
    tests: list[Callable[[], bool]] = []  # from the first build, which has all guards

    def build(maker: Any, _: Any) -> None:
        # It would skip all of a module's guards while none of its dicts is written to.
        maker.guard_manager.find_tag_safe_roots = lambda: None
        values, reads, orders = [], list[Read](), {}
        for guard in existing:
            found = _global_reads(guard, maker.scope["G"])
            reads.extend(found or ())
            if found is not None or _is_idle(guard, has_grad):
                guard.create_fn = _skip
        for guard, value in _guarded(existing, maker.scope):
            values.append(value)
            kind = guard.inner_create_fn().__name__
            if kind == "EMPTY_NN_MODULE_HOOKS_DICT":
                maker.SEQUENCE_LENGTH(guard)  # which Dynamo skips by default
            elif isinstance(value, torch.Tensor):
                with torch._dynamo.config.patch(LOOK_AT_TENSORS):
                    maker.get_guard_manager(guard)
            elif _has_twins(value, is_constant=kind in ("CONSTANT_MATCH", "EQUALS_MATCH")):
                test = functools.partial(_reads, value, repr(value))
                _require(maker.get_guard_manager(guard), test)
            if _may_be_reordered(value, new_sets):
                orders[guard.name] = [*value]
        for name, keys in orders.items():
            read = _reader(name, maker.scope["G"])
            _require(maker.guard_manager.root, functools.partial(_has_order, read, keys))
        tests[:] = tests or make(values, followed, reads)
        _require(maker.guard_manager.root, functools.partial(_all_hold, tests))

    existing.add(_guards.Guard(source.LocalSource(""), build))  # whose name is sorted first


def _skip(maker: Any, guard: Any) -> None:
    """In place of what builds a guard."""


def _is_idle(guard: Any, has_grad: bool) -> bool:
    """Each costs every call. Eager runs the graph, so autograd's state is its concern."""
    name, kind = guard.name.rpartition(".")[2], guard.inner_create_fn().__name__
    if kind == "EMPTY_NN_MODULE_HOOKS_DICT":  # with no hook, its options do not matter
        return name.endswith("_with_kwargs") or (name.startswith("_backward_") and not has_grad)
    return bool(kind == "AUTOGRAD_SAVED_TENSORS_HOOKS" or (kind == "TYPE_MATCH" and name in _HOOKS))


def _global_reads(guard: Any, scope: dict[str, Any]) -> list[Read] | None:
    """The way to its objects, if that leads through Python modules alone and each is unique."""
    if guard.inner_create_fn().__name__ not in _OF_IDENTITY:
        return None
    found: list[Read] = []
    for name in _names(guard):
        if not _GLOBAL.fullmatch(name):
            return None
        _, first, *rest = re.findall(r"\w+", name)
        value = scope[first]
        for each in rest:
            namespace = vars(value) if type(value) is types.ModuleType else {}
            namespace = value if name.endswith("]") else namespace
            if each not in namespace:
                return None
            found.append((namespace, each))
            value = namespace[each]
        if not isinstance(value, _UNIQUE) or _is_passing(value):
            return None
    return found


def _is_passing(value: Any) -> bool:
    """Whether it may be made anew for each call. Dynamo then guards its code alone."""
    is_function = isinstance(value, types.FunctionType)
    return is_function and bool(value.__closure__ or "<" in value.__qualname__)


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
    return type(value) is complex or (type(value) is float and value == 0)


def _all_hold(tests: list[Callable[[], bool]], variables: Any) -> bool:
    for test in tests:  # noqa: SIM110 (a generator is slower)
        if not test():
            return False
    return True


def _may_be_reordered(value: Any, new_sets: list[set[Any]]) -> bool:
    """Unseen: Dynamo goes by the dict beneath an ``OrderedDict``, and takes a set to have no order.

    That of a new set follows from the order of what it was made from.
    """
    if issubclass(type(value), OrderedDict | set | frozenset):
        return len(value) > 1
    return issubclass(type(value), dict) and any(len(x.intersection(value)) > 1 for x in new_sets)


def _has_order(read: Callable[[Any], Any], keys: list[Any], variables: Any) -> bool:
    try:
        return [*read(variables)] == keys
    except Exception:  # the guards on the way to it run later
        return False


def _reads(known: Any, text: str, value: Any) -> bool:
    return (value is known and type(value) is float) or repr(value) == text


def _require(manager: Any, test: Callable[[Any], bool]) -> None:
    arguments = test, ["what portable_fusions watches is as it was"]
    try:
        manager.add_lambda_guard(*arguments, None)
    except TypeError:  # before guards had a stack
        manager.add_lambda_guard(*arguments)
