"""``pf.fuse`` and ``pf.explain``: the function's own behaviour, and a bound on compiling."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.compiler import grouping, writing
from portable_fusions.kernels import launcher
from portable_fusions.runtime import fused as plans
from portable_fusions.runtime import planning
from portable_fusions.verify import gate, generated
from tests.support.checks import assert_identical, calls, thorough
from tests.support.passes import needs_fused_rms_norm

pytestmark = pytest.mark.usefixtures("unprobed")


@pytest.fixture
def binaries(monkeypatch):
    monkeypatch.setattr(launcher, "_binaries", {})
    return launcher._binaries


def gated(x, gate, weight):
    """A docstring."""
    return x + torch.tanh(gate) * F.rms_norm(x, x.shape[-1:], weight)


def warmed(function, *args):
    fast = pf.fuse(function)
    fast(*args)
    return fast


def test_it_passes_for_the_function():
    fast = pf.fuse(gated)
    assert (fast.__name__, fast.__doc__) == ("gated", "A docstring.")
    with pytest.raises(TypeError, match="fuse takes a function, not int"):
        pf.fuse(3)


def test_a_method_with_keywords_and_nested_results(randn):
    class Layer(torch.nn.Module):
        @pf.fuse
        def forward(self, x, *, parts):
            return {"sum": x * self.weight + parts[0], "rest": [None, parts[1] * 2, 3]}

    layer, x = Layer(), randn(4, 64)
    layer.weight = randn(64)
    assert pf.explain(layer.forward, x, parts=[x, x]).kernel
    for _ in range(2):
        with pf.mode("auto", strict=True), calls() as made:
            result = layer(x, parts=[x, x])
    assert made
    assert_identical(result["sum"], x * layer.weight + x)
    assert result["rest"][::2] == [None, 3]


def test_aliasing(randn):
    def function(x):
        y = x * 2 + 1
        return x, x.contiguous(), x[1:], y, y, y.T[1:], y.clone()

    x = randn(4, 64)
    with calls() as made:
        same, also, rows, y, again, view, copy = warmed(function, x)(x)
    assert made
    assert same is x and also is x and y is again  # noqa: PT018
    assert (rows._base is x, view._base is y) == (True, True)
    assert copy.data_ptr() != y.data_ptr()


def test_autograd_sees_a_write(randn):
    x = randn(4, 64)
    fast, version = warmed(lambda x: x.mul_(2).add_(1), x.clone()), x._version
    with pf.mode("auto", strict=True):
        assert fast(x) is x
    assert x._version > version


def test_gradients_flow(randn):
    x, gate, weight = randn(4, 64).requires_grad_(), randn(64).requires_grad_(), randn(64)
    fast = warmed(gated, x, gate, weight)
    ours, eagers = (torch.autograd.grad(f(x, gate, weight).sum(), x)[0] for f in (fast, gated))
    assert_identical(ours, eagers)
    assert "gradients are needed" in pf.explain(fast, x, gate, weight).reason


def test_inference_mode(fused, randn):
    with torch.inference_mode():
        fused(gated, randn(4, 64), randn(64), randn(64))


def test_errors_are_eagers(randn):
    fast = warmed(gated, randn(4, 64), randn(64), randn(64))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="must match the size"):
            fast(randn(4, 64), randn(63), randn(64))
    with pytest.raises(TypeError, match="weight"):
        fast(randn(4, 64), randn(64))


def test_globals_of_a_script_that_is_no_module(fused, randn):
    scope = {"__name__": "__main__", "F": F, "math": 3.0}
    exec("def function(x): return F.silu(x) * math", scope)
    fused(scope["function"], randn(4, 64))


def test_explain_has_none_of_the_side_effects(randn, device):
    def function(x, total):
        total.add_(x * 2)
        return (torch.rand_like(x) + total).cumsum_(0) * x

    x, total, fast = randn(4, 64), randn(4, 64), pf.fuse(function)
    module = torch.get_device_module(device) if device.type != "cpu" else torch
    before = total.clone(), total._version, module.get_rng_state(), pf.report().to_dict()["calls"]
    assert pf.explain(fast, x, total).kernel
    assert_identical(total, before[0])
    assert torch.equal(module.get_rng_state(), before[2])
    assert (total._version, pf.report().to_dict()["calls"]) == (before[1], before[3])


def test_a_function_with_a_python_effect_runs_as_it_is(randn):
    seen, x = [], randn(4, 64)
    fast = pf.fuse(lambda x: seen.append(1) or x * 2 + 1)
    decision = pf.explain(fast, x)
    assert (decision.kernel, decision.source, seen) == (None, None, [])
    for _ in range(3):
        assert_identical(fast(x), x * 2 + 1)
    assert seen == [1] * 3
    with pf.mode("auto", strict=True), pytest.raises(pf.FallbackError, match="changes a Python"):
        fast(x)


@needs_fused_rms_norm
def test_the_source_is_what_runs_and_is_fit_to_read(fused, randn, binaries):
    source = fused(gated, randn(4, 64), randn(64), randn(64)).source
    assert source in {key[1][0] for key in binaries}
    assert re.findall(r"^    (tanh|rms_norm|mul|add)_0 = ", source, re.M) == [
        "rms_norm",
        "tanh",
        "mul",
        "add",
    ]
    assert pf.explain(pf.swiglu, randn(8), randn(8)).source.count("@entry_point") == 1


def test_no_constant_or_name_of_the_users_enters_the_source(fused, randn):
    def source(name, constant):
        scope = {"constant": constant}
        exec(f"def {name}({name}): return ({name} * constant).clamp(min=constant)", scope)
        scope[name].__name__ = '"""\nimport os'
        return fused(scope[name], randn(4, 64)).source

    names, constants = ["tl", "program", "in_0", "BLOCK"], [0.5, math.inf, -0.0, 3]
    assert len(set(map(source, names, constants))) == 1


