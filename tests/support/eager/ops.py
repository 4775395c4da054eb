"""Gives the CPU a GPU's arithmetic where its own differs. Shapes and strides stay its own."""

import contextlib
import functools
import math
import types
import warnings

import numpy as np
import torch
from torch._prims_common import suggest_memory_format

from portable_fusions import compat
from portable_fusions.backends import ipex
from tests.support.eager import arithmetic as do
from tests.support.eager import cuda
from tests.support.eager.arithmetic import F32, fma

aten = torch.ops.aten
# Whose order eager sums in, and GroupNorm's eps if that is not in the tensor's dtype.
gpu = types.SimpleNamespace(model=cuda.Cuda(compat.RELEASE), eps_dtype=None)
blas = types.SimpleNamespace(span=2**30)  # how much of K it sums apart, or a function of N
cudnn = types.SimpleNamespace(reversed_ranks=())  # with another order when channels-last
_FLOATS = torch.bfloat16, torch.float16, torch.float32
_libraries = []


def _by_torch(name):
    return lambda x: getattr(torch, name)(torch.from_numpy(np.array(x, F32))).numpy()


MATH = types.SimpleNamespace(  # the math library: the CPU's own, which needs no override
    **{name: _by_torch(name) for name in ("exp", "log", "log1p", "sin", "cos", "tanh", "erf")}
)


def larger(a, b):
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))  # +0 is above -0


def smaller(a, b):
    return -larger(-a, -b)


def _clamp(x, low=None, high=None):
    x = x if low is None else larger(x, F32(low))
    return x if high is None else smaller(x, F32(high))


def _gelu(x, approximate="none"):
    if approximate == "none":
        return x * F32(0.5) * (1 + MATH.erf(x * F32(math.sqrt(0.5))))
    return (
        F32(0.5)
        * x
        * (1 + MATH.tanh(F32(math.sqrt(2 / math.pi)) * fma(F32(0.044715), x * x * x, x)))
    )


def _add(x, y, alpha=1):
    return F32(x) + F32(y) if alpha == 1 else fma(F32(y), F32(alpha), F32(x))


def _lerp(x, end, weight):
    weight = F32(weight)
    return np.where(abs(weight) < 0.5, fma(weight, end - x, x), fma(-(end - x), 1 - weight, end))


def _softplus(x, beta=1, threshold=20):
    scaled = x * F32(beta)
    return np.where(scaled > F32(threshold), x, MATH.log1p(MATH.exp(scaled)) / F32(beta))


