"""The norms, rotations and activations of language models, held to transformers' own code."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.phi3 import modeling_phi3

from portable_fusions import dispatch
from portable_fusions.ops import half_rope, rms_norm, swiglu
from tests.support.checks import DTYPES, assert_identical, calls, thorough

NORMS = {
    rms_norm.LLAMA_RMS_NORM: modeling_llama.LlamaRMSNorm,
    rms_norm.GEMMA_RMS_NORM: Gemma2RMSNorm,
}
AFTER_RESIDUAL = {
    rms_norm.LLAMA_RMS_NORM: rms_norm.RESIDUAL_LLAMA_RMS_NORM,
    rms_norm.GEMMA_RMS_NORM: rms_norm.RESIDUAL_GEMMA_RMS_NORM,
}
ROTATIONS = {
    half_rope.HALF_ROPE: modeling_llama.apply_rotary_pos_emb,
    half_rope.PARTIAL_HALF_ROPE: modeling_phi3.apply_rotary_pos_emb,
}
each_norm = pytest.mark.parametrize("op", NORMS, ids=lambda op: op.name)


def module_of(op, weight):
    module = NORMS[op](len(weight), eps=1e-5)
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return module


def normed(op, x, weight):
    """Checks the op against the module, and returns the kernel that ran."""
    with calls() as made:
        assert_identical(dispatch.run(op, (x, weight), (1e-5,)), module_of(op, weight)(x))
    return made[0][0]


@pytest.mark.usefixtures("cuda_order")
class TestOnePass:
    @each_norm
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_heads_in_either_order(self, op, randn):
        x = randn(2, 5, 3, 128)
        for view in (x, x.transpose(1, 2), x[:, :1].transpose(1, 2)):
            assert normed(op, view, randn(128)).endswith("one_pass")

    @pytest.mark.parametrize(
        ("rows", "width"), [(1, 96), (16, 96), (2, 256), (16, 256), (3, 2304), (9, 8192)]
    )
    def test_each_way_of_summing(self, rows, width, randn):
        x, weight = randn(rows, width), randn(width)
        assert normed(rms_norm.LLAMA_RMS_NORM, x, weight).endswith("one_pass")

    @pytest.mark.parametrize(
        ("op", "rows", "width"),
        [(rms_norm.LLAMA_RMS_NORM, 2, 1152), *thorough((rms_norm.GEMMA_RMS_NORM, 17, 96))],
    )
    def test_after_a_residual_sum(self, op, rows, width, randn):
        x, update, weight = randn(rows, 1, width), randn(rows, 1, width) * 5, randn(width)
        with calls() as made:
            total, result = dispatch.run(AFTER_RESIDUAL[op], (x, update, weight), (1e-5,))
        assert_identical(total, x + update)
        assert_identical(result, module_of(op, weight)(x + update))
        assert made[0][0] == f"residual_{op.name}.one_pass"

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.float32], ids=str)  # which shows a wrong order at once
    @pytest.mark.parametrize("width", [4, 20, 64, 100, 132, 576, 1152, 4096, 5120, 8188, 8192])
    def test_every_class_of_row_count(self, width, randn):
        for rows in (1, 2, 3, 4, 7, 8, 15, 16, 17, 600):
            x, weight = randn(rows, width), randn(width)
            assert normed(rms_norm.GEMMA_RMS_NORM, x, weight).endswith("one_pass")

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.float32], ids=str)
    def test_a_count_of_elements_that_fp32_cannot_hold(self, randn):
        x, weight = randn(58_100, 1156), randn(1156)
        for rows in range(58_061, 58_100, 2):
            assert normed(rms_norm.LLAMA_RMS_NORM, x[:rows], weight).endswith("one_pass")

    def test_a_verdict_covers_one_class_of_row_count(self, checks, randn):
        for rows in (8, 15, 16, 40):
            normed(rms_norm.LLAMA_RMS_NORM, randn(rows, 256), randn(256))
        assert len(checks) == 2


@each_norm
def test_other_widths_take_two_passes(op, randn):
    assert normed(op, randn(3, 130), randn(130)).endswith("two_pass")


@each_norm
def test_a_weight_of_another_dtype_runs_eager(op, randn):
    assert normed(op, randn(3, 64), randn(64).float()) is None


def rotated(op, *operands):
    with calls() as made:
        results = dispatch.call_site(op)(operands, ())
    for pair in zip(results, ROTATIONS[op](*operands), strict=True):
        assert_identical(*pair)
    [(kernel, _)] = made
    return kernel


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "turned"), [(128, 128), (96, 96), (128, 96), (20, 6)])
def test_queries_and_keys_of_a_packed_projection(width, turned, randn):
    q, k, _ = randn(2, 9, 7, width).transpose(1, 2).split([5, 1, 1], dim=1)
    for op in list(ROTATIONS)[turned < width :]:
        assert rotated(op, q, k, randn(2, 9, turned), randn(2, 9, turned)) == op.name


@pytest.mark.parametrize("op", ROTATIONS, ids=lambda op: op.name)
def test_any_layout_of_heads(op, randn):
    def view(data, *shape):
        order = [*data.draw(st.permutations(range(len(shape) - 1))), len(shape) - 1]
        skip = data.draw(st.sampled_from([0, 0, 1, 8]))
        stored = randn(*[shape[axis] for axis in order[:-1]], shape[-1] + skip)[..., skip:]
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    @given(st.data(), st.tuples(*[st.integers(1, 3)] * 4), st.booleans())
    @settings(max_examples=20)
    def check(data, sizes, is_shared):
        batch, length, *heads = sizes
        q, k = (view(data, batch, count, length, 16) for count in heads)
        tables = (view(data, 1 if is_shared else batch, length, 16) for _ in "cs")
        assert rotated(op, q, k, *tables) == op.name

    check()


def test_tables_that_only_broadcast_run_eager(randn):
    q, k = randn(2, 3, 4, 16), randn(2, 1, 4, 16)
    assert rotated(half_rope.HALF_ROPE, q, k, randn(2, 1, 16), randn(2, 1, 16)) is None
    assert rotated(half_rope.HALF_ROPE, q, k, *randn(2, 2, 4, 16).float()) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_geglu(randn):
    gate, up = randn(2, 5, 264) * 3, randn(2, 5, 264)
    with calls() as made:
        result = dispatch.run(swiglu.GEGLU, (gate, up))
    assert_identical(result, F.gelu(gate, approximate="tanh") * up)
    assert made[0][0] == "geglu"
