"""Stands in for a decoder's ``forward``, and decides for each step whether it is replayed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import random
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from portable_fusions import compat, device
from portable_fusions.compat import aten, module_state, namespaces
from portable_fusions.device import Device
from portable_fusions.regions import reasons
from portable_fusions.regions.forwards import needs_gradients
from portable_fusions.regions.roots import RootForward
from portable_fusions.replay import caches, pools, steps
from portable_fusions.replay.budget import tick
from portable_fusions.replay.capture import Capture, Observed, observe
from portable_fusions.replay.epochs import MOST_CAPTURES, Entry, Epoch
from portable_fusions.replay.inputs import Inputs
from portable_fusions.replay.layers import is_hooked, name_of_layers
from portable_fusions.replay.owners import Owner, OwnerForward
from portable_fusions.replay.steps import Step
from portable_fusions.runtime import ledger, modes, obstacles
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.spec import Decision, Unsupported
from portable_fusions.verify import stock

NAME = reasons.STEP
MOST_ROWS = 128
_CAPTURED = Decision("graph_capture", "ran uncaptured, and a replay gave the same bits")
_FEWEST_WITH_TUPLES = 3  # layers, or a loop that keeps their results would not show
_IRREGULAR = "its loop does more than run every layer in turn"
_REPLAY = "graph_replay"
_REPLAYED = Decision(_REPLAY, "identical to the uncaptured step on this device")


def is_decoder(module: torch.nn.Module) -> bool:
    forward = type(module).forward if hasattr(module, "config") else None
    if not (forward and str(getattr(forward, "__module__", "")).startswith("transformers.")):
        return False
    names = inspect.signature(forward).parameters
    takes_tokens = "input_ids" in names or "inputs_embeds" in names
    if not (takes_tokens and "use_cache" in names and name_of_layers(module)):
        return False
    return not any(is_decoder(each) for each in module.modules() if each is not module)


class Cost(NamedTuple):
    """Of a capture and its check. Compiling and verifying its own kernels is timed apart."""

    seconds: float
    device_bytes: int | None
    kernel_seconds: float


class Decoder(Owner):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.outcome: Outcome | None = None  # of its latest capture
        self.epoch: Epoch | None = None
        self.is_decoding = False  # in its latest call
        self.costs: dict[int, Cost] = {}  # the latest for each batch size

    def summary(self) -> Outcome | None:
        return self.outcome or super().summary()


class DecoderForward(OwnerForward):
    __slots__ = ()

    def retire(self) -> None:
        if isinstance(self.group, Decoder):  # a failed trace's frames may hold that a while
            self.group.epoch = None
        super().retire()

    def compute(self, module: torch.nn.Module, group: Decoder, args: Any, kwargs: Any) -> Any:
        budget: Any = group.replays
        epoch, tokens = group.epoch, _tokens(args, kwargs)
        follows_step, group.is_decoding = group.is_decoding, tokens is not None
        has_changed = epoch is not None and not epoch.layers.holds(module)
        if epoch and tokens is not None:  # `generate` may configure it otherwise for the prompt
            has_changed = has_changed or not epoch.layers.is_configured_alike()
        if has_changed or (epoch and epoch.budget is not budget):
            epoch = group.epoch = None  # which lets go of replaced weights
        if tokens is None and not steps.caches_among((*args, *kwargs.values())):
            return super().compute(module, group, args, kwargs)
        uncaptured = functools.partial(RootForward.compute, self, module, group, args, kwargs)
        if tokens is not None and budget:
            if (reason := _obstacle(module, tokens, _named(module, args, kwargs))) is None:
                epoch = group.epoch = epoch or Epoch(module, budget)
                # Layers that change at every step would otherwise be captured at every step.
                is_restless = has_changed and follows_step
                if epoch.may_draw and not epoch.refusal:  # a step that starts over would draw twice
                    _count(Decision(None, "its loop may draw random numbers"))
                    before, result = _random_state(), uncaptured()
                    epoch.may_draw = _random_state() != before
                    return result
                if not (epoch.refusal or is_restless):
                    return _run_deferred(module, group, epoch, args, kwargs)
                reason = epoch.refusal or "its layers have just changed"
            _count(Decision(None, reason))
        return uncaptured()


def _count(decision: Decision) -> None:
    ledger.count(ledger.entry(NAME, decision))  # an uncaptured step is fused, so strict allows it


def _random_state() -> Any:
    return random.getstate(), device.of(torch.get_default_device()).random_state()


def _named(module: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [*inspect.signature(type(module).forward).parameters][1:] if len(args) > 1 else []
    return dict(zip(names, args, strict=False)) | kwargs


def _tokens(args: Any, kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """The ids or the embeddings, if there is one for each row."""
    given = args[0] if args else kwargs.get("input_ids")
    given = kwargs.get("inputs_embeds") if given is None else given
    if not isinstance(given, torch.Tensor) or given.is_nested or given.ndim < 2:
        return None
    return given if given.shape[1] == 1 and len(given) else None


def _obstacle(module: Any, tokens: torch.Tensor, kwargs: Mapping[str, Any]) -> str | None:
    where = device.of(tokens.device)
    if reason := obstacles.present() or needs_gradients(module, ()):
        return reason
    if not where.has_graphs:
        return f"this torch has no graphs for {where.handle.type} devices"
    if where.is_capturing():
        return "another graph is being captured"
    if reason := pools.unsteady(where):
        return reason
    if reason := stock.eager().foreign_override():
        return reason
    if module_state.has_global_forward_hooks():  # the watch sees the layers' own
        return "a global module hook is registered"
    for options in (kwargs, vars(module.config)):
        flags = [key for key in options if "output_" in key]
        if any(key.lstrip("_").startswith("output_") and options[key] for key in flags):
            return "hidden states or attention weights are asked for"
    return f"the batch has more than {MOST_ROWS} rows" if len(tokens) > MOST_ROWS else None


def _run_deferred(
    module: torch.nn.Module, group: Decoder, epoch: Epoch, args: Any, kwargs: Any
) -> Any:
    """The decoder's own code, on a shallow copy whose layers all run when the last is called."""
    step = Step(epoch.layers.modules, functools.partial(_finish, group, epoch), epoch.tuples)
    others = {
        name: steps.Once(child)
        for name, child in module_state.children(module).items()
        if name != epoch.layers.name and child is not None and _may_have_effects(child)
    }
    rewind = steps.rewinder(args, kwargs)
    try:
        result = _run_on_twin(module, {**others, epoch.layers.name: step.stand_ins()}, args, kwargs)
        if step.is_listening:
            _learn(epoch, step)
        elif step.is_direct:
            _count(Decision(None, "its layers are given no cache"))
        if step.has_started or not step.calls:
            return result
    except Exception:
        if step.has_started or not step.calls:
            raise
    rewind()
    result = _run_on_twin(module, {name: o.again() for name, o in others.items()}, args, kwargs)
    may_learn = (
        len(epoch.layers.modules) >= _FEWEST_WITH_TUPLES and len(epoch.tuples) < MOST_CAPTURES
    )
    if not may_learn or epoch.tuples.setdefault(step.key, None):
        epoch.refusal = _IRREGULAR
    _count(Decision(None, _IRREGULAR))
    return result