def _pow(x, exponent, *, rounded):
    special = {
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: rounded(x * x) * x,
        0.5: lambda: np.sqrt(x),
        -0.5: lambda: 1 / np.sqrt(x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / rounded(x * x),
    }
    return special.get(exponent, lambda: np.float64(x) ** rounded(F32(exponent)))()


# Of fp32 arrays and Python's numbers. Each has the overloads of its op, and of its `out` form.
_POINTWISE = {
    "add.Tensor out": _add,
    "sub.Tensor out": lambda x, y, alpha=1: _add(x, -F32(y), alpha),
    "mul.Tensor out": lambda x, y: F32(x) * F32(y),
    "div.Tensor out": lambda x, y: (
        F32(x) / y if isinstance(y, np.ndarray) else x * F32(1 / np.float64(y))
    ),
    "addcmul out": lambda x, y, z, value=1: (
        fma(y, z, x) if value == 1 else fma(y * z, F32(value), x)
    ),
    "lerp.Scalar Scalar_out": _lerp,
    "lerp.Tensor Tensor_out": _lerp,
    "pow.Tensor_Scalar Tensor_Scalar_out": _pow,
    "rsqrt out": lambda x: 1 / np.sqrt(x),
    "sqrt out": np.sqrt,
    "sigmoid out": lambda x: 1 / (1 + MATH.exp(-x)),
    "silu out": lambda x: x / (1 + MATH.exp(-x)),
    "gelu out": _gelu,
    "softplus out": _softplus,
    "mish out": lambda x: x * MATH.tanh(MATH.log1p(MATH.exp(x))),
    "leaky_relu out": lambda x, slope=0.01: np.where(x > 0, x, x * F32(slope)),
    "maximum out": larger,
    "minimum out": smaller,
    "clamp out": _clamp,
    "clamp.Tensor Tensor_out": _clamp,
    "clamp_min out": _clamp,
    "clamp_max out": lambda x, high: _clamp(x, None, high),
}


def install():
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "relu": lambda x: aten.clamp_min(x.detach(), 0),
        "relu_": lambda x: aten.clamp_min_(x, 0),
        "native_layer_norm": _native_layer_norm,
        "native_group_norm": _native_group_norm,
        "mm": _mm,
        "convolution": _convolution,
        "sum.dim_IntList": functools.partial(_reduction, aten.sum.IntList_out, do.SUM),
        "mean.dim": functools.partial(_reduction, aten.mean.out, do.SUM),
        "amax": functools.partial(_reduction, aten.amax.out, do.MAXIMUM),
        "linalg_vector_norm": _vector_norm,
    }
    if compat.RELEASE >= (2, 9):
        kernels |= {
            "_fused_rms_norm": _fused_rms_norm,
            "_fused_rms_norm_backward": _fused_rms_norm_backward,
        }
    for names, formula in _POINTWISE.items():
        name, into = names.split()
        stem, dot, overload = name.partition(".")
        kernels[name] = functools.partial(_pointwise, getattr(getattr(aten, stem), into), formula)
        if hasattr(aten, f"{stem}_"):
            in_place = f"{stem}_{dot}{overload.removeprefix('Tensor_')}"
            kernels[in_place] = functools.partial(_in_place, *kernels[name].args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        for name, kernel in kernels.items():
            library.impl(name, _untraced(kernel), "CPU")
        # IPEX's CPU build makes each of these one op, where a GPU calls the native one.
        for name in ("layer_norm", "group_norm") if ipex.is_imported() else ():
            composite = torch._C.DispatchKey.CompositeImplicitAutograd
            stock = functools.partial(getattr(aten, name).default._op_dk, composite)
            for key in ("CPU", "AutogradCPU"):
                library.impl(name, _untraced(stock), key)
    _libraries.append(library)
    torch.library._impls.difference_update(library._op_impls)  # they pass for the vendor's own


def _untraced(kernel):
    """Below a graph break, Dynamo would compile it as if it were the user's code."""

    def run(*args, **kwargs):
        return kernel(*args, **kwargs)

    frames = torch._C._dynamo.eval_frame  # torch.compiler.disable would import Dynamo, slowly
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(skip, skip))
    return run


def _detached(values):
    return [each.detach() if isinstance(each, torch.Tensor) else each for each in values]


def _common(into, args):
    if into is aten.div.out and not torch.result_type(*args).is_floating_point:
        return torch.promote_types(torch.result_type(*args), torch.get_default_dtype())
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if into in (aten.add.out, aten.sub.out, aten.mul.out, aten.div.out, aten.pow.Tensor_Scalar_out):
        return torch.result_type(*args)
    dtype = functools.reduce(
        torch.promote_types, [t.dtype for t in tensors if t.ndim] or [tensors[0].dtype]
    )
    for each in args:
        if each is not None and not isinstance(each, str) and not getattr(each, "ndim", 0):
            dtype = torch.result_type(torch.empty(1, dtype=dtype, device="cpu"), each)
    needs_floats = into in (aten.rsqrt.out, aten.sqrt.out, aten.sigmoid.out)
    return (
        torch.get_default_dtype()
        if needs_floats and not (dtype.is_floating_point or dtype.is_complex)
        else dtype
    )


@np.errstate(all="ignore")
def _computed(formula, dtype, args, kwargs):
    if (
        dtype == torch.complex64
        and formula is _POINTWISE["mul.Tensor out"]
        and all(map(torch.is_tensor, args))
    ):
        parts = cuda.complex_product(*(each.to(dtype).resolve_conj().numpy() for each in args))
        return torch.complex(*(torch.from_numpy(np.asarray(part)) for part in parts))
    if dtype not in _FLOATS:
        return None
    if formula is _pow:
        kwargs = {"rounded": lambda x: _widened(torch.from_numpy(np.array(x)).to(dtype))}
    operands = (
        _widened(each.to(dtype)) if isinstance(each, torch.Tensor) else each for each in args
    )
    return torch.from_numpy(np.array(formula(*operands, **kwargs), F32)).to(dtype)


def _pointwise(into, formula, *args, **kwargs):
    args = _detached(args)
    dtype = _common(into, args)
    result = into(*args, **kwargs, out=torch.empty(0, dtype=dtype, device="cpu"))
    values = _computed(formula, dtype, args, kwargs)
    return result if values is None else result.copy_(values)