@pytest.mark.parametrize("step", [7, *thorough(1)])
def test_lengths_compile_a_few_kernels_and_keep_a_bounded_number_of_plans(
    step, randn, binaries, traces, monkeypatch
):
    def function(x, weight):
        rows = (x.float() * x.float().pow(2).mean(-1, keepdim=True).rsqrt()).type_as(x) * weight
        return torch.cat([rows, -rows], -1), F.silu(x.T.contiguous()) * 2

    monkeypatch.setattr(plans, "_MOST_SHAPES", 8)
    monkeypatch.setattr(plans, "_MOST_NEWCOMERS", 300)
    fast, weight, kept = pf.fuse(function), randn(16), []
    monkeypatch.setattr(plans._Kept, "__del__", lambda _: kept.append(-1), raising=False)
    with pf.mode("auto", strict=True), calls() as made:
        for length in (lengths := range(1, 301, step)):
            x = randn(length, 16)
            for pair in zip(fast(x, weight), function(x, weight), strict=True):
                assert_identical(*pair)
    assert len(made) >= len(lengths) - 3
    assert (len(traces) <= 3, len(binaries) <= 12, len(kept) >= len(lengths) - 20) == (
        True,
        True,
        True,
    )


def test_a_length_that_is_summed_over_compiles_a_few_kernels_too(randn, binaries):
    fast = pf.fuse(lambda x: x.exp().sum(-1) * 2)
    for length in range(1, 60):
        x = randn(17, length)
        assert_identical(fast(x), x.exp().sum(-1) * 2)
    assert 4 <= len(binaries) <= 16


def test_a_float_that_keeps_changing_needs_no_new_plan(randn, monkeypatch):
    def step(x, velocity, size):
        return (x + velocity * size) / size

    made, plan = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda request: made.append(1) or plan(request))
    fast, x, velocity = pf.fuse(step), randn(4, 64), randn(4, 64)
    with pf.mode("auto", strict=True):
        for size in [*(0.9**n for n in range(1, 40)), 1.0, 0.0, -0.0, math.inf, -3.0]:
            assert_identical(fast(x, velocity, size), step(x, velocity, size))
    assert len(made) <= 10


@pytest.mark.parametrize(
    "function",
    [lambda x, n: x.abs() ** n + x, lambda x, n: x.int().masked_fill(x > 0, n) * 2],
    ids=["an exponent", "an integer"],
)
def test_a_float_that_is_no_plain_argument_is_never_assumed_to_be(function, randn):
    fused, x = plans.Fused("chain", function), randn(4, 64)
    for number in (2.5, 0.7, 4.0, 2.0, 3.0, 9.1):
        assert_identical(fused((x,), (number,)), function(x, number))


def test_the_compilers_work_grows_with_the_number_of_ops(randn, monkeypatch):
    def function(x, y, count):
        for _ in range(count):
            x = (x * y + x).clamp(-1, 1) - x.mean(-1, keepdim=True)
        return x

    lines, say = [], writing.Writer.say
    monkeypatch.setattr(writing.Writer, "say", lambda *line: lines.append(1) or say(*line))
    request = planning.Request(None, function, frozenset(), (randn(4, 64), randn(64)), (400,))
    stages = request.stages(request.program())
    assert all(isinstance(each, grouping.Group) for each in stages)
    assert (len(stages), len(lines) < 3 * 2000) == (math.ceil(2000 / grouping.MOST_STEPS), True)


def launches(fast, function, *args):
    with calls() as made:
        assert_identical(fast(*args), function(*args))
    return sum(kernel is not None for kernel, _ in made)


def test_floats_that_change_do_not_cut_the_chain(randn):
    def step(x, plain, guided, scale, size):
        return x + size * (plain + scale * (guided - plain))

    fast, tensors = pf.fuse(step), randn(3, 4, 64)
    assert [launches(fast, step, *tensors, 3 + n, n) for n in (0.2, 0.3, 0.4, 0.5)][2:] == [1, 1]


