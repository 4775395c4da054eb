"""What runs between two graphs: a layer's cache update, and attention with its true shapes.

The host's time here decides a small model's speed, so all that layers share is done once a step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from portable_fusions import compat
from portable_fusions.replay import appending
from portable_fusions.replay.attending import Lookup
from portable_fusions.replay.steps import CONSTANTS, Opaque
from portable_fusions.runtime import ledger
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.handwritten import APPEND
from portable_fusions.spec import Unsupported

COPY = Fused("copy", torch.Tensor.copy_)


class Arguments(NamedTuple):
    """Constants, weights, and an :class:`Opaque` for each of a step's own arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def filled(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [values[each.index] if type(each) is Opaque else each for each in self.args]
        return args, _filled(self.kwargs, values)


def _filled(options: dict[str, Any], values: list[Any]) -> dict[str, Any]:
    return {
        key: values[x.index] if type(x) is Opaque else _filled(x, values) if type(x) is dict else x
        for key, x in options.items()
    }


def _spelled(value: Any) -> Hashable:
    """Equal for arguments that would be filled alike."""
    if type(value) is dict:
        return tuple((key, _spelled(each)) for key, each in value.items())
    if type(value) is Opaque:
        return Opaque, value.index
    return repr(value) if type(value) in CONSTANTS else id(value)


class Gap(NamedTuple):
    """An update and then attention, with the arguments that follow the tensors, which are buffers.

    ``holder`` is the place of what is updated among the cache's reads. With no ``update``, it is
    that of a layer whose keys and values attention takes as they are.
    """

    holder: int
    key: Any
    value: Any
    update: Arguments | None
    lookup: Lookup
    module: torch.nn.Module
    query: torch.Tensor
    options: Arguments
    result: torch.Tensor

    def attention(self, attend: dict[Any, Any], passed: list[Any]) -> tuple[Any, ...]:
        """The function, and this step's arguments after the values."""
        return attend[self.lookup.arguments], *self.options.filled(passed)


class Gaps:
    """Making it verifies their kernels. ``left`` has the reason for each op that is not used."""

    def __init__(self, gaps: list[Gap], read: list[Any]) -> None:
        self.left: dict[str, str] = {}
        self._gaps = gaps
        self._lookups = {gap.lookup.arguments: gap.lookup for gap in gaps}
        kinds = [
            (gap.lookup.arguments, *map(_spelled, (*gap.options.args, gap.options.kwargs)))
            for gap in gaps
        ]
        self._firsts = [kinds.index(kind) for kind in kinds]  # the first gap to attend alike
        self._distinct = set(self._firsts)
        self._is_alike = compat.likeness(*(gap.result for gap in gaps[:1]))
        self._holder = next((gap.holder for gap in gaps if gap.update), 0)  # of the appender
        self._appender: appending.Appender | None = None
        self._indexes: list[int | None] = [None] * len(gaps)  # in the cache, if it takes the gap
        self._copy: appending.Kept | None = None
        with self._unless_refused(str(APPEND.name)):
            self._join_appends(read[self._holder])
        with self._unless_refused(str(COPY.name)):
            results = [gap.result for gap in gaps]
            if gaps and results[0].is_contiguous() and all(map(self._is_alike, results)):
                self._copy = appending.direct_launch(COPY, (results[0], results[0].clone()))

    @contextlib.contextmanager
    def _unless_refused(self, name: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as refusal:
            self.left[name] = str(refusal)

    def _join_appends(self, cache: Any) -> None:
        for place, gap in enumerate(self._gaps):
            if gap.update is None or gap.holder != self._holder:
                continue
            index, *rest = gap.update.args or (None,)
            if appending.only_appends(cache, index, tuple(rest), gap.update.kwargs):
                layer = cache, index, gap.key, gap.value
                self._appender = self._appender or appending.Appender(*layer)
                self._indexes[place] = index if self._appender.takes(*layer) else None

    def attention_functions(self) -> dict[Any, Any]:
        """What each of its layers' lookups gives now."""
        return {key: lookup.function() for key, lookup in self._lookups.items()}

    def run(
        self,
        passed: list[Any],
        read: list[Any],
        attend: dict[Any, Any],
        replays: list[Callable[[], Any]],
    ) -> None:
        """Each gap, and then the graph that follows it."""
        ran: list[ledger.Entry] = []
        append = self._appender and self._appender.for_step(read[self._holder], ran)
        copy, is_alike = self._copy, self._is_alike
        calls = {first: self._gaps[first].attention(attend, passed) for first in self._distinct}
        for gap, index, first, replay in zip(
            self._gaps, self._indexes, self._firsts, replays, strict=True
        ):
            kept = append(index, gap.key, gap.value) if append and index is not None else None
            if gap.update is None:
                kept = read[gap.holder].keys, read[gap.holder].values
            elif kept is None:
                args, kwargs = gap.update.filled(passed)
                kept = read[gap.holder].update(gap.key, gap.value, *args, **kwargs)
            function, args, kwargs = calls[first]
            result = function(gap.module, gap.query, *kept, *args, **kwargs)[0]
            if copy and is_alike(result) and not (address := result.data_ptr()) & 15:
                copy.call(copy.stream(), *copy.handles, address, gap.result.data_ptr(), *copy.fixed)
                ran.append(copy.entry)
            else:
                gap.result.copy_(result)
            replay()
        ledger.count(*ran)
