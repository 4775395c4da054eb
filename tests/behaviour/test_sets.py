"""Code that reads a set's order gets eager's."""

import functools

import pytest
import torch

import portable_fusions as pf
from portable_fusions import compat
from tests.support.programs import FUSED, assert_alike, blocks, compiled, glu

IS_OLD = compat.RELEASE < (2, 11)
SUBTRACTS_KEYS = pytest.mark.skipif(IS_OLD, reason="Dynamo cannot subtract from a dict's keys")


@pytest.mark.parametrize(
    ("make", "through"),
    [
        (dict.fromkeys, set),
        (dict.fromkeys, lambda keys: list(set(keys))),
        (dict.fromkeys, frozenset),
        pytest.param(dict.fromkeys, lambda keys: keys.keys() - {0}, marks=SUBTRACTS_KEYS),
        (set, lambda keys: keys),
        (set, lambda keys: keys - {0}),
    ],
)
def test_a_set_that_is_filled_in_another_order_is_noticed(make, through, x, either):
    def forward(module, x, keys):
        for factor in through(keys):
            x = x * factor + 1
        return glu(x)

    def program(patch):
        model, keys = patch(blocks(forward)), [1, 9]  # which collide
        return [model(x, make(each)) for each in (keys, keys, keys[::-1], keys[::-1])]

    assert FUSED in assert_alike(program, either)


def extended(factors, more):
    factors += more
    return factors


NEW_SETS = {
    "a list of it": lambda keys: list(set(keys)),
    "from a dict": lambda keys: list(set(dict.fromkeys(keys))),
    "a union": lambda keys: [*set(keys[:1]).union(keys[1:])],
    "an operator": lambda keys: tuple(set(keys[:1]) | set(keys[1:])),
    "frozen": frozenset,
    "a pop": lambda keys: [set(keys).pop()],
    "zipped": lambda keys: [key for key, _ in zip(set(keys), keys, strict=False)],
    "starred": lambda keys: (lambda *keys, end: keys[:end])(*set(keys), end=9),
    "added to a list": lambda keys: extended([], set(keys)),
    "sorted with ties": lambda keys: sorted(set(keys), key=lambda key: 0),
}
COLLIDING = 98, 194, 107, 10, 66, 130, 124


def shifted(x, factors):
    for factor in factors:
        x = x * 0.5 + factor
    return glu(x)


def assert_traced_alike(make, x, either):
    """A trace has met the set. It has then fused, or said why not."""

    def program(patch):
        model = patch(make())
        return [model(x) for _ in range(3)]

    ran = assert_alike(program, either)
    assert any(each in ran for each in (FUSED, "order of a set", "other arguments than its code"))


@pytest.mark.parametrize("make", [set, frozenset])
def test_a_new_set_has_eagers_order(make, x, either):
    def forward(module, x):
        return shifted(x, list(make(module.factors)))

    def program(patch):
        model = patch(blocks(forward, factors=(3, 2, 3)))
        return model(x), model(x)

    assert FUSED in assert_alike(program, either)


@pytest.mark.parametrize("way", NEW_SETS)
def test_a_set_whose_members_collide_gives_eagers_result(way, x, either):
    if IS_OLD and way == "frozen" and either is compiled:
        pytest.skip("with any backend, torch.compile raises on a frozenset that it is given")

    def forward(module, x):
        return shifted(x, NEW_SETS[way](module.factors))

    assert_traced_alike(lambda: blocks(forward, factors=COLLIDING), x, either)


@pytest.mark.parametrize("either", [pf.patch, compiled])
def test_a_set_keeps_its_order_across_a_python_step(x, either):
    def forward(module, x):
        factors, x = set(module.factors), glu(x)
        x = x * x.sum().item()
        return shifted(x, factors)

    assert_traced_alike(lambda: blocks(forward, factors=COLLIDING), x, either)


def test_a_set_of_modules_has_its_own_order_in_each_block(x, either):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.PReLU(init=0.5), torch.nn.PReLU(init=2)

        def forward(self, x):
            for each in {self.first, self.second}:
                x = x * 0.5 + each.weight
            return glu(x)

    # In half of them the set's order is that of its filling. The first block is among those.
    made = [Block().to(x) for _ in range(64)]
    made.sort(key=lambda each: next(iter({each.first, each.second})) is not each.first)
    assert_traced_alike(lambda: torch.nn.Sequential(made[0], made[-1]), x, either)


def test_a_set_whose_order_is_not_read_breaks_no_graph(x):
    def function(x, keys):
        if keys[0] in {1, 2} and x.dtype in {x.dtype, torch.int8} and len(set(keys)) == 2:
            return glu(x * sorted(set(keys))[0])

    def program(patch):
        model = patch(function)
        return model(x, (2, 10)), model(x, (2, 10))

    assert FUSED in assert_alike(program, functools.partial(compiled, fullgraph=True))
