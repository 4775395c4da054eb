"""Takes any result apart into tensors, bytes and constants, which can be compared."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from portable_fusions.verify import bits


def leaves(value: Any) -> list[Any]:
    """An ``int`` among them is the length of a container."""
    return [*_leaves(value, {})]


def _leaves(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if torch.is_tensor(value):
        yield from _plain(value)
    elif hasattr(value, "tobytes"):  # an array or an image
        yield repr(getattr(value, "shape", None) or getattr(value, "size", None))
        if getattr(getattr(value, "dtype", None), "kind", None) == "f":
            yield torch.tensor(value.copy())
        else:
            yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | complex | None):
        yield repr(value)
    elif id(value) not in seen and not callable(value):
        seen[id(value)] = value
        parts = _parts(value)
        yield len(parts)
        for part in parts:
            yield from _leaves(part, seen)


def _plain(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.is_nested:
        yield from tensor.unbind()
    elif tensor.is_quantized:
        yield tensor.dequantize()
    else:
        yield tensor.to_dense().resolve_conj().resolve_neg()


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, tuple | list):
        return [*value]
    own = [*getattr(value, "__dict__", {}).values()]
    if hasattr(value, "__slots__"):
        slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
        own += (getattr(value, name, None) for name, _ in slots)
    return own or ([*value] if isinstance(value, Collection) else [])


def are_identical(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(
        bits.are_identical(a, b)
        if torch.is_tensor(a) and torch.is_tensor(b)
        else type(a) is type(b) and a == b
        for a, b in zip(found, expected, strict=True)
    )
