"""A step that must stay Python is all that is lost, and the code around it does what it did."""

import collections
import contextlib
import weakref

import numpy as np
import pytest
import torch

import portable_fusions as pf
from tests.support.checks import counts
from tests.support.programs import FUSED, assert_alike, blocks, glu

pytestmark = pytest.mark.usefixtures("unprobed")
log = []


def note(x):
    log.append(x.sum().item())
    return x


def in_an_expression(m, x):
    return glu(note(glu(x) + 1) * 2) - note(x)


def in_a_branch(m, x):
    y = glu(x)
    if y.sum() > 0:
        z = glu(y)
    return glu(y) if y.sum() <= 0 else z * y


def in_a_loop(m, x):
    for i in range(4):
        x = glu(x) + 1
        if i == 1:
            continue
        log.append(i)
        if i == 2:
            break
    else:
        x = x * 0
    return glu(x)


def with_an_early_return(m, x):
    y = glu(x)
    if m.stops:
        return y * 2
    note(y)
    return glu(y)


def in_a_with_block(m, x):
    with torch.autocast(x.device.type, torch.float16):
        y = note(glu(x))
    with contextlib.suppress(IndexError):
        y = glu(y)
        y = y[99]
    return y


def with_a_closure(m, x):
    def later():
        return glu(y)

    y = note(glu(x))
    y = y + 1
    return later(), glu(x)


def with_a_store(m, x):
    m.kept = glu(x)
    m.kept += 1
    return glu(m.kept), m.kept


def with_an_unset_variable(m, x):
    if m.stops:
        y = x
    note(glu(x))
    try:
        return glu(y)
    except UnboundLocalError:
        return glu(x)


def with_a_shape_from_data(m, x):
    rows = glu(x)[x[:, 0] > 0]
    return glu(rows)


def with_a_long_scan(m, x):
    steps, state = x.new_zeros(4, 20, 64), x
    for i in range(20):
        state = state * x[:, i, None] + x
        steps[:, i] = state + x
    return steps


def with_an_address(m, x):
    y = glu(x)
    alive = weakref.ref(y), y.data_ptr()
    return glu(x), alive[0]().data_ptr() == alive[1]


def with_a_number_of_numpys(m, x):
    scale = np.sqrt(64)
    note(glu(x))
    return glu(x), type(scale)


FORWARDS = [
    *(with_an_address, with_a_number_of_numpys),
    with_a_long_scan,
    *(in_an_expression, in_a_branch, in_a_loop, with_an_early_return, in_a_with_block),
    *(with_a_closure, with_a_store, with_an_unset_variable, with_a_shape_from_data),
]


@pytest.mark.parametrize("forward", FORWARDS)
def test_the_rest_is_fused(forward, randn):
    inputs = [randn(4, 64) + shift for shift in (3, -3, 0)]

    def program(patch):
        model, results = patch(blocks(forward, stops=False)), []
        log.clear()
        for stops in (False, True):
            model.block.stops = stops
            results += map(model, inputs)
        return results, [*log]

    assert FUSED in assert_alike(program)


def test_one_trace_and_one_plan_serve_the_rounds_of_a_long_loop(randn):
    model, x = pf.patch(blocks(with_a_long_scan)), randn(4, 64)
    model(x)
    before = counts(model)
    model(x)
    assert (counts(model) - before).total() == 20
    assert pf.report(model).to_dict()["eager"] == 0
    assert pf.report(model).to_dict()["traces"]["count"] <= 6


def test_a_loop_over_a_length_is_not_traced_for_each(randn):
    def forward(m, x):
        state = x[0]
        for i in range(x.shape[0]):
            state = glu(state + x[i, :])
        return state

    model, spent = pf.patch(blocks(forward)), []
    for length in range(2, 9):
        x = randn(length, 64)
        assert torch.equal(model(x), forward(None, x))
        spent.append(pf.report(model).to_dict()["traces"]["count"])
    assert spent[3] == spent[-1]
    assert pf.report(model).to_dict()["fused"] > 8


def test_an_error_in_a_step_has_its_own_line(randn):
    def forward(m, x):
        y = glu(x)
        log.append(1 / m.divisor)
        return glu(y)

    model, x = pf.patch(blocks(forward, divisor=1)), randn(4, 64)
    model(x), model(x)
    model.block.divisor = 0
    with pytest.raises(ZeroDivisionError) as caught:
        model(x)
    assert "1 / m.divisor" in str(caught.traceback[-1].statement)


