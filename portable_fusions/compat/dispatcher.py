"""What has been registered with torch's dispatcher."""

from __future__ import annotations

import functools
import sys
import weakref

import torch

# The keys that a dense tensor's call passes through. An empty one stands for all backends.
_KEYS = ("CPU", "CUDA", "XPU", "PrivateUse1", "Autograd", "Autocast", "Composite", "ADInplace")


# When a kernel is registered, the length of one of the first three changes, or the last is written.
# An extension is imported or loaded, and each torch.library.Library has a finalizer.
MODULES, LIBRARIES, KERNELS = sys.modules, torch.ops.loaded_libraries, torch.library._impls
FINALIZERS = weakref.finalize._registry  # type: ignore[attr-defined]


def overridden() -> frozenset[str]:
    """The ATen ops that ``torch.library`` has given another kernel, without their overloads."""
    return _overridden(frozenset(KERNELS))


@functools.lru_cache(maxsize=1)
def _overridden(registered: frozenset[str]) -> frozenset[str]:
    entries = (each.split("/") for each in registered if each.startswith("aten/"))
    return frozenset(
        name.partition(".")[0] for _, name, key in entries if not key or key.startswith(_KEYS)
    )


def overridden_by_torch() -> frozenset[str]:
    """Those of them whose kernel is from ``torch.backends.python_native``, and only computes."""
    libraries = getattr(sys.modules.get("torch._native.registry"), "_aten_override_libs", ())
    return frozenset(name.partition(".")[0] for name, _ in list(libraries))


def registrations(names: tuple[str, ...]) -> int:
    """A digest of where these ATen ops' kernels come from, which covers compiled ones too."""
    return _digest(names, len(MODULES), len(LIBRARIES), len(KERNELS))


@functools.lru_cache(maxsize=1)  # it takes milliseconds
def _digest(names: tuple[str, ...], *lengths: int) -> int:
    overloads = [
        f"aten::{name}" + f".{overload}" * (overload != "default")
        for name in names
        if hasattr(torch.ops.aten, name)
        for overload in getattr(torch.ops.aten, name).overloads()
    ]
    lines = (line for each in overloads for line in torch._C._dispatch_dump(each).splitlines())
    return hash(tuple(line for line in lines if line.startswith(_KEYS)))
