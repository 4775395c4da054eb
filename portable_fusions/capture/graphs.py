"""A graph that Dynamo traced, with its stretches handed to the compiler."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from portable_fusions import layout
from portable_fusions.capture import calls, products, stretches, tables
from portable_fusions.compat import aten, present_value, traced_value
from portable_fusions.runtime import obstacles
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.runtime.plans import Plan
from portable_fusions.spec import Unsupported, first_line

_RESHAPES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}
_ATTENTION_DEFAULTS = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}


class Compiled:
    """``run`` takes the graph's inputs, where ``obstacles.present()`` finds none.

    Raises :class:`Unsupported` for a graph that must run as it is.
    """

    def __init__(self, module: GraphModule, *, is_modules: bool = False) -> None:
        _check(module.graph)
        try:
            graph = products.joined(tables.thinned(module.graph)) if is_modules else module.graph
            self.graph = stretches.gathered(graph, spares_lone_ops=is_modules)
            for node in graph.nodes if graph is not module.graph else ():
                node.meta.clear()  # or its cycles would keep a tape's weights alive
            for node in self.graph.find_nodes(
                op="call_function", target=F.scaled_dot_product_attention
            ):
                _drop_defaults(node)
            self.module = GraphModule(module, self.graph)
            self._largest_unfused = _largest_chain(self.graph)
        except Exception as error:  # such as a size that depends on data
            raise Unsupported(
                f"compiling failed ({type(error).__name__}: {first_line(error)})"
            ) from None
        self.forward, self._runs = self.module.forward, 0
        self.traced = module.graph
        self.replays: Any = None
        self.replayer: Any = None
        self._stretches = [node for node in self.graph.nodes if stretches.fused_of(node)]
        self.calls_fused = sum(len(node.meta["work"]) for node in self._stretches)
        self._products = [n.meta["products"] for n in self.graph.nodes if "products" in n.meta]
        self.calls_fused += 3 * len(self._products)
        sizes = [size for node in self._stretches for _, size in node.meta["work"]]
        self.bytes_fused = math.inf if self._products else sum(sizes) or 1  # those read weights

    def run(self, *inputs: Any) -> Any:
        self._runs += 1
        return (self.replayer or self.forward)(*inputs)

    def replay_by(self, replays: Any, name: str) -> None:
        """``replays(self, name)`` gives what runs in place of ``forward``. None undoes it."""
        self.replays, self.replayer = replays, replays and replays(self, name)

    @property
    def calls_made(self) -> int:
        """Those of the traced code that make a tensor."""
        return sum(
            n.op.startswith("call") and calls.returns_new_memory(n) for n in self.traced.nodes
        )

    @property
    def has_stretches(self) -> bool:
        return bool(self._stretches or self._products)

    def outcome(self) -> Outcome:
        """Of each stretch's latest plan. The work goes by the sizes that were traced."""
        sites = [node.meta["fused"] for node in self._stretches]
        outcome = Outcome.joined([each.outcome for each in (*sites, *self._products)])
        outcome.largest_unfused, runs = self._largest_unfused, max(1, self._runs)
        if self.replayer and self.replayer.note:
            outcome.unmatched[f"not replayed: {self.replayer.note}"] += 1
        for node in self.graph.nodes:
            for what, reason, size in _work(node):
                outcome.work[what, reason] += size * runs
        return outcome

    def compile_ahead(self) -> None:
        """Start on all its kernels side by side, before its first run needs them in turn.

        This goes by the traced layouts, and only fills Triton's cache.
        """
        known: dict[Any, Outcome] = {}
        for node in self._stretches if not obstacles.present() else ():
            fused, (tensors, others) = node.meta["fused"], map_arg(node.args, traced_value)
            key = fused.function, repr(([(t.shape, t.stride(), t.dtype) for t in tensors], others))
            if key not in known:
                with contextlib.suppress(RuntimeError):  # there is no room
                    fused.expect(tuple(map(_blank, tensors)), tuple(map(_present, others)))
            fused.outcome = known.setdefault(key, fused.outcome)

    def plans(self, inputs: Sequence[Any]) -> list[Plan]:
        """Those that a call would follow. No eager op is run: noise stands for its result."""
        mode = aten.FakeTensorMode(allow_non_fake_inputs=True)
        given = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        values = {
            node: mode.from_tensor(x) if torch.is_tensor(x) else x for node, x in given.items()
        }
        found = []
        for node in self.graph.nodes:
            if node in values or node.op == "output":
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if fused := stretches.fused_of(node):
                tensors = tuple(
                    given[each] if each in given else _noise(values[each]) for each in node.args[0]
                )
                found.append(fused.plan(tensors, args[1]))
                with mode:
                    values[node] = fused.function(*args[0], *args[1])
            elif (
                calls.name_of(node) == "item" and node.args[0] in given
            ):  # a float that has changed
                values[node] = given[node.args[0]].item()
            else:
                with mode:
                    values[node] = getattr(torch.fx.Interpreter(self.module), node.op)(
                        node.target, args, kwargs
                    )
        return found


