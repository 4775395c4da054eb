"""An error inside a block leaves the process, and the block's own objects, as eager would."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.programs import FUSED, assert_alike, blocks, glu


def risky(x, matrix):
    """It fails for some values, as any op may for want of memory."""
    return glu(x) + torch.linalg.cholesky(matrix).sum().to(x.dtype)


def failing_once(forward, x, look=lambda model: None):
    def program(patch):
        model, good = blocks(forward, calls=0), torch.eye(2, device=x.device)
        run, outcomes = patch(model), []
        for matrix in (good, good, -good, good):
            try:
                outcomes.append(run(x, matrix))
            except RuntimeError as error:
                outcomes.append(type(error))
            outcomes.append(look(model))
        return outcomes

    return program


def settings(device):
    cuda = torch.backends.cuda
    torch.autocast_increment_nesting()
    return (
        torch.autocast_decrement_nesting(),
        torch.is_autocast_enabled(device.type),
        torch.get_autocast_dtype(device.type),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
    )


def in_autocast(m, x, matrix):
    with torch.autocast(x.device.type, torch.float16):
        return risky(x, matrix)


def with_gradients(m, x, matrix):
    with torch.enable_grad():
        return risky(x, matrix)


def with_a_backend(m, x, matrix):
    with sdpa_kernel(SDPBackend.MATH):
        return risky(x, matrix)


def in_inference_mode(m, x, matrix):
    with torch.inference_mode():
        return risky(x, matrix)


@pytest.mark.parametrize(
    "forward", [in_autocast, with_gradients, with_a_backend, in_inference_mode]
)
def test_each_with_block_is_left(forward, x, either):
    ran = assert_alike(failing_once(forward, x, lambda model: settings(x.device)), either)
    assert FUSED in ran or forward is in_inference_mode


def test_a_block_goes_back_to_the_attention_backends_of_this_call(x, either):
    def program(patch):
        model, matrix = patch(blocks(with_a_backend)), torch.eye(2, device=x.device)
        model(x, matrix), model(x, matrix)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return model(x, matrix), model(x, matrix), settings(x.device)

    assert FUSED in assert_alike(program, either)


def catching(m, x, matrix):
    try:
        return risky(x, matrix)
    except RuntimeError:
        return x.abs()


def catching_around_a_with_block(m, x, matrix):
    try:
        with torch.no_grad():
            return risky(x, matrix)
    except:  # noqa: E722
        return x.abs()


def suppressing(m, x, matrix):
    with contextlib.suppress(RuntimeError):
        x = risky(x, matrix)
    return x


@contextlib.contextmanager
def translated():
    try:
        yield
    except RuntimeError as error:
        raise NotImplementedError from error


def translating(m, x, matrix):
    with translated():
        return risky(x, matrix)


def finishing(m, x, matrix):
    try:
        return risky(x, matrix)
    finally:
        m.calls += 1


def counting(m, x, matrix):
    m.calls += 1
    return risky(x, matrix)


@pytest.mark.parametrize(
    "forward",
    [catching, catching_around_a_with_block, suppressing, translating, finishing, counting],
)
def test_a_blocks_own_handlers_and_earlier_effects_run(forward, x, either):
    assert assert_alike(failing_once(forward, x, lambda m: m.block.calls), either)


def test_a_try_around_no_tensor_op_costs_nothing(x, either):
    def forward(m, x, matrix):
        try:
            scale = m.scale
        except AttributeError:
            scale = 2
        return risky(x, matrix) * scale

    ran = assert_alike(failing_once(forward, x), either)
    assert FUSED in ran
    assert ": eager" not in ran


def test_a_bad_shape_gets_eagers_error_after_the_effects_before_it(x, either):
    def program(patch):
        steps = x.new_zeros(1)
        model = patch(blocks(lambda m, y: steps.add_(1) + glu(y) + x))
        results = model(x), model(x)
        with pytest.raises(RuntimeError, match="must match the size") as caught:
            model(x[:3])
        return results, steps, caught.type

    assert FUSED in assert_alike(program, either)
