"""Whether a trace's graph only computes its results, so that it may be run again and replayed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from portable_fusions.capture import calls
from portable_fusions.compat import aten
from portable_fusions.compiler.primitives import INTEGERS
from portable_fusions.spec import Unsupported

_COPIES = "_to_copy", "cat", "stack", "repeat"


def require(module: torch.fx.GraphModule, graph: torch.fx.Graph, inputs: Sequence[Any]) -> bool:
    """Raises :class:`Unsupported`. The graph is run, and stopped before any effect.

    Returns whether it takes any values: no index can be out of range, and nothing is asserted.
    """
    from portable_fusions.compat.fidelity import SWITCHES

    for node in graph.nodes:
        if node.op == "call_function" and node.target in SWITCHES:
            raise Unsupported("it changes autocast, grad mode or attention's backends")
        if node.op in ("call_function", "call_module") and not calls.is_torchs(node):
            raise Unsupported(f"it calls {calls.name_of(node)}, which may have an effect")
    interpreter = torch.fx.Interpreter(module, graph=graph)
    interpreter.extra_traceback = False
    with (audit := _Audit()):
        interpreter.run(*inputs)
    return audit.takes_any_values


class _Audit(aten.Listener):
    def __init__(self) -> None:
        super().__init__()
        self._made: set[Any] = set()
        self.takes_any_values = True

    def hear(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = aten.schema_of(op)
        given = schema.defaults | schema.by_name(args, kwargs)
        if op.namespace not in ("aten", "prim"):
            raise Unsupported(f"it calls {op.name()}, which may have an effect")
        if torch.Tag.nondeterministic_seeded in op.tags and not _is_idle(given):
            raise Unsupported("it draws random numbers")
        written = [given.get(name) for name in schema.written]
        if given.get("training") or given.get("use_input_stats"):  # which its schema leaves out
            written += given.get("running_mean"), given.get("running_var")
        if not self._made.issuperset(map(aten.storage_of, _tensors(written))):
            raise Unsupported("it writes to a tensor that it was given")
        if "as_strided" in schema.name and aten.storage_of(args[0]) not in self._made:
            raise Unsupported("it calls as_strided on a tensor that it was given")
        result, operands = op(*args, **kwargs), _tensors([*given.values()])
        is_moved = len({each.device for each in (*operands, *_tensors(result)) if each.ndim}) > 1
        if is_moved or (schema.name == "lift_fresh" and result.device.type != "cpu"):
            raise Unsupported("it copies between the host and the device")
        is_data = torch.Tag.pointwise in op.tags or op.is_view or schema.name in _COPIES
        may_index = not is_data and any(each.dtype in INTEGERS for each in operands)
        if may_index or "assert" in schema.name or "cross_entropy" in schema.name:
            self.takes_any_values = False
        self._made |= {*map(aten.storage_of, _tensors(result))} - {*map(aten.storage_of, operands)}
        return result


def _is_idle(given: dict[str, Any]) -> bool:
    """Attention and dropout are marked as random whatever their arguments."""
    return given.get("dropout_p") == 0 or given.get("train") is False


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []
