"""Applies the rules to a graph, wherever that provably changes nothing."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from portable_fusions.compat import traced_value
from portable_fusions.layout import is_row_major
from portable_fusions.rewrite.patterns import Match, calls, is_real_tensor, read_silu
from portable_fusions.rewrite.rules import RULES, TELLTALES, Rule

# A fused op reads its operands where the chain ends. Only calls known to write nothing, and to
# switch nothing such as autocast, may stand between that and where the chain began.
_READ_ONLY = (
    *(operator.getitem, operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.floordiv, operator.neg, torch.add, torch.mul, torch.chunk, torch.split),
    *(F.linear, F.layer_norm, "add", "mul", "chunk", "split", "size", "to", "float"),
    *("view", "reshape", "expand", "squeeze", "unsqueeze", "flatten", "unflatten"),
)


@dataclass
class Outcome:
    """How many chains each op replaced, and what looked like a chain but was left, with why."""

    chains: Counter[str] = field(default_factory=Counter)
    unmatched: Counter[str] = field(default_factory=Counter)


def rewrite(module: GraphModule) -> Outcome:
    """Rewrite a graph that Dynamo made, in place."""
    graph, outcome = module.graph, Outcome()
    objections: dict[Node, str] = {}
    for rule in RULES:
        for node in graph.nodes:
            for match in filter(rule.applies, rule.pattern.match(node, Match())):
                if objection := _objection(match):
                    objections.update(dict.fromkeys(match.steps, objection))
                else:
                    _replace(graph, rule, match)
                    outcome.chains[rule.op.__name__] += 1
                    break
    for node in graph.nodes:
        if calls(node, *TELLTALES):
            why = objections.get(node, "no rule matches the arithmetic around it")
            outcome.unmatched[f"{node.target.__name__}: {why}"] += 1
    graph.lint()
    module.recompile()
    return outcome


def _objection(match: Match) -> str | None:
    last, *inner = match.steps
    operands = [value for value in match.names.values() if is_real_tensor(value)]
    if any(step in operands or not set(step.users) <= set(match.steps) for step in inner):
        return "an intermediate result is used elsewhere"

    ahead, node = {*inner, *match.views}, last
    while ahead:
        node = node.prev
        ahead.discard(node)
        if not _is_read_only(node):
            return "something that may write in place runs in the middle of the chain"

    # With permuted axes the order of operands decides the result's strides.
    if not all(is_row_major(v.shape, v.stride()) for v in map(traced_value, operands)):
        return "an operand is transposed"
    return None


def _is_read_only(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr") or read_silu(node):
        return True
    return calls(node, *_READ_ONLY) and "out" not in node.kwargs


def _replace(graph: Graph, rule: Rule, match: Match) -> None:
    last = match.steps[0]
    with graph.inserting_before(last):
        fused = graph.call_function(rule.op, kwargs=match.names)
    fused.meta.update(last.meta)
    last.replace_all_uses_with(fused)
    for node in dict.fromkeys((*match.steps, *match.views)):  # each comes before its arguments
        if not node.users:
            graph.erase_node(node)