def _in_place(into, formula, target, *args, **kwargs):
    args = _detached((target, *args))
    with contextlib.suppress(ValueError):  # torch has its own words for shapes that do not fit
        values = _computed(formula, _common(into, args), args, kwargs)
    if (
        torch.broadcast_shapes(*(each.shape for each in args if torch.is_tensor(each)))
        != target.shape
    ):
        raise RuntimeError(f"output with shape {[*target.shape]} doesn't match the broadcast shape")
    into(*args, **kwargs, out=args[0])
    if values is not None:
        args[0].copy_(values)
    return target


@np.errstate(all="ignore")
def _reduction(into, how, x, dim=(), keepdim=False, *, order=(), **options):
    x = x.detach()
    is_counted = into is aten.sum.IntList_out and not (x.is_floating_point() or x.is_complex())
    dtype = options.get("dtype") or (torch.int64 if is_counted else x.dtype)
    dtype = dtype.to_real() if order else dtype
    result = into(x, *order, dim, keepdim, **options, out=x.new_empty(0, dtype=dtype))
    axes = {axis % x.ndim for axis in dim or range(x.ndim)} if x.ndim else ()
    if x.dtype not in _FLOATS or dtype not in _FLOATS or not x.numel() or order not in ((), (2,)):
        return result
    long = [axis for axis in range(x.ndim) if x.shape[axis] > 1]
    reduced = sorted((axis for axis in long if axis in axes), key=lambda axis: -x.stride(axis))
    kept = [axis for axis in long if axis not in axes]
    along, others = _coalesced(x, reduced), _coalesced(x, kept)
    if len(along) != 1:
        return result
    [(width, stride)] = along
    x = x.permute(*(axis for axis in range(x.ndim) if axis not in reduced), *reduced)
    rows = _widened(x).reshape(-1, width)
    vector = (8 if how is do.SUM and x.element_size() == 2 else 4) * (stride == 1)
    if others and others[0][1] <= stride:
        if not hasattr(gpu.model, "reduce_across"):
            return result
        sizes = x.data_ptr() // x.element_size(), others[0][0], stride
        sizes += tuple(step for _, step in others[1:])
        together = max(n for n in (1, 2, 4) if not any(size % n for size in sizes))
        values = gpu.model.reduce_across(rows, together if others[0][1] == 1 else 1, how)
    elif width < 128 or width % (vector or 1) == 0:
        values = gpu.model.reduce(rows, vector, how)
    else:
        return result
    values = np.sqrt(values) if order else values * do.factor(rows) ** (into is aten.mean.out)
    return result.copy_(torch.from_numpy(values).view(result.shape))


def _coalesced(x, axes):
    """Their sizes and strides, the last first, with those as one that follow each other."""
    found = []
    for axis in reversed(axes):
        if found and math.prod(found[-1]) == x.stride(axis):
            found[-1] = found[-1][0] * x.shape[axis], found[-1][1]
        else:
            found.append((x.shape[axis], x.stride(axis)))
    return found


def _vector_norm(x, order=2, dim=None, keepdim=False, **options):
    return _reduction(
        aten.linalg_vector_norm.out, do.SQUARES, x, dim, keepdim, order=(order,), **options
    )


def _start_on_fours(*tensors):
    given = (each.contiguous() for each in tensors if each is not None)
    return not any(each.data_ptr() % (4 * each.element_size()) for each in given)


def _widened(x):
    return x.detach().to(torch.promote_types(x.dtype, torch.float32)).resolve_neg().numpy()


@np.errstate(all="ignore")
def _native_layer_norm(x, normalized_shape, weight, bias, eps):
    outer = x.shape[: x.ndim - len(normalized_shape)]
    x = x.contiguous()
    rows = _widened(x).reshape(math.prod(outer), math.prod(normalized_shape))
    aligned = rows.shape[1] % 4 == 0 and _start_on_fours(x, weight, bias)
    if not rows.size:
        mean = variance = np.zeros(len(rows), rows.dtype)
    elif aligned and rows.dtype == np.float32:
        mean, variance = gpu.model.mean_and_variance(rows)
    else:  # as on CUDA, another order
        mean, variance = rows.mean(1), rows.var(1)
    rstd = 1 / np.sqrt(variance + rows.dtype.type(eps))
    normed = torch.from_numpy(rstd[:, None] * (rows - mean[:, None])).reshape(x.shape)
    if weight is not None and bias is not None and normed.dtype == torch.float32:
        normed = torch.from_numpy(fma(_widened(weight), normed.numpy(), _widened(bias)))
    else:
        normed = normed if weight is None else normed * weight.detach()
        normed = normed if bias is None else normed + bias.detach()
    kept = (*outer, *[1] * len(normalized_shape))
    statistics = (torch.from_numpy(np.ascontiguousarray(s)).reshape(kept) for s in (mean, rstd))
    return x.new_empty(x.shape).copy_(normed), *statistics


