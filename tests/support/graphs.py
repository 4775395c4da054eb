"""Graphs for the simulated GPU. A replay repeats each op and launch on the very same memory."""

import contextlib
import functools
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from portable_fusions import compat
from portable_fusions.replay import pools

_capturing = threading.local()
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def current():
    return getattr(_capturing, "graph", None)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def waits(op, args):
    """Whether a GPU's would read a value. Dynamo keeps a float that changes on the host."""
    dtypes = {each.dtype for each in tensors(args)}
    if op is torch.ops.aten.index.Tensor:
        return torch.bool in {each.dtype for each in tensors(args[1])}
    if op in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
        return dtypes != {torch.float64} or args[0].ndim > 0
    return bool(_WAITS & set(op.tags))


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.made, self.is_spoilt = [], [], False

    def capture_begin(self, pool):
        _capturing.graph = self.__enter__()

    def capture_end(self):
        if current() is not self:
            raise RuntimeError("not capturing")
        _capturing.graph = self.__exit__(None, None, None)
        if self.is_spoilt:
            raise RuntimeError("the capture was invalidated")
        for tensor in self.made:  # a real capture computes nothing
            tensor.untyped_storage().fill_(255)

    @contextlib.contextmanager
    def capturing(self):
        self.capture_begin(None)
        try:
            yield
        finally:
            self.capture_end()

    def pool(self):
        return None

    def replay(self):
        for step in self.steps:
            step()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if waits(op, args):
            self.is_spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")
        run = functools.partial(op, *args, **kwargs or {})
        result, given = run(), {t.untyped_storage().data_ptr() for t in tensors((args, kwargs))}
        made = [t for t in tensors(result) if t.untyped_storage().data_ptr() not in given]
        self.made += made
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            self.steps.append(run)
        elif made and ("empty" not in op.name() or torch.are_deterministic_algorithms_enabled()):
            self.steps.append(lambda: [*map(torch.Tensor.copy_, made, tensors(run()))])
        return result


def attach(monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    launch, modes = GridExecutor.__call__, compat._dispatch_modes

    def record(*args, **kwargs):
        run = functools.partial(launch, *args, **kwargs)
        return current().steps.append(run) if current() else run()

    def allocator(shape, strides, dtype, device):  # through the dispatcher, to be kept alive
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)

    monkeypatch.setattr(GridExecutor, "__call__", record)
    monkeypatch.setattr(pools, "_pools", {})
    monkeypatch.setattr(compat, "_tensor_guard", None)  # to which this capture is another context
    monkeypatch.setattr(compat, "allocator", allocator)
    monkeypatch.setattr(compat, "_dispatch_modes", lambda: modes() - bool(current()))
    monkeypatch.setattr(torch.cpu, "CPUGraph", Graph, raising=False)
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", current, raising=False)
