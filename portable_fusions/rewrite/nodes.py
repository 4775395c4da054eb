"""Reading and making the nodes of a graph that Dynamo traced."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from portable_fusions import compat, dispatch
from portable_fusions.compat import traced_value
from portable_fusions.ops import OPS
from portable_fusions.spec import Op

RUNNERS = {op: dispatch.call_site(op) for op in OPS}  # what a fused node calls, during the passes
_OPS = {runner: op for op, runner in RUNNERS.items()}

CATS = (torch.cat, torch.concat, torch.concatenate)
VIEWS = (
    *(operator.getitem, torch.chunk, torch.split, torch.unbind, "chunk", "split", "unbind"),
    *("view", "reshape", "expand", "squeeze", "unsqueeze", "flatten", "unflatten", "narrow"),
    *("permute", "transpose", "split_with_sizes", torch.view_as_real, torch.view_as_complex),
)
PRODUCTS = (F.linear, F.scaled_dot_product_attention)
# Calls that write nothing, unless asked to by keyword, and switch nothing such as autocast.
_READ_ONLY = (
    *(*VIEWS, *CATS, *PRODUCTS, torch.stack, torch.ones),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.neg),
    *(operator.pow, operator.eq, torch.add, torch.sub, torch.mul, torch.neg, torch.pow, torch.mean),
    *(torch.rsqrt, torch.where, torch.rms_norm, F.rms_norm, F.layer_norm, F.gelu, "add", "sub"),
    *("mul", "neg", "pow", "square", "mean", "rsqrt", "size", "to", "float", "contiguous"),
    *(torch.eq, "eq", "__eq__"),
)


def calls(node: Any, *targets: Any) -> bool:
    """Whether the node calls one of these functions, or a tensor method of one of these names."""
    is_call = isinstance(node, Node) and node.op in ("call_function", "call_method")
    return is_call and node.target in targets


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def arguments(node: Node, **defaults: Any) -> list[Any]:
    """The call's arguments in the order of these parameters; none if it has any others."""
    given = {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}
    return list(given.values()) if len(node.args) <= len(given) == len(defaults) else []


def fused_op(node: Any) -> Op | None:
    return _OPS.get(node.target) if calls(node, *_OPS) else None


def is_real_tensor(value: Any) -> bool:
    traced = traced_value(value)
    return isinstance(traced, torch.Tensor) and traced.is_floating_point()


def same(a: Iterable[Any], b: Iterable[Any]) -> bool:
    """Whether sizes are equal for every input. Plain ``==`` would tie the trace to today's."""
    a, b = tuple(a), tuple(b)
    return len(a) == len(b) and all(map(compat.always_equal, a, b))


def is_alias(a: Any, b: Any) -> bool:
    tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    strided = tensors and a.layout == b.layout == torch.strided
    return strided and a.untyped_storage() is b.untyped_storage()


def is_read_only(node: Node) -> bool:
    if calls(node, F.silu):
        return arguments(node, input=None, inplace=False)[1:] == [False]
    if node.op in ("placeholder", "get_attr") or node.meta.get("is_ours"):
        return True
    if isinstance(traced_value(node), torch.SymInt | torch.SymFloat):  # arithmetic on sizes
        return True
    return calls(node, *_READ_ONLY) and "out" not in node.kwargs


def can_wait(earlier: Iterable[Node], last: Node) -> bool:
    """Whether what the earlier nodes read is sure to be the same when the last one runs."""
    ahead, node = set(earlier) - {last}, last
    while ahead:
        node = node.prev
        ahead.discard(node)
        if not is_read_only(node):
            return False
    return True


def insert(before: Node, value: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new call of a function or a named method, whose traced result is ``value``."""
    graph = before.graph
    with graph.inserting_before(before):
        make = graph.call_method if isinstance(target, str) else graph.call_function
        node: Node = make(target, args, kwargs)
    compat.set_traced_value(node, value)
    node.meta["is_ours"] = True
    return node


def replace(old: Node, new: Node) -> None:
    """Use the new node instead, and drop all that only the old one needed."""
    old.replace_all_uses_with(new)
    erase(old)


def erase(node: Node) -> None:
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in sorted(inputs):  # the earlier first: erasing a later one may erase them too
        # Attention with dropout draws random numbers even if nothing uses its result.
        needless = not each.users and is_read_only(each) and not calls(each, *PRODUCTS)
        if needless and each.op != "placeholder":
            erase(each)
