"""Replays any region's trace from a graph, once a layer meets a shape again.

The trace's guards still run on each call, so they alone notice that a model has changed. A graph
is found by the addresses of the weights that it reads, and so is never stale.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from portable_fusions import compat, costs, device
from portable_fusions.compat import aten
from portable_fusions.device import Device
from portable_fusions.replay import ahead, pools, purity
from portable_fusions.replay.budget import GRAPH_BYTES, Budget, Held, tick
from portable_fusions.replay.buffers import Buffers
from portable_fusions.runtime import ledger, modes, obstacles
from portable_fusions.spec import Decision, Unsupported
from portable_fusions.verify import bits, stock

_CALLS = 3  # of one layer before a capture. Its plans have settled by then
_CALLS_WITHOUT_WEIGHTS = 256  # which is more than a model has layers
_CALLS_OF_A_BLOCK = 32  # for which the driver holds GRAPH_BYTES
_MOST_FORMS, _MOST_ALIKE, _MOST_LAYERS = 128, 8, 1024
_LEAST_GAIN, _LONGEST_PAUSE = 1.05, 31
_IN_A_ROW = 4  # calls that are timed, as a model makes those of its blocks
_FINDING_SECONDS = 30e-6  # a graph, and taking a turn
_NO_FASTER = "a replay is no faster"
_REPLAYED = Decision("graph_replay", "identical to the uncaptured call on this device")

_address = torch.Tensor.data_ptr


def _settings() -> tuple[Any, ...]:
    """What decides a graph's kernels, and that no guard covers."""
    blas = compat.blas_settings(), compat.fp32_precision(), compat.blas_tunes_itself()
    return (
        obstacles.era,
        modes.current(),
        blas,
        aten.backend_settings(),
        torch.is_inference_mode_enabled(),
    )


def _is_fixed(node: torch.fx.Node) -> bool:
    traced = compat.traced_value(node)
    return traced is not None and all(type(x) is int for x in (*traced.shape, *traced.stride()))


class _Form(Held):
    """One trace's calls that differ only in their data and in the addresses of their weights.

    For each set of those addresses, ``calls`` has a count, and then ``graphs`` a graph.
    """

    def __init__(
        self, tensors: list[torch.Tensor], where: Device, settings: Any, wanted: int
    ) -> None:
        super().__init__(where)
        self.settings, self.fits, self.wanted = settings, compat.likeness(*tensors), wanted
        self.calls: dict[tuple[int, ...], int] = {}
        self.graphs: dict[tuple[int, ...], Any] = {}
        self.buffers: Buffers | None = None
        self.refusal: str | None = None

    def drop(self) -> None:
        """It must then come more often, or a small budget would capture all the time."""
        super().drop()
        self.calls, self.graphs, self.buffers = {}, {}, None
        self.wanted *= 4

    def replay(self, layer: tuple[int, ...], inputs: Any) -> tuple[Any, Any] | None:
        """That layer's graph and its results, if it has one that may run now."""
        pool = pools.pool_of(self.where)
        if pool.is_in_turn() or self.where.is_capturing():
            return None
        with pool.turn():
            graph, buffers = self.graphs.get(layer), self.buffers
            return (graph, buffers.around(graph.replay, inputs)) if buffers and graph else None


class Declined(Exception):
    """A trace that stands for blocks has no graph for this call. Nothing has run."""


class Replays(Budget):
    """One model's graphs. ``count`` is that of their replays, and of calls too long to need one."""

    count = 0

    def __call__(self, compiled: Any, name: str) -> Replayer:
        return Replayer(self, compiled, name)


