"""A bad argument gets a clear error, and nothing is written."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import portable_fusions as pf
from portable_fusions.cli.workloads.cases import BY_NAME
from tests.support.checks import OPS, assert_same_bits

pytestmark = [pytest.mark.parametrize("mode", ["auto", "off"]), pytest.mark.usefixtures("unprobed")]


@pytest.fixture(autouse=True)
def in_mode(mode):
    with pf.mode(mode):
        yield


@pytest.mark.parametrize("shape", [(4, 7), (4, 3), (4, 1), ()])
def test_packed_width_must_be_even(shape, randn):
    with pytest.raises(ValueError, match="even width"):
        pf.packed_swiglu(randn(*shape))


def test_shapes_that_do_not_broadcast_get_eagers_error(randn):
    with pytest.raises(RuntimeError, match="must match the size"):
        pf.gated_residual(randn(4, 8), randn(3, 8), randn(4, 8))


@pytest.mark.parametrize(("stride", "offset"), [(16, 1), (17, 0)])
def test_fp32_pairs_that_are_not_aligned_get_eagers_error(stride, offset, randn):
    memory = randn(64).float()
    turns = torch.view_as_complex(randn(2, 8, 2).float())
    rope = BY_NAME["complex_rope"].as_users_call_it()
    rope(memory[:32].view(2, 16), turns)  # a kernel that is verified already must not take them
    with pytest.raises(RuntimeError, match="divisible by 2"):
        rope(memory.as_strided((2, 16), (stride, 1), offset), turns)


def test_mixed_devices_get_eagers_error(randn):
    with pytest.raises(RuntimeError, match="device"):
        pf.swiglu(randn(4, 8), randn(4, 8).to("meta"))


@pytest.mark.parametrize(("op", "count"), list(zip(OPS, [2, 1, 3, 3], strict=True)))
def test_what_is_not_a_tensor(op, count):
    with pytest.raises(TypeError):
        op(*[None] * count)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out[:3], "out has shape"),
        (lambda out: out[None], "out has shape"),
        (lambda out: out.float(), "out has dtype"),
        (lambda out: out[:1].expand(4, 8), "single memory location"),
    ],
)
def test_unfit_out(spoil, message, randn):
    out = spoil(randn(4, 8))
    before = out.clone()
    with pytest.raises(RuntimeError, match=message):
        pf.packed_swiglu(randn(4, 16), out=out)
    assert_same_bits(out, before)


def test_out_on_another_device_or_of_another_type(randn):
    with pytest.raises(ValueError, match="out has device"):
        pf.packed_swiglu(randn(4, 16), out=randn(4, 8).to("meta"))
    with pytest.raises(TypeError, match="out must be a tensor"):
        pf.packed_swiglu(randn(4, 16), out=[])


@pytest.mark.parametrize("start", [0, 8, 15])
def test_out_overlapping_an_input(start, randn):
    buffer = randn(4, 32)
    before = buffer.clone()
    pf.packed_swiglu(buffer[:, :16], out=buffer[:, 16:24])  # the same geometry, without overlap
    buffer.copy_(before)
    with pytest.raises(ValueError, match="overlaps an input"):
        pf.packed_swiglu(buffer[:, :16], out=buffer[:, start : start + 8])
    assert_same_bits(buffer, before)


def test_overlap_is_refused_on_every_path(randn):
    class Tagged(torch.Tensor):
        pass

    gate, up = randn(4, 8), randn(4, 8)
    before = gate.clone()
    for attempt in (
        lambda: pf.swiglu(gate.as_subclass(Tagged), up, out=gate),
        lambda: pf.explain(pf.swiglu, gate, up, out=gate),
        lambda: torch.compile(pf.swiglu, backend="eager")(gate, up, out=gate),
    ):
        with pytest.raises(ValueError, match="overlaps an input"):
            attempt()
    torch.compiler.reset()  # or Dynamo would go on skipping the frames that raised
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="overlaps an input"):
        pf.swiglu(gate[:], up, out=gate)
    assert_same_bits(gate, before)


def test_inference_tensor_as_out(randn):
    with torch.inference_mode():
        out = randn(4, 8)
    with pytest.raises(RuntimeError, match="inference tensor"):
        pf.packed_swiglu(randn(4, 16), out=out)
