"""Lets a capture depend on what its layers read from the cache, and on nothing else there.

The layers are taped on a stand-in. Stored keys and values grow, so they only pass to attention.
Any other tensor is a *state*, such as a recurrent layer's, and a buffer stands for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from portable_fusions import layout
from portable_fusions.capture.watching import ABSENT, is_code
from portable_fusions.compat import namespaces
from portable_fusions.replay import buffers
from portable_fusions.replay.code import Code
from portable_fusions.replay.steps import CONSTANTS, Opaque
from portable_fusions.spec import Unsupported

_DEEPEST = 6  # two caches, a list of layers, a layer, its dict of states, and one to spare
# The classes whose ``update`` copies the keys and values that it keeps.
_COPYING = "Cache", "DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer"
_CHANGES = "its layers change the cache by more than appending, or writing to a state in place"

KEYS, VALUES = Opaque(), Opaque()  # what an update returns


def stores_of(cache: Any, code: Code) -> list[Any]:
    """Its layers that keep keys and values. Raises unless it may be given a graph's buffers."""
    inner = [each for each in getattr(cache, "__dict__", {}).values() if hasattr(each, "layers")]
    layers = [each for holder in (cache, *inner) for each in getattr(holder, "layers", ())]
    parts = [cache, *inner, *layers]
    kinds: set[Any] = set(map(type, parts))
    if not all(map(_is_stock, kinds)) or any(
        "update" in own or own.get("offloading") for own in map(vars, parts)
    ):
        raise Unsupported("its cache is not a DynamicCache on the device")
    for kind in kinds:
        if name := hasattr(kind, "update") and code.stranger_in(kind.update, kind):
            raise Unsupported(f"its cache runs {name}, which might keep a buffer")
    return [each for each in layers if "keys" in vars(each)]


def _is_stock(kind: type) -> bool:
    updating = next((each for each in kind.__mro__ if "update" in vars(each)), None)
    is_copying = updating is None or updating.__name__ in _COPYING
    return is_copying and _is_cache(kind) and namespaces.home_of(kind) == "transformers"


def _is_cache(kind: type) -> bool:
    return any(each.__module__ == "transformers.cache_utils" for each in kind.__mro__)


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) is torch.Tensor and not value.requires_grad
    return is_tensor and buffers.is_plain(value, value.device)


def _is_dense(x: torch.Tensor) -> bool:
    has_gaps = layout.extent(x.shape, x.stride()) != x.numel()
    return not (has_gaps or layout.may_overlap_itself(x.shape, x.stride()))


def _description(value: Any, *, is_stored: bool) -> Any:
    """All that taped code can learn of a value, apart from its parts."""
    kind = type(value)
    if kind is dict:
        return kind, *value
    if is_stored:
        return kind
    if kind in CONSTANTS:
        return kind, repr(value)
    if _is_plain(value):
        return layout.view_of(value), value.device, value.is_inference()
    return (kind, len(value)) if kind is list else kind


class Part:
    """Of a cache as it was before a step. One that ``is_stored`` changes with each update."""

    def __init__(self, value: Any, depth: int = 0, *, is_stored: bool = False) -> None:
        self.value, self.kind, self.is_stored = value, type(value), is_stored
        self.description = _description(value, is_stored=is_stored)
        self.is_state = not is_stored and _is_plain(value) and _is_dense(value)
        self.parts: dict[Any, Part] | None = None
        is_object = _is_cache(self.kind) and not is_stored
        is_list = self.kind is list and not is_stored
        if depth < _DEEPEST and (is_object or is_list or self.kind is dict):
            own = vars(value) if is_object else dict(enumerate(value)) if is_list else value
            stores = is_object and "keys" in own
            self.parts = {key: Part(x, depth + 1, is_stored=stores) for key, x in own.items()}

    def states(self) -> Iterator[Part]:
        yield from [self] * self.is_state
        for part in (self.parts or {}).values():
            yield from part.states()


class Stored(Opaque):
    """Its ``index`` is a layer's place among the reads, and the name of what that layer keeps."""

    __slots__ = ()


class _Read(NamedTuple):
    owner: int
    key: Any
    is_attribute: bool
    is_stored: bool
    description: Any


class Reads:
    """The first is the cache itself. ``states`` has the places of those."""

    def __init__(self, kind: type) -> None:
        self.kind, self.states = kind, list[int]()
        self.later: list[_Read] = []

    def of(self, cache: Any) -> list[Any] | None:
        """What each gives now, or None if taped code could have told the difference."""
        found = [cache]
        if type(cache) is not self.kind:
            return None
        for owner, key, is_attribute, is_stored, description in self.later:
            value = vars(found[owner]).get(key, ABSENT) if is_attribute else found[owner][key]
            if _description(value, is_stored=is_stored) != description:
                return None
            found.append(value)
        return found


