"""The mode: whether kernels may run, and whether running eager is an error."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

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


@contextlib.contextmanager
def mode(name: str, *, strict: bool = False) -> Iterator[None]:
    """Set the mode for a ``with`` block, in this thread only.

    ``"off"`` runs eager everywhere. ``"auto"`` takes the kernels that proved identical on this
    device. ``"approximate"`` also takes those that sum in another order, within a bounded error.
    With ``strict``, a call that would run eager raises :class:`FallbackError`.
    """
    chosen = Mode(_checked(name), strict)
    if torch.compiler.is_dynamo_compiling():  # where every op is its eager expression anyway
        yield
        return
    token = _chosen.set(chosen)
    try:
        yield
    finally:
        _chosen.reset(token)