def _check(graph: Graph) -> None:
    """The traced values, on which all else relies, would mislead in these cases."""
    for node in graph.nodes:
        home = str(getattr(node.target, "__module__", ""))
        if "functorch" in home or "forward_ad" in home or "dual_level" in calls.name_of(node):
            raise Unsupported("it uses torch.func or forward-mode autograd")
        if node.op.startswith("call") and calls.name_of(node).split(".")[0] in _RESHAPES_IN_PLACE:
            raise Unsupported("it changes a tensor's shape in place")


def _drop_defaults(attention: Node) -> None:
    """torch is slow to read keywords."""
    given = {
        **dict(zip(("query", "key", "value", *_ATTENTION_DEFAULTS), attention.args, strict=False)),
        **attention.kwargs,
    }
    attention.args = tuple(given.pop(name) for name in ("query", "key", "value"))
    attention.kwargs = {k: v for k, v in given.items() if v != _ATTENTION_DEFAULTS.get(k, ...)}


def _present(value: Any) -> Any:
    return (
        torch.Size(map(present_value, value))
        if isinstance(value, torch.Size)
        else present_value(value)
    )


def _blank(traced: torch.Tensor) -> torch.Tensor:
    shape, strides = ([*map(present_value, each)] for each in (traced.shape, traced.stride()))
    skip = present_value(traced.storage_offset()) % layout.WIDEST_ACCESS
    memory = torch.empty(
        skip + layout.extent(shape, strides), dtype=traced.dtype, device=traced.device
    )
    return memory.as_strided(shape, strides, skip)


def _noise(traced: torch.Tensor) -> torch.Tensor:
    """Zeros for integers, which may be indices."""
    tensor = _blank(traced)
    memory = tensor.as_strided((layout.extent(tensor.shape, tensor.stride()),), (1,))
    if memory.is_floating_point() or memory.is_complex():
        memory.normal_(generator=torch.Generator(memory.device).manual_seed(0))
    else:
        memory.zero_()
    return tensor


def _work(node: Node) -> Iterator[tuple[str, str | None, int]]:
    """Each call that could be fused, why it is not, and the bytes that eager writes for it."""
    if fused := stretches.fused_of(node):
        reasons = fused.outcome.unmatched
        for name, size in node.meta["work"]:
            own = (each for each in reasons if name in each.partition(":")[0])
            yield name, next(own, None if fused.outcome.chains else next(iter(reasons), None)), size
    elif node.op.startswith("call") and node.meta.get("unknown") and not calls.is_product(node):
        name = calls.name_of(node).strip("_")
        unknown = "float64" if calls.is_double(node) else name
        yield name, f"the compiler does not know {unknown}", calls.bytes_written(node)


def _largest_chain(graph: Graph) -> list[str]:
    """The connected eager calls that write the most bytes, matrix products and attention aside."""
    chains: dict[Node, list[Node]] = {}  # for a view, the chain that made its base
    for node in graph.nodes:
        is_stretch = stretches.fused_of(node) or any(map(stretches.fused_of, node.all_input_nodes))
        if node.op.startswith("call") and not is_stretch and not calls.is_product(node):
            met = {
                id(chains[each]): chains[each] for each in node.all_input_nodes if each in chains
            }
            longest, *shorter = sorted(met.values(), key=len, reverse=True) or [[]]
            joined = [node, *(each for chain in shorter for each in chain)]
            longest += joined
            chains.update(dict.fromkeys(joined, longest))
    distinct = {id(chain): chain for chain in chains.values()}.values()
    largest = max(distinct, key=lambda chain: sum(map(calls.bytes_written, chain)), default=[])
    return [calls.name_of(node) for node in sorted(largest) if calls.bytes_written(node)]
