"""Makes the CPU stand in for a GPU: Triton's interpreter runs the kernels' real source, and eager
takes a vendor's arithmetic, so that the gate has something exact to compare.

The interpreter's private parts are mended here, and nowhere else.
"""

import dataclasses
import functools
import inspect
import math
import os
import threading
import types

import numpy as np
import torch

from portable_fusions import device
from portable_fusions.backends.registry import TABLE
from portable_fusions.compat import aten, locks
from portable_fusions.kernels import launcher
from portable_fusions.regions import paying
from portable_fusions.verify import gate, group_norms, handwritten, probes
from tests.support import registries
from tests.support.eager import cuda, ops
from tests.support.eager.arithmetic import fma
from tests.support.eager.ops import blas, gpu

__all__ = ["attach", "blas", "gpu", "hardware_reciprocal", "install", "registry", "skip_probes"]

_unprobed_verdicts = {}


def install():
    """Call before Triton is first imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    _mend_interpreter()
    ops.install()


def registry():
    found = registries.quickened(registries.registry("cuda"))
    # Whether the hardware's quick functions have eager's bits says nothing here.
    tables = tuple(each for each in found.spellings if each.formula == TABLE)
    return dataclasses.replace(found, spellings=tables)


def attach(monkeypatch):
    """Let the CPU launch kernels."""
    monkeypatch.setattr(probes, "ELEMENTS", 2**13)
    monkeypatch.setattr(probes, "MOST_ROUNDS", 3)
    monkeypatch.setattr(paying, "WARM", math.inf)  # the interpreter would lose every race
    monkeypatch.setattr(aten, "adds_bias_apart", lambda *convolution: True)
    monkeypatch.setitem(vars(device.of(torch.device("cpu"))), "raw_stream", lambda: 0)
    monkeypatch.setattr(launcher, "check_toolchain", lambda target: None)
    monkeypatch.setattr(launcher.Binary, "compile_ahead", lambda binary: None)


def skip_probes(monkeypatch):
    """For tests of something else: kernels are verified on their first live call alone."""
    check = handwritten.check
    monkeypatch.setattr(gate, "_verdicts", _unprobed_verdicts)
    monkeypatch.setattr(group_norms, "_check_arithmetic", lambda *norm: 0)
    monkeypatch.setattr(probes, "check", lambda *kernel, **how: 0)
    monkeypatch.setattr(handwritten, "check", lambda trial, probes: check(trial, iter(())))


def _mend_interpreter():
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter
    from triton.runtime.errors import InterpreterError

    from portable_fusions.kernels import sycl

    stock_convert = interpreter._convert_float
    stock_run = interpreter.GridExecutor.__call__
    stock_splat = interpreter.InterpreterBuilder.create_splat
    stock_patch, patched = interpreter._patch_lang, {}
    one_at_a_time = locks.awaited_by_fork(threading.RLock())

    def convert(values, source, target, rounding):
        # The interpreter truncates to bf16, and misreads its subnormals.
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()
        return stock_convert(values, source, target, rounding)

    def fused_fma(builder, a, b, c):
        return interpreter.TensorHandle(fma(a.data, b.data, c.data), c.dtype.scalar)

    def dot(builder, a, b, total, *precision):
        a, b = (
            (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype.is_bf16() else x.data
            for x in (a, b)
        )
        return interpreter.TensorHandle(cuda.matrix_units(a, b, total.data), tl.float32)

    def run(executor, *args, **kwargs):
        with one_at_a_time, np.errstate(all="ignore"):  # its state is global
            patched.clear()
            kinds = [each.annotation for each in inspect.signature(executor.fn).parameters.values()]
            try:
                return stock_run(executor, *map(typed, args, kinds), **kwargs)
            except InterpreterError as error:  # the CPU's eager fails at once too
                if isinstance(error.__cause__, IndexError):
                    raise error.__cause__ from None
                raise

    def typed(value, kind):
        """The interpreter leaves a float to Python, and sizes an integer by its value."""
        if kind not in ("tl.float32", "tl.int64"):
            return value
        dtype = getattr(tl, kind[3:])
        return tl.tensor(interpreter.TensorHandle(np.array([value], kind[3:]), dtype), dtype)

    def splat(builder, kind, value):  # it takes a comparison's result for one of its operands
        value.dtype = tl.int1 if value.data.dtype == bool else value.dtype
        return stock_splat(builder, kind, value)

    def asserted(condition, message, **options):
        if not condition.handle.data.all():
            raise IndexError(message)

    def ordered(function):
        def create(builder, a, b):
            return interpreter.TensorHandle(function(a.data, b.data), a.dtype.scalar)

        return create

    def patch_once(function):  # it would repeat this slow step for every call inside a kernel
        if function.__module__ not in patched:
            patched[function.__module__] = stock_patch(function)
            tl.device_assert = asserted
            tl.tensor.__index__ = lambda x: x.handle.data.item()  # its own fails on NumPy 2.4
        return patched[function.__module__]

    def warmup(source, *arguments, grid, **options):
        """Stands in for a compiled kernel, whose launcher takes addresses."""
        dtypes = [each for each in arguments if isinstance(each, torch.dtype)]

        def launch(*given):
            grid, given = given[:3], given[9:]
            source[grid](*map(launcher.Address, given, dtypes), *given[len(dtypes) :], **options)

        return types.SimpleNamespace(run=launch, function=None, packed_metadata=None)

    def applied(function, x):
        return tl.tensor(interpreter.TensorHandle(function(x.handle.data), tl.float32), x.type)

    builder = interpreter.interpreter_builder  # which would check integers, and report nothing
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._convert_float = convert
    interpreter._patch_lang = patch_once
    interpreter.InterpreterBuilder.create_fma = fused_fma
    interpreter.InterpreterBuilder.create_splat = splat
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.GridExecutor.__call__ = run
    interpreter.GridExecutor._init_args_hst = lambda executor, *arguments: arguments  # no copies
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None
    interpreter.InterpretedFunction.warmup = warmup
    interpreter.InterpreterBuilder.create_maximumf = ordered(ops.larger)
    interpreter.InterpreterBuilder.create_minimumf = ordered(ops.smaller)
    for name, function in vars(ops.MATH).items():
        for library in (libdevice, sycl):
            setattr(library, name, functools.partial(applied, function))
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.fast_dividef = lambda a, b: applied(hardware_reciprocal, b) * a


def hardware_reciprocal(values):
    """A stand-in that is as good as the real ones: exact for powers of two, else an ulp low."""
    exact = np.reciprocal(values)
    return np.where(np.frexp(values)[0] == 0.5, exact, np.nextafter(exact, np.float32(0)))