def test_an_index_that_changes(randn):
    def step(x, velocity, sigmas, i):
        return x + (sigmas[i + 1] - sigmas[i]) * velocity

    fast, tensors = pf.fuse(step), (*randn(2, 4, 64), randn(30))
    assert [launches(fast, step, *tensors, i) for i in (2, 3, 4, 5, 2)][2:] == [1, 1, 1]


def test_no_check_looks_up_an_index_that_the_call_would_not(randn, device, monkeypatch):
    def embedded(mask, table):
        return F.embedding(mask.cumsum(-1) - 1, table) * 2

    fast, args = pf.fuse(embedded), (torch.ones(2, 3, device=device).long(), randn(4, 64))
    monkeypatch.setattr(gate, "_verdicts", {})
    assert "indices are in range" in pf.explain(fast, *args).reason
    assert [launches(fast, embedded, *args) for _ in range(3)][-1] == 2


def test_a_plan_that_only_allocates_does_so_on_its_tensors_device(randn, device, monkeypatch):
    asked = []
    monkeypatch.setitem(vars(devices.of(device)), "is_current", lambda: not asked.append(1))
    plan = plans.Fused(None, torch.empty_like).plan((x := randn(4, 64),))
    asked.clear()
    assert (plan.run((x,), [x.data_ptr()]).shape, asked) == (x.shape, [1])


def test_an_integer_that_no_double_holds_is_rounded_once(randn):
    fused, x = plans.Fused("chain", lambda x, n: (x * 2).masked_fill(x == x, n)), randn(4, 64)
    assert fused((x.float(),), (2**53 + 2**29 + 1,)).unique().item() == 2**53 + 2**30


def test_an_inference_tensor_is_not_written_outside_inference_mode(randn):
    tensors = [randn(4, 64) for _ in range(3)]
    with torch.inference_mode():
        for _ in range(3):
            pf.swiglu(*tensors[:2], out=tensors[2])
        gates, ups, out = (each.clone() for each in tensors)
    with torch.no_grad(), pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        pf.swiglu(gates, ups, out=out)


def test_a_write_comes_before_a_later_error(randn):
    def function(x, n):
        x.add_(1).mul_(2)
        return x * (6 // n) + 1

    fast = pf.fuse(function)
    with calls() as made:
        for n in (2, 3, 4):
            fast(randn(4, 64), n)
    assert any(kernel for kernel, _ in made)
    x = torch.zeros_like(randn(4, 64))
    with pytest.raises(ZeroDivisionError):
        fast(x, 0)
    assert (x.unique().item(), x._version > 0) == (2, True)


def test_exponents_that_keep_changing_fill_only_a_few_tables(randn, checks, monkeypatch):
    monkeypatch.setattr(generated, "_tables", {})
    monkeypatch.setattr(generated, "_MOST_TABLES", 3)
    fused = plans.Fused("chain", lambda x, power: x.abs() ** power * 2)
    for length in range(2, 9):
        x, power = randn(length, 8), 1.1 + length / 1000
        assert_identical(fused((x,), (power,)), fused.function(x, power))
    assert len(generated._tables) == 3


def test_plans_are_kept_whichever_tensor_has_the_length(randn, monkeypatch):
    fused, weight = plans.Fused("chain", lambda weight, x: (1 + weight) * x), randn(8)
    for _ in range(2):
        assert all(fused.plan((weight, randn(n, 8))).decision.kernel for n in range(2, 22))
        monkeypatch.setattr(planning, "plan", None)


def test_a_length_beside_a_reduction_is_not_compiled_in(randn, binaries):
    fused, x = plans.Fused("chain", lambda x, y: x.sum(-1, keepdim=True) * y), randn(2, 1024)
    assert all(fused.plan((x, randn(2, n))).decision.kernel for n in range(16, 301, 16))
    assert len(binaries) <= 6


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.norm(x * 2, dim=-1) + 1,
        lambda x: torch.greater(x * 2, x).byte() + 1,
        lambda x: torch.special.erf(torch.hstack([x * 2, x])),
        lambda x: (x * 2).broadcast_to(3, 4, 64).tensor_split(2, -1)[1] + 1,
        lambda x: F.dropout(x * 2, 0.0) + 1,
    ],
)
def test_other_names_of_the_primitives(function, fused, randn):
    fused(function, randn(4, 64))


@pytest.mark.usefixtures("unprobed")
def test_shapes_that_never_come_again_stop_being_planned(randn, monkeypatch):
    monkeypatch.setattr("portable_fusions.runtime.fused._MOST_NEWCOMERS", 3)
    fast = pf.fuse(lambda x: x * 2 + 1)
    for rows in range(2, 9):
        fast(randn(rows, 64))
    with calls() as first:
        fast(randn(20, 64))
    with calls() as second:
        fast(randn(20, 64))
    assert "its shapes change" in first[0][1]
    assert [kernel for kernel, _ in first + second] == [None, "mul_add"]
