"""The backend changes no bit of random programs: models' chains and their near misses, with shared
intermediates, views, scalars and in-place writes between their steps."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note, seed
from hypothesis import strategies as st

from portable_fusions.capture.backend import compile_graph
from portable_fusions.spec import DTYPES
from tests.support.checks import assert_identical
from tests.support.tensors import usually, views

WIDTH, SEEDS = 32, 16 if os.environ.get("CASES") else 2
# Each step makes a tensor of [2, tokens, WIDTH]. {0}, {1} ... are the chain's earlier steps, {a}
# and {b} any earlier tensors, and {m} and {n} those or something that broadcasts. After a bar
# come near misses.
CHAINS = [
    ["F.rms_norm({a}, (32,), w, {eps}) | F.rms_norm({a}, (32,), None, {eps})"],
    [
        "{a} * torch.rsqrt({a}.float().pow(2).mean(-1, keepdim=True) + {eps})"
        " | {a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + {eps})",
        "{0}.to(w.dtype) * w | ({0} * w).to(w.dtype)",
    ],
    ["F.silu({a}) | F.gelu({a}) | F.silu({a}.float())", "{0} * {b} | {b} * {0} | {0} * {m}"],
    ["{m} * {b} | {b} * {m}", "{a} + {0} | {0} + {a} | {a} - {0} | torch.add({a}, {0}, alpha=2)"],
    [
        "F.layer_norm({a}, (32,), eps={eps}) | F.layer_norm({a}, (32,), w) | {a}.float()",
        "{0} * (1 + {m}) | ({m} + 1.0) * {0} | {0} * (2 + {m}) | {0} + {0} * {m}",
        "{1} + {n} | {n} + {1} | {1} - {n} | ({1} + {n}).to(x.dtype)",
    ],
    [
        "{a} + gate * {b}",
        "F.layer_norm({0}, (32,), eps={eps})",
        "{1} * (1 + scale) + gate | {1} * (1 + {0}) + gate",
    ],
    [
        "F.silu(packed[..., :32]) * packed[..., 32:] | F.silu(packed[..., 32:]) * packed[..., :32]"
        " | F.silu(packed.chunk(2, -1)[0]) * packed.chunk(2, -1)[1]"
        " | F.silu(packed[..., ::2]) * packed[..., 1::2]"
    ],
    [
        "F.rms_norm({a}, (32,), w, {eps}) | {a} + {b}"
        " | torch.cat([F.rms_norm({a}[:, :1], (32,), w, 1e-6), {b}[:, 1:]], 1)",
        "turn({0}, cos, sin) | turn({0}, sin, sin) | turn({0}, cos, sin, -1)",
    ],
    [
        "F.silu({a}) * {b} | F.gelu({a}, approximate='tanh')",
        "torch.cat([{b}, {0}], -1)[..., 16:48] | torch.cat([{0}, {a}], 1)[:, ::2]"
        " | torch.cat([{0}, {0}])[1:3]",
    ],
    [
        "{a}.view({a}.shape) | {a}[:1].expand(2, -1, -1) | {a}.flatten(0, 1).view({a}.shape)"
        " | {a}.transpose(0, 1).contiguous().transpose(0, 1) | {a}.to(x.dtype) | {a}[:, :, :]"
    ],
]
WRITES = ["{a}.mul_(2)", "{a}[0].add_(1)", "{a}[..., :4] = 0", "gate.neg_()", "F.silu({a}, True)"]
BROADCAST = ["gate", "scale", "w", "2.0", "0.5", "w[0]", "w[0].float()", "scale.float()"]
NAMES = "x, y, packed, gate, scale, w, cos, sin"


def turn(x, cos, sin, sign=1):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real][::sign], dim=-1).flatten(2)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


@st.composite
def programs(draw):
    known, lines, ends = ["x", "y"], [], []

    def earlier():
        return draw(st.sampled_from(known[::-1]))

    for chain in draw(st.lists(st.sampled_from(CHAINS), min_size=1, max_size=4)):
        names = {key: earlier() for key in "ab"}
        names |= {
            key: draw(st.sampled_from([*BROADCAST[:2] * 4, *BROADCAST, *known])) for key in "mn"
        }
        names["eps"], steps = draw(usually("1e-6", "0.01")), []
        for step in chain:
            if draw(st.integers(0, 11)) == 11:
                lines.append(draw(st.sampled_from(WRITES)).format(a=earlier()))
            spelling = draw(st.sampled_from(step.split(" | ")[:1] * 3 + step.split(" | ")))
            lines.append(f"v{len(known)} = {spelling.format(*steps, **names)}")
            steps.append(f"v{len(known)}")
            known.append(steps[-1])
        ends.append(steps[-1])
    results = [*ends[draw(usually(0, -1)) :], *(earlier() for _ in range(draw(usually(0, 1))))]
    return "\n    ".join([f"def program({NAMES}):", *lines, f"return {', '.join(results)},"])


@st.composite
def inputs(draw, tokens, dtype, device):
    rows = [(2, tokens, WIDTH)] * 2 + [
        (2, tokens, 2 * WIDTH),
        (2, 1, WIDTH),
        (2, 1, WIDTH),
        (WIDTH,),
    ]
    layouts = [(shape, dtype) for shape in rows] + [((tokens, WIDTH), torch.float32)] * 2
    drawn = [draw(views(*layout, device, may_overlap=False)) for layout in layouts]
    return drawn if draw(usually(False, True)) else [each.contiguous().clone() for each in drawn]


def like(tensor, factor):
    """A tensor of the same layout, and other values."""
    memory = (tensor if tensor._base is None else tensor._base) * factor
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


@pytest.mark.parametrize("number", range(SEEDS))
def test_any_program_equals_itself(number, device, explore):
    @seed(number)
    @given(data=st.data())
    def test(data):
        source, namespace = data.draw(programs()), {"torch": torch, "F": F, "turn": turn}
        exec(source, namespace)
        torch.compiler.reset()
        program = namespace["program"]
        compiled = torch.compile(program, backend=compile_graph, fullgraph=True)
        dtype = data.draw(st.sampled_from(DTYPES))
        for tokens in data.draw(usually([3], [3, 5])):
            args = data.draw(inputs(tokens, dtype, device))
            for factor in (1, -3):  # the second call is a replay
                ours, eagers = ([like(each, factor) for each in args] for _ in range(2))
                try:
                    expected = program(*eagers)
                except RuntimeError as error:  # such as a write to an expanded view
                    note(str(error))
                    return
                for pair in zip([*compiled(*ours), *ours], [*expected, *eagers], strict=True):
                    assert_identical(*pair)

    assert explore(test, usual=14 if device.type == "cpu" else 32, share=0.2 / SEEDS) > 0
