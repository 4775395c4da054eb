"""Applies the rules to a graph, wherever that provably changes nothing."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from portable_fusions.compat import traced_value
from portable_fusions.layout import is_row_major
from portable_fusions.rewrite import concatenation, leftovers, lookahead, nodes, views
from portable_fusions.rewrite.patterns import Match, is_inexact_tensor
from portable_fusions.rewrite.rules import CHAINS, MERGERS, Rule
from portable_fusions.rewrite.tidy import tidy


@dataclass
class Outcome:
    """How many chains each op replaced, what looked like a chain but was left, with why, and the
    calls of the largest chain that eager still runs."""

    chains: Counter[str] = field(default_factory=Counter)
    unmatched: Counter[str] = field(default_factory=Counter)
    largest_unfused: list[str] = field(default_factory=list)


def rewrite(module: GraphModule) -> Outcome:
    """Rewrite a graph that Dynamo made, in place, and compile the kernels that it will need."""
    graph = module.graph
    tidy(graph)
    objections = _apply(CHAINS, graph)
    concatenation.split_rotations(graph)
    objections |= _apply(MERGERS, graph)
    concatenation.write_in_place(graph)
    outcome = Outcome(
        Counter(op.name for op in map(nodes.fused_op, graph.nodes) if op),
        leftovers.near_misses(graph, objections),
        leftovers.largest_chain(graph),
    )
    lookahead.compile_kernels(graph)
    views.shortcut(graph)
    graph.lint()
    module.recompile()
    return outcome


def _apply(rules: Iterable[Rule], graph: Graph) -> dict[Node, str]:
    """Replace what can be replaced, and say for each step of the other matches why not."""
    objections: dict[Node, str] = {}
    for rule in rules:
        for node in reversed(graph.nodes):  # so that a chain takes its last cast along
            for match in filter(rule.fits, rule.pattern.match(node, Match())):
                if objection := _objection(rule, node, match):
                    objections.update(dict.fromkeys(match.steps, objection))
                else:
                    _replace(rule, node, match)
                    break
    return objections


def _objection(rule: Rule, last: Node, match: Match) -> str | None:
    if traced_value(last).requires_grad:
        return "gradients are needed"

    operands = [value for value in match.names.values() if is_inexact_tensor(value)]
    inside = _between(operands, last)
    computed = set(match.steps)
    for node in sorted(inside):  # a view of an intermediate is one too
        if not computed.isdisjoint(node.all_input_nodes):
            computed.add(node)
    for node in computed - {last}:
        others = [user for user in node.users if user not in inside]
        is_result = rule.op.results > 1 and all(user > last for user in others)
        if node in operands or (others and not is_result):
            return "an intermediate result is used elsewhere"

    # A fused op reads its operands where the chain ends.
    if not nodes.can_wait(inside, last):
        return "something that may write in place runs in the middle of the chain"

    # With permuted axes the order of operands decides the result's strides.
    for value in map(traced_value, operands):
        has_dense_rows = nodes.same(value.stride()[-1:], [1])
        if (match.swapped or not has_dense_rows) and not is_row_major(value.shape, value.stride()):
            return "an operand is transposed"
    return None


def _between(operands: list[Node], last: Node) -> set[Node]:
    """The nodes by which the operands become the last one."""
    found, ahead = set(), [last]
    while ahead:
        node = ahead.pop()
        holds_tensors = isinstance(traced_value(node), torch.Tensor | tuple | list)
        if holds_tensors and node not in found and node not in operands:
            found.add(node)
            ahead += node.all_input_nodes
    return found


def _replace(rule: Rule, last: Node, match: Match) -> None:
    tensors = tuple(match.names[name] for name in rule.tensors.split())
    scalars = (match.names["eps"],) if "eps" in match.names else ()
    results = [*reversed(match.steps[1 : rule.op.results]), last]
    value = traced_value(last) if len(results) == 1 else None
    new = [nodes.insert(last, value, nodes.RUNNERS[rule.op], tensors, scalars)]
    if len(results) > 1:
        new = [
            nodes.insert(last, traced_value(old), operator.getitem, new[0], position)
            for position, old in enumerate(results)
        ]
    for old, replacement in zip(results, new, strict=True):
        nodes.replace(old, replacement)
