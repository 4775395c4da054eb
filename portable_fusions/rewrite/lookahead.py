"""Compiles a rewritten graph's kernels side by side, before its first run needs them in turn.

This only fills Triton's cache. The gate still verifies each kernel on its first real call, and
meets and reports any failure there.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from typing import Any

import torch

from portable_fusions import backends, device, dispatch, layout
from portable_fusions.compat import is_autocasting, present_size, traced_value
from portable_fusions.kernels import launcher
from portable_fusions.ops.layer_norm import LAYER_NORM_MODULATE, RESIDUAL_LAYER_NORM_MODULATE
from portable_fusions.ops.parts import COPY
from portable_fusions.rewrite.nodes import fused_op
from portable_fusions.spec import Arguments, Call, Op, Unsupported, View


def expect_kernels(block: torch.nn.Module) -> None:
    """For a block that has just been patched. Triton's hash is best made before a trace begins."""
    weight = next(block.parameters(), None)
    is_on_gpu = weight is not None and weight.device.type in ("cuda", "xpu")
    if is_on_gpu and not dispatch.obstacle() and not backends.triton_problem():
        launcher.start_hashing()


@functools.cache
def start_toolchain(where: device.Device) -> None:
    """Compile the simplest kernel while Dynamo traces, since Triton is slow to start."""
    vector = layout.dense((8,), torch.bfloat16)
    with contextlib.suppress(Unsupported):
        _start(COPY, Call(vector, (vector,)), where)


def expect_norms(block: torch.nn.Module, hidden: torch.Tensor, where: device.Device) -> None:
    """LayerNorm's kernels are the slowest to compile, and a block shows their width untraced.

    This is a guess. A wrong one costs the first call some time, and one that fails costs nothing.
    """
    with contextlib.suppress(Exception):
        if is_autocasting(hidden.device.type):
            return
        norms = [each for each in block.modules() if type(each) is torch.nn.LayerNorm]
        shapes = Counter(norm.normalized_shape for norm in norms if not norm.elementwise_affine)
        tokens = hidden.shape[:-1].numel()
        for (width,), count in shapes.items():
            rows = layout.dense((tokens, int(width)), hidden.dtype)
            _start(LAYER_NORM_MODULATE, Call(rows, (rows,) * 3), where)
            if count > 1:  # a later norm follows a residual sum
                _start(RESIDUAL_LAYER_NORM_MODULATE, Call(rows, (rows,) * 5, (rows,)), where)


def compile_kernels(graph: torch.fx.Graph) -> None:
    """Start on each fused node's first rung. A launch waits for no other kernel's code."""
    for node in graph.nodes:
        if op := fused_op(node):
            with contextlib.suppress(Unsupported):
                _start(op, _call(op, node), device.of(traced_value(node.args[0][0]).device))


def _start(op: Op, call: Call, where: device.Device) -> None:
    backend = backends.for_device(where)
    if dispatch.obstacle() or where.is_capturing():
        return
    for kernel in backend.ladder(op, call.out.dtype):
        with contextlib.suppress(Unsupported):
            runner = launcher.Runner(kernel.plan(call), call, where)
            runner.compile_ahead(backend.target, functools.partial(_stand_ins, op, call))
            return


def _call(op: Op, node: Any) -> Call:
    inputs = tuple(_view(traced_value(operand)) for operand in node.args[0])
    if "out" in node.kwargs:
        out = _view(traced_value(node.kwargs["out"]))
    else:
        out = layout.dense(op.shape(*(view.shape for view in inputs)), inputs[0].dtype)
    if not op.takes([view.dtype for view in inputs]) or not out.shape or 0 in out.shape:
        raise Unsupported("it would run eager")
    return Call(out, inputs, (out,) * (op.results - 1))


def _view(value: torch.Tensor) -> View:
    shape, strides = (tuple(map(present_size, sizes)) for sizes in (value.shape, value.stride()))
    offset = present_size(value.storage_offset()) * value.element_size()
    return View(shape, strides, value.dtype, math.gcd(offset, layout.WIDEST_ACCESS))


def _stand_ins(op: Op, call: Call) -> Arguments:
    """A binary depends on the dtypes of its arguments, and not on their sizes or contents."""
    tensors, scalars = op.example(lambda *shape: torch.zeros(shape, device="cpu"), 1, 8)
    return tuple(t.to(view.dtype) for t, view in zip(tensors, call.inputs, strict=True)), scalars
