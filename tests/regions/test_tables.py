"""FLUX's rotary tables, made for all axes at once."""

import copy
from unittest import mock

import pytest
import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.transformers import transformer_flux, transformer_flux2

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.regions import tables
from tests.support.checks import assert_identical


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
    """The report if the module's own code ran, or else None. The tables are held to its own."""
    expected = type(module).forward(module, ids)
    module(ids)  # whose check runs that code
    at_once = tables.Tables.at_once
    with mock.patch.object(tables.Tables, "at_once", autospec=True, side_effect=at_once) as ours:
        result = module(ids)
    for pair in zip(result, expected, strict=True):
        assert_identical(*pair)
    return None if ours.called else str(pf.report(module))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32, torch.float64])
def test_tables_are_the_modules_own(module, dtype, device):
    axes = len(module.axes_dim)
    for tokens in (1, 7, 4096):
        ids = (positions(device, tokens, axes) / 3).to(dtype)
        for view in (ids, ids.t().contiguous().t(), ids[::2], ids[:1].expand(5, -1)):
            assert outcome(module, view) is None


def test_a_changed_base_or_width_is_followed(flux2, device):
    ids = positions(device, 5, 4)
    assert outcome(flux2, ids) is None
    flux2.theta = 500
    assert outcome(flux2, ids) is None
    flux2.axes_dim[1] = 16
    assert outcome(flux2, ids) is None
    assert outcome(copy.deepcopy(flux2), ids) is None


def test_a_helper_that_scales_by_the_largest_position_is_called(flux2, device, monkeypatch):
    ids = positions(device, 5, 4)
    assert outcome(flux2, ids) is None

    def scaled(dim, pos, **options):
        return get_1d_rotary_pos_embed(dim, pos / (pos.max() / 8192).clamp(min=1), **options)

    monkeypatch.setattr(transformer_flux2, "get_1d_rotary_pos_embed", scaled)
    assert "no op computes what its code does" in outcome(flux2, ids)


def test_a_changed_default_of_the_helper_is_noticed(flux2, device, monkeypatch):
    ids, helper = positions(device, 5, 4), get_1d_rotary_pos_embed
    assert outcome(flux2, ids) is None
    stretched = tuple(2.0 if type(d) is float and d == 1 else d for d in helper.__defaults__)
    monkeypatch.setattr(helper, "__defaults__", stretched)
    assert "no op computes" in outcome(flux2, ids)


class Limited(transformer_flux2.Flux2PosEmbed):
    """Does more to a tensor than to a symbol."""

    def forward(self, ids):
        pos = ids.float().clamp(max=self.limit) if torch.is_tensor(ids) else ids.float()
        options = {"theta": self.theta, "use_real": True, "freqs_dtype": torch.float64}
        made = [
            get_1d_rotary_pos_embed(n, pos[:, i], **options) for i, n in enumerate(self.axes_dim)
        ]
        cos, sin = (torch.cat(each, dim=-1).to(ids.device) for each in zip(*made, strict=True))
        return cos, sin


def test_code_that_can_tell_a_symbol_from_a_tensor_is_left_alone():
    module = Limited(2000, [8, 8])
    module.limit = 1e30
    with pytest.warns(RuntimeWarning, match="nothing to patch"):
        pf.patch(module)


def test_wrong_frequencies_are_caught_even_if_the_live_positions_are_zeros(
    flux2, device, monkeypatch
):
    axes, frequencies = tables._columns(tables.Tables(2000.0, (32,) * 4), device)
    monkeypatch.setattr(tables, "_columns", lambda *key: (axes, frequencies.float().double()))
    for ids in (torch.zeros(5, 4, device=device), positions(device, 5, 4)):
        assert "other bits than the module's own code" in outcome(flux2, ids)


def test_other_calls_run_the_modules_own_code_even_in_strict_mode(flux2, device):
    with pf.mode("auto", strict=True):
        for shape in ((5, 6), (0, 4)):
            assert "a column for each axis" in outcome(flux2, positions(device, *shape))
        with torch.autocast(device.type):
            assert "autocast is on" in outcome(flux2, positions(device, 5, 4))
    with pytest.raises(IndexError):
        flux2(positions(device, 5, 3))


def test_gradients_flow_to_the_positions(flux2, device):
    ids = positions(device, 5, 4).float().requires_grad_()
    assert "gradients are needed" in outcome(flux2, ids)
    assert flux2(ids)[0].requires_grad


@pytest.mark.gpu
def test_capture_uses_only_what_was_verified_before_it(flux2, device):
    ids, where, kept = positions(device, 5, 4), devices.of(device), []
    expected = type(flux2).forward(flux2, ids)
    for _ in range(2):
        where.replayable(lambda: kept.append(flux2(ids)))()
        assert_identical(kept[-1][0], expected[0])
        assert "1 left unfused, rotary_tables: not verified before" in str(pf.report(flux2))
        flux2(ids)
