"""FLUX's rotary tables, made for all axes at once."""

import copy

import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.transformers import transformer_flux, transformer_flux2

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.models import tables
from tests.support.checks import assert_identical, calls

HELPER = "get_1d_rotary_pos_embed"


@pytest.fixture(params=["flux2", "flux1"])
def module(request):
    if request.param == "flux2":
        return pf.patch(transformer_flux2.Flux2PosEmbed(2000, [32, 32, 32, 32]))
    return pf.patch(transformer_flux.FluxPosEmbed(10000, (16, 56, 56)))


@pytest.fixture
def flux2():
    return pf.patch(transformer_flux2.Flux2PosEmbed(2000, [32, 32, 32, 32]))


def positions(device, *shape):
    return torch.randint(-50, 5000, shape, generator=torch.Generator().manual_seed(1)).to(device)


def outcome(module, ids):
    """The kernel and the reason, once the tables have been held to the module's own."""
    with calls() as made:
        result = module(ids)
    for actual, expected in zip(result, type(module).forward(module, ids), strict=True):
        assert_identical(actual, expected)
    [decision] = made
    return decision


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32, torch.float64])
def test_tables_are_the_modules_own(module, dtype, device):
    axes = len(module.axes_dim)
    for tokens in (1, 7, 4096):
        ids = (positions(device, tokens, axes) / 3).to(dtype)
        for view in (ids, ids.t().contiguous().t(), ids[::2], ids[:1].expand(5, -1)):
            assert outcome(module, view)[0] == "all_axes"


def test_a_changed_base_or_width_is_followed(flux2, device):
    ids = positions(device, 5, 4)
    assert outcome(flux2, ids)[0]
    flux2.theta = 500
    assert outcome(flux2, ids)[0]
    flux2.axes_dim[1] = 16
    assert outcome(flux2, ids)[0]
    assert outcome(copy.deepcopy(flux2), ids)[0]


def test_a_helper_that_scales_by_the_largest_position_is_called(flux2, device, monkeypatch):
    ids = positions(device, 5, 4)
    assert outcome(flux2, ids)[0]
    stock = getattr(embeddings, HELPER)

    def scaled(dim, pos, **options):
        return stock(dim, pos / (pos.max() / 8192).clamp(min=1), **options)

    monkeypatch.setattr(transformer_flux2, HELPER, scaled)
    assert outcome(flux2, ids) == (None, "no op computes what its code does")


def test_wrong_frequencies_are_caught_even_if_the_live_positions_are_zeros(
    flux2, device, monkeypatch
):
    axes, frequencies = tables._columns(tables.Tables(2000.0, (32,) * 4), device)
    monkeypatch.setattr(tables, "_columns", lambda *key: (axes, frequencies.float().double()))
    for ids in (torch.zeros(5, 4, device=device), positions(device, 5, 4)):
        assert outcome(flux2, ids) == (None, "it gave other bits than the module's own code")


def test_other_calls_run_the_modules_own_code_even_in_strict_mode(flux2, device):
    with pf.mode("auto", strict=True):
        for shape in ((5, 6), (0, 4)):
            assert "a column for each axis" in outcome(flux2, positions(device, *shape))[1]
        with torch.autocast(device.type):
            assert outcome(flux2, positions(device, 5, 4)) == (None, "autocast is on")
    with pytest.raises(IndexError):
        flux2(positions(device, 5, 3))


def test_gradients_flow_to_the_positions(flux2, device):
    ids = positions(device, 5, 4).float().requires_grad_()
    assert "gradients are needed" in outcome(flux2, ids)[1]
    assert flux2(ids)[0].requires_grad


@pytest.mark.gpu
def test_capture_uses_only_what_was_verified_before_it(flux2, device):
    ids, where, kept = positions(device, 5, 4), devices.of(device), []
    expected = type(flux2).forward(flux2, ids)
    for kernel in (None, "all_axes"):
        with calls() as made:
            replay = where.replayable(lambda: kept.append(flux2(ids)))
        replay()
        assert [ran for ran, _ in made] == [kernel]
        assert_identical(kept[-1][0], expected[0])
        flux2(ids)