def test_a_function_without_source_loses_only_its_own_code(randn):
    namespace = {"log": log}
    exec("def forward(m, x):\n log.append(1)\n return m.inner(x) + 1", namespace)
    x = randn(4, 64)

    def program(patch):
        model = patch(blocks(namespace["forward"], inner=blocks(lambda m, x: glu(x))))
        return [model(x) for _ in range(3)]

    assert FUSED in assert_alike(program)


def test_an_unpatched_part_runs_its_own_code_and_the_rest_is_fused(randn):
    def forward(m, x):
        return glu(m.inner(glu(x)))

    inner = blocks(lambda m, x: torch.tanh(x) * x).block
    model, x = blocks(forward, inner=inner), randn(4, 64)
    expected = model(x)
    pf.patch(model)(x)
    pf.unpatch(inner)
    model(x)
    before = counts(model)
    assert torch.equal(model(x), expected)
    assert {op: n for (op, *_), n in (counts(model) - before).items()} == {"silu_mul": 2}
    pf.patch(model)(x), model(x)
    assert any("tanh" in op for op, *_ in counts(model))
    assert not any("forward" in vars(each) for each in pf.unpatch(model).modules())


def test_code_that_reads_an_adapters_name_gets_the_real_one(randn):
    special = {}
    forwards = [
        lambda m, x: glu(m.parts[m.active](x)) * (2 if m.active.startswith("b") else 3),
        lambda m, x: glu(m.parts[m.active](x)) * (2 if m.active == "c" else 3),
        lambda m, x: glu(m.parts[m.active](x)) * (2 if m.active in special else 3),
        lambda m, x: glu(m.parts[m.active](x)) * special.get(m.active, 3),
        lambda m, x: glu(m.parts[m.active](x)) * (2 if m.active in ("c", "d") else 3),
        lambda m, x: glu(m.parts[m.active](x)) * len(m.active),
        lambda m, x: glu(m.parts[m.active](x)) * (2 if "c" in m.parts else 3),
        lambda m, x: glu(m.parts[m.active](x)) * m.scales.get(m.active, 3),
        lambda m, x: glu(m.parts[m.active](x)) * (2 if [m.active] == ["c"] else 3),
        lambda m, x: (glu(m.parts[m.active](x)), m.active),
        lambda m, x: (glu(m.parts[m.active](x)), f"{m.active}!"),
    ]
    x = randn(4, 64)

    def program(patch):
        results = []
        for forward in forwards:
            special.clear()
            model = patch(blocks(forward, scales=collections.OrderedDict(c=7)))
            for name in ("a", "bb", "c"):
                model.block.parts = torch.nn.ModuleDict({name: torch.nn.Tanh()})
                model.block.active = name
                results += model(x), model(x)
                special["c"] = 5
        return results

    assert FUSED in assert_alike(program)


def test_a_step_beside_an_adapter_changes_the_module_itself(randn):
    class Adapted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts, self.active, self.calls = (
                torch.nn.ModuleDict({"a": torch.nn.Tanh()}),
                "a",
                0,
            )

        def note(self, x):
            self.calls += 1
            return x

        def forward(self, x):
            return glu(self.note(glu(self.parts[self.active](x))))

    def program(patch):
        model = patch(Adapted())
        return [model(x) for _ in range(4)], model.calls

    x = randn(4, 64)
    assert FUSED in assert_alike(program)


@pytest.mark.parametrize("kind", [staticmethod, classmethod])
def test_a_forward_that_takes_no_module_is_left_alone(kind, randn):
    static = type("Static", (torch.nn.Module,), {"forward": kind(lambda *args: glu(args[-1]))})
    x = randn(4, 64)

    def program(patch):
        layers = [blocks(lambda m, x: glu(x)) for _ in range(2)]
        model = patch(torch.nn.Sequential(*layers, static()))
        return model(x), model(x)

    assert FUSED in assert_alike(program)


def test_a_module_that_is_only_passed_in_is_not_patched(randn):
    def forward(m, x, other):
        return glu(other(x))

    other, model = blocks(in_an_expression), pf.patch(blocks(forward))
    for _ in range(3):
        model(randn(4, 64), other)
    assert pf.report(other).to_dict()["status"] == "not_patched"
    assert pf.report(model).to_dict()["fused"] > 0
