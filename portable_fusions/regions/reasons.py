"""A fixed code for each kind of reason, fit for a metric's label, and what to do about it."""

from __future__ import annotations

import re

# The first pattern that a reason contains decides.
_KINDS = (
    ("approximate", "^approximate", ""),
    ("verified", "^verified|^identical to|replay gave the same|: using ", ""),
    ("gradients", "gradients are needed", ""),
    ("mode_off", "mode is off|switched off", "switch it on"),
    ("no_gpu", "no kernels for", "move the model to a GPU"),
    ("toolchain", "Triton", "`portable-fusions info` says what to install"),
    ("unpatched", "is unpatched", "patch the model again to fuse it"),
    ("hook", "hook|forward of its own", "remove that to fuse across it"),
    ("watched", "is active", "call the model outside it"),
    ("eager_changed", "has been replaced|torch.library", "undo that"),
    ("capturing", "graph capture|being captured", ""),
    ("memory", "free memory", "a later call tries again"),
    (
        "retired",
        "is retired|lacks eager's bits",
        "report it, with `portable-fusions verify --json`",
    ),
    ("trace_limit", "traces fits", "keep fewer variants of the call in use"),
    ("new_shape", "shapes change from call to call", ""),
    ("changing", "from call to call|keep changing|just changed", "pass what varies as a tensor"),
    ("unknown_op", "compiler does not know|knows none", "it needs a primitive"),
    ("nothing_to_fuse", "no two ops|computes nothing|makes no tensor", ""),
    (
        "effect",
        "changes a Python object|differs from block|picks from a list",
        "only that step is lost",
    ),
    (
        "data_dependent",
        "[Dd]ata.dependent|on the data|[Dd]ynamic shape",
        "keep values on the GPU",
    ),
    ("subclass", "subclass|not a plain|quantized|sparse", "use plain tensors there"),
    ("unfaithful_trace", "^its trace ", "report it, with the code"),
    (
        "python_step",
        "^tracing failed|^it (has|calls|makes|draws|computes|raises)|trace would",
        "move that out of the module",
    ),
    ("not_replayed", "capture|replay|its (layers|cache|loop|attention)", ""),
)


def code_of(reason: str) -> str:
    return _kind_of(reason)[0]


def advice_on(reason: str) -> str:
    """The reason, and what to do if it does not say so itself."""
    return ": ".join(filter(None, [reason, _kind_of(reason)[1]]))


def _kind_of(reason: str) -> tuple[str, str]:
    found = ((code, advice) for code, pattern, advice in _KINDS if re.search(pattern, reason))
    return next(found, ("unsupported", ""))
