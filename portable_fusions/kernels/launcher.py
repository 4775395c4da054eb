"""Starts kernels. This is the one place that reaches below Triton's ordinary launch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterable
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import Any

import torch

from portable_fusions import compat, locks
from portable_fusions.device import Device
from portable_fusions.kernels import threads
from portable_fusions.spec import Arguments, Call, Launch, Scalars, Tensors, ToolchainError

Direct = Callable[[Iterable[int], Scalars], None]

_address = torch.Tensor.data_ptr
_HOMES_OF_THE_HASH = "triton.runtime.cache", "triton.compiler.compiler"  # the second in 3.4
_C = "a C compiler (install gcc, or point CC at one)"
_INTEL = (
    "a C++ compiler (install g++, or point CXX at one), Level Zero's headers "
    "(install libze-dev or level-zero-devel, or point ZE_PATH at them)"
)
_starting_triton = locks.new()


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


_launchers = _Launchers()
locks.in_forked_child(_launchers.reset)


def _remedy(*, is_intel: bool) -> str:
    tools = _INTEL if is_intel else _C
    return f"Triton needs {tools}, Python's headers and a writable cache (set TRITON_CACHE_DIR)"


def _driver() -> Any:
    return importlib.import_module("triton.runtime").driver.active


def _hash_triton() -> None:
    """Triton's cache keys hold a hash of its own large library, which it makes on first need.

    Threads that need it at once would each make it, and only after Triton has started.
    """
    for home in _HOMES_OF_THE_HASH:
        with contextlib.suppress(Exception):
            importlib.import_module(home).triton_key()
            return


def start_hashing() -> threading.Thread:
    """Begin the first step of any compile. It needs no device, and Triton must be imported."""
    return threads.start(_hash_triton, _hash_triton)


def _outline(source: Any) -> Any:
    """As much of a compiled kernel as its launcher's code depends on. All pointers are alike."""
    signature = {
        each.name: "constexpr" if each.is_constexpr else each.annotation_type or "*i8"
        for each in source.params
    }
    return SimpleNamespace(src=SimpleNamespace(signature=signature), metadata=None)


def check_toolchain(target: str) -> None:
    """Make sure that Triton can build here, and for this vendor: code for another can abort."""
    try:
        with _starting_triton:  # which builds a C module
            active = _driver().get_current_target().backend
    except Exception as error:
        remedy = _remedy(is_intel=target == "xpu")
        raise ToolchainError(f"Triton cannot start ({error}). {remedy}") from error
    if active != target:
        raise ToolchainError(
            f"Triton is set up for {active}, not {target}: install the one that came with torch"
        )


class Runner:
    """A launch bound to a device, and to the layout of its outputs.

    An ordinary Triton launch binds and hashes its arguments each time, which takes longer than the
    eager ops that it replaces. So the compiled kernel's own launcher is kept and called directly.
    After the first launch that is ``direct(addresses, scalars)``, unless this Triton differs.
    """

    def __init__(self, launch: Launch, call: Call, device: Device) -> None:
        self._launch = launch
        self._device = device
        self._allocate, *self._allocate_others = (
            compat.allocator(out.shape, out.strides, out.dtype, device.handle) for out in call.outs
        )
        self._results = len(call.outs)
        self._grid = (launch.programs, 1, 1)
        self._fixed = (*launch.numbers, *launch.constants.values())
        dtypes = tuple(view.dtype for view in call.inputs)
        self._binary = (id(launch.source), device, dtypes, *launch.constants.values())
        self.direct: Direct | None = None
        self._is_first = True

    def __call__(self, outs: Tensors | None, tensors: Tensors, scalars: Scalars) -> Any:
        """Run the kernel into ``outs``, or into new tensors, on the device's current stream."""
        if not self._device.is_current():
            with self._device.entered():
                return self(outs, tensors, scalars)
        if self._launch.prepare is not None:
            tensors, scalars = self._launch.prepare(tensors, scalars)
        if outs is None:
            outs = (self._allocate(),)
            for allocate in self._allocate_others:
                outs += (allocate(),)
        tensors = outs + tensors
        if self.direct is not None:
            self.direct(map(_address, tensors), scalars)
        elif self._is_first:
            self._start_first(tensors, scalars)
        else:
            self._start_ordinarily(tensors, scalars)
        return outs if self._results > 1 else outs[0]

    def arguments(self, tensors: Tensors, scalars: Scalars) -> Arguments:
        """What the kernel takes after its outputs, given what the op takes."""
        prepare = self._launch.prepare
        return (tensors, scalars) if prepare is None else prepare(tensors, scalars)

    def compile_ahead(self, target: str, stand_ins: Callable[[], Arguments]) -> None:
        """Fill Triton's cache in another thread. A failure is left for the first launch to meet."""

        def build_launcher() -> None:
            with contextlib.suppress(Exception):  # it wants the metadata once the module is built
                _launchers.build(_outline(self._launch.source))

        def work() -> None:
            with contextlib.suppress(Exception), self._device.entered():
                check_toolchain(target)
                building = threads.start((self._binary, _outline), build_launcher)
                hashing.join()
                tensors, scalars = stand_ins()
                outs = tensors[:1] * self._results
                tensors, scalars = self.arguments(tensors, scalars)
                compiled = self._compile(*outs, *tensors, *scalars)
                building.join()
                _launchers.build(compiled)  # in case the outline did not serve

        hashing = start_hashing()
        threads.start(self._binary, work)

    def _start_first(self, tensors: Tensors, scalars: Scalars) -> None:
        threads.join(_hash_triton)
        threads.join(self._binary)
        try:
            try:
                direct = self._bind(self._compile(*tensors, *scalars))
                direct(map(_address, tensors), scalars)
                self.direct = direct
            except (AttributeError, TypeError):  # the interpreter, or a Triton that differs
                self._start_ordinarily(tensors, scalars)
        except Exception as error:
            is_missing = "C compiler" in str(error) or "C++ compiler" in str(error)
            if is_missing or isinstance(error, OSError | CalledProcessError):
                remedy = _remedy(is_intel=self._device.vendor == "xpu")
                raise ToolchainError(f"Triton cannot build a kernel ({error}). {remedy}") from error
            raise
        self._is_first = False

    def _compile(self, *arguments: Any) -> Any:
        source, options = self._launch.source, self._launch.options
        return source.warmup(*arguments, *self._fixed, grid=self._grid, **options)

    def _bind(self, compiled: Any) -> Direct:
        """Give the call that an ordinary launch ends in, the same from Triton 3.4 to 3.9."""
        run = functools.partial(_launchers.load(compiled), *self._grid)
        handles = (compiled.function, compiled.packed_metadata, None, None, None)  # no hooks
        stream, fixed = self._device.raw_stream, self._fixed

        def direct(addresses: Iterable[int], scalars: Scalars) -> None:
            run(stream(), *handles, *addresses, *scalars, *fixed)

        direct.compiled = compiled  # type: ignore[attr-defined]  # or Triton may unload it
        return direct

    def _start_ordinarily(self, tensors: Tensors, scalars: Scalars) -> None:
        launch = self._launch
        launch.source[self._grid](*tensors, *scalars, *self._fixed, **launch.options)
