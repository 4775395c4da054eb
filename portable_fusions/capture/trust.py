"""What a graph needs beyond Dynamo's own work, before it can stand for the code that was traced.

Import it late, since it imports Dynamo.
"""

from __future__ import annotations

import contextlib
import operator
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.node import map_aggregate

from portable_fusions.capture import bytecode, watching
from portable_fusions.compat import fidelity, guarding, module_state, namespaces
from portable_fusions.verify import stock

_AUTOCAST_DEVICES = "cpu", "cuda", "xpu"


def secure(
    graph: torch.fx.Graph, eager: Callable[[], stock.Eager] = stock.eager
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """From a backend: add the guards that Dynamo omits. They ask ``eager`` on every call.

    Returns a decorator for what runs the graph, which leaves its ``with`` blocks on an error.
    """
    contexts, asked = fidelity.findings().contexts, fidelity.findings().tests
    for node in graph.find_nodes(op="call_function", target=fidelity.USAGE_LOG):
        graph.erase_node(node)
    _respell_numbers(graph)
    has_grad = torch.is_grad_enabled() or "grad" in contexts
    backends = fidelity.attention_backends() if "attention" in contexts else None
    called = [node.target for node in graph.nodes if node.op == "call_function"]

    def guard(
        values: list[Any], followed: list[types.CodeType], reads: list[guarding.Read]
    ) -> list[Callable[[], bool]]:
        watch = _watch(values, followed, called)
        for each in reads:
            if isinstance(value := watch.read(*each), types.FunctionType):
                watch.attribute(value, "__code__")
        replaced = stock.eager().replaced
        tests = [watch.holds, lambda: eager().replaced == replaced, *asked]
        if any(isinstance(each, torch.nn.Module) for each in values):
            is_hooked = module_state.has_global_forward_hooks()
            tests.append(lambda: module_state.has_global_forward_hooks() is is_hooked)
            if has_grad and not module_state.has_global_backward_hooks():
                tests.append(lambda: not module_state.has_global_backward_hooks())
        if backends is not None:  # the graph goes back to these when it leaves the block
            tests.append(lambda: fidelity.attention_backends() == backends)
        names = {name for code in followed for name in code.co_names}
        if names & {"environ", "getenv"} or any(v is os.environ or v is os.getenv for v in values):
            variables, known = vars(os.environ)["_data"], dict(vars(os.environ)["_data"])
            tests.append(lambda: variables == known)
        return tests

    guarding.add_guards(guard, fidelity.findings().new_sets.members, has_grad=has_grad)
    return _unwinding(contexts, backends) if contexts else lambda run: run


def _respell_numbers(graph: torch.fx.Graph) -> None:
    """FX's text would make ``-1 ** n`` of ``(-1) ** n``, and lose the sign of zero in ``-1j``."""

    def exact(value: Any) -> Any:
        if type(value) is not complex:
            return value
        made = graph.call_function(complex, (value.real, value.imag))
        made.meta["example_value"] = value
        return made

    for node in [*graph.nodes]:
        if node.target is operator.pow and isinstance(node.args[0], int | float):
            node.target = pow
        with graph.inserting_before(node):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), exact)


def _watch(values: list[Any], followed: list[types.CodeType], called: list[Any]) -> watching.Watch:
    """Dynamo takes classes, torch's own functions and most of what those call to be constant."""
    watch, codes = watching.Watch(only_code=True), set(followed)
    names = {name for code in codes for name in bytecode.attribute_names(code)}
    names.update(watching.MODULE_PROTOCOL, ["forward"])
    kinds = {each if isinstance(each, type) else type(each) for each in values}
    members = [each for kind in kinds for name in names for each in watch.members(kind, name)]
    ahead = [function for each in members for function in watching.functions_in(each)]
    ahead = [each for each in ahead if getattr(each, "__code__", None) in codes] + called
    ahead += [each for each in values if namespaces.home_of(each) == "torch"]
    seen = set()
    while ahead:
        function = ahead.pop()
        if isinstance(function, types.FunctionType) and function not in seen:
            seen.add(function)
            named = watch.named_by(function)
            ahead += [each for each in named if getattr(each, "__code__", None) in codes]
    return watch


def _unwinding(contexts: set[str], backends: Any) -> Callable[..., Any]:
    @contextlib.contextmanager
    def restored_on_error() -> Iterator[None]:
        grad, autocast = torch.is_grad_enabled(), _Autocast() if "autocast" in contexts else None
        try:
            yield
        except BaseException:
            if "grad" in contexts:
                torch.set_grad_enabled(grad)
            if autocast:
                autocast.restore()
            if backends is not None:
                fidelity.set_attention_backends(backends)
            raise

    return restored_on_error()


class _Autocast:
    """This thread's autocast as it is now."""

    def __init__(self) -> None:
        self._depth, self._caches = _autocast_depth(), torch.is_autocast_cache_enabled()
        self._devices = {
            each: (torch.is_autocast_enabled(each), torch.get_autocast_dtype(each))
            for each in _AUTOCAST_DEVICES
        }

    def restore(self) -> None:
        for _ in range(_autocast_depth() - self._depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(self._caches)
        for each, (is_enabled, dtype) in self._devices.items():
            torch.set_autocast_enabled(each, is_enabled)
            torch.set_autocast_dtype(each, dtype)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
