"""Applies the rules to a graph, wherever that provably changes nothing."""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from portable_fusions.compat import traced_value
from portable_fusions.layout import is_row_major
from portable_fusions.rewrite import concatenation, leftovers, lookahead, nodes, stretches
from portable_fusions.rewrite.patterns import Match, is_inexact_tensor
from portable_fusions.rewrite.rules import CHAINS, MERGERS, Rule
from portable_fusions.rewrite.tidy import tidy
from portable_fusions.spec import first_line

_RESHAPES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}


@dataclass
class Outcome:
    """What became of a graph. ``refusal`` is why, if it was left as it is.

    ``chains`` counts what each op replaced, ``unmatched`` what looked like a chain but was left,
    with why, and ``largest_unfused`` names the calls of the largest chain that eager still runs.
    """

    chains: Counter[str] = field(default_factory=Counter)
    unmatched: Counter[str] = field(default_factory=Counter)
    largest_unfused: list[str] = field(default_factory=list)
    refusal: str | None = None


def rewrite(module: GraphModule) -> Outcome:
    """Rewrite a graph that Dynamo made, in place, and start compiling its kernels.

    The result may run only where ``dispatch.obstacle()`` finds none.
    """
    if refusal := _refusal(module.graph):
        return Outcome(refusal=refusal)
    graph = copy.deepcopy(module.graph)
    try:
        outcome = _run_passes(graph)
    except Exception as error:  # such as a size that depends on data; the original graph is whole
        return Outcome(refusal=f"rewriting failed ({type(error).__name__}: {first_line(error)})")
    module.graph = graph
    return outcome


def _refusal(graph: Graph) -> str | None:
    """Why the traced values, on which every pass relies, would mislead here."""
    for node in graph.nodes:
        home = str(getattr(node.target, "__module__", ""))
        if "functorch" in home or "forward_ad" in home or "dual_level" in nodes.name_of(node):
            return "it uses torch.func or forward-mode autograd"
        if node.op.startswith("call") and nodes.name_of(node).split(".")[0] in _RESHAPES_IN_PLACE:
            return "it changes a tensor's shape in place"
    return None


def _run_passes(graph: Graph) -> Outcome:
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
    stretches.gather(graph)
    graph.lint()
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
