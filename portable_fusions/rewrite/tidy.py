"""Gives one spelling to what models write in several, so that a rule needs only that one."""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from portable_fusions.compat import traced_value
from portable_fusions.ops.rope import interleaved
from portable_fusions.rewrite.nodes import (
    arguments,
    calls,
    can_wait,
    insert,
    is_real_tensor,
    replace,
)

_ATTENTION_DEFAULTS = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}


def tidy(graph: Graph) -> None:
    for node in graph.nodes:
        if calls(node, "to", "type_as", "float", "half", "bfloat16"):
            _tidy_cast(node)
        elif calls(node, torch.empty_like) and len(node.args) == 1 and not node.kwargs:
            _tidy_interleaving(node)
        elif calls(node, F.dropout):
            _tidy_dropout(node)
        elif calls(node, F.scaled_dot_product_attention):
            _tidy_attention(node)


def _tidy_cast(node: Node) -> None:
    """A cast becomes ``x.to(dtype)``, and one that returns its argument disappears."""
    source, *options = (*node.args, *node.kwargs.values())
    if not isinstance(source, Node) or not is_real_tensor(source) or not is_real_tensor(node):
        return
    before, after = traced_value(source), traced_value(node)
    plain = all(
        isinstance(option, torch.dtype) or is_real_tensor(option) or option == before.device
        for option in options
    )
    if plain and before.device == after.device:
        changes = before.dtype != after.dtype
        replace(node, insert(node, after, "to", source, after.dtype) if changes else source)


def _tidy_dropout(node: Node) -> None:
    """Outside training it returns its argument."""
    match arguments(node, input=None, p=0.5, training=True, inplace=False):
        case [Node() as source, _, False, _]:
            node.replace_all_uses_with(source)
            node.graph.erase_node(node)


def _tidy_attention(node: Node) -> None:
    """Its defaults are left out, since torch is slow to read keywords."""
    given = arguments(node, query=None, key=None, value=None, **_ATTENTION_DEFAULTS)
    if given:
        options = zip(_ATTENTION_DEFAULTS.items(), given[3:], strict=True)
        node.args = tuple(given[:3])
        node.kwargs = {name: value for (name, default), value in options if value != default}


def _tidy_interleaving(empty: Node) -> None:
    """``out = empty_like(x); out[..., 0::2] = a; out[..., 1::2] = b`` becomes one pure call."""
    writes = sorted(empty.users)[:2]
    if len(writes) < 2 or not all(calls(write, operator.setitem) for write in writes):
        return
    for start, write in enumerate(writes):
        target, index, value = write.args
        spellings = [(..., slice(first, None, 2)) for first in (start, start or None)]
        if target is not empty or index not in spellings or value is empty:
            return
    first, second = writes
    if can_wait([first.next], second):
        halves = (write.args[2] for write in writes)
        result = insert(second, traced_value(empty), interleaved, empty.args[0], *halves)
        for write in writes:
            empty.graph.erase_node(write)
        replace(empty, result)