class Replayer:
    """Stands for one compiled graph's ``run``. ``note`` is why a call of it was not replayed."""

    def __init__(self, replays: Replays, compiled: Any, name: str) -> None:
        self._replays, self._name, self._run = replays, name, compiled.forward
        self._traced = compiled.module, compiled.traced
        self._entry = ledger.entry(name, _REPLAYED)
        self._forms: dict[Hashable, list[_Form]] = {}
        self._where: Device | None = None
        self._is_pure = self._is_refused = False
        self._stands_for_blocks, self._graph_bytes = False, GRAPH_BYTES
        self._in_vain = 0  # calls in a row with no graph to hope for
        self._pause = 0  # calls to pass over
        self.lookahead: ahead.Lookahead | None = None  # if a stale graph could not fail
        self.note: str | None = None

    def stand_for_blocks(self, inputs: Sequence[Any], calls: int) -> str | None:
        """Before the first run of its graph, which makes that many calls. Returns why it cannot.

        It then raises :class:`Declined` for a shape that is new or whose capture has failed, and
        keeps a graph for any gain, since the blocks have guards too.
        """
        self._stands_for_blocks = True
        self._graph_bytes = GRAPH_BYTES * math.ceil(calls / _CALLS_OF_A_BLOCK)
        try:
            if self._sort(inputs):
                with ledger.suspended():
                    takes_any_values = purity.require(*self._traced, inputs)
                self._is_pure = True
                self.lookahead = ahead.Lookahead() if takes_any_values else None
        except Unsupported as refusal:
            return str(refusal)
        except Exception:  # the inputs are bad, as the blocks will find
            raise Declined from None
        return self.note

    def _sort(self, inputs: Sequence[Any]) -> Device | None:
        """By how each input reaches a graph. Dynamo passes a float that changes as a tensor."""
        nodes = self._traced[1].find_nodes(op="placeholder")
        tensors = {i: each for i, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
        self._floats = [
            i for i, x in tensors.items() if (x.is_cpu, x.ndim, x.dtype) == (True, 0, torch.float64)
        ]
        self._numbers = [i for i in range(len(inputs)) if i not in tensors]
        others = dict.fromkeys(i for i in tensors if i not in self._floats)
        self._are_weights = [
            i in others and ("_parameters_" in node.name or "_buffers_" in node.name)
            for i, node in enumerate(nodes)
        ]
        self._copied = [i for i in others if not self._are_weights[i]]
        # The guards have seen to the layouts of the rest.
        self._compared = [i for i in others if not (self._are_weights[i] and _is_fixed(nodes[i]))]
        places = device.of_tensors(tensors[i] for i in others)
        is_plain = not obstacles.in_arguments([*tensors.values()])
        if (
            len(places) != 1
            or not is_plain
            or any(type(inputs[i]) is not int for i in self._numbers)
        ):
            self._is_refused, self.note = True, "its inputs are not plain tensors on one device"
        elif not (where := places.pop()).has_graphs:
            self._is_refused = True
            self.note = f"this torch has no graphs for {where.handle.type} devices"
        else:
            self._where = where
        return self._where

    def __call__(self, *inputs: Any) -> Any:
        self._pause -= 1
        self._replays.count += self.note == _NO_FASTER
        where = None if self._is_refused or self._pause >= 0 else self._where or self._sort(inputs)
        if where is None:
            return self._run(*inputs)
        form = self._form(inputs, where)
        if self._stands_for_blocks and form and form.refusal not in (None, _NO_FASTER):
            raise Declined
        if not form or form.refusal:  # looking for a form takes time too
            self._in_vain += 1
            self._pause = min(self._in_vain - _MOST_ALIKE, _LONGEST_PAUSE)
            return self._run(*inputs)
        self._in_vain = 0
        layer = tuple(map(_address, itertools.compress(inputs, self._are_weights)))
        form.used = tick()
        if (graph := form.graphs.get(layer)) is None:
            return self._run_uncaptured(form, layer, inputs)
        call = ahead.current.get() if self.lookahead else None
        call = call if call and call.lookahead is self.lookahead else None
        if call and call.has_run(graph, inputs):
            results = call.results
        elif replayed := form.replay(layer, inputs):
            results = replayed[1]
        else:
            return self._run(*inputs)
        if call:
            guess = functools.partial(self._guess, form, layer, call.given, inputs)
            call.lookahead.note(call, (form, layer), guess)
        self._replays.count += 1
        ledger.count(self._entry)
        return results

    def _guess(self, form: _Form, layer: Any, given: list[Any], inputs: Any) -> ahead.Guess:
        copied = {i: inputs[i] for i in self._copied}
        weights = [*itertools.compress(inputs, self._are_weights)]
        return ahead.Guess(functools.partial(form.replay, layer), given, copied, weights)

    def _run_uncaptured(self, form: _Form, layer: Any, inputs: Any) -> Any:
        where, pool = form.where, pools.pool_of(form.where)
        if (calls := form.calls.get(layer, 0)) + 1 < form.wanted:
            if len(form.calls) >= _MOST_LAYERS:
                form.calls = {}
            form.calls[layer] = calls + 1
            return self._run(*inputs)
        if pool.is_in_turn() or where.is_capturing():
            return self._run(*inputs)
        with pool.turn():
            results = self._run(*inputs)
            if layer not in form.graphs:  # or another thread has captured it meanwhile
                self._capture(form, layer, inputs, results, where)
            return results

    def _form(self, inputs: Sequence[Any], where: Device) -> _Form | None:
        key = (
            *[inputs[i] for i in self._numbers],
            *[repr(inputs[i].item()) for i in self._floats],
            *[(inputs[i].shape, _address(inputs[i]) & 15) for i in self._copied],
        )
        settings = _settings()
        tensors, alike = [inputs[i] for i in self._compared], self._forms.get(key, [])
        for form in alike:
            if form.settings == settings and form.fits(*tensors):
                return form
        alike = [each for each in alike if each.settings[0] is obstacles.era]
        if len(alike) >= _MOST_ALIKE:
            return None
        is_first = not self._forms
        if len(self._forms) >= _MOST_FORMS:
            self._forms = {k: v for k, v in [*self._forms.items()] if any(x.size for x in v)}
        wanted = _CALLS if any(self._are_weights) else _CALLS_WITHOUT_WEIGHTS
        form = _Form(tensors, where, settings, wanted)
        self._forms[key] = [*alike, form]
        if self._stands_for_blocks and not is_first:  # it may never come again
            raise Declined
        return form

    def _capture(self, form: _Form, layer: Any, inputs: Any, results: Any, where: Device) -> None:
        if reason := pools.obstacle(where) or stock.eager().foreign_override():
            form.calls[layer], self.note = 0, reason
            return
        is_full = (
            form.size + self._graph_bytes > self._replays.most or len(form.graphs) >= _MOST_LAYERS
        )
        if form.graphs and is_full:  # its weights may have been replaced
            form.drop()
            self.note = self._replays.refusal
            return
        with costs.spent("checks", f"a graph of {self._name}") as verdict, ledger.suspended():
            try:
                if not self._is_pure:
                    purity.require(*self._traced, inputs)
                    self._is_pure = True
                form.graphs[layer] = self._captured(form, inputs, results, where)
                verdict.append(_REPLAYED.reason)
            except Exception as error:  # it is someone else's kernels, in a capture
                form.drop()
                self.note = pools.reason_of(error)
                form.refusal = None if device.is_out_of_memory(error) else self.note
                self._is_refused = bool(form.refusal) and not self._is_pure
                verdict.append(self.note)

    def _captured(self, form: _Form, inputs: Any, results: Any, where: Device) -> Any:
        buffers = form.buffers or Buffers(inputs, self._copied, results, where.handle)
        self._replays.grant(form, self._graph_bytes + buffers.size * (not form.buffers))
        pool = pools.pool_of(where)
        [graph] = pools.twice(where, pool.capture, lambda cut: buffers.work(self._run, inputs))
        for ours, its in zip(buffers.around(graph.replay, inputs), results, strict=True):
            if torch.is_tensor(its) and not bits.are_identical(ours, its):
                raise Unsupported("a replay gave other bits than the uncaptured call")
        if not form.buffers:
            gain = measure_gain(
                where,
                lambda: self._run(*inputs),
                lambda: buffers.around(graph.replay, inputs),
                1 if self._stands_for_blocks else _IN_A_ROW,
            )
            if gain < (1 if self._stands_for_blocks else _LEAST_GAIN):
                raise Unsupported(_NO_FASTER)
        form.buffers = buffers
        return graph


def measure_gain(
    where: Device, uncaptured: Callable[[], Any], replayed: Callable[[], Any], calls: int
) -> float:
    """By the wall clock, on that many calls in a row."""
    seconds = []
    for work in (uncaptured, replayed) * max(2, _IN_A_ROW // calls):
        where.record_event().synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        where.record_event().synchronize()
        seconds.append((time.perf_counter() - start) / calls)
    return min(seconds[0::2]) / (min(seconds[1::2]) + _FINDING_SECONDS)
