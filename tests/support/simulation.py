"""Makes the CPU stand in for a GPU: Triton's interpreter runs the kernels' real source, and
eager's activations, norms and products take a vendor's formulas, so that the gate has something
exact to compare.

The interpreter's private parts are mended here, and nowhere else.
"""

import dataclasses
import math
import os
import threading
import types
import warnings

import numpy as np
import torch

from portable_fusions import compat, device, gate, locks
from portable_fusions.kernels import launcher
from portable_fusions.ops import probes
from portable_fusions.spec import Backend
from tests.support import registries
from tests.support.eager import cuda
from tests.support.eager.arithmetic import fma

_overrides, _unprobed_verdicts = [], {}
gpu = types.SimpleNamespace(model=cuda.Cuda(compat.RELEASE))  # whose order eager sums in
blas = types.SimpleNamespace(span=2**30)  # how much of K it sums apart, or a function of N


class Pointer:
    def __init__(self, address, dtype):
        self.data_ptr, self.dtype = lambda: address, dtype


def install():
    """Call before Triton is first imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    _mend_interpreter()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        library.impl("silu", _silu, "CPU")
        library.impl("native_layer_norm", _native_layer_norm, "CPU")
        library.impl("gelu", _gelu, "CPU")
        library.impl("mean.dim", _mean, "CPU")
        library.impl("mm", _mm, "CPU")
        library.impl("mul.Tensor", _mul, "CPU")
        if compat.HAS_FUSED_RMS_NORM:
            library.impl("_fused_rms_norm", _fused_rms_norm, "CPU")
            library.impl("_fused_rms_norm_backward", _fused_rms_norm_backward, "CPU")
    _overrides.append(library)
    torch.library._impls.difference_update(library._op_impls)  # they pass for the vendor's own


def backend():
    from portable_fusions.backends import ladders

    return Backend("cuda", "cuda", ladders.build(registries.quickened(registries.profile("cuda"))))


def attach(monkeypatch):
    """Let the CPU launch kernels."""
    monkeypatch.setattr(probes, "_MOST_PIECES", 3)  # each is a launch, slow to interpret
    monkeypatch.setattr(probes, "_MANY_ROWS", 0)
    monkeypatch.setitem(vars(device.of(torch.device("cpu"))), "raw_stream", lambda: 0)
    monkeypatch.setattr(launcher, "check_toolchain", lambda target: None)


def skip_probes(monkeypatch):
    """For tests of something else: kernels are verified on their first live call alone."""
    probe = gate.probes  # a product needs one to find its order
    monkeypatch.setattr(gate, "_verdicts", _unprobed_verdicts)
    monkeypatch.setattr(gate, "probes", lambda trial: probe(trial) if trial.op.uses_blas else ())


def _mend_interpreter():
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    from portable_fusions.kernels import sycl

    stock_convert = interpreter._convert_float
    stock_run = interpreter.GridExecutor.__call__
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
            return stock_run(executor, *args, **kwargs)

    def patch_once(function):  # it would repeat this slow step for every call inside a kernel
        if function.__module__ not in patched:
            patched[function.__module__] = stock_patch(function)
            tl.tensor.__index__ = lambda x: x.handle.data.item()  # its own fails on NumPy 2.4
        return patched[function.__module__]

    def warmup(source, *arguments, grid, **options):
        """Stands in for a compiled kernel, whose launcher takes addresses."""
        dtypes = [each.dtype for each in arguments if isinstance(each, torch.Tensor)]

        def launch(*given):
            grid, given = given[:3], given[9:]
            source[grid](*map(Pointer, given, dtypes), *given[len(dtypes) :], **options)

        return types.SimpleNamespace(run=launch, function=None, packed_metadata=None)

    def applied(function, x):
        return tl.tensor(interpreter.TensorHandle(function(x.handle.data), tl.float32), x.type)

    builder = interpreter.interpreter_builder  # which would check integers, and report nothing
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._convert_float = convert
    interpreter._patch_lang = patch_once
    interpreter.InterpreterBuilder.create_fma = fused_fma
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.GridExecutor.__call__ = run
    interpreter.GridExecutor._init_args_hst = lambda executor, *arguments: arguments  # no copies
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None
    interpreter.InterpretedFunction.warmup = warmup
    libdevice.exp = lambda x: tl.exp(x.to(tl.float64)).to(tl.float32)
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.tanh = lambda x: applied(_tanh, x)
    sycl.exp, sycl.tanh = libdevice.exp, libdevice.tanh
    libdevice.fast_dividef = lambda a, b: applied(hardware_reciprocal, b) * a


def hardware_reciprocal(values):
    """A stand-in that is as good as the real ones: exact for powers of two, else an ulp low."""
    exact = np.reciprocal(values)
    return np.where(np.frexp(values)[0] == 0.5, exact, np.nextafter(exact, np.float32(0)))


def _tanh(values):
    return np.tanh(values.astype(np.float64)).astype(np.float32)


def _widened(x):
    return x.detach().to(torch.promote_types(x.dtype, torch.float32)).numpy()


@np.errstate(all="ignore")
def _silu(x):
    wide = _widened(x)
    result = wide / (1 + np.exp(-wide.astype(np.float64)).astype(wide.dtype))
    return torch.neg(x).copy_(torch.from_numpy(np.asarray(result)))  # neg gives eager's strides


@np.errstate(all="ignore")
def _native_layer_norm(x, normalized_shape, weight, bias, eps):
    outer = x.shape[: x.ndim - len(normalized_shape)]
    x = x.contiguous()
    rows = _widened(x).reshape(math.prod(outer), math.prod(normalized_shape))
    aligned = rows.shape[1] % 4 == 0 and x.data_ptr() % (4 * x.element_size()) == 0
    if not rows.size:
        mean = variance = np.zeros(len(rows), rows.dtype)
    elif aligned and rows.dtype == np.float32:
        mean, variance = gpu.model.mean_and_variance(rows)
    else:  # as on CUDA, another order
        mean, variance = rows.mean(1), rows.var(1)
    rstd = 1 / np.sqrt(variance + rows.dtype.type(eps))
    normed = torch.from_numpy(rstd[:, None] * (rows - mean[:, None])).reshape(x.shape)
    normed = normed if weight is None else normed * weight.detach()
    normed = normed if bias is None else normed + bias.detach()
    kept = (*outer, *[1] * len(normalized_shape))
    statistics = (torch.from_numpy(np.ascontiguousarray(s)).reshape(kept) for s in (mean, rstd))
    return x.new_empty(x.shape).copy_(normed), *statistics


@np.errstate(all="ignore")
def _gelu(x, approximate="none"):
    result = torch.ops.aten.gelu.out(x.detach(), approximate=approximate, out=x.new_empty(0))
    if approximate == "none" or x.dtype == torch.float64:
        return result
    wide = _widened(x)
    inner = np.float32(math.sqrt(2 / math.pi)) * fma(np.float32(0.044715), wide * wide * wide, wide)
    return result.copy_(torch.from_numpy(np.asarray(np.float32(0.5) * wide * (1 + _tanh(inner)))))


@np.errstate(all="ignore")
def _mul(a, b):
    a, b = (each.detach() if isinstance(each, torch.Tensor) else each for each in (a, b))
    result = torch.mul(a, b, out=torch.empty(0, dtype=torch.result_type(a, b), device="cpu"))
    if getattr(a, "dtype", None) == getattr(b, "dtype", None) == torch.complex64:
        parts = cuda.complex_product(a.numpy(), b.numpy())
        result.copy_(torch.complex(*(torch.from_numpy(np.asarray(part)) for part in parts)))
    return result


@np.errstate(all="ignore")
def _fused_rms_norm(x, normalized_shape, weight, eps):
    x = x.contiguous()
    outer, width = x.shape[: x.ndim - len(normalized_shape)], math.prod(normalized_shape)
    rows = _widened(x).reshape(math.prod(outer), width)
    operands = (x,) if weight is None else (x, weight.contiguous())
    aligned = width % 4 == 0 and not any(t.data_ptr() % (4 * t.element_size()) for t in operands)
    if aligned and rows.size and rows.dtype == np.float32:
        mean = gpu.model.mean_of_squares(rows)
    else:  # as on CUDA, another order
        mean = (rows * rows).sum(1) / rows.dtype.type(width)
    rstd = 1 / np.sqrt(mean + (np.finfo(rows.dtype).eps if eps is None else rows.dtype.type(eps)))
    normed = torch.from_numpy(rstd[:, None] * rows).reshape(x.shape)
    normed = normed if weight is None else normed * weight.detach()
    kept = (*outer, *[1] * len(normalized_shape))
    return x.new_empty(x.shape).copy_(normed), torch.from_numpy(rstd).reshape(kept)


def _fused_rms_norm_backward(gradient, x, normalized_shape, rstd, weight, wanted):
    """The CPU has none of its own. For one axis and a weight; nothing depends on its bits."""
    normed, inner = x * rstd, gradient * weight
    to_x = rstd * (inner - normed * (inner * normed).mean(-1, keepdim=True))
    return to_x.to(x.dtype), (gradient * normed).flatten(0, -2).sum(0).to(weight.dtype)


@np.errstate(all="ignore")
def _mm(a, b):
    result = torch.mm(a.detach(), b.detach(), out=a.new_empty(0))
    if a.element_size() == 2 and len(a) <= 16 and a.is_floating_point():
        zeros = total = np.zeros(result.shape, np.float32)
        span = blas.span(b.shape[1]) if callable(blas.span) else blas.span
        for left, right in zip(a.split(span, 1), b.split(span), strict=True):
            total = total + cuda.matrix_units(_widened(left), _widened(right), zeros)
        result.copy_(torch.from_numpy(total))
    return result


@np.errstate(all="ignore")
def _mean(x, dim, keepdim=False, dtype=None):
    x = x.detach()
    result = torch.mean(x, dim, keepdim, dtype=dtype, out=x.new_empty(0, dtype=dtype))
    is_over_rows = x.ndim and dim in ([-1], [x.ndim - 1])
    if x.dtype == torch.float32 and is_over_rows and x.numel() and x.shape[-1] % 4 == 0:
        means = gpu.model.mean(x.reshape(-1, x.shape[-1]).numpy())
        result.copy_(torch.from_numpy(means).view(result.shape))
    return result
