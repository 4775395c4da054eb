"""Compiles a rewritten graph's kernels side by side, before its first run needs them in turn.

This only fills Triton's cache. The gate still verifies each kernel on its first real call, and
meets and reports any failure there.
"""

from __future__ import annotations

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from portable_fusions import backends, device, dispatch, layout
from portable_fusions.compat import present_size, traced_value
from portable_fusions.kernels import launcher
from portable_fusions.rewrite.nodes import fused_op
from portable_fusions.spec import Call, Launch, Op, ToolchainError, Unsupported, View


def compile_kernels(graph: torch.fx.Graph) -> None:
    if dispatch.obstacle():
        return
    jobs = {}
    for node in graph.nodes:
        if op := fused_op(node):
            with contextlib.suppress(Unsupported, ToolchainError):
                launch, call, where = _first_rung(op, node)
                dtypes = tuple(view.dtype for view in call.inputs)
                jobs[op, where, dtypes, tuple(launch.constants.values())] = (
                    op,
                    launch,
                    call,
                    where,
                )
    with ThreadPoolExecutor() as pool:  # Triton's compilers release the interpreter's lock
        for job in jobs.values():
            pool.submit(_compile, *job)


def _first_rung(op: Op, node: Any) -> tuple[Launch, Call, device.Device]:
    values = [traced_value(operand) for operand in node.args[0]]
    where, inputs = device.of(values[0].device), tuple(map(_view, values))
    backend = backends.for_device(where)
    if where.is_capturing() or not op.takes([view.dtype for view in inputs]):
        raise Unsupported("it would run eager")
    launcher.check_toolchain(backend.target)
    if "out" in node.kwargs:
        out = _view(traced_value(node.kwargs["out"]))
    else:
        out = layout.dense(op.shape(*(view.shape for view in inputs)), inputs[0].dtype)
    call = Call(out, inputs, op.results)
    for kernel in backend.ladder(op, out.dtype) if out.shape and all(out.shape) else ():
        with contextlib.suppress(Unsupported):
            return kernel.plan(call), call, where
    raise Unsupported("it would run eager")


def _view(value: torch.Tensor) -> View:
    shape, strides = (tuple(map(present_size, sizes)) for sizes in (value.shape, value.stride()))
    offset = present_size(value.storage_offset()) * value.element_size()
    return View(shape, strides, value.dtype, math.gcd(offset, layout.WIDEST_ACCESS))


def _compile(op: Op, launch: Launch, call: Call, where: device.Device) -> None:
    # A binary depends on the dtypes of its arguments, and not on their sizes or contents.
    tensors, scalars = op.example(lambda *shape: torch.zeros(shape, device="cpu"), 1, 8)
    stand_ins = tuple(t.to(view.dtype) for t, view in zip(tensors, call.inputs, strict=True))
    launcher.Runner(launch, call, where).compile_only(stand_ins, scalars)
