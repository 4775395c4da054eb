"""Avoids concatenating: each part is computed into its place in the result."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from portable_fusions.compat import traced_value
from portable_fusions.layout import dense
from portable_fusions.ops.parts import COPY
from portable_fusions.ops.rope import COMPLEX_ROPE, ROPE
from portable_fusions.rewrite import nodes
from portable_fusions.rewrite.nodes import RUNNERS, fused_op, insert, same


def split_rotations(graph: Graph) -> None:
    """Rotate the parts of a concatenation instead, each with its own rows of the tables."""
    for node in graph.nodes:
        if fused_op(node) not in (ROPE, COMPLEX_ROPE) or not _is_contiguous(node):
            continue
        joined, *tables = node.args[0]
        parts, axis = _read(joined)
        if not parts or axis == -1 or len(joined.users) > 1 or joined in tables:
            continue
        if not nodes.can_wait([joined], node):
            continue
        pieces = [_pieces(table, parts, axis, node) for table in tables]
        rotated = []
        for part, *own in zip(parts, *pieces, strict=True):
            value = traced_value(part)
            rotated.append(
                insert(node, value.new_empty(value.shape), node.target, (part, *own), ())
            )
        nodes.replace(node, insert(node, traced_value(node), torch.cat, rotated, axis))


def write_in_place(graph: Graph) -> None:
    """Where a fused op makes a part, allocate the whole first and let the op write into it."""
    for node in graph.nodes:
        parts, axis = _read(node)
        direct = [part for part in parts if fused_op(part) and has_place(part)]
        if not direct:
            continue
        value = traced_value(node)
        shape = [
            0 if i - value.ndim == axis else _size(size, node) for i, size in enumerate(value.shape)
        ]
        lengths = [traced_value(part).shape[axis] for part in parts]
        sizes, places = [_size(n, node) for n in lengths], value.split_with_sizes(lengths, axis)
        buffers = insert(node, None, allocate, shape, axis, sizes, value.dtype, value.device)
        for position, part in enumerate(parts, start=1):
            out = insert(node, places[position - 1], operator.getitem, buffers, position)
            call = (part.target, *part.args) if part in direct else (RUNNERS[COPY], (part,), ())
            insert(node, traced_value(part), *call, out=out)
        nodes.replace(node, insert(node, value, operator.getitem, buffers, 0))


def has_place(part: Node) -> bool:
    """Whether the value is needed only as a part of a concatenation, and can be made there."""
    whole, *others = part.users or [part]
    is_part = not others and _read(whole)[0].count(part) == 1
    return is_part and _is_contiguous(whole) and nodes.can_wait([part], whole)


def allocate(
    shape: list[int], axis: int, lengths: list[int], dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """A concatenation's result, and then the place of each part in it."""
    sizes = [*shape]
    sizes[axis] = sum(lengths)
    whole = torch.empty(sizes, dtype=dtype, device=device)
    return whole, *whole.split_with_sizes(lengths, axis)


def _read(node: Node) -> tuple[list[Node], int]:
    """The parts and the axis, from the end, of a plain concatenation. No parts for other nodes."""
    if nodes.calls(node, *nodes.CATS) and nodes.is_real_tensor(node):
        whole = traced_value(node)
        match nodes.arguments(node, tensors=None, dim=0):
            case [[*parts], int(axis)] if not whole.requires_grad:
                if all(_is_plain_part(traced_value(part), whole) for part in parts):
                    return parts, axis % whole.ndim - whole.ndim
    return [], 0


def _is_plain_part(part: torch.Tensor, whole: torch.Tensor) -> bool:
    alike = (part.dtype, part.ndim, part.layout) == (whole.dtype, whole.ndim, torch.strided)
    return alike and same(part.stride()[-1:], [1]) and not same([part.numel()], [0])


def _is_contiguous(node: Node) -> bool:
    value = traced_value(node)
    return same(value.stride(), dense(value.shape, value.dtype).strides)


def _pieces(table: Node, parts: list[Node], axis: int, before: Node) -> list[Node]:
    value = traced_value(table)
    if value.ndim < -axis or same([value.shape[axis]], [1]):
        return [table] * len(parts)
    lengths = [traced_value(part).shape[axis] for part in parts]
    sizes = [_size(length, before) for length in lengths]
    values = value.split_with_sizes(lengths, axis)
    split = insert(before, values, "split_with_sizes", table, sizes, axis)
    return [insert(before, each, operator.getitem, split, i) for i, each in enumerate(values)]


def _size(size: Any, before: Node) -> Any:
    """A size as an argument. A symbolic one is read from the first value that has it, since
    asking a part would keep that part alive."""
    if isinstance(size, int):
        return size
    for node in before.graph.nodes:
        value = traced_value(node)
        if isinstance(value, torch.SymInt) and same([value], [size]):
            return node
        for axis, length in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if same([length], [size]):
                return insert(before, size, "size", node, axis)
    raise AssertionError("unreachable: the parts come before their concatenation")
