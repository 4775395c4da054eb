"""Starts kernels. This is the one place that reaches below Triton's ordinary launch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from subprocess import CalledProcessError

import torch

from portable_fusions.device import Device
from portable_fusions.spec import Launch, Scalars, Tensors, ToolchainError

_REMEDY = (
    "Triton needs a C compiler (install gcc, or point CC at one), Python's headers "
    "and a writable cache (set TRITON_CACHE_DIR)"
)


def check_toolchain(target: str) -> None:
    """Make sure that Triton can build here, and for this vendor: code for another can abort."""
    try:
        driver = importlib.import_module("triton.runtime").driver
        active = driver.active.get_current_target().backend
    except Exception as error:
        raise ToolchainError(f"Triton cannot start ({error}). {_REMEDY}") from error
    if active != target:
        raise ToolchainError(
            f"Triton is set up for {active}, not {target}: install the one that came with torch"
        )


class Runner:
    """A launch bound to a device.

    An ordinary Triton launch binds and hashes its arguments each time, which takes longer than the
    eager ops that it replaces. So the compiled kernel is kept and called directly, where Triton
    allows that.
    """

    def __init__(self, launch: Launch, device: Device) -> None:
        self._launch = launch
        self._device = device
        self._grid = (launch.programs, 1, 1)
        self._fixed = (*launch.numbers, *launch.constants.values())
        self._start: Callable[[Tensors, Scalars], None] = self._start_first

    def __call__(self, out: torch.Tensor, tensors: Tensors, scalars: Scalars) -> None:
        if self._launch.prepare is not None:
            tensors, scalars = self._launch.prepare(tensors, scalars)
        if self._device.is_current():
            self._start((out, *tensors), scalars)
        else:
            with self._device.entered():
                self._start((out, *tensors), scalars)

    def _start_first(self, tensors: Tensors, scalars: Scalars) -> None:
        launch = self._launch
        try:
            compiled = launch.source.warmup(
                *tensors, *scalars, *self._fixed, grid=self._grid, **launch.options
            )
            try:
                self._compiled = compiled[self._grid]
                self._start_directly(tensors, scalars)
                self._start = self._start_directly
            except TypeError:  # the interpreter compiles nothing; another Triton may differ
                self._start_ordinarily(tensors, scalars)
                self._start = self._start_ordinarily
        except Exception as error:
            if not isinstance(error, OSError | CalledProcessError) and "C compiler" not in str(
                error
            ):
                raise
            raise ToolchainError(f"Triton cannot build a kernel ({error}). {_REMEDY}") from error

    def _start_directly(self, tensors: Tensors, scalars: Scalars) -> None:
        pointers = [tensor.data_ptr() for tensor in tensors]
        self._compiled(*pointers, *scalars, *self._fixed, stream=self._device.raw_stream())

    def _start_ordinarily(self, tensors: Tensors, scalars: Scalars) -> None:
        self._launch.source[self._grid](*tensors, *scalars, *self._fixed, **self._launch.options)
