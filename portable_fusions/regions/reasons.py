"""A fixed code for each kind of reason, fit for a metric's label, and what to do about it."""

from __future__ import annotations

import re

STEP = "a decoding step"

# The first pattern that a reason contains decides. A reason may hold the name of a user's class or
# file, so each pattern is anchored or has several words.
_KINDS = (
    ("approximate", "^approximate:", ""),
    ("verified", "^verified |^identical to|replay gave the same|: using ", ""),
    ("python_step", "^it has tensor ops inside", "put the `try` around the model's call"),
    ("python_step", "^it has a loop |^it depends on the order", ""),
    ("gradients", "gradients are needed", ""),
    ("mode_off", "mode is off|is switched off", "switch it on"),
    ("no_gpu", "no kernels for", "move the model to a GPU"),
    ("toolchain", "(^|: )Triton [a-z0-9]", "`portable-fusions info` says what to install"),
    ("unpatched", " is unpatched", "patch the model again to fuse it"),
    ("hook", r"\ba (global module )?hook\b", "remove that to fuse across it"),
    ("watched", " is active", "call the model outside it"),
    ("eager_changed", "has been replaced|from torch.library", "undo that"),
    ("capturing", "before graph capture", ""),
    ("memory", "little free memory", "a later call tries again"),
    (
        "retired",
        "is retired|lacks eager's bits",
        "report it, with `portable-fusions verify --json`",
    ),
    ("trace_limit", "traces fits", ""),
    ("new_shape", "shapes change from call to call", ""),
    ("changing", "numbers change from call to call", "pass what varies as a tensor"),
    ("changing", "keep changing their width", ""),
    ("unsupported", "does not know float64|a (NoneType|bool|int|float) is not a plain", ""),
    ("unknown_op", "compiler does not know|knows none", "it needs a primitive"),
    ("nothing_to_fuse", "no two ops|computes nothing|makes no tensor", ""),
    (
        "effect",
        "changes a Python object|differs from block|picks from a list",
        "only that step is lost",
    ),
    (
        "data_dependent",
        "[Dd]ata[ -]dependent|on the data|[Dd]ynamic shape|values decide|reads a tensor's value"
        "|checked, _assert_scalar|tracing `tolist",
        "keep values on the GPU",
    ),
    (
        "subclass",
        "tensor subclass|not a plain|sparse, nested|sparse Tensors",
        "use plain tensors there",
    ),
    ("unfaithful_trace", "^its trace ", "report it, with the code"),
    ("python_step", "takes another path while", ""),
    (
        "python_step",
        "^tracing failed|trace would|^it (calls|draws|computes with|raises|makes an? )"
        "|^it (gives a tensor|changes a setting|does more with)",
        "move that out of the module",
    ),
)


def code_of(reason: str, op: str | None = None) -> str:
    code = _kind_of(reason)[0]
    return "not_replayed" if op == STEP and code != "verified" else code


def advice_on(reason: str) -> str:
    """The reason, and what to do if it does not say so itself."""
    return ": ".join(filter(None, [reason, _kind_of(reason)[1]]))


def _kind_of(reason: str) -> tuple[str, str]:
    found = ((code, advice) for code, pattern, advice in _KINDS if re.search(pattern, reason))
    return next(found, ("unsupported", ""))
