"""Which of a model's modules are traced. It goes by their structure alone."""

from __future__ import annotations

import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from portable_fusions.capture import bytecode
from portable_fusions.compat import module_state, namespaces
from portable_fusions.compiler.group_norms import NAME as GROUP_NORM
from portable_fusions.compiler.reductions import BY_NAME as REDUCTIONS

_FEWEST_TO_VARY = 3
_PASSING = "LOAD", "STORE_FAST", "CALL", "PRECALL", "PUSH_NULL", "RESUME", "RETURN"


def components_of(model: Any) -> dict[str, Module]:
    """A module itself, or those that a pipeline holds, by name."""
    if isinstance(model, Module):
        return {type(model).__name__: model}
    held = getattr(model, "components", None)
    is_listed = isinstance(held, Mapping)
    parts = held if isinstance(held, Mapping) else getattr(model, "__dict__", {})
    found = {name: each for name, each in parts.items() if isinstance(each, Module)}
    if (not is_listed and not (found and callable(model))) or isinstance(model, type):
        raise TypeError(f"expected a torch.nn.Module or a pipeline, not {type(model).__name__}")
    return found


def modules_of(model: Any) -> list[Module]:
    roots = components_of(model).values()
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def design_of(module: Module) -> Hashable:
    """Modules of one class can differ in their parts, and so in their traces."""
    return type(module), *[name for name, _ in module.named_children()]


def has_method(module: Module) -> bool:
    """Whether its class has a ``forward`` that is given the module, and so can be stood in for."""
    forward = inspect.getattr_static(type(module), "forward")
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return inspect.isfunction(forward) and forward is not Module.forward and not is_scripted


def has_code(module: Module) -> bool:
    """Whether calling it runs Python in which something may fuse, unlike a list or a product."""
    if not has_method(module):
        return False
    if not _is_torchs(module) or module_state.children(module):
        return True
    code = getattr(type(module).forward, "__code__", None)
    called = bytecode.attribute_names(code) if code else []
    return any(
        each.endswith(name) for name in called for each in (*REDUCTIONS, GROUP_NORM) if "_" in name
    )


def has_one_op(module: Module) -> bool:
    """Whether it only calls torch's own layers, and just once one that is no linear layer."""
    code, children = getattr(type(module).forward, "__code__", None), module_state.children(module)
    steps = bytecode.instructions(code) if code else (("", ""),)
    called = [children.get(name) for step, name in steps if step in ("LOAD_ATTR", "LOAD_METHOD")]
    are_layers = all(x is not None and _is_torchs(x) and not any(x.children()) for x in called)
    is_straight = all(step.startswith(_PASSING) and step != "LOAD_GLOBAL" for step, _ in steps)
    return are_layers and is_straight and sum(type(x) is not torch.nn.Linear for x in called) < 2


def _is_torchs(module: Module) -> bool:
    return namespaces.home_of(inspect.getattr_static(type(module), "forward")) == "torch"


def has_other_entries(module: Module) -> bool:
    """Whether its author has written a method beside ``forward`` for users to call."""
    kinds = [each for each in type(module).__mro__ if namespaces.home_of(each) != "torch"]
    names = (name for kind in kinds for name, x in vars(kind).items() if inspect.isfunction(x))
    return any(not name.startswith("_") and not hasattr(Module, name) for name in names)


class Inside:
    """Tells the modules below some owners from those that are only passed to them."""

    def __init__(self, owners: Iterable[Module]) -> None:
        self._owners = owners
        self._known: weakref.WeakKeyDictionary[Module, bool] = weakref.WeakKeyDictionary()

    def has(self, module: Module) -> bool:
        if module not in self._known:
            self._known.update({x: True for owner in [*self._owners] for x in owner.modules()})
        return self._known.setdefault(module, False)


class Structure:
    """A *block* is one of several of its class in a list, or a list's only member.

    An *owner* holds blocks. Its own code stays Python, and its other children are traced too.
    """

    def __init__(self, root: Module) -> None:
        self.blocks: set[Module] = set()
        self._counts: dict[Module, tuple[int, int, bool]] = {}
        self._count(root)
        self._root = root

    def _count(self, module: Module) -> tuple[int, int, bool]:
        """The modules from it down, those of them in blocks, and whether any is not torch's."""
        if module not in self._counts:
            self._counts[module] = 0, 0, False  # for one that holds itself
            children = {child: self._count(child) for child in module.children()}
            if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
                kinds = Counter(map(type, children))
                for child, (_, _, is_written) in children.items():
                    is_repeated = kinds[type(child)] > 1 or len(module) == 1
                    if is_repeated and is_written and has_code(child) and any(child.children()):
                        self.blocks.add(child)
            self._counts[module] = (
                1 + sum(size for size, _, _ in children.values()),
                sum(each[child not in self.blocks] for child, each in children.items()),
                not _is_torchs(module) or any(each[2] for each in children.values()),
            )
        return self._counts[module]

    def is_owner(self, module: Module) -> bool:
        """A block that holds just one other, or a few such as experts, is still traced."""
        size, in_blocks, _ = self._counts[module]
        if module not in self.blocks:
            return in_blocks > 0
        return 2 * in_blocks > size and len(self.blocks.intersection(module.modules())) > 2

    def regions(self) -> Iterator[Module]:
        return (each for each in self._outermost() if not self.is_owner(each))

    def owners(self) -> Iterator[Module]:
        return filter(self.is_owner, self._outermost())

    def _outermost(self) -> Iterator[Module]:
        """The modules that have code, and are in no region."""
        ahead, seen = [self._root], set()
        while ahead:
            if (module := ahead.pop()) not in seen:
                seen.add(module)
                if is_code := has_code(module):
                    yield module
                is_region = is_code and not self.is_owner(module)
                if not (is_region or isinstance(module, torch.jit.ScriptModule)):
                    ahead += reversed([*module.children()])

    def varying(self) -> frozenset[tuple[type, str]]:
        """The integers, such as a layer's index, that would give each block a trace of its own."""
        values = defaultdict(list)
        for module in self._counts:
            for name, value in vars(module).items():
                if type(value) is int:
                    values[type(module), name].append(value)
        distinct = {key: len({*each}) for key, each in values.items()}
        return frozenset(
            key for key, n in distinct.items() if n >= _FEWEST_TO_VARY and 2 * n >= len(values[key])
        )
