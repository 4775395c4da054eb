"""Makes the CPU stand in for a GPU: Triton's interpreter runs the kernels' real source, and
eager's SiLU and LayerNorm take CUDA's formulas, so that the gate has something exact to compare.

The interpreter's private parts are mended here, and nowhere else.
"""

import math
import os
import threading
import warnings

import numpy as np
import torch

from tests.support import eager_model

_overrides = []


def install():
    """Call before Triton is first imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    _mend_interpreter()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        library.impl("silu", _silu, "CPU")
        library.impl("native_layer_norm", _native_layer_norm, "CPU")
    _overrides.append(library)


def _mend_interpreter():
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    stock_convert = interpreter._convert_float
    stock_run = interpreter.GridExecutor.__call__
    one_at_a_time = threading.Lock()

    def convert(values, source, target, rounding):
        # The interpreter truncates to bf16, and misreads its subnormals.
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()
        return stock_convert(values, source, target, rounding)

    def fused_fma(builder, a, b, c):
        return interpreter.TensorHandle(eager_model.fma(a.data, b.data, c.data), c.dtype.scalar)

    def run(executor, *args, **kwargs):
        with one_at_a_time, np.errstate(all="ignore"):  # its state is global
            return stock_run(executor, *args, **kwargs)

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_fma = fused_fma
    interpreter.GridExecutor.__call__ = run
    libdevice.exp = lambda x: tl.exp(x.to(tl.float64)).to(tl.float32)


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
        mean, variance = eager_model.mean_and_variance(rows)
    else:  # as on CUDA, another order
        mean, variance = rows.mean(1), rows.var(1)
    rstd = 1 / np.sqrt(variance + rows.dtype.type(eps))
    normed = torch.from_numpy(rstd[:, None] * (rows - mean[:, None])).reshape(x.shape)
    normed = normed if weight is None else normed * weight.detach()
    normed = normed if bias is None else normed + bias.detach()
    kept = (*outer, *[1] * len(normalized_shape))
    statistics = (torch.from_numpy(np.ascontiguousarray(s)).reshape(kept) for s in (mean, rstd))
    return x.new_empty(x.shape).copy_(normed), *statistics
