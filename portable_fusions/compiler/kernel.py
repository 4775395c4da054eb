"""A generated kernel: its text, and how each of its arguments is found."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portable_fusions.compiler.arranging import Access, Body
from portable_fusions.compiler.nodes import Gather, Node, Use, uses_in
from portable_fusions.spec import Launch, Pointer, Shape, as_int32

_HELPERS = {
    "triton.language.extra": "libdevice",
    "portable_fusions.kernels": "sycl",
    "portable_fusions.kernels.common": (
        "entry_point in_tile larger looked_up rounded rows rsqrt seek smaller unravel vectors"
    ),
    "portable_fusions.kernels.groups": "merge_threads run_threads store_factors",
    "portable_fusions.kernels.sums": "by_thread greater greatest step_of sum_of_squares total_of",
    "portable_fusions.kernels.tiles": "halves interleaved pairs span spread",
    "portable_fusions.kernels.welford": "hardware_reciprocal moments",
}
_LINE = 100


class Binding:
    """What a kernel runs on. This one is the body's own memory, and a probe has another."""

    statistics: Hashable = None  # the buffer for the reductions' fp32 results

    def __init__(self, rows: Shape) -> None:
        self.rows = rows

    def place(self, buffer: int, access: Access, *, is_store: bool) -> tuple[Hashable, Access]:
        return buffer, access

    def gather(self, gather: Gather) -> Gather:
        return gather

    def changes(self, use: Use) -> Mapping[str, Any]:
        """To its numbers."""
        return {}


class Parameter(NamedTuple):
    name: str
    kind: str  # Triton's: "tensor" for a pointer
    value: Callable[[Binding], Any]


@dataclass(frozen=True, eq=False)
class Kernel:
    """``recorded`` are the nodes whose fp32 statistics it can write, each row's side by side."""

    name: str
    body: Body
    parameters: tuple[Parameter, ...]
    lines: tuple[str, ...]
    programs: Callable[[Binding], int]
    options: Mapping[str, Any]
    recorded: tuple[Node, ...] = ()

    @functools.cached_property
    def uses(self) -> list[Use]:
        return uses_in(self.body.nodes)

    @functools.cached_property
    def accesses(self) -> list[Access]:
        return [*(x.access for x in self.body.stores), *(x.place for x in self.body.loads)]

    def launch(self, binding: Binding | None = None) -> Launch:
        binding = binding or Binding(self.body.rows)
        values = [(each.kind, each.value(binding)) for each in self.parameters]
        programs = self.programs(binding)
        as_int32(programs, *(value for kind, value in values if kind == "int32"))
        pointers = tuple(value for _, value in values if isinstance(value, Pointer))
        numbers = tuple(value for _, value in values[len(pointers) :])
        text = source(self.name, self._signature, self.lines)
        return Launch(text, programs, pointers, numbers, self.options)

    def twins(self, first: Launch, second: Launch) -> Launch:
        """Two of this kernel's launches as one, such as for queries and for keys."""
        pointers, numbers = (
            self._signature[: len(first.pointers)],
            self._signature[len(first.pointers) :],
        )
        signature = (
            *(*pointers, *_seconds(pointers), ("split", "int32"), *numbers, *_seconds(numbers)),
        )
        choice = (
            "is_second = program >= split  # the same work, on a second set of operands",
            "program -= tl.where(is_second, split, 0)",
            *(f"{name} = tl.where(is_second, {name}_b, {name})" for name, _ in self._signature),
        )
        return Launch(
            source(self.name, signature, (*choice, *self.lines)),
            as_int32(first.programs + second.programs)[0],
            first.pointers + second.pointers,
            (first.programs, *first.numbers, *second.numbers),
            self.options,
        )

    @property
    def _signature(self) -> tuple[tuple[str, str], ...]:
        return tuple((each.name, each.kind) for each in self.parameters)


def _seconds(signature: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(f"{name}_b", kind) for name, kind in signature]


@functools.lru_cache(maxsize=1024)  # equal texts are then one object, whose hash is kept
def source(name: str, signature: tuple[tuple[str, str], ...], lines: tuple[str, ...]) -> str:
    words = {"entry_point", *re.findall(r"\w+", " ".join(lines))}
    text = ["import triton.language as tl"]
    for module, names in _HELPERS.items():
        if used := [each for each in names.split() if each in words]:
            text.append(f"from {module} import {', '.join(used)}")
    text += "", "", "@entry_point", f"def {name}_kernel(", "   "
    for parameter, kind in signature:
        entry = f" {parameter}: tl.{kind},"
        if len(text[-1] + entry) > _LINE:
            text.append("   ")
        text[-1] += entry
    text += "):", *(f"    {line}" for line in ("program = tl.program_id(0)", *lines))
    return "\n".join(text) + "\n"
