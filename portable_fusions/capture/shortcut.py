"""Lets a watch stand in for most of a whole model's guards, while that model stays as it is.

Import it late, since it imports Dynamo.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from portable_fusions.capture.pinning import Path, Pins, Unsettled, path_of
from portable_fusions.compat import guarding
from portable_fusions.compat.dynamo import Translation
from portable_fusions.compat.guarding import Question

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 1024  # calls, between a change and new pins
_WORTH = 64  # calls that pins must serve, to make up for their making

_pinned: weakref.WeakValueDictionary[int, Shortcut] = weakref.WeakValueDictionary()


class Shortcut:
    """For one trace. It is first asked which guards it ``settles``, with that call's arguments."""

    def __init__(self) -> None:
        self._claims: list[tuple[Path, Question]] = []
        self._pins: Pins | None = None
        self._scope: dict[str, Any] = {}
        self._served, self._pause, self._calls_left = 0, _SHORTEST_PAUSE, 0

    def settler(self, scope: dict[str, Any], args: Sequence[Any]) -> guarding.Settler:
        self._scope, trial = scope, Pins(scope, args)

        def settles(names: list[str], question: Question) -> bool:
            try:
                claims = [(path_of(x), question) for x in names]
                for each in claims:
                    trial.pin(*each)
            except Unsettled:
                return False
            self._claims += claims
            return True

        return settles

    def fits(self, traced: Translation, *call: Any) -> bool:
        """By the rest of its guards while the pins hold, and otherwise by all."""
        function, args, kwargs = call
        if (pins := self._pins) and pins.holds_for(args):
            self._served += 1
            if not traced.fits_the_rest(*call):
                return False
            # Code can tell whether it is given one of the model's own tensors.
            others = traced.other_tensors({"function": function, "args": args, "kwargs": kwargs})
            return not pins.has_any(others) or traced.fits(*call)
        if pins:
            self._drop()
            _drop_stale()
        if not traced.fits(*call):
            return False
        self._calls_left -= 1
        if self._calls_left < 0:
            self._pin(traced.fits, *call)
        return True

    def _drop(self) -> None:
        """A model that keeps changing is pinned ever less often."""
        longer = min(4 * self._pause, _LONGEST_PAUSE)
        self._calls_left = self._pause = _SHORTEST_PAUSE if self._served >= _WORTH else longer
        self._pins, self._served = None, 0

    def _pin(self, whole: Callable[..., bool], *call: Any) -> None:
        this = weakref.ref(self)

        def on_loss(module: Any) -> None:
            if shortcut := this():
                shortcut._drop()

        pins = Pins(self._scope, call[1], on_loss)
        with contextlib.suppress(Unsettled, LookupError, RuntimeError):  # another thread changes it
            for each in dict.fromkeys(self._claims):
                pins.pin(*each)
            pins.close()
            # Only an answer that was given while they held is theirs to repeat.
            if whole(*call) and pins.holds_for(call[1]):
                self._pins, _pinned[id(self)] = pins, self
                return
        self._drop()


def _drop_stale() -> None:
    """The pins of a trace that is not asked again would keep a replaced list of tensors alive."""
    for shortcut in [each() for each in _pinned.valuerefs()]:
        if shortcut and (pins := shortcut._pins) and not pins.holds():
            shortcut._drop()
