"""Runs a function fused, and holds all that it returns and writes to the function itself."""

import portable_fusions as pf
from tests.support import programs
from tests.support.checks import assert_identical, calls


def like(tensor):
    """A copy with the same strides, offset and alignment."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def sharing(tensors):
    """For each tensor, the first one that has its memory, and where in that it starts."""
    bases = [each.untyped_storage().data_ptr() for each in tensors]
    return [(bases.index(b), t.storage_offset()) for b, t in zip(bases, tensors, strict=True)]


def check(fused, function, args):
    """Returns ``(kernel, reason)`` for each launch and each fallback of one call."""
    ours, eagers = ([*map(like, args)] for _ in range(2))
    with calls() as made:
        ours += _listed(fused(*ours))
    eagers += _listed(function(*eagers))
    for pair in zip(ours, eagers, strict=True):
        assert_identical(*pair)
    assert sharing(ours) == sharing(eagers)
    return made


def _listed(result):
    return result if isinstance(result, tuple) else (result,)


def warm_call(function, args, dynamic=False):
    """As :func:`check`, through ``pf.fuse`` or, for symbolic sizes, the compile backend."""
    if dynamic:
        return check(programs.compiled(function, dynamic=True, fullgraph=True), function, args)
    fused = pf.fuse(function)
    check(fused, function, args)
    return check(fused, function, args)


def launches(function, args, dynamic=False):
    """The name of each launch of a warm call, in which no step may be left to eager."""
    made = warm_call(function, args, dynamic)
    assert [why for kernel, why in made if not kernel or programs.FUSED not in why] == []
    return sorted(kernel for kernel, _ in made)
