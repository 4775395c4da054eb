"""Checking runs none of the user's code a second time, and no data can hide a wrong trace."""

import functools
import math
import random
import warnings

import numpy as np
import pytest
import torch

import portable_fusions as pf
from tests.support import checks
from tests.support.programs import (
    FUSED,
    REPLAYED,
    Decoding,
    assert_alike,
    blocks,
    glu,
    llama,
    with_graphs,
)

log = []


@torch.library.custom_op("behaviour::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    log.append("op")
    return x.clone()


note.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def allowed(x):
    log.append("function")
    return x + 1


@torch.compiler.assume_constant_result
def assumed():
    log.append("function")
    return len(log)


@torch.library.custom_op("behaviour::columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


by_columns.register_fake(torch.empty_like)  # which has other strides


def extending(m, x):
    seen = log
    seen += ["constant"]
    return glu(x)


class Mortal:
    def __del__(self):
        log.append("gone")


def thrice(forward, x, **attributes):
    def program(patch):
        model = patch(blocks(forward, **{key: make() for key, make in attributes.items()}))
        log.clear(), random.seed(0), np.random.seed(0)
        return [model(x.clone()) for _ in range(3)], list(log), random.random(), torch.rand(1)

    return program


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: glu(x) + m.steps.add_(1),
        lambda m, x: glu(x.mul_(2)),
        lambda m, x: glu(note(x)),
        lambda m, x: glu(x) * torch.rand_like(x),
        lambda m, x: glu(torch.nn.functional.dropout(x)),
    ],
    ids=["parameter", "input", "custom op", "draw", "dropout"],
)
def test_an_effect_on_tensors_happens_once_and_is_fused(forward, x, audited):
    def steps():
        return torch.nn.Parameter(x.new_zeros(()), requires_grad=False)

    assert FUSED in assert_alike(thrice(forward, x, steps=steps), audited)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: glu(x) * random.uniform(0, 1),
        lambda m, x: glu(x) * random.random(),
        lambda m, x: glu(x) * m.generator.random(),
        lambda m, x: glu(allowed(x)),
        lambda m, x: glu(x) * assumed(),
        lambda m, x: (log.append(len(log)), glu(x))[1],
        extending,
        lambda m, x: (Mortal(), glu(x))[1],
        lambda m, x: glu(x) * np.random.rand(),
    ],
    ids=[
        "uniform",
        "random",
        "generator",
        "allowed in graph",
        "assumed constant",
        "list",
        "+=",
        "__del__",
        "NumPy",
    ],
)
def test_an_effect_in_python_happens_once(forward, x, either):
    program = thrice(forward, x, generator=lambda: random.Random(1))
    assert assert_alike(program, either)


def test_an_expanded_input_is_left_as_it_is(x, audited):
    def program(patch):
        model = patch(blocks(lambda m, x, row: glu(x) + row.add_(1)))
        rows = [x[0].clone() for _ in range(2)]
        return [model(row.expand(4, -1), row) for row in rows], rows

    assert "a tensor that it writes overlaps another" in assert_alike(program, audited)


def test_a_warning_is_given_on_every_call(x, either):
    def forward(m, x):
        warnings.warn("careful", stacklevel=1)
        return glu(x)

    def program(patch):
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            model = patch(blocks(forward))
            return [model(x) for _ in range(3)], sum("careful" in str(w.message) for w in given)

    assert_alike(program, either)


def guarded(m, x):
    if not torch.compiler.is_compiling() and x.isinf().any():
        x = x.clamp(-9, 9)
    return glu(x)


def flagged(m, x):
    return glu(x) * (2 if not torch.compiler.is_dynamo_compiling() and m.flag else 1)


@pytest.mark.parametrize(
    ("forward", "is_fused"),
    [
        (guarded, False),
        (flagged, True),
        (lambda m, x: max(glu(x)[0, 0], x[0, 0] * math.nan), False),
        (lambda m, x: glu(x) / np.sqrt(3), True),
        (lambda m, x: glu(x).add_(x, alpha=0.3), True),
        (lambda m, x: glu(x).addcmul_(x, x, value=0.3), True),
        (lambda m, x: glu(x).addcdiv_(x, x + 9, value=0.3), True),
        (lambda m, x: torch.addcdiv(glu(x), x, x + 9, value=0.3), True),
    ],
)
def test_a_warm_up_on_zeros_hides_nothing(forward, is_fused, x, either):
    def program(patch):
        model = blocks(forward, flag=False)
        run = patch(model)
        run(x * 0), run(x * 0)
        model.block.flag = True
        return run(x), run(x), run(x / 0)

    assert FUSED in assert_alike(program, either) or not is_fused


@pytest.mark.parametrize(
    ("misled", "because"),
    [
        (
            lambda x, y: x + 1 if y.is_contiguous() else x - 1,
            "calls add where its own code calls sub",
        ),
        (lambda x, y: x * (0.0 if y.is_contiguous() else -0.0), "gives mul other arguments"),
        (lambda x, y: (x if y.is_contiguous() else y) * 2, "gives mul other arguments"),
        (lambda x, y: x if y.is_contiguous() else x.neg(), "ends where its own code calls neg"),
        (lambda x, y: x if y.is_contiguous() else y, "returns something other"),
    ],
)
def test_a_trace_that_parts_from_the_code_is_never_run(misled, because, x, audited):
    def program(patch):
        model = patch(blocks(lambda m, x: misled(glu(x), by_columns(x))))
        return model(x * 0), model(x)

    ran = assert_alike(program, audited)
    assert because in ran
    assert FUSED not in ran


