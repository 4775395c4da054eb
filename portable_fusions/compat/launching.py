"""All that reaches below Triton's ordinary launch. It serves Triton 3.4 to 3.9."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from portable_fusions.compat import locks, release

_HOMES_OF_THE_HASH = "triton.runtime.cache", "triton.compiler.compiler"  # the second in 3.4
_starting = locks.new()


class _Launchers:
    """Up to Triton 3.6, launchers are C modules of one name, which Python loads into one object.

    A thread can thus be handed another's. So any number may be built at once, to fill the cache on
    disk, but one that will be used is loaded while no other is.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed, self._builders = threading.Condition(), 0

    def build(self, compiled: Any) -> None:
        with self._changed:
            self._builders += 1
        try:
            _driver().launcher_cls(compiled.src, compiled.metadata)
        finally:
            with self._changed:
                self._builders -= 1
                self._changed.notify_all()

    def load(self, compiled: Any) -> Any:
        if getattr(compiled, "module", None) is not None:  # loaded already
            return compiled.run
        with self._changed:
            self._changed.wait_for(lambda: not self._builders)
            return compiled.run  # reading it loads the kernel


launchers = _Launchers()
locks.in_forked_child(launchers.reset)


def _driver() -> Any:
    return importlib.import_module("triton.runtime").driver.active


def _release() -> tuple[int, ...]:
    return release(importlib.import_module("triton").__version__)


def active_target() -> str:
    with _starting:  # which builds a C module
        return str(_driver().get_current_target().backend)


def keeping_subnormals(target: str) -> dict[str, bool]:
    """Launch options without which NVIDIA's math library flushes them. Older Tritons have none."""
    is_offered = target == "cuda" and _release() >= (3, 6)
    return {"enable_reflect_ftz": False} if is_offered else {}


def hash_triton() -> None:
    """Triton's cache keys hold a hash of its own large library, which it makes on first need.

    Threads that need it at once would each make it, and only after Triton has started.
    """
    for home in _HOMES_OF_THE_HASH:
        with contextlib.suppress(Exception):
            importlib.import_module(home).triton_key()
            return


def outline(function: Any) -> Any:
    """As much of a compiled kernel as its launcher's code depends on. All pointers are alike."""
    signature = {
        each.name: "constexpr" if each.is_constexpr else each.annotation_type or "*i8"
        for each in function.params
    }
    return SimpleNamespace(src=SimpleNamespace(signature=signature), metadata=None)


def _only_adds_flags(run: Any) -> bool:
    """Whether its Python, a tenth of a launch's time, can be skipped."""
    is_known = type(run).__name__ == "CudaLauncher" and _release() == (3, 6)
    return is_known and not (run.global_scratch_size or run.profile_scratch_size)


def direct_call(compiled: Any) -> Callable[[int], tuple[Callable[..., None], tuple[Any, ...]]]:
    """For a number of programs, the ``start`` and ``handles`` that an ordinary launch ends in.

    The call is ``start(stream, *handles, *arguments)``, with addresses for tensors.
    """
    run, flags = launchers.load(compiled), tuple[Any, ...]()
    if _only_adds_flags(run):
        run, flags = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None)
    return lambda programs: (  # this keeps the kernel, or Triton may unload it
        functools.partial(run, programs, 1, 1),
        (compiled.function, *flags, compiled.packed_metadata, None, None, None),  # no hooks
    )
