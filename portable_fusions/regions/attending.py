"""Lets a capture take over the call that a patched attention module makes to attention itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


class Lookup(NamedTuple):
    """How a module asked transformers for its attention function."""

    registry: Any
    arguments: tuple[Any, ...]

    def function(self) -> Any:
        return self.registry.get_interface(*self.arguments)


# Called in place of the attention function, with its lookup before its arguments.
listener: ContextVar[Callable[..., Any] | None]
listener = ContextVar("portable_fusions.attending", default=None)


class _Registry:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, key: str) -> Any:
        return self._real[key]

    def __contains__(self, key: str) -> bool:
        return key in self._real

    def get_interface(self, *arguments: Any, **options: Any) -> Any:
        listen = listener.get()
        if listen is None or options:
            return self._real.get_interface(*arguments, **options)
        return functools.partial(listen, Lookup(self._real, arguments))


def overheard(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What to replace in a copy of an attention module's globals."""
    return {_REGISTRY: _Registry(namespace[_REGISTRY])} if _REGISTRY in namespace else {}