def unpacking(m, x):
    first, _, third, _ = glu(x)
    return first + third


@pytest.mark.parametrize(
    "forward",
    [
        unpacking,
        lambda m, x: glu(x.data) / math.sqrt(x.shape[1]),
        lambda m, x: (x[:, : x.shape[1] // 2], glu(x))[1],
        lambda m, x: torch._assert(x.ndim == 2, "rows") or glu(x) + torch.ones(1, dtype=x.dtype),
        lambda m, x: torch.nn.functional.pad(glu(x), (1, 1)).T,
    ],
)
def test_a_call_that_dynamo_spells_another_way_is_still_fused(forward, x, audited):
    def program(patch):
        model = patch(blocks(forward))
        with x.device:
            return [model(x[:, :width]) for width in (64, 64, 32, 16)]

    ran = assert_alike(program, audited)
    assert FUSED in ran
    assert ": eager" not in ran


def test_a_weights_own_torch_function_runs_once(x, either):
    class Counted(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            if function is torch.mul:
                log.append("mul")
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

    program = thrice(lambda m, x: torch.mul(glu(x), m.w), x, w=lambda: Counted(x[0], False))
    assert assert_alike(program, either)


def test_a_function_that_the_user_compiled_stays_compiled(x, either):
    def program(patch):
        inner = torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda x: [x + 2])
        model = patch(blocks(lambda m, x: inner(glu(x))))
        return model(x), model(x)

    assert "compiled or scripted" in assert_alike(program, either)


@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_the_first_call_keeps_the_fast_path_of_torchs_attention(x, audited):
    def program(patch):
        layer = torch.nn.TransformerEncoderLayer(64, 2, batch_first=True).to(x).eval()
        model = patch(blocks(lambda m, x: m.layer(x), layer=layer))
        return [model(x[None]) for _ in range(2)]

    assert "takes another path" in assert_alike(program, audited)


def test_the_first_call_is_no_fallback_even_with_an_op_inside(x, audited):
    model = audited(blocks(lambda m, x: pf.swiglu(x, x)))
    with pf.mode("auto", strict=True), checks.calls() as made:
        model(x), model(x)
    assert [kernel for kernel, _ in made] == ["silu_mul"]


class Tally:
    calls = 0


def norm(effect):
    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(64))

        def forward(self, x):
            effect()
            wide = x.float()
            wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
            return self.weight * wide.to(x.dtype)

    return Norm()


def count_in_a_class():
    Tally.calls += 1


def count_in_a_global():
    global calls
    calls += 1


def count_in_a_default(seen=log):
    seen.append(1)


EFFECTS = [
    count_in_a_class,
    count_in_a_global,
    count_in_a_default,
    lambda: print("called"),
    lambda: torch.manual_seed(3),
    functools.partial(log.append, 1),
]


@pytest.mark.parametrize("effect", [*EFFECTS, lambda: None])
def test_a_norms_effect_happens_on_its_calls_alone(effect, x, capsys, either):
    def state():
        return Tally.calls, calls, len(log), capsys.readouterr().out, torch.rand(1)

    def program(patch):
        global calls
        Tally.calls = calls = 0
        log.clear()
        module = patch(norm(effect).to(x))
        return state(), module(x), module(x), module(x), state()

    assert FUSED in assert_alike(program, either) or either is not pf.patch


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("layers_run", [2, 1])
def test_a_hook_beside_the_layers_fires_once_a_step(layers_run, device):
    def program(patch):
        model, seen = llama(device, layers=2), []
        model.config.num_hidden_layers = layers_run
        model.model.embed_tokens.register_forward_hook(lambda m, args, y: seen.append(y))
        model.model.norm.register_forward_pre_hook(lambda m, args: seen.append(args[0]))
        step = Decoding(patch(model))
        return step(), step(), seen

    assert (REPLAYED in assert_alike(program, with_graphs)) == (layers_run == 2)


@pytest.mark.parametrize(
    ("forward", "numbers"),
    [
        (lambda m, x, n: glu(x) * (-1) ** n, (2, 3, 4, 5, 6)),
        (lambda m, x, n: (-2.0) ** glu(x).round() * n, (1, 1, 1)),
        (lambda m, x, n: x.long() * max(n, 1) * 2, (2.5, 3.5, 4.5, 0.5)),
        (lambda m, x, n: x.long() * min(n, 3.0) * 2, (4, 5, 6, 2)),
        (
            lambda m, x, n: torch.view_as_real(x.float() * n * 2),
            (0j, 0j, *[complex(-0.0, 0.0)] * 2),
        ),
        (lambda m, x, n: torch.view_as_real(glu(x).float() * -1j * n), (1, 1, 1)),
    ],
)
def test_arithmetic_on_numbers_is_pythons(forward, numbers, x, either):
    def program(patch):
        run = patch(blocks(forward))
        return [run(x, each) for each in numbers]

    assert_alike(program, either)