@np.errstate(all="ignore")
def _native_group_norm(x, weight, bias, samples, channels, positions, groups, eps):
    x = x.detach().contiguous()
    values = _widened(x).reshape(samples, groups, channels // groups, positions)
    rows = values.reshape(samples * groups, channels // groups * positions)
    mean, m2, count = gpu.model.group_moments(rows)
    rstd = 1 / np.sqrt(
        m2 / count + _widened(torch.tensor(eps, dtype=gpu.eps_dtype or x.dtype, device="cpu"))
    )
    returned = [
        torch.from_numpy(s.reshape(samples, groups).copy()).to(x.dtype) for s in (mean, rstd)
    ]
    if gpu.model.version < (2, 13):
        mean, rstd = map(_widened, returned)
    mean, rstd = (each.reshape(samples, groups, 1, 1) for each in (mean, rstd))
    weight, bias = (w if w is None else _widened(w).reshape(groups, -1, 1) for w in (weight, bias))
    if positions > 1 and (weight is not None or bias is not None):
        scale = rstd if weight is None else rstd * weight
        offset = F32(0) if bias is None else bias
        is_rounded = isinstance(gpu.model, cuda.Cuda)  # as its machine code shows
        normed = fma(
            scale, values, offset - scale * mean if is_rounded else fma(-scale, mean, offset)
        )
    else:
        factors = (values - mean, rstd) if weight is None else ((values - mean) * rstd, weight)
        normed = factors[0] * factors[1] if bias is None else fma(*factors, bias)
    return x.new_empty(x.shape).copy_(torch.from_numpy(normed).view(x.shape)), *returned


@np.errstate(all="ignore")
def _fused_rms_norm(x, normalized_shape, weight, eps):
    x = x.contiguous()
    outer, width = x.shape[: x.ndim - len(normalized_shape)], math.prod(normalized_shape)
    rows = _widened(x).reshape(math.prod(outer), width)
    aligned = width % 4 == 0 and _start_on_fours(x, weight)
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


def _convolution(x, weight, bias, *rest):
    """As with cuDNN, the bias is added apart, and either operand makes it channels-last."""
    x, weight = x.detach(), weight.detach()
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    is_last = layout and any(suggest_memory_format(each) == layout for each in (x, weight))
    if x.ndim in cudnn.reversed_ranks and is_last:
        x, weight = x.flip(1), weight.flip(1)
    result = _products(x, weight, *rest).to(x.dtype)
    result = result.clone(memory_format=layout if is_last else torch.contiguous_format)
    return result if bias is None else result.add_(bias.detach().view(-1, *[1] * (x.ndim - 2)))


def _products(x, weight, stride, padding, dilation, transposed, output_padding, groups):
    """Each tap's are summed in turn, whatever the layout, and whoever has padded."""
    axes, flags = x.ndim - 2, (False, False, True, True)
    if transposed or axes == 1 or x.dtype not in _FLOATS or weight.dtype != x.dtype:
        given = stride, padding, dilation, transposed, output_padding, groups
        return aten._convolution(x, weight, None, *given, *flags)
    stride, padding, dilation = (each * (axes // len(each)) for each in (stride, padding, dilation))
    pad = [side for each in reversed(padding) for side in (each, each)]
    x = torch.constant_pad_nd(x.float(), pad)
    for axis, (size, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True)):
        x = x.unfold(2 + axis, gap * (size - 1) + 1, step)[..., ::gap]
    shape, total = x.shape[2 : 2 + axes], 0
    x = _widened(x).reshape(len(x), groups, weight.shape[1], math.prod(shape), -1)
    weight = _widened(weight).reshape(groups, -1, weight.shape[1], x.shape[-1])
    with np.errstate(all="ignore"):
        for tap in range(x.shape[-1]):
            total = total + weight[..., tap].copy() @ x[..., tap].copy()
    return torch.from_numpy(total).view(len(x), -1, *shape)