def _learn(epoch: Epoch, step: Step) -> None:
    """The loop may only have unpacked a tuple. The next step then hands it one."""
    nones, *others = step.heard or [()]
    if nones and not others:
        epoch.tuples[step.key] = nones
    else:
        epoch.refusal = _IRREGULAR
    _count(Decision(None, _IRREGULAR))


def _may_have_effects(module: torch.nn.Module) -> bool:
    is_foreign = namespaces.home_of(type(module).forward) not in ("torch", "transformers")
    parts = filter(None, module_state.children(module).values())
    return is_foreign or is_hooked(module) or any(map(_may_have_effects, parts))


def _run_on_twin(module: Any, replaced: dict[str, Any], args: Any, kwargs: Any) -> Any:
    twin = steps.twin(module, **replaced)
    return twin.forward(*args, **kwargs)


def _finish(group: Decoder, epoch: Epoch, step: Step) -> Any:
    try:
        stores = caches.stores_of(step.cache, epoch.layers.watch)
        if stores and not stores[0].get_seq_length():
            raise Unsupported("its cache is empty")
    except Unsupported as refusal:
        return _uncaptured(step, str(refusal))
    step.run_leader()
    try:
        inputs = Inputs(step)
        where = _place(inputs, stores, epoch)
    except Unsupported as refusal:
        return _uncaptured(step, str(refusal))
    settings = compat.blas_settings(), compat.fp32_precision(), aten.convolution_settings()
    state = torch.get_default_dtype(), modes.current(), torch.is_inference_mode_enabled()
    form = inputs.form, settings, state
    pool, (entry, known, read) = pools.pool_of(where), epoch.find(form, inputs.cache)
    if pool.is_in_turn():
        return _uncaptured(step, "it was called in the middle of another replay")
    if entry and known:
        attend = known.gaps.attention_functions()
        if name := next(filter(None, map(epoch.layers.watch.stranger_in, attend.values())), None):
            return _uncaptured(step, f"its attention runs {name}, which might keep a buffer")
        with pool.turn():
            is_held = entry.capture is known
            if is_held and caches.are_apart([read[place] for place in entry.reads.states]):
                entry.used = tick()
                _count(_REPLAYED)
                return known.replay(inputs, read, attend)
        if is_held:
            return _uncaptured(step, "two states of its cache share memory")
    try:
        before = epoch.before_capture(form, entry, inputs.cache, where)
    except Unsupported as refusal:
        return _uncaptured(step, str(refusal))
    alike = [*epoch.entries.get(form, ())]
    seen = observe(step, inputs)  # outside the turn, since it may run anyone's attention
    with pool.turn():
        if alike != epoch.entries.get(form, []) or (entry and entry.capture):
            _count(Decision(None, "another thread was capturing it"))
        else:
            entry = entry or Entry(where)
            _capture(group, epoch, entry, seen, before)
            epoch.entries[form] = [*dict.fromkeys([*alike, entry])]
    return seen.result


