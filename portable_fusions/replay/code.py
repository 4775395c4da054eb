"""Finds code that a replay would skip, or hand a buffer to, and that nothing here can vouch for."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import torch

from portable_fusions.capture import bytecode, watching
from portable_fusions.compat import namespaces

# Their code is taken to compute and no more. Any other could have an effect, or keep a tensor.
_FOLLOWED = "torch.nn.", "transformers.", "peft.", "kernels."
_TRUSTED = {"torch", "transformers", "peft", "kernels", "numpy", "packaging", "portable_fusions"}


class Code(watching.Watch):
    """What the methods of some classes can reach by name."""

    def __init__(self, kinds: Iterable[type]) -> None:
        super().__init__()
        self._kinds = list(dict.fromkeys(kinds))
        self.modules: dict[torch.nn.Module, None] = {}  # those that are reached by name
        self._strangers: dict[Any, str | None] = {}

    def stranger_in_calls(self, others: Iterable[Any]) -> str | None:
        """The name of foreign code that calling such a module, or one of the others, can reach."""
        names = "forward", *watching.MODULE_PROTOCOL
        return self._search([*self._methods(self._kinds, names), *others], self._kinds)

    def stranger_in(self, function: Any, owner: type | None = None) -> str | None:
        """The same for one function, which may be a method of another class."""
        if (function, owner) not in self._strangers:
            self._strangers[function, owner] = self._search([function], [owner] if owner else [])
        return self._strangers[function, owner]

    def _methods(self, kinds: list[type], names: Iterable[str]) -> list[Any]:
        return [each for name in names for kind in kinds for each in self.members(kind, name)]

    def _search(self, ahead: list[Any], kinds: list[type]) -> str | None:
        seen: set[Any] = set()
        while ahead:
            found = watching.functions_in(ahead.pop())
            self.modules |= {each: None for each in found if isinstance(each, torch.nn.Module)}
            for each in filter(watching.is_code, found):
                if not _is_trusted(each):
                    return str(getattr(each, "__qualname__", type(each).__name__))
                is_followed = namespaces.module_of(each).startswith(_FOLLOWED)
                if is_followed and isinstance(each, types.FunctionType) and each not in seen:
                    seen.add(each)
                    names = [n for n in bytecode.attribute_names(each.__code__) if n not in seen]
                    seen.update(names)
                    ahead += *self.named_by(each), *self._methods(kinds, names)
        return None


def _is_trusted(code: Any) -> bool:
    home = namespaces.home_of(code)
    is_standard = namespaces.is_standard(home) and home != "unittest"
    return is_standard or home in _TRUSTED or isinstance(code, types.ModuleType)
