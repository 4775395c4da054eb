"""Compiles and starts kernels.

An ordinary Triton launch binds and hashes its arguments each time, which takes longer than the
eager ops that it replaces. So a compiled kernel's own launcher is kept and called directly.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import threading
from collections.abc import Callable, Hashable, Mapping
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import torch

from portable_fusions import costs
from portable_fusions.compat import launching
from portable_fusions.device import Device
from portable_fusions.kernels import threads
from portable_fusions.spec import Launch, Pointer, ToolchainError

_EMPTY = "import triton\n@triton.jit\ndef empty(x):\n    pass\n"
_C = "a C compiler (install gcc, or point CC at one)"
_INTEL = (
    "a C++ compiler (install g++, or point CXX at one), Level Zero's headers "
    "(install libze-dev or level-zero-devel, or point ZE_PATH at them)"
)


def _remedy(*, is_intel: bool) -> str:
    tools = _INTEL if is_intel else _C
    return f"Triton needs {tools}, Python's headers and a writable cache (set TRITON_CACHE_DIR)"


def start_hashing() -> threading.Thread:
    """Begin the first step of any compile. It needs no device, and Triton must be imported."""
    return threads.start(launching.hash_triton, launching.hash_triton)


def check_toolchain(target: str) -> None:
    """Make sure that Triton can build here, and for this vendor: code for another can abort."""
    try:
        active = launching.active_target()
    except Exception as error:
        remedy = _remedy(is_intel=target == "xpu")
        raise ToolchainError(f"Triton cannot start ({error}). {remedy}") from error
    if active != target:
        raise ToolchainError(
            f"Triton is set up for {active}, not {target}: install the one that came with torch"
        )


@functools.cache
def start_toolchain(device: Device, target: str) -> None:
    """Triton is slow to start and to make its first kernel, so let it do both meanwhile."""
    launch = Launch(_EMPTY, 1, (Pointer(None, 0, torch.int8),), (), {})
    Binary(launch, device, target).compile_ahead()


def function_of(launch: Launch) -> Any:
    return _defined(launch.source) if isinstance(launch.source, str) else launch.source


@functools.cache
def _defined(source: str) -> Any:
    """The last thing that the text defines. Triton reads its source again, by its file's name."""
    name = f"portable_fusions_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return [*namespace.values()][-1]


def options_of(launch: Launch, target: str) -> dict[str, Any]:
    return {**launch.options, **launching.keeping_subnormals(target)}


def compiled(launch: Launch, target: str) -> Any:
    """This needs no tensors: a binary depends on their dtypes alone."""
    dtypes = [pointer.dtype for pointer in launch.pointers]
    arguments = *dtypes, *launch.numbers, *launch.constants.values()
    return function_of(launch).warmup(*arguments, grid=(1,), **options_of(launch, target))


class Start(NamedTuple):
    """A launch is ``call(stream, *handles, *addresses, *fixed)`` on the current device."""

    call: Callable[..., None]
    handles: tuple[Any, ...]
    fixed: tuple[Any, ...]


class Address:
    """As much of a tensor as an ordinary launch reads."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.data_ptr, self.dtype = lambda: address, dtype


class Binary:
    """The compiled code of a launch, on one device. Get it from :func:`binary`."""

    def __init__(self, launch: Launch, device: Device, target: str) -> None:
        self._launch, self._device, self._target = launch, device, target
        self._function = function_of(launch)
        self._direct: Callable[[int], Any] | None = None
        self._has_run = self._is_counted = False

    @property
    def is_direct(self) -> bool:
        return self._direct is not None

    def _compiled(self, launch: Launch) -> Any:
        if self._is_counted or launch.source is _EMPTY:
            return compiled(launch, self._target)
        self._is_counted = True
        with costs.spent("compiles", getattr(self._function, "__name__", "a kernel")):
            return compiled(launch, self._target)

    def compile_ahead(self) -> None:
        """Fill Triton's cache in another thread. A failure is left for the first launch to meet."""

        def build_launcher() -> None:
            with contextlib.suppress(Exception):  # it wants the metadata once the module is built
                launching.launchers.build(launching.outline(self._function))

        def work() -> None:
            with contextlib.suppress(Exception), self._device.entered():
                check_toolchain(self._target)
                building = threads.start((self, launching.outline), build_launcher)
                hashing.join()
                made = self._compiled(self._launch)
                building.join()
                launching.launchers.build(made)  # in case the outline did not serve

        if not self._has_run:
            hashing = start_hashing()
            threads.start(self, work)

    def start_of(self, launch: Launch) -> Start:
        """For a launch of this binary. Until the binary has run, it is slow."""
        fixed = *launch.numbers, *launch.constants.values()
        if self._direct is not None:
            call, handles = self._direct(launch.programs)
            return Start(call, handles, fixed)
        slow = self._start_ordinarily if self._has_run else self._start_first
        return Start(functools.partial(slow, launch), (), fixed)

    def run(self, launch: Launch, addresses: Mapping[Hashable, int]) -> None:
        call, handles, fixed = self.start_of(launch)
        pointers = [addresses[each.buffer] + each.offset for each in launch.pointers]
        call(self._device.raw_stream(), *handles, *pointers, *fixed)

    def _start_first(self, launch: Launch, stream: int, *arguments: Any) -> None:
        threads.join(launching.hash_triton)
        threads.join(self)
        check_toolchain(self._target)
        try:
            try:
                direct = launching.direct_call(self._compiled(launch))
                call, handles = direct(launch.programs)
                call(stream, *handles, *arguments)
                self._direct = direct
            except (AttributeError, TypeError):  # a Triton that differs
                self._start_ordinarily(launch, stream, *arguments)
        except Exception as error:
            is_missing = "C compiler" in str(error) or "C++ compiler" in str(error)
            if is_missing or isinstance(error, OSError | CalledProcessError):
                remedy = _remedy(is_intel=self._device.vendor == "xpu")
                raise ToolchainError(f"Triton cannot build a kernel ({error}). {remedy}") from error
            raise
        self._has_run = True

    def _start_ordinarily(self, launch: Launch, stream: int, *arguments: Any) -> None:
        tensors = [Address(a, p.dtype) for a, p in zip(arguments, launch.pointers, strict=False)]
        options = options_of(launch, self._target)
        self._function[(launch.programs,)](*tensors, *arguments[len(tensors) :], **options)


_binaries: dict[Hashable, Binary] = {}


def binary(launch: Launch, device: Device, target: str) -> Binary:
    key = device, launch.binary
    return _binaries.get(key) or _binaries.setdefault(key, Binary(launch, device, target))