def _uncaptured(step: Step, reason: str) -> Any:
    _count(Decision(None, reason))
    return step.run()


def _place(inputs: Inputs, stores: list[Any], epoch: Epoch) -> Device:
    if {tensor.device for tensor in inputs.copied} != epoch.layers.devices:
        raise Unsupported("its input is not on the device of its layers")
    kept = (each for part in stores for each in vars(part).values())  # such as a trained prefix
    if reason := needs_gradients(epoch.layers.modules[0], itertools.chain(inputs.copied, kept)):
        raise Unsupported(reason)
    return device.of(inputs.copied[0].device)


def _capture(
    group: Decoder, epoch: Epoch, entry: Entry, seen: Observed, before: caches.Part
) -> None:
    where, reads = entry.where, caches.Reads(before.kind)
    start, free = time.perf_counter(), where.free_memory()
    try:
        cache = caches.StandIn(before, reads, epoch.layers.watch, where.handle)
        with contextlib.closing(cache):
            made = pools.twice(where, Capture, pools.pool_of(where), seen, cache)
        epoch.budget.grant(entry, made.size)
    except Exception as error:  # it is someone else's code, on arguments that it never expected
        entry.reads, entry.refusal = reads, pools.reason_of(error)
        _count(Decision(None, entry.refusal))
    else:
        taken = None if free is None else free - (where.free_memory() or 0)
        for_kernels = made.kernel_seconds
        seconds = time.perf_counter() - start - for_kernels
        entry.reads, entry.capture, entry.used = reads, made, tick()
        group.costs[len(seen.step.hidden)] = Cost(seconds, taken, for_kernels)
        group.outcome = Outcome.joined([Outcome(Counter([_REPLAY])), made.outcome])
        _count(_CAPTURED)
