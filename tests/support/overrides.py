"""Other kernels for ATen ops, as a user or an extension registers them."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def python_kernel(op, kernel, device):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
            library.impl(op, kernel, device.type.upper())
        yield library


@contextlib.contextmanager
def compiled_kernel(op, kernel, device):
    """As from C++, so that ``torch.library`` knows nothing of it."""
    with python_kernel(op, kernel, device) as library:
        torch.library._impls.difference_update(library._op_impls)
        yield
