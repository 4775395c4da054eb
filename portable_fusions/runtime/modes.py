"""The mode: whether kernels may run, and whether running eager is an error."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

import torch

NAMES = ("off", "auto", "approximate")
VARIABLE = "PORTABLE_FUSIONS"


class Mode(NamedTuple):
    name: str
    strict: bool


_chosen: ContextVar[Mode | None] = ContextVar("portable_fusions.mode", default=None)


def _checked(name: str, origin: str = "") -> str:
    if name not in NAMES:
        raise ValueError(f"unknown mode {name!r}{origin}; valid modes: {', '.join(NAMES)}")
    return name


@functools.cache
def _default() -> Mode:
    return Mode(_checked(os.environ.get(VARIABLE) or "auto", f" in {VARIABLE}"), strict=False)


def current() -> Mode:
    return _chosen.get() or _default()


class _Block:
    """A mode that holds inside a ``with`` block, or inside the function that it decorates."""

    def __init__(self, chosen: Mode) -> None:
        self._chosen, self._is_used = chosen, False
        self._tokens: list[Token[Mode | None]] = []

    def __enter__(self) -> None:
        self._is_used = True
        self._tokens.append(_chosen.set(self._chosen))

    def __exit__(self, *error: object) -> None:
        _chosen.reset(self._tokens.pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def inside(*args: Any, **kwargs: Any) -> Any:
            with mode(self._chosen.name, strict=self._chosen.strict):
                return function(*args, **kwargs)

        self._is_used = True
        return inside

    def __del__(self) -> None:
        if not self._is_used:
            call = f"mode({self._chosen.name!r})"
            advice = f"write `with pf.{call}:`, or set {VARIABLE} for the whole process"
            warnings.warn(f"portable_fusions: {call} had no effect: {advice}", RuntimeWarning, 2)


def mode(name: str, *, strict: bool = False) -> _Block:
    """Set the mode for a ``with`` block, in this thread only.

    ``"off"`` runs eager everywhere. ``"auto"`` takes the kernels that proved identical on this
    device. ``"approximate"`` also takes those that sum in another order, within a bounded error.
    With ``strict``, a call that would run eager raises :class:`FallbackError`.
    """
    chosen = Mode(_checked(name), strict)
    if torch.compiler.is_dynamo_compiling():  # where every op is its eager expression anyway
        return contextlib.nullcontext()  # type: ignore[return-value]
    return _Block(chosen)
