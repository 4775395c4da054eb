"""The norms, rotations and activations of language models, held to transformers' own code."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.phi3 import modeling_phi3

from portable_fusions.cli.workloads import chains
from portable_fusions.runtime import obstacles
from tests.support.checks import DTYPES, assert_identical, calls, thorough
from tests.support.passes import assert_all_fused, assert_one_pass, assert_partly_fused

NORMS = {
    chains.LLAMA_RMS_NORM: modeling_llama.LlamaRMSNorm,
    chains.GEMMA_RMS_NORM: Gemma2RMSNorm,
}
AFTER_RESIDUAL = {
    chains.LLAMA_RMS_NORM: chains.RESIDUAL_LLAMA_RMS_NORM,
    chains.GEMMA_RMS_NORM: chains.RESIDUAL_GEMMA_RMS_NORM,
}
ROTATIONS = {
    chains.HALF_ROPE: modeling_llama.apply_rotary_pos_emb,
    chains.PARTIAL_HALF_ROPE: modeling_phi3.apply_rotary_pos_emb,
}
each_norm = pytest.mark.parametrize("op", NORMS, ids=lambda op: op.name)
pytestmark = pytest.mark.usefixtures("unprobed")


def run(op, tensors, *numbers):
    """The chain's result, and the call that was counted."""
    assert obstacles.present() is None
    with calls() as made:
        return op.fused(tensors, numbers), made


def module_of(op, weight):
    module = NORMS[op](len(weight), eps=1e-5)
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return module


def normed(op, x, weight):
    """Checks the chain against the module, and returns the call that was counted."""
    result, made = run(op, (x, weight), 1e-5)
    assert_identical(result, module_of(op, weight)(x))
    return made


@pytest.mark.usefixtures("cuda_order")
class TestOnePass:
    @each_norm
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_heads_in_either_order(self, op, randn):
        x = randn(2, 5, 3, 128)
        for view in (x, x.transpose(1, 2), x[:, :1].transpose(1, 2)):
            assert_one_pass(normed(op, view, randn(128)))

    @pytest.mark.parametrize(
        ("rows", "width"), [(1, 96), (16, 96), (2, 256), (16, 256), (3, 2304), (9, 8192)]
    )
    def test_each_way_of_summing(self, rows, width, randn):
        x, weight = randn(rows, width), randn(width)
        assert_one_pass(normed(chains.LLAMA_RMS_NORM, x, weight))

    @pytest.mark.parametrize(
        ("op", "rows", "width"),
        [(chains.LLAMA_RMS_NORM, 2, 1152), *thorough((chains.GEMMA_RMS_NORM, 17, 96))],
    )
    def test_after_a_residual_sum(self, op, rows, width, randn):
        x, update, weight = randn(rows, 1, width), randn(rows, 1, width) * 5, randn(width)
        (total, result), made = run(AFTER_RESIDUAL[op], (x, update, weight), 1e-5)
        assert_identical(total, x + update)
        assert_identical(result, module_of(op, weight)(x + update))
        assert_one_pass(made)

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.float32], ids=str)  # which shows a wrong order at once
    @pytest.mark.parametrize("width", [4, 20, 64, 100, 132, 576, 1152, 4096, 5120, 8188, 8192])
    def test_every_class_of_row_count(self, width, randn):
        for rows in (1, 2, 3, 4, 7, 8, 15, 16, 17, 600):
            x, weight = randn(rows, width), randn(width)
            assert_one_pass(normed(chains.GEMMA_RMS_NORM, x, weight))

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.float32], ids=str)
    def test_a_count_of_elements_that_fp32_cannot_hold(self, randn):
        x, weight = randn(58_100, 1156), randn(1156)
        for rows in range(58_061, 58_100, 2):
            assert_one_pass(normed(chains.LLAMA_RMS_NORM, x[:rows], weight))

    def test_a_verdict_covers_one_class_of_row_count(self, checks, randn):
        is_checked = []
        for rows in (8, 15, 16, 40):
            checks.clear()
            assert_one_pass(normed(chains.LLAMA_RMS_NORM, randn(rows, 256), randn(256)))
            is_checked.append(bool(checks))
        assert is_checked == [True, False, True, False]


@each_norm
def test_other_widths_take_two_passes(op, randn):
    assert_partly_fused(normed(op, randn(3, 130), randn(130)), because="multiple of 4")


@each_norm
def test_a_weight_of_another_dtype_is_fused(op, randn):
    assert_one_pass(normed(op, randn(3, 64), randn(64).float()))


def rotated(op, *operands):
    """Checks that the chain equals the function, and that kernels did all of it."""
    results, made = run(op, operands)
    for pair in zip(results, ROTATIONS[op](*operands), strict=True):
        assert_identical(*pair)
    assert_all_fused(made)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "turned"), [(128, 128), (96, 96), (128, 96), (20, 6)])
def test_queries_and_keys_of_a_packed_projection(width, turned, randn):
    q, k, _ = randn(2, 9, 7, width).transpose(1, 2).split([5, 1, 1], dim=1)
    for op in list(ROTATIONS)[turned < width :]:
        rotated(op, q, k, randn(2, 9, turned), randn(2, 9, turned))


@pytest.mark.parametrize("op", ROTATIONS, ids=lambda op: op.name)
@pytest.mark.parametrize(("batch", "key_heads"), [(1, 1), (2, 2), (2, 1)])
def test_queries_and_keys_share_a_launch(op, batch, key_heads, randn):
    q, k = randn(batch, 9, 4 + key_heads, 128).transpose(1, 2).split(4, dim=1)
    operands = q, k, *randn(2, batch, 9, 128 if op is chains.HALF_ROPE else 96)
    rotated(op, *operands)
    launches = len(op.fused.plan(operands).launches)
    assert launches == 1


@pytest.mark.parametrize(
    "op", [chains.HALF_ROPE, *thorough((chains.PARTIAL_HALF_ROPE,))], ids=lambda op: op.name
)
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
        rotated(op, q, k, *tables)

    check()


def test_tables_that_only_broadcast_are_fused(randn):
    q, k = randn(2, 3, 4, 16), randn(2, 1, 4, 16)
    rotated(chains.HALF_ROPE, q, k, randn(2, 1, 16), randn(2, 1, 16))
    rotated(chains.HALF_ROPE, q, k, *randn(2, 2, 4, 16).float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_geglu(randn):
    gate, up = randn(2, 5, 264) * 3, randn(2, 5, 264)
    result, made = run(chains.GEGLU, (gate, up))
    assert_identical(result, F.gelu(gate, approximate="tanh") * up)
    assert_one_pass(made)
