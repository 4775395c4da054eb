"""The dicts that code lives in: whether one has changed, and which one a function is from."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import torch

from portable_fusions.compat import locks

_dict_version: Any = getattr(torch._C._dynamo.guards, "dict_version", None)
_DECORATORS = "torch", "contextlib", "functools"


def _version_by_contents(namespace: dict[Any, Any]) -> int:
    return hash((*map(id, dict.keys(namespace)), *map(id, dict.values(namespace))))


def _has_dict_versions() -> bool:
    """Whether torch keeps them, and Python tells it of each way to write a module's attribute."""
    if _dict_version is None:
        return False
    module: Any = torch.nn.Module()
    state, seen = vars(module), set()
    for value in range(100):  # so often that Python specializes the code
        seen.add(_dict_version(state))
        module.added = value
        seen.add(_dict_version(state))
        module.training = value
        seen.add(_dict_version(state))
        del module.added
    return len(seen) == 300


# A number that changes when an entry of a dict does, and perhaps with any other write.
version_of = _dict_version if _has_dict_versions() else _version_by_contents


class _Counter:
    """Reads the one count that all versions are taken from, by writing to a dict of its own."""

    def __init__(self) -> None:
        self._own, self._lock, self._firsts = {"reads": 0}, locks.new(), 0

    def __call__(self) -> object:
        with self._lock:
            self._own["reads"] += 1
            return version_of(self._own) - self._own["reads"] - self._firsts

    def excuse(self, private: dict[Any, Any]) -> None:
        """The first look at a dict's version counts as a write, unless it is made here.

        No other thread may have that dict.
        """
        with self._lock:
            self._own["reads"] += 1
            if version_of(self._own) < version_of(private):
                self._firsts += 1

    def sees_other_dicts(self) -> bool:
        other = {"written": False}
        version_of(other)
        before = [self(), self()]
        other["written"] = True
        return version_of is _dict_version and self() not in before


# Equal for as long as no dict is written whose version has been read. From Python 3.12 on, writes
# to other dicts leave it alone, so one look can stand for a thousand versions.
writes: Callable[[], object] = _counter if (_counter := _Counter()).sees_other_dicts() else object
ARE_VERSIONS_FREE = sys.version_info >= (3, 12) and writes is _counter
excuse: Callable[[dict[Any, Any]], object] = _counter.excuse if sys.version_info >= (3, 12) else id


def mutable_namespace(kind: type) -> dict[str, Any] | None:
    """The dict behind a class's read-only ``__dict__``, or None if the class cannot change."""
    is_mutable = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE
    return behind(vars(kind)) if is_mutable else None


def behind(proxy: types.MappingProxyType[str, Any]) -> Any:
    return gc.get_referents(proxy)[0]


_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
TENSOR_BASE = torch.Tensor.__base__
# What a trace reads from a tensor without calling anything.
TENSOR_FACTS = (
    *(name for name, each in vars(TENSOR_BASE).items() if type(each) is types.GetSetDescriptorType),
    *("__len__", "__iter__", "__contains__"),
)
C_FUNCTIONS = torch._C._VariableFunctions, torch._C._nn  # behind torch.* and nn.functional


def is_op(value: Any) -> bool:
    """Whether it is one of torch's compiled functions of tensors, which a function mode hears."""
    is_compiled = isinstance(value, types.BuiltinFunctionType)
    return is_compiled and any(hasattr(home, value.__name__) for home in C_FUNCTIONS)


def is_raw_op(value: Any) -> bool:
    """Whether it is from ``torch.ops``, where a name may stand for anybody's code."""
    return isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def module_of(code: Any) -> str:
    """Where a function or a class was written. A wrapper's ``__module__`` can be another's.

    One that is under a general decorator, such as ``torch.no_grad()``, counts as itself.
    """
    module = _written_in(code)
    is_decorated = module.partition(".")[0] in _DECORATORS and not isinstance(code, type)
    inner = vars(code).get("__wrapped__") if is_decorated and hasattr(code, "__dict__") else None
    return module if inner is None else module_of(inner)


def _written_in(code: Any) -> str:
    if isinstance(code, types.FunctionType):
        scope = code.__globals__
        is_at_home = _is_same_file(code.__code__.co_filename, scope.get("__file__") or "")
        return str(scope.get("__name__")) if is_at_home else ""  # or its code has been swapped
    if isinstance(code, types.ModuleType):
        return code.__name__
    named = code if isinstance(code, type | types.BuiltinFunctionType) else type(code)
    return str(getattr(code, "__objclass__", named).__module__ or "builtins")


@functools.lru_cache(maxsize=1024)
def _is_same_file(of_code: str, of_module: str) -> bool:
    """Code that is frozen or generated names no file, and a bundled program moves its files."""
    return of_code.startswith("<") or PurePath(of_code).stem == PurePath(of_module).stem


def home_of(code: Any) -> str:
    """The package of that module."""
    return module_of(code).partition(".")[0]


def is_standard(module: str) -> bool:
    """Whether a module of this name is Python's own."""
    return module != "__main__" and module.partition(".")[0] in sys.stdlib_module_names