def are_apart(states: list[torch.Tensor]) -> bool:
    """Whether a buffer of its own can stand for each."""
    spans = sorted((each.data_ptr(), each.nbytes) for each in states)
    return all(start + size <= then for (start, size), (then, _) in itertools.pairwise(spans))


class _Object:
    """Stands for a cache or one of its layers. Its class's own methods run on this."""

    __slots__ = ("read",)

    def __init__(self, read: Callable[[str], Any]) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name, ABSENT) is not value:
            raise Unsupported(_CHANGES)

    def __len__(self) -> int:
        return int(self.__len__())  # which is read, as any attribute is

    def __bool__(self) -> bool:
        asked = getattr(self, "__bool__", None) or getattr(self, "__len__", None)
        return bool(asked()) if asked else True


class StandIn:
    """``cache`` notes what is read. Its ``update`` writes nothing, and adds to ``updates``.

    ``buffers`` has one for each state of ``before``. Misuse raises :class:`Unsupported`.
    """

    def __init__(self, before: Part, reads: Reads, code: Code, where: torch.device) -> None:
        self.reads, self._code, self._where = reads, code, where
        self._objects: list[_Object] = []
        self.updates: list[tuple[int, Any, Any, tuple[Any, ...], dict[str, Any]]] = []
        self.buffers = {each: layout.empty_as(each.value) for each in before.states()}
        self.states: list[Part] = []  # those that were read
        self._containers: list[tuple[Any, dict[Any, Any]]] = []
        self.cache = self._made(before, 0)

    def close(self) -> None:
        """Its cycles would keep the real cache alive."""
        for each in self._objects:
            object.__delattr__(each, "read")

    def require_unchanged(self) -> None:
        for container, was in self._containers:
            now = container if type(container) is dict else dict(enumerate(container))
            if [*now] != [*was] or any(now[key] is not was[key] for key in was):
                raise Unsupported(_CHANGES)

    def _read(self, owner: int, key: Any, part: Part, *, is_attribute: bool) -> Any:
        self.reads.later.append(_Read(owner, key, is_attribute, part.is_stored, part.description))
        if part.is_stored and part.parts is None and part.value is not None:
            return Stored((owner, key))
        return self._made(part, len(self.reads.later))

    def _made(self, part: Part, place: int) -> Any:
        if part.is_state:
            if part.value.device != self._where:
                raise Unsupported("a state in its cache is on another device")
            self.states.append(part)
            self.reads.states.append(place)
            return self.buffers[part]
        if part.kind in CONSTANTS or part.value is ABSENT:
            return part.value
        if part.parts is None:
            raise Unsupported(f"its cache has a {part.kind.__name__} that cannot be copied")
        if part.kind not in (dict, list):
            return self._object(part, part.parts, place)
        items = {k: self._read(place, k, x, is_attribute=False) for k, x in part.parts.items()}
        container = dict(items) if part.kind is dict else [*items.values()]
        self._containers.append((container, items))
        return container

    def _object(self, part: Part, parts: dict[Any, Part], place: int) -> _Object:
        known: dict[str, Any] = {"__class__": part.kind}

        def update(key: Any, value: Any, /, *args: Any, **kwargs: Any) -> tuple[Opaque, Opaque]:
            self.updates.append((place, key, value, args, kwargs))
            return KEYS, VALUES

        def read(name: str) -> Any:
            if name == "update" and "layers" in parts:
                return update
            if name not in known:
                own = parts.get(name) or Part(ABSENT)
                known[name] = self._read(place, name, own, is_attribute=True)
            if known[name] is not ABSENT:
                return known[name]
            member = self._member(part.kind, name)
            if name == "get_seq_length" and type("keys" in parts and made.keys) is Stored:
                return lambda *_: Opaque()  # some layers ask, and then have no use for it
            return member.__get__(made, part.kind) if hasattr(member, "__get__") else member

        self._objects.append(made := _Object(read))
        return made

    def _member(self, kind: type, name: str) -> Any:
        """A replay skips it, so it is watched from now on."""
        members = self._code.members(kind, name)
        if not members and not self._code.members(kind, "__getattr__"):
            raise AttributeError(name)
        if not members or not (is_code(members[0]) or type(members[0]) in CONSTANTS):
            raise Unsupported(f"its layers read {name} from the cache")
        if stranger := self._code.stranger_in(members[0], kind):
            raise Unsupported(f"its cache runs {stranger}, which a replay would skip")
        return members[0]
